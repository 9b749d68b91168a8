//! Faults of a port or a device that come and go at set times.

use std::time::{Duration, Instant};

use agent::{Command, Outage};

/// When a fault begins, and when it ends if it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Period {
    pub from: Duration,
    pub until: Option<Duration>,
}

impl Period {
    /// The fault and its undoing, each with its time.
    pub fn steps<T>(self, fault: T, undoing: Option<T>) -> impl Iterator<Item = (Duration, T)> {
        [(self.from, fault)].into_iter().chain(self.until.zip(undoing))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// What the times count from. Without it they count from the opening of the device.
    pub start: Option<Instant>,
    /// Soonest first.
    pub steps: Vec<(Duration, Command)>,
}

impl Schedule {
    pub fn add(&mut self, period: Period, fault: Command) {
        self.steps.extend(period.steps(fault, fault.undoing()));
        self.steps.sort_by_key(|&(time, _)| time);
    }

    /// Applies the steps that lie in the past, and returns the others with their moments.
    pub fn catch_up(&self, outage: &mut Outage) -> Vec<(Instant, Command)> {
        let now = Instant::now();
        let steps = self.steps.iter().map(|&(time, step)| (self.start.unwrap_or(now) + time, step));
        let (past, future): (Vec<_>, _) = steps.partition(|&(moment, _)| moment <= now);
        past.into_iter().for_each(|(_, step)| outage.apply(step));
        future
    }
}
