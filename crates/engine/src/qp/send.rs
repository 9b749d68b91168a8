//! The send queue. A request that its link can finish at once never enters it; the others wait in its backlog, in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use smallvec::SmallVec;
use sys::LockGuard;
use wire::{AsyncEventType, WcStatus};

use super::deferred::{Plan, Schedule};
use super::waiting::{Occasion, Waiting, Watch};
use super::{Attributes, QpState, QueuePair, Transport};
use crate::link::{Attempt, Halt, Link};
use crate::{
    Completion, Destination, Error, Extra, Failure, FlushCause, LinkKind, Opcode, Operation, Payload, Result,
    SendFlags, SendRequest, Sge,
};

/// What a queue pair's lock guards.
#[derive(Default)]
pub struct Sender {
    pub attributes: Attributes,
    pub link: Link,
    pub backlog: VecDeque<Queued>,
    /// Why the backlog's first request has not gone.
    pub waiting: Option<Waiting>,
    pub watch: Watch,
    /// How many requests have been posted, and how many of those have ended.
    pub(super) posted: u32,
    pub(super) ended: u32,
    /// How many at the backlog's end were posted in SQD, and wait for RTS.
    held: usize,
    pub owes_drained_event: bool,
    pub flush_cause: Option<FlushCause>,
    /// It is in the error state, but a stopped peer has kept its receives from being flushed.
    pub owes_receive_flush: bool,
    /// The program has been told that a request arrived in RTR.
    pub is_established: bool,
    pub is_destroyed: bool,
    pub last_error: Option<Box<str>>,
    pub(super) schedule: Option<Box<Schedule>>,
    /// Under `--check`, how many requests in a row were unsignalled.
    pub(super) unsignalled: u32,
}

pub struct Queued {
    pub request: SendRequest,
    payload: Stored,
    pub(super) plan: Option<Box<Plan>>,
}

enum Stored {
    Gather(SmallVec<[Sge; 4]>),
    Inline(SmallVec<[u8; 64]>),
}

impl Queued {
    pub(super) fn new(request: &SendRequest, payload: Payload<'_>) -> Self {
        let payload = match payload {
            Payload::Gather(list) => Stored::Gather(SmallVec::from_slice(list)),
            Payload::Inline(bytes) => Stored::Inline(SmallVec::from_slice(bytes)),
        };
        Self { request: *request, payload, plan: None }
    }

    pub fn length(&self) -> u64 {
        match &self.payload {
            Stored::Gather(list) => list.iter().map(|sge| u64::from(sge.length)).sum(),
            Stored::Inline(bytes) => bytes.len() as u64,
        }
    }

    pub fn payload(&self) -> Payload<'_> {
        match &self.payload {
            Stored::Gather(list) => Payload::Gather(list),
            Stored::Inline(bytes) => Payload::Inline(bytes),
        }
    }
}

impl Sender {
    pub fn reset(&mut self) {
        *self = Self { watch: std::mem::take(&mut self.watch), is_destroyed: self.is_destroyed, ..Self::default() };
    }

    /// How many of the backlog's requests may run.
    pub fn released(&self) -> usize {
        self.backlog.len() - self.held
    }

    pub fn has_released_requests(&self) -> bool {
        self.released() != 0
    }

    pub(super) fn last_error(&self) -> Option<String> {
        self.last_error.as_deref().map(str::to_owned).or(self.flush_cause.map(|cause| cause.to_string()))
    }

    pub fn release_held(&mut self) {
        self.held = 0;
    }
}

/// Posts a run of requests, which no other thread's come between.
pub struct Poster<'a> {
    pub(super) qp: &'a Arc<QueuePair>,
    pub(super) sender: LockGuard<'a, Sender>,
}

