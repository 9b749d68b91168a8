//! Chooses who serves a queue pair's requests: the target, through a ring, or the requester, through the kernel.
//!
//! A ring is quicker only while the target is there to serve it. So requests go through the kernel until they come steadily
//! and the target polls, or its progress thread has been woken to. When they then lie unserved, they are taken back. Each try
//! that brings little doubles the time until the next.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use sys::{Direction, clock};
use verbs::{Attributes, Failure, NoResponse, Operation, Payload, RemoteQp, SendFlags, SendRequest, Transport};
use wire::Psn;

use super::entry::Entry;
use super::outbound::{FRAGMENT, Outbound, entry_of};
use super::{ShmLink, plain_span};
use crate::link::{Event, Locked, QpInfo, Trigger};
use crate::process::{Gather, Peer};
use crate::responder::Responder;

/// Beyond this, one copy by the kernel beats two through the ring.
const RING_LIMIT: u32 = 16 << 10;
/// This many requests, each within this many nanoseconds of the last, are steady traffic.
const STEADY: (u32, u64) = (8, 50_000);
/// A try that brings this many requests was worth its cost.
const WORTHWHILE: u32 = 128;
const PAUSE_NANOS: std::ops::RangeInclusive<u64> = 100_000..=200_000_000;
/// How long a request lies unserved before it is taken back, in nanoseconds. One that only the target can serve is taken
/// back later, to find out why it waits.
const TIMEOUT: u64 = 20_000;
const FORCED_TIMEOUT: u64 = 1_000_000;
/// How often the progress thread looks in on a ring whose program may have stopped polling.
pub const TICK: Duration = Duration::from_millis(1);
/// One poll in this many reads the clock.
const POLLS_PER_CHECK: u32 = 32;
/// Rings that a queue pair keeps open to processes other than the present one.
const MAX_PARKED: usize = 64;

#[derive(Default)]
pub(super) struct Routing {
    pub is_allowed: bool,
    /// Requests go to the ring first.
    is_on: bool,
    /// The pending requests include one that only the target can serve.
    is_forced: bool,
    streak: u32,
    last_request: u64,
    /// When the ring may next be tried, and when the target's thread may next be woken.
    try_at: u64,
    wake_at: u64,
    pause: u64,
    /// Since the last try began.
    served: u32,
    /// Where the ring stood when it was first seen not to move, and when that was.
    stalled: Option<(u32, u64)>,
    polls: u32,
    has_asked: bool,
    /// Of the oldest pending request, once no more of it will be served.
    failure: Option<Failure>,
}

impl Routing {
    fn next_pause(&mut self) -> u64 {
        let pause = if std::mem::take(&mut self.served) >= WORTHWHILE { 0 } else { 2 * self.pause };
        self.pause = pause.clamp(*PAUSE_NANOS.start(), *PAUSE_NANOS.end());
        self.pause
    }

    /// The kernel has just carried a request to `host`. Returns whether the ring should have the next.
    fn note_kernel_copy(&mut self, host: &Peer) -> bool {
        let now = clock();
        let is_soon = now - std::mem::replace(&mut self.last_request, now) < STEADY.1;
        self.streak = if is_soon { self.streak.saturating_add(1) } else { 0 };
        if self.streak < STEADY.0 || now < self.try_at {
            return false;
        } else if now >= self.wake_at && host.arena.live.serving.core.load(Relaxed) == 0 {
            self.wake_at = now + self.next_pause();
            host.ask_to_serve();
        }
        host.is_serving()
    }

    pub fn reset(&mut self) {
        (self.is_on, self.streak) = (false, 0);
    }
}

/// Whether the program may sleep without having polled, and so would not notice that the ring has been served.
#[inline(always)]
fn may_sleep(qp: &QpInfo) -> bool {
    qp.send_cq.as_ref().is_some_and(|cq| cq.expects_event())
}

impl ShmLink {
    #[inline(always)]
    pub fn pending(&self) -> usize {
        self.ring.as_ref().map_or(0, |ring| ring.requests)
    }

    /// Makes the ring to `host` the present one. No request may be pending.
    pub(super) fn select_ring(&mut self, queue: &Locked<'_>, host: &Arc<Peer>) -> Option<&mut Outbound> {
        if self.ring.as_ref().is_none_or(|ring| ring.host.id != host.id) {
            self.routing.reset();
            self.parked.retain(|ring| ring.host.is_alive());
            let parked =
                self.parked.iter().position(|ring| ring.host.id == host.id).map(|index| self.parked.remove(index));
            let ring = parked.or_else(|| Outbound::open(queue.qp, queue.attributes, host))?;
            self.parked.extend(self.ring.replace(ring));
            self.parked.drain(..self.parked.len().saturating_sub(MAX_PARKED));
        }
        self.ring.as_mut()
    }

