//! What the tree holds: the answers of `ibv_query_device` and `ibv_query_port`, formatted as Linux formats them.

use ctypes::ibv_port_attr;
use engine::limits::{GID_TABLE_LENGTH, PKEY};
use engine::{GidEntry, LinkKind};

/// The facts about a device and its port that sysfs shows.
pub struct Device {
    pub link: LinkKind,
    pub guid: [u8; 8],
    pub node_description: String,
    pub port: ibv_port_attr,
    pub gigabits_per_second: u64,
    pub gids: Vec<GidEntry>,
    /// The network interface of a RoCE or iWARP port.
    pub interface: Option<String>,
}

#[derive(Hash)]
pub enum Entry {
    Line(String),
    Link(String),
}

const DEVICE: &str = "sys/class/infiniband/soft0";
const STATES: [&str; 5] = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"];
const PHYSICAL_STATES: [&str; 6] = ["<unknown>", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp"];

/// Formats a GUID or GID as in `0002:c903:0000:0001`.
fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn numbered(number: usize, names: &[&str]) -> String {
    format!("{number}: {}", names.get(number).unwrap_or(&"<unknown>"))
}

/// Every file and link, each with its path relative to the root directory.
pub fn contents(device: &Device) -> Vec<(String, Entry)> {
    let (attributes, is_infiniband) = (&device.port, device.link == LinkKind::InfiniBand);
    let mut of_device = vec![
        ("node_type".to_owned(), if device.link == LinkKind::Iwarp { "4: RNIC" } else { "1: CA" }.to_owned()),
        ("node_guid".into(), in_groups(&device.guid)),
        ("sys_image_guid".into(), in_groups(&device.guid)),
        ("node_desc".into(), device.node_description.clone()),
        ("fw_ver".into(), env!("CARGO_PKG_VERSION").into()),
        // The device belongs to no NUMA node.
        ("device/numa_node".into(), "-1".into()),
        ("ports/1/state".into(), numbered(attributes.state as usize, &STATES)),
        ("ports/1/phys_state".into(), numbered(attributes.phys_state.into(), &PHYSICAL_STATES)),
        ("ports/1/link_layer".into(), if is_infiniband { "InfiniBand" } else { "Ethernet" }.into()),
        ("ports/1/rate".into(), format!("{} Gb/sec (4X EDR)", device.gigabits_per_second)),
        ("ports/1/lid".into(), format!("{:#x}", attributes.lid)),
        ("ports/1/lid_mask_count".into(), attributes.lmc.to_string()),
        ("ports/1/sm_lid".into(), format!("{:#x}", attributes.sm_lid)),
        ("ports/1/sm_sl".into(), attributes.sm_sl.to_string()),
        ("ports/1/cap_mask".into(), format!("{:#010x}", attributes.port_cap_flags)),
        ("ports/1/pkeys/0".into(), format!("{PKEY:#06x}")),
    ];
    for index in 0..GID_TABLE_LENGTH {
        let entry = device.gids.get(index);
        of_device.push((format!("ports/1/gids/{index}"), in_groups(&entry.map_or([0; 16], |entry| entry.gid.0))));
        // Linux fails a read of these for an empty GID table entry. Here they are absent.
        if let Some(entry) = entry {
            let kind = if device.link == LinkKind::Roce { "RoCE v2" } else { "IB/RoCE v1" };
            of_device.push((format!("ports/1/gid_attrs/types/{index}"), kind.into()));
            of_device.extend(
                (!is_infiniband).then(|| (format!("ports/1/gid_attrs/ndevs/{index}"), entry.interface.clone())),
            );
        }
    }
    let mut entries: Vec<_> =
        of_device.into_iter().map(|(name, text)| (format!("{DEVICE}/{name}"), Entry::Line(text))).collect();
    let mut line = |path: &str, text: &str| entries.push((format!("sys/class/{path}"), Entry::Line(text.into())));
    line("infiniband_verbs/abi_version", "6");
    line("infiniband_verbs/uverbs0/abi_version", "1");
    line("infiniband_verbs/uverbs0/ibdev", "soft0");
    if is_infiniband {
        line("infiniband_mad/abi_version", "5");
        line("infiniband_mad/umad0/ibdev", "soft0");
        line("infiniband_mad/umad0/port", "1");
    }

    let mut link = |path: String, target: &str| entries.push((path, Entry::Link(target.into())));
    link(format!("{DEVICE}/device/infiniband/soft0"), "../..");
    link(format!("{DEVICE}/device/infiniband_verbs/uverbs0"), "../../../../infiniband_verbs/uverbs0");
    link("sys/class/infiniband_verbs/uverbs0/device".into(), "../../infiniband/soft0/device");
    if let Some(interface) = &device.interface {
        link(format!("{DEVICE}/device/net/{interface}"), &format!("/sys/class/net/{interface}"));
    }
    // Programs check that these are character devices which they may open. Only the libraries would use them.
    for name in ["uverbs0", "rdma_cm"].into_iter().chain(is_infiniband.then_some("umad0")) {
        link(format!("dev/infiniband/{name}"), "/dev/null");
    }
    entries
}
