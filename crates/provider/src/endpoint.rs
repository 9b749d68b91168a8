//! An endpoint's bindings, its name and its closing. Its operations are in `transmit` and `receive`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::cm;
use sys::Backoff;

use crate::addresses::Peer;
use crate::connect::{Token, bind, name_of};
use crate::connection::Phase;
use crate::domain::State;
use crate::flags::*;
use crate::limits::MAX_OBJECTS;
use crate::matching::Matcher;
use crate::region::RegionMode;
use crate::terms::{RECEIVE_FLAGS, TRANSMIT_FLAGS, with_directions};
use crate::{
    AddressVector, CompletionQueue, Counter, Domain, EndpointKind, Entry, Error, EventQueue, PassiveEndpoint, Request,
    Result, Role, Terms,
};

/// How long closing waits for injected data and answers to reach their peers.
const LINGER: Duration = Duration::from_secs(5);
/// For how long a handshake puts the start of that wait off. A packet of it that is lost is sent again only after 4.3 s.
const HANDSHAKE_LINGER: Duration = Duration::from_secs(15);
const DEFAULT_MIN_MULTI_RECEIVE: usize = 64;
/// The kinds of operation that a counter can be bound to.
const COUNTED: [u64; 6] = [SEND, RECV, READ, WRITE, REMOTE_READ, REMOTE_WRITE];

/// How events name an endpoint or an address vector: the address of its C handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointHandle(pub usize);

/// The transmitting or the receiving half of an endpoint.
#[derive(Clone, Copy, Default)]
pub(crate) struct Side {
    pub queue: Option<usize>,
    /// Successes are reported only with `FI_COMPLETION`.
    is_selective: bool,
    /// The default flags, for the calls that take none.
    pub flags: u64,
}

impl Side {
    #[inline(always)]
    pub fn reports(&self, flags: u64) -> bool {
        !self.is_selective || flags & COMPLETION != 0
    }
}

/// An endpoint's state.
pub(crate) struct EndpointState {
    pub kind: EndpointKind,
    pub is_datagram: bool,
    pub role: Role,
    /// The scalable endpoint that it is a context of.
    pub parent: Option<usize>,
    /// A scalable endpoint's open transmit contexts and receive contexts, by index.
    pub contexts: [Vec<Option<usize>>; 2],
    pub shared_transmit: Option<usize>,
    /// The endpoint whose matcher takes its messages: itself, or a shared receive context.
    pub receiver: usize,
    /// The endpoints that are bound to a shared context.
    pub sharers: Vec<usize>,
    pub handle: EndpointHandle,
    pub caps: u64,
    pub is_enabled: bool,
    pub transmit: Side,
    pub receive: Side,
    /// In the order of [`COUNTED`].
    counters: [Option<usize>; 6],
    pub table: Option<usize>,
    pub events: Option<(Arc<EventQueue>, EndpointHandle)>,
    pub source: SocketAddr,
    /// Holds the endpoint's port. A connectionless endpoint listens on it, and a connected one connects from it.
    pub id: Option<cm::Id>,
    /// The request that it was opened to accept.
    pub request: Option<Arc<Request>>,
    pub default_destination: Option<SocketAddr>,
    /// Present once a connected endpoint has begun to connect.
    pub destination: Option<SocketAddr>,
    /// By peer, the connection that this endpoint sends on.
    pub routes: Vec<Option<usize>>,
    pub matcher: Matcher,
    /// Operations that have not ended.
    pub transmits: usize,
}

