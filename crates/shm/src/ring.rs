//! A ring of requests from one process to another, which the second serves with plain copies.
//!
//! The requester fills slots in order, each one's sequence number last. `gate` says where serving has got to, and settles
//! who runs a request: the target closes it for a turn, and the requester may at any other time move it past what has not
//! been served, and so take that back. Neither waits for the other. If either dies or is stopped, the gate still tells what was served:
//! during a turn it also counts the requests that have taken effect, as a program may end the moment that it sees one.
//!
//! `served` repeats the gate's position in a cache line of its own, so that the requester's polling does not slow a turn.
//! The target may write it late.

use std::sync::atomic::Ordering::*;

use crate::RING_SLOTS;
use crate::sync::{AtomicU64, shared_structs};

/// Above a position.
const IN_TURN: u64 = 1 << 32;
const DECLINED: u64 = 1 << 33;
const PLACED_SHIFT: u32 = 40;

shared_structs! {
    pub struct Ring {
        gate: Line,
        served: Line,
        /// The next position to be filled, which tells the target how far it may fetch ahead. It may lag.
        tail: Line,
        /// Where the tail stood when the requester last began to wait for completions. It is only a hint.
        awaited: Line,
        slots: [Slot; RING_SLOTS],
    }

    #[repr(align(128))]
    struct Line {
        word: AtomicU64,
    }

    /// One cache line. The low 16 bits of `first` are the sequence number, and what the rest means is the link's business.
    #[repr(align(64))]
    pub struct Slot {
        first: AtomicU64,
        pub words: [AtomicU64; 3],
        pub payload: [AtomicU64; 4],
    }
}

impl Slot {
    /// The 48 bits that were published with the sequence number.
    #[inline(always)]
    pub fn header(&self) -> u64 {
        self.first.load(Relaxed) >> u16::BITS
    }
}

/// How far the target has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The first position that it has not served.
    pub next: u32,
    /// It will not serve that one.
    pub has_declined: bool,
    /// It is in a turn, and may still be using the slots that it has served in that.
    pub is_in_turn: bool,
}

impl From<u64> for Progress {
    #[inline(always)]
    fn from(word: u64) -> Self {
        Self { next: word as u32, has_declined: word & DECLINED != 0, is_in_turn: word & IN_TURN != 0 }
    }
}

impl Ring {
    /// The sequence numbers of a ring that starts at a multiple of this never match a slot that is still zero.
    pub const START_ALIGNMENT: u32 = 1 << u16::BITS;

    /// The requester calls it before the target knows of the ring.
    pub fn start_at(&self, position: u32) {
        for line in [&self.gate, &self.served, &self.tail, &self.awaited] {
            line.word.store(position.into(), Relaxed);
        }
    }

    #[inline(always)]
    pub fn slot(&self, position: u32) -> &Slot {
        &self.slots[position as usize % RING_SLOTS]
    }

    /// The requester has filled this slot. It fills it again only once it has been served or taken back.
    #[inline(always)]
    pub fn publish(&self, position: u32, header: u64) {
        self.slot(position).first.store(header << u16::BITS | u64::from(position.wrapping_add(1) as u16), Release);
        self.tail.word.store(position.wrapping_add(1).into(), Relaxed);
    }

    /// The requester has stopped filling slots at this position, and polls for their completions.
    #[inline(always)]
    pub fn await_up_to(&self, tail: u32) {
        self.awaited.word.store(tail.into(), Relaxed);
    }

    /// Whether the requester has said that it waits for a request that has not been served.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        let ahead = (self.awaited.word.load(Relaxed) as u32).wrapping_sub(self.gate.word.load(Relaxed) as u32);
        (1..=RING_SLOTS as u32).contains(&ahead)
    }

    /// What the target has announced, which may lag.
    #[inline(always)]
    pub fn announced(&self) -> Progress {
        self.served.word.load(Acquire).into()
    }

    /// What it would announce now, which leaves out a turn under way. Asking slows the target.
    #[inline(always)]
    pub fn unannounced(&self) -> Progress {
        self.gate.word.load(Acquire).into()
    }

    /// The same as of this moment, with the requests that have taken effect in a turn under way. Asking slows the target.
    pub fn progress(&self) -> Progress {
        let word = self.gate.word.load(SeqCst);
        Progress { next: (word as u32).wrapping_add((word >> PLACED_SHIFT) as u32), ..word.into() }
    }

    /// Takes back everything from `seen` up to `tail`. False if the target is in a turn, or has got further.
    pub fn take_back(&self, seen: Progress, tail: u32) -> bool {
        let word = u64::from(seen.next) | if seen.has_declined { DECLINED } else { 0 };
        self.gate.word.compare_exchange(word, tail.into(), AcqRel, Relaxed).is_ok()
    }

    #[inline(always)]
    fn is_published(&self, position: u32) -> bool {
        self.slot(position).first.load(Acquire) as u16 == position.wrapping_add(1) as u16
    }

    /// The request that the next turn would begin with.
    #[inline(always)]
    pub fn first_waiting(&self) -> Option<&Slot> {
        let word = self.gate.word.load(Relaxed);
        (word >> 32 == 0 && self.is_published(word as u32)).then(|| self.slot(word as u32))
    }

    /// Begins a turn if a request waits.
    #[inline(always)]
    pub fn try_serve(&self) -> Option<Turn<'_>> {
        let word = self.gate.word.load(Relaxed);
        let is_open = word >> 32 == 0
            && self.is_published(word as u32)
            && self.gate.word.compare_exchange(word, word | IN_TURN, SeqCst, Relaxed).is_ok();
        if is_open { Some(Turn { ring: self, first: word as u32, word }) } else { None }
    }

    /// Tells the requester how far the last turn got. Only the target calls it, between its turns.
    #[inline(always)]
    pub fn announce(&self) {
        self.served.word.store(self.gate.word.load(Relaxed), Release);
    }
}

pub struct Turn<'a> {
    ring: &'a Ring,
    first: u32,
    word: u64,
}

impl<'a> Turn<'a> {
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.word as u32
    }

    /// About how many requests wait. Asking costs both sides a cache miss.
    #[inline(always)]
    pub fn waiting(&self) -> u32 {
        ((self.ring.tail.word.load(Relaxed) as u32).wrapping_sub(self.position()) as i32).max(1) as u32
    }

    #[inline(always)]
    pub fn next(&self) -> Option<&'a Slot> {
        self.ring.is_published(self.position()).then(|| self.ring.slot(self.position()))
    }

    /// The store which records that the next request has taken effect.
    #[inline(always)]
    pub fn placed(&self) -> (&'a AtomicU64, u64) {
        let placed = u64::from(self.position().wrapping_sub(self.first)) + 1;
        (&self.ring.gate.word, u64::from(self.first) | IN_TURN | placed << PLACED_SHIFT)
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        let (gate, placed) = self.placed();
        gate.store(placed, Release);
        self.word = self.position().wrapping_add(1).into();
    }

    /// Ends the turn, and serves nothing more until the requester has taken the next request back.
    pub fn decline(mut self) {
        self.word |= DECLINED;
    }
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.gate.word.store(self.word, Release);
    }
}
