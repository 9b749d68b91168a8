//! What the tree holds: the answers of `ibv_query_device` and `ibv_query_port`, formatted as Linux formats them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use engine::LinkKind;
use engine::limits::MAX_DEVICES;

use crate::{Device, Port};

#[derive(Hash)]
pub enum Entry {
    Line(String),
    Link(String),
    Directory,
}

/// Stands for `/sys/class` when that is listed.
pub const LISTING: &str = "classes";
/// UCX and NCCL take these to mean that GPU memory can be registered. So they exist for a process in which it can, and
/// for no other, whatever modules the machine has.
pub const PEER_MEMORY: [&str; 3] =
    ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem", "/sys/kernel/mm/memory_peers"];
/// Where in a tree those lie.
pub const WITH_GPU: &str = "gpu";
const STATES: [&str; 5] = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"];
const PHYSICAL_STATES: [&str; 6] = ["<unknown>", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp"];

/// Formats a GUID or GID as in `0002:c903:0000:0001`.
fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn numbered(number: usize, names: &[&str]) -> String {
    format!("{number}: {}", names.get(number).unwrap_or(&"<unknown>"))
}

/// What `device` leads to. hwloc shows only a device for which that is a link.
fn parent(device: &Device) -> String {
    if device.index == 0 { "softfabric".into() } else { format!("softfabric.{}", device.index) }
}

/// The number in the names of a port's `umad` and `issm` devices.
pub fn mad_device_number(device: usize, port: u8) -> usize {
    device + MAX_DEVICES * usize::from(port - 1)
}

fn directory(device: &Device) -> String {
    format!("sys/devices/{}/infiniband/{}", parent(device), device.name)
}

/// The files that change while a device stays the same one, each with its path relative to the root directory.
pub fn changing(device: &Device) -> Vec<(String, String)> {
    let states = device.ports.iter().flat_map(|Port { number, attributes, .. }| {
        [
            (format!("ports/{number}/state"), numbered(attributes.state as usize, &STATES)),
            (format!("ports/{number}/phys_state"), numbered(attributes.phys_state.into(), &PHYSICAL_STATES)),
        ]
    });
    let of_port = |port: &Port| {
        let directory = format!("ports/{}/counters", port.number);
        device.counters(port).into_iter().map(move |counter| (directory.clone(), counter))
    };
    // Linux too has a place for counters that belong to no one port.
    let place = if device.ports.len() == 1 { "ports/1/hw_counters" } else { "hw_counters" };
    let counters = device
        .ports
        .iter()
        .flat_map(of_port)
        .chain(device.totals.all().into_iter().map(|counter| (place.into(), counter)));
    let counters = counters.map(|(directory, (name, value))| (format!("{directory}/{name}"), value.to_string()));
    counters.chain(states).map(|(name, text)| (format!("{}/{name}", directory(device)), text)).collect()
}

fn of_port(
    device: &Device,
    Port { number, attributes, link, pkeys, gids, .. }: &Port,
) -> impl Iterator<Item = (String, String)> {
    let is_infiniband = device.link == LinkKind::InfiniBand;
    let mut files = vec![
        ("link_layer".to_owned(), if is_infiniband { "InfiniBand" } else { "Ethernet" }.to_owned()),
        (
            "rate".into(),
            format!(
                "{} Gb/sec ({}X {})",
                f64::from(link.megabits_per_second()) / 1000.0,
                link.lanes,
                link.speed.name()
            ),
        ),
        ("lid".into(), format!("{:#x}", attributes.lid)),
        ("lid_mask_count".into(), attributes.lmc.to_string()),
        ("sm_lid".into(), format!("{:#x}", attributes.sm_lid)),
        ("sm_sl".into(), attributes.sm_sl.to_string()),
        ("cap_mask".into(), format!("{:#010x}", attributes.port_cap_flags)),
    ];
    files.extend(pkeys.iter().enumerate().map(|(index, key)| (format!("pkeys/{index}"), format!("{key:#06x}"))));
    for index in 0..attributes.gid_tbl_len as usize {
        let entry = gids.iter().find(|(its, _)| *its == index).map(|(_, entry)| entry);
        files.push((format!("gids/{index}"), in_groups(&entry.map_or([0; 16], |entry| entry.gid.0))));
        // Linux fails a read of these for an empty GID table entry. Here they are absent.
        if let Some(entry) = entry {
            let kind = if device.link == LinkKind::Roce && !entry.is_v1 { "RoCE v2" } else { "IB/RoCE v1" };
            files.push((format!("gid_attrs/types/{index}"), kind.into()));
            files.extend((!is_infiniband).then(|| (format!("gid_attrs/ndevs/{index}"), entry.interface.clone())));
        }
    }
    files.into_iter().map(move |(name, text)| (format!("ports/{number}/{name}"), text))
}

fn of_device(device: &Device) -> Vec<(String, Entry)> {
    let (Device { name, index, .. }, directory) = (device, directory(device));
    let files = [
        ("node_type".to_owned(), if device.link == LinkKind::Iwarp { "4: RNIC" } else { "1: CA" }.to_owned()),
        ("node_guid".into(), in_groups(&device.guid)),
        ("sys_image_guid".into(), in_groups(&device.system_guid)),
        ("node_desc".into(), device.node_description.clone()),
        ("fw_ver".into(), env!("CARGO_PKG_VERSION").into()),
        ("board_id".into(), "softfabric".into()),
        ("hca_type".into(), "softfabric".into()),
    ];
    let files = files.into_iter().chain(device.ports.iter().flat_map(|port| of_port(device, port)));
    let mut entries: Vec<_> = files.map(|(file, text)| (format!("{directory}/{file}"), Entry::Line(text))).collect();
    let (parent, is_infiniband) = (parent(device), device.link == LinkKind::InfiniBand);
    let uverbs = format!("infiniband_verbs/uverbs{index}");
    let of_port = |port: &Port| {
        ["umad", "issm"].map(|kind| (format!("{kind}{}", mad_device_number(*index, port.number)), port.number))
    };
    let for_mads = Vec::from_iter(device.ports.iter().filter(|_| is_infiniband).flat_map(of_port));
    let mut line =
        |path: String, text: &str| entries.push((format!("sys/devices/{parent}/{path}"), Entry::Line(text.into())));
    line(format!("{uverbs}/abi_version"), "1");
    line(format!("{uverbs}/ibdev"), name);
    for (file, port) in &for_mads {
        line(format!("infiniband_mad/{file}/ibdev"), name);
        line(format!("infiniband_mad/{file}/port"), &port.to_string());
    }
    // The device belongs to no NUMA node.
    line("numa_node".into(), "-1");

    let mut link = |path: String, target: &str| entries.push((path, Entry::Link(target.into())));
    for member in [format!("infiniband/{name}"), uverbs]
        .into_iter()
        .chain(for_mads.iter().map(|(file, _)| format!("infiniband_mad/{file}")))
    {
        link(format!("sys/class/{member}"), &format!("../../devices/{parent}/{member}"));
        link(format!("sys/devices/{parent}/{member}/device"), &format!("../../../{parent}"));
    }
    for (interface, _) in device.ports.iter().filter_map(|port| port.interface.as_ref()) {
        link(format!("sys/devices/{parent}/net/{interface}"), &format!("/sys/class/net/{interface}"));
        link(format!("sys/class/net/{interface}/device"), &format!("../../../devices/{parent}"));
    }
    // Programs check that these are character devices which they may open. Only the libraries would use them.
    for file in for_mads.into_iter().map(|(file, _)| file).chain([format!("uverbs{index}")]) {
        link(format!("dev/infiniband/{file}"), "/dev/null");
    }
    entries
}

/// All that lies in the devices' own directories and classes, by its path from `/sys`.
pub fn own_entries(devices: &[Device]) -> BTreeMap<PathBuf, Entry> {
    let current = devices.iter().flat_map(changing).map(|(path, text)| (path, Entry::Line(text)));
    let within =
        |path: &str| path.strip_prefix("sys/").filter(|path| !path.starts_with("class/net/")).map(PathBuf::from);
    contents(devices).into_iter().chain(current).filter_map(|(path, entry)| Some((within(&path)?, entry))).collect()
}

/// Every other file, and the links. Where ports share an interface, the first has the link from it.
pub fn contents(devices: &[Device]) -> BTreeMap<String, Entry> {
    let mut entries = BTreeMap::from_iter(devices.iter().rev().flat_map(of_device));
    let has_mads = devices.iter().any(|device| device.link == LinkKind::InfiniBand);
    entries.insert("sys/class/infiniband".into(), Entry::Directory);
    entries.insert("sys/class/infiniband_verbs/abi_version".into(), Entry::Line("6".into()));
    entries.extend(has_mads.then(|| ("sys/class/infiniband_mad/abi_version".into(), Entry::Line("5".into()))));
    for (name, text) in [("version", env!("CARGO_PKG_VERSION")), ("initstate", "live")] {
        entries.insert(format!("{WITH_GPU}{}/{name}", PEER_MEMORY[0]), Entry::Line(text.into()));
    }
    entries
        .insert(format!("{WITH_GPU}{}/nv_mem/version", PEER_MEMORY[2]), Entry::Line(env!("CARGO_PKG_VERSION").into()));
    let mut link = |path: String, target: &str| _ = entries.insert(path, Entry::Link(target.into()));
    link("dev/infiniband/rdma_cm".into(), "/dev/null");
    let classes = std::fs::read_dir("/sys/class/.").into_iter().flatten().flatten();
    for class in
        classes.filter_map(|class| class.file_name().into_string().ok()).filter(|it| !it.starts_with("infiniband"))
    {
        link(format!("{LISTING}/{class}"), &format!("/sys/class/{class}"));
    }
    for class in ["infiniband", "infiniband_verbs"].into_iter().chain(has_mads.then_some("infiniband_mad")) {
        link(format!("{LISTING}/{class}"), &format!("../sys/class/{class}"));
    }
    entries
}
