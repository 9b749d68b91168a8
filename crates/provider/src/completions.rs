//! Completion queues. Failures keep their place among the other entries, so none is seen before an earlier success.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::domain::State;
use crate::flags::ADDR_NOTAVAIL;
use crate::limits::{MAX_OBJECTS, MIN_COMPLETIONS};
use crate::wait_object::Notifier;
use crate::{Domain, Error, Fault, Result, WaitObject};

/// A completion, with the fields of every entry format.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub length: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: u64,
    /// The bytes of a message that did not fit.
    pub overflow: u32,
    pub fault: Option<Fault>,
}

impl Entry {
    #[inline(always)]
    pub(crate) fn new(context: usize, flags: u64) -> Self {
        Self { context, flags, length: 0, buffer: 0, data: 0, tag: 0, source: ADDR_NOTAVAIL, overflow: 0, fault: None }
    }
}

pub(crate) struct Queue {
    entries: VecDeque<Entry>,
    size: usize,
    notifier: Notifier,
    is_signalled: bool,
    pub users: usize,
}

impl Queue {
    /// The queue never overflows. Operations in progress always get their entry, and new ones get `FI_EAGAIN` while it
    /// is full.
    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
        self.notifier.notify();
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.entries.len() >= self.size
    }
}

pub struct CompletionQueue {
    pub(crate) domain: Domain,
    pub(crate) key: usize,
    pub wait_object: Arc<WaitObject>,
}

impl CompletionQueue {
    pub fn new(domain: &Domain, size: usize, wait_kind: u32) -> Result<Self> {
        let (notifier, mut state) = (Notifier::new(wait_kind)?, domain.lock());
        Error::room_for("completion queues in one domain", state.queues.len() + 1, MAX_OBJECTS)?;
        let (wait_object, entries) = (notifier.wait_object.clone(), VecDeque::with_capacity(32));
        let queue = Queue { entries, size: size.max(MIN_COMPLETIONS), notifier, is_signalled: false, users: 0 };
        Ok(Self { domain: domain.clone(), key: state.queues.insert(queue), wait_object })
    }

    /// Hands over up to `most` successes, oldest first. `None` if a failure comes first.
    #[inline(always)]
    pub fn read(&self, most: usize, mut take: impl FnMut(usize, &Entry)) -> Option<usize> {
        let state = &mut *self.domain.lock_to_poll();
        if state.queues[self.key].entries.len() < most.max(1) {
            state.progress();
        }
        let (entries, mut count) = (&mut state.queues[self.key].entries, 0);
        while let Some(entry) = entries.front() {
            if entry.fault.is_some() {
                return (count != 0).then_some(count);
            } else if count == most {
                break;
            }
            take(count, entry);
            entries.pop_front();
            count += 1;
        }
        Some(count)
    }

    pub fn read_failure(&self) -> Option<Entry> {
        let state = &mut *self.domain.lock_to_poll();
        state.progress();
        let entries = &mut state.queues[self.key].entries;
        entries.remove(entries.iter().position(|entry| entry.fault.is_some())?)
    }

    /// Waits for `threshold` entries or a failure. False if the time ran out or the queue was signalled.
    pub fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<bool> {
        let outcome = |state: &mut State| {
            let queue = &mut state.queues[self.key];
            if queue.entries.len() >= threshold || queue.entries.iter().any(|entry| entry.fault.is_some()) {
                Some(true)
            } else {
                std::mem::take(&mut queue.is_signalled).then_some(false)
            }
        };
        let found =
            self.domain.wait(&self.wait_object, timeout, outcome, |state| state.queues[self.key].notifier.arm())?;
        Ok(found.unwrap_or(false))
    }

    /// Whether the program may now sleep on the descriptor.
    pub fn may_sleep(&self) -> Result<bool> {
        self.wait_object.check()?;
        let state = &mut *self.domain.lock();
        state.drain_and_arm();
        let queue = &mut state.queues[self.key];
        let is_quiet = queue.entries.is_empty() && !std::mem::take(&mut queue.is_signalled);
        if is_quiet {
            queue.notifier.arm();
        }
        Ok(is_quiet)
    }

    /// Ends one wait: one that is under way, or else the next.
    pub fn signal(&self) -> Result<()> {
        self.wait_object.check()?;
        let queue = &mut self.domain.lock().queues[self.key];
        queue.is_signalled = true;
        queue.notifier.notify();
        Ok(())
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.domain.lock();
        Error::unused("completion queue", state.queues[self.key].users, "sides of endpoints")?;
        state.queues.remove(self.key);
        Ok(())
    }
}
