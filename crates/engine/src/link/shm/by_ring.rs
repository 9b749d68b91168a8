//! How a queue pair hands its requests to the ring, and hears what has become of them.

use std::sync::Arc;
use std::sync::atomic::{Ordering::*, fence};
use std::time::Duration;

use shm::{Ring, Server as Presence, process_of, slot_of};
use sys::{Direction, LockGuard, clock};
use verbs::{
    Access, Destination, Failure, ImmOrInvalidate, NoResponse, Operation, Payload, Reach, SendFlags, SendRequest,
    Transport,
};
use wire::Qpn;

use super::by_kernel::routing_of;
use super::entry::{Data, Entry, FRAGMENT, Flags, IN_SLOT, has_entry};
use super::inbound::Visitor;
use super::outbound::{Outbound, Terms};
use super::pair::Pair;
use super::senders::Setback;
use super::take_back::{Patience, TIMEOUT};
use super::{ShmLink, addressing};
use crate::link::{Attempt, Blocked, Locked, QpInfo, Status};
use crate::process::{Gather, Peer, Process};
use crate::responder::Responder;

/// For how many nanoseconds a post waits for room in a ring that does not move and cannot be taken back.
const LONGEST_WAIT: u64 = 10 * TIMEOUT;

/// Where the kernel must copy our side anyway, it copies a request above this length straight to the target.
const LONGEST_BY_KERNEL: u32 = 8 << 10;

/// The pair's lock, or else what [`ShmLink::push`] is to return.
type Relocked<'p> = Result<LockGuard<'p, Outbound>, Option<Status>>;

/// A queue pair's place among a pair's senders.
pub struct Member {
    pub pair: Arc<Pair>,
    index: usize,
}

impl Drop for Member {
    fn drop(&mut self) {
        self.pair.outbound.lock().senders.remove(self.index);
    }
}

/// Why a request goes to the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urge {
    /// It is quicker while the target is present.
    Preferred,
    /// Only the target can serve it.
    Forced,
    /// The same, for a copy of a datagram to this queue pair, for which nobody waits.
    Droppable(Qpn),
}

impl ShmLink {
    /// Makes `host` the process whose ring it uses. No request may be pending.
    #[inline]
    pub(super) fn join(&mut self, queue: &Locked<'_>, host: &Arc<Peer>) -> &Member {
        self.member.take_if(|member| member.pair.peer.id != host.id);
        self.member.get_or_insert_with(|| {
            let (qp, pair) = (queue.qp, self.server.pair(host));
            let responder = (qp.transport != Transport::Ud).then_some(queue.attributes.peer);
            let index = pair.outbound.lock().senders.add(qp.owner.clone(), qp.domain, responder);
            Member { pair, index }
        })
    }

    /// The kernel has just carried a request of this length to `host`.
    pub(super) fn consider_ring(&mut self, queue: &Locked<'_>, host: &Arc<Peer>, length: u32) {
        self.join(queue, host);
        let (process, Some(Member { pair, .. })) = (&queue.qp.process, &self.member) else { return };
        let mut outbound = pair.outbound.lock();
        if outbound.routing.note_kernel_copy(host, length, clock())
            && !outbound.routing.is_on()
            && outbound.open(process, host, false)
        {
            outbound.routing.start();
            (!outbound.is_ticking).then(|| self.server.watch(process, pair, &mut outbound));
        }
    }

    /// Hands `host` a request that has passed the checks, and that only it can serve. `None` if there is no ring to be had.
    pub(super) fn force(
        &mut self,
        queue: &mut Locked<'_>,
        host: &Arc<Peer>,
        (request, bytes): (&SendRequest, (Payload<'_>, &Gather<'_>)),
        urge: Urge,
    ) -> Result<Option<Status>, Failure> {
        let mut outbound = self.join(queue, host).pair.outbound.lock();
        if !outbound.open(&queue.qp.process, host, true) {
            return Ok(None);
        }
        outbound.routing.start();
        drop(outbound);
        // A long request needs the target before its last fragment has found room.
        let ask = || (!host.is_present(clock())).then(|| host.ask_to_serve());
        ask();
        let pushed = self.push(queue, request, bytes, urge)?;
        ask();
        Ok(Some(pushed.unwrap_or(Status::Blocked(Blocked::Busy))))
    }

