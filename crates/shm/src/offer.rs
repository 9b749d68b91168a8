//! A large copy that an initiator offers to share with the arena's owner. It is cut into chunks: the initiator takes
//! them from the front, and one thread of the owner's from the back.
//!
//! The initiator holds `lock` and writes everything but `helper`. If it dies, the owner sees that before it copies, and
//! the next initiator inherits the lock. An offer stays taken for as long as the owner is at a chunk.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use sys::{CopyRequest, Direction, Extent};

use super::lock::Held;
use super::{LockOwner, OwnedLock, ProcessId};

pub const MAX_CHUNKS: usize = 8;

/// `state` holds the first chunk that nobody has taken, one past the last such, these flags, and a serial number.
const FRONT: u32 = 1;
const BACK: u32 = 1 << 4;
const BUSY: u32 = 1 << 8;
const FAILED: u32 = 1 << 9;
const OWNER_WRITES: u32 = 1 << 10;
const SERIAL: u32 = 1 << 11;

sys::shared_structs! {
    #[repr(align(128))]
    pub struct Offer {
        state: AtomicU32,
        lock: OwnedLock,
        initiator: AtomicU32,
        /// The owner's guard when the initiator checked its keys.
        guard: AtomicU64,
        /// The thread that took the last chunk from the back.
        helper: AtomicU32,
        requests: [CopyRequest; MAX_CHUNKS],
    }
}

/// The chunks that nobody has taken.
#[inline(always)]
fn left(state: u32) -> std::ops::Range<usize> {
    (state / FRONT % 16) as usize..(state / BACK % 16) as usize
}

/// The initiator's end.
pub struct Offered<'a> {
    offer: &'a Offer,
    chunks: usize,
    _held: Held<'a>,
}

impl Offer {
    /// Each chunk is a range of the owner's and one of the initiator's. `None` if the offer is taken.
    pub fn make(
        &self,
        me: &impl LockOwner,
        guard: u64,
        direction: Direction,
        chunks: impl Iterator<Item = (Extent, Extent)>,
    ) -> Option<Offered<'_>> {
        let held = self.lock.try_lock_or_inherit(me)?;
        // This also closes what a dead initiator left open.
        let serial = |state: u32| (state / SERIAL * SERIAL).wrapping_add(SERIAL);
        let old = self.state.fetch_update(SeqCst, SeqCst, |state| (state & BUSY == 0).then(|| serial(state))).ok()?;
        let chunks =
            self.requests.iter().zip(chunks).map(|(request, (theirs, ours))| request.write(theirs, ours)).count();
        self.guard.store(guard, Relaxed);
        self.initiator.store(me.id().bits(), Relaxed);
        let way = if direction == Direction::FromPeer { OWNER_WRITES } else { 0 };
        self.state.store(serial(old) | way | (chunks as u32 * BACK), SeqCst);
        Some(Offered { offer: self, chunks, _held: held })
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        let state = self.state.load(Relaxed);
        !left(state).is_empty() && state & FAILED == 0
    }

    /// Takes the last chunk, if `find` knows a way to the initiator and accepts its guard, and has `copy` move it. One thread at a time may.
    pub fn help<T>(
        &self,
        thread: u32,
        find: impl FnOnce(ProcessId, u64) -> Option<T>,
        copy: impl FnOnce(T, Direction, &CopyRequest) -> bool,
    ) -> Option<()> {
        let state = self.state.load(SeqCst);
        let request = self.requests.get(left(state).last().filter(|_| state & (BUSY | FAILED) == 0)?)?;
        let Some(initiator) = find(ProcessId::from_bits(self.initiator.load(Relaxed)), self.guard.load(Relaxed)) else {
            // The initiator, if it lives, takes every chunk, and nobody here looks at this offer again.
            let _ = self.state.compare_exchange(state, state | FAILED, SeqCst, Relaxed);
            return None;
        };
        self.helper.store(thread, Relaxed);
        self.state.compare_exchange(state, (state - BACK) | BUSY, SeqCst, Relaxed).ok()?;
        let direction = if state & OWNER_WRITES != 0 { Direction::ToPeer } else { Direction::FromPeer };
        self.state.fetch_xor(if copy(initiator, direction, request) { BUSY } else { BUSY | FAILED }, SeqCst);
        Some(())
    }
}

impl Offered<'_> {
    pub fn take_first(&self) -> Option<usize> {
        let take = |state| (!left(state).is_empty()).then_some(state + FRONT);
        Some(left(self.offer.state.fetch_update(SeqCst, SeqCst, take).ok()?).start)
    }

    pub fn is_helped(&self) -> bool {
        left(self.offer.state.load(Relaxed)).end != self.chunks
    }

    /// The owner's thread that is at a chunk.
    pub fn helper(&self) -> Option<u32> {
        (self.offer.state.load(SeqCst) & BUSY != 0).then(|| self.offer.helper.load(Relaxed))
    }

    /// From here on, a copy that the owner has yet to begin moves nothing.
    pub fn cancel(&self) {
        self.offer.requests.iter().for_each(CopyRequest::cancel);
    }

    /// The chunk that the owner took last, unless it has moved that too.
    pub fn unfinished(&self) -> Option<usize> {
        let state = self.offer.state.load(SeqCst);
        Some(left(state).end).filter(|&chunk| state & (BUSY | FAILED) != 0 && chunk < self.chunks)
    }
}
