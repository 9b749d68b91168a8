//! The send queue. A request that its link can finish at once never enters the backlog; the others stay there, in order,
//! until they end.

use std::sync::atomic::Ordering::*;
use std::time::{Duration, Instant};

use sys::Direction;
use verbs::{Attributes, Completion, Failure, FlushCause, Host, Opcode, SendFlags, Transport};
use wire::{AsyncEventType, Mtu, WcStatus};

use super::QueuePair;
use super::retry::{Retriers, Waiting};
use crate::fifo::Fifo;
use crate::link::{Blocked, Event, Link, Locked, Notice, QpInfo, Queued, Status, Trigger};
use crate::process::Cluster;

const DRAIN_TIME: Duration = Duration::from_millis(10);

/// What a queue pair's lock guards.
#[derive(Default)]
pub struct SendQueue {
    pub attributes: Attributes,
    pub link: Link,
    pub backlog: Fifo<Queued>,
    /// Why the next request has not gone.
    pub waiting: Option<Waiting>,
    /// How soon the link wants to be flushed again.
    pub flush_in: Option<Duration>,
    pub retriers: Retriers,
    /// How many requests have been posted, and how many of those have ended.
    pub posted: u32,
    pub ended: u32,
    /// How many at the backlog's end were posted in SQD, and wait for RTS.
    pub held: usize,
    /// How many of the device's responder resources it has taken.
    pub resources_taken: u8,
    pub owes_drained_event: bool,
    pub flush_cause: Option<FlushCause>,
    /// It is in the error state, but a stopped peer has kept its receives from being flushed.
    pub owes_receive_flush: bool,
    /// The program has been told that a request arrived in RTR.
    pub is_established: bool,
    pub is_closing: bool,
    pub is_destroyed: bool,
    pub last_error: Option<Box<str>>,
}

impl SendQueue {
    pub fn new(link: Link, port_mtu: Mtu) -> Self {
        Self { attributes: Attributes::new(port_mtu), link, ..Self::default() }
    }

    /// The link, and what it may see of the rest.
    #[inline(always)]
    pub fn split<'a>(&'a mut self, qp: &'a QpInfo) -> (&'a mut Link, Locked<'a>) {
        (&mut self.link, Locked { qp, attributes: &mut self.attributes, backlog: &self.backlog })
    }

    /// How many of the backlog's requests may run.
    pub fn released(&self) -> usize {
        self.backlog.len() - self.held
    }

    pub fn peer_host(&mut self, cluster: &Cluster) -> Host {
        let on_wire = self.link.peer_ip().map(|ip| cluster.host_with_address(ip));
        on_wire.unwrap_or_else(|| cluster.host_at(&self.attributes.address))
    }

    pub fn last_error(&self) -> Option<String> {
        self.last_error.as_deref().map(str::to_owned).or(self.flush_cause.map(|cause| cause.to_string()))
    }
}

impl QueuePair {
    #[inline(always)]
    pub(super) fn slots_used(&self, sq: &SendQueue) -> u32 {
        sq.posted.wrapping_sub(self.info.live.retired.load(Acquire))
    }

    #[inline(always)]
    pub(super) fn notify(&self, sq: &mut SendQueue, notice: Notice) {
        let (link, mut locked) = sq.split(&self.info);
        link.notify(&mut locked, notice);
    }

    /// Submits requests until one has to wait, has the link send them, and completes those that have ended.
    #[inline(never)]
    pub(super) fn advance(&self, sq: &mut SendQueue, trigger: Trigger) {
        self.take_events(sq);
        self.submit_and_flush(sq, trigger);
        self.handle_refusal(sq);
    }

    #[inline(always)]
    fn submit_and_flush(&self, sq: &mut SendQueue, trigger: Trigger) {
        self.submit_backlog(sq, trigger);
        loop {
            let (link, mut locked) = sq.split(&self.info);
            sq.flush_in = link.flush(&mut locked, trigger);
            // A direct link's flush ends nothing unless it was asked to hurry.
            if !sq.link.is_direct()
                || sq.link.has_news()
                || sq.released() > sq.link.pending()
                || trigger == Trigger::Drain
            {
                self.take_events(sq);
            }
            // A request may have waited for those before it to end.
            if sq.waiting.is_some() || !self.submit_backlog(sq, trigger) {
                break;
            }
        }
        if sq.flush_in.is_some() {
            self.ask_for_retries(sq, trigger != Trigger::Timer);
        }
        if sq.released() == 0 && std::mem::take(&mut sq.owes_drained_event) {
            self.events.raise(AsyncEventType::SendQueueDrained);
        }
    }

    /// Before a change of state: finishes what a card would have finished by now, unless a peer is slow.
    pub(super) fn drain(&self, sq: &mut SendQueue) {
        let (mut since, mut backoff) = (None, sys::Backoff::default());
        while (sq.flush_in.is_some() || sq.link.is_direct())
            && sq.link.pending() != 0
            && since.get_or_insert_with(Instant::now).elapsed() < DRAIN_TIME
        {
            self.advance(sq, Trigger::Drain);
            backoff.wait();
        }
    }

