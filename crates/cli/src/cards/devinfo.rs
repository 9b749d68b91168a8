//! Reads the saved output of `ibv_devinfo -v`.
//!
//! It goes by words and not by columns, so indentation, a prompt, and a host's name before each line do not matter.

use std::net::Ipv6Addr;

use engine::card::{BUILT_IN, Card};

/// The line that ends the part which every version prints.
const LAST_COMMON: &str = "max_srq";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it has no line with `hca_id:`, so it is not the output of `ibv_devinfo -v`")]
    NoDevice,
    #[error("it shows no limits of {0}: save the output of `ibv_devinfo -v`, with the -v")]
    NotVerbose(String),
    #[error("the part on {0} is cut short before `{LAST_COMMON}:`")]
    CutShort(String),
    #[error("in line {line}, {name} is {value:?}, which is no figure")]
    BadFigure { line: usize, name: String, value: String },
}

pub struct Device {
    pub card: Card,
    pub has_active_port: bool,
    /// Whether the port that is being read is up. The `active_mtu` of another means nothing.
    is_port_active: bool,
    ids: [Option<u64>; 2],
    pub ports: u8,
    pub is_infiniband: bool,
    /// The entries of its GID tables: the index, the address, and whether the type is RoCE v1.
    gids: Vec<(u32, Ipv6Addr, bool)>,
}

/// The figure may have a unit or a remark attached. A negative one has overflowed.
fn figure(name: &str, value: &str) -> Option<u64> {
    let digits = value.trim_end_matches("Bytes").trim_end_matches("kbps").split(['(', ',']).next()?;
    match name {
        "atomic_cap" => {
            ["ATOMIC_NONE", "ATOMIC_HCA", "ATOMIC_GLOB"].iter().zip(0..).find(|it| *it.0 == digits).map(|it| it.1)
        }
        _ if digits.parse::<i64>().is_ok_and(i64::is_negative) => Some(u64::MAX),
        _ => Card::number(&digits.to_ascii_lowercase()),
    }
}

impl Device {
    fn new(name: &str) -> Self {
        let name = name.chars().filter(|&next| next.is_ascii_alphanumeric() || "._-".contains(next)).collect();
        Self {
            card: Card { name, figures: Default::default() },
            has_active_port: false,
            is_port_active: false,
            ids: [None; 2],
            ports: 1,
            is_infiniband: false,
            gids: Vec::new(),
        }
    }

    /// Takes in a word and the one after it. `None` if that should be a figure and is none.
    fn read(&mut self, word: &str, next: &str) -> Option<()> {
        let figures = &mut self.card.figures;
        match word {
            "state:" => {
                self.is_port_active = next.starts_with("PORT_ACTIVE");
                self.has_active_port |= self.is_port_active;
            }
            "active_mtu:" if !self.is_port_active => {}
            "phys_port_cnt:" => self.ports = next.parse().ok()?,
            "link_layer:" => self.is_infiniband |= next == "InfiniBand",
            "vendor_id:" => self.ids[0] = figure(word, next),
            "vendor_part_id:" => self.ids[1] = figure(word, next),
            "general_odp_caps:" => _ = figures.insert("general_odp_caps", 0),
            "ODP_SUPPORT" => _ = figures.insert("general_odp_caps", 1),
            "ODP_SUPPORT_IMPLICIT" => _ = figures.insert("general_odp_caps", 2),
            "completion_timestamp_mask" if next == "not" => _ = figures.insert("timestamp_mask", 0),
            // A version that prints this also prints the device's memory, if there is any.
            "device_cap_flags_ex:" => _ = figures.insert("max_dm_size", 0),
            "memory:" if next.ends_with("Bytes") => _ = figures.insert("max_dm_size", figure(word, next)?),
            // An MTU that the driver has not set is printed as `invalid MTU`.
            "max_mtu:" | "active_mtu:" if next == "invalid" => {}
            _ => {
                if let Some(name) = word.strip_suffix(':').and_then(Card::figure_named) {
                    let figure = figure(name, next)?;
                    figures
                        .entry(name)
                        .and_modify(|of_other_port| *of_other_port = figure.min(*of_other_port))
                        .or_insert(figure);
                }
            }
        }
        Some(())
    }

