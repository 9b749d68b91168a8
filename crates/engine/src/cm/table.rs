//! What this process knows of its ids, and the queues of their events.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use agent::cm::{Binding, Call, CmClient, Family, Handle, PortError, Record, Service};
use smallvec::SmallVec;
use sys::Unpoisoned;
use sys::network::Watcher;
use verbs::Transport;
use wire::cm::{CmEventType, Endpoint, Path, PortSpace};
use wire::{Mtu, Psn};

use super::groups::Membership;
use super::iwarp::Sockets;
use super::ports::{Local, Ports};
use super::{Detail, Error, Result};
use crate::description::LinkKind;
use crate::event_fd::EventFd;
use crate::events::UnackedEvents;
use crate::injector::Injector;
use crate::link::Links;
use crate::process::Process;
use crate::report::report;
use crate::status::{CmIdStatus, ListenerStatus};

/// What Linux derives on RoCE: 0.5 s.
const ACK_TIMEOUT: u8 = 17;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    Bound,
    Listening,
    ResolvingAddress,
    AddressResolved,
    RouteResolved,
    Connecting,
    Replied,
    Requested,
    Accepted,
    Established,
    Disconnecting,
    Timewait,
    Closed,
}

impl Phase {
    fn describe(self) -> &'static str {
        match self {
            Self::Idle => "new",
            Self::Bound => "bound to an address",
            Self::Listening => "listening",
            Self::ResolvingAddress => "waiting for the result of rdma_resolve_addr",
            Self::AddressResolved => "past rdma_resolve_addr",
            Self::RouteResolved => "past rdma_resolve_route",
            Self::Connecting => "waiting for the peer's answer",
            Self::Replied => "accepted by the peer, and not yet established",
            Self::Requested => "an unanswered request",
            Self::Accepted => "an accepted request",
            Self::Established => "connected",
            Self::Disconnecting | Self::Timewait => "disconnected",
            Self::Closed => "finished with its peer",
        }
    }

    /// The error names the first of `allowed`.
    pub fn require(self, allowed: &[Self]) -> Result<()> {
        if allowed.contains(&self) { Ok(()) } else { Err(self.instead_of(allowed[0])) }
    }

    pub fn instead_of(self, needed: Self) -> Error {
        Error::WrongPhase { is: self.describe(), needed: needed.describe() }
    }
}

/// Where the id's own port is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PortOwner {
    None,
    Lease,
    Agent,
    /// The kernel, on iWARP.
    Socket,
}

/// An event that the program has yet to take.
pub(super) struct Pending {
    pub handle: Handle,
    pub kind: CmEventType,
    pub status: i32,
    pub detail: Detail,
}

/// The requests that a listener's program has yet to take.
#[derive(Default)]
pub(super) struct Backlog {
    pub room: usize,
    /// Those that did not fit in the channel.
    pub waiting: VecDeque<Pending>,
}

pub(super) struct Entry {
    pub channel: Arc<EventFd>,
    pub token: usize,
    pub unacked: Arc<UnackedEvents>,
    /// Its events' places in the channel's queue. A listener has those of its requests.
    pub queued: SmallVec<[u64; 2]>,
    /// The events of an incoming id that the program has not heard of yet.
    pub withheld: Option<Vec<Pending>>,
    pub listener: Option<Handle>,
    pub backlog: Option<Box<Backlog>>,

    pub ports: Ports,
    /// The one of those that it uses.
    pub local: Local,
    pub phase: Phase,
    pub family: Family,
    /// For an `AF_IB` id on InfiniBand, the adapter's GID. Its addresses are then the subnet's, and not the host's.
    pub node_gid: Option<IpAddr>,
    pub space: PortSpace,
    /// That of the destination's port. Only with `AF_IB` can it differ from the id's own.
    pub peer_space: PortSpace,
    pub transport: Transport,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub port_owner: PortOwner,
    pub reuse: bool,
    pub ipv6_only: bool,
    pub groups: Vec<Membership>,

    /// Whether the agent holds a connection for it.
    pub has_connection: bool,
    /// The handshake failed after the peer's reply had come, so the reply must not become ESTABLISHED.
    pub is_aborted: bool,
    pub answers_disconnects: bool,
    pub record: Option<Record>,
    pub mtu: Mtu,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub ack_timeout: u8,
    /// The program has set it, so no path record changes it.
    pub keeps_ack_timeout: bool,
    pub subnet: Option<super::SubnetPath>,
    pub retry_count: u8,
    /// The depths are those in force, which the handshake may change.
    pub own: Endpoint,
    pub peer: Option<Endpoint>,
}

