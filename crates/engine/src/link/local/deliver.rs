//! Delivers a message: claims a receive, moves or defers the payload, and publishes the completion.

use std::sync::atomic::{Ordering::*, fence};
use std::time::Duration;

use arrayvec::ArrayVec;
use sys::{Backoff, Direction, Extent, MAX_PIECES, Span};
use wire::WcStatus;

use super::{Errand, Obstacle, Responder};
use crate::arena::{Arena, Arrival, CqLive, CqRecord, EAGER_LIMIT, LaneWriter, Mark, Place, Receive, Receives};
use crate::device::Device;
use crate::limits::MAX_QP;
use crate::memory::Gather;
use crate::peer::{MemoryFault, Peer};
use crate::{CompletionFlags, Extra, Refusal, Silence, clock};

/// A receiver that polls empties its lane within this time. After it, the sender gets help or takes the slow way.
const POLLER_PATIENCE: Duration = Duration::from_micros(100);
/// How long an unreliable message waits for a receiver that is behind. A card's link is slow enough for the receiver to
/// keep up; here the sender can outrun it, or run while it is descheduled.
const UNRELIABLE_PATIENCE: Duration = Duration::from_millis(500);

/// Where a responder's messages go.
#[derive(Clone, Copy)]
pub struct Inbox<'a> {
    pub responder: Responder<'a>,
    /// The process that owns the receive queue and the memory. Only with XRC is it not the responder's.
    pub host: &'a Peer,
    pub queue: usize,
    pub cq: usize,
    /// The protection domain of the memory that rkeys may open.
    pub domain: u32,
}

pub struct Message<'a> {
    pub payload: &'a Gather<'a>,
    pub extra: Extra,
    pub is_write: bool,
    /// Empty unless it is a datagram, which starts with room for a GRH.
    pub routing: CompletionFlags,
    pub solicited: bool,
    pub service_level: u8,
}

/// A message on its way into an inbox.
pub struct Delivery<'a> {
    inbox: &'a Inbox<'a>,
    errand: &'a Errand<'a>,
    message: &'a Message<'a>,
    receives: Receives<'a>,
    record: &'a CqRecord,
    cq: &'a CqLive,
}

impl<'a> Inbox<'a> {
    pub fn xrc(responder: Responder<'a>, host: &'a Peer, queue: usize) -> Option<Self> {
        let record = &host.arena.published.queues[queue];
        (record.xrc_domain.load(SeqCst) == responder.record.xrc_domain.load(Relaxed)).then(|| Self {
            responder,
            host,
            queue,
            cq: record.cq.load(Relaxed) as usize,
            domain: record.domain.load(Relaxed),
        })
    }

    #[inline]
    pub(super) fn delivery(
        &'a self,
        errand: &'a Errand<'a>,
        message: &'a Message<'a>,
    ) -> Result<Delivery<'a>, Obstacle> {
        let arena = &self.host.arena;
        let receives = arena.open_receives(self.queue).ok_or(Obstacle::Busy)?;
        let (record, cq) = arena.cq(self.cq).ok_or(Obstacle::Busy)?;
        Ok(Delivery { inbox: self, errand, message, receives, record, cq })
    }

    #[inline]
    pub(super) fn send(&self, errand: &Errand<'_>, message: &Message<'_>, mark: &Mark<'_>) -> Result<(), Obstacle> {
        let delivery = self.delivery(errand, message)?;
        if message.payload.length <= EAGER_LIMIT
            && message.payload.on_demand.is_none()
            && delivery.check_invalidate().is_ok()
            && delivery.defer()?
        {
            return Ok(());
        }
        mark.widen();
        delivery.copy()
    }
}