    /// Keeps where its table has the first link-local and the first IPv4 address. The addresses themselves will be this host's.
    fn note_gid_layout(&mut self) {
        let indexes = |is_wanted: &dyn Fn(Ipv6Addr, bool) -> bool| {
            let wanted = self.gids.iter().filter(|&&(_, ip, is_v1)| is_wanted(ip, is_v1));
            wanted.fold(0_u64, |indexes, &(index, ..)| indexes | 1_u64.unbounded_shl(index))
        };
        let of_first = |is_of_kind: fn(&Ipv6Addr) -> bool| {
            let first = self.gids.iter().map(|&(_, ip, _)| ip).find(is_of_kind);
            indexes(&|ip, _| Some(ip) == first)
        };
        let (link_local, ipv4) =
            (of_first(Ipv6Addr::is_unicast_link_local), of_first(|ip| ip.to_ipv4_mapped().is_some()));
        let version_1 = indexes(&|_, is_v1| is_v1);
        // A port that had no IPv4 address gets it where Linux would have put it.
        let shift = if ipv4 == 0 { u64::BITS - link_local.leading_zeros() } else { u64::BITS };
        let (ipv4, version_1) = (ipv4 | link_local.unbounded_shl(shift), version_1 | version_1.unbounded_shl(shift));
        if ipv4 != 0 {
            self.card.figures.extend([
                ("link_local_gids", link_local),
                ("ipv4_gids", ipv4),
                ("roce_v1_gids", version_1),
            ]);
        }
    }

    fn finish(mut self) -> Result<Self, Error> {
        if !self.is_infiniband {
            self.note_gid_layout();
            self.card.figures.remove("pkey_tbl_len");
        }
        let Card { name, figures } = &mut self.card;
        if !figures.contains_key(LAST_COMMON) {
            return Err(if figures.contains_key("max_qp") { Error::CutShort } else { Error::NotVerbose }(name.clone()));
        }
        if let [Some(vendor), Some(part)] = self.ids
            && engine::mlx5::drives(vendor, part)
        {
            figures.insert("mlx5", 1);
        }
        let is_it = |vendor: u32, part: &u32| self.ids == [Some(vendor.into()), Some((*part).into())];
        let known = BUILT_IN.iter().find(|known| known.parts.iter().any(|part| is_it(known.vendor, part)));
        if let Some(known) = known {
            figures.entry("max_inline_data").or_insert(known.card().limits().inline.into());
        }
        Ok(self)
    }
}

/// Reads a line such as `GID[  3]: ::ffff:10.0.0.1, RoCE v2`.
fn gid_in(line: &str) -> Option<(u32, Ipv6Addr, bool)> {
    let (index, rest) = line.split_once("GID[")?.1.split_once("]:")?;
    let (address, kind) = rest.split_once(',').unwrap_or((rest, ""));
    Some((index.trim().parse().ok()?, address.trim().parse().ok()?, kind.contains("v1")))
}

/// Each device whose limits it shows. It fails if there is none.
pub fn read(text: &str) -> Result<Vec<Device>, Error> {
    let mut devices = Vec::<Device>::new();
    for (line, text) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        devices.last_mut().into_iter().for_each(|device| device.gids.extend(gid_in(text)));
        let words = Vec::from_iter(text.split_whitespace().flat_map(|word| word.split_inclusive(':')));
        for (&word, &next) in words.iter().zip(words.iter().skip(1).chain([&""])) {
            if word.ends_with("hca_id:") {
                devices.push(Device::new(next));
            } else if let Some(device) = devices.last_mut() {
                let name = || word.trim_end_matches(':').into();
                device.read(word, next).ok_or_else(|| Error::BadFigure { line, name: name(), value: next.into() })?;
            }
        }
    }
    // A session at a terminal may hold the short output first.
    let (short, rest): (Vec<_>, Vec<_>) =
        devices.into_iter().map(Device::finish).partition(|it| matches!(it, Err(Error::NotVerbose(_))));
    if rest.is_empty() {
        return Err(short.into_iter().find_map(Result::err).unwrap_or(Error::NoDevice));
    }
    rest.into_iter().collect()
}
