//! An endpoint's life: what it is bound to, its name, and its closing. `transmit` and `receive` hold its operations.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::cm;
use sys::Backoff;

use crate::addresses::Peer;
use crate::connect::{Token, bind, name_of};
use crate::domain::State;
use crate::flags::*;
use crate::limits::MAX_OBJECTS;
use crate::matching::Matcher;
use crate::terms::{RECEIVE_FLAGS, TRANSMIT_FLAGS, with_directions};
use crate::{
    AddressVector, CompletionQueue, Counter, Domain, EndpointKind, Entry, Error, EventQueue, Request, Result, Terms,
};

/// How long closing waits for injected data and answers to reach their peers.
const LINGER: Duration = Duration::from_secs(5);
const DEFAULT_MIN_MULTI_RECEIVE: usize = 64;
/// The kinds of operation that a counter can be bound to.
const COUNTED: [u64; 4] = [SEND, RECV, READ, WRITE];

/// How events name an endpoint: the address of its C handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(pub usize);

/// The transmitting or the receiving half of an endpoint.
#[derive(Clone, Copy, Default)]
pub(crate) struct Side {
    pub queue: Option<usize>,
    /// Successes are reported only with `FI_COMPLETION`.
    is_selective: bool,
    /// For the calls that take no flags.
    pub flags: u64,
}

impl Side {
    #[inline(always)]
    pub fn reports(&self, flags: u64) -> bool {
        !self.is_selective || flags & COMPLETION != 0
    }
}

/// An endpoint's state.
pub(crate) struct Station {
    pub kind: EndpointKind,
    pub caps: u64,
    pub is_enabled: bool,
    pub transmit: Side,
    pub receive: Side,
    /// In the order of [`COUNTED`].
    tallies: [Option<usize>; 4],
    pub table: Option<usize>,
    pub events: Option<(Arc<EventQueue>, Identity)>,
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

impl Station {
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
    pub fn tally(&self, flags: u64) -> Option<usize> {
        self.tallies[COUNTED.iter().position(|counted| flags & counted != 0)?]
    }