impl<'a> Delivery<'a> {
    #[inline]
    fn lane(&self) -> Option<LaneWriter<'a>> {
        self.inbox.host.arena.write_lane(self.errand.device, self.inbox.cq, self.record, self.cq)
    }

    #[inline]
    fn peek(&self) -> Result<Receive<'a>, Obstacle> {
        self.receives.peek().ok_or_else(|| self.no_receive())
    }

    #[inline(never)]
    fn no_receive(&self) -> Obstacle {
        if self.errand.qp.transport.is_reliable() {
            let (live, wants_waking) = (&self.inbox.host.arena.live, self.errand.attempt.wants_waking);
            if wants_waking {
                live.waiters.insert(self.errand.device.id.number());
            }
            return Obstacle::NoReceive {
                newly_awaited: wants_waking && self.receives.live.owner.awaited.swap(1, SeqCst) == 0,
            };
        }
        let is_behind =
            |lane: &LaneWriter<'_>| lane.holds_more_than(0) || self.cq.holds_unpolled.value.load(Relaxed) != 0;
        if self.lane().is_some_and(|lane| is_behind(&lane) && self.unreliable_may_wait(&lane))
            || self.receives.peek().is_some()
        {
            Obstacle::Busy
        } else {
            Obstacle::NoReceive { newly_awaited: false }
        }
    }

    fn unreliable_may_wait(&self, lane: &LaneWriter<'_>) -> bool {
        if self.errand.attempt.waited > UNRELIABLE_PATIENCE {
            lane.give_up();
        }
        !lane.has_given_up()
    }

    /// Locks the lane, with room for one more completion.
    #[inline]
    fn lane_with_room(&self) -> Result<LaneWriter<'a>, Obstacle> {
        let lane = self.lane().ok_or(Obstacle::Busy)?;
        if lane.is_full() { Err(self.crowded(&lane)) } else { Ok(lane) }
    }

    #[inline(never)]
    fn crowded(&self, lane: &LaneWriter<'_>) -> Obstacle {
        if self.errand.attempt.waited > POLLER_PATIENCE {
            let arena = &self.inbox.host.arena;
            arena.signal(&arena.live.signalled_cqs, self.inbox.cq);
        }
        if self.errand.qp.transport.is_reliable() || self.unreliable_may_wait(lane) {
            Obstacle::Busy
        } else {
            Silence::Crowded.into()
        }
    }

    #[inline]
    fn claim(&self, receive: &Receive<'_>) -> bool {
        claim(&self.inbox.host.arena, self.inbox.queue, &self.receives, receive)
    }

    /// The key comes with a message's last packet, so a bad one is refused only once the receive has been used.
    fn check_invalidate(&self) -> Result<(), Obstacle> {
        let (Inbox { host, domain, responder, .. }, Extra::Invalidate(rkey)) = (self.inbox, self.message.extra) else {
            return Ok(());
        };
        Ok(host.arena.check_invalidate(rkey, *domain, responder.qpn).map_err(|fault| Refusal::Key(rkey, fault))?)
    }

    /// Sends the payload along with the completion. False if it has to be copied instead, or may be refused.
    #[inline]
    fn defer(&self) -> Result<bool, Obstacle> {
        let payload = self.message.payload;
        loop {
            let receive = self.peek()?;
            let mut on_demand = false;
            if self.receives.scatter(&receive, payload.length, |_, paged| on_demand |= paged).is_err() || on_demand {
                return Ok(false);
            }
            let lane = self.lane_with_room()?;
            if !lane.can_carry(payload.length) {
                return if self.errand.attempt.waited > POLLER_PATIENCE { Ok(false) } else { Err(Obstacle::Busy) };
            }
            if self.claim(&receive) {
                self.finish(lane, &receive, WcStatus::Success, Some(&payload.spans));
                self.receives.prefetch_after(&receive);
                return Ok(true);
            }
        }
    }

    /// Has the kernel copy the payload into the receive's buffer.
    #[inline(never)]
    fn copy(&self) -> Result<(), Obstacle> {
        let (payload, host, device) = (self.message.payload, self.inbox.host, self.errand.device);
        loop {
            let receive = self.peek()?;
            let (mut extents, mut on_demand) = (ArrayVec::<Extent, MAX_PIECES>::new(), payload.on_demand.is_some());
            let fits = self.receives.scatter(&receive, payload.length, |extent, paged| {
                extents.push(extent);
                on_demand |= paged;
            });
            if fits.is_ok() && !host.settle(device, extents.iter().copied()) {
                return Err(Obstacle::Busy);
            }
            let transfer = || match fits {
                Ok(()) => host
                    .transfer(device, Direction::ToPeer, &payload.spans, &extents, on_demand)
                    .map_err(Obstacle::Memory),
                Err(Refusal::TooLong { length, room }) if !self.message.routing.is_empty() => {
                    Err(Refusal::DatagramTooLong { length, room }.into())
                }
                Err(refusal) => Err(refusal.into()),
            };
            if let Some(outcome) = self.around(&receive, || transfer().and_then(|()| self.check_invalidate()))? {
                return outcome;
            }
        }
    }

    /// Uses up a receive for a write with immediate data.
    pub(super) fn write(&self, transfer: impl Fn() -> Result<(), Obstacle>) -> Result<(), Obstacle> {
        loop {
            if let Some(outcome) = self.around(&self.peek()?, &transfer)? {
                return outcome;
            }
        }
    }

    /// Claims the receive, runs `transfer` with the lane unlocked, and completes the receive to match. `None` if another
    /// initiator claimed it first.
    fn around(
        &self,
        receive: &Receive<'_>,
        transfer: impl FnOnce() -> Result<(), Obstacle>,
    ) -> Result<Option<Result<(), Obstacle>>, Obstacle> {
        let lane = self.lane_with_room()?;
        if !self.claim(receive) {
            return Ok(None);
        }
        lane.reserve(1);
        drop(lane);
        let outcome = transfer().map_err(|obstacle| match obstacle {
            Obstacle::Memory(MemoryFault::Unmapped) => self.errand.blame_missing_page(),
            other => other,
        });
        let status = match &outcome {
            Ok(()) => WcStatus::Success,
            Err(Obstacle::Refused(refusal)) => {
                // Before the completion, so that the program finds the queue pair failed when it sees that.
                self.inbox.responder.peer.arena.refuse(self.inbox.responder.qpn, self.errand.qp.qpn, *refusal);
                refusal.receive_status().unwrap_or(WcStatus::LocalAccess)
            }
            Err(_) => WcStatus::RemoteAbort,
        };
        let mut backoff = Backoff::default();
        while self.inbox.host.is_alive() {
            if let Some(lane) = self.lane() {
                lane.reserve(-1);
                self.finish(lane, receive, status, None);
                break;
            }
            backoff.wait();
        }
        Ok(Some(outcome))
    }

    #[inline]
    fn finish(&self, lane: LaneWriter<'_>, receive: &Receive<'_>, status: WcStatus, payload: Option<&[Span<'_>]>) {
        let (inbox, message) = (self.inbox, self.message);
        if let (Extra::Invalidate(rkey), WcStatus::Success) = (message.extra, status) {
            inbox.host.arena.invalidate(rkey);
        }
        let (extra, flags) = message.extra.in_completion();
        let arrival = Arrival {
            qpn: inbox.responder.qpn,
            source: self.errand.qp.qpn,
            length: message.payload.length,
            extra,
            flags: flags | message.routing,
            status,
            service_level: message.service_level,
            is_write: message.is_write,
            timestamp: if self.record.has_timestamps.load(Relaxed) != 0 { clock() } else { 0 },
        };
        lane.publish(Place { queue: inbox.queue, slot: receive.slot }, &arrival, payload);
        announce(
            self.errand.device,
            inbox.host,
            (inbox.cq, self.record, self.cq),
            lane,
            message.solicited || status != WcStatus::Success,
        );
    }
}

