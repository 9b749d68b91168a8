//! An id's life apart from its connection: its address, route, options and channel.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use agent::cm::{Call, Family, Handle};
use rustix::thread::CapabilitySet;
use verbs::Transport;
use wire::cm::{CmEventType, Path, PortSpace};

use super::backend::Backend;
use super::channel::KeepOpen;
use super::entry::{Backlog, Entry, Phase, PortOwner};
use super::manager::Manager;
use super::ports::Local;
use super::route::or_loopback;
use super::table::Table;
use super::{Channel, Detail, Error, Result};
use crate::error::Error as VerbsError;
use crate::port::Port;
use crate::report::report;

/// Linux's `max_backlog`.
const MAX_BACKLOG: usize = 1024;
const PRIVILEGED_PORTS: std::ops::Range<u16> = 1..1024;

/// `struct rdma_cm_id`. It lasts until [`Id::destroy`].
#[derive(Clone)]
pub struct Id {
    pub(super) manager: Arc<Manager>,
    pub(super) _keep_open: KeepOpen,
    pub(super) handle: Handle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdOption {
    TrafficClass(u8),
    ReuseAddress(bool),
    Ipv6Only(bool),
    AckTimeout(u8),
}

/// Where an id stands.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The index of its device.
    pub device: usize,
    pub transport: Transport,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    /// Present once the address is resolved.
    pub path: Option<Path>,
    /// On InfiniBand, present once the route is resolved.
    pub subnet: Option<super::SubnetPath>,
    /// The source and the destination as an id of `AF_IB` shows them.
    pub ib_addresses: Option<[Option<super::IbAddress>; 2]>,
}

impl Id {
    /// `transport` matters in [`PortSpace::Ib`] alone: the other spaces are for connections or for datagrams.
    pub fn new(channel: &Channel, space: PortSpace, transport: Transport) -> Self {
        let transport = match space {
            PortSpace::Udp | PortSpace::Ipoib => Transport::Ud,
            PortSpace::Tcp if transport == Transport::Ud => Transport::Rc,
            _ => transport,
        };
        channel.manager.with(|table| {
            let handle = Handle(table.next_number());
            table.entries.insert(handle, Entry::new(&channel.ports, channel.fd.clone(), space, transport));
            channel.id(handle)
        })
    }

    /// The port that its address has chosen. Until then it is the first.
    pub fn port(&self) -> Arc<Port> {
        self.local().map_or_else(|_| self.manager.process.ports[0].clone(), |local| local.port)
    }

    pub(super) fn local(&self) -> Result<Local> {
        self.with_entry(|entry| Ok(entry.local.clone()))
    }

    pub(super) fn backend(&self) -> Backend {
        Backend::of(self.port().link)
    }

