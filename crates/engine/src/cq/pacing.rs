//! Keeps the two ends of a stream of small messages out of each other's cache lines.
//!
//! An end that has caught up spins on the very line that the other is about to write. Each message then costs a trip
//! between cores, the other end slows to that pace, and the first stays caught up. So an end that catches up with a stream
//! stays away for a moment, and finds a batch when it returns. A thread that answers its messages is never held back,
//! nor is one for which a sender waits.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use sys::clock;

/// A few trips of a cache line between distant cores.
const PAUSE_NANOS: u64 = 1200;
/// The pause is longer by the time that the sender needs for one more message.
const BYTES_PER_NANO: usize = 4;
/// This many batches in a row, with no send between them, are a stream.
const STREAM: u32 = 4;
const SKIPS: u32 = 32;
/// A batch of this many requests or bytes takes longer to hand out than the pause.
const LARGE_BATCH: (usize, usize) = (24, 32 << 10);

#[repr(align(128))]
struct Count(AtomicU32);

/// How many batches this thread has had since it last sent. Threads that share a count are merely paced less.
#[inline(always)]
fn unanswered() -> &'static AtomicU32 {
    static COUNTS: [Count; 64] = [const { Count(AtomicU32::new(0)) }; 64];
    &COUNTS[(sys::thread_tag() >> 12) % COUNTS.len()].0
}

#[inline(always)]
pub fn note_send() {
    unanswered().store(0, Relaxed);
}

/// When a poller may next look into its rings.
#[derive(Default)]
pub struct Pace {
    not_before: Option<u64>,
    has_paused: bool,
    /// How many more batches go without a pause, since one brought nothing: the sender waits for each message.
    skips: u32,
}

impl Pace {
    #[inline(always)]
    pub fn note_batch(&mut self, requests: usize, bytes: usize) {
        let batches = unanswered().load(Relaxed);
        unanswered().store(batches.saturating_add(1), Relaxed);
        self.skips = if self.has_paused && requests == 1 { SKIPS } else { self.skips.saturating_sub(1) };
        self.has_paused = batches >= STREAM && requests < LARGE_BATCH.0 && bytes < LARGE_BATCH.1 && self.skips == 0;
        self.not_before = self.has_paused.then(|| clock() + PAUSE_NANOS + (bytes / requests / BYTES_PER_NANO) as u64);
    }

    /// It waits, as returning empty-handed would hide a completion that is there.
    #[inline(always)]
    pub fn wait(&mut self, is_awaited: impl Fn() -> bool) {
        if let Some(end) = self.not_before.take() {
            while unanswered().load(Relaxed) != 0 && !is_awaited() && clock() < end {
                std::hint::spin_loop();
            }
        }
    }
}
