//! What `/sys` and netlink show of a device at one moment.

use ctypes::ibv_port_attr;
use engine::status::Counters;
use engine::{Fabric, GidEntry, LinkKind, Settings};

use crate::{SPEED_IN_100_MBPS, port_attributes};

pub struct Device {
    pub fabric: Fabric,
    pub name: String,
    pub index: usize,
    pub link: LinkKind,
    pub guid: [u8; 8],
    pub node_description: String,
    pub ports: Vec<Port>,
    pub gigabits_per_second: u64,
    /// Of all the fabric's processes.
    pub totals: Counters,
    /// On InfiniBand, the words that the adapter has sent and received, and then the packets.
    pub traffic: Option<[u64; 4]>,
}

pub struct Port {
    pub number: u8,
    pub attributes: ibv_port_attr,
    /// Each with its index.
    pub gids: Vec<(usize, GidEntry)>,
    /// The name and index of the network interface of a RoCE or iWARP port.
    pub interface: Option<(String, u32)>,
}

/// Describes the devices that are present.
pub type Describe = fn() -> engine::Result<Vec<Device>>;

impl Device {
    /// `None` while a fault has removed it. On InfiniBand, `adapter` is its LID and its [`Self::traffic`].
    pub fn of(settings: &Settings, adapter: Option<(u16, [u64; 4])>) -> Option<Self> {
        let (ports, status, (lid, traffic)) =
            (engine::Port::all(settings), engine::device_status(settings), adapter.unzip());
        let describe_port = |port: &engine::Port| Port {
            number: port.number,
            attributes: port_attributes(port, lid, status.outage.is_port_down(port.number)),
            gids: port.table(),
            interface: port.gid(1).ok().map(|entry| (entry.interface, entry.interface_index)),
        };
        (!status.outage.is_removed).then(|| Self {
            name: settings.name().into(),
            index: settings.index,
            link: settings.link,
            guid: ports[0].guid,
            node_description: settings.node.as_ref().map_or("softfabric".to_owned(), |name| name.description()),
            ports: ports.iter().map(|port| describe_port(port)).collect(),
            gigabits_per_second: SPEED_IN_100_MBPS / 10,
            totals: status.totals,
            traffic,
            fabric: settings.fabric.clone(),
        })
    }

    /// The standard counters that are counted. As on any card, data is counted in words of four bytes.
    pub(crate) fn counters(&self) -> Vec<(&'static str, u64)> {
        const NAMES: [&str; 4] = ["port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets"];
        // What stays on this host leaves through the port and comes back through it.
        let received = self.totals.bytes.saturating_sub(self.totals.wire_bytes) + self.totals.wire_bytes_received;
        let values = self.traffic.map_or_else(|| vec![self.totals.bytes / 4, received / 4], Vec::from);
        NAMES.into_iter().zip(values).collect()
    }

    /// The device's own counters, which are the totals of `softfabric status`.
    pub(crate) fn hw_counters(&self) -> [(&'static str, u64); 6] {
        let totals = self.totals;
        [
            ("messages", totals.messages),
            ("bytes", totals.bytes),
            ("wire_messages", totals.wire_messages),
            ("wire_bytes", totals.wire_bytes),
            ("wire_bytes_received", totals.wire_bytes_received),
            ("errors", totals.errors),
        ]
    }
}
