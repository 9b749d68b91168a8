//! A ring of posted receives. The owner writes them; initiators claim them, oldest first.
//!
//! A receive is two words and two more for each scatter entry. The first holds its position plus one, which is how an
//! initiator sees that it is posted. A slot stays busy, and keeps its contents, until the owner takes the completion. A
//! shared queue's receives complete out of order, so the owner may find its next slot busy: it marks that position as
//! skipped. A receive whose initiator died stays busy until the owner flushes or rebuilds the ring.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::*};

use sys::Rows;
use wire::Lkey;

use super::{Arena, MAX_QUEUES};
use verbs::Sge;
use verbs::limits::MAX_SGE;

const SKIPPED: u64 = 1 << 63;
/// Words between a ring and its flags, which keep them off each other's cache lines.
const GAP: usize = 16;

sys::shared_structs! {
    #[repr(align(32))]
    pub struct QueueRecord {
        /// The ring's heap offset; zero where there is no queue.
        pub ring: AtomicU32,
        pub mask: AtomicU32,
        pub max_sge: AtomicU8,
        /// The owner is rebuilding the ring: claim nothing.
        pub paused: AtomicU8,
        /// Changes when its receives are flushed or moved. A completion from before that is for none of them.
        pub epoch: AtomicU32,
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
        /// Set by whoever finds no receive for a reliable message. Only `--check` looks at it.
        pub missed: AtomicU32,
    }
}

#[derive(Clone, Copy)]
pub struct Receives<'a> {
    pub record: &'a QueueRecord,
    pub live: &'a QueueLive,
    ring: Rows<'a, 4>,
    /// Only the owner touches these flags.
    busy: &'a [AtomicU8],
    pub domain: u32,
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
        let words = self.heap.words(8 * Some(record.ring.load(Acquire) as usize).filter(|&offset| offset != 0)?)?;
        let (mask, stride) = (record.mask.load(Relaxed), Receives::stride(record.max_sge.load(Relaxed).into()));
        let (ring, rest) = Rows::new(words, mask, stride)?;
        let busy = sys::view(rest, GAP, mask as usize + 1)?;
        Some(Receives { record, live, ring, busy, domain: record.domain.load(Relaxed) })
    }

    /// As [`Self::receives`], for one who would claim. The caller's hazard must be set.
    #[inline(always)]
    pub fn open_receives(&self, queue: usize) -> Option<Receives<'_>> {
        if self.published.queues[queue % MAX_QUEUES].paused.load(SeqCst) == 0 { self.receives(queue) } else { None }
    }
}

impl<'a> Receives<'a> {
    #[cold]
    pub fn note_miss(&self) {
        if self.live.owner.missed.load(Relaxed) == 0 {
            self.live.owner.missed.store(1, Relaxed);
        }
    }

    #[inline(always)]
    fn stride(max_sge: u32) -> usize {
        2 + 2 * max_sge as usize
    }

    /// The size of a ring, with the busy flags that follow it.
    pub fn bytes(slots: u32, max_sge: u32) -> usize {
        (slots as usize * Self::stride(max_sge) + GAP) * 8 + slots as usize
    }

