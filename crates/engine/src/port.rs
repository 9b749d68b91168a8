//! The device's one port: its identity, MTU and GID table, all taken from the host's interfaces.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::OnceLock;

use agent::subnet::{NodeName, Station};
use sys::{Interface, PerProcess};
use wire::{Gid, Mtu};

use crate::limits::GID_TABLE_LENGTH;
use crate::{Error, Result};

/// The longest headers around a packet's payload: IPv6, UDP, BTH, XRCETH, RETH, immediate data and ICRC.
const HEADERS: u32 = 40 + 8 + 12 + 4 + 16 + 4 + 4;
/// For a host with no hardware address. The first byte marks it as locally administered.
const DEFAULT_MAC: [u8; 6] = *b"\x02SF\0\0\x01";

#[derive(Clone, Debug)]
pub struct GidEntry {
    pub gid: Gid,
    pub interface: String,
    pub interface_index: u32,
}

#[derive(Debug)]
pub struct Port {
    pub guid: [u8; 8],
    pub mac: [u8; 6],
    pub mtu: Mtu,
    /// Index 0 is link-local, index 1 the primary IPv4 address.
    pub gids: Vec<GidEntry>,
    /// Every address of the host, of which the table holds only the first few.
    addresses: Vec<Gid>,
    /// On InfiniBand, the adapter's name and its one GID. `gids` then serves only the connection manager.
    adapter: Option<(NodeName, GidEntry)>,
}

impl Port {
    pub const NUMBER: u8 = 1;

    /// The port as it was when this process first asked.
    pub fn get() -> &'static Self {
        static PORT: PerProcess<OnceLock<Port>> = PerProcess::new();
        PORT.get().get_or_init(Self::discover)
    }

    fn discover() -> Self {
        let routed = default_route_interface();
        let mut found = if_addrs::get_if_addrs().unwrap_or_default();
        found.retain(|address| Interface::named(&address.name).is_ok_and(|interface| interface.is_up));
        found.sort_by_key(|address| {
            (address.is_loopback(), Some(&address.name) != routed.as_ref(), address.ip().is_ipv6())
        });
        let entry = |ip: IpAddr, of: Option<&if_addrs::Interface>| GidEntry {
            gid: ip.into(),
            interface: of.map_or("lo", |address| &address.name).to_owned(),
            interface_index: of.and_then(|address| address.index).unwrap_or(1),
        };
        let ipv4 = found.iter().find(|address| address.ip().is_ipv4());
        let primary = ipv4.filter(|address| !address.is_loopback()).or(found.first());
        let interface = primary.and_then(|address| Interface::named(&address.name).ok());
        let mac = interface.map(|interface| interface.mac).filter(|mac| *mac != [0; 6]).unwrap_or(DEFAULT_MAC);
        let guid = [mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]];
        let link_local = found
            .iter()
            .filter(|address| Some(&address.name) == primary.map(|primary| &primary.name))
            .map(if_addrs::Interface::ip)
            .find(|ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
            .unwrap_or(IpAddr::from((0xfe80 << 112 | u128::from(u64::from_be_bytes(guid))).to_be_bytes()));
        let mut gids = vec![
            entry(link_local, primary),
            entry(ipv4.map_or(Ipv4Addr::LOCALHOST.into(), if_addrs::Interface::ip), ipv4),
        ];
        for address in &found {
            if gids.iter().all(|known| known.gid != address.ip().into()) {
                gids.push(entry(address.ip(), Some(address)));
            }
        }
        let addresses = gids.iter().map(|entry| entry.gid).collect();
        gids.truncate(GID_TABLE_LENGTH);
        let fits = |mtu: &Mtu| interface.is_none_or(|interface| mtu.bytes() + HEADERS <= interface.mtu);
        let Ok(Some(name)) = crate::settings::node_name() else {
            let mtu = Mtu::ALL.into_iter().rfind(fits).unwrap_or(Mtu::Bytes256);
            return Self { guid, mac, mtu, gids, addresses, adapter: None };
        };
        let guid = name.guid();
        let entry = GidEntry { gid: Station { guid, lid: 0 }.gid(), interface: String::new(), interface_index: 0 };
        Self { guid: guid.to_be_bytes(), mac, mtu: Mtu::Bytes4096, gids, addresses, adapter: Some((name, entry)) }
    }

    /// Present on InfiniBand.
    pub fn node_name(&self) -> Option<&NodeName> {
        self.adapter.as_ref().map(|(name, _)| name)
    }

    /// The GID table that programs see.
    pub fn table(&self) -> &[GidEntry] {
        self.adapter.as_ref().map_or(&self.gids, |(_, entry)| std::slice::from_ref(entry))
    }

    pub fn check_number(number: u32) -> Result<()> {
        if number == u32::from(Self::NUMBER) { Ok(()) } else { Err(Error::invalid("the port number", number, "1")) }
    }

    pub fn gid(&self, index: i64) -> Result<&GidEntry> {
        let entry = usize::try_from(index).ok().and_then(|index| self.table().get(index));
        entry.ok_or(Error::NoSuchGid { index, last: self.table().len() - 1 })
    }

    pub fn index_of(&self, gid: Gid) -> Option<usize> {
        self.table().iter().position(|entry| entry.gid == gid)
    }

    pub fn has_address(&self, gid: Gid) -> bool {
        self.addresses.contains(&gid)
    }

    /// Whether IP packets to it stay on this host.
    pub fn is_local(&self, gid: Gid) -> bool {
        gid.ip().is_loopback() || self.has_address(gid)
    }
}

fn default_route_interface() -> Option<String> {
    let routes = std::fs::read_to_string("/proc/thread-self/net/route").ok()?;
    routes.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let (name, destination) = (fields.next()?, fields.next()?);
        (destination == "00000000").then(|| name.to_owned())
    })
}
