//! A ring of posted receives. The owner writes them; initiators claim them, oldest first.
//!
//! A receive is two words and two more for each scatter entry. The first holds its position plus one, which is how an
//! initiator sees that it is posted. A slot stays busy, and keeps its contents, until the owner takes the completion. A
//! shared queue's receives complete out of order, so the owner may find its next slot busy: it marks that position as
//! skipped. A receive whose initiator died stays busy until the owner flushes or rebuilds the ring.

use std::sync::atomic::Ordering::*;

use verbs::Sge;
use verbs::limits::MAX_SGE;
use wire::Lkey;

use crate::sync::{AtomicU8, AtomicU32, AtomicU64, shared_structs};

const SKIPPED: u64 = 1 << 63;
/// Words between a ring and its flags, which keep them off each other's cache lines.
const GAP: usize = 16;

shared_structs! {
    #[repr(align(32))]
    pub struct QueueRecord {
        /// The ring's heap offset; zero where there is no queue.
        pub ring: AtomicU32,
        pub mask: AtomicU32,
        pub max_sge: AtomicU8,
        /// The owner is rebuilding the ring: claim nothing.
        pub paused: AtomicU8,
        /// It is a connection's own, so its receives are claimed and completed one at a time.
        pub is_exclusive: AtomicU8,
        /// It is a datagram queue pair's own, so its receives complete in order, though several are filled at once.
        pub is_ordered: AtomicU8,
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
        /// The position of the oldest unclaimed receive, below the [`Claimant`] of the one before it.
        pub head: AtomicU64,
        /// The initiator that leaves fewer receives than this clears it, and signals the owner.
        pub limit: AtomicU32,
    }

    #[repr(align(128))]
    pub struct OwnerSide {
        pub completed: AtomicU32,
        /// In an ordered queue, the position that completes next. It moves under the completion queue's lock.
        pub due: AtomicU32,
        /// Set by an initiator that sleeps until a receive is posted.
        pub awaited: AtomicU32,
        /// Set by whoever finds no receive for a reliable message. Only `--check` looks at it.
        pub missed: AtomicU32,
    }
}

impl QueueLive {
    #[cold]
    pub fn note_miss(&self) {
        if self.owner.missed.load(Relaxed) == 0 {
            self.owner.missed.store(1, Relaxed);
        }
    }
}

/// Who has claimed a receive. It shows until the next claim, so that a requester can undo the claim of a stopped turn.
#[derive(Clone, Copy)]
pub struct Claimant(u32);

impl Claimant {
    /// Nobody else will undo its claim.
    pub const UNNAMED: Self = Self(0);

    #[inline(always)]
    pub fn turn_of_ring(index: usize) -> Self {
        Self(index as u32 + 1)
    }

    #[inline(always)]
    fn head_after(self, position: u32) -> u64 {
        u64::from(self.0) << 32 | u64::from(position.wrapping_add(1))
    }
}

#[derive(Clone, Copy)]
pub struct Receives<'a> {
    pub record: &'a QueueRecord,
    pub live: &'a QueueLive,
    words: &'a [AtomicU64],
    stride: u32,
    /// Only the owner touches these flags.
    busy: &'a [AtomicU8],
}

#[derive(Clone, Copy)]
pub struct Receive<'a> {
    words: &'a [AtomicU64],
    pub position: u32,
    pub slot: u32,
}

impl<'a> Receives<'a> {
    /// `words` begins with the ring, and `busy` has a flag for each of its slots.
    #[inline(always)]
    pub fn new(record: &'a QueueRecord, live: &'a QueueLive, words: &'a [AtomicU64], busy: &'a [AtomicU8]) -> Self {
        Self { record, live, words, stride: Self::stride(record.max_sge.load(Relaxed).into()) as u32, busy }
    }

    #[inline(always)]
    pub fn domain(&self) -> u32 {
        self.record.domain.load(Relaxed)
    }

    #[inline(always)]
    pub fn epoch(&self) -> u32 {
        self.record.epoch.load(SeqCst)
    }

    #[inline(always)]
    pub fn is_exclusive(&self) -> bool {
        self.record.is_exclusive.load(Relaxed) != 0
    }

    #[inline(always)]
    pub fn is_ordered(&self) -> bool {
        self.record.is_ordered.load(Relaxed) != 0
    }

    #[inline(always)]
    fn mask(&self) -> u32 {
        self.busy.len() as u32 - 1
    }

    #[inline(always)]
    fn head(&self) -> u32 {
        self.live.claims.head.load(Acquire) as u32
    }

    #[inline(always)]
    fn stride(max_sge: u32) -> usize {
        2 + 2 * max_sge.max(1) as usize
    }