    /// The kernel has just carried this many bytes to the process of the last request.
    #[inline]
    pub(super) fn note_kernel_copy(&mut self, queue: &Locked<'_>, length: u32) {
        let (qp, host) = (queue.qp, if queue.qp.transport == Transport::XrcSend { &self.host } else { &self.target });
        let Some(host) = host.as_ref().filter(|host| !host.is_own()) else { return };
        host.arena.live.poller.ring_if_asleep();
        let suits = self.routing.is_allowed && !may_sleep(qp) && !qp.process.is_recording.load(Relaxed);
        if suits
            && (length <= RING_LIMIT || host.usable_cross_memory().is_none())
            && self.routing.note_kernel_copy(host)
        {
            self.routing.is_on =
                queue.attributes.mtu <= qp.port().mtu() && self.select_ring(queue, &host.clone()).is_some();
        }
    }

    /// The ring, if a request should go there without a look at the target's tables.
    #[inline(always)]
    pub(super) fn preferred_ring(&mut self, qp: &QpInfo, entry: &Entry, flags: SendFlags) -> Option<&mut Outbound> {
        let ring = self.ring.as_mut().filter(|_| self.routing.is_on)?;
        if ring.host.arena.live.serving.core.load(Relaxed) == 0 && !self.routing.is_forced
            || may_sleep(qp) && ring.requests == 0
        {
            self.routing.reset();
            return None;
        }
        let suits = entry.length <= RING_LIMIT || ring.host.usable_cross_memory().is_none();
        if ring.requests == 0 {
            // An ACK that has lain unread could be a whole turn of the PSNs old.
            qp.live.own.ack_received.store(0, Relaxed);
        }
        (suits && ring.admits(entry.kind, flags)).then_some(ring)
    }

    /// Puts a send or a write of one fragment into the ring, if that is in use. Returns whether it did.
    #[inline(always)]
    pub fn try_ring(
        &mut self,
        qp: &QpInfo,
        attributes: &mut Attributes,
        request: &SendRequest,
        payload: Payload<'_>,
    ) -> bool {
        let Some(local) = plain_span(qp, payload, false) else { return false };
        if local.len() > FRAGMENT as usize {
            return false;
        }
        let (psn, length, live) = (attributes.send_psn, local.len() as u32, &qp.live);
        let (Some(mut entry), Transport::Rc) = (entry_of(request, psn, length), qp.transport) else { return false };
        let Some(ring) = self.preferred_ring(qp, &entry, request.flags) else { return false };
        entry.selector = Some(live.own.ack_to_send.load(Acquire)).filter(|&ack| ack == live.ack()).unwrap_or(0);
        let Ok(is_pushed) = ring.push_slot::<Infallible>(
            entry,
            #[inline(always)]
            |_, room| {
                room.fill(local);
                Ok(())
            },
        );
        if is_pushed {
            live.own.reply_slot.store(ring.next_slot() as u64, Relaxed);
            attributes.send_psn = psn.plus(attributes.mtu.packets(length));
        }
        is_pushed
    }

    /// Whether a pending request may have ended. `unused` is the first PSN that no request has had.
    #[inline(always)]
    pub fn has_news(&mut self, qp: &QpInfo, unused: Psn) -> bool {
        let Some(ring) = self.ring.as_mut().filter(|ring| ring.requests != 0) else { return false };
        ring.look(qp, unused);
        ring.has_served() || self.routing.failure.is_some()
    }

    /// How many of the oldest requests have been seen to succeed, with nothing more to be done. [`Self::poll`] reports the
    /// others.
    #[inline(always)]
    pub fn take_plain(&mut self, qp: &QpInfo) -> usize {
        let (Some(ring), None) = (&mut self.ring, &qp.process.node) else { return 0 };
        let count = ring.take_plain();
        self.routing.served = self.routing.served.saturating_add(count as u32);
        count
    }

    #[inline(always)]
    pub fn uses_ring(&self) -> bool {
        self.routing.is_on
    }