impl Entry {
    pub fn new(ports: &Ports, channel: Arc<EventFd>, space: PortSpace, transport: Transport) -> Self {
        let port = &ports.first().port;
        let (guid, receive_psn) = (u64::from_be_bytes(port.guid), Psn::new(fastrand::u32(..)));
        Self {
            channel,
            token: 0,
            unacked: Arc::default(),
            queued: SmallVec::new(),
            withheld: None,
            listener: None,
            backlog: None,
            ports: ports.clone(),
            local: ports.first().clone(),
            phase: Phase::Idle,
            family: Family::Ip,
            node_gid: None,
            space,
            peer_space: space,
            transport,
            source: None,
            destination: None,
            port_owner: PortOwner::None,
            reuse: false,
            ipv6_only: false,
            groups: Vec::new(),
            has_connection: false,
            is_aborted: false,
            answers_disconnects: false,
            record: None,
            mtu: port.mtu(),
            traffic_class: 0,
            flow_label: 0,
            ack_timeout: ACK_TIMEOUT,
            keeps_ack_timeout: false,
            subnet: None,
            retry_count: 0,
            own: Endpoint { guid, receive_psn, ..Endpoint::default() },
            peer: None,
        }
    }

    pub fn use_port(&mut self, local: Local) {
        (self.own.guid, self.mtu) = (u64::from_be_bytes(local.process().ports[0].guid), local.port.mtu());
        self.local = local;
    }

    pub fn require_family(&self, family: Family) -> Result<()> {
        let rule = "an id cannot have one address of AF_IB and one of another family";
        if self.family == family { Ok(()) } else { Err(crate::error::Error::Rule(rule).into()) }
    }

    pub fn binding(&self, mut address: SocketAddr) -> Binding {
        // The nodes of a subnet share the agent's port spaces, and a node's wildcard covers only its own GID.
        address.set_ip(self.node_gid.unwrap_or(address.ip()));
        Binding { family: self.family, space: self.space, address, reuse: self.reuse, ipv6_only: self.ipv6_only }
    }

    pub fn service(&self) -> Service {
        if self.transport == Transport::Ud { Service::Datagrams } else { Service::Connections }
    }

    /// Its address, unless that is the wildcard.
    pub fn source_ip(&self) -> Option<IpAddr> {
        self.source.map(|source| source.ip().to_canonical()).filter(|ip| !ip.is_unspecified())
    }

    /// As seen from this side.
    pub fn path(&self) -> Option<Path> {
        Some(self.path_between(self.source_ip()?, self.destination?.ip()))
    }

    pub fn path_between(&self, source: IpAddr, destination: IpAddr) -> Path {
        let Self { mtu, flow_label, traffic_class, ack_timeout, .. } = *self;
        let (source, destination) = (source.into(), destination.into());
        Path { source, destination, mtu, flow_label, traffic_class, hop_limit: HOP_LIMIT, ack_timeout }
    }

    pub fn group_path(&self, group: IpAddr) -> Option<Path> {
        let Self { mtu, traffic_class, ack_timeout, .. } = *self;
        let (source, destination) = (self.source_ip()?.into(), group.into());
        Some(Path { source, destination, mtu, flow_label: 0, traffic_class, hop_limit: HOP_LIMIT, ack_timeout })
    }
}

pub(super) struct Query {
    pub call: Call,
    pub answer: Option<Result<u16, PortError>>,
}

pub(super) struct Table {
    pub agent: CmClient,
    pub link: LinkKind,
    pub process: Arc<Process>,
    pub injector: Arc<Injector>,
    /// Present on iWARP, once an id has been bound.
    pub sockets: Option<Sockets>,
    pub entries: HashMap<Handle, Entry>,
    pub queries: HashMap<Handle, Query>,
    /// The ids of the queries that were given up on, whose answers are still to come.
    pub overdue: Vec<Handle>,
    /// Every channel's events, by the address of its descriptor and then by age.
    events: BTreeMap<(usize, u64), Pending>,
    /// The descriptors of events that were queued under this hold of the lock.
    unsignalled: SmallVec<[Arc<EventFd>; 2]>,
    last_number: u64,
}

fn key(channel: &Arc<EventFd>) -> usize {
    Arc::as_ptr(channel) as usize
}

impl Table {
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn entry(&mut self, handle: Handle) -> Result<&mut Entry> {
        self.entries.get_mut(&handle).ok_or(Error::Destroyed)
    }

