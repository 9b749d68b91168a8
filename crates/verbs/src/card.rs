//! A real card's figures, which lower a device's limits wherever they are below ours.
//!
//! A card is written as its name and figures, as in `irdma0+max_sge:6+max_qp_rd_atom:8`, or as the name of a built-in one.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use wire::Mtu;

use crate::limits::{Capabilities, Limits, OnDemand};

/// A card that has a name of its own. `docs/devices.md` gives the source of each figure.
pub struct BuiltIn {
    pub name: &'static str,
    pub description: &'static str,
    /// By these a saved `ibv_devinfo` is recognised, and gets the inline limit that it does not show.
    pub vendor: u32,
    pub parts: &'static [u32],
    figures: &'static str,
}

pub const BUILT_IN: [BuiltIn; 3] = [
    BuiltIn {
        name: "connectx-5",
        description: "NVIDIA (Mellanox) ConnectX-5, driver mlx5",
        vendor: 0x02c9,
        parts: &[4119, 4120, 4121, 4122],
        figures: "max_qp:262144+max_qp_wr:32768+device_cap_flags:0xed721c36+max_sge:30+max_sge_rd:30+max_cqe:4194303\
            +max_qp_rd_atom:16+max_qp_init_rd_atom:16+atomic_cap:1+max_mcast_qp_attach:240+max_srq_wr:32767+max_srq_sge:31\
            +max_dm_size:131072+max_msg_sz:0x40000000+max_inline_data:988+mlx5:1\
            +link_local_gids:0x3+ipv4_gids:0xc+roce_v1_gids:0x5",
    },
    BuiltIn {
        name: "e810",
        description: "Intel E810, driver irdma",
        vendor: 0x8086,
        parts: &[0x1591, 0x1592, 0x1593, 0x1599, 0x159a, 0x159b],
        figures: "max_mr_size:0x200000000000+max_qp:4092+max_qp_wr:8127+device_cap_flags:0x01221000+max_sge:6+max_sge_rd:6\
            +max_cq:8189+max_cqe:1048574+max_qp_rd_atom:8+max_qp_init_rd_atom:8+atomic_cap:0+max_mw:0+max_mcast_grp:4096\
            +max_mcast_qp_attach:8+max_ah:131072+max_srq:0+general_odp_caps:0+timestamp_mask:0+max_dm_size:0\
            +max_inline_data:101",
    },
    BuiltIn {
        name: "soft-roce",
        description: "Linux's Soft-RoCE, driver rxe",
        vendor: 0xff_ffff,
        parts: &[0],
        figures: "device_cap_flags:0x01223c76+max_sge:32+max_cqe:32767+max_qp_rd_atom:128+max_res_rd_atom:258048+atomic_cap:1\
            +max_mcast_qp_attach:56+max_ah:32767+max_srq_sge:27+general_odp_caps:0+timestamp_mask:0+max_dm_size:0\
            +max_msg_sz:0x800000+max_inline_data:512",
    },
];

fn lower<T: TryFrom<u64> + Ord + Copy>(limit: &mut T, most: u64) {
    *limit = T::try_from(most).map_or(*limit, |most| most.min(*limit));
}

fn lower_mtu(limit: &mut Mtu, bytes: u64) {
    *limit = Mtu::ALL.into_iter().rfind(|mtu| u64::from(mtu.bytes()) <= bytes).unwrap_or(Mtu::Bytes256).min(*limit);
}

const WINDOW_TYPE_2A: u32 = 1 << 23;
const ATOMIC_GLOB: u64 = 2;

type Effect = fn(&mut Limits, u64);

