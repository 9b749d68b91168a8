//! What the tree holds: the answers of `ibv_query_device` and `ibv_query_port`, in the words that Linux gives them.

use engine::limits::{GID_TABLE_LENGTH, PKEY};
use engine::{Node, Port, Settings};

use crate::failure::Error;
use crate::verbs::{SPEED_IN_100_MBPS, is_iwarp, is_roce, port_attributes};

#[derive(Hash)]
pub enum Entry {
    Line(String),
    Link(String),
}

const DEVICE: &str = "sys/class/infiniband/soft0";
const STATES: [&str; 5] = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"];
const PHYSICAL_STATES: [&str; 6] = ["<unknown>", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp"];

/// `0002:c903:0000:0001`.
fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn numbered(number: usize, names: &[&str]) -> String {
    format!("{number}: {}", names.get(number).unwrap_or(&"<unknown>"))
}

/// Each file's path, without its first slash.
pub fn contents() -> Result<Vec<(String, Entry)>, Error> {
    let (port, node) = (Port::get(), Node::get(&Settings::from_environment()?)?);
    let attributes = port_attributes(port, node);
    let description = port.node_name().map_or("softfabric".to_owned(), |name| format!("{name} soft0"));
    let mut of_device = vec![
        ("node_type".to_owned(), if is_iwarp() { "4: RNIC" } else { "1: CA" }.to_owned()),
        ("node_guid".into(), in_groups(&port.guid)),
        ("sys_image_guid".into(), in_groups(&port.guid)),
        ("node_desc".into(), description),
        ("fw_ver".into(), env!("CARGO_PKG_VERSION").into()),
        // It is near every CPU.
        ("device/numa_node".into(), "-1".into()),
        ("ports/1/state".into(), numbered(attributes.state as usize, &STATES)),
        ("ports/1/phys_state".into(), numbered(attributes.phys_state.into(), &PHYSICAL_STATES)),
        ("ports/1/link_layer".into(), if node.is_some() { "InfiniBand" } else { "Ethernet" }.into()),
        ("ports/1/rate".into(), format!("{} Gb/sec (4X EDR)", SPEED_IN_100_MBPS / 10)),
        ("ports/1/lid".into(), format!("{:#x}", attributes.lid)),
        ("ports/1/lid_mask_count".into(), attributes.lmc.to_string()),
        ("ports/1/sm_lid".into(), format!("{:#x}", attributes.sm_lid)),
        ("ports/1/sm_sl".into(), attributes.sm_sl.to_string()),
        ("ports/1/cap_mask".into(), format!("{:#010x}", attributes.port_cap_flags)),
        ("ports/1/pkeys/0".into(), format!("{PKEY:#06x}")),
    ];
    for index in 0..GID_TABLE_LENGTH {
        let entry = port.table().get(index);
        of_device.push((format!("ports/1/gids/{index}"), in_groups(&entry.map_or([0; 16], |entry| entry.gid.0))));
        // Linux fails a read of these for an empty place. Here they are absent.
        if let Some(entry) = entry {
            let kind = if is_roce() { "RoCE v2" } else { "IB/RoCE v1" };
            of_device.push((format!("ports/1/gid_attrs/types/{index}"), kind.into()));
            of_device
                .extend(node.is_none().then(|| (format!("ports/1/gid_attrs/ndevs/{index}"), entry.interface.clone())));
        }
    }
    let mut entries: Vec<_> =
        of_device.into_iter().map(|(name, text)| (format!("{DEVICE}/{name}"), Entry::Line(text))).collect();
    let mut line = |path: &str, text: &str| entries.push((format!("sys/class/{path}"), Entry::Line(text.into())));
    line("infiniband_verbs/abi_version", "6");
    line("infiniband_verbs/uverbs0/abi_version", "1");
    line("infiniband_verbs/uverbs0/ibdev", "soft0");
    if node.is_some() {
        line("infiniband_mad/abi_version", "5");
        line("infiniband_mad/umad0/ibdev", "soft0");
        line("infiniband_mad/umad0/port", "1");
    }

    let mut link = |path: String, target: &str| entries.push((path, Entry::Link(target.into())));
    link(format!("{DEVICE}/device/infiniband/soft0"), "../..");
    link(format!("{DEVICE}/device/infiniband_verbs/uverbs0"), "../../../../infiniband_verbs/uverbs0");
    link("sys/class/infiniband_verbs/uverbs0/device".into(), "../../infiniband/soft0/device");
    if node.is_none() {
        let interface = &port.gids[1].interface;
        link(format!("{DEVICE}/device/net/{interface}"), &format!("/sys/class/net/{interface}"));
    }
    // Programs check that these are character devices which they may open. Only the libraries would use them.
    for name in ["uverbs0", "rdma_cm"].into_iter().chain(node.map(|_| "umad0")) {
        link(format!("dev/infiniband/{name}"), "/dev/null");
    }
    Ok(entries)
}