/// Takes a receive, unless another initiator was first.
#[inline(always)]
pub fn claim(arena: &Arena, queue: usize, receives: &Receives<'_>, receive: &Receive<'_>) -> bool {
    if !receives.claim(receive) {
        return false;
    }
    if receives.crossed_limit(receive) {
        arena.signal(&arena.live.signalled_srqs, queue.wrapping_sub(MAX_QP));
    }
    true
}

/// Unlocks a lane that has a new completion, and tells the queue's owner if it needs telling.
#[inline(always)]
pub fn announce(
    device: &Device,
    host: &Peer,
    (slot, record, cq): (usize, &CqRecord, &CqLive),
    lane: LaneWriter<'_>,
    solicited: bool,
) {
    let may_overflow = lane.holds_more_than(cq.room.load(Relaxed));
    drop(lane);
    if may_overflow {
        // The next poll then counts what waits.
        cq.stirred.store(1, SeqCst);
        host.arena.signal(&host.arena.live.signalled_cqs, slot);
    }
    if record.channel.load(Relaxed) != 0 {
        // Either we see the queue armed, or the poll that follows arming sees the completion.
        fence(SeqCst);
        raise_event(device, host, (slot, record, cq), solicited);
    }
}

/// Follows a new completion. It needs a fence before it, unless the lane is still locked: arming waits for that lock.
#[inline(always)]
pub fn raise_event(device: &Device, host: &Peer, (slot, record, cq): (usize, &CqRecord, &CqLive), solicited: bool) {
    if record.channel.load(Relaxed) != 0 && cq.events.disarm(solicited) {
        device.ring_channel(host, slot, record, cq);
    }
}
