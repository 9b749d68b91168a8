//! Lets the small requests of a burst of posts share a system call.
//!
//! The first few leave at once, so that a program which waits for an answer loses no time. The rest leave with the next poll,
//! packet or tick of the progress thread, or when there are enough for a batch.

use std::time::Duration;

use super::{Locked, Trigger};

/// A post that begins within this many nanoseconds of the last one's end continues a burst.
const GAP: u64 = 2000;
const SENT_AT_ONCE: u32 = 4;
const MOST_HELD: u32 = 63;
const SMALL: u64 = 4096;
const TICK: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Burst {
    posts: u32,
    held: u32,
    last_post: u64,
}

impl Burst {
    /// How soon the link must be flushed again, if it is to send nothing now.
    #[inline]
    pub fn hold(&mut self, queue: &Locked<'_>, trigger: Trigger) -> Option<Duration> {
        let newest = queue.backlog.back().filter(|_| trigger == Trigger::Post)?;
        let now = sys::clock();
        let is_close = now - std::mem::replace(&mut self.last_post, now) < GAP;
        self.posts = if is_close { self.posts.saturating_add(1) } else { 0 };
        let holds = self.posts >= SENT_AT_ONCE && self.held < MOST_HELD && newest.payload().length() <= SMALL;
        self.held += u32::from(holds);
        holds.then_some(TICK)
    }

    #[inline]
    pub fn note_sent(&mut self, trigger: Trigger) {
        self.held = 0;
        if trigger == Trigger::Post {
            self.last_post = sys::clock();
        }
    }
}