impl Poster<'_> {
    /// Whether [`Self::post`] would take the request after `ahead` others.
    #[inline(always)]
    pub fn check(&self, request: &SendRequest, payload: Payload<'_>, ahead: u32) -> Result<()> {
        let (qp, state) = (self.qp, self.sender.attributes.state);
        let transport = qp.transport;
        let offered = match request.operation {
            _ if transport == Transport::XrcReceive => false,
            Operation::Send(Extra::None | Extra::Immediate(_)) => true,
            Operation::Send(_) | Operation::Write(..) | Operation::Bind(_) | Operation::Invalidate(_) => {
                transport != Transport::Ud
            }
            _ => transport.is_reliable(),
        };
        if !offered {
            return Err(Error::WrongTransport { transport, action: request.operation.name() });
        }
        if qp.device.settings.link == LinkKind::Iwarp {
            super::streamed::check_request(&request.operation, payload)?;
        }
        if matches!(state, QpState::Reset | QpState::Init | QpState::Rtr) {
            return Err(Error::NotReady { state, needed: QpState::Rts });
        }
        if (transport == Transport::Ud) != matches!(request.destination, Destination::Datagram { .. }) {
            return Err(Error::Rule("a datagram needs an address handle, and no other request takes one"));
        }
        match payload {
            Payload::Gather(list) => qp.check_entries(list.len())?,
            Payload::Inline(_) if request.operation.fills_local_memory() => {
                return Err(Error::Rule("a read or an atomic cannot be inline"));
            }
            Payload::Inline(bytes) => qp.check_inline(bytes.len() as u64)?,
        }
        if qp.slots_used(&self.sender).saturating_add(ahead) >= qp.capacity.send_wr {
            qp.audit_full(&self.sender);
            return Err(Error::SendQueueFull(qp.capacity.send_wr));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn post(&mut self, request: &SendRequest, payload: Payload<'_>) -> Result<()> {
        let Destination::Connected = request.destination else { return self.post_in_general(request, payload) };
        if self.try_at_once(request.id, request.flags, request.operation, payload) {
            Ok(())
        } else {
            self.post_in_general(request, payload)
        }
    }

    #[inline(never)]
    fn post_in_general(&mut self, request: &SendRequest, payload: Payload<'_>) -> Result<()> {
        self.check(request, payload, 0)?;
        let (qp, sender) = (self.qp, &mut *self.sender);
        sender.posted = sender.posted.wrapping_add(1);
        if sender.attributes.state != QpState::Rts
            || !sender.backlog.is_empty()
            || sender.link.wire.is_some()
            || qp.device.plans_requests
        {
            qp.queue(sender, request, payload, None);
            return Ok(());
        }
        match qp.execute(&mut sender.link, &mut sender.attributes, request, payload, Attempt::FIRST) {
            Ok(length) => qp.complete(sender, request.summary(), WcStatus::Success, length),
            Err(halt) => qp.queue(sender, request, payload, Some(halt)),
        }
        Ok(())
    }
}

impl Drop for Poster<'_> {
    /// Over a network, the whole run shares its system calls.
    #[inline]
    fn drop(&mut self) {
        if self.sender.link.wire.is_some() {
            self.qp.drive_after_post(&mut self.sender);
        }
    }
}

impl QueuePair {
    #[inline(always)]
    pub fn poster(self: &Arc<Self>) -> Poster<'_> {
        crate::pacing::note_send();
        let mut sender = self.sender.lock();
        self.heed_refusal(&mut sender);
        Poster { qp: self, sender }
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

    #[inline(always)]
    pub(super) fn slots_used(&self, sender: &Sender) -> u32 {
        sender.posted.wrapping_sub(self.live.retired.value.load(Acquire))
    }

