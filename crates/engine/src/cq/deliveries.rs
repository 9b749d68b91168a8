//! Keeps a reply from passing the completion of a request that one of our threads delivers itself.
//!
//! On a card the ACK comes before the reply. Here the target may answer as soon as the request has landed, and the thread
//! can lose its core before it has made the completion. So another thread that finds a message first lets it finish.

use std::sync::atomic::{AtomicU32, Ordering::*};
use std::time::{Duration, Instant};

/// A thread that takes longer is waiting for something else, such as an agent that is stopped.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// How many threads are about to complete a request that its target may have seen.
#[derive(Default)]
pub struct Deliveries(AtomicU32);

impl Deliveries {
    pub fn begin(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn end(&self) {
        // A wait may have given it up.
        let _ = self.0.fetch_update(Release, Relaxed, |count| count.checked_sub(1));
    }

    #[inline(always)]
    pub fn are_under_way(&self) -> bool {
        self.0.load(Acquire) != 0
    }

    #[inline(always)]
    pub fn wait(&self) {
        let (mut since, mut backoff) = (None, sys::Backoff::default());
        while self.are_under_way() {
            if since.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT {
                self.0.store(0, Relaxed);
            }
            backoff.wait();
        }
    }
}
