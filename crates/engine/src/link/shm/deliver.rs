//! Delivers a message for a target that is not there: claims a receive, has the kernel fill it, and publishes the completion.

use std::sync::atomic::{Ordering::*, fence};
use std::time::Duration;

use shm::{CqLive, CqRecord, LaneWriter, Place, Receive, Receives, RecvCompletion};
use sys::{Backoff, Direction, clock};
use verbs::limits::MAX_QP;
use verbs::{CompletionFlags, ImmOrInvalidate, NoResponse};
use wire::{Qpn, WcStatus};

use super::{Transfer, Undelivered};
use crate::link;
use crate::process::{Gather, MemoryFault};
use crate::responder::Responder;

/// A receiver that polls empties its lane within this time. After it, the sender asks its progress thread to.
const POLLER_TIMEOUT: Duration = Duration::from_micros(100);
/// How long an unreliable message waits for a receiver that is behind. A card's link is slow enough for the receiver to
/// keep up; here the sender can outrun it, or run while it is descheduled.
const UNRELIABLE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Message<'a> {
    pub source: Qpn,
    pub payload: &'a Gather<'a>,
    pub extra: ImmOrInvalidate,
    pub is_write: bool,
    /// Empty unless it is a datagram, which starts with room for a GRH.
    pub routing: CompletionFlags,
    pub solicited: bool,
    pub service_level: u8,
}

/// A message on its way into a receive queue.
pub struct Delivery<'a> {
    responder: &'a Responder<'a>,
    transfer: &'a Transfer<'a>,
    message: &'a Message<'a>,
    receives: Receives<'a>,
    epoch: u32,
    record: &'a CqRecord,
    cq: &'a CqLive,
}

impl<'a> Transfer<'a> {
    #[inline]
    pub(super) fn delivery(
        &'a self,
        responder: &'a Responder<'a>,
        message: &'a Message<'a>,
    ) -> Result<Delivery<'a>, Undelivered> {
        let arena = &responder.host().arena;
        let receives = arena.open_receives(responder.queue()).ok_or(Undelivered::Busy)?;
        let (record, cq) = arena.cq(responder.cq()).ok_or(Undelivered::Busy)?;
        let epoch = receives.record.epoch.load(SeqCst);
        Ok(Delivery { responder, transfer: self, message, receives, epoch, record, cq })
    }

    #[inline]
    pub(super) fn send(&self, responder: &Responder<'_>, message: &Message<'_>) -> Result<(), Undelivered> {
        self.delivery(responder, message)?.send()
    }
}

