//! The device, for `/sys` and netlink.

use engine::{Port, Settings};
use intercept::Device;

use crate::umad::adapter::{own_adapter, port_status};
use crate::verbs::{SPEED_IN_100_MBPS, port_attributes};

pub fn describe_device() -> engine::Result<Device> {
    let (settings, port, adapter) = (Settings::from_environment()?, &Port::discover(), own_adapter()?);
    // A program that cannot reach the agent still sees a device, as one does where no agent runs.
    let status = port_status().unwrap_or_default();
    Ok(Device {
        fabric: settings.fabric,
        link: settings.link,
        guid: port.guid,
        node_description: port.node_name().map_or("softfabric".to_owned(), |name| format!("{name} soft0")),
        port: port_attributes(port, adapter.as_ref().map(|adapter| &adapter.node), status.is_down),
        gigabits_per_second: SPEED_IN_100_MBPS / 10,
        gids: port.table().into_iter().map(|(_, entry)| entry).collect(),
        interface: port.gid(1).ok().map(|entry| (entry.interface, entry.interface_index)),
        totals: status.totals,
        traffic: adapter.map(|adapter| adapter.traffic()),
    })
}