    /// Whether a request may go to the ring without a look at the target's tables.
    #[inline(always)]
    pub(super) fn suits_ring(&self, qp: &QpInfo, request: &SendRequest, attempt: Attempt) -> bool {
        let (Some((record, version)), Some(member)) = (&self.checked, &self.member) else { return false };
        let suits_operation = match request.operation {
            // An invalidation could not be revoked, and memory that we have mapped is quicker to reach than a ring.
            Operation::Send(extra) => !matches!(extra, ImmOrInvalidate::Invalidate(_)),
            Operation::Write(remote, None)
            | Operation::Read(remote)
            | Operation::Atomic(remote, _)
            | Operation::AtomicWrite(remote) => self.mapped.as_ref().is_none_or(|mapped| !mapped.opens(remote.rkey)),
            ref other => has_entry(other),
        };
        let is_same_way = match &request.destination {
            Destination::Connected => true,
            Destination::Xrc(number) => process_of(Qpn::new(*number)) == member.pair.peer.id.number(),
            Destination::Datagram { address, qpn, .. } => {
                let (host, route) = (&member.pair.peer, self.route.as_deref());
                address.reach == Reach::ThisHost
                    && process_of(*qpn) == host.id.number()
                    && qp.process.check_path(address.lid, qp.transport).is_ok()
                    && route.is_none_or(|route| route.serves(qp, address))
                    && Responder::new(host, *qpn)
                        .is_some_and(|responder| addressing::check(qp, &responder, address, route).is_ok())
            }
        };
        suits_operation
            && is_same_way
            && record.version.load(Acquire) == *version
            && !self.was_returned
            && attempt.may_pend()
            && !qp.process.is_recording.load(Relaxed)
    }

