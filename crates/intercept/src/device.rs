//! What `/sys` and netlink show of a device at one moment.

use ctypes::ibv_port_attr;
use engine::status::Counters;
use engine::subnet::{Calls, Counter, Link, PortCounters};
use engine::{Fabric, GidEntry, LinkKind, Settings};

use crate::{link_of, port_attributes};

pub struct Device {
    pub fabric: Fabric,
    pub name: String,
    pub index: usize,
    pub link: LinkKind,
    pub guid: [u8; 8],
    pub system_guid: [u8; 8],
    pub node_description: String,
    pub ports: Vec<Port>,
    /// Of all the fabric's processes.
    pub totals: Counters,
}

pub struct Port {
    pub number: u8,
    pub attributes: ibv_port_attr,
    pub link: Link,
    pub pkeys: Vec<u16>,
    /// Present on InfiniBand.
    pub counters: Option<PortCounters>,
    /// How often a fault has taken it down.
    pub times_down: u16,
    /// Each with its index.
    pub gids: Vec<(usize, GidEntry)>,
    /// The name and index of the network interface of a RoCE or iWARP port.
    pub interface: Option<(String, u32)>,
}

/// Describes the devices that are present.
pub type Describe = fn() -> engine::Result<Vec<Device>>;

impl Device {
    /// `None` while a fault has removed it. One on InfiniBand needs its `subnet`.
    pub fn of(settings: &Settings, subnet: Option<Calls<'_>>) -> engine::Result<Option<Self>> {
        let (ports, status, mut counters) = (engine::Port::all(settings), engine::device_status(settings), Vec::new());
        if let Some((subnet, node)) = subnet.zip(settings.node.as_ref()) {
            ports.iter().zip(subnet.ports(node.info.guid)?).for_each(|(port, status)| port.set_status(status.into()));
            counters = subnet.counters(node.info.guid)?;
        }
        let describe_port = |port: &engine::Port| Port {
            number: port.number,
            attributes: port_attributes(port, status.outage.is_port_down(port.number)),
            link: link_of(port),
            pkeys: port.pkeys(),
            counters: counters.get(usize::from(port.number - 1)).copied(),
            times_down: status.outage.times_down[usize::from(port.number - 1)],
            gids: port.table(),
            interface: port.gid(port.primary_index().into()).ok().map(|entry| (entry.interface, entry.interface_index)),
        };
        Ok((!status.outage.is_removed).then(|| Self {
            name: settings.name().into(),
            index: settings.index,
            link: settings.link,
            guid: ports[0].guid,
            system_guid: settings.node.as_ref().map_or(ports[0].guid, |node| node.info.system_guid.to_be_bytes()),
            node_description: settings.node.as_ref().map_or("softfabric", |node| &node.info.description).into(),
            ports: ports.iter().map(|port| describe_port(port)).collect(),
            totals: status.totals,
            fabric: settings.fabric.clone(),
        }))
    }

    /// The standard counters that are counted for a port. As on any card, data is counted in words of four bytes.
    pub(crate) fn counters(&self, port: &Port) -> Vec<(&'static str, u64)> {
        // What stays on this host leaves through the port and comes back through it.
        let received = self.totals.bytes.saturating_sub(self.totals.wire_bytes) + self.totals.wire_bytes_received;
        let on_ethernet = |(counter, none): (Counter, u64)| match counter {
            Counter::LinkDowned => Some((counter, port.times_down.into())),
            // Traffic is counted by device, and in bytes alone.
            Counter::SentWords => (self.ports.len() == 1).then_some((counter, self.totals.bytes / 4)),
            Counter::ReceivedWords => (self.ports.len() == 1).then_some((counter, received / 4)),
            Counter::SentPackets | Counter::ReceivedPackets => None,
            // The rest count the faults of a cable or of a subnet, and it has neither.
            _ => Some((counter, none)),
        };
        let counters = match port.counters {
            Some(counters) => Vec::from_iter(counters.all()),
            None => PortCounters::default().all().filter_map(on_ethernet).collect(),
        };
        counters.into_iter().map(|(counter, value)| (counter.file_name(), value)).collect()
    }
}