    fn check_unenabled(&self) -> Result<()> {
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
    /// Ends an operation for the program. A failure is reported even where a success would not be.
    #[inline(always)]
    pub fn complete(&mut self, station: usize, entry: Entry, reports: bool) {
        let station = &self.stations[station];
        if let Some(tally) = station.tally(entry.flags) {
            self.tallies[tally].count(entry.fault.is_some());
        }
        let side = if entry.flags & RECV != 0 { &station.receive } else { &station.transmit };
        if let Some(queue) = side.queue.filter(|_| reports || entry.fault.is_some()) {
            self.queues[queue].push(entry);
        }
    }

    /// Binds the endpoint's port, unless it has one.
    pub fn id_of(&mut self, key: usize) -> Result<cm::Id> {
        let station = &mut self.stations[key];
        Ok(*station.id.insert(station.id.map_or_else(|| bind(&self.device.cm, station.source), Ok)?))
    }

    pub fn enable(&mut self, key: usize) -> Result<()> {
        let station = &self.stations[key];
        if station.is_enabled {
            return Ok(());
        }
        for (side, directions, name) in
            [(&station.transmit, SEND | READ | WRITE, "FI_TRANSMIT"), (&station.receive, RECV, "FI_RECV")]
        {
            let is_counted = COUNTED.iter().any(|counted| station.tally(counted & directions).is_some());
            if station.caps & directions != 0 && side.queue.is_none() && !is_counted {
                return Err(Error::NoCompletionQueue(name));
            }
        }
        if station.kind == EndpointKind::Connected {
            station.events.as_ref().ok_or(Error::NoEventQueue)?;
        } else {
            station.table.ok_or(Error::NoAddressVector)?;
            let id = self.id_of(key)?;
            id.set_token(Token::Listener(key).into())?;
            id.listen(0)?;
        }
        self.stations[key].is_enabled = true;
        Ok(())
    }

    pub fn connections_of(&self, station: usize) -> Vec<usize> {
        self.connections.iter().filter(|(_, connection)| connection.station == station).map(|(key, _)| key).collect()
    }
}

pub struct Endpoint {
    pub(crate) domain: Domain,
    pub(crate) key: usize,
}

impl Endpoint {
    pub fn new(domain: &Domain, terms: &Terms, request: Option<Arc<Request>>) -> Result<Self> {
        Error::only_flags(terms.transmit_flags, TRANSMIT_FLAGS)?;
        Error::only_flags(terms.receive_flags, RECEIVE_FLAGS)?;
        let (kind, state) = (terms.kind()?, &mut *domain.lock());
        Error::room_for("endpoints in one domain", state.stations.len() + 1, MAX_OBJECTS)?;
        let key = state.stations.insert(Station {
            kind,
            caps: with_directions(terms.caps),
            is_enabled: false,
            transmit: Side { flags: terms.transmit_flags, ..Side::default() },
            receive: Side { flags: terms.receive_flags, ..Side::default() },
            tallies: [None; 4],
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

    pub fn bind_queue(&self, queue: &CompletionQueue, flags: u64) -> Result<()> {
        Error::only_flags(flags, SEND | RECV | SELECTIVE_COMPLETION)?;
        self.domain.check_same(&queue.domain)?;
        let state = &mut *self.domain.lock();
        let station = &mut state.stations[self.key];
        station.check_unenabled()?;
        let sides = [(SEND, &mut station.transmit), (RECV, &mut station.receive)];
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

    /// The target of an RMA does no work, so it cannot count.
    pub fn bind_counter(&self, counter: &Counter, flags: u64) -> Result<()> {
        Error::only_flags(flags, SEND | RECV | READ | WRITE)?;
        self.domain.check_same(&counter.domain)?;
        let state = &mut *self.domain.lock();
        let station = &mut state.stations[self.key];
        station.check_unenabled()?;
        if COUNTED.iter().any(|counted| station.tally(counted & flags).is_some()) {
            return Err(Error::rule("the endpoint has a counter for that kind of operation already"));
        }
        for (tally, _) in station.tallies.iter_mut().zip(COUNTED).filter(|(_, counted)| flags & counted != 0) {
            *tally = Some(counter.key);
            state.tallies[counter.key].users += 1;
        }
        Ok(())
    }

    pub fn bind_addresses(&self, addresses: &AddressVector) -> Result<()> {
        self.domain.check_same(&addresses.domain)?;
        let state = &mut *self.domain.lock();
        let station = &mut state.stations[self.key];
        if station.kind == EndpointKind::Connected || station.table.is_some() {
            return Err(Error::rule("an FI_EP_RDM endpoint takes one address vector, and an FI_EP_MSG endpoint none"));
        }
        station.table = Some(addresses.key);
        state.tables[addresses.key].users += 1;
        Ok(())
    }

    pub fn bind_events(&self, events: &Arc<EventQueue>, identity: Identity) -> Result<()> {
        match &mut self.domain.lock().stations[self.key].events {
            Some(_) => return Err(Error::rule("the endpoint has an event queue already")),
            unbound => *unbound = Some((events.clone(), identity)),
        }
        Ok(())
    }

    pub fn enable(&self) -> Result<()> {
        self.domain.lock().enable(self.key)
    }

    /// The default flags of the side that `flags` names.
    pub fn default_flags(&self, flags: u64) -> Result<u64> {
        Ok(self.domain.lock().stations[self.key].side(flags)?.0.flags)
    }

    pub fn set_default_flags(&self, flags: u64) -> Result<()> {
        let station = &mut self.domain.lock().stations[self.key];
        let ((side, known), flags) = (station.side(flags)?, flags & !(SEND | RECV));
        Error::only_flags(flags, known).map(|()| side.flags = flags)
    }

    pub fn min_multi_receive(&self) -> usize {
        self.domain.lock().stations[self.key].matcher.least_room
    }

    pub fn set_min_multi_receive(&self, bytes: usize) {
        self.domain.lock().stations[self.key].matcher.least_room = bytes;
    }

    pub fn set_name(&self, name: SocketAddr) -> Result<()> {
        let state = &mut *self.domain.lock();
        let station = &mut state.stations[self.key];
        let is_listening = station.kind == EndpointKind::Connectionless && station.is_enabled;
        if is_listening || station.destination.is_some() || station.request.is_some() {
            return Err(Error::State("the endpoint's name is in use already"));
        }
        station.id.take().into_iter().for_each(cm::Id::destroy);
        station.source = name;
        state.id_of(self.key).map(drop)
    }

    pub fn name(&self) -> Result<SocketAddr> {
        let state = &mut *self.domain.lock();
        let station = &state.stations[self.key];
        if station.destination.is_some() || station.request.is_some() {
            return Ok(station.source);
        }
        name_of(state.id_of(self.key)?, &state.device.settings)
    }

    pub fn peer(&self) -> Result<SocketAddr> {
        self.domain.lock().stations[self.key].destination.ok_or(Error::NotConnected)
    }

    /// A program gets no completion for an inject, and so cannot know when it may close. This waits for it.
    pub(crate) fn linger(&self) {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        while start.elapsed() < LINGER {
            let mut state = self.domain.lock_to_poll();
            state.progress();
            if state.connections_of(self.key).into_iter().filter(|&key| !state.settle(key)).count() == 0 {
                return;
            }
            drop(state);
            backoff.wait();
        }
    }

    /// Operations that have not ended are dropped, without completions.
    pub fn close(&self) {
        self.linger();
        let state = &mut *self.domain.lock();
        for key in state.connections_of(self.key) {
            state.remove_connection(key);
        }
        state.operations.retain(|_, operation| operation.station != self.key);
        let station = state.stations.remove(self.key);
        station.id.into_iter().for_each(cm::Id::destroy);
        station.events.into_iter().for_each(|(events, identity)| events.forget(identity));
        station.table.into_iter().for_each(|table| state.tables[table].users -= 1);
        station.tallies.into_iter().flatten().for_each(|tally| state.tallies[tally].users -= 1);
        for queue in [station.transmit.queue, station.receive.queue].into_iter().flatten() {
            state.queues[queue].users -= 1;
        }
    }
}
