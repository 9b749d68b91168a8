//! The shared-memory link with its lookups cached, for the requests that programs are timed by: sends, writes and reads of
//! one buffer on a reliable connection.
//!
//! Once a request has taken the general path, everything that it looked up is kept, and holds until the peer changes a
//! version. The fast path only recognises success. At anything else it changes nothing and returns `None`, and the general
//! path finds out why.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use arrayvec::ArrayVec;
use shm::{
    Arena, CqLive, CqRecord, EAGER_LIMIT, Hazard, HazardSlot, IN_LINE, KeyKind, KeyScope, Lane, Place, Receives,
    RecvCompletion, key_slot, slot_of,
};
use sys::{Direction, MAX_PIECES, Span, clock};
use verbs::limits::MAX_QP;
use verbs::{Access, Attributes, ImmOrInvalidate, Operation, Payload, PlainWrite, Remote, SendFlags, Transport};
use wire::{Mtu, Psn, Rkey};

use super::deliver::{announce, raise_event};
use crate::link::QpInfo;
use crate::process::{Mapped, Peer, Process, Range, Ranges};
use crate::responder::Responder;

pub struct FastPath {
    cache: Cache,
    mapped: Option<Arc<Mapped>>,
    last_write: Option<WriteTarget>,
}

self_cell::self_cell! {
    struct Cache {
        owner: Arc<Peer>,
        #[covariant]
        dependent: Lookups,
    }
}

struct Lookups<'a> {
    mtu: Mtu,
    responder: Responder<'a>,
    version: u32,
    arena: &'a Arena,
    hazard: HazardSlot<'a>,
    /// Absent until a message has made the lane.
    queue: Option<QueueLookups<'a>>,
}

struct QueueLookups<'a> {
    index: usize,
    receives: Receives<'a>,
    version: u32,
    lane: Lane<'a>,
    lane_mask: u32,
    cq: (usize, &'a CqRecord, &'a CqLive),
    /// The receive queue is the responder's own, and a message needs no timestamp, and no count on a subnet.
    is_plain: bool,
}

/// Shared memory of the peer's, whose key has let this queue pair write.
struct WriteTarget {
    rkey: Rkey,
    version: u32,
    start: u64,
    length: u64,
    mapped: Arc<Mapped>,
}

/// Where the next small send will land, and how far a write lands from its address. Fetching that cache line begins before
/// the queue pair is locked, so the checks take no time of their own.
#[derive(Default)]
pub struct Prefetch {
    next_slot: AtomicUsize,
    write_distance: AtomicUsize,
}

impl Prefetch {
    #[inline(always)]
    pub fn start(&self, operation: Operation) {
        let (hint, address) = match operation {
            Operation::Write(remote, _) => (self.write_distance.load(Relaxed), remote.address as usize),
            _ => (self.next_slot.load(Relaxed), 0),
        };
        if hint != 0 {
            sys::prefetch_address_for_write(hint.wrapping_add(address));
        }
    }
}

/// The payload, if it is inline or one buffer of an ordinary region.
#[inline(always)]
fn plain_span<'a>(qp: &QpInfo, payload: Payload<'a>, write: bool) -> Option<Span<'a>> {
    match payload {
        Payload::Gather([sge]) => qp.process.plain_span(sge, qp.domain, write),
        Payload::Inline(bytes) if !write && bytes.len() <= qp.capacity.inline as usize => Some(Span::source(bytes)),
        _ => None,
    }
}

impl QueueLookups<'_> {
    #[inline(always)]
    fn is_current(&self) -> bool {
        self.receives.record.version.load(SeqCst) == self.version
    }
}

impl<'a> Lookups<'a> {
    /// Whether they still hold. The sequence numbers need no check: they matched once, and only this queue pair or a new
    /// version moves them.
    #[inline(always)]
    fn hold(&self) -> bool {
        self.responder.record.version.load(SeqCst) == self.version && self.arena.published.life.is_alive()
    }

