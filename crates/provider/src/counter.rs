//! Counters of completed operations.

use std::sync::Arc;
use std::time::Duration;

use crate::domain::State;
use crate::limits::MAX_OBJECTS;
use crate::wait_object::Notifier;
use crate::{Domain, Error, Result, WaitObject};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub successes: u64,
    pub failures: u64,
}

pub(crate) struct CounterState {
    counts: Counts,
    /// What the program saw last.
    seen: Counts,
    notifier: Notifier,
    pub users: usize,
}

impl CounterState {
    #[inline]
    pub fn count(&mut self, has_failed: bool) {
        let count = if has_failed { &mut self.counts.failures } else { &mut self.counts.successes };
        *count = count.wrapping_add(1);
        self.notifier.notify();
    }
}

pub struct Counter {
    pub(crate) domain: Domain,
    pub(crate) key: usize,
    pub wait_object: Arc<WaitObject>,
}

impl Counter {
    pub fn new(domain: &Domain, wait_kind: u32) -> Result<Self> {
        let (notifier, mut state) = (Notifier::new(wait_kind)?, domain.lock());
        Error::room_for("counters in one domain", state.counters.len() + 1, MAX_OBJECTS)?;
        let wait_object = notifier.wait_object.clone();
        let key = state.counters.insert(CounterState {
            counts: Counts::default(),
            seen: Counts::default(),
            notifier,
            users: 0,
        });
        Ok(Self { domain: domain.clone(), key, wait_object })
    }

    pub fn successes(&self) -> u64 {
        self.read(|counts| &mut counts.successes)
    }

    pub fn failures(&self) -> u64 {
        self.read(|counts| &mut counts.failures)
    }

    fn read(&self, which: impl Fn(&mut Counts) -> &mut u64) -> u64 {
        let state = &mut *self.domain.lock_to_poll();
        state.progress();
        let counter = &mut state.counters[self.key];
        *which(&mut counter.seen) = *which(&mut counter.counts);
        *which(&mut counter.seen)
    }

    pub fn change(&self, change: impl FnOnce(&mut Counts)) {
        let counter = &mut self.domain.lock().counters[self.key];
        change(&mut counter.counts);
        counter.notifier.notify();
    }

    /// Whether the successes reached `threshold` before there was a failure that the program has not read.
    /// `None` if the time ran out.
    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<Option<bool>> {
        let outcome = |state: &mut State| {
            let CounterState { counts, seen, .. } = &mut state.counters[self.key];
            if counts.successes >= threshold {
                Some(true)
            } else {
                (std::mem::replace(&mut seen.failures, counts.failures) < counts.failures).then_some(false)
            }
        };
        self.domain.wait(&self.wait_object, timeout, outcome, |state| state.counters[self.key].notifier.arm())
    }

    /// Whether the program may now sleep on the descriptor: nothing has changed since it looked.
    pub fn may_sleep(&self) -> Result<bool> {
        self.wait_object.check()?;
        let state = &mut *self.domain.lock();
        state.drain_and_arm();
        let counter = &mut state.counters[self.key];
        counter.notifier.arm();
        Ok(std::mem::replace(&mut counter.seen, counter.counts) == counter.counts)
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.domain.lock();
        Error::unused("counter", state.counters[self.key].users, "bindings to endpoints or regions")?;
        state.counters.remove(self.key);
        Ok(())
    }
}
