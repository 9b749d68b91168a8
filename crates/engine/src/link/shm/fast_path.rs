//! The requester's own writes and reads of one buffer on a reliable connection, with their lookups cached.
//!
//! Once a request has taken the general path, what it looked up is kept, and holds until the peer changes a version. The fast
//! path only recognises success. At anything else it changes nothing and returns `None`, and the general path finds out why.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use arrayvec::ArrayVec;
use shm::{Arena, Hazard, HazardSlot, KeyKind, KeyScope, key_slot, slot_of};
use sys::{Direction, MAX_PIECES, Span};
use verbs::{Access, Attributes, Operation, Payload, PlainWrite, Remote, Transport};
use wire::{Mtu, Psn, Rkey};

use super::ShmLink;
use crate::link::{Locked, QpInfo};
use crate::process::{Mapped, Peer, Process, Range, Ranges};
use crate::responder::Responder;

pub(super) struct FastPath {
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
    arena: &'a Arena,
    hazard: HazardSlot<'a>,
}

/// Shared memory of the peer's, whose key has let this queue pair write.
struct WriteTarget {
    rkey: Rkey,
    version: u32,
    start: u64,
    length: u64,
    mapped: Arc<Mapped>,
}

/// How far a small write to shared memory lands from its address. Fetching that cache line begins before the queue pair is
/// locked, so the checks take no time of their own.
#[derive(Default)]
pub struct Prefetch(AtomicUsize);

impl Prefetch {
    #[inline(always)]
    pub fn start(&self, operation: Operation) {
        if let (Operation::Write(remote, _), distance @ 1..) = (operation, self.0.load(Relaxed)) {
            sys::prefetch_address_for_write(distance.wrapping_add(remote.address as usize));
        }
    }
}

/// The payload, if it is inline or one buffer of an ordinary region.
#[inline(always)]
pub(super) fn plain_span<'a>(qp: &QpInfo, payload: Payload<'a>, write: bool) -> Option<Span<'a>> {
    match payload {
        Payload::Gather([sge]) => qp.process.plain_span(sge, qp.domain, write),
        Payload::Inline(bytes) if !write && bytes.len() <= qp.capacity.inline as usize => Some(Span::source(bytes)),
        _ => None,
    }
}

/// As [`plain_span`], for a payload that may be longer than a card allows.
#[inline(always)]
fn plain_message<'a>(qp: &QpInfo, payload: Payload<'a>, write: bool) -> Option<Span<'a>> {
    plain_span(qp, payload, write).filter(|span| span.len() <= qp.process.settings.limits.message as usize)
}

impl<'a> Lookups<'a> {
    /// Whether they still hold. The sequence numbers need no check: they matched once, and only this queue pair or a new
    /// version moves them.
    #[inline(always)]
    fn hold(&self) -> bool {
        self.responder.is_unchanged() && self.arena.published.life.is_alive()
    }