    #[inline(always)]
    fn enter(&self, keys: KeyScope, psn: Psn) -> Option<Hazard<'_>> {
        self.hazard.try_enter(keys, psn.get()).filter(|_| self.hold())
    }

    /// Checks the peer's range for a write or a read, and settles both sides of it.
    #[inline(always)]
    fn open(&self, process: &Process, local: Span<'_>, remote: Remote, direction: Direction) -> Option<Range<'a>> {
        let needs = if direction == Direction::ToPeer { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        let Ok(Some(range)) = self.responder.open(remote, local.len() as u32, needs) else { return None };
        let is_settled = self.responder.peer.settle(process, [range.extent].into_iter())
            && process.own.settle(process, [local.into()].into_iter());
        if is_settled { Some(range) } else { None }
    }

    #[inline(always)]
    fn advance(&self, process: &Process, psn: &mut Psn, direction: Direction, length: u32) {
        self.advance_by(psn, self.mtu.packets(length));
        process.count(self.responder.peer, direction, length, self.mtu);
    }

    #[inline(always)]
    fn advance_by(&self, psn: &mut Psn, packets: u32) {
        *psn = psn.plus(packets);
        self.responder.live.expect(*psn);
    }

    /// It sets no hazard: the lane's lock stands for one, and the owner waits for that too. Returns the line that the next
    /// message will take.
    #[inline(always)]
    fn send_in_line(
        &self,
        qp: &QpInfo,
        psn: &mut Psn,
        payload: Span<'_>,
        extra: ImmOrInvalidate,
        solicited: bool,
    ) -> Option<usize> {
        let (queue, length) = (self.queue.as_ref().filter(|queue| queue.is_plain)?, payload.len() as u32);
        let (receives, cq) = (&queue.receives, queue.cq.2);
        let lane = queue.lane.try_write(&*qp.process, queue.lane_mask, cq)?;
        if !self.hold() || !lane.is_ready(cq.room.load(Relaxed)) {
            return None;
        }
        let receive = receives.peek_once()?;
        receives.plain_buffer(&receive, length)?;
        receives.claim_alone(&receive);
        receives.prefetch_after(&receive);
        let (extra, flags) = extra.in_completion();
        let completion = RecvCompletion { extra, flags, ..RecvCompletion::new(self.responder.qpn, qp.qpn, length) };
        let next = lane.publish_in_line(Place { queue: queue.index, slot: receive.slot }, &completion, payload);
        self.advance_by(psn, 1);
        raise_event(&qp.process, self.responder.peer, queue.cq, solicited);
        Some(next)
    }

    #[inline(always)]
    fn send(
        &self,
        qp: &QpInfo,
        psn: &mut Psn,
        payload: Span<'_>,
        extra: ImmOrInvalidate,
        solicited: bool,
    ) -> Option<()> {
        let (queue, length) = (self.queue.as_ref()?, payload.len() as u32);
        queue.lane.prepare(queue.lane_mask);
        let _hazard = self.enter(KeyScope::NOTHING, *psn)?;
        if length > EAGER_LIMIT || !queue.is_current() {
            return None;
        }
        let (receives, (_, record, cq)) = (&queue.receives, queue.cq);
        let receive = receives.peek_once()?;
        receives.plain_buffer(&receive, length)?;
        let lane = queue.lane.try_write(&*qp.process, queue.lane_mask, cq)?;
        if lane.is_full() || !lane.can_carry(length) {
            return None;
        } else if queue.index < MAX_QP {
            receives.claim_alone(&receive);
        } else if !self.responder.claim(receives, &receive) {
            return None;
        }
        let (extra, flags) = extra.in_completion();
        let timestamp = if record.has_timestamps.load(Relaxed) != 0 { clock() } else { 0 };
        let completion =
            RecvCompletion { extra, flags, timestamp, ..RecvCompletion::new(self.responder.qpn, qp.qpn, length) };
        lane.publish(Place { queue: queue.index, slot: receive.slot }, &completion, Some(&[payload]));
        announce(&qp.process, self.responder.peer, queue.cq, lane, solicited);
        receives.prefetch_after(&receive);
        self.advance(&qp.process, psn, Direction::ToPeer, length);
        Some(())
    }
}

impl FastPath {
    /// `version` is the responder's from before the checks that a request has just passed.
    pub(super) fn new(qp: &QpInfo, attributes: &Attributes, peer: &Arc<Peer>, version: u32) -> Option<Self> {
        let (process, mtu) = (&qp.process, attributes.mtu);
        if qp.transport != Transport::Rc
            || mtu > process.port.mtu
            || Responder::new(peer, attributes.peer).record.mtu() != mtu
        {
            return None;
        }
        let cache = Cache::new(peer.clone(), |peer| {
            let (arena, responder) = (&**peer.arena, Responder::new(peer, attributes.peer));
            let queue = || {
                let (index, slot) = (responder.queue(), responder.cq());
                let (version, (record, cq)) =
                    (arena.published.queues.get(index)?.version.load(SeqCst), arena.cq(slot)?);
                let lane = arena.lane_of(cq, process.id.number()).filter(|lane| lane.writer() == process.id)?;
                let is_plain = index < MAX_QP && record.has_timestamps.load(Relaxed) == 0 && process.node.is_none();
                let (receives, lane_mask) = (arena.open_receives(index)?, record.lane_mask.load(Relaxed));
                Some(QueueLookups { index, receives, version, lane, lane_mask, cq: (slot, record, cq), is_plain })
            };
            let hazard = arena.live.hazards.slot(process.id, slot_of(responder.qpn));
            Lookups { mtu, responder, version, arena, hazard, queue: queue() }
        });
        Some(Self { cache, mapped: None, last_write: None })
    }

    /// Whether a new one would be the same. `sent` if a message has just gone.
    pub(super) fn is_current(&self, version: u32, sent: bool) -> bool {
        let lookups = self.cache.borrow_dependent();
        lookups.version == version && (!sent || lookups.queue.as_ref().is_some_and(QueueLookups::is_current))
    }

    /// Runs a send that fits its completion's cache line, or as small a write to the shared memory that the last one went
    /// to. These have the fewest checks to make. Returns the length.
    #[inline(always)]
    pub fn try_small(
        &self,
        qp: &QpInfo,
        (psn, prefetch): (&mut Psn, &Prefetch),
        flags: SendFlags,
        operation: Operation,
        payload: Payload<'_>,
    ) -> Option<u32> {
        let local = plain_span(qp, payload, false).filter(|local| (1..=IN_LINE).contains(&local.len()))?;
        match operation {
            Operation::Send(extra @ (ImmOrInvalidate::None | ImmOrInvalidate::Immediate(_))) => {
                let (lookups, solicited) = (self.cache.borrow_dependent(), flags.contains(SendFlags::SOLICITED));
                prefetch.next_slot.store(lookups.send_in_line(qp, psn, local, extra, solicited)?, Relaxed);
            }
            Operation::Write(remote, None) => {
                prefetch.write_distance.store(self.write_again(qp, psn, local, remote)?, Relaxed)
            }
            _ => return None,
        }
        Some(local.len() as u32)
    }

    /// Returns how far our mapping lies from the addresses by which requests name it.
    #[inline(always)]
    fn write_again(&self, qp: &QpInfo, psn: &mut Psn, local: Span<'_>, remote: Remote) -> Option<usize> {
        let WriteTarget { rkey, version, start, length, mapped } = self.last_write.as_ref()?;
        let (lookups, offset) = (self.cache.borrow_dependent(), remote.address.wrapping_sub(*start));
        let target = mapped.part(offset, local.len() as u32)?;
        if *rkey != remote.rkey || offset + local.len() as u64 > *length {
            return None;
        }
        let _hazard = lookups.enter(KeyScope::key(rkey.0), *psn)?;
        if !lookups.arena.published.keys[key_slot(rkey.0)].is_at(*version)
            || lookups.arena.live.deferring.was_ever_used()
            || qp.process.arena.live.deferring.was_ever_used()
        {
            return None;
        }
        sys::copy(&[local], &[target]);
        lookups.advance_by(psn, 1);
        Some(target.address().wrapping_sub(remote.address as usize))
    }

    /// Runs a send, a write or a read. For a read, the caller holds a hazard on this process. Returns the length.
    #[inline(always)]
    pub fn try_request(
        &mut self,
        qp: &QpInfo,
        psn: &mut Psn,
        flags: SendFlags,
        operation: Operation,
        payload: Payload<'_>,
    ) -> Option<u32> {
        let local = plain_span(qp, payload, matches!(operation, Operation::Read(_)))?;
        match operation {
            Operation::Send(extra @ (ImmOrInvalidate::None | ImmOrInvalidate::Immediate(_))) => {
                self.cache.borrow_dependent().send(qp, psn, local, extra, flags.contains(SendFlags::SOLICITED))?
            }
            Operation::Write(remote, None) => self.copy(&qp.process, psn, local, remote, Direction::ToPeer)?,
            Operation::Read(remote) => self.copy(&qp.process, psn, local, remote, Direction::FromPeer)?,
            _ => return None,
        }
        Some(local.len() as u32)
    }

    /// One that is declined may have moved some bytes; the general path repeats it, which does no harm.
    #[inline(always)]
    fn copy(
        &mut self,
        process: &Process,
        psn: &mut Psn,
        local: Span<'_>,
        remote: Remote,
        direction: Direction,
    ) -> Option<()> {
        let lookups = self.cache.borrow_dependent();
        let _hazard = lookups.enter(KeyScope::key(remote.rkey.0), *psn)?;
        let (peer, range) = (lookups.responder.peer, lookups.open(process, local, remote, direction)?);
        match ((!range.is_on_demand()).then(|| peer.mapped(&range, &mut self.mapped)).flatten(), direction) {
            (Some(span), Direction::ToPeer) => {
                sys::copy(&[local], &[span]);
                let (entry, version) = (range.entry, range.version);
                let is_new =
                    self.last_write.as_ref().is_none_or(|last| (last.rkey, last.version) != (entry.rkey, version));
                if is_new && entry.kind == KeyKind::Region && process.node.is_none() {
                    let (rkey, start, length) = (entry.rkey, entry.start, entry.memory.length);
                    self.last_write =
                        self.mapped.clone().map(|mapped| WriteTarget { rkey, version, start, length, mapped });
                }
            }
            (Some(span), Direction::FromPeer) => sys::copy(&[span], &[local]),
            (None, _) => Ranges::new(peer, Some(range)).transfer(process, direction, &[local]).ok()?,
        }
        lookups.advance(process, psn, direction, local.len() as u32);
        Some(())
    }

    /// Runs several writes in one system call, all or none. Shared memory needs no call, so it is declined.
    pub fn try_writes(&self, qp: &QpInfo, psn: &mut Psn, writes: &[PlainWrite<'_>]) -> Option<()> {
        let (lookups, process) = (self.cache.borrow_dependent(), &*qp.process);
        let _hazard = lookups.enter(KeyScope::ANY_KEY, *psn)?;
        let (mut pieces, mut ranges) = (ArrayVec::<_, MAX_PIECES>::new(), Ranges::new(lookups.responder.peer, None));
        for write in writes {
            let local = plain_span(qp, write.payload, false)?;
            let range = lookups.open(process, local, write.remote, Direction::ToPeer)?;
            if range.entry.backing != 0 || range.is_on_demand() {
                return None;
            }
            // Each write's last word lands last.
            let tail = sys::last_word_length((range.extent.address + range.extent.length) as usize);
            pieces.try_extend_from_slice(&<[_; 2]>::from(local.split(local.len().saturating_sub(tail)))).ok()?;
            ranges.push(range);
        }
        ranges.transfer(process, Direction::ToPeer, &pieces).ok()?;
        ranges.extents().for_each(|extent| lookups.advance(process, psn, Direction::ToPeer, extent.length as u32));
        Some(())
    }
}
