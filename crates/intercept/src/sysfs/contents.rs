//! What the tree holds: the answers of `ibv_query_device` and `ibv_query_port`, formatted as Linux formats them.

use engine::LinkKind;
use engine::limits::{GID_TABLE_LENGTH, PKEY};

use crate::Device;

#[derive(Hash)]
pub enum Entry {
    Line(String),
    Link(String),
}

const DEVICE: &str = "sys/class/infiniband/soft0";
/// What `device` leads to. hwloc shows only a device for which that is a link.
const PARENT: &str = "sys/devices/softfabric";
/// Stands for `/sys/class` when that is listed.
pub const LISTING: &str = "classes";
const STATES: [&str; 5] = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"];
const PHYSICAL_STATES: [&str; 6] = ["<unknown>", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp"];

/// Formats a GUID or GID as in `0002:c903:0000:0001`.
fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn numbered(number: usize, names: &[&str]) -> String {
    format!("{number}: {}", names.get(number).unwrap_or(&"<unknown>"))
}

/// The files that change while a device stays the same one, each with its path relative to the root directory.
pub fn changing(device: &Device) -> Vec<(String, String)> {
    let states = [
        ("state".to_owned(), numbered(device.port.state as usize, &STATES)),
        ("phys_state".to_owned(), numbered(device.port.phys_state.into(), &PHYSICAL_STATES)),
    ];
    let counters = device.counters().into_iter().map(|counter| ("counters", counter));
    let counters = counters.chain(device.hw_counters().map(|counter| ("hw_counters", counter)));
    let counters = counters.map(|(directory, (name, value))| (format!("{directory}/{name}"), value.to_string()));
    counters.chain(states).map(|(name, text)| (format!("{DEVICE}/ports/1/{name}"), text)).collect()
}

/// Every other file, and the links.
pub fn contents(device: &Device) -> Vec<(String, Entry)> {
    let (attributes, is_infiniband) = (&device.port, device.link == LinkKind::InfiniBand);
    let mut of_device = vec![
        ("node_type".to_owned(), if device.link == LinkKind::Iwarp { "4: RNIC" } else { "1: CA" }.to_owned()),
        ("node_guid".into(), in_groups(&device.guid)),
        ("sys_image_guid".into(), in_groups(&device.guid)),
        ("node_desc".into(), device.node_description.clone()),
        ("fw_ver".into(), env!("CARGO_PKG_VERSION").into()),
        ("board_id".into(), "softfabric".into()),
        ("hca_type".into(), "softfabric".into()),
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
    // The device belongs to no NUMA node.
    entries.push((format!("{PARENT}/numa_node"), Entry::Line("-1".into())));

    let mut link = |path: String, target: &str| entries.push((path, Entry::Link(target.into())));
    link(format!("{DEVICE}/device"), "../../../devices/softfabric");
    link(format!("{PARENT}/infiniband/soft0"), "../../../class/infiniband/soft0");
    link(format!("{PARENT}/infiniband_verbs/uverbs0"), "../../../class/infiniband_verbs/uverbs0");
    link("sys/class/infiniband_verbs/uverbs0/device".into(), "../../../devices/softfabric");
    if let Some((interface, _)) = &device.interface {
        link(format!("{PARENT}/net/{interface}"), &format!("/sys/class/net/{interface}"));
        link(format!("sys/class/net/{interface}/device"), "../../../devices/softfabric");
    }
    let classes = std::fs::read_dir("/sys/class/.").into_iter().flatten().flatten();
    let mut classes: Vec<_> = classes.filter_map(|class| class.file_name().into_string().ok()).collect();
    classes.sort();
    for class in classes.iter().filter(|class| !class.starts_with("infiniband")) {
        link(format!("{LISTING}/{class}"), &format!("/sys/class/{class}"));
    }
    for class in ["infiniband", "infiniband_verbs"].into_iter().chain(is_infiniband.then_some("infiniband_mad")) {
        link(format!("{LISTING}/{class}"), &format!("../sys/class/{class}"));
    }
    // Programs check that these are character devices which they may open. Only the libraries would use them.
    for name in ["uverbs0", "rdma_cm"].into_iter().chain(is_infiniband.then_some("umad0")) {
        link(format!("dev/infiniband/{name}"), "/dev/null");
    }
    entries
}