    pub fn call(&mut self, handle: Handle, call: Call) {
        if self.link == LinkKind::Iwarp || self.has_socket(handle) {
            self.call_tcp(handle, call);
        } else if !self.agent.call(handle, call) {
            report("agent", agent::NO_ANSWER);
        }
    }

    pub fn raise(&mut self, handle: Handle, kind: CmEventType, status: i32, detail: Detail) {
        self.enqueue(handle, Pending { handle, kind, status, detail });
    }

    /// Puts an event on the channel of `holder`, who must see it acknowledged.
    pub fn enqueue(&mut self, holder: Handle, event: Pending) {
        let place = self.next_number();
        let Some(entry) = self.entries.get_mut(&holder) else { return };
        if let Some(withheld) = &mut entry.withheld {
            return withheld.push(event);
        }
        entry.queued.push(place);
        self.events.insert((key(&entry.channel), place), event);
        self.unsignalled.push(entry.channel.clone());
    }

    /// A channel's oldest event, and its holder.
    pub fn dequeue(&mut self, channel: &Arc<EventFd>) -> Option<(Handle, Pending)> {
        let (&first, _) = self.events.range((key(channel), 0)..=(key(channel), u64::MAX)).next()?;
        let event = self.events.remove(&first)?;
        let listener = self.entries.get(&event.handle)?.listener.filter(|_| event.kind == CmEventType::ConnectRequest);
        let holder = listener.unwrap_or(event.handle);
        self.entries.get_mut(&holder)?.queued.retain(|place| *place != first.1);
        Some((holder, event))
    }
}

/// An id that waits for the network.
pub(super) struct Wait {
    pub handle: Handle,
    pub kind: WaitKind,
    pub since: Instant,
    /// When to try again.
    pub due: Instant,
    pub deadline: Option<Instant>,
}

pub(super) enum WaitKind {
    Address {
        source: SocketAddr,
        destination: SocketAddr,
    },
    /// A listener waits for the RoCE port as long as it lives, and says so once at its deadline.
    Port {
        address: SocketAddr,
        is_reported: bool,
    },
}

/// The connection manager's part of a device.
pub struct Manager {
    pub(super) process: Arc<Process>,
    pub(super) links: Arc<Links>,
    /// Another device's, which holds the ids of channels that span several devices.
    pub(super) host: Mutex<Weak<Self>>,
    /// Wakes the control thread, which owns it.
    pub(super) watcher: Weak<Watcher>,
    /// Locked before the table.
    pub(super) waits: Mutex<Vec<Wait>>,
    table: Mutex<Table>,
    pub(super) answered: Condvar,
    /// Held from the table's release until its events are signalled, so that a withdrawal finds the counts to take back.
    signalling: Mutex<()>,
}

impl Manager {
    pub fn new(links: Arc<Links>, watcher: Weak<Watcher>) -> crate::error::Result<Self> {
        let (process, injector) = (links.process.clone(), links.injector.clone());
        let (agent, link) = (process.agent()?.cm_client(), process.settings.link);
        let (sockets, entries, queries, overdue, events, unsignalled, last_number) = Default::default();
        let table = Table {
            agent,
            link,
            process,
            injector,
            sockets,
            entries,
            queries,
            overdue,
            events,
            unsignalled,
            last_number,
        };
        let (waits, answered, signalling) = Default::default();
        Ok(Self {
            process: table.process.clone(),
            links,
            host: Mutex::default(),
            watcher,
            waits,
            table: Mutex::new(table),
            answered,
            signalling,
        })
    }

    /// Forgets the ids that were dropped and never destroyed, and ends the thread for iWARP's handshakes.
    pub fn close(&self) {
        self.waits.locked().clear();
        let sockets = self.with(|table| {
            table.entries.clear();
            table.sockets.take()
        });
        sockets.into_iter().for_each(Sockets::stop);
    }

    pub fn links_of(&self, handle: Handle) -> Option<Arc<Links>> {
        Some(self.lock().entries.get(&handle)?.local.links.clone())
    }

    /// Runs `action` on each id that uses this device, in whichever table it lies.
    fn for_each_id(&self, mut action: impl FnMut(&mut Table, Handle)) {
        let host = self.host.locked().upgrade();
        for manager in host.as_deref().into_iter().chain([self]) {
            manager.with(|table| {
                let own = table.entries.iter().filter(|(_, entry)| entry.local.process().id == self.process.id);
                Vec::from_iter(own.map(|(&handle, _)| handle)).into_iter().for_each(|handle| action(table, handle));
            });
        }
    }

