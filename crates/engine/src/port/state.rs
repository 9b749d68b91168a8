//! What a port shows of the host's network at one moment: its GID table, MTU and link state.

use std::net::IpAddr;

use sys::network::{Interface, Network};
use wire::{Gid, Mtu};

use super::share::{Share, link_local_at};

/// The longest headers around a packet's payload: IPv6, UDP, BTH, XRCETH, RETH, immediate data and ICRC.
const HEADERS: u32 = 40 + 8 + 12 + 4 + 16 + 4 + 4;
const LOOPBACK_INDEX: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub gid: Gid,
    pub interface: String,
    pub interface_index: u32,
    /// Its type is shown as RoCE v1, as under a card that has both. Its packets are those of RoCE v2 all the same.
    pub is_v1: bool,
}

impl GidEntry {
    fn new(ip: IpAddr, on: Option<&Interface>) -> Self {
        let (name, interface_index) = on.map_or(("lo", LOOPBACK_INDEX), |on| (on.name.as_str(), on.index));
        Self { gid: ip.into(), interface: name.to_owned(), interface_index, is_v1: false }
    }

    fn is_same_address(&self, other: &Self) -> bool {
        (self.gid, self.interface_index) == (other.gid, other.interface_index)
    }
}

/// Which of the host's addresses a fabric has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// All that other hosts can reach.
    Host,
    /// All that it has ever seen, loopback too. No packet leaves the host, so losing the network must change nothing.
    LocalOnly,
    /// The fabric's own. The host's other addresses may be other fabrics', and so count as other hosts.
    Address(IpAddr),
}

/// What a port makes its state from, apart from the network.
#[derive(Debug)]
pub struct Plan {
    pub scope: Scope,
    pub share: Share,
    /// The host's, from which the ports' GUIDs derive.
    pub mac: [u8; 6],
    pub table_length: usize,
    /// The active MTU, if it is not to follow the interface.
    pub mtu: Option<Mtu>,
}

#[derive(Debug, Default)]
pub struct State {
    pub network: Network,
    /// The first two entries are always present.
    pub gids: Vec<Option<GidEntry>>,
    /// All the port's addresses, which the table may have no room for.
    pub addresses: Vec<GidEntry>,
    /// Those of the whole fabric on this host.
    pub on_host: Vec<GidEntry>,
    /// The interfaces that have had both an address of the port and a carrier.
    members: Vec<u32>,
    /// The interface whose MTU it has.
    primary: Option<u32>,
}

/// The largest path MTU whose packets fit in an IP packet of this size.
pub fn path_mtu_within(ip_mtu: u32) -> Mtu {
    Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() + HEADERS <= ip_mtu).unwrap_or(Mtu::Bytes256)
}

fn keep_all<'a>(entries: &mut Vec<GidEntry>, earlier: impl IntoIterator<Item = &'a GidEntry>) {
    for old in earlier {
        if !entries.iter().any(|entry| entry.is_same_address(old)) {
            entries.push(old.clone());
        }
    }
}

impl State {
    /// The addresses that the fabric should have now, the primary one first.
    pub fn usable(&self, network: &Network, scope: Scope) -> Vec<GidEntry> {
        if let Scope::Address(ip) = scope {
            return vec![GidEntry::new(ip, network.interface_of(ip))];
        }
        let mut found = Vec::new();
        for &(ip, index) in &network.addresses {
            let (Some(interface), entry) = (network.interface(index), GidEntry::new(ip, network.interface(index)))
            else {
                continue;
            };
            // An IPv4 address outlasts its interface's going down, and so does its entry.
            if interface.is_up || self.on_host.iter().any(|known| known.is_same_address(&entry)) {
                found.push(entry);
            }
        }
        found.sort_by_key(|entry| {
            let (ip, is_routed) = (entry.gid.ip(), Some(&entry.interface) == network.default_interface.as_ref());
            (ip.is_loopback(), Some(entry.interface_index) != self.primary, !is_routed, ip.is_ipv6())
        });
        found
    }

