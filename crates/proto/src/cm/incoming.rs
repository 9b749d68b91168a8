//! What the connection manager does with a peer's messages.

use std::time::Instant;

use wire::Gid;
use wire::cm::{Body, CommId, DecodeError, Message, RejectReason, ServiceId, Subject, limit};

use super::table::{Bookkeeping, Connection, coded_time, rej};
use super::{Cm, Event, Request, State, Transmit};

/// The time that an MRA asks for: 69 s.
const SERVICE_TIMEOUT: u8 = 24;

impl Cm {
    /// Handles a MAD that came from `source` to this host's `destination`. An error means a malformed MAD, which the
    /// caller need only count.
    pub fn handle_mad(&mut self, now: Instant, source: Gid, destination: Gid, mad: &[u8]) -> Result<(), DecodeError> {
        let (transaction, sender, receiver, answer, result) = match Message::decode(mad) {
            Ok(message) => {
                let answer = self.handle_message(now, source, destination, &message);
                (message.transaction, message.receiver, message.sender, answer, Ok(()))
            }
            Err(error @ DecodeError::BadRequest { transaction, sender, reason }) => {
                (transaction, CommId(0), sender, Some(rej(Subject::Req, reason)), Err(error))
            }
            Err(error) => return Err(error),
        };
        if let Some(body) = answer {
            let mad = Message { transaction, sender, receiver, body }.encode();
            self.bookkeeping.transmits.push_back(Transmit { source: destination, destination: source, mad });
        }
        result
    }

    /// Returns the reply to send, if it is one that belongs to no connection and is never retransmitted.
    fn handle_message(&mut self, now: Instant, peer: Gid, local: Gid, message: &Message) -> Option<Body> {
        // A peer that has heard nothing from this side names the connection by its own ID alone.
        let id = match message.receiver {
            CommId(0) => self.bookkeeping.by_peer_id.get(&(peer, message.sender)).copied(),
            id => Some(id),
        };
        let known = id.and_then(|id| self.connections.get_mut(&id)).filter(|connection| {
            connection.peer == peer && (connection.peer_id == message.sender || connection.peer_id == CommId(0))
        });
        let Some(connection) = known else { return self.handle_unknown_connection(now, peer, local, message) };

        if let (Body::Rep { endpoint, .. }, State::ReqSent) = (&message.body, connection.state)
            && let Some(&stale) = self.bookkeeping.by_peer_qp.get(&connection.key_of(endpoint))
        {
            connection.peer_id = message.sender;
            self.bookkeeping.close_with_reply(now, connection, rej(Subject::Rep, RejectReason::StaleConnection));
            let (reason, private) = (RejectReason::StaleConnection as u16, vec![0; limit::REJ]);
            self.bookkeeping.report(connection, Event::Rejected { reason, private });
            let _ = self.disconnect(now, stale);
            return None;
        }
        self.bookkeeping.advance(now, connection, message)
    }

    fn handle_unknown_connection(&mut self, now: Instant, peer: Gid, local: Gid, message: &Message) -> Option<Body> {
        match message.body {
            Body::Req(req) => {
                if (req.path.source, req.path.destination) != (peer, local) {
                    return Some(rej(Subject::Req, RejectReason::InvalidGid));
                }
                let key = (peer, req.endpoint.guid, req.endpoint.qpn, false);
                if let Some(&stale) = self.bookkeeping.by_peer_qp.get(&key) {
                    // This fails for a stale connection that is still in its handshake. Its own timer or its program's
                    // answer ends that one.
                    let _ = self.disconnect(now, stale);
                    return Some(rej(Subject::Req, RejectReason::StaleConnection));
                }
                let (connection, bookkeeping) =
                    self.open_passive(State::ReqReceived, peer, local, req.service, message);
                connection.adopt(&req);
                connection.peer_qp = Some(key);
                bookkeeping.by_peer_qp.insert(key, connection.id);
                bookkeeping.requests.push_back((connection.id, Request::Connection(req)));
                None
            }
            Body::SidrReq { service, private } => {
                let (connection, bookkeeping) = self.open_passive(State::SidrReceived, peer, local, service, message);
                let request = Request::Lookup { source: peer, destination: local, service, private };
                bookkeeping.requests.push_back((connection.id, request));
                None
            }
            Body::Rep { .. } => Some(rej(Subject::Rep, RejectReason::InvalidCommId)),
            Body::Dreq { .. } => Some(Body::Drep),
            _ => None,
        }
    }