impl<'a> Delivery<'a> {
    #[inline]
    fn lane(&self) -> Option<LaneWriter<'a>> {
        self.responder.host().arena.write_lane(self.transfer.process, self.responder.cq(), self.record, self.cq)
    }

    #[inline]
    fn peek(&self) -> Result<Receive<'a>, Undelivered> {
        self.receives.peek().ok_or_else(|| self.no_receive())
    }

    #[inline(never)]
    fn no_receive(&self) -> Undelivered {
        if self.transfer.qp.transport.is_reliable() {
            self.receives.note_miss();
            let (live, wants_waking) = (&self.responder.host().arena.live, self.transfer.attempt.wants_waking);
            if wants_waking {
                live.waiters.insert(self.transfer.process.id.number());
            }
            return Undelivered::NoReceive {
                newly_awaited: wants_waking && self.receives.live.owner.awaited.swap(1, SeqCst) == 0,
            };
        }
        let is_behind =
            |lane: &LaneWriter<'_>| lane.holds_more_than(0) || self.cq.holds_unpolled.value.load(Relaxed) != 0;
        if self.lane().is_some_and(|lane| is_behind(&lane) && self.unreliable_may_wait(&lane))
            || self.receives.peek().is_some()
        {
            Undelivered::Busy
        } else {
            Undelivered::NoReceive { newly_awaited: false }
        }
    }

    fn unreliable_may_wait(&self, lane: &LaneWriter<'_>) -> bool {
        if self.transfer.attempt.waited > UNRELIABLE_TIMEOUT {
            lane.give_up();
        }
        !lane.has_given_up()
    }

    /// Locks the lane, with room for one more completion.
    #[inline]
    fn lane_with_room(&self) -> Result<LaneWriter<'a>, Undelivered> {
        let lane = self.lane().ok_or(Undelivered::Busy)?;
        if lane.is_full() { Err(self.lane_is_full(&lane)) } else { Ok(lane) }
    }

    #[inline(never)]
    fn lane_is_full(&self, lane: &LaneWriter<'_>) -> Undelivered {
        if self.transfer.attempt.waited > POLLER_TIMEOUT {
            let arena = &self.responder.host().arena;
            arena.signal(&arena.live.signalled_cqs, self.responder.cq());
        }
        if self.transfer.qp.transport.is_reliable() || self.unreliable_may_wait(lane) {
            Undelivered::Busy
        } else {
            NoResponse::Crowded.into()
        }
    }

    fn check_invalidate(&self) -> Result<(), Undelivered> {
        let ImmOrInvalidate::Invalidate(rkey) = self.message.extra else { return Ok(()) };
        Ok(self.responder.check_invalidate(rkey)?)
    }

    fn send(&self) -> Result<(), Undelivered> {
        let (payload, process) = (self.message.payload, self.transfer.process);
        loop {
            let receive = self.peek()?;
            if let link::Delivery::Part { offset, length } = self.transfer.attempt.delivery {
                self.place_part(&receive, offset, length.into());
                return Err(Undelivered::Busy);
            }
            let mut buffers = self.responder.scatter(self.receives.domain, receive.list(), 0, payload.length);
            if buffers.as_ref().is_ok_and(|buffers| !buffers.are_reachable(process)) {
                return Err(Undelivered::Memory(MemoryFault::Denied));
            }
            let mut copy = || {
                let buffers = buffers.as_mut().map_err(|reason| *reason)?;
                buffers.on_demand |= payload.on_demand.is_some();
                buffers.transfer(process, Direction::ToPeer, &payload.spans).map_err(Undelivered::Memory)
            };
            if let Some(outcome) = self.with_receive(&receive, || copy().and_then(|()| self.check_invalidate()))? {
                return outcome;
            }
        }
    }

    /// The receive stays unclaimed, so one of a shared queue, which another sender may take, is left alone. Whatever is
    /// wrong with it shows when the whole message comes.
    #[cold]
    fn place_part(&self, receive: &Receive<'_>, offset: u32, length: u32) {
        if let Ok(mut buffers) = self.responder.scatter(self.receives.domain, receive.list(), offset, length)
            && self.responder.queue() < MAX_QP
            && self.responder.is_unchanged()
        {
            buffers.on_demand |= self.message.payload.on_demand.is_some();
            let part = self.message.payload.part(offset, length as usize);
            let _ = buffers.transfer(self.transfer.process, Direction::ToPeer, &part);
        }
    }

    /// Uses up a receive for a write with immediate data.
    pub(super) fn write(&self, copy: impl Fn() -> Result<(), Undelivered>) -> Result<(), Undelivered> {
        loop {
            if let Some(outcome) = self.with_receive(&self.peek()?, &copy)? {
                return outcome;
            }
        }
    }

    /// Claims the receive, runs `copy` with the lane unlocked, and completes the receive to match. `None` if another
    /// initiator claimed it first.
    fn with_receive(
        &self,
        receive: &Receive<'_>,
        copy: impl FnOnce() -> Result<(), Undelivered>,
    ) -> Result<Option<Result<(), Undelivered>>, Undelivered> {
        let lane = self.lane_with_room()?;
        if !self.responder.is_unchanged() {
            return Err(Undelivered::Busy);
        } else if !self.responder.claim(&self.receives, receive) {
            return Ok(None);
        }
        lane.reserve(1);
        drop(lane);
        let outcome = copy().map_err(|error| self.transfer.blame(error));
        let status = match &outcome {
            Ok(()) => Some(WcStatus::Success),
            Err(Undelivered::Refused(reason)) => {
                // Before the completion, so that the program finds the queue pair failed when it sees that.
                self.responder.refuse(self.message.source, *reason);
                Some(reason.receive_status().unwrap_or(WcStatus::LocalAccess))
            }
            Err(_) if self.receives.record.epoch.load(SeqCst) != self.epoch => None,
            Err(Undelivered::Memory(_)) if self.receives.unclaim(receive) => None,
            Err(_) => Some(WcStatus::RemoteAbort),
        };
        let mut backoff = Backoff::default();
        while self.responder.host().is_alive() {
            if let Some(lane) = self.lane() {
                lane.reserve(-1);
                if let Some(status) = status {
                    self.finish(lane, receive, status);
                }
                break;
            }
            backoff.wait();
        }
        Ok(Some(outcome))
    }

    /// Publishes the completion, and tells the queue's owner if it needs telling.
    fn finish(&self, lane: LaneWriter<'_>, receive: &Receive<'_>, status: WcStatus) {
        let (Self { responder, message, record, cq, .. }, host) = (self, self.responder.host());
        if let (ImmOrInvalidate::Invalidate(rkey), WcStatus::Success) = (message.extra, status) {
            host.arena.invalidate(rkey);
        }
        let (extra, flags) = message.extra.in_completion();
        let completion = RecvCompletion {
            extra,
            flags: flags | message.routing,
            status,
            service_level: message.service_level,
            is_write: message.is_write,
            timestamp: if record.has_timestamps.load(Relaxed) != 0 { clock() } else { 0 },
            ..RecvCompletion::new(responder.qpn, message.source, message.payload.length)
        };
        lane.publish(Place { queue: responder.queue(), epoch: self.epoch, slot: receive.slot }, &completion);
        let may_overflow = lane.holds_more_than(cq.room.load(Relaxed));
        drop(lane);
        if may_overflow {
            host.arena.signal(&host.arena.live.signalled_cqs, responder.cq());
        }
        if record.channel.load(Relaxed) != 0 {
            // Either we see the queue armed, or the poll that follows arming sees the completion.
            fence(SeqCst);
            if cq.events.disarm(message.solicited || status != WcStatus::Success) {
                self.transfer.process.channels.raise(host, responder.cq(), record, cq);
            }
        }
    }
}