    /// Gives an id that is not yet tied to a port the one with its address, or else the one towards its destination.
    fn choose_port(&self, source: SocketAddr, destination: Option<SocketAddr>) -> Result<()> {
        let is_free =
            |entry: &Entry| entry.node_gid.is_none() && (entry.phase == Phase::Idle || entry.source_ip().is_none());
        let Some(ports) = self.with_entry(|entry| Ok(is_free(entry).then(|| entry.ports.clone())))? else {
            return Ok(());
        };
        let local = match destination {
            _ if !source.ip().to_canonical().is_unspecified() => ports.with_address(source.ip(), None),
            Some(destination) => ports.towards(destination),
            None => return Ok(()),
        };
        if local.process().arena.is_removed() && destination.is_none() {
            return Err(VerbsError::DeviceRemoved(local.process().settings.name().into()).into());
        }
        self.with_entry(|entry| {
            entry.use_port(local.clone());
            Ok(())
        })
    }

    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Table) -> Result<T>) -> Result<T> {
        self.manager.with(action)
    }

    pub(super) fn with_entry<T>(&self, action: impl FnOnce(&mut Entry) -> Result<T>) -> Result<T> {
        self.with(|table| action(table.entry(self.handle)?))
    }

    /// Sets the number by which events name the id.
    pub fn set_token(&self, token: usize) -> Result<()> {
        self.with(|table| table.entry(self.handle).map(|entry| entry.token = token))
    }

    pub fn route(&self) -> Result<Route> {
        self.with_entry(|entry| {
            let Entry { transport, source, destination, .. } = *entry;
            Ok(Route {
                device: entry.local.process().settings.index,
                transport,
                source,
                destination,
                path: entry.path(),
                subnet: entry.subnet,
                ib_addresses: entry.ib_addresses(),
            })
        })
    }

    pub fn set_option(&self, option: IdOption) -> Result<()> {
        self.with_entry(|entry| {
            match option {
                IdOption::TrafficClass(class) => entry.options.traffic_class = class,
                IdOption::ReuseAddress(true) if entry.phase != Phase::Listening => entry.reuse = true,
                IdOption::ReuseAddress(reuse) => entry.phase.require(&[Phase::Idle]).map(|()| entry.reuse = reuse)?,
                IdOption::Ipv6Only(only) => {
                    entry.phase.require(&[Phase::Idle, Phase::Bound])?;
                    entry.ipv6_only = only;
                }
                IdOption::AckTimeout(_) if entry.transport == Transport::Ud => {
                    return Err(VerbsError::Rule("an id for datagrams has no ACK timeout").into());
                }
                IdOption::AckTimeout(timeout) => {
                    VerbsError::at_most("the ACK timeout", timeout, 31, "a 5-bit field")?;
                    entry.options.ack_timeout = Some(timeout);
                }
            }
            Ok(())
        })?;
        // The agent holds the options that decide who may share a bound id's port.
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            if let (Some(source), PortOwner::Agent, Phase::Bound) = (entry.source, entry.port_owner, entry.phase) {
                let call = Call::RestorePort(entry.binding(source), None);
                table.call_agent(self.handle, call);
            }
            Ok(())
        })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.with_entry(|entry| entry.require_family(Family::Ip))?;
        self.bind_to(address)
    }

    pub(super) fn bind_to(&self, address: SocketAddr) -> Result<()> {
        self.with_entry(|entry| entry.phase.require(&[Phase::Idle]))?;
        self.check_local(address)?;
        self.choose_port(address, None)?;
        if PRIVILEGED_PORTS.contains(&address.port())
            && self.local()?.process().settings.lacks(CapabilitySet::NET_BIND_SERVICE)
        {
            return Err(Error::PrivilegedPort(address.port()));
        }
        self.backend().bind(self, address)
    }

    /// A `backlog` of zero stands for the most. An id that is not bound gets any port of the IPv4 wildcard.
    pub fn listen(&self, backlog: usize) -> Result<()> {
        if self.with_entry(|entry| Ok(entry.phase))? == Phase::Idle {
            self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        // A request may overtake the answer, so the id listens first.
        let address = self.with_entry(|entry| {
            entry.phase.require(&[Phase::Bound])?;
            let address = entry.source.filter(|_| matches!(entry.port_owner, PortOwner::Agent | PortOwner::Socket));
            let address = address.ok_or(VerbsError::Rule("the id has its port for connecting: listen on a new id"))?;
            let room = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
            entry.backlog = Some(Box::new(Backlog { room, ..Backlog::default() }));
            entry.phase = Phase::Listening;
            Ok(address)
        })?;
        self.backend().listen(self, address).or_else(|error| {
            self.with_entry(|entry| {
                (entry.phase, entry.backlog) = (Phase::Bound, None);
                Err(error)
            })
        })
    }

    /// Ends at once in ADDR_RESOLVED or ADDR_ERROR, by the routing table alone. `source` counts only for an id that is not
    /// bound.
    pub fn resolve_address(&self, source: Option<SocketAddr>, destination: SocketAddr) -> Result<()> {
        self.with_entry(|entry| entry.require_family(Family::Ip))?;
        self.resolve(source, destination, None)
    }

    /// As [`Self::resolve_address`], but the event waits until the next hop has answered or the time is up.
    pub fn resolve_address_within(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        self.with_entry(|entry| entry.require_family(Family::Ip))?;
        self.resolve(source, destination, Some(timeout))
    }

    pub(super) fn resolve(
        &self,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
        timeout: Option<Duration>,
    ) -> Result<()> {
        if destination.ip().is_unspecified() {
            destination.set_ip(or_loopback(destination.ip()));
        }
        let (phase, bound) = self.with_entry(|entry| Ok((entry.phase, entry.source)))?;
        phase.require(&[Phase::Idle, Phase::Bound])?;
        let source = bound.or(source).unwrap_or(SocketAddr::new(wildcard_like(destination), 0));
        let (from, to) = (source.ip().to_canonical(), destination.ip().to_canonical());
        if !from.is_unspecified() && from.is_ipv4() != to.is_ipv4() {
            return Err(Error::MixedFamilies { from, to });
        }
        self.choose_port(source, Some(destination))?;
        match phase {
            Phase::Idle => self.backend().bind_source(self, source)?,
            _ => self.backend().keep_source(self, source)?,
        }
        let source = self.with_entry(|entry| {
            entry.phase = Phase::ResolvingAddress;
            Ok(entry.source.unwrap_or(source))
        })?;
        self.manager.resolve(self.handle, source, destination, timeout);
        Ok(())
    }

    pub(super) fn check_local(&self, address: SocketAddr) -> Result<()> {
        let ip = address.ip().to_canonical();
        let is_local = match self.with_entry(|entry| Ok(entry.node_gid))? {
            Some(own) => ip == own,
            None => self.manager.process.is_local(ip.into()),
        };
        if is_local || ip.is_unspecified() { Ok(()) } else { Err(Error::NotLocal(ip)) }
    }

    pub fn resolve_route(&self) -> Result<()> {
        if !self.ask_for_path()? {
            return Ok(());
        }
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            entry.phase.require(&[Phase::AddressResolved])?;
            entry.phase = Phase::RouteResolved;
            entry.fix_path();
            table.raise(self.handle, CmEventType::RouteResolved, 0, Detail::None);
            Ok(())
        })
    }

    /// For a caller that is about to sleep until the id's next event, which a stopped agent would never send.
    pub fn check_agent(&self) -> Result<()> {
        if self.with_entry(|entry| Ok(!entry.queued.is_empty()))? {
            return Ok(());
        }
        self.backend().check_presence(self)
    }

    /// Queues an event that the connection manager itself makes nothing of.
    pub fn write_event(&self, kind: CmEventType, status: i32, argument: u64) -> Result<()> {
        self.with(|table| {
            table.entry(self.handle)?;
            table.raise(self.handle, kind, status, Detail::Argument(argument));
            Ok(())
        })
    }

    /// Moves the id and its waiting events, then waits until those already taken are acknowledged.
    pub fn migrate(&self, channel: &Channel) -> Result<()> {
        if !Arc::ptr_eq(&self.manager, &channel.manager) {
            return Err(VerbsError::OtherContext("channel").into());
        }
        let unacked = self.with(|table| {
            let events = self.manager.withdraw(table, self.handle);
            let entry = table.entry(self.handle)?;
            entry.channel = channel.fd.clone();
            // Events from the new channel are counted apart, so that they cannot prolong the wait.
            let unacked = std::mem::take(&mut entry.unacked);
            events.into_iter().for_each(|event| table.enqueue(self.handle, event));
            Ok(unacked)
        })?;
        unacked.wait("rdma_migrate_id", "rdma_ack_cm_event");
        Ok(())
    }

    /// Frees its port, tells its peer, refuses the requests that it has not handed over, and waits until the events
    /// that the program holds are acknowledged.
    pub fn destroy(&self) {
        let cm = &self.manager;
        let Some(entry) = cm.with(|table| {
            let mut untaken = cm.withdraw(table, self.handle);
            let mut entry = table.forget(self.handle)?;
            untaken.extend(entry.backlog.take().into_iter().flat_map(|backlog| backlog.waiting));
            untaken.iter().for_each(|event| drop(table.forget(event.handle)));
            Some(entry)
        }) else {
            return;
        };
        if entry.port_owner == PortOwner::Agent {
            let _ = cm.ask(self.handle, Call::Unbind, |_, _| ()).inspect_err(|error| report("rdma_destroy_id", error));
        }
        entry.unacked.wait("rdma_destroy_id", "rdma_ack_cm_event");
    }
}

impl Entry {
    pub(super) fn hold(&mut self, mut address: SocketAddr, port: u16, port_owner: PortOwner) {
        address.set_port(port);
        (self.source, self.port_owner, self.phase) = (Some(address), port_owner, Phase::Bound);
    }
}

impl Table {
    /// The id must have no events on a channel.
    pub(super) fn forget(&mut self, handle: Handle) -> Option<Entry> {
        let entry = self.entries.remove(&handle)?;
        if entry.has_connection {
            entry.backend().call(self, handle, Call::Release);
        }
        self.close_socket(handle);
        if let (Some(source), PortOwner::Lease) = (entry.source, entry.port_owner) {
            self.agent.end_lease(entry.space, source.port());
        }
        Some(entry)
    }
}

fn wildcard_like(address: SocketAddr) -> std::net::IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { std::net::Ipv6Addr::UNSPECIFIED.into() }
}