    #[inline(always)]
    fn enter(&self, keys: KeyScope, psn: Psn) -> Option<Hazard<'_>> {
        self.hazard.try_enter(keys, psn.get()).filter(|_| self.hold())
    }

    #[inline(always)]
    fn open(&self, local: Span<'_>, remote: Remote, direction: Direction) -> Option<Range<'a>> {
        let needs = if direction == Direction::ToPeer { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        let Ok(Some(range)) = self.responder.open(remote, local.len() as u32, needs) else { return None };
        if self.responder.is_unchanged() { Some(range) } else { None }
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
}

impl FastPath {
    /// `version` is the responder's from before the checks that a request has just passed.
    pub(super) fn new(qp: &QpInfo, attributes: &Attributes, peer: &Arc<Peer>, version: u32) -> Option<Self> {
        let (process, mtu) = (&qp.process, attributes.mtu);
        if qp.transport != Transport::Rc
            || mtu > qp.port().mtu()
            || Responder::new(peer, attributes.peer).record.mtu() != mtu
        {
            return None;
        }
        let cache = Cache::new(peer.clone(), |peer| {
            let (arena, mut responder) = (&*peer.arena, Responder::new(peer, attributes.peer));
            responder.version = version;
            Lookups { mtu, responder, arena, hazard: arena.live.hazards.slot(process.id, slot_of(responder.qpn)) }
        });
        Some(Self { cache, mapped: None, last_write: None })
    }

    pub(super) fn version(&self) -> u32 {
        self.cache.borrow_dependent().responder.version
    }

    /// Returns how far our mapping lies from the addresses by which requests name it.
    #[inline(always)]
    fn write_again(&self, psn: &mut Psn, local: Span<'_>, remote: Remote) -> Option<usize> {
        let WriteTarget { rkey, version, start, length, mapped } = self.last_write.as_ref()?;
        let (lookups, offset) = (self.cache.borrow_dependent(), remote.address.wrapping_sub(*start));
        let target = mapped.part(offset, local.len() as u32)?;
        if *rkey != remote.rkey || offset + local.len() as u64 > *length {
            return None;
        }
        let _hazard = lookups.enter(KeyScope::key(rkey.0), *psn)?;
        let record = &lookups.arena.published.keys[key_slot(rkey.0)];
        if !record.is_at(*version) || record.access().intersects(Access::PAGED) {
            return None;
        }
        sys::copy(&[local], &[target]);
        lookups.advance_by(psn, 1);
        Some(target.address().wrapping_sub(remote.address as usize))
    }

    /// One that is declined may have moved some bytes; the general path repeats it, which does no harm. Returns
    /// whether the kernel was needed.
    #[inline(always)]
    fn copy(
        &mut self,
        process: &Process,
        psn: &mut Psn,
        local: Span<'_>,
        remote: Remote,
        direction: Direction,
    ) -> Option<bool> {
        let lookups = self.cache.borrow_dependent();
        let _hazard = lookups.enter(KeyScope::key(remote.rkey.0), *psn)?;
        let (peer, range) = (lookups.responder.peer, lookups.open(local, remote, direction)?);
        let mapped = peer.mapped(&range, &mut self.mapped);
        let is_by_kernel = mapped.is_none();
        match (mapped, direction) {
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
        Some(is_by_kernel)
    }

    /// Runs several writes in one system call, all or none. Shared memory needs no call, so it is declined.
    fn try_writes(&self, qp: &QpInfo, psn: &mut Psn, writes: &[PlainWrite<'_>]) -> Option<()> {
        let (lookups, process) = (self.cache.borrow_dependent(), &*qp.process);
        let _hazard = lookups.enter(KeyScope::ANY_KEY, *psn)?;
        let (mut pieces, mut ranges) = (ArrayVec::<_, MAX_PIECES>::new(), Ranges::new(lookups.responder.peer, None));
        for write in writes {
            let local = plain_message(qp, write.payload, false)?;
            let range = lookups.open(local, write.remote, Direction::ToPeer)?;
            if range.entry.backing != 0 {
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

/// Each of these finishes a request and returns its length, or else does nothing. No request may be pending.
impl ShmLink {
    /// For a write to the shared memory that the last one went to, which has the fewest checks to make.
    #[inline(always)]
    pub fn try_mapped_write(
        &self,
        qp: &QpInfo,
        (psn, prefetch): (&mut Psn, &Prefetch),
        remote: Remote,
        payload: Payload<'_>,
    ) -> Option<u32> {
        let fast_path = self.fast_path.as_ref().filter(|fast_path| fast_path.last_write.is_some())?;
        let local = plain_span(qp, payload, false)
            .filter(|local| (1..=Mtu::Bytes256.bytes() as usize).contains(&local.len()))?;
        prefetch.0.store(fast_path.write_again(psn, local, remote)?, Relaxed);
        Some(local.len() as u32)
    }

    #[inline(always)]
    pub fn try_copy(&mut self, queue: &mut Locked<'_>, operation: &Operation, payload: Payload<'_>) -> Option<u32> {
        let (qp, (remote, direction)) = (
            queue.qp,
            match *operation {
                _ if self.uses_ring() => return None,
                Operation::Write(remote, None) => (remote, Direction::ToPeer),
                Operation::Read(remote) => (remote, Direction::FromPeer),
                _ => return None,
            },
        );
        let (fast_path, psn, is_read) =
            (self.fast_path.as_mut()?, &mut queue.attributes.send_psn, direction == Direction::FromPeer);
        let _hazard = is_read.then(|| qp.process.own_hazard(psn.get()));
        let local = plain_message(qp, payload, is_read)?;
        if fast_path.copy(&qp.process, psn, local, remote, direction)? {
            self.note_kernel_copy(queue, local.len() as u32);
        }
        Some(local.len() as u32)
    }

    pub fn try_writes(&mut self, queue: &mut Locked<'_>, writes: &[PlainWrite<'_>]) -> Option<()> {
        let fast_path = self.fast_path.as_ref().filter(|_| !self.uses_ring())?;
        fast_path.try_writes(queue.qp, &mut queue.attributes.send_psn, writes)?;
        self.note_kernel_copy(queue, writes.first()?.payload.length() as u32);
        Some(())
    }
}
