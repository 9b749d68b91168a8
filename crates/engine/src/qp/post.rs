//! Posting to the send queue. The `try_` calls post a request on one of the link's fast paths, or else do nothing.

use sys::LockGuard;
use verbs::opcodes::SendOps;
use verbs::{Destination, Opcode, Operation, Payload, PlainWrite, QpState, SendFlags, SendRequest, Transport};
use wire::WcStatus;

use super::QueuePair;
use super::send::SendQueue;
use crate::cq::pacing;
use crate::error::{Error, Result};
use crate::link::shm::{ShmLink, TICK};
use crate::link::{Attempt, Link, Locked, Notice, Status, Trigger};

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

    #[inline(never)]
    fn advance_after_post(&self, sq: &mut SendQueue) {
        self.advance(sq, Trigger::Post);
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

    /// For one send or write.
    #[inline(always)]
    pub fn try_small(&self, id: u64, flags: SendFlags, operation: Operation, payload: Payload<'_>) -> bool {
        self.prefetch.start(operation);
        pacing::note_send();
        let Some(mut sq) = self.send_queue.try_lock() else { return false };
        !self.has_refused() && self.post_small(&mut sq, id, flags, operation, payload)
    }

    #[inline(always)]
    fn post_small(
        &self,
        sq: &mut SendQueue,
        id: u64,
        flags: SendFlags,
        operation: Operation,
        payload: Payload<'_>,
    ) -> bool {
        let has_room = self.slots_used(sq) < self.capacity.send_wr && sq.attributes.state == QpState::Rts;
        let (true, Link::Shm(link)) = (has_room, &mut sq.link) else { return false };
        let request = SendRequest { id, flags, operation, destination: Destination::Connected };
        if let (Operation::Write(remote, None), true) = (operation, sq.backlog.is_empty())
            && let Some(length) =
                link.try_mapped_write(&self.info, (&mut sq.attributes.send_psn, &self.prefetch), remote, payload)
        {
            self.post_and_complete(sq, request.summary(), length);
            return true;
        }
        let is_simple = matches!(operation, Operation::Send(_) | Operation::Write(..));
        if !link.uses_ring() || !is_simple || link.pending() != sq.backlog.len() {
            return false;
        }
        // This goes first, as it would otherwise wait for the slot's cache line.
        sq.backlog.add().set(&request, payload);
        if !link.try_ring(&self.info, &mut sq.attributes, &request, payload) {
            sq.backlog.truncate(link.pending());
            return false;
        }
        (sq.posted, sq.flush_in) = (sq.posted.wrapping_add(1), Some(TICK));
        self.ask_for_retries(sq, true);
        true
    }

    /// The shared-memory link, if this many requests could run at once with none before them.
    #[inline(always)]
    fn clear_link<'a>(&'a self, sq: &'a mut SendQueue, requests: u32) -> Option<(&'a mut ShmLink, Locked<'a>)> {
        let is_clear = self.slots_used(sq) + requests <= self.capacity.send_wr
            && sq.attributes.state == QpState::Rts
            && sq.backlog.is_empty();
        let (true, (Link::Shm(link), locked)) = (is_clear, sq.split(&self.info)) else { return None };
        Some((link, locked))
    }

    #[inline(always)]
    fn post_and_complete(&self, sq: &mut SendQueue, summary: (u64, SendFlags, Opcode), length: u32) {
        sq.posted = sq.posted.wrapping_add(1);
        self.complete(sq, summary, WcStatus::Success, length);
    }
}

