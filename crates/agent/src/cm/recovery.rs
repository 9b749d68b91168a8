//! Recovery after an agent has died: waits until each process of the earlier agent has restored its state or ended.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::{Fabric, MAX_PROCESSES};

/// A stopped process never answers, and must not hold up the others for good.
const TIMEOUT: Duration = Duration::from_secs(3);
/// How often to check whether the missing processes have ended.
const INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Recovery {
    pub fabric: Fabric,
    pub restored: HashSet<usize>,
    /// Probing every process number takes milliseconds, so it starts only when the connection manager is first needed.
    search: Option<Search>,
}

struct Search {
    missing: Vec<usize>,
    next_check: Instant,
    deadline: Instant,
}

impl Recovery {
    pub fn is_complete(&mut self, now: Instant) -> bool {
        let begin = || Search { missing: (1..MAX_PROCESSES - 1).collect(), next_check: now, deadline: now + TIMEOUT };
        let search = self.search.get_or_insert_with(begin);
        search.missing.retain(|number| !self.restored.contains(number));
        if now >= search.next_check {
            search.missing.retain(|&number| !self.fabric.is_number_free(number));
            search.next_check = now + INTERVAL;
        }
        search.missing.is_empty() || now >= search.deadline
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.search.as_ref().map(|search| search.next_check)
    }
}
