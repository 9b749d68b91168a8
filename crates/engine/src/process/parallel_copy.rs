//! Copies a large range on two cores at once. The kernel's copy between processes runs at a third of memory's speed,
//! most of it spent on one page after another, so the target's core can nearly double it.
//!
//! The initiator never depends on help: it takes every chunk that the target has not, and takes back the one that a
//! stopped target holds. A thread of the target's that polls and finds nothing helps; failing that, its progress thread.

use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use shm::{LockOwner, MAX_CHUNKS, Offered};
use sys::{Backoff, Direction, Extent, PeerMemory, Span, clock};

use super::{Peer, Process};

/// Below this, waking a helper and the further system calls cost what they would save.
pub const WORTH_SHARING: usize = 256 << 10;
const LONGEST_CHUNK: usize = 256 << 10;
/// How long the progress thread waits for the next offer of a stream, in nanoseconds. Waking it again takes as long.
const LINGER: u64 = 60_000;
/// How long that thread helps before it sees to its other work.
const TURN: u64 = 500_000;
/// After this many offers in a row that nobody took, none is made for a while.
const UNHELPED_LIMIT: u32 = 8;
const PAUSE: u64 = 5_000_000;
/// A helper that has been preempted keeps the initiator waiting. Offers then pause for this many times the wait.
const PENALTY: u64 = 20;

/// How well a peer has helped.
#[derive(Default)]
pub struct History {
    unhelped: AtomicU32,
    paused_until: AtomicU64,
}

impl Peer {
    /// As [`PeerMemory::transfer`], for one large range.
    #[inline(never)]
    pub(super) fn transfer_together(
        &self,
        process: &Process,
        (memory, guard): (&PeerMemory, u64),
        direction: Direction,
        (mut local, mut remote): (Span<'_>, Extent),
    ) -> io::Result<()> {
        // SAFETY: each range is part of `remote`, which is registered.
        let copy =
            |ours: Span<'_>, theirs: Extent| unsafe { memory.transfer(Some(guard), direction, &[ours], &[theirs]) };
        let end = (remote.address + remote.length) as usize;
        let tail = if direction == Direction::ToPeer { sys::last_word_length(end) } else { 0 };
        let each = local.len().div_ceil(2).next_multiple_of(64).min(LONGEST_CHUNK);
        while local.len() > each + tail && clock() >= self.help.paused_until.load(Relaxed) {
            let length = (local.len() - tail).min(MAX_CHUNKS * each);
            let chunk = |index: usize| {
                let (skip, size) = (index * each, each.min(length - index * each));
                (local.split(skip).1.split(size).0, remote.split(skip as u64).1.split(size as u64).0)
            };
            let chunks = (0..length.div_ceil(each)).map(chunk).map(|(ours, theirs)| (theirs, ours.into()));
            let Some(offered) = self.arena.live.offer.make(process, guard, direction, chunks) else { break };
            self.share(process, memory, &offered, |index| {
                let (ours, theirs) = chunk(index);
                copy(ours, theirs)
            })?;
            (local, remote) = (local.split(length).1, remote.split(length as u64).1);
        }
        if local.is_empty() { Ok(()) } else { copy(local, remote) }
    }

    /// Whatever it returns, the peer copies no more of this offer afterwards.
    fn share(
        &self,
        process: &Process,
        memory: &PeerMemory,
        offered: &Offered<'_>,
        copy: impl Fn(usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let (began, mut outcome) = (clock(), Ok(()));
        while let Some(index) = offered.take_first() {
            if index == 1 && !offered.is_helped() {
                self.arena.live.doorbell.ring();
            }
            outcome = outcome.and_then(|()| copy(index));
        }
        let copied = clock();
        let (usual, mut backoff) = ((2 * (copied - began)).max(LINGER), Backoff::default());
        while let Some(thread) = offered.helper() {
            if clock() - copied < usual {
                std::hint::spin_loop();
                continue;
            }
            offered.cancel();
            if backoff.is_long() && (memory.is_at_rest(thread) || process.is_gone(self.id)) {
                break;
            }
            backoff.wait();
        }
        let (now, History { unhelped, paused_until }) = (clock(), &self.help);
        if offered.is_helped() {
            unhelped.store(0, Relaxed);
            if now - copied >= usual {
                paused_until.store(now + PENALTY * (now - copied), Relaxed);
            }
        } else if unhelped.fetch_add(1, Relaxed) % UNHELPED_LIMIT == UNHELPED_LIMIT - 1 {
            paused_until.store(now + PAUSE, Relaxed);
        }
        outcome.and_then(|()| offered.unfinished().map_or(Ok(()), copy))
    }
}

impl Process {
    /// Copies one chunk for an initiator, if one is on offer.
    #[inline(always)]
    pub fn help_to_copy(&self) -> bool {
        self.arena.live.offer.is_open() && self.copy_chunk().is_some()
    }

    #[inline(never)]
    fn copy_chunk(&self) -> Option<()> {
        let _alone = self.helping.try_lock()?;
        self.arena.live.offer.help(
            rustix::thread::gettid().as_raw_nonzero().get() as u32,
            |initiator, guard| {
                let is_current = self.arena.published.guard.load(SeqCst) == guard;
                self.known_peer(initiator).filter(|peer| is_current && peer.usable_cross_memory().is_some())
            },
            |peer, direction, request| {
                let (length, guard) = (request.length(), peer.arena.published.guard.load(SeqCst));
                // SAFETY: an initiator offers only ranges that our keys have opened, and keeps its hazard meanwhile.
                let moved =
                    peer.usable_cross_memory().map(|memory| unsafe { memory.carry_out(guard, direction, request) });
                matches!(moved, Some(Ok(moved)) if moved == length)
            },
        )
    }

    /// Helps for one turn while offers keep coming. Returns whether more may come.
    pub fn help_with_stream(&self) -> bool {
        if !self.help_to_copy() {
            return false;
        }
        let (began, mut last) = (clock(), clock());
        while clock() - last < LINGER {
            if last - began > TURN {
                return true;
            } else if self.help_to_copy() {
                last = clock();
            } else {
                std::thread::yield_now();
            }
        }
        false
    }

    /// An initiator's hazard covers the chunks that we copy for it. So before a dead one's hazards are ignored, this waits
    /// for the chunk under way.
    pub(super) fn finish_helping(&self) {
        drop(self.helping.lock());
    }
}