    /// The state after a change to the network. No entry moves while its address lasts.
    pub fn next(&self, network: Network, &Plan { scope, ref share, mac, table_length, .. }: &Plan) -> Self {
        let mut on_host = self.usable(&network, scope);
        let mut addresses = Vec::from_iter(on_host.iter().filter(|entry| share.has(entry)).cloned());
        if scope == Scope::Host && addresses.iter().any(|entry| !entry.gid.ip().is_loopback()) {
            addresses.retain(|entry| !entry.gid.ip().is_loopback());
        }
        let primary = primary_of(&addresses).and_then(|entry| network.interface(entry.interface_index));
        // A made-up link-local address would lead nowhere, and the interface's own is every such fabric's.
        let is_for_index_0 = |entry: &&GidEntry| {
            matches!(scope, Scope::Address(_))
                || primary.is_some_and(|primary| primary.index == entry.interface_index)
                    && matches!(entry.gid.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
        };
        let is_for_index_1 = |entry: &&GidEntry| entry.gid.ip().is_ipv4() || matches!(scope, Scope::Address(_));
        let first_two = [
            addresses
                .iter()
                .find(is_for_index_0)
                .cloned()
                .unwrap_or_else(|| GidEntry::new(link_local_at(mac, share.place), primary)),
            addresses.iter().find(is_for_index_1).cloned().unwrap_or_else(|| GidEntry::new(share.loopback(), None)),
        ];
        // Programs take the ports of one host to have one MTU, as they would on one network.
        let primary =
            primary_of(if share.has_no_interface() { &on_host } else { &addresses }).map(|it| it.interface_index);
        if scope == Scope::LocalOnly {
            keep_all(&mut addresses, self.addresses.iter().chain(self.entries()));
            keep_all(&mut on_host, &self.on_host);
        }

        let lasting = |old: &GidEntry| addresses.iter().find(|entry| entry.is_same_address(old)).cloned();
        let mut gids: Vec<_> = self.gids.iter().map(|old| old.as_ref().and_then(lasting)).collect();
        gids.resize(gids.len().max(first_two.len()), None);
        gids.iter_mut().zip(first_two).for_each(|(place, entry)| _ = place.get_or_insert(entry));
        for entry in &addresses {
            if gids.iter().flatten().any(|known| known.is_same_address(entry)) {
                continue;
            } else if let Some(free) = gids.iter_mut().find(|place| place.is_none()) {
                *free = Some(entry.clone());
            } else if gids.len() < table_length {
                gids.push(Some(entry.clone()));
            }
        }

        let carries = |interface: &&Interface| {
            let has_address = addresses.iter().any(|entry| entry.interface_index == interface.index);
            scope != Scope::LocalOnly && interface.has_carrier && !interface.is_loopback && has_address
        };
        let mut members = self.members.clone();
        members.extend(network.interfaces.iter().filter(carries).map(|interface| interface.index));
        members.sort_unstable();
        members.dedup();
        Self { network, gids, addresses, on_host, members, primary }
    }

    /// A host that has not been on any network has an active port, for its own programs.
    pub fn is_down(&self) -> bool {
        let has_carrier = |&index: &u32| self.network.interface(index).is_some_and(|interface| interface.has_carrier);
        !self.members.is_empty() && !self.members.iter().any(has_carrier)
    }

    pub fn mtu(&self) -> Mtu {
        path_mtu_within(self.primary.and_then(|index| self.network.interface(index)).map_or(u32::MAX, |on| on.mtu))
    }

    pub fn entries(&self) -> impl Iterator<Item = &GidEntry> {
        self.gids.iter().flatten()
    }
}

/// The address, among those of [`State::usable`], whose interface gives the port its identity and its MTU.
pub fn primary_of(addresses: &[GidEntry]) -> Option<&GidEntry> {
    addresses.iter().find(|entry| entry.gid.ip().is_ipv4() && !entry.gid.ip().is_loopback()).or(addresses.first())
}