impl EndpointState {
    #[inline(always)]
    pub fn check_ready(&self, caps: u64, name: &'static str) -> Result<()> {
        if !self.is_enabled {
            Err(Error::State("call fi_enable on the endpoint first"))
        } else if self.caps & caps != caps {
            Err(Error::Capability(name))
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub fn route(&self, peer: Peer) -> Option<usize> {
        *self.routes.get(peer.0 as usize)?
    }

    /// The counter for an operation that has these completion flags.
    #[inline(always)]
    pub fn counter(&self, flags: u64) -> Option<usize> {
        self.counters[COUNTED.iter().position(|counted| flags & counted != 0)?]
    }

    pub fn check_unenabled(&self) -> Result<()> {
        if self.is_enabled { Err(Error::State("the endpoint is enabled already")) } else { Ok(()) }
    }

    fn side(&mut self, flags: u64) -> Result<(&mut Side, u64)> {
        match flags & (SEND | RECV) {
            SEND => Ok((&mut self.transmit, TRANSMIT_FLAGS)),
            RECV => Ok((&mut self.receive, RECEIVE_FLAGS)),
            _ => Err(Error::rule("the flags must hold either FI_TRANSMIT or FI_RECV")),
        }
    }
}

impl State {
    /// Reports a completed operation to its counter and completion queue. A failure is reported even where a success
    /// would not be.
    #[inline(always)]
    pub fn complete(&mut self, endpoint: usize, entry: Entry, reports: bool) {
        let endpoint = &self.endpoints[endpoint];
        if let Some(counter) = endpoint.counter(entry.flags) {
            self.counters[counter].count(entry.fault.is_some());
        }
        let side = if entry.flags & RECV != 0 { &endpoint.receive } else { &endpoint.transmit };
        if let Some(queue) = side.queue.filter(|_| reports || entry.fault.is_some()) {
            self.queues[queue].push(entry);
        }
    }

    /// Binds the endpoint's port, unless it has one.
    pub fn id_of(&mut self, key: usize) -> Result<cm::Id> {
        let endpoint = &mut self.endpoints[key];
        let id = endpoint.id.take().map_or_else(|| bind(&self.device.cm, endpoint.source), Ok)?;
        Ok(endpoint.id.insert(id).clone())
    }

    pub fn enable(&mut self, key: usize) -> Result<()> {
        let endpoint = &self.endpoints[key];
        if endpoint.is_enabled {
            return Ok(());
        }
        match endpoint.role {
            Role::Whole | Role::Transmit | Role::Receive => {}
            Role::Scalable => return self.listen(key),
            Role::SharedTransmit | Role::SharedReceive => return Ok(()),
        }
        for (side, directions, name) in
            [(&endpoint.transmit, SEND | READ | WRITE, "FI_TRANSMIT"), (&endpoint.receive, RECV, "FI_RECV")]
        {
            let is_counted = COUNTED.iter().any(|counted| endpoint.counter(counted & directions).is_some());
            if endpoint.caps & directions != 0 && side.queue.is_none() && !is_counted {
                return Err(Error::NoCompletionQueue(name));
            }
        }
        if let Some(parent) = endpoint.parent {
            self.enable(parent)?;
            self.endpoints[key].table = self.endpoints[parent].table.inspect(|&table| self.tables[table].users += 1);
        } else if endpoint.kind == EndpointKind::Connectionless {
            return self.listen(key);
        } else if endpoint.events.is_none() {
            self.endpoints[key].events = Some((self.events.clone().ok_or(Error::NoEventQueue)?, endpoint.handle));
        }
        self.endpoints[key].is_enabled = true;
        Ok(())
    }

    fn listen(&mut self, key: usize) -> Result<()> {
        self.endpoints[key].table.ok_or(Error::NoAddressVector)?;
        let id = self.id_of(key)?;
        id.set_token(Token::Listener(key).into())?;
        id.listen(0)?;
        self.endpoints[key].is_enabled = true;
        Ok(())
    }

    /// The matcher that takes an endpoint's messages.
    #[inline(always)]
    pub fn matcher(&mut self, endpoint: usize) -> &mut Matcher {
        let receiver = self.endpoints[endpoint].receiver;
        &mut self.endpoints[receiver].matcher
    }

    pub fn connections_of(&self, endpoint: usize) -> Vec<usize> {
        self.connections.iter().filter(|(_, connection)| connection.endpoint == endpoint).map(|(key, _)| key).collect()
    }
}

pub struct Endpoint {
    pub(crate) domain: Domain,
    pub(crate) key: usize,
}

impl Endpoint {
    pub fn new(domain: &Domain, terms: &Terms, role: Role, request: Option<Arc<Request>>) -> Result<Self> {
        Error::only_flags(terms.transmit_flags, TRANSMIT_FLAGS)?;
        Error::only_flags(terms.receive_flags, RECEIVE_FLAGS)?;
        let (kind, state) = (terms.kind()?, &mut *domain.lock());
        Error::room_for("endpoints in one domain", state.endpoints.len() + 1, MAX_OBJECTS)?;
        let contexts = role.context_slots(terms)?;
        if !state.region_mode.is_settled && state.remote_regions.is_empty() && terms.caps & (RMA | ATOMIC) != 0 {
            state.region_mode = RegionMode::of(terms);
        }
        let key = state.endpoints.vacant_key();
        state.endpoints.insert(EndpointState {
            kind,
            is_datagram: terms.endpoint_type == EP_DGRAM,
            role,
            parent: None,
            contexts,
            shared_transmit: None,
            receiver: key,
            sharers: Vec::new(),
            handle: EndpointHandle(0),
            caps: role.limit(with_directions(terms.caps)),
            is_enabled: role == Role::SharedReceive,
            transmit: Side { flags: terms.transmit_flags, ..Side::default() },
            receive: Side { flags: terms.receive_flags, ..Side::default() },
            counters: [None; 6],
            table: None,
            events: None,
            source: terms.source_or_default(&state.device.settings),
            id: None,
            request,
            default_destination: terms.destination,
            destination: None,
            routes: Vec::new(),
            matcher: Matcher::new(DEFAULT_MIN_MULTI_RECEIVE),
            transmits: 0,
        });
        Ok(Self { domain: domain.clone(), key })
    }

    /// Says how events are to name the endpoint.
    pub fn set_handle(&self, handle: EndpointHandle) {
        self.domain.lock().endpoints[self.key].handle = handle;
    }

    /// Takes over the address that a passive endpoint has reserved.
    pub fn inherit(&self, passive: &PassiveEndpoint) -> Result<()> {
        let (name, id) = passive.release()?;
        let state = &mut *self.domain.lock();
        id.migrate(&state.device.cm).inspect_err(|_| id.destroy())?;
        let endpoint = &mut state.endpoints[self.key];
        (endpoint.source, endpoint.id) = (name, Some(id));
        Ok(())
    }

    pub fn bind_queue(&self, queue: &CompletionQueue, flags: u64) -> Result<()> {
        Error::only_flags(flags, SEND | RECV | SELECTIVE_COMPLETION)?;
        self.domain.check_same(&queue.domain)?;
        let state = &mut *self.domain.lock();
        let endpoint = &mut state.endpoints[self.key];
        if endpoint.role != Role::SharedReceive {
            endpoint.check_unenabled()?;
        }
        let sides = [(SEND, &mut endpoint.transmit), (RECV, &mut endpoint.receive)];
        let sides: Vec<_> = sides.into_iter().filter(|(flag, _)| flags & flag != 0).map(|(_, side)| side).collect();
        if sides.is_empty() || sides.iter().any(|side| side.queue.is_some()) {
            return Err(Error::rule("name FI_TRANSMIT, FI_RECV or both, and bind one completion queue to each"));
        }
        for side in sides {
            (side.queue, side.is_selective) = (Some(queue.key), flags & SELECTIVE_COMPLETION != 0);
            state.queues[queue.key].users += 1;
        }
        Ok(())
    }

    pub fn bind_counter(&self, counter: &Counter, flags: u64) -> Result<()> {
        Error::only_flags(flags, SEND | RECV | READ | WRITE | REMOTE_READ | REMOTE_WRITE)?;
        self.domain.check_same(&counter.domain)?;
        let state = &mut *self.domain.lock();
        let endpoint = &mut state.endpoints[self.key];
        endpoint.check_unenabled()?;
        if flags & (REMOTE_READ | REMOTE_WRITE) != 0 && endpoint.caps & RMA_EVENT == 0 {
            return Err(Error::Capability("FI_RMA_EVENT"));
        } else if COUNTED.iter().any(|counted| endpoint.counter(counted & flags).is_some()) {
            return Err(Error::rule("the endpoint has a counter for that kind of operation already"));
        }
        for (bound, _) in endpoint.counters.iter_mut().zip(COUNTED).filter(|(_, counted)| flags & counted != 0) {
            *bound = Some(counter.key);
            state.counters[counter.key].users += 1;
        }
        Ok(())
    }

    pub fn bind_addresses(&self, addresses: &AddressVector) -> Result<()> {
        self.domain.check_same(&addresses.domain)?;
        let state = &mut *self.domain.lock();
        let endpoint = &mut state.endpoints[self.key];
        if endpoint.parent.is_some() {
            return Err(Error::rule("a context uses the address vector of its scalable endpoint"));
        } else if endpoint.kind == EndpointKind::Connected || endpoint.table.is_some() {
            return Err(Error::rule(
                "a connectionless endpoint takes one address vector, and an FI_EP_MSG endpoint none",
            ));
        }
        endpoint.table = Some(addresses.key);
        state.tables[addresses.key].users += 1;
        Ok(())
    }

    pub fn bind_events(&self, events: &Arc<EventQueue>) -> Result<()> {
        let endpoint = &mut self.domain.lock().endpoints[self.key];
        match &mut endpoint.events {
            Some(_) => return Err(Error::rule("the endpoint has an event queue already")),
            unbound => *unbound = Some((events.clone(), endpoint.handle)),
        }
        Ok(())
    }

    pub fn enable(&self) -> Result<()> {
        self.domain.lock().enable(self.key)
    }

    /// The default flags of the side that `flags` names.
    pub fn default_flags(&self, flags: u64) -> Result<u64> {
        Ok(self.domain.lock().endpoints[self.key].side(flags)?.0.flags)
    }

    pub fn set_default_flags(&self, flags: u64) -> Result<()> {
        let endpoint = &mut self.domain.lock().endpoints[self.key];
        let ((side, known), flags) = (endpoint.side(flags)?, flags & !(SEND | RECV));
        Error::only_flags(flags, known).map(|()| side.flags = flags)
    }

    pub fn min_multi_receive(&self) -> usize {
        self.domain.lock().endpoints[self.key].matcher.min_multi_receive
    }

    pub fn set_min_multi_receive(&self, bytes: usize) {
        self.domain.lock().endpoints[self.key].matcher.min_multi_receive = bytes;
    }

    pub fn set_name(&self, name: SocketAddr) -> Result<()> {
        let state = &mut *self.domain.lock();
        let endpoint = &mut state.endpoints[self.key];
        let is_listening = endpoint.kind == EndpointKind::Connectionless && endpoint.is_enabled;
        if is_listening || endpoint.destination.is_some() || endpoint.request.is_some() {
            return Err(Error::State("the endpoint's name is in use already"));
        }
        endpoint.id.take().into_iter().for_each(|id| id.destroy());
        endpoint.source = name;
        state.id_of(self.key).map(drop)
    }

    pub fn name(&self) -> Result<SocketAddr> {
        let state = &mut *self.domain.lock();
        let endpoint = &state.endpoints[self.key];
        if endpoint.destination.is_some() || endpoint.request.is_some() {
            return Ok(endpoint.source);
        }
        name_of(&state.id_of(endpoint.parent.unwrap_or(self.key))?, &state.device.settings)
    }

    pub fn peer(&self) -> Result<SocketAddr> {
        self.domain.lock().endpoints[self.key].destination.ok_or(Error::NotConnected)
    }

    /// Waits until injected data has reached the peers. The program gets no completion for an inject, so it cannot wait
    /// for that itself before closing.
    pub(crate) fn linger(&self) {
        let (start, mut backoff, mut connecting) = (Instant::now(), Backoff::default(), Duration::ZERO);
        while start.elapsed() < connecting + LINGER {
            let mut state = self.domain.lock_to_poll();
            state.connections_of(self.key).into_iter().for_each(|key| state.connections[key].qp.begin_closing());
            state.progress();
            let unsent =
                Vec::from_iter(state.connections_of(self.key).into_iter().filter(|&key| !state.flush_for_close(key)));
            if unsent.is_empty() {
                return;
            } else if unsent
                .iter()
                .filter_map(|&key| state.connections.get(key))
                .any(|it| it.phase == Phase::Connecting)
            {
                connecting = start.elapsed().min(HANDSHAKE_LINGER);
            }
            drop(state);
            backoff.wait();
        }
    }

    /// Operations that have not ended are dropped, without completions.
    pub fn close(&self) -> Result<()> {
        self.linger();
        let state = &mut *self.domain.lock();
        state.check_no_dependents(self.key)?;
        for key in state.connections_of(self.key) {
            state.remove_connection(key);
        }
        state.leave_contexts(self.key);
        state.operations.retain(|_, operation| {
            let is_its = operation.endpoint == self.key;
            state.fetches -= usize::from(is_its && operation.pending.entry.flags & RECV != 0);
            !is_its
        });
        let endpoint = state.endpoints.remove(self.key);
        endpoint.id.into_iter().for_each(|id| id.destroy());
        endpoint.events.into_iter().for_each(|(events, handle)| events.forget(handle));
        endpoint.table.into_iter().for_each(|table| state.tables[table].users -= 1);
        endpoint.counters.into_iter().flatten().for_each(|counter| state.counters[counter].users -= 1);
        for queue in [endpoint.transmit.queue, endpoint.receive.queue].into_iter().flatten() {
            state.queues[queue].users -= 1;
        }
        Ok(())
    }
}
