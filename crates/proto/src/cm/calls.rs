//! What a program asks of the connection manager.

use std::time::Instant;

use wire::cm::{Body, CommId, Endpoint, PrivateData, RejectReason, Req, ServiceId, SidrStatus, Subject, limit};
use wire::{Gid, Qpn};

use super::table::{Bookkeeping, Connection};
use super::{Cm, Error, State};

impl Cm {
    /// Sends a REQ along `req.path`.
    pub fn connect(&mut self, now: Instant, req: Req) -> CommId {
        let (connection, bookkeeping) = self.open(State::ReqSent, req.path.source, req.path.destination, req.service);
        connection.adopt(&req);
        (connection.guid, connection.qpn) = (req.endpoint.guid, req.endpoint.qpn);
        bookkeeping.send_until_answered(now, connection, State::ReqSent, Body::Req(req));
        connection.id
    }

    /// Answers a request with a REP.
    pub fn accept(&mut self, now: Instant, id: CommId, endpoint: Endpoint, private: &[u8]) -> Result<(), Error> {
        let (connection, bookkeeping) = self.find(id, &[State::ReqReceived])?;
        let rep = Body::Rep { endpoint, xrc: connection.xrc, private: PrivateData::new(private)? };
        (connection.guid, connection.qpn) = (endpoint.guid, endpoint.qpn);
        bookkeeping.send_until_answered(now, connection, State::RepSent, rep);
        Ok(())
    }

    /// Refuses a request, a reply or a lookup. A lookup gets the SIDR status nearest to `reason`.
    pub fn reject(&mut self, now: Instant, id: CommId, reason: RejectReason, private: &[u8]) -> Result<(), Error> {
        let (connection, bookkeeping) =
            self.find(id, &[State::ReqReceived, State::RepSent, State::RepReceived, State::SidrReceived])?;
        let body = if connection.state == State::SidrReceived {
            let status = match reason {
                RejectReason::InvalidServiceId => SidrStatus::Unsupported,
                RejectReason::NoQp => SidrStatus::NoQp,
                _ => SidrStatus::Rejected,
            };
            let (service, private) = (connection.service, PrivateData::new(private)?);
            Body::SidrRep { service, status: status as u8, qpn: Qpn::default(), qkey: 0, private }
        } else {
            let subject = match connection.state {
                State::ReqReceived => Subject::Req,
                State::RepReceived => Subject::Rep,
                _ => Subject::Other,
            };
            Body::Rej { subject, reason: reason as u16, guid: None, private: PrivateData::new(private)? }
        };
        bookkeeping.close_with_reply(now, connection, body);
        Ok(())
    }

    /// Answers a reply with an RTU.
    pub fn establish(&mut self, id: CommId) -> Result<(), Error> {
        let (connection, bookkeeping) = self.find(id, &[State::RepReceived])?;
        bookkeeping.enter(connection, State::Established);
        bookkeeping.send(connection, Body::Rtu);
        Ok(())
    }

    /// Data has reached the passive side's queue pair, which establishes the connection as the RTU would.
    pub fn notify(&mut self, id: CommId) -> Result<(), Error> {
        let (connection, bookkeeping) = self.find(id, &[State::RepSent])?;
        bookkeeping.establish_passive(connection);
        Ok(())
    }

    /// Sends a DREQ or answers the peer's, unless the connection is closing or closed already.
    pub fn disconnect(&mut self, now: Instant, id: CommId) -> Result<(), Error> {
        let (connection, bookkeeping) =
            self.find(id, &[State::Established, State::DreqSent, State::DreqReceived, State::Timewait, State::Closed])?;
        match connection.state {
            State::Established => bookkeeping.disconnect(now, connection),
            State::DreqReceived => bookkeeping.answer_dreq(now, connection),
            _ => {}
        }
        Ok(())
    }

    /// Asks for a datagram service's queue pair with a SIDR_REQ.
    pub fn lookup(
        &mut self,
        now: Instant,
        source: Gid,
        destination: Gid,
        service: ServiceId,
        private: PrivateData<{ limit::SIDR_REQ }>,
    ) -> CommId {
        let (connection, bookkeeping) = self.open(State::SidrSent, source, destination, service);
        bookkeeping.send_until_answered(now, connection, State::SidrSent, Body::SidrReq { service, private });
        connection.id
    }

    pub fn accept_lookup(
        &mut self,
        now: Instant,
        id: CommId,
        qpn: Qpn,
        qkey: u32,
        private: &[u8],
    ) -> Result<(), Error> {
        let (connection, bookkeeping) = self.find(id, &[State::SidrReceived])?;
        let (service, private) = (connection.service, PrivateData::new(private)?);
        bookkeeping.close_with_reply(
            now,
            connection,
            Body::SidrRep { service, status: SidrStatus::Success as u8, qpn, qkey, private },
        );
        Ok(())
    }

    /// Gives up an id in any state, for a program that destroyed it or died. The peer gets a REJ, a DREQ or a DREP.
    pub fn release(&mut self, now: Instant, id: CommId) {
        // This fails only in the states where the peer awaits no answer from this side's program, so nothing need be
        // sent.
        let _ = self.reject(now, id, RejectReason::Consumer, &[]);
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.released = true;
        match connection.state {
            State::ReqSent => self.bookkeeping.close_with_reply(now, connection, connection.timeout_rej()),
            State::Established => self.bookkeeping.disconnect(now, connection),
            State::DreqReceived => self.bookkeeping.answer_dreq(now, connection),
            State::SidrSent => self.bookkeeping.enter(connection, State::Closed),
            _ => {}
        }
        if connection.state == State::Closed && connection.deadline.is_some() {
            self.linger(id);
        }
        self.remove_if_finished(id);
    }

    fn find(&mut self, id: CommId, states: &[State]) -> Result<(&mut Connection, &mut Bookkeeping), Error> {
        let connection = self.connections.get_mut(&id).filter(|found| !found.released).ok_or(Error::UnknownId(id))?;
        if !states.contains(&connection.state) {
            return Err(Error::WrongState(connection.state));
        }
        Ok((connection, &mut self.bookkeeping))
    }
}
