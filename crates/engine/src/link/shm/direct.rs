//! The requester executes its own request: it claims the target's receive, has the kernel move the bytes, and writes the
//! completion to a lane. That needs nothing of the target, which may be asleep or stopped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::Duration;

use shm::{CqLive, CqRecord, Held, LaneWriter, RecvCompletion};
use sys::{Direction, LockGuard, Span, clock};
use verbs::{Access, Failure, KeyFault, NakReason, NoResponse};
use wire::WcStatus;

use crate::link::{Attempt, QpInfo};
use crate::process::{Gather, Mapped, MemoryFault, Process, Range, Ranges};
use crate::responder::{Claim, Fragment, Memory, Request, Responder, Site, Unserved, execute, write_word};

/// For how many microseconds in all unreliable messages wait for a receiver that is behind. A card's link is slow enough for
/// the receiver to keep up; here the sender can outrun it, or run while it is descheduled.
const PATIENCE: u32 = 500_000;
/// Each message that is delivered earns this much of that back, so a receiver that is slower gets one wait and no more.
const EARNED: u32 = 50;

pub struct Direct<'a> {
    pub qp: &'a QpInfo,
    pub responder: &'a Responder<'a>,
    pub local: &'a Gather<'a>,
    pub attempt: Attempt,
    pub last_mapped: &'a mut Option<Arc<Mapped>>,
    /// Whether a ring would have spared a system call.
    pub used_kernel: bool,
    /// If present, the request moves nothing and fails its receive so.
    pub refusal: Option<NakReason>,
    /// Whether the request's own completion is made as soon as this has succeeded.
    pub completes_at_once: bool,
    /// The queue in whose lane a slot is kept for the completion.
    reserved: Option<(&'a CqRecord, &'a CqLive)>,
}

impl<'a> Direct<'a> {
    #[inline]
    pub fn new(
        (qp, responder): (&'a QpInfo, &'a Responder<'a>),
        local: &'a Gather<'a>,
        attempt: Attempt,
        last_mapped: &'a mut Option<Arc<Mapped>>,
    ) -> Self {
        Self {
            qp,
            responder,
            local,
            attempt,
            last_mapped,
            used_kernel: false,
            completes_at_once: false,
            refusal: None,
            reserved: None,
        }
    }

    #[inline(always)]
    fn process(&self) -> &'a Process {
        &self.qp.process
    }

    /// Executes a request from this offset on. The caller's hazard must be set.
    #[inline]
    pub fn run(&mut self, request: &Request<'_>, offset: u32) -> Result<u64, Unserved> {
        let local = self.local;
        let rest;
        let bytes = if offset == 0 {
            &local.spans
        } else {
            rest = local.part(offset, usize::MAX);
            &rest
        };
        let length = request.message.length - offset;
        let outcome = execute(self, self.responder, request, Fragment { bytes, offset, length });
        if let Some(cq) = self.reserved.take() {
            self.reserved_lane(cq).inspect(|(_, lane)| lane.reserve(-1));
        }
        match outcome {
            Err(Unserved::NoReceive) if self.may_wait() && self.waits_for_receiver() => Err(Unserved::Busy),
            Err(Unserved::Refused(reason)) if reason.key_fault() == Some(KeyFault::OutOfReach) => {
                Err(Unserved::Memory(MemoryFault::Denied))
            }
            outcome => outcome,
        }
    }