    /// Before it fails: completes what has succeeded, so that this is not flushed.
    #[cold]
    pub(super) fn take_last_events(&self, sq: &mut SendQueue) {
        if sq.link.is_direct() {
            let (link, mut locked) = sq.split(&self.info);
            link.flush(&mut locked, Trigger::Drain);
            self.take_events(sq);
        }
    }

    /// Returns whether the link has a new pending request.
    #[inline(always)]
    fn submit_backlog(&self, sq: &mut SendQueue, trigger: Trigger) -> bool {
        sq.link.pending() < sq.released() && self.submit_waiting(sq, trigger)
    }

    #[inline(never)]
    fn submit_waiting(&self, sq: &mut SendQueue, trigger: Trigger) -> bool {
        let mut any = false;
        while sq.link.pending() < sq.released()
            && let Some(attempt) = sq.attempt(trigger)
        {
            let (link, mut locked) = sq.split(&self.info);
            let ahead = link.pending();
            let next = &locked.backlog[ahead];
            let outcome = match self.operations.offers(&next.request.operation) {
                true => link.submit(&mut locked, &next.request, next.payload(), attempt),
                false => Err(Failure::WrongTransport(self.transport)),
            };
            match outcome {
                Ok(Status::Done(length)) => self.end_first(sq, WcStatus::Success, length),
                Ok(Status::Pending) => (sq.waiting, any) = (None, true),
                Err(failure) if ahead == 0 => self.fail_first(sq, failure),
                Err(_) | Ok(Status::Blocked(Blocked::Fenced)) => {
                    sq.waiting = None;
                    break;
                }
                Ok(Status::Blocked(blocked)) => {
                    self.wait(sq, blocked, trigger);
                    break;
                }
            }
        }
        any
    }

    #[inline(never)]
    pub(super) fn take_events(&self, sq: &mut SendQueue) {
        loop {
            let (link, mut locked) = sq.split(&self.info);
            match link.poll(&mut locked) {
                None => return,
                Some(Event::Succeeded) => self.end_first(sq, WcStatus::Success, sq.backlog[0].length_moved()),
                Some(Event::Flushed) => self.end_first(sq, WcStatus::Flushed, 0),
                Some(Event::Failed(failure)) => self.fail_first(sq, failure),
                Some(Event::Closed(None)) => self.enter_error(sq, FlushCause::Disconnected),
                Some(Event::Closed(Some((text, refused)))) => self.fail_connection(sq, refused, text),
                Some(Event::Aborted(text)) => {
                    sq.is_closing = true;
                    self.fail_connection(sq, None, text);
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn end_first(&self, sq: &mut SendQueue, status: WcStatus, length: u32) {
        sq.waiting = None;
        if let Some(summary) = sq.backlog.remove_front().map(|first| first.request.summary()) {
            self.notify(sq, Notice::Dequeued);
            self.complete(sq, summary, status, length);
        }
    }

    #[inline(always)]
    pub(super) fn complete(
        &self,
        sq: &mut SendQueue,
        (id, flags, opcode): (u64, SendFlags, Opcode),
        status: WcStatus,
        length: u32,
    ) {
        sq.ended = sq.ended.wrapping_add(1);
        if status == WcStatus::Success && opcode.is_message() {
            self.info.counters.messages.add(1);
            self.info.counters.bytes.add(length.into());
            if self.info.process.is_tallied {
                self.tally(sq, opcode, length);
            }
        }
        if status != WcStatus::Success || self.info.is_signalled(flags) {
            self.report_end(id, opcode, status, length, sq.ended);
        }
    }

    /// A datagram's link counts it for the cluster, as only that knows where it goes.
    #[inline(never)]
    fn tally(&self, sq: &mut SendQueue, opcode: Opcode, length: u32) {
        let process = &self.info.process;
        process.own.tally.iter().for_each(|tally| _ = tally.requested.fetch_add(length.into(), Relaxed));
        if let Some(cluster) = process.cluster.as_ref().filter(|_| self.transport != Transport::Ud) {
            let direction = if opcode == Opcode::Read { Direction::FromPeer } else { Direction::ToPeer };
            cluster.count(sq.peer_host(cluster), direction, length);
        }
    }

    #[inline(never)]
    fn report_end(&self, id: u64, opcode: Opcode, status: WcStatus, length: u32, retires: u32) {
        let completion = Completion { length, retires, ..Completion::new(id, self.qpn, opcode, status) };
        self.info.send_cq.iter().for_each(|cq| cq.push(completion, false));
        self.info.end_delivery();
    }

    pub(super) fn flush_sends(&self, sq: &mut SendQueue) {
        (sq.waiting, sq.held, sq.owes_drained_event) = (None, 0, false);
        let mut flush_cause = sq.flush_cause;
        while let Some(Queued { request, .. }) = sq.backlog.remove_front() {
            sq.ended = sq.ended.wrapping_add(1);
            let flushed = Completion::new(request.id, self.qpn, request.operation.opcode(), WcStatus::Flushed);
            let flushed = Completion { retires: sq.ended, flush_cause: flush_cause.take(), ..flushed };
            self.info.send_cq.iter().for_each(|cq| cq.push(flushed, false));
        }
        self.notify(sq, Notice::Flushed);
    }
}
