//! The connections, their indexes and their timers.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use wire::cm::{Body, CommId, Endpoint, Message, PrivateData, RejectReason, Req, ServiceId, Subject};
use wire::mad::Mad;
use wire::{Gid, Qpn};

use super::{Event, MAX_LINGERING, Request, State, TIMEWAIT, Transmit};

/// A peer's queue pair: host, device and number. The flag tells apart the two ends of a connection within one device,
/// which programs that bring their own queue pairs may number alike.
pub(super) type QpKey = (Gid, u64, Qpn, bool);

pub(super) struct Connection {
    pub id: CommId,
    pub state: State,
    pub local: Gid,
    pub peer: Gid,
    pub peer_id: CommId,
    pub transaction: u64,
    pub service: ServiceId,
    pub guid: u64,
    pub qpn: Qpn,
    pub peer_qp: Option<QpKey>,
    pub xrc: bool,
    pub response_timeout: Duration,
    pub max_retries: u8,
    pub retries_left: u8,
    /// What to repeat on a timeout, or when the peer repeats itself after a final answer.
    pub last: Option<Box<Mad>>,
    pub deadline: Option<Instant>,
    /// The caller has released the id, and gets no more events for it.
    pub released: bool,
}

pub(super) fn coded_time(code: u8) -> Duration {
    Duration::from_nanos(4096 << (code & 31))
}

pub(super) fn rej(subject: Subject, reason: RejectReason) -> Body {
    Body::Rej { subject, reason: reason as u16, guid: None, private: PrivateData::EMPTY }
}

impl Connection {
    pub fn adopt(&mut self, req: &Req) {
        // A peer's very short timeout would spend every retry before its program has been scheduled.
        self.response_timeout = coded_time(req.response_timeout).max(Duration::from_millis(10));
        self.max_retries = req.max_retries;
        self.xrc = req.transport == wire::cm::Transport::Xrc;
    }

    pub fn key_of(&self, peer: &Endpoint) -> QpKey {
        (self.peer, peer.guid, peer.qpn, self.state == State::ReqSent && peer.guid == self.guid)
    }

    pub fn timeout_rej(&self) -> Body {
        let reason = RejectReason::Timeout as u16;
        Body::Rej { subject: Subject::Other, reason, guid: Some(self.guid), private: PrivateData::EMPTY }
    }
}

/// The indexes, timers and output queues. They are apart from the connections so that both can be borrowed at once.
#[derive(Default)]
pub(super) struct Bookkeeping {
    /// The passive connections by the peer's address and communication ID, for detecting duplicate requests.
    pub by_peer_id: HashMap<(Gid, CommId), CommId>,
    /// The open connections by the peer's queue pair, for detecting stale connections.
    pub by_peer_qp: HashMap<QpKey, CommId>,
    timers: BTreeSet<(Instant, CommId)>,
    pub transmits: VecDeque<Transmit>,
    pub requests: VecDeque<(CommId, Request)>,
    pub events: VecDeque<(CommId, Event)>,
}

impl Bookkeeping {
    pub fn report(&mut self, connection: &Connection, event: Event) {
        if !connection.released {
            self.events.push_back((connection.id, event));
        }
    }

