//! A port of a device: its identity, MTU and GID table, which follow the host's interfaces, and the addresses that it
//! accepts.

mod share;
mod state;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use agent::subnet::{PKEYS, PortStatus};
use share::{Share, guid_at, link_local_at, loopback_at, mac_of};
pub use state::GidEntry;
use state::{Plan, Scope, State, path_mtu_within, primary_of};
use sys::Latest;
use sys::network::{Interface, Network};
use sys::udp::Route;
use verbs::limits::{Limits, MAX_DEVICES, MAX_PORTS, PKEY};
use verbs::{Address, AddressAttributes, GRH_LENGTH, GidLayout, Reach};
use wire::mad::attributes::FIRST_MULTICAST_LID;
use wire::roce::UDP_PORT;
use wire::{Gid, Mtu};

use crate::error::{Error, Result};
use crate::settings::LinkKind;
use crate::settings::Settings;

/// For a host with no hardware address. The first byte marks it as locally administered.
const DEFAULT_MAC: [u8; 6] = *b"\x02SF\0\0\x01";

#[derive(Debug)]
pub struct Port {
    pub number: u8,
    pub link: LinkKind,
    /// The first port's is also the device's.
    pub guid: [u8; 8],
    pub limits: Limits,
    plan: Plan,
    /// Read without a lock, so that a forked child may query the port too.
    state: Latest<State>,
    /// The MTU's code, apart from the state because every post reads it.
    mtu: AtomicU32,
    /// On InfiniBand, what the subnet has made of it. The state then serves only the connection manager.
    adapter: Option<Latest<PortStatus>>,
}

/// What a change to the host's network means for a port's users.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    pub gids: bool,
    /// The new link state, if it has changed.
    pub is_down: Option<bool>,
    /// The addresses whose interface has a new hardware address.
    pub new_hardware: Vec<IpAddr>,
}

impl Port {
    pub const FIRST: u8 = 1;

    /// The first port that a device would have if it were opened now, with the settings of the environment.
    pub fn discover() -> Self {
        Settings::from_environment().map_or_else(|_| Self::of_host(), |settings| Self::new(&settings, Self::FIRST))
    }

    /// An Ethernet port with the addresses of the whole host.
    pub(crate) fn of_host() -> Self {
        Self::with(None, Self::FIRST)
    }

    pub fn new(settings: &Settings, number: u8) -> Self {
        Self::with(Some(settings), number)
    }

    pub fn all(settings: &Settings) -> Vec<Arc<Self>> {
        (Self::FIRST..=settings.device().ports).map(|number| Arc::new(Self::new(settings, number))).collect()
    }

    fn with(settings: Option<&Settings>, number: u8) -> Self {
        let shared = if settings.is_some_and(|settings| settings.local_only) { Scope::LocalOnly } else { Scope::Host };
        let scope = settings.and_then(|settings| settings.address).map_or(shared, Scope::Address);
        let (link, limits, node) = settings.map(|it| (it.link, it.limits, it.node.clone())).unwrap_or_default();
        let gid_layout = if link == LinkKind::Roce { limits.gid_layout } else { GidLayout::default() };
        let limits = Limits { gid_layout, pkeys: if node.is_some() { limits.pkeys.min(PKEYS) } else { 1 }, ..limits };
        let (network, empty) = (Network::read().unwrap_or_default(), State::default());
        let on_host = empty.usable(&network, scope);
        let primary = primary_of(&on_host).and_then(|entry| network.interface(entry.interface_index));
        let mac = primary.map(|interface| interface.mac).filter(|mac| *mac != [0; 6]).unwrap_or(DEFAULT_MAC);
        let mac = if let Scope::Address(ip) = scope { mac_of(ip) } else { mac };
        let share = settings.map_or(Share::WHOLE, |settings| Share::of(settings, number, &network, &on_host));
        let (guid, plan) = (
            guid_at(mac, share.place),
            Plan { scope, share, mac, table_length: limits.gids, mtu: settings.and_then(|it| it.mtu) },
        );
        let state = empty.next(network, &plan);
        let (guid, mtu) =
            node.as_ref().map_or((guid, state.mtu()), |node| (node.info.guid.to_be_bytes(), Mtu::Bytes4096));
        let adapter =
            node.map(|node| Latest::new(Arc::new(PortStatus::of_guid(node.port_guids[usize::from(number - 1)]))));
        let (state, mtu) = (Latest::new(Arc::new(state)), plan.mtu.unwrap_or(mtu.min(limits.active_mtu)).code().into());
        Self { number, link, guid, limits, plan, state, mtu, adapter }
    }