    /// Hands the target a request that has passed the checks, and that only it can serve. Returns whether there was room.
    pub(super) fn force(
        &mut self,
        queue: &Locked<'_>,
        host: &Arc<Peer>,
        entry: Entry,
        local: (&Operation, &Gather<'_>),
    ) -> Result<bool, Failure> {
        let Some(ring) = self.select_ring(queue, host) else { return Ok(false) };
        ring.take_served(queue.qp, queue.attributes.send_psn, None)?;
        let is_pushed = ring.push(queue.qp, entry, 0, local)?;
        ring.signal();
        if entry.is_droppable || !host.is_serving() {
            host.ask_to_serve();
        }
        if !entry.is_droppable {
            self.routing.is_forced = true;
            self.routing.is_on = self.routing.is_allowed && queue.attributes.mtu <= queue.qp.port().mtu();
        }
        Ok(is_pushed)
    }

    #[inline(always)]
    pub fn poll(&mut self, queue: &Locked<'_>) -> Option<Event> {
        let (qp, ring) = (queue.qp, self.ring.as_mut().filter(|ring| ring.requests != 0)?);
        let oldest = &queue.backlog[0];
        let failure = match ring.take_served(qp, queue.attributes.send_psn, Some(oldest)) {
            Ok(true) => {
                if qp.process.node.is_some() {
                    let direction = if oldest.request.operation.fills_local_memory() {
                        Direction::FromPeer
                    } else {
                        Direction::ToPeer
                    };
                    qp.process.count(&ring.host, direction, oldest.payload().length() as u32, queue.attributes.mtu);
                }
                (self.routing.served, self.routing.has_asked) = (self.routing.served.saturating_add(1), false);
                return Some(Event::Succeeded);
            }
            Ok(false) => self.routing.failure.take()?,
            Err(failure) => failure,
        };
        self.close_ring();
        Some(Event::Failed(failure))
    }

    pub(super) fn close_ring(&mut self) {
        (self.ring, self.routing) = (None, Routing { is_allowed: self.routing.is_allowed, ..Routing::default() });
    }

    /// What [`Self::flush`] returns if it has nothing to do.
    #[inline(always)]
    pub fn routine_flush(&mut self, qp: &QpInfo, trigger: Trigger) -> Option<Option<Duration>> {
        let Some(ring) = self.ring.as_ref().filter(|ring| ring.requests != 0) else { return Some(None) };
        let polls = &mut self.routing.polls;
        *polls += u32::from(*polls < POLLS_PER_CHECK);
        let is_routine = trigger == Trigger::Post || trigger == Trigger::Poll && *polls < POLLS_PER_CHECK;
        (is_routine && ring.unfinished.is_none() && !ring.is_declined() && !may_sleep(qp)).then_some(Some(TICK))
    }

    #[inline(always)]
    pub fn flush(&mut self, queue: &mut Locked<'_>, trigger: Trigger) -> Option<Duration> {
        self.routine_flush(queue.qp, trigger).unwrap_or_else(|| self.attend(queue, trigger))
    }

    /// Adds the fragments that there is now room for, and takes back what has waited too long.
    #[inline(never)]
    fn attend(&mut self, queue: &mut Locked<'_>, trigger: Trigger) -> Option<Duration> {
        let (qp, ring, routing, now) = (queue.qp, self.ring.as_mut()?, &mut self.routing, clock());
        routing.polls = 0;
        if let Some((whole, offset)) = ring.unfinished {
            let (_hazard, newest) = (qp.process.own_hazard(offset), &queue.backlog[ring.requests - 1]);
            let pushed =
                newest.gather(qp).and_then(|local| ring.push(qp, whole, offset, (&newest.request.operation, &local)));
            if let Err(failure) = pushed {
                routing.failure = (ring.requests == 1).then_some(failure);
            }
        }
        if routing.stalled.is_none_or(|(position, _)| position != ring.position()) {
            (routing.stalled, routing.has_asked) = (Some((ring.position(), now)), false);
        }
        let (waited, sleeps) = (routing.stalled.map_or(0, |(_, since)| now - since), may_sleep(qp));
        let soon = if sleeps || trigger == Trigger::Timer {
            Duration::from_nanos(waited.clamp(TIMEOUT, 100 * FORCED_TIMEOUT))
        } else {
            TICK
        };
        if waited < TIMEOUT && !sleeps && trigger != Trigger::Drain && !ring.is_declined() {
            return Some(soon);
        }
        let needs_target = routing.is_forced || ring.is_midway();
        if needs_target && (sleeps || trigger == Trigger::Timer) {
            ring.ask_for_waking(qp);
        }
        let is_alive = ring.host.is_alive();
        if ring.look_at_gate(is_alive) {
            return Some(if sleeps { Duration::ZERO } else { soon });
        }
        let is_declined = ring.is_declined();
        if needs_target && is_alive && !is_declined {
            if !std::mem::replace(&mut routing.has_asked, true) {
                ring.signal();
                ring.host.ask_to_serve();
            }
            if ring.is_midway() || waited < FORCED_TIMEOUT {
                return Some(soon);
            }
        }
        let peer = queue.attributes.peer;
        let refusal = self
            .target
            .as_ref()
            .filter(|_| is_declined)
            .and_then(|target| Responder::new(target, peer).refusal_of(qp.qpn));
        if let Some(reason) = refusal {
            routing.failure = Some(Failure::Refused(
                RemoteQp { qpn: peer, pid: self.target.as_ref().map(|target| target.pid) },
                reason,
            ));
        } else if let Some(psn) = ring.take_back() {
            queue.attributes.send_psn = psn.unwrap_or(queue.attributes.send_psn);
            if !is_declined && !sleeps {
                ring.host.arena.live.serving.core.store(0, Relaxed);
            }
            routing.try_at = if routing.served >= WORTHWHILE { now } else { now + routing.next_pause() };
            (routing.is_forced, routing.stalled) = (false, None);
            routing.reset();
            return None;
        } else if !is_alive && qp.transport.is_reliable() {
            let is_over = Duration::from_nanos(waited) >= queue.attributes.retry_time_for_ended_peer();
            routing.failure = is_over.then_some(Failure::NoAnswer(peer, NoResponse::Ended(ring.host.pid)));
        } else if !is_alive {
            self.close_ring();
        }
        Some(soon)
    }
}