    pub fn set_timer(&mut self, connection: &mut Connection, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut connection.deadline, deadline) {
            self.timers.remove(&(old, connection.id));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, connection.id)));
    }

    pub fn send(&mut self, connection: &Connection, body: Body) -> Mad {
        let Connection { transaction, id: sender, peer_id: receiver, .. } = *connection;
        let mad = Message { transaction, sender, receiver, body }.encode();
        self.transmits.push_back(Transmit { source: connection.local, destination: connection.peer, mad });
        mad
    }

    pub fn repeat(&mut self, connection: &Connection) {
        if let Some(mad) = &connection.last {
            self.transmits.push_back(Transmit { source: connection.local, destination: connection.peer, mad: **mad });
        }
    }

    /// Moves to a state in which nothing is repeated.
    pub fn enter(&mut self, connection: &mut Connection, state: State) {
        connection.state = state;
        connection.last = None;
        self.set_timer(connection, None);
        if matches!(state, State::DreqSent | State::DreqReceived | State::Timewait | State::Closed)
            && let Some(key) = connection.peer_qp.take()
        {
            self.by_peer_qp.remove(&key);
        }
    }

    /// Moves to a state that sends `body` until it is answered.
    pub fn send_until_answered(&mut self, now: Instant, connection: &mut Connection, state: State, body: Body) {
        self.enter(connection, state);
        connection.last = Some(Box::new(self.send(connection, body)));
        connection.retries_left = connection.max_retries;
        self.set_timer(connection, Some(now + connection.response_timeout));
    }

    /// Closes with a final answer, and keeps it long enough to give it again if it is lost.
    pub fn close_with_reply(&mut self, now: Instant, connection: &mut Connection, body: Body) {
        self.enter(connection, State::Closed);
        connection.last = Some(Box::new(self.send(connection, body)));
        let linger = 3 * connection.response_timeout.min(coded_time(Req::RESPONSE_TIMEOUT));
        self.set_timer(connection, Some(now + linger));
    }

    /// Closes without sending anything, and keeps the connection for a while to recognise late duplicates.
    pub fn close(&mut self, now: Instant, connection: &mut Connection, event: Event) {
        let was_connected = matches!(event, Event::Disconnected | Event::DisconnectTimedOut);
        self.enter(connection, if was_connected { State::Timewait } else { State::Closed });
        self.set_timer(connection, Some(now + TIMEWAIT));
        self.report(connection, event);
    }

    pub fn establish_passive(&mut self, connection: &mut Connection) {
        self.enter(connection, State::Established);
        self.report(connection, Event::Established);
    }

    pub fn disconnect(&mut self, now: Instant, connection: &mut Connection) {
        let qpn = connection.peer_qp.map(|(_, _, qpn, _)| qpn).unwrap_or_default();
        connection.transaction = u64::from(connection.id.0) << 32 | 1;
        self.send_until_answered(now, connection, State::DreqSent, Body::Dreq { qpn });
    }

    pub fn answer_dreq(&mut self, now: Instant, connection: &mut Connection) {
        self.enter(connection, State::Timewait);
        self.send(connection, Body::Drep);
        self.set_timer(connection, Some(now + TIMEWAIT));
    }

    fn expire(&mut self, now: Instant, connection: &mut Connection) {
        match connection.state {
            State::ReqSent | State::RepSent | State::DreqSent | State::SidrSent if connection.retries_left > 0 => {
                if connection.state == State::DreqSent && connection.retries_left == connection.max_retries {
                    self.report(connection, Event::DisconnectUnanswered);
                }
                connection.retries_left -= 1;
                self.repeat(connection);
                self.set_timer(connection, Some(now + connection.response_timeout));
            }
            State::ReqSent | State::RepSent => {
                self.close_with_reply(now, connection, connection.timeout_rej());
                self.report(connection, Event::Unreachable);
            }
            State::SidrSent => self.close(now, connection, Event::Unreachable),
            State::DreqSent => self.close(now, connection, Event::DisconnectTimedOut),
            State::Timewait => {
                self.enter(connection, State::Closed);
                self.report(connection, Event::TimewaitExit);
            }
            _ => self.enter(connection, State::Closed),
        }
    }
}

/// One host's connection manager.
pub struct Cm {
    pub(super) connections: HashMap<CommId, Connection>,
    pub(super) bookkeeping: Bookkeeping,
    /// The ids that were last released while closed, oldest first. Most have been forgotten since.
    lingering: VecDeque<CommId>,
    last_id: u32,
}