    fn lane(&self, cq: (&CqRecord, &'a CqLive)) -> Option<(LockGuard<'a, ()>, LaneWriter<'a>)> {
        let host = self.responder.host();
        let alone = host.lane_writer.lock();
        // The owner may free the lane that a try began with.
        let lane = (0..4).find_map(|_| host.arena.write_lane(self.process().id, self.responder.cq(), cq))?;
        Some((alone, lane))
    }

    /// The lane is gone only if its queue is.
    fn reserved_lane(&self, cq: (&CqRecord, &'a CqLive)) -> Option<(LockGuard<'a, ()>, LaneWriter<'a>)> {
        let has_lane = || self.responder.host().arena.lane_of(cq.1, self.process().id.number()).is_some();
        (0..shm::MAX_LANE_SLOTS).take_while(|_| has_lane()).find_map(|_| self.lane(cq))
    }

    /// Whether it is an unreliable message that would be tried again.
    fn may_wait(&self) -> bool {
        !self.qp.transport.is_reliable() && self.attempt.may_pend()
    }

    /// For an unreliable message that has found no receive: whether the receiver has completions to poll, and so is about
    /// to post more.
    #[cold]
    fn waits_for_receiver(&self) -> bool {
        let arena = &self.responder.host().arena;
        let is_behind = arena.cq(self.responder.cq()).and_then(|cq| {
            let (_alone, lane) = self.lane(cq)?;
            let is_patient = self.waited(&lane) < PATIENCE;
            if !is_patient {
                lane.waited().store(PATIENCE, Relaxed);
            }
            Some(is_patient && (lane.holds_more_than(0) || cq.1.holds_unpolled.value.load(Relaxed) != 0))
        });
        is_behind == Some(true)
            || arena.open_receives(self.responder.queue()).is_some_and(|receives| receives.peek().is_some())
    }

    /// With what this request has waited.
    fn waited(&self, lane: &LaneWriter<'_>) -> u32 {
        let own = self.attempt.waited.min(Duration::from_micros(PATIENCE.into())).as_micros() as u32;
        lane.waited().load(Relaxed).saturating_add(own).min(PATIENCE)
    }

    /// Neither the kernel nor a GPU's driver can reach both sides, so the bytes rest in between.
    #[inline(never)]
    fn copy_through_host(&self, ranges: &Ranges<'_>, direction: Direction, bytes: &[Span<'_>]) -> Result<(), Unserved> {
        let (process, length) = (self.process(), bytes.iter().map(|span| span.len()).sum());
        let mut resting = Vec::new();
        resting.try_reserve_exact(length).or(Err(NoResponse::NoMemory))?;
        resting.resize(length, 0);
        let between = Span::sink(&mut resting);
        let ours = |direction| self.local.copy_spans(process, bytes, direction, between).map_err(Unserved::Failed);
        let theirs = || ranges.transfer(process, direction, &[between]).map_err(Unserved::Memory);
        match direction {
            Direction::ToPeer => ours(Direction::FromPeer).and_then(|()| theirs()),
            Direction::FromPeer => theirs().and_then(|()| ours(Direction::ToPeer)),
        }
    }

    /// Whether the checks that the request has passed still hold. This is asked once its keys have been resolved, as a copy
    /// that was resolved after a change is no longer revoked by it.
    #[inline(always)]
    fn check_unchanged(&self) -> Result<(), Unserved> {
        if self.responder.is_unchanged() { Ok(()) } else { Err(Unserved::Busy) }
    }
}

impl Memory for Direct<'_> {
    #[inline]
    fn copy(&mut self, ranges: &mut Ranges<'_>, direction: Direction, bytes: &[Span<'_>]) -> Result<(), Unserved> {
        self.check_unchanged()?;
        self.refusal.map_or(Ok(()), Err)?;
        self.used_kernel = true;
        if self.local.on_demand.is_some() {
            if (self.local.kind | ranges.kind).intersects(Access::STAGED) && !ranges.need_owner() {
                return self.copy_through_host(ranges, direction, bytes);
            }
            ranges.kind |= Access::MAY_FAULT;
        }
        match ranges.transfer(self.process(), direction, bytes) {
            // The kernel does not say on which side a page was missing.
            Err(MemoryFault::Unmapped) if self.local.lacks_pages(direction == Direction::FromPeer) => {
                if self.local.kind.contains(Access::UNWATCHED) {
                    return self.copy_through_host(ranges, direction, bytes);
                }
                Err(Unserved::Failed(Failure::Key(self.local.on_demand.unwrap_or_default(), KeyFault::Unmapped)))
            }
            outcome => outcome.map_err(Unserved::Memory),
        }
    }

    #[inline(always)]
    fn mapped(&mut self, range: &Range<'_>) -> Result<Option<Span<'_>>, Unserved> {
        self.check_unchanged()?;
        Ok(if self.local.on_demand.is_none() { self.responder.host().mapped(range, self.last_mapped) } else { None })
    }
}