    fn describe_each<T>(&self, describe: impl Fn(&Entry) -> Option<T>) -> Vec<T> {
        let mut all = Vec::new();
        self.for_each_id(|table, handle| all.extend(describe(&table.entries[&handle])));
        all
    }

    pub fn listeners(&self) -> Vec<ListenerStatus> {
        let describe = |entry: &Entry| {
            let address = entry.source.filter(|_| entry.phase == Phase::Listening)?;
            Some(ListenerStatus { address, port_space: format!("{:?}", entry.space).to_uppercase() })
        };
        let mut listeners = self.describe_each(describe);
        listeners.sort_by_key(|listener| listener.address);
        listeners
    }

    /// The ids that have an address.
    pub fn ids(&self) -> Vec<CmIdStatus> {
        let describe = |entry: &Entry| {
            let state = match entry.phase {
                Phase::Idle | Phase::Bound => "ADDR_BOUND",
                Phase::Listening => "LISTEN",
                Phase::AddressResolved => "ADDR_RESOLVED",
                Phase::RouteResolved => "ROUTE_RESOLVED",
                Phase::Timewait | Phase::Closed => "DISCONNECT",
                _ => "CONNECT",
            };
            Some(CmIdStatus {
                state: state.into(),
                port_space: entry.space as u32,
                port: entry.local.port.number,
                transport: entry.transport.to_string(),
                qpn: Some(entry.own.qpn.get()).filter(|&qpn| qpn != 0),
                source: entry.source?,
                destination: entry.destination,
            })
        };
        let mut ids = self.describe_each(describe);
        ids.sort_by_key(|id| (id.source, id.destination));
        ids
    }

    /// Tells each id that is tied to the device that it is gone.
    pub fn announce_removal(&self) {
        self.announce(CmEventType::DeviceRemoval, |_| true);
    }

    /// Raises an event on each id whose own address `concerns` picks.
    pub(super) fn announce(&self, kind: CmEventType, concerns: impl Fn(IpAddr) -> bool) {
        self.for_each_id(|table, handle| {
            if table.entries[&handle].source_ip().is_some_and(&concerns) {
                table.raise(handle, kind, 0, Detail::None);
            }
        });
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.locked()
    }

    /// Descriptors are signalled after the lock is released, or the thread that they wake would at once sleep on it.
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.lock();
        let outcome = action(&mut table);
        if !table.unsignalled.is_empty() {
            let (fds, _signalling) = (std::mem::take(&mut table.unsignalled), self.signalling.lock());
            drop(table);
            fds.iter().for_each(|fd| fd.add(1));
        }
        outcome
    }

    /// Takes back the events that `holder` has on its channel, oldest first. Call it before queueing any.
    pub(super) fn withdraw(&self, table: &mut Table, holder: Handle) -> Vec<Pending> {
        let Some(entry) = table.entries.get_mut(&holder).filter(|entry| !entry.queued.is_empty()) else {
            return Vec::new();
        };
        let _signalling = self.signalling.lock();
        entry.channel.take_back(entry.queued.len());
        entry.queued.drain(..).filter_map(|place| table.events.remove(&(key(&entry.channel), place))).collect()
    }

    /// Makes a call that has an answer, and waits for it, under the next agent if need be.
    pub(super) fn ask(
        &self,
        handle: Handle,
        call: Call,
        then: impl FnOnce(&mut Table, u16),
    ) -> Result<Result<(), PortError>> {
        let mut table = self.lock();
        let mut wait = agent::Wait::new(!table.agent.call(handle, call.clone()) || !table.overdue.is_empty());
        table.queries.insert(handle, Query { call, answer: None });
        while table.queries.get(&handle).is_some_and(|asked| asked.answer.is_none())
            && let Some(slice) = wait.next_slice()
        {
            table = self.answered.wait_timeout(table, slice).unwrap_or_else(PoisonError::into_inner).0;
        }
        let query = table.queries.remove(&handle);
        if let Some(answer) = query.as_ref().and_then(|query| query.answer) {
            return Ok(answer.map(|port| then(&mut table, port)));
        }
        table.overdue.push(handle);
        if query.is_some_and(|query| matches!(query.call, Call::Bind(_))) {
            table.call(handle, Call::Unbind);
            table.overdue.push(handle);
        }
        Err(Error::NoAnswer)
    }
}
