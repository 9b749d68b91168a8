//! What this process knows of its ids, and the queues of their events.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use agent::cm::{Binding, Call, Handle, Line, PortError, Record, Service};
use smallvec::SmallVec;
use wire::cm::{CmEventType, Endpoint, Path, PortSpace};
use wire::{Mtu, Psn};

use super::groups::Membership;
use super::iwarp::Sockets;
use super::{Detail, Error, Result};
use crate::bell::Bell;
use crate::events::Ledger;
use crate::peer::Peer;
use crate::status::ListenerStatus;
use crate::{Injector, LinkKind, Port, Transport};

/// What Linux derives on RoCE: 0.5 s.
const ACK_TIMEOUT: u8 = 17;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    Bound,
    Listening,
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
    fn words(self) -> &'static str {
        match self {
            Self::Idle => "new",
            Self::Bound => "bound to an address",
            Self::Listening => "listening",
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
        Error::WrongPhase { is: self.words(), needed: needed.words() }
    }
}

/// Where the id's own port is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tenure {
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
    pub channel: Arc<Bell>,
    pub token: usize,
    pub ledger: Arc<Ledger>,
    /// Its events' places in the channel's queue. A listener has those of its requests.
    pub queued: SmallVec<[u64; 2]>,
    /// The events of an incoming id that the program has not heard of yet.
    pub withheld: Option<Vec<Pending>>,
    pub listener: Option<Handle>,
    pub backlog: Option<Box<Backlog>>,

    pub phase: Phase,
    pub space: PortSpace,
    pub transport: Transport,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub tenure: Tenure,
    pub reuse: bool,
    pub ipv6_only: bool,
    pub groups: Vec<Membership>,

    /// Whether the agent holds a connection for it.
    pub has_connection: bool,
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
    pub fn new(channel: Arc<Bell>, space: PortSpace, transport: Transport) -> Self {
        let (guid, receive_psn) = (u64::from_be_bytes(Port::get().guid), Psn::new(fastrand::u32(..)));
        Self {
            channel,
            token: 0,
            ledger: Arc::default(),
            queued: SmallVec::new(),
            withheld: None,
            listener: None,
            backlog: None,
            phase: Phase::Idle,
            space,
            transport,
            source: None,
            destination: None,
            tenure: Tenure::None,
            reuse: false,
            ipv6_only: false,
            groups: Vec::new(),
            has_connection: false,
            record: None,
            mtu: Port::get().mtu,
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

    pub fn binding(&self, address: SocketAddr) -> Binding {
        Binding { space: self.space, address, reuse: self.reuse, ipv6_only: self.ipv6_only }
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

pub(super) struct Question {
    pub call: Call,
    pub answer: Option<Result<u16, PortError>>,
}

pub(super) struct Table {
    pub line: Line,
    pub link: LinkKind,
    /// This process.
    pub own: &'static Peer,
    pub injector: &'static Injector,
    /// Present on iWARP, once an id has been bound.
    pub sockets: Option<Sockets>,
    pub entries: HashMap<Handle, Entry>,
    pub questions: HashMap<Handle, Question>,
    /// Every channel's events, by the address of its bell and then by age.
    events: BTreeMap<(usize, u64), Pending>,
    /// The bells of events that were queued under this hold of the lock.
    unrung: SmallVec<[Arc<Bell>; 2]>,
    last_number: u64,
}

fn key(channel: &Arc<Bell>) -> usize {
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
        match self.link {
            LinkKind::Roce | LinkKind::InfiniBand => self.line.call(handle, call),
            LinkKind::Iwarp => _ = self.call_tcp(handle, call),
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
        self.unrung.push(entry.channel.clone());
    }

    /// A channel's oldest event, and its holder.
    pub fn dequeue(&mut self, channel: &Arc<Bell>) -> Option<(Handle, Pending)> {
        let (&first, _) = self.events.range((key(channel), 0)..=(key(channel), u64::MAX)).next()?;
        let event = self.events.remove(&first)?;
        let listener = self.entries.get(&event.handle)?.listener.filter(|_| event.kind == CmEventType::ConnectRequest);
        let holder = listener.unwrap_or(event.handle);
        self.entries.get_mut(&holder)?.queued.retain(|place| *place != first.1);
        Some((holder, event))
    }
}

/// The connection manager's part of a device.
pub struct Manager {
    table: Mutex<Table>,
    pub(super) answered: Condvar,
    /// Held from the table's release until its bells have rung, so that a withdrawal finds the rings to take back.
    ringing: Mutex<()>,
}

impl Manager {
    pub fn new(line: Line, link: LinkKind, own: &'static Peer, injector: &'static Injector) -> Self {
        let (entries, questions, events, unrung) = Default::default();
        let table = Mutex::new(Table {
            line,
            link,
            own,
            injector,
            sockets: None,
            entries,
            questions,
            events,
            unrung,
            last_number: 0,
        });
        Self { table, answered: Condvar::new(), ringing: Mutex::new(()) }
    }

    pub fn listeners(&self) -> Vec<ListenerStatus> {
        let describe = |entry: &Entry| {
            let address = entry.source.filter(|_| entry.phase == Phase::Listening)?;
            Some(ListenerStatus { address, port_space: format!("{:?}", entry.space).to_uppercase() })
        };
        let mut listeners: Vec<_> = self.lock().entries.values().filter_map(describe).collect();
        listeners.sort_by_key(|listener| listener.address);
        listeners
    }

    /// Tells each id that is tied to the device that it is gone.
    pub fn announce_removal(&self) {
        self.with(|table| {
            let tied = table.entries.iter().filter(|(_, entry)| entry.source_ip().is_some()).map(|(&handle, _)| handle);
            for handle in tied.collect::<Vec<_>>() {
                table.raise(handle, CmEventType::DeviceRemoval, 0, Detail::None);
            }
        });
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Bells ring after the lock is released, or the thread that they wake would at once sleep on it.
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.lock();
        let outcome = action(&mut table);
        if !table.unrung.is_empty() {
            let (bells, _ringing) = (std::mem::take(&mut table.unrung), self.ringing.lock());
            drop(table);
            bells.iter().for_each(|bell| bell.ring(1));
        }
        outcome
    }

    /// Takes back the events that `holder` has on its channel, oldest first. Call it before queueing any.
    pub(super) fn withdraw(&self, table: &mut Table, holder: Handle) -> Vec<Pending> {
        let Some(entry) = table.entries.get_mut(&holder).filter(|entry| !entry.queued.is_empty()) else {
            return Vec::new();
        };
        let _ringing = self.ringing.lock();
        entry.channel.unring(entry.queued.len());
        entry.queued.drain(..).filter_map(|place| table.events.remove(&(key(&entry.channel), place))).collect()
    }

    /// Makes a call that has an answer, and waits for it, under the next agent if need be.
    pub(super) fn ask(&self, handle: Handle, call: Call, then: impl FnOnce(&mut Table, u16)) -> Result<(), PortError> {
        let mut table = self.lock();
        table.call(handle, call.clone());
        table.questions.insert(handle, Question { call, answer: None });
        let is_open = |table: &mut Table| table.questions.get(&handle).is_some_and(|asked| asked.answer.is_none());
        let mut table = self.answered.wait_while(table, is_open).unwrap_or_else(PoisonError::into_inner);
        let answer = table.questions.remove(&handle).and_then(|asked| asked.answer);
        answer.unwrap_or(Err(PortError::InUse)).map(|port| then(&mut table, port))
    }
}
