//! Adds the completions that are made in this process.

use std::sync::atomic::Ordering::Relaxed;

use sys::{LockGuard, clock};
use verbs::Completion;
use wire::WcStatus;

use super::{CompletionQueue, Inner};

/// Adds a run of at least one completion, with the queue locked.
#[must_use = "it must be finished"]
pub struct Producer<'a> {
    cq: &'a CompletionQueue,
    inner: LockGuard<'a, Inner>,
    timestamp: u64,
    is_solicited: bool,
}

impl CompletionQueue {
    #[inline(always)]
    pub(crate) fn producer(&self, of_receives: bool) -> Producer<'_> {
        let (timestamp, mut inner) = (if self.options.timestamps { clock() } else { 0 }, self.inner.lock());
        if of_receives {
            // What the same requester has left in its lane is older.
            self.collect(&mut inner);
            self.live.holds_unpolled.value.store(1, Relaxed);
        }
        // From here on a poll waits for the lock, as the program may see a later request's bytes and expect these by then.
        self.is_empty.store(false, Relaxed);
        Producer { cq: self, inner, timestamp, is_solicited: false }
    }

    #[inline(always)]
    pub(crate) fn push(&self, completion: Completion, solicited: bool) {
        let mut producer = self.producer(completion.is_receive());
        producer.push(completion, solicited);
        producer.finish();
    }

    /// What waits in the lanes counts against the size too.
    #[inline(never)]
    fn check_room(&self, inner: &mut Inner) {
        self.collect(inner);
        if inner.entries.len() > inner.size as usize {
            self.overflow(inner);
        }
        self.set_room(inner.size.saturating_sub(inner.entries.len() as u32));
    }
}

impl Producer<'_> {
    #[inline(always)]
    pub fn push(&mut self, completion: Completion, solicited: bool) {
        if !self.inner.overrun {
            self.is_solicited |= solicited || completion.status != WcStatus::Success;
            *self.inner.entries.add() = Completion { timestamp: self.timestamp, ..completion };
        }
    }

    /// Lets polls find them, and raises the event that is due.
    #[inline(always)]
    pub fn finish(self) {
        let Self { cq, mut inner, is_solicited, .. } = self;
        if inner.overrun {
            return;
        }
        if inner.entries.len() * 2 > inner.size as usize {
            cq.check_room(&mut inner);
        }
        drop(inner);
        if cq.options.channel.is_some() && cq.live.events.disarm(is_solicited) {
            cq.raise_event();
        }
    }
}