    /// Hands the ring what is left of a request. `None` if the ring is not to be used.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        (payload, local): (Payload<'_>, &Gather<'_>),
        urge: Urge,
    ) -> Result<Option<Status>, Failure> {
        let (qp, process, Some(Member { pair, index })) = (queue.qp, &*queue.qp.process, &self.member) else {
            return Ok(None);
        };
        let (is_answered, total) =
            (request.operation.fills_local_memory(), request.operation.length_moved(local.length));
        // One that could depend on an answer waits for that to have landed.
        let is_fenced =
            self.is_behind_answer && self.pending != 0 && (!is_answered || request.flags.contains(SendFlags::FENCE));
        let suits_kernel =
            local.on_demand.is_some() && total > LONGEST_BY_KERNEL && !local.kind.intersects(Access::STAGED);
        if is_fenced || (suits_kernel || is_answered && local.sink_fault.is_some()) && urge == Urge::Preferred {
            return Ok(None);
        }
        let (mut entry, psn) = (entry_of(queue, request, total, urge), queue.attributes.send_psn);
        let next_psn = psn.plus(if qp.transport == Transport::Ud { 1 } else { queue.attributes.mtu.packets(total) });
        let mut terms = Terms {
            sender: *index,
            next_psn,
            is_signalled: qp.is_signalled(request.flags),
            is_forced: urge != Urge::Preferred,
            sink: if let Payload::Gather(list) = payload { list } else { &[] },
        };
        if terms.is_signalled && qp.send_cq.as_ref().is_some_and(|cq| cq.is_event_driven()) {
            // A target that has not met us could not raise the event.
            if urge == Urge::Preferred && !pair.peer.is_connected_to(process) {
                return Ok(None);
            }
            entry.flags |= Flags::RAISES;
        }
        let (mut outbound, server) = (pair.outbound.lock(), pair.peer.arena.live.presence.server());
        outbound.take_ack(process, pair);
        let Some(ring) = outbound.ring.as_ref().filter(|ring| !ring.is_revoked) else { return Ok(None) };
        let (is_lone, sender) = (ring.pieces.is_empty(), &outbound.senders[*index]);
        terms.is_forced |= ring.forced != 0 && sender.slots != 0;
        if sender.setback.is_some() || !terms.is_forced && (server == Presence::Nobody || !outbound.routing.is_on()) {
            return Ok(None);
        } else if !outbound.is_ticking {
            self.server.watch(process, pair, &mut outbound);
        }
        let is_whole = self.offset == 0 && total <= FRAGMENT;
        if !is_whole || !push_fragment(&mut outbound, (process, pair), (&mut entry, terms), (local, 0))? {
            let mut offset = self.offset;
            let pushed = self.push_in_fragments(qp, (pair, outbound), (Entry { ..entry }, terms), (local, &mut offset));
            self.offset = offset;
            match pushed? {
                Ok(relocked) => outbound = relocked,
                Err(status) => return Ok(status),
            }
        }
        if terms.is_signalled || is_answered {
            self.server.is_awaited.store(true, Relaxed);
        }
        (self.offset, self.is_behind_answer, self.was_returned) = (0, is_answered, false);
        if let Urge::Droppable(_) = urge {
            return Ok(Some(Status::Done(total)));
        }
        (self.pending, queue.attributes.send_psn) = (self.pending + 1, next_psn);
        if (is_lone || server == Presence::Waking) && !terms.is_forced {
            self.has_news = has_missed_target(process, pair, &mut outbound, server);
        }
        Ok(Some(Status::Pending))
    }

    /// Hands over a request from `offset` on, as there is room.
    #[inline(never)]
    fn push_in_fragments<'p>(
        &self,
        qp: &QpInfo,
        (pair, mut outbound): (&'p Pair, LockGuard<'p, Outbound>),
        (mut entry, terms): (Entry, Terms<'_>),
        (local, offset): (&Gather<'_>, &mut u32),
    ) -> Result<Relocked<'p>, Failure> {
        loop {
            if push_fragment(&mut outbound, (&qp.process, pair), (&mut entry, terms), (local, *offset))? {
                *offset += entry.length;
                if *offset == entry.data.total {
                    return Ok(Ok(outbound));
                }
            } else {
                match self.wait_for_room(qp, (pair, terms.sender), outbound) {
                    Ok(relocked) => outbound = relocked,
                    failed => return Ok(failed),
                }
            }
        }
    }

    /// Serves the other direction meanwhile, as the peer may be waiting for room too.
    #[inline(never)]
    fn wait_for_room<'p>(
        &self,
        qp: &QpInfo,
        (pair, index): (&'p Pair, usize),
        mut outbound: LockGuard<'p, Outbound>,
    ) -> Relocked<'p> {
        let first = outbound.ring.as_ref().map(|ring| ring.first);
        loop {
            let waited = outbound.attend(&qp.process, pair, Patience::Polling);
            if outbound.senders[index].setback.is_some() || outbound.ring.as_ref().is_none_or(|ring| ring.is_revoked) {
                return Err(None);
            } else if outbound.ring.as_ref().map(|ring| ring.first) != first {
                return Ok(outbound);
            } else if waited > LONGEST_WAIT {
                return Err(Some(Status::Blocked(Blocked::Busy)));
            }
            drop(outbound);
            if self.server.try_serve(&qp.cqs, Visitor::Locked).requests != 0 && qp.process.is_polling() {
                qp.process.show_presence();
            } else if waited > TIMEOUT {
                std::thread::yield_now();
            }
            outbound = pair.outbound.lock();
        }
    }

    /// Waits until nothing of this queue pair's is left in the ring. `None` if that is so already.
    pub(super) fn clear_ring(&mut self, queue: &mut Locked<'_>) -> Result<Option<Blocked>, Failure> {
        let Some(Member { pair, index }) = self.member.as_ref().filter(|_| self.pending != 0 || self.offset != 0)
        else {
            return Ok(None);
        };
        let mut outbound = pair.outbound.lock();
        outbound.attend(&queue.qp.process, pair, Patience::Polling);
        let has_slots = outbound.senders[*index].slots != 0;
        if self.pending != 0 {
            return Ok(Some(Blocked::Fenced));
        }
        drop(outbound);
        self.hear(queue)?;
        Ok(has_slots.then_some(Blocked::Busy))
    }

    /// Learns how many more requests have succeeded or, if none has, what else has become of the oldest.
    #[inline]
    pub(super) fn hear(&mut self, queue: &mut Locked<'_>) -> Result<(), Failure> {
        self.has_news = false;
        let Some(Member { pair, index }) = self.member.as_ref().filter(|_| self.pending != 0 || self.offset != 0)
        else {
            return Ok(());
        };
        let mut outbound = pair.outbound.lock();
        let sender = &mut outbound.senders[*index];
        self.served = std::mem::take(&mut sender.served);
        match sender.setback.filter(|_| self.served == 0) {
            None => {}
            Some(Setback::Returned { psn, offset }) => {
                (sender.setback, queue.attributes.send_psn) = (None, psn);
                (self.pending, self.offset, self.was_returned) = (0, offset, true);
            }
            Some(Setback::Failed(failure)) => return Err(failure),
            // Unreliable requests count as lost, though the target may yet serve them.
            Some(Setback::Stuck(_)) if !queue.qp.transport.is_reliable() => {
                drop(outbound);
                (self.member, self.served, self.offset) = (None, self.pending as u32, 0);
            }
            Some(Setback::Stuck(waited)) => {
                sender.setback = None;
                if queue.attributes.retry_time().is_some_and(|limit| waited >= limit) {
                    return Err(Failure::NoAnswer(queue.attributes.peer, NoResponse::Stopped(pair.peer.pid)));
                }
            }
        }
        Ok(())
    }

    /// Has the queue pair told when all its requests in the ring have been served.
    #[inline(never)]
    pub(super) fn fence(&self) {
        self.member.iter().for_each(|Member { pair, index }| pair.outbound.lock().fence(pair, *index));
        self.server.is_awaited.store(true, Relaxed);
    }

    /// Takes back what the target has not served yet. Returns how soon to look again.
    #[cold]
    pub(super) fn hurry(&mut self, process: &Process) -> Duration {
        if let Some(Member { pair, index }) = &self.member {
            let mut outbound = pair.outbound.lock();
            outbound.listen(process, pair, Ring::unannounced);
            if outbound.senders[*index].slots != 0 {
                outbound.attend(process, pair, Patience::None);
            }
        }
        Duration::from_nanos(TIMEOUT)
    }

    /// Forgets its requests. Those that a turn has begun on may still take effect, as packets that have left would.
    #[cold]
    pub(super) fn leave_ring(&mut self, process: &Process) {
        self.hurry(process);
        (self.member, self.checked, self.pending, self.served, self.offset) = (None, None, 0, 0, 0);
        self.was_returned = false;
    }
}