/// Each figure by its name in `ibv_devinfo` or else in `verbs.h`, if either has one, and what it does.
const FIGURES: [(&str, Effect); 36] = [
    ("max_qp", |limits, most| lower(&mut limits.qp, most)),
    ("max_srq", |limits, most| lower(&mut limits.srq, most)),
    ("max_cq", |limits, most| lower(&mut limits.cq, most)),
    ("max_pd", |limits, most| lower(&mut limits.pd, most)),
    ("max_ah", |limits, most| lower(&mut limits.ah, most)),
    ("max_mr", |limits, most| lower(&mut limits.mr, most)),
    ("max_mw", |limits, most| lower(&mut limits.mw, most)),
    ("max_mr_size", |limits, most| lower(&mut limits.mr_size, most)),
    ("max_qp_wr", |limits, most| lower(&mut limits.wr, most)),
    ("max_sge", |limits, most| lower(&mut limits.sge, most)),
    // Some drivers leave it at zero, though they can read into one entry.
    ("max_sge_rd", |limits, most| lower(&mut limits.read_sge, most.max(1))),
    ("max_srq_wr", |limits, most| lower(&mut limits.srq_wr, most)),
    ("max_srq_sge", |limits, most| lower(&mut limits.srq_sge, most)),
    ("max_inline_data", |limits, most| lower(&mut limits.inline, most)),
    ("max_msg_sz", |limits, most| lower(&mut limits.message, if most == 0 { u64::MAX } else { most })),
    ("max_cqe", |limits, most| lower(&mut limits.cqe, most)),
    ("num_comp_vectors", |limits, most| lower(&mut limits.completion_vectors, most.max(1))),
    ("max_qp_rd_atom", |limits, most| lower(&mut limits.responder_resources, most)),
    ("max_qp_init_rd_atom", |limits, most| lower(&mut limits.initiator_depth, most)),
    ("max_res_rd_atom", |limits, most| lower(&mut limits.all_responder_resources, most)),
    ("max_mcast_grp", |limits, most| lower(&mut limits.groups, most)),
    ("max_mcast_qp_attach", |limits, most| lower(&mut limits.group_members, most)),
    ("max_total_mcast_qp_attach", |limits, most| lower(&mut limits.attachments, most)),
    ("max_dm_size", |limits, most| lower(&mut limits.device_memory, most)),
    // A RoCE port always has its first two.
    ("gid_tbl_len", |limits, most| lower(&mut limits.gids, most.max(2))),
    ("link_local_gids", |limits, indexes| limits.gid_layout.link_local = indexes),
    ("ipv4_gids", |limits, indexes| limits.gid_layout.ipv4 = indexes),
    ("roce_v1_gids", |limits, indexes| limits.gid_layout.version_1 = indexes),
    ("pkey_tbl_len", |limits, most| lower(&mut limits.pkeys, most.max(1))),
    ("max_mtu", |limits, bytes| {
        [&mut limits.max_mtu, &mut limits.active_mtu].into_iter().for_each(|it| lower_mtu(it, bytes))
    }),
    ("active_mtu", |limits, bytes| lower_mtu(&mut limits.active_mtu, bytes)),
    ("atomic_cap", |limits, level| limits.has_atomics = level != 0),
    ("mlx5", |limits, is_it| limits.is_mlx5 = is_it != 0),
    ("timestamp_mask", |limits, mask| limits.has_timestamps = mask != 0),
    ("general_odp_caps", |limits, bits| {
        limits.on_demand = [OnDemand::None, OnDemand::Explicit, OnDemand::Implicit][bits.min(2) as usize];
    }),
    // A window of type 2A is used as one of type 2B is.
    ("device_cap_flags", |limits, bits| {
        limits.capabilities &= Capabilities::from_bits_truncate(bits as u32 | (bits as u32 & WINDOW_TYPE_2A) << 1);
    }),
];

/// The figures that show a feature which softfabric lacks, unless they are zero.
const FEATURES: [(&str, &str); 7] = [
    ("max_tso", "segmentation offload"),
    ("max_rwq_indirection_tables", "receive-side scaling"),
    ("max_wq_type_rq", "work queues"),
    ("qp_rate_limit_max", "packet pacing"),
    ("max_num_tags", "tag matching"),
    ("max_cq_count", "CQ moderation"),
    ("max_dct", "the DC transport"),
];