impl<'a> Site<'a> for Direct<'a> {
    #[inline(always)]
    fn replace(&mut self, word: &AtomicU64, old: u64, new: u64) -> Result<bool, Unserved> {
        Ok(word.compare_exchange(old, new, AcqRel, Relaxed).is_ok())
    }

    fn prepare_completion(&mut self, _: &Responder<'_>, is_sequenced: bool) -> Result<(), Unserved> {
        let (host, slot, process) = (self.responder.host(), self.responder.cq(), self.process());
        // A connection may keep a receive for the target to fill, but a datagram must not claim one in vain.
        if !is_sequenced && self.local.length != 0 && !host.is_reachable(process) {
            return Err(Unserved::Memory(MemoryFault::Denied));
        }
        self.check_unchanged()?;
        let cq = host.arena.cq(slot).ok_or(NoResponse::NoMemory)?;
        let (_alone, mut lane) = self.lane(cq).ok_or(NoResponse::NoMemory)?;
        if lane.is_full() {
            // The owner's progress thread makes room, and notices if the queue has overflowed.
            host.arena.signal(&host.arena.live.signalled_cqs, slot);
            lane = host.arena.extend_lane(process.id, slot, &lane).ok_or(NoResponse::NoMemory)?;
        }
        lane.reserve(1);
        (self.reserved, self.used_kernel) = (Some(cq), true);
        Ok(())
    }

    fn publish(&mut self, responder: &Responder<'_>, claim: &Claim<'_>, completion: &RecvCompletion, solicited: bool) {
        let (host, Some((record, cq))) = (self.responder.host(), self.reserved.take()) else { return };
        let Some((alone, lane)) = self.reserved_lane((record, cq)) else { return };
        let timestamp = if record.has_timestamps.load(Relaxed) != 0 { clock() } else { 0 };
        if self.may_wait() {
            lane.waited().store(self.waited(&lane).saturating_sub(EARNED), Relaxed);
        }
        lane.reserve(-1);
        if self.completes_at_once && completion.status == WcStatus::Success {
            self.qp.begin_delivery();
        }
        // Either we see the queue armed after this, or the poll that follows arming sees the completion.
        lane.publish(claim.place(responder), &RecvCompletion { timestamp, ..*completion });
        let may_overflow = lane.holds_more_than(cq.room.load(Relaxed));
        drop(alone);
        if may_overflow {
            host.arena.signal(&host.arena.live.signalled_cqs, responder.cq());
        }
        if record.channel.load(Relaxed) != 0 && cq.events.disarm(solicited) {
            self.process().channels.raise(host, responder.cq(), record, cq);
        }
    }

    fn lock_word(&mut self, address: u64) -> Result<Held<'a>, Unserved> {
        let (host, process) = (self.responder.host(), self.process());
        host.arena.atomic_lock(address).lock_briefly(process, process.next_serial()).map_err(|holder| {
            let Some(pid) = process.stopped(holder).or_else(|| process.stopped(host.id)) else { return Unserved::Busy };
            host.ask_to_break_locks();
            NoResponse::Stopped(pid).into()
        })
    }

    fn write_word(
        &mut self,
        _held: Held<'a>,
        word: &mut Ranges<'_>,
        values: [u64; 2],
        commit: impl FnOnce(&mut Self) -> Result<(), Unserved>,
    ) -> Result<(), Unserved> {
        write_word(self, word, values).and_then(|()| commit(self))
    }
}
