//! Posting to the send queue. Every interface comes through [`Poster::post`].

use sys::LockGuard;
use verbs::opcodes::SendOps;
use verbs::{Destination, Failure, Operation, Payload, QpState, SendRequest, Transport};
use wire::WcStatus;

use super::QueuePair;
use super::send::SendQueue;
use crate::cq::pacing;
use crate::error::{Error, Result};
use crate::link::{Attempt, Blocked, Notice, Status, Trigger};

/// Posts a run of requests, which no other thread's come between.
pub struct Poster<'a> {
    qp: &'a QueuePair,
    sq: LockGuard<'a, SendQueue>,
    has_queued: bool,
}

impl QueuePair {
    #[inline(always)]
    pub fn poster(&self) -> Poster<'_> {
        pacing::note_send();
        let mut sq = self.send_queue.lock();
        self.handle_refusal(&mut sq);
        Poster { qp: self, sq, has_queued: false }
    }

    #[cold]
    fn refusal_of(&self, operation: &Operation) -> Error {
        if SendOps::of(self.transport).offers(operation) {
            self.info.process.settings.blame_card(Error::LacksOperation(operation.name()))
        } else {
            Error::WrongTransport { transport: self.transport, action: operation.name() }
        }
    }

    #[inline]
    pub fn check_entries(&self, count: usize) -> Result<()> {
        Error::at_most("num_sge", count as u64, self.capacity.send_sge.into(), "the queue pair's max_send_sge")
    }

    #[inline]
    pub fn check_inline(&self, length: u64) -> Result<()> {
        Error::at_most(
            "the inline data's length",
            length,
            self.capacity.inline.into(),
            "the queue pair's max_inline_data",
        )
    }
}

impl Poster<'_> {
    /// Whether [`Self::post`] would take the request after `ahead` others.
    #[inline(always)]
    pub fn check(&mut self, request: &SendRequest, payload: Payload<'_>, ahead: u32) -> Result<()> {
        let (qp, transport) = (self.qp, self.qp.transport);
        if !qp.operations.offers(&request.operation) {
            return Err(qp.refusal_of(&request.operation));
        }
        self.check_state()?;
        if (transport == Transport::Ud) != matches!(request.destination, Destination::Datagram { .. }) {
            return Err(Error::Rule("a datagram needs an address handle, and no other request takes one"));
        }
        self.sq.link.check_request(&request.operation, payload)?;
        match payload {
            Payload::Gather(list) if list.len() > 1 && matches!(request.operation, Operation::Read(_)) => {
                qp.check_entries(list.len())?;
                Error::at_most("num_sge", list.len() as u32, qp.info.process.settings.limits.read_sge, "max_sge_rd")?
            }
            Payload::Gather(list) => qp.check_entries(list.len())?,
            Payload::Inline(_) if request.operation.fills_local_memory() => {
                return Err(Error::Rule("a read or an atomic cannot be inline"));
            }
            Payload::Inline(bytes) => qp.check_inline(bytes.len() as u64)?,
        }
        self.check_room(ahead)
    }

    #[inline(always)]
    fn check_state(&self) -> Result<()> {
        match self.sq.attributes.state {
            state @ (QpState::Reset | QpState::Init | QpState::Rtr) => {
                Err(Error::NotReady { state, needed: QpState::Rts })
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn check_room(&mut self, ahead: u32) -> Result<()> {
        let qp = self.qp;
        if qp.slots_used(&self.sq).saturating_add(ahead) >= qp.capacity.send_wr {
            qp.notify(&mut self.sq, Notice::Full);
            return Err(Error::SendQueueFull(qp.capacity.send_wr));
        }
        Ok(())
    }

    /// The request has not ended when this returns, unless its completion says so.
    #[inline(always)]
    pub fn post(&mut self, request: &SendRequest, payload: Payload<'_>) -> Result<()> {
        self.check(request, payload, 0)?;
        let (qp, sq) = (self.qp, &mut *self.sq);
        // Unsignalled requests that have ended are taken off only when something else needs that.
        if sq.backlog.is_full() && sq.link.pending() != 0 {
            qp.take_events(sq);
        }
        sq.posted = sq.posted.wrapping_add(1);
        let is_next =
            sq.attributes.state == QpState::Rts && sq.link.is_direct() && sq.link.pending() == sq.backlog.len();
        let (link, mut locked) = sq.split(&qp.info);
        if !is_next {
            self.hold_back(request, payload.copied(), None);
            return Ok(());
        }
        match link.submit(&mut locked, request, payload, Attempt::FIRST) {
            Ok(Status::Done(length)) => qp.complete(sq, request.summary(), WcStatus::Success, length),
            Ok(Status::Pending) => {
                sq.backlog.add().set(request, payload);
                self.has_queued |= sq.link.has_news();
            }
            Ok(Status::Blocked(blocked)) => self.hold_back(request, payload.copied(), Some(Ok(blocked))),
            Err(failure) => self.hold_back(request, payload.copied(), Some(Err(failure))),
        }
        Ok(())
    }

    /// Takes a request that its type of queue pair does not offer. That fails when its turn comes.
    pub fn post_to_fail(&mut self, request: &SendRequest) -> Result<()> {
        self.check_state()?;
        self.check_room(0)?;
        self.sq.posted = self.sq.posted.wrapping_add(1);
        self.hold_back(request, Payload::Gather(&[]), None);
        Ok(())
    }

    /// Keeps a request that has not gone to the link, which may have said why.
    #[inline(never)]
    fn hold_back(&mut self, request: &SendRequest, payload: Payload<'_>, outcome: Option<Result<Blocked, Failure>>) {
        let (qp, sq) = (self.qp, &mut *self.sq);
        sq.backlog.add().set(request, payload);
        match (sq.attributes.state, outcome, sq.backlog.len()) {
            (QpState::Err | QpState::Sqe, ..) => qp.flush_sends(sq),
            (_, Some(Err(failure)), 1) => qp.fail_first(sq, failure),
            (_, Some(Ok(blocked)), 1) if !matches!(blocked, Blocked::Fenced) => qp.wait(sq, blocked, Trigger::Post),
            (state, ..) => {
                qp.notify(sq, Notice::Queued);
                sq.held += usize::from(state == QpState::Sqd);
                self.has_queued = true;
            }
        }
    }
}

impl Drop for Poster<'_> {
    /// Over a network, the whole run shares its system calls.
    #[inline]
    fn drop(&mut self) {
        if self.has_queued {
            self.qp.advance(&mut self.sq, Trigger::Post);
        }
    }
}