/// The bits of `enum ibv_device_cap_flags` that softfabric lacks.
const FLAGS: [(u32, &str); 12] = [
    (0, "RESIZE_MAX_WR"),
    (3, "RAW_MULTI"),
    (4, "AUTO_PATH_MIG"),
    (5, "CHANGE_PHY_PORT"),
    (6, "UD_AV_PORT_ENFORCE"),
    (8, "SHUTDOWN_PORT"),
    (9, "INIT_TYPE"),
    (14, "N_NOTIFY_CQ"),
    (18, "UD_IP_CSUM"),
    (25, "RC_IP_CSUM"),
    (26, "RAW_IP_CSUM"),
    (29, "MANAGED_FLOW_STEERING"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub name: String,
    pub figures: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is no card")]
pub struct BadCard(String);

impl Card {
    /// The name under which a card keeps this figure, if it does.
    pub fn figure_named(name: &str) -> Option<&'static str> {
        FIGURES.iter().map(|it| it.0).chain(FEATURES.iter().map(|it| it.0)).find(|&known| known == name)
    }

    /// A figure in decimal or hexadecimal.
    pub fn number(text: &str) -> Option<u64> {
        text.strip_prefix("0x").map_or_else(|| text.parse().ok(), |digits| u64::from_str_radix(digits, 16).ok())
    }

    pub fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        for (name, apply) in FIGURES {
            self.figures.get(name).inspect(|&&figure| apply(&mut limits, figure));
        }
        limits
    }

    /// What it can do and softfabric cannot.
    pub fn lacking(&self) -> Vec<&'static str> {
        let figure = |name| self.figures.get(name).copied().unwrap_or(0);
        let flags = FLAGS.iter().filter(|(bit, _)| figure("device_cap_flags") >> bit & 1 != 0).map(|it| it.1);
        let features = FEATURES.iter().filter(|(name, _)| figure(name) != 0).map(|it| it.1);
        flags.chain((figure("atomic_cap") == ATOMIC_GLOB).then_some("ATOMIC_GLOB")).chain(features).collect()
    }

    fn with_figures(name: &str, figures: &str) -> Option<Self> {
        let figure = |text: &str| {
            text.split_once(':').and_then(|(name, value)| Self::figure_named(name).zip(Self::number(value)))
        };
        Some(Self { name: name.into(), figures: figures.split('+').map(figure).collect::<Option<_>>()? })
    }
}

impl BuiltIn {
    pub fn card(&self) -> Card {
        Card::with_figures(self.name, self.figures).expect("a test reads every built-in card")
    }
}

impl FromStr for Card {
    type Err = BadCard;

    /// A built-in card's name may be in any letter case, and with or without its dash.
    fn from_str(text: &str) -> Result<Self, BadCard> {
        let plain = |name: &str| name.to_ascii_lowercase().replace(['-', '_', ' '], "");
        let found = match text.split_once('+') {
            Some((name, figures)) => Self::with_figures(name, figures),
            None => BUILT_IN.iter().find(|known| plain(known.name) == plain(text)).map(BuiltIn::card),
        };
        found.ok_or_else(|| BadCard(text.into()))
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.figures.iter().try_for_each(|(name, figure)| write!(f, "+{name}:{figure}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_card_survives_being_written() {
        for known in &BUILT_IN {
            assert_eq!(known.card().to_string().parse::<Card>().unwrap(), known.card());
        }
    }

    #[test]
    fn a_figure_lowers_a_limit_and_never_raises_one() {
        let limits = "x+max_sge:4+max_qp:9999999+max_qp_rd_atom:300+max_mtu:2048".parse::<Card>().unwrap().limits();
        assert_eq!(limits, Limits { sge: 4, max_mtu: Mtu::Bytes2048, active_mtu: Mtu::Bytes2048, ..Limits::default() });
    }
}
