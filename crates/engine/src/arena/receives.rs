//! A ring of posted receives. The owner writes them; initiators claim them, oldest first.
//!
//! A receive is two words and two more for each scatter entry. The first holds its position plus one, which is how an
//! initiator sees that it is posted. A slot stays busy, and keeps its contents, until the owner takes the completion. A
//! shared queue's receives complete out of order, so the owner may find its next slot busy: it marks that position as
//! skipped. A receive whose claimant died stays busy until the owner flushes or rebuilds the ring.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::*};

use sys::Extent;
use wire::Lkey;

use super::lane::AHEAD;
use super::{Arena, Claimant, MAX_QUEUES};
use crate::limits::MAX_SGE;
use crate::{Access, Refusal, Sge};

const SKIPPED: u64 = 1 << 63;

sys::shared_structs! {
    #[repr(align(32))]
    pub struct QueueRecord {
        /// The ring's heap offset; zero where there is no queue.
        pub ring: AtomicU32,
        pub mask: AtomicU32,
        pub max_sge: AtomicU8,
        /// The owner is rebuilding the ring: claim nothing.
        pub paused: AtomicU8,
        pub domain: AtomicU32,
        /// An XRC queue has a CQ of its own.
        pub cq: AtomicU32,
        pub xrc_domain: AtomicU64,
    }

    pub struct QueueLive {
        pub claims: Claims,
        pub owner: OwnerSide,
    }

    #[repr(align(128))]
    pub struct Claims {
        pub head: AtomicU32,
        /// The initiator that leaves fewer receives than this clears it, and signals the owner.
        pub limit: AtomicU32,
    }

    #[repr(align(128))]
    pub struct OwnerSide {
        pub completed: AtomicU32,
        /// Set by an initiator that sleeps until a receive is posted.
        pub awaited: AtomicU32,
    }
}

#[derive(Clone, Copy)]
pub struct Receives<'a> {
    pub record: &'a QueueRecord,
    pub live: &'a QueueLive,
    arena: &'a Arena,
    ring: usize,
    mask: u32,
    stride: usize,
}

#[derive(Clone, Copy)]
pub struct Receive<'a> {
    words: &'a [AtomicU64],
    pub position: u32,
    pub slot: u32,
}

impl Arena {
    #[inline(always)]
    pub fn receives(&self, queue: usize) -> Option<Receives<'_>> {
        let (record, live) = (&self.published.queues[queue % MAX_QUEUES], &self.live.queues[queue % MAX_QUEUES]);
        let ring = record.ring.load(Acquire) as usize;
        let (mask, stride) = (record.mask.load(Relaxed), Receives::stride(record.max_sge.load(Relaxed).into()));
        let fits = ring + Receives::bytes(mask.saturating_add(1), stride as u32 / 2 - 1).div_ceil(8) <= self.heap.len();
        (ring != 0 && fits).then_some(Receives { record, live, arena: self, ring, mask, stride })
    }
}

impl<'a> Receives<'a> {
    #[inline]
    fn stride(max_sge: u32) -> usize {
        2 + 2 * max_sge.min(MAX_SGE) as usize
    }

    /// The size of a ring, with the busy flags that follow it.
    #[inline]
    pub fn bytes(slots: u32, max_sge: u32) -> usize {
        (slots as usize * Self::stride(max_sge)).next_multiple_of(16) * 8 + slots as usize
    }