    fn open_passive(
        &mut self,
        state: State,
        peer: Gid,
        local: Gid,
        service: ServiceId,
        message: &Message,
    ) -> (&mut Connection, &mut Bookkeeping) {
        let (connection, bookkeeping) = self.open(state, local, peer, service);
        (connection.peer_id, connection.transaction) = (message.sender, message.transaction);
        bookkeeping.by_peer_id.insert((peer, message.sender), connection.id);
        (connection, bookkeeping)
    }
}

impl Bookkeeping {
    /// The transitions of a known connection. Whatever is not listed is a late duplicate.
    fn advance(&mut self, now: Instant, connection: &mut Connection, message: &Message) -> Option<Body> {
        use State::*;
        let mra = |subject| Body::Mra { subject, service_timeout: SERVICE_TIMEOUT };
        match (message.body, connection.state) {
            (Body::Req(_), ReqReceived) => _ = self.send(connection, mra(Subject::Req)),
            (Body::Rep { .. }, RepReceived) => return Some(mra(Subject::Rep)),
            (Body::Rep { .. }, Established) => return Some(Body::Rtu),
            (Body::Rep { .. }, Closed) if connection.last.is_none() || connection.peer_id == CommId(0) => {
                return Some(rej(Subject::Rep, RejectReason::InvalidCommId));
            }
            (Body::Req(_), RepSent) | (Body::Req(_) | Body::Rep { .. } | Body::SidrReq { .. }, Closed) => {
                self.repeat(connection);
            }
            (Body::Rep { endpoint, private, .. }, ReqSent) => {
                let key = connection.key_of(&endpoint);
                (connection.peer_id, connection.peer_qp) = (message.sender, Some(key));
                self.by_peer_qp.insert(key, connection.id);
                self.enter(connection, RepReceived);
                self.report(connection, Event::Reply { endpoint, private: private.0.into() });
            }
            (Body::Mra { subject: Subject::Req, service_timeout }, ReqSent)
            | (Body::Mra { subject: Subject::Rep, service_timeout }, RepSent) => {
                self.set_timer(connection, Some(now + coded_time(service_timeout) + connection.response_timeout));
            }
            (Body::Rtu, RepSent) => self.establish_passive(connection),
            (Body::Rej { reason, private, .. }, ReqSent | ReqReceived | RepSent | RepReceived) => {
                self.close(now, connection, Event::Rejected { reason, private: private.0.into() });
            }
            (Body::Rej { .. }, Established | DreqSent) | (Body::Drep, DreqSent) => {
                self.close(now, connection, Event::Disconnected);
            }
            (Body::Dreq { qpn }, DreqSent) if qpn == connection.qpn => {
                self.close(now, connection, Event::Disconnected);
                return Some(Body::Drep);
            }
            (Body::Dreq { qpn }, RepSent | RepReceived | Established) if qpn == connection.qpn => {
                // Only an established peer disconnects, so its RTU was lost or overtaken.
                if connection.state == RepSent {
                    self.establish_passive(connection);
                }
                connection.transaction = message.transaction;
                self.enter(connection, DreqReceived);
                self.report(connection, Event::Disconnected);
            }
            (Body::Dreq { .. }, Timewait | Closed) => return Some(Body::Drep),
            (Body::SidrRep { status, qpn, qkey, private, .. }, SidrSent) => {
                self.close(now, connection, Event::LookupReply { status, qpn, qkey, private: private.0.into() });
            }
            _ => {}
        }
        None
    }
}