impl Poster<'_> {
    /// Whether [`Self::post`] would take the request after `ahead` others.
    #[inline(always)]
    pub fn check(&mut self, request: &SendRequest, payload: Payload<'_>, ahead: u32) -> Result<()> {
        let (qp, state, transport) = (self.qp, self.sq.attributes.state, self.qp.transport);
        if !qp.operations.offers(&request.operation) {
            return Err(qp.refusal_of(&request.operation));
        } else if matches!(state, QpState::Reset | QpState::Init | QpState::Rtr) {
            return Err(Error::NotReady { state, needed: QpState::Rts });
        } else if (transport == Transport::Ud) != matches!(request.destination, Destination::Datagram { .. }) {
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
        if qp.slots_used(&self.sq).saturating_add(ahead) >= qp.capacity.send_wr {
            qp.notify(&mut self.sq, Notice::Full);
            return Err(Error::SendQueueFull(qp.capacity.send_wr));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn post(&mut self, request: &SendRequest, payload: Payload<'_>) -> Result<()> {
        let is_done = matches!(request.destination, Destination::Connected)
            && self.try_fast_path(request.id, request.flags, request.operation, payload);
        if is_done { Ok(()) } else { self.post_in_general(request, payload) }
    }

    #[inline(never)]
    fn post_in_general(&mut self, request: &SendRequest, payload: Payload<'_>) -> Result<()> {
        self.check(request, payload, 0)?;
        let (qp, sq) = (self.qp, &mut *self.sq);
        sq.posted = sq.posted.wrapping_add(1);
        let is_next =
            sq.attributes.state == QpState::Rts && sq.link.is_direct() && sq.link.pending() == sq.backlog.len();
        let is_alone = sq.backlog.is_empty();
        let (link, mut locked) = sq.split(&qp.info);
        let outcome = is_next.then(|| link.submit(&mut locked, request, payload, Attempt::FIRST));
        if let Some(Ok(Status::Done(length))) = outcome {
            qp.complete(sq, request.summary(), WcStatus::Success, length);
            return Ok(());
        }
        sq.backlog.add().set(request, payload);
        match (sq.attributes.state, outcome) {
            (QpState::Err | QpState::Sqe, _) => qp.flush_sends(sq),
            (_, Some(Ok(Status::Pending))) => {
                sq.flush_in = Some(TICK);
                qp.ask_for_retries(sq, true);
                self.has_queued |= qp.info.send_cq.as_ref().is_some_and(|cq| cq.expects_event());
            }
            (_, Some(Err(failure))) if is_alone => qp.fail_first(sq, failure),
            (_, Some(Ok(Status::Blocked(blocked)))) if is_alone => qp.wait(sq, blocked, Trigger::Post),
            (state, _) => {
                qp.notify(sq, Notice::Queued);
                sq.held += usize::from(state == QpState::Sqd);
                self.has_queued = true;
            }
        }
        Ok(())
    }

    /// For a request on a connection.
    #[inline(always)]
    pub fn try_fast_path(&mut self, id: u64, flags: SendFlags, operation: Operation, payload: Payload<'_>) -> bool {
        matches!(self.sq.link, Link::Shm(_))
            && (self.qp.post_small(&mut self.sq, id, flags, operation, payload)
                || self.try_request(id, flags, &operation, payload))
    }

    #[inline(never)]
    fn try_request(&mut self, id: u64, flags: SendFlags, operation: &Operation, payload: Payload<'_>) -> bool {
        let qp = self.qp;
        let done = qp
            .clear_link(&mut self.sq, 1)
            .and_then(|(link, mut locked)| link.try_copy(&mut locked, operation, payload));
        let Some(length) = done else { return false };
        qp.post_and_complete(&mut self.sq, (id, flags, operation.opcode()), length);
        true
    }

    /// For up to [`verbs::limits::MAX_WRITES_AT_ONCE`] plain writes, all or none.
    pub fn try_writes(&mut self, writes: &[PlainWrite<'_>]) -> bool {
        let (qp, sq) = (self.qp, &mut *self.sq);
        let done =
            qp.clear_link(sq, writes.len() as u32).and_then(|(link, mut locked)| link.try_writes(&mut locked, writes));
        for write in writes.iter().filter(|_| done.is_some()) {
            qp.post_and_complete(sq, (write.id, write.flags, Opcode::Write), write.payload.length() as u32);
        }
        done.is_some()
    }
}

impl Drop for Poster<'_> {
    /// Over a network, the whole run shares its system calls.
    #[inline]
    fn drop(&mut self) {
        if self.has_queued {
            self.qp.advance_after_post(&mut self.sq);
        }
    }
}