    #[inline]
    pub fn at(&self, position: u32) -> Receive<'a> {
        let slot = position & self.mask;
        Receive { words: &self.arena.heap[self.ring + slot as usize * self.stride..][..self.stride], position, slot }
    }

    /// Only the owner touches these flags.
    #[inline]
    fn busy(&self, position: u32) -> &'a AtomicU8 {
        let slots = self.mask as usize + 1;
        let flags = sys::view(&self.arena.heap, self.ring + (slots * self.stride).next_multiple_of(16), slots);
        &flags.expect("checked against the heap's end")[(position & self.mask) as usize]
    }

    /// The oldest unclaimed receive. What is read from it holds only if [`Self::claim`] then succeeds.
    #[inline]
    pub fn peek(&self) -> Option<Receive<'a>> {
        let head = &self.live.claims.head;
        loop {
            let receive = self.at(head.load(Acquire));
            let header = receive.words[0].load(Acquire);
            if header as u32 != receive.position.wrapping_add(1) {
                if head.load(Acquire) == receive.position {
                    return None;
                }
            } else if header & SKIPPED == 0 {
                return Some(receive);
            } else {
                self.claim(&receive);
            }
        }
    }

    #[inline]
    pub fn claim(&self, receive: &Receive<'_>) -> bool {
        self.live
            .claims
            .head
            .compare_exchange(receive.position, receive.position.wrapping_add(1), AcqRel, Relaxed)
            .is_ok()
    }

    /// Whether this claim is the one that takes a shared queue below its limit.
    #[inline]
    pub fn crossed_limit(&self, claimed: &Receive<'_>) -> bool {
        let limit = &self.live.claims.limit;
        let wanted = limit.load(Relaxed);
        let is_posted = |position: u32| self.at(position).words[0].load(Relaxed) as u32 == position.wrapping_add(1);
        wanted != 0 && !is_posted(claimed.position.wrapping_add(wanted)) && limit.swap(0, AcqRel) != 0
    }

    /// Starts to fetch receives that are some way ahead, so that no later message waits for them.
    #[inline]
    pub fn prefetch_after(&self, claimed: &Receive<'_>) {
        sys::prefetch(&self.at(claimed.position.wrapping_add(AHEAD)).words[0]);
    }

    /// Posts at `tail` or the first free slot after it, and returns the new tail. The owner sees to it that one is free.
    #[inline]
    pub fn post(&self, mut tail: u32, id: u64, list: &[Sge]) -> u32 {
        for _ in 0..self.mask {
            if self.busy(tail).load(Acquire) == 0 {
                break;
            }
            let header = &self.at(tail).words[0];
            tail = tail.wrapping_add(1);
            header.store(header.load(Relaxed) >> 32 << 32 | SKIPPED | u64::from(tail), Release);
        }
        let words = self.at(tail).words;
        self.busy(tail).store(1, Relaxed);
        words[1].store(id, Relaxed);
        for (pair, sge) in words[2..].chunks_exact(2).zip(list) {
            pair[0].store(sge.address, Relaxed);
            pair[1].store(u64::from(sge.lkey.0) << 32 | u64::from(sge.length), Relaxed);
        }
        tail = tail.wrapping_add(1);
        words[0].store((list.len() as u64) << 32 | u64::from(tail), Release);
        // Initiators have read that line, and the next lock would otherwise wait for them to let go of it.
        sys::prefetch_for_write(&self.at(tail.wrapping_add(AHEAD)).words[0]);
        tail
    }

    /// Frees a completed receive's slot. `shared` if several completion queues may do so at once.
    #[inline]
    pub fn release(&self, receive: &Receive<'_>, shared: bool) {
        let completed = &self.live.owner.completed;
        self.busy(receive.position).store(0, Release);
        if shared {
            completed.fetch_add(1, Release);
        } else {
            completed.store(completed.load(Relaxed).wrapping_add(1), Release);
        }
    }

    /// The receives that have not completed, oldest first.
    pub fn outstanding(self, tail: u32, posted: u32) -> Vec<Receive<'a>> {
        let count = posted.wrapping_sub(self.live.owner.completed.load(Acquire)) as usize;
        let newest_first = (1..=self.mask + 1).map(|back| tail.wrapping_sub(back));
        let mut busy: Vec<_> = newest_first
            .filter(|&position| self.busy(position).load(Acquire) != 0)
            .take(count)
            .map(|position| self.at(position))
            .collect();
        busy.reverse();
        busy
    }

    /// Checks that a receive can take `length` bytes, and gives each range that they would fill, with whether it is paged
    /// on demand.
    #[inline(always)]
    pub fn scatter(&self, receive: &Receive<'_>, length: u32, each: impl FnMut(Extent, bool)) -> Result<(), Refusal> {
        self.arena.scatter(self.record.domain.load(Relaxed), receive.list(), 0, length, each)
    }
}

impl Arena {
    /// As [`Receives::scatter`], for the `length` bytes that start `skip` bytes into any list.
    #[inline(always)]
    pub fn scatter(
        &self,
        domain: u32,
        list: impl Iterator<Item = Sge>,
        skip: u32,
        length: u32,
        mut each: impl FnMut(Extent, bool),
    ) -> Result<(), Refusal> {
        let (mut to_skip, mut left, mut room) = (skip, length, 0_u32);
        for sge in list {
            let skipped = sge.length.min(to_skip);
            let used = (sge.length - skipped).min(left);
            (to_skip, left, room) = (to_skip - skipped, left - used, room.saturating_add(sge.length));
            if used != 0 {
                let (claimant, address) =
                    (Claimant { domain, responder: None }, sge.address.wrapping_add(skipped.into()));
                let resolved = self
                    .resolve(sge.lkey.0, claimant, address, used.into(), Access::LOCAL_WRITE)
                    .map_err(|fault| Refusal::ReceiveKey(sge.lkey, fault))?;
                each(resolved.extent, resolved.is_on_demand());
            }
        }
        if left == 0 { Ok(()) } else { Err(Refusal::TooLong { length: skip.saturating_add(length), room }) }
    }
}

impl Receive<'_> {
    #[inline]
    pub fn id(&self) -> u64 {
        self.words[1].load(Relaxed)
    }

    #[inline]
    pub fn list(&self) -> impl Iterator<Item = Sge> {
        let count = usize::from((self.words[0].load(Relaxed) >> 32) as u8);
        self.words[2..].chunks_exact(2).take(count).map(|pair| {
            let second = pair[1].load(Relaxed);
            Sge { address: pair[0].load(Relaxed), length: second as u32, lkey: Lkey((second >> 32) as u32) }
        })
    }
}
