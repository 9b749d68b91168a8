//! Decides which calls, requests and connections get an injected fault. `link::inject` and the connection manager carry
//! the decisions out.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use shm::slot_of;
use sys::Unpoisoned;
use wire::cm::RejectReason;
use wire::{Qpn, WcStatus};

use super::{Faults, Rule, call_named};

/// A set of faults, and how far each has counted.
#[derive(Default)]
pub struct Injector {
    pub(crate) faults: Faults,
    turns: Mutex<HashMap<&'static str, u64>>,
    /// When the requests so far have used up their share of the bandwidth.
    busy_until: Mutex<Option<Instant>>,
}

impl Injector {
    pub fn new(faults: Faults) -> Self {
        Self { faults, ..Self::default() }
    }

    fn next<'a, T: Copy + 'a>(
        &self,
        subject: &'static str,
        rules: impl Iterator<Item = &'a Rule<T>>,
    ) -> Option<(u64, T)> {
        let mut rules = rules.peekable();
        rules.peek()?;
        let turn = *self.turns.locked().entry(subject).and_modify(|turn| *turn += 1).or_insert(1);
        rules.find(|rule| rule.turns.contains(&turn)).map(|rule| (turn, rule.effect))
    }

    pub fn fails_calls(&self) -> bool {
        !self.faults.calls.is_empty()
    }

    /// Counts a call of the verb that has this name in C, and fails if its turn has come.
    pub fn call(&self, name: &str) -> Result<(), Injected> {
        let Some(name) = self.fails_calls().then(|| call_named(name)).flatten() else { return Ok(()) };
        let rules = self.faults.calls.iter().filter(|(call, _)| *call == name).map(|(_, rule)| rule);
        self.next(name, rules).map_or(Ok(()), |(turn, errno)| Err(Injected { turn, errno }))
    }

    pub(crate) fn next_request(&self) -> Option<(u64, WcStatus)> {
        self.next("request", self.faults.requests.iter())
    }

    pub(crate) fn next_connect(&self) -> Option<(u64, RejectReason)> {
        self.next("connect", self.faults.connects.iter())
    }

    /// When a request that is posted now may leave.
    pub(crate) fn departure(&self, now: Instant, bytes: u64) -> Instant {
        let Some(rate) = self.faults.bytes_per_second else { return now + self.faults.delay };
        let mut busy_until = self.busy_until.locked();
        let start = busy_until.map_or(now, |then| then.max(now));
        *busy_until.insert(start + Duration::from_secs_f64(bytes as f64 / rate as f64)) + self.faults.delay
    }

    /// Each queue pair has its own, so that its decisions do not depend on how threads take turns. Unlike its number, its
    /// slot is the same in every run.
    pub(crate) fn rng(&self, qpn: Qpn) -> fastrand::Rng {
        fastrand::Rng::with_seed(fastrand::Rng::with_seed(self.faults.seed).u64(..) ^ slot_of(qpn) as u64).fork()
    }
}

/// A call's turn to fail has come.
#[derive(Debug, thiserror::Error)]
#[error("call {turn} fails as --fault asked: {}", std::io::Error::from_raw_os_error(*errno))]
pub struct Injected {
    turn: u64,
    pub errno: i32,
}