    /// The one of a device's ports that has this number.
    pub(crate) fn among(ports: &[Arc<Self>], number: u32) -> Result<&Arc<Self>> {
        let expected = if ports.len() == 1 { "1" } else { "from 1 to phys_port_cnt" };
        ports.get((number as usize).wrapping_sub(1)).ok_or(Error::invalid("the port number", number, expected))
    }

    pub fn mac(&self) -> [u8; 6] {
        self.plan.mac
    }

    /// Whether it is one of this port's own addresses, and not merely one of its host's.
    pub fn has(&self, gid: Gid) -> bool {
        let state = self.state.load();
        state.entries().chain(&state.addresses).any(|entry| entry.gid == gid)
    }

    /// The GIDs that the other ports of the process's devices have, and this one has not. 127.0.0.1 is every port's.
    pub(crate) fn other_gids(&self) -> Vec<Gid> {
        let Plan { mac, share: Share { count, .. }, .. } = self.plan;
        let made_up =
            (0..count).map(|place| link_local_at(mac, place)).chain((1..count).map(loopback_at)).map(Gid::from);
        let state = self.state.load();
        let real = state.on_host.iter().map(|entry| entry.gid).filter(|gid| !gid.ip().is_loopback());
        made_up.chain(real).filter(|&gid| count > 1 && self.adapter.is_none() && !self.has(gid)).collect()
    }

    /// Reads the host's network again. Only one thread at a time may call it.
    pub(crate) fn refresh(&self) -> io::Result<Changes> {
        let old = self.state.load().clone();
        let new = Arc::new(old.next(Network::read()?, &self.plan));
        self.state.store(new.clone());
        let gids = self.adapter.is_none() && old.gids != new.gids;
        if self.plan.scope == Scope::LocalOnly {
            return Ok(Changes { gids, ..Changes::default() });
        }
        self.adapter.is_none().then(|| self.set_mtu(new.mtu()));
        let has_new_hardware = |entry: &&GidEntry| {
            let [before, after] = [&old, &new].map(|state| state.network.interface(entry.interface_index));
            before.zip(after).is_some_and(|(before, after)| before.mac != after.mac)
        };
        Ok(Changes {
            gids,
            is_down: Some(new.is_down()).filter(|&is_down| is_down != old.is_down()),
            new_hardware: new.addresses.iter().filter(has_new_hardware).map(|entry| entry.gid.ip()).collect(),
        })
    }

    /// Takes on what another port of the same settings shows.
    pub(crate) fn copy_from(&self, other: &Self) {
        self.state.store(other.state.load().clone());
        if let Some(status) = other.status() {
            self.set_status(status);
        }
        self.mtu.store(other.mtu.load(Relaxed), Relaxed);
    }

