//! Adds the completions that are made in this process.

use std::sync::atomic::Ordering::Relaxed;

use shm::{Place, RecvCompletion};
use sys::{LockGuard, clock};
use verbs::Completion;
use wire::WcStatus;

use super::{CompletionQueue, Inner};

/// Adds a run of completions, with the queue locked.
#[must_use = "it must be finished"]
pub struct Producer<'a> {
    cq: &'a CompletionQueue,
    inner: LockGuard<'a, Inner>,
    timestamp: u64,
    is_solicited: bool,
    is_unused: bool,
}

impl CompletionQueue {
    #[inline(always)]
    pub(crate) fn producer(&self, of_receives: bool) -> Producer<'_> {
        let timestamp = if self.options.timestamps { clock() } else { 0 };
        let mut producer =
            Producer { cq: self, inner: self.inner.lock(), timestamp, is_solicited: false, is_unused: true };
        if of_receives {
            producer.expect_receive();
        }
        // From here on a poll waits for the lock, as the program may see a later request's bytes and expect these by then.
        self.is_empty.store(false, Relaxed);
        producer
    }

    #[inline(always)]
    pub(crate) fn push(&self, completion: Completion, solicited: bool) {
        let mut producer = self.producer(completion.is_receive());
        producer.push(completion, solicited);
        producer.finish();
    }

    #[inline(always)]
    pub(super) fn completion_of(&self, id: u64, received: &RecvCompletion) -> Completion {
        let mut completion = received.completion(id);
        self.process.set_origin(&mut completion);
        completion
    }

    /// What waits in the lanes counts against the size too.
    #[inline(never)]
    pub(super) fn check_room(&self, inner: &mut Inner) {
        self.collect(inner);
        if inner.entries.len() > inner.size as usize {
            self.overflow(inner);
        }
        self.set_room(inner.size.saturating_sub(inner.entries.len() as u32));
    }
}

impl Producer<'_> {
    /// Comes before each receive's completion, since what the same requester has left in its lane is older.
    #[inline(always)]
    pub fn expect_receive(&mut self) {
        self.cq.collect(&mut self.inner);
        self.cq.live.holds_unpolled.value.store(1, Relaxed);
        self.cq.is_empty.store(false, Relaxed);
    }

    #[inline(always)]
    fn note(&mut self, status: WcStatus, solicited: bool) {
        self.is_unused = false;
        self.is_solicited |= solicited || status != WcStatus::Success;
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion, solicited: bool) {
        if !self.inner.overrun {
            self.note(completion.status, solicited);
            *self.inner.entries.add() = Completion { timestamp: self.timestamp, ..completion };
        }
    }

    #[inline(always)]
    pub fn push_receive(&mut self, id: u64, received: &RecvCompletion, solicited: bool) {
        self.push(self.cq.completion_of(id, received), solicited);
    }

    /// For a receive of an ordered queue, whose slot is freed when its turn has come.
    #[inline(always)]
    pub fn push_in_order(&mut self, place: Place, received: &RecvCompletion, solicited: bool) {
        if !self.inner.overrun {
            self.note(received.status, solicited);
        }
        self.cq.add_arrival(&mut self.inner, place, &RecvCompletion { timestamp: self.timestamp, ..*received });
    }

    /// Lets polls find them, and raises the event that is due.
    #[inline(always)]
    pub fn finish(self) {
        let Self { cq, mut inner, is_solicited, is_unused, .. } = self;
        if is_unused {
            return cq.note_taken(&inner);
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
