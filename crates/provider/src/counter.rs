//! Counters of operations that have ended.

use std::sync::Arc;
use std::time::Duration;

use crate::domain::State;
use crate::limits::MAX_OBJECTS;
use crate::wake::Alarm;
use crate::{Domain, Error, Result, Waiting};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub successes: u64,
    pub failures: u64,
}

pub(crate) struct Tally {
    counts: Counts,
    /// What the program saw last.
    seen: Counts,
    alarm: Alarm,
    pub users: usize,
}

impl Tally {
    #[inline]
    pub fn count(&mut self, has_failed: bool) {
        let count = if has_failed { &mut self.counts.failures } else { &mut self.counts.successes };
        *count = count.wrapping_add(1);
        self.alarm.ring();
    }
}

pub struct Counter {
    pub(crate) domain: Domain,
    pub(crate) key: usize,
    pub waiting: Arc<Waiting>,
}

impl Counter {
    pub fn new(domain: &Domain, wait_object: u32) -> Result<Self> {
        let (alarm, mut state) = (Alarm::new(wait_object)?, domain.lock());
        Error::room_for("counters in one domain", state.tallies.len() + 1, MAX_OBJECTS)?;
        let waiting = alarm.waiting.clone();
        let key = state.tallies.insert(Tally { counts: Counts::default(), seen: Counts::default(), alarm, users: 0 });
        Ok(Self { domain: domain.clone(), key, waiting })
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
        let tally = &mut state.tallies[self.key];
        *which(&mut tally.seen) = *which(&mut tally.counts);
        *which(&mut tally.seen)
    }

    pub fn change(&self, change: impl FnOnce(&mut Counts)) {
        let tally = &mut self.domain.lock().tallies[self.key];
        change(&mut tally.counts);
        tally.alarm.ring();
    }

    /// Whether the successes reached `threshold` before there was a failure that the program has not read.
    /// `None` if the time ran out.
    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<Option<bool>> {
        let outcome = |state: &mut State| {
            let Tally { counts, seen, .. } = &mut state.tallies[self.key];
            if counts.successes >= threshold {
                Some(true)
            } else {
                (std::mem::replace(&mut seen.failures, counts.failures) < counts.failures).then_some(false)
            }
        };
        self.domain.wait(&self.waiting, timeout, outcome, |state| state.tallies[self.key].alarm.set())
    }

    /// Whether the program may now sleep on the descriptor: nothing has changed since it looked.
    pub fn may_sleep(&self) -> Result<bool> {
        self.waiting.check()?;
        let state = &mut *self.domain.lock();
        state.rest();
        let tally = &mut state.tallies[self.key];
        tally.alarm.set();
        Ok(std::mem::replace(&mut tally.seen, tally.counts) == tally.counts)
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.domain.lock();
        Error::unused("counter", state.tallies[self.key].users, "bindings to endpoints")?;
        state.tallies.remove(self.key);
        Ok(())
    }
}
