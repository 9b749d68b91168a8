//! The devices, for `/sys` and netlink.

use engine::{Port, Settings};
use intercept::Device;

use crate::umad::adapter::adapter_of;
use crate::verbs::{SPEED_IN_100_MBPS, port_attributes};

/// `None` while a fault has removed it.
fn describe(settings: Settings) -> engine::Result<Option<Device>> {
    let (adapter, ports, status) = (adapter_of(&settings)?, Port::all(&settings), engine::device_status(&settings));
    let describe_port = |port: &Port| intercept::Port {
        number: port.number,
        attributes: port_attributes(port, adapter.as_ref().map(|it| &it.node), status.outage.is_port_down(port.number)),
        gids: port.table(),
        interface: port.gid(1).ok().map(|entry| (entry.interface, entry.interface_index)),
    };
    Ok((!status.outage.is_removed).then(|| Device {
        name: settings.name().into(),
        index: settings.index,
        link: settings.link,
        guid: ports[0].guid,
        node_description: settings.node.as_ref().map_or("softfabric".to_owned(), |name| name.description()),
        ports: ports.iter().map(|port| describe_port(port)).collect(),
        gigabits_per_second: SPEED_IN_100_MBPS / 10,
        totals: status.totals,
        traffic: adapter.as_ref().map(|adapter| adapter.traffic()),
        fabric: settings.fabric.clone(),
    }))
}

pub fn describe_devices() -> engine::Result<Vec<Device>> {
    Settings::of_each_device()?.into_iter().map(describe).filter_map(Result::transpose).collect()
}
