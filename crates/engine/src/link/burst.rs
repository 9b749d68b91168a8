//! Lets the small requests of a burst of posts share a system call.
//!
//! The first few leave at once, so that a program which waits for an answer loses no time. The rest leave with the next poll,
//! packet or tick of the progress thread, or when there are enough for a batch. A burst is a thread's, and may go round
//! several queue pairs.

use std::time::Duration;

use super::{Locked, Trigger};

/// A post that begins within this many nanoseconds of the last one's end continues a burst.
const GAP: u64 = 2000;
/// Of a queue pair's posts. Once the burst is long, only its first is.
const SENT_AT_ONCE: u32 = 4;
const LONG_BURST: u32 = 16;
const MOST_HELD: u32 = 63;
const SMALL: u64 = 4096;
const TICK: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Posting {
    began: u64,
    last_post: u64,
    posts: u32,
}

sys::per_thread! {
    static POSTING: Posting = Posting { began: 0, last_post: 0, posts: 0 };
}

/// A queue pair's part in a burst.
#[derive(Default)]
pub struct Burst {
    began: u64,
    posts: u32,
    held: u32,
}

impl Burst {
    /// How soon the link must be flushed again, if it is to send nothing now.
    #[inline]
    pub fn hold(&mut self, queue: &Locked<'_>, trigger: Trigger) -> Option<Duration> {
        let newest = queue.backlog.back().filter(|_| trigger == Trigger::Post)?;
        let (began, of_thread) = POSTING.with(|posting| {
            let (mut posting, now) = (posting.borrow_mut(), sys::clock());
            if now - std::mem::replace(&mut posting.last_post, now) >= GAP {
                (posting.began, posting.posts) = (now, 0);
            }
            posting.posts = posting.posts.saturating_add(1);
            (posting.began, posting.posts)
        });
        self.posts = if std::mem::replace(&mut self.began, began) == began { self.posts.saturating_add(1) } else { 0 };
        let at_once = if of_thread > LONG_BURST { 1 } else { SENT_AT_ONCE };
        let holds = self.posts >= at_once && self.held < MOST_HELD && newest.payload().length() <= SMALL;
        self.held += u32::from(holds);
        holds.then_some(TICK)
    }

    #[inline]
    pub fn note_sent(&mut self, trigger: Trigger) {
        self.held = 0;
        if trigger == Trigger::Post {
            POSTING.with(|posting| posting.borrow_mut().last_post = sys::clock());
        }
    }
}