    /// The size of a ring, with the busy flags that follow it.
    pub fn bytes(slots: u32, max_sge: u32) -> usize {
        Self::flags_offset(slots as usize, max_sge) * 8 + slots as usize
    }

    /// In words.
    #[inline(always)]
    pub fn flags_offset(slots: usize, max_sge: u32) -> usize {
        slots * Self::stride(max_sge) + GAP
    }

    #[inline(always)]
    pub fn at(&self, position: u32) -> Receive<'a> {
        let (slot, stride) = (position & self.mask(), self.stride as usize);
        Receive { words: &self.words[slot as usize * stride..][..stride], position, slot }
    }

    #[inline(always)]
    fn busy(&self, position: u32) -> &'a AtomicU8 {
        &self.busy[(position & self.mask()) as usize]
    }

    /// The oldest unclaimed receive. What is read from it holds only if [`Self::claim`] then succeeds.
    #[inline(always)]
    pub fn peek(&self) -> Option<Receive<'a>> {
        loop {
            let receive = self.at(self.head());
            let header = receive.word(0).load(Acquire);
            if header as u32 != receive.position.wrapping_add(1) {
                if self.head() == receive.position {
                    return None;
                }
            } else if header & SKIPPED == 0 {
                return Some(receive);
            } else {
                self.claim(&receive, Claimant::UNNAMED);
            }
        }
    }

    #[inline(always)]
    pub fn claim(&self, receive: &Receive<'_>, claimant: Claimant) -> bool {
        let seen = self.live.claims.head.load(Relaxed);
        seen as u32 == receive.position && self.move_head(seen, claimant.head_after(receive.position))
    }

    #[inline(always)]
    fn move_head(&self, from: u64, to: u64) -> bool {
        self.live.claims.head.compare_exchange(from, to, AcqRel, Relaxed).is_ok()
    }

    /// Gives a receive back, if the latest claim is this claimant's and for it.
    pub fn unclaim(&self, position: u32, claimant: Claimant) -> bool {
        self.move_head(claimant.head_after(position), position.into())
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

    #[inline(always)]
    fn is_busy(&self, position: u32) -> bool {
        self.busy(position).load(Acquire) != 0
    }

    #[cold]
    fn skip_busy(&self, mut tail: u32) -> u32 {
        for _ in 0..self.mask() {
            if !self.is_busy(tail) {
                break;
            }
            let header = self.at(tail).word(0);
            tail = tail.wrapping_add(1);
            header.store(header.load(Relaxed) >> 32 << 32 | SKIPPED | u64::from(tail), Release);
        }
        tail
    }

    /// The receive of an ordered queue that completes next.
    #[inline]
    pub fn due(&self) -> Receive<'a> {
        loop {
            let receive = self.at(self.live.owner.due.load(Relaxed));
            let header = receive.word(0).load(Acquire);
            if header & SKIPPED == 0 || header as u32 != receive.position.wrapping_add(1) {
                return receive;
            }
            self.pass(&receive);
        }
    }

    /// Makes the receive after this one due.
    #[inline]
    pub fn pass(&self, due: &Receive<'_>) {
        self.live.owner.due.store(due.position.wrapping_add(1), Relaxed);
    }

    /// Frees a completed receive's slot.
    #[inline(always)]
    pub fn release(&self, receive: &Receive<'_>) {
        let completed = &self.live.owner.completed;
        self.busy(receive.position).store(0, Release);
        if self.is_exclusive() {
            completed.store(completed.load(Relaxed).wrapping_add(1), Release);
        } else {
            completed.fetch_add(1, Release);
        }
    }

    /// The receives that have not completed, oldest first.
    pub fn outstanding(self, tail: u32, posted: u32) -> Vec<Receive<'a>> {
        let count = posted.wrapping_sub(self.live.owner.completed.load(Acquire)) as usize;
        let newest_first = (1..=self.mask() + 1).map(|back| tail.wrapping_sub(back));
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
    /// Whether an outstanding receive was posted before `due` or after. One whose slot the ring has skipped is a lap older.
    #[inline]
    pub fn cmp_posting(&self, due: &Self) -> std::cmp::Ordering {
        let header = self.word(0).load(Relaxed);
        let distance = (header as u32).wrapping_sub(due.position.wrapping_add(1)) as i32;
        if header & SKIPPED == 0 { distance.cmp(&0) } else { std::cmp::Ordering::Less }
    }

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

    #[inline(always)]
    pub fn list(self) -> impl Iterator<Item = Sge> + Clone {
        (0..self.entries().min(MAX_SGE as usize).min(self.words.len() / 2 - 1)).map(move |index| self.entry(index))
    }
}