    #[inline]
    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.mtu.load(Relaxed)).unwrap_or(Mtu::Bytes256)
    }

    /// Whether all its interfaces have lost their carrier.
    pub fn is_down(&self) -> bool {
        self.state.load().is_down()
    }

    fn set_mtu(&self, of_link: Mtu) {
        self.mtu.store(self.plan.mtu.unwrap_or(of_link.min(self.limits.active_mtu)).code(), Relaxed);
    }

    /// Present on InfiniBand.
    pub fn status(&self) -> Option<Arc<PortStatus>> {
        Some(self.adapter.as_ref()?.load().clone())
    }

    pub fn set_status(&self, status: Arc<PortStatus>) {
        self.set_mtu(status.mtu);
        if let Some(latest) = &self.adapter {
            latest.store(status);
        }
    }

    pub fn pkeys(&self) -> Vec<u16> {
        self.status().map_or(vec![PKEY], |status| status.pkeys[..self.limits.pkeys].into())
    }

    pub fn pkey(&self, index: u32) -> Result<u16> {
        Error::at_most("the P_Key's index", index, self.limits.pkeys as u32 - 1, "the last of pkey_tbl_len")?;
        Ok(self.status().map_or(PKEY, |status| status.pkeys[index as usize]))
    }

    /// The one GID of a port on InfiniBand.
    fn subnet_gid(&self) -> Option<GidEntry> {
        Some(GidEntry {
            gid: self.adapter.as_ref()?.load().address.gid(),
            interface: String::new(),
            interface_index: 0,
            is_v1: false,
        })
    }

    /// The entries of the GID table that programs see, each with its index.
    pub fn table(&self) -> Vec<(usize, GidEntry)> {
        (0..self.limits.gids).filter_map(|index| Some((index, self.entry_at(index)?))).collect()
    }

    fn entry_at(&self, index: usize) -> Option<GidEntry> {
        if let Some(entry) = self.subnet_gid() {
            return (index == 0).then_some(entry);
        }
        let (place, is_v1) = self.limits.gid_layout.place_at(index).filter(|_| index < self.limits.gids)?;
        Some(GidEntry { is_v1, ..self.state.load().gids.get(place)?.clone()? })
    }

    /// The table's IP addresses in order, which on InfiniBand serve only the connection manager.
    pub fn ips(&self) -> Vec<IpAddr> {
        self.state.load().entries().map(|entry| entry.gid.ip()).collect()
    }

    pub fn gid(&self, index: i64) -> Result<GidEntry> {
        let entry = usize::try_from(index).ok().and_then(|index| self.entry_at(index));
        entry.ok_or_else(|| Error::NoSuchGid { index, last: self.table().last().map_or(0, |&(last, _)| last) })
    }

    pub fn index_of(&self, gid: Gid) -> Option<usize> {
        if let Some(entry) = self.subnet_gid() {
            return (entry.gid == gid).then_some(0);
        }
        let place =
            self.state.load().gids.iter().position(|entry| entry.as_ref().is_some_and(|entry| entry.gid == gid));
        self.limits.gid_layout.index_of(place?, self.limits.gids)
    }

    /// On Ethernet, the index of the first address of a family.
    fn first_index(&self, is_ipv4: bool) -> u8 {
        self.limits.gid_layout.index_of(is_ipv4.into(), self.limits.gids).unwrap_or(0) as u8
    }

    /// On Ethernet, the index of the primary IPv4 address.
    pub fn primary_index(&self) -> u8 {
        self.first_index(true)
    }

    /// Whether it is an address of this fabric on this host. That includes loopback, which the table may lack, unless
    /// fabrics are told apart by loopback addresses.
    pub fn is_local(&self, gid: Gid) -> bool {
        let has_all_loopback = !matches!(self.plan.scope, Scope::Address(own) if own.is_loopback());
        let (state, ip) = (self.state.load(), gid.ip());
        has_all_loopback && ip.is_loopback()
            || state.entries().chain(&state.on_host).any(|entry| entry.gid == gid)
            || ip.is_ipv6()
                && (0..(MAX_DEVICES * MAX_PORTS) as u8).any(|place| link_local_at(self.plan.mac, place) == ip)
    }

    /// The index of a source address. One that the table lacks, such as 127.0.0.2, gets the first of its family.
    pub(crate) fn source_index(&self, source: Gid) -> u8 {
        self.index_of(source).map_or_else(|| self.first_index(source.ip().is_ipv4()), |index| index as u8)
    }

    /// The first address of the same family as `like`, and its interface.
    pub(crate) fn first_like(&self, like: IpAddr) -> (IpAddr, u32) {
        let state = self.state.load();
        let first = state.entries().find(|entry| entry.gid.ip().is_ipv4() == like.is_ipv4());
        first.map_or((link_local_at(self.plan.mac, self.plan.share.place), 0), |entry| {
            (entry.gid.ip(), entry.interface_index)
        })
    }

    /// The index of the interface that has this address, or zero.
    pub(crate) fn scope_of(&self, ip: IpAddr) -> u32 {
        self.state.load().network.interface_of(ip).map_or(0, |interface| interface.index)
    }

    pub(crate) fn interface(&self, index: u32) -> Option<Interface> {
        self.state.load().network.interface(index).cloned()
    }

    /// The address's source and its interface. A group may be of another family than the GID index, and then gets the first
    /// source of its own.
    pub(crate) fn source_for_wire(&self, address: &Address) -> (IpAddr, u32) {
        let (source, destination) = (address.source.ip(), address.attributes.destination.ip());
        if source.is_ipv4() != destination.is_ipv4() {
            return self.first_like(destination);
        }
        // Several interfaces may have one link-local address, so the index decides while it still names that address.
        let (state, place) =
            (self.state.load(), self.limits.gid_layout.place_at(address.attributes.source_index.into()));
        match place.and_then(|(place, _)| state.gids.get(place)) {
            Some(Some(entry)) if entry.gid == address.source => (source, entry.interface_index),
            _ => (source, self.scope_of(source)),
        }
    }

    /// Asks the routing table for the source and the path MTU towards another host. `scope` is the interface of a link-local
    /// destination. Zero stands for the source's interface, or else the primary one.
    pub(crate) fn route(&self, source: Option<IpAddr>, to: IpAddr, scope: u32) -> io::Result<(IpAddr, Mtu)> {
        let source = source.or(if let Scope::Address(own) = self.plan.scope { Some(own) } else { None });
        let scope = match source {
            _ if scope != 0 => scope,
            Some(source) => self.scope_of(source),
            None => self.first_like(to).1,
        };
        let route = Route::find(source, SocketAddr::new(to, UDP_PORT), scope)?;
        Ok((route.source, route.mtu.map_or(Mtu::Bytes4096, path_mtu_within).min(self.mtu())))
    }

    /// The attributes must name this port.
    pub fn address(&self, attributes: AddressAttributes) -> Result<Address> {
        let AddressAttributes { lid, is_global, destination: to, .. } = attributes;
        if self.adapter.is_none() && !is_global {
            return Err(Error::NoGrh(self.primary_index(), self.gid(self.primary_index().into())?.gid));
        }
        let mut source = self.gid(if is_global { attributes.source_index.into() } else { 0 })?.gid;
        Error::at_most("sl", attributes.service_level, 15, "a 4-bit field")?;
        let (reach, lid) = match self.adapter {
            Some(_) => (reach_on_subnet(&attributes)?, lid),
            None if to == Gid::default() => return Err(Error::Rule("grh.dgid is zero: set it to the peer's GID")),
            None if to.is_multicast() => (Reach::Multicast, 0),
            None if source.ip().is_ipv4() != to.ip().is_ipv4() => {
                return Err(Error::MixedFamilies { from: source, to });
            }
            None => (if self.is_local(to) { Reach::ThisHost } else { Reach::OtherHost }, 0),
        };
        // The connection manager reaches loopback addresses that have no GID, and packets to them come from loopback too.
        if self.adapter.is_none() && reach == Reach::ThisHost && to.ip().is_loopback() && self.index_of(to).is_none() {
            source = to;
        }
        Ok(Address { attributes, source, reach, lid })
    }

    /// The way back to the sender of a datagram that arrived with this header.
    pub fn reply_to(&self, grh: &[u8; GRH_LENGTH]) -> Result<AddressAttributes> {
        let rule = "the GRH holds no IP header: pass the first 40 bytes of the receive's buffer";
        let (reply, to) = AddressAttributes::reply_to(grh).ok_or(Error::Rule(rule))?;
        // A group's address is in no table; then any source of the sender's family will do.
        let source_index =
            self.index_of(to).map_or_else(|| self.first_index(reply.destination.ip().is_ipv4()), |index| index as u8);
        Ok(AddressAttributes { source_index, port: self.number, ..reply })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_goes_back_to_the_sender_in_both_families() {
        let port = Port::of_host();
        let base = AddressAttributes { is_global: true, port: 1, hop_limit: u8::MAX, ..Default::default() };
        for (_, entry) in port.table() {
            let source_index = port.source_index(entry.gid);
            let attributes = AddressAttributes { destination: entry.gid, source_index, traffic_class: 0xa4, ..base };
            assert_eq!(port.reply_to(&port.address(attributes).unwrap().grh(13)).unwrap(), attributes);
        }
    }
}