/// `Ok(false)` if there is no room.
#[inline(always)]
fn push_fragment(
    Outbound { ring, senders, .. }: &mut Outbound,
    (process, pair): (&Process, &Pair),
    (entry, terms): (&mut Entry, Terms<'_>),
    (local, offset): (&Gather<'_>, u32),
) -> Result<bool, Failure> {
    let Some(ring) = ring else { return Ok(false) };
    let left = entry.data.total - offset;
    (entry.length, entry.data.offset) = (
        if left <= FRAGMENT { left } else { left.min(ring.longest_fragment(local.kind.contains(Access::ON_GPU))) },
        offset,
    );
    ring.push(
        (pair, senders),
        entry,
        terms,
        #[inline(always)]
        |room| local.copy_part(process, offset, Direction::FromPeer, room),
    )
}

/// For a request that was pushed into an empty ring, or to a target that only passes by. Takes it back at once if the
/// target has gone after all, and returns whether it did.
#[inline(always)]
fn has_missed_target(process: &Process, pair: &Pair, outbound: &mut Outbound, server: Presence) -> bool {
    let presence = &pair.peer.arena.live.presence;
    if server == Presence::Waking {
        // Either the target's last look at the ring sees the request, or we see that it has left.
        fence(SeqCst);
    }
    let now = clock();
    let is_after_pause = now - std::mem::replace(&mut outbound.routing.last_request, now) > TIMEOUT;
    let has_gone = presence.server() == Presence::Nobody || is_after_pause && !pair.peer.is_present(now);
    if has_gone {
        (presence.server_at(now) == Presence::Nobody).then(|| presence.clear());
        outbound.attend(process, pair, Patience::None);
    }
    has_gone
}

/// The entry of a request's first fragment.
#[inline(always)]
fn entry_of(queue: &Locked<'_>, request: &SendRequest, total: u32, urge: Urge) -> Entry {
    let (qp, attributes, mut flags) = (queue.qp, &*queue.attributes, Flags::empty());
    let mut data = Data { total, responder: attributes.peer, ..Data::default() };
    match &request.destination {
        Destination::Connected => {}
        Destination::Xrc(number) => data.selector = *number,
        Destination::Datagram { address, qpn, qkey } => {
            (data.responder, data.selector) =
                (if let Urge::Droppable(member) = urge { member } else { *qpn }, attributes.qkey_for(*qkey));
            (data.routing, data.service_level) = (routing_of(address), address.level_in_completion());
        }
    }
    flags.set(Flags::SOLICITED, request.flags.contains(SendFlags::SOLICITED));
    flags.set(Flags::HAS_DATA, total > IN_SLOT || !matches!(request.destination, Destination::Connected));
    flags.set(Flags::DROPPABLE, matches!(urge, Urge::Droppable(_)));
    let (from, to) = (slot_of(qp.qpn), slot_of(data.responder));
    Entry {
        operation: request.operation,
        flags,
        transport: qp.transport,
        from,
        to,
        psn: attributes.send_psn,
        length: 0,
        ack: 0,
        data,
    }
}
