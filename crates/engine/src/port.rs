//! A port of a device: its identity, MTU and GID table, all taken from the host's interfaces, and the addresses that it
//! accepts.

use std::net::{IpAddr, Ipv4Addr};

use agent::subnet::{NodeName, PortAddress};
use procfs_core::FromRead;
use procfs_core::net::RouteEntries;
use sys::Interface;
use verbs::limits::GID_TABLE_LENGTH;
use verbs::{Address, AddressAttributes, GRH_LENGTH, Reach};
use wire::mad::attributes::FIRST_MULTICAST_LID;
use wire::{Gid, Mtu};

use crate::error::{Error, Result};

/// The longest headers around a packet's payload: IPv6, UDP, BTH, XRCETH, RETH, immediate data and ICRC.
const HEADERS: u32 = 40 + 8 + 12 + 4 + 16 + 4 + 4;
/// For a host with no hardware address. The first byte hazards it as locally administered.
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

    /// The port that a device would have if it were opened now, with the adapter that the environment names.
    pub fn discover() -> Self {
        Self::new(crate::settings::node_name().ok().flatten())
    }

    pub(crate) fn new(node: Option<NodeName>) -> Self {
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
        let Some(name) = node else {
            let mtu = Mtu::ALL.into_iter().rfind(fits).unwrap_or(Mtu::Bytes256);
            return Self { guid, mac, mtu, gids, addresses, adapter: None };
        };
        let guid = name.guid();
        let entry = GidEntry { gid: PortAddress { guid, lid: 0 }.gid(), interface: String::new(), interface_index: 0 };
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

    /// The index of a source address. One that the table lacks, such as 127.0.0.2, gets the first of its family.
    pub(crate) fn source_index(&self, source: Gid) -> u8 {
        self.index_of(source).unwrap_or(usize::from(source.ip().is_ipv4())) as u8
    }

    /// The address's source, or one of the destination's family: a group may be of another than the GID index.
    pub(crate) fn source_for_wire(&self, address: &Address) -> &GidEntry {
        let is_ipv4 = address.attributes.destination.ip().is_ipv4();
        let chosen = self.gids.get(usize::from(address.attributes.source_index));
        chosen.filter(|entry| entry.gid.ip().is_ipv4() == is_ipv4).unwrap_or(&self.gids[usize::from(is_ipv4)])
    }

    pub fn address(&self, attributes: AddressAttributes) -> Result<Address> {
        let AddressAttributes { lid, is_global, destination: to, .. } = attributes;
        Self::check_number(attributes.port.into())?;
        if self.adapter.is_none() && !is_global {
            return Err(Error::NoGrh(self.gid(1)?.gid));
        }
        let source = self.gid(if is_global { attributes.source_index.into() } else { 0 })?.gid;
        Error::at_most("sl", attributes.service_level, 15, "a 4-bit field")?;
        let (reach, lid) = match self.adapter {
            Some(_) => (reach_on_subnet(&attributes)?, lid),
            None if to == Gid::default() => return Err(Error::Rule("grh.dgid is zero: set it to the peer's GID")),
            None if to.is_multicast() => (Reach::Multicast, 0),
            None if source.ip().is_ipv4() != to.ip().is_ipv4() => {
                return Err(Error::MixedFamilies { from: source, to });
            }
            None => (if self.has_address(to) { Reach::ThisHost } else { Reach::OtherHost }, 0),
        };
        Ok(Address { attributes, source, reach, lid })
    }

    /// The way back to the sender of a datagram that arrived with this header.
    pub fn reply_to(&self, grh: &[u8; GRH_LENGTH]) -> Result<AddressAttributes> {
        let rule = "the GRH holds no IP header: pass the first 40 bytes of the receive's buffer";
        let (reply, to) = AddressAttributes::reply_to(grh).ok_or(Error::Rule(rule))?;
        // A group's address is in no table; then any source of the sender's family will do.
        let source_index = self.index_of(to).unwrap_or(usize::from(reply.destination.ip().is_ipv4())) as u8;
        Ok(AddressAttributes { source_index, port: Self::NUMBER, ..reply })
    }
}

fn reach_on_subnet(attributes: &AddressAttributes) -> Result<Reach> {
    let is_multicast = attributes.lid >= FIRST_MULTICAST_LID;
    if attributes.lid == 0 {
        Err(Error::Rule("dlid is zero: on InfiniBand set it to the peer's LID, which ibv_query_port gives"))
    } else if is_multicast != (attributes.is_global && attributes.destination.is_multicast()) {
        Err(Error::Rule("a multicast address needs is_global = 1, a multicast grh.dgid and a dlid from 0xc000 on"))
    } else {
        Ok(if is_multicast { Reach::Multicast } else { Reach::ThisHost })
    }
}

fn default_route_interface() -> Option<String> {
    let RouteEntries(routes) = RouteEntries::from_file("/proc/thread-self/net/route").ok()?;
    routes.into_iter().find(|route| route.destination.is_unspecified()).map(|route| route.iface)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_goes_back_to_the_sender_in_both_families() {
        let port = Port::new(None);
        let base = AddressAttributes { is_global: true, port: 1, hop_limit: u8::MAX, ..Default::default() };
        for (source_index, entry) in (0..).zip(&port.gids) {
            let attributes = AddressAttributes { destination: entry.gid, source_index, traffic_class: 0xa4, ..base };
            assert_eq!(port.reply_to(&port.address(attributes).unwrap().grh(13)).unwrap(), attributes);
        }
    }
}