    /// Runs one request as far as it goes, and returns how many bytes it moved.
    #[inline(always)]
    fn execute(
        &self,
        link: &mut Link,
        attributes: &mut Attributes,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<u32, Halt> {
        match &request.operation {
            Operation::Bind(_) | Operation::Invalidate(_) => Ok(self.execute_here(&request.operation).map(|()| 0)?),
            _ => link.execute(self, attributes, request, payload, attempt),
        }
    }

    /// Runs a request that involves no peer.
    #[inline(never)]
    pub(super) fn execute_here(&self, operation: &Operation) -> Result<(), Failure> {
        match operation {
            Operation::Bind(binding) => self.device.bind_window(self.domain, self.qpn, binding).map_err(Failure::Bind),
            Operation::Invalidate(rkey) => self.device.invalidate_window(self.domain, self.qpn, *rkey),
            _ => Ok(()),
        }
    }

    /// `halt` is what came of trying the request, if it was first in line.
    #[inline(never)]
    fn queue(self: &Arc<Self>, sender: &mut Sender, request: &SendRequest, payload: Payload<'_>, halt: Option<Halt>) {
        let mut queued = Queued::new(request, payload);
        if self.device.plans_requests {
            queued.plan = self.plan(sender, &queued);
        }
        sender.backlog.push_back(queued);
        match (sender.attributes.state, halt) {
            (QpState::Err | QpState::Sqe, _) => self.flush_sends(sender),
            (QpState::Sqd, _) => sender.held += 1,
            (_, Some(halt)) => self.halt(sender, halt, Occasion::Post),
            (_, None) if sender.link.wire.is_some() => {}
            (_, None) => self.advance(sender, Occasion::Post),
        }
    }

    /// Runs the backlog until a request has to wait.
    pub(super) fn advance(self: &Arc<Self>, sender: &mut Sender, occasion: Occasion) {
        if sender.link.wire.is_some() {
            return self.drive_after_post(sender);
        }
        while sender.has_released_requests() {
            let Some(attempt) = sender.attempt(occasion) else { return };
            if sender.backlog[0].plan.is_some() {
                match self.follow_plan(sender) {
                    None => return,
                    Some(false) => continue,
                    Some(true) => {}
                }
            }
            let first = &sender.backlog[0];
            let mark = self.device.mark_own(sender.ended);
            let quick = self.express(
                &mut sender.link,
                &mut sender.attributes.send_psn,
                first.request.flags,
                first.request.operation,
                first.payload(),
            );
            drop(mark);
            if let Some(length) = quick {
                self.end_first(sender, WcStatus::Success, length);
                continue;
            }
            match self.execute(&mut sender.link, &mut sender.attributes, &first.request, first.payload(), attempt) {
                Ok(length) => self.end_first(sender, WcStatus::Success, length),
                Err(halt) => return self.halt(sender, halt, occasion),
            }
        }
        if sender.schedule.is_some() {
            self.release_late(sender, occasion);
        }
        self.note_if_drained(sender);
    }

    pub(super) fn note_if_drained(&self, sender: &mut Sender) {
        if !sender.has_released_requests() && std::mem::take(&mut sender.owes_drained_event) {
            self.events.raise(AsyncEventType::SendQueueDrained);
        }
    }

    pub(super) fn end_first(&self, sender: &mut Sender, status: WcStatus, length: u32) {
        sender.waiting = None;
        if let Some(first) = sender.backlog.pop_front() {
            if sender.link.wire.is_some()
                && status == WcStatus::Success
                && first.request.operation.opcode().is_message()
            {
                self.count_on_wire(length);
            }
            self.complete(sender, first.request.summary(), status, length);
        }
    }

    /// The caller holds the lock.
    #[inline]
    pub(crate) fn count_on_wire(&self, length: u32) {
        self.meter.wire_messages.add(1);
        self.meter.wire_bytes.add(length.into());
    }

    #[inline(always)]
    pub(super) fn complete(
        &self,
        sender: &mut Sender,
        (id, flags, opcode): (u64, SendFlags, Opcode),
        status: WcStatus,
        length: u32,
    ) {
        sender.ended = sender.ended.wrapping_add(1);
        if status == WcStatus::Success && opcode.is_message() {
            self.meter.messages.add(1);
            self.meter.bytes.add(length.into());
        }
        if status != WcStatus::Success || flags.contains(SendFlags::SIGNALED) || self.options.signal_all {
            self.report_end(id, opcode, status, length, sender.ended);
        }
    }

    #[inline(never)]
    fn report_end(&self, id: u64, opcode: Opcode, status: WcStatus, length: u32, retires: u32) {
        self.report_send(Completion { length, retires, ..Completion::new(id, self.qpn, opcode, status) });
    }

    #[inline(always)]
    fn report_send(&self, completion: Completion) {
        if let Some(cq) = &self.queues.send_cq {
            cq.push(completion, false);
        }
    }

    pub(super) fn flush_sends(&self, sender: &mut Sender) {
        (sender.waiting, sender.held, sender.owes_drained_event) = (None, 0, false);
        let mut flush_cause = sender.flush_cause;
        for Queued { request, .. } in sender.backlog.drain(..) {
            sender.ended = sender.ended.wrapping_add(1);
            let flushed = Completion::new(request.id, self.qpn, request.operation.opcode(), WcStatus::Flushed);
            self.report_send(Completion { retires: sender.ended, flush_cause: flush_cause.take(), ..flushed });
        }
    }
}