impl Cm {
    /// Ids count up from `seed`. Make it random, so that peers do not take a restarted host's requests for duplicates.
    pub fn new(seed: u32) -> Self {
        Self {
            connections: HashMap::new(),
            bookkeeping: Bookkeeping::default(),
            lingering: VecDeque::new(),
            last_id: seed,
        }
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.bookkeeping.transmits.pop_front()
    }

    pub fn poll_request(&mut self) -> Option<(CommId, Request)> {
        self.bookkeeping.requests.pop_front()
    }

    pub fn poll_event(&mut self) -> Option<(CommId, Event)> {
        std::iter::from_fn(|| self.bookkeeping.events.pop_front())
            .find(|(id, _)| self.connections.get(id).is_some_and(|connection| !connection.released))
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.bookkeeping.timers.first().map(|&(deadline, _)| deadline)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(deadline, id)) = self.bookkeeping.timers.first()
            && deadline <= now
        {
            let connection = self.connections.get_mut(&id).expect("a connection with a timer is kept");
            self.bookkeeping.expire(now, connection);
            self.remove_if_finished(id);
        }
    }

    pub fn state(&self, id: CommId) -> Option<State> {
        self.connections.get(&id).filter(|connection| !connection.released).map(|connection| connection.state)
    }

    /// Repeats each unanswered DREQ at least this often from now on. Returns whether there is one.
    pub fn hasten_disconnects(&mut self, now: Instant, interval: Duration) -> bool {
        let closing = self.connections.values_mut().filter(|connection| connection.state == State::DreqSent);
        closing.fold(false, |_, connection| {
            if connection.response_timeout > interval {
                connection.response_timeout = interval;
                self.bookkeeping.set_timer(connection, Some(now + interval));
            }
            true
        })
    }

    /// How many ids have yet to be released or to finish with their peers.
    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub(super) fn open(
        &mut self,
        state: State,
        local: Gid,
        peer: Gid,
        service: ServiceId,
    ) -> (&mut Connection, &mut Bookkeeping) {
        let id = loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.last_id != 0 && !self.connections.contains_key(&CommId(self.last_id)) {
                break CommId(self.last_id);
            }
        };
        self.open_as(id, state, local, peer, service)
    }

    pub(super) fn open_as(
        &mut self,
        id: CommId,
        state: State,
        local: Gid,
        peer: Gid,
        service: ServiceId,
    ) -> (&mut Connection, &mut Bookkeeping) {
        let connection = Connection {
            id,
            state,
            local,
            peer,
            peer_id: CommId(0),
            transaction: u64::from(id.0) << 32,
            service,
            guid: 0,
            qpn: Qpn::default(),
            peer_qp: None,
            xrc: false,
            response_timeout: coded_time(Req::RESPONSE_TIMEOUT),
            max_retries: Req::MAX_RETRIES,
            retries_left: 0,
            last: None,
            deadline: None,
            released: false,
        };
        (self.connections.entry(id).or_insert(connection), &mut self.bookkeeping)
    }

    /// Counts a closed id that is kept only for its peer's sake.
    pub(super) fn linger(&mut self, id: CommId) {
        self.lingering.push_back(id);
        if self.lingering.len() > MAX_LINGERING
            && let Some(oldest) = self.lingering.pop_front()
            && let Some(connection) = self.connections.get_mut(&oldest)
            && connection.state == State::Closed
        {
            self.bookkeeping.enter(connection, State::Closed);
            self.remove_if_finished(oldest);
        }
    }

    /// Forgets a connection that neither the caller nor the peer needs.
    pub(super) fn remove_if_finished(&mut self, id: CommId) {
        let Some(connection) = self.connections.get(&id) else { return };
        if connection.state != State::Closed || connection.deadline.is_some() {
            return;
        }
        let key = (connection.peer, connection.peer_id);
        if self.bookkeeping.by_peer_id.get(&key) == Some(&id) {
            self.bookkeeping.by_peer_id.remove(&key);
        }
        if connection.released {
            self.connections.remove(&id);
        }
    }
}