    #[inline(always)]
    pub fn at(&self, position: u32) -> Receive<'a> {
        Receive { words: self.ring.row(position), position, slot: position & self.ring.mask() }
    }

    #[inline(always)]
    fn busy(&self, position: u32) -> &'a AtomicU8 {
        &self.busy[(position & self.ring.mask()) as usize]
    }

    /// As [`Self::peek`], but gives up at a skipped position or a race.
    #[inline(always)]
    pub fn peek_once(&self) -> Option<Receive<'a>> {
        let receive = self.at(self.live.claims.head.load(Acquire));
        let header = receive.word(0).load(Acquire) & (SKIPPED | u64::from(u32::MAX));
        if header == u64::from(receive.position.wrapping_add(1)) { Some(receive) } else { None }
    }

    /// The oldest unclaimed receive. What is read from it holds only if [`Self::claim`] then succeeds.
    #[inline(always)]
    pub fn peek(&self) -> Option<Receive<'a>> {
        let head = &self.live.claims.head;
        loop {
            let receive = self.at(head.load(Acquire));
            let header = receive.word(0).load(Acquire);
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

    #[inline(always)]
    pub fn claim(&self, receive: &Receive<'_>) -> bool {
        self.live
            .claims
            .head
            .compare_exchange(receive.position, receive.position.wrapping_add(1), AcqRel, Relaxed)
            .is_ok()
    }

    /// Gives a claimed receive back, unless a later one has been claimed since.
    pub fn unclaim(&self, receive: &Receive<'_>) -> bool {
        self.live
            .claims
            .head
            .compare_exchange(receive.position.wrapping_add(1), receive.position, AcqRel, Relaxed)
            .is_ok()
    }

    /// As [`Self::claim`], for a reliable queue pair's own queue, which has only the one initiator.
    #[inline(always)]
    pub fn claim_alone(&self, receive: &Receive<'_>) {
        self.live.claims.head.store(receive.position.wrapping_add(1), Release);
    }

    /// Whether this claim is the one that takes a shared queue below its limit.
    #[inline(always)]
    pub fn crossed_limit(&self, claimed: &Receive<'_>) -> bool {
        let limit = &self.live.claims.limit;
        let wanted = limit.load(Relaxed);
        let is_posted = |position: u32| self.at(position).word(0).load(Relaxed) as u32 == position.wrapping_add(1);
        wanted != 0 && !is_posted(claimed.position.wrapping_add(wanted)) && limit.swap(0, AcqRel) != 0
    }

    /// Posts at `tail` or the first free slot after it, and returns the new tail. The owner sees to it that one is free.
    #[inline(always)]
    pub fn post(&self, mut tail: u32, id: u64, list: &[Sge]) -> u32 {
        if self.is_busy(tail) {
            tail = self.skip_busy(tail);
        }
        self.post_in_free_slot(tail, id, list)
    }

    #[inline(always)]
    pub fn is_busy(&self, position: u32) -> bool {
        self.busy(position).load(Acquire) != 0
    }

    #[inline(always)]
    pub fn post_in_free_slot(&self, mut tail: u32, id: u64, list: &[Sge]) -> u32 {
        let receive = self.at(tail);
        self.busy(tail).store(1, Relaxed);
        receive.word(1).store(id, Relaxed);
        match list {
            [only] => receive.set_entry(0, only),
            _ => list.iter().enumerate().for_each(|(index, sge)| receive.set_entry(index, sge)),
        }
        tail = tail.wrapping_add(1);
        receive.word(0).store((list.len() as u64) << 32 | u64::from(tail), Release);
        tail
    }

    #[cold]
    fn skip_busy(&self, mut tail: u32) -> u32 {
        for _ in 0..self.ring.mask() {
            if !self.is_busy(tail) {
                break;
            }
            let header = self.at(tail).word(0);
            tail = tail.wrapping_add(1);
            header.store(header.load(Relaxed) >> 32 << 32 | SKIPPED | u64::from(tail), Release);
        }
        tail
    }

    /// Frees a completed receive's slot.
    #[inline(always)]
    pub fn release(&self, receive: &Receive<'_>) {
        self.release_uncounted(receive);
        self.count_released(1);
    }

    /// As [`Self::release`], for one of several that are then counted together, before the program can see any completion.
    #[inline(always)]
    pub fn release_uncounted(&self, receive: &Receive<'_>) {
        self.busy(receive.position).store(0, Release);
    }

    #[inline(always)]
    pub fn count_released(&self, count: u32) {
        self.live.owner.completed.fetch_add(count, Release);
    }

    /// The receives that have not completed, oldest first.
    pub fn outstanding(self, tail: u32, posted: u32) -> Vec<Receive<'a>> {
        let count = posted.wrapping_sub(self.live.owner.completed.load(Acquire)) as usize;
        let newest_first = (1..=self.ring.mask() + 1).map(|back| tail.wrapping_sub(back));
        let mut busy: Vec<_> = newest_first
            .filter(|&position| self.is_busy(position))
            .take(count)
            .map(|position| self.at(position))
            .collect();
        busy.reverse();
        busy
    }
}

impl<'a> Receive<'a> {
    #[inline(always)]
    fn word(&self, index: usize) -> &'a AtomicU64 {
        &self.words[index]
    }

    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.word(1).load(Relaxed)
    }

    #[inline(always)]
    fn entries(&self) -> usize {
        usize::from((self.word(0).load(Relaxed) >> 32) as u8)
    }

    #[inline(always)]
    fn entry(&self, index: usize) -> Sge {
        let second = self.word(3 + 2 * index).load(Relaxed);
        Sge {
            address: self.word(2 + 2 * index).load(Relaxed),
            length: second as u32,
            lkey: Lkey((second >> 32) as u32),
        }
    }

    #[inline(always)]
    fn set_entry(&self, index: usize, sge: &Sge) {
        self.word(2 + 2 * index).store(sge.address, Relaxed);
        self.word(3 + 2 * index).store(u64::from(sge.lkey.0) << 32 | u64::from(sge.length), Relaxed);
    }

    /// The first `length` bytes, if the first scatter entry has them all.
    #[inline(always)]
    pub fn first(&self, length: u32) -> Option<Sge> {
        let first = self.entry(0);
        if self.entries() == 0 || first.length < length { None } else { Some(Sge { length, ..first }) }
    }

    #[inline(always)]
    pub fn list(self) -> impl Iterator<Item = Sge> {
        (0..self.entries().min(MAX_SGE as usize).min(self.words.len() / 2 - 1)).map(move |index| self.entry(index))
    }
}
