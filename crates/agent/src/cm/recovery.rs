//! Tells when the survivors of an earlier agent have all said what they hold.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::{Fabric, MAX_PROCESSES};

/// A stopped process never answers, and must not hold up the others for good.
const PATIENCE: Duration = Duration::from_secs(3);
/// How often to look whether the missing have ended.
const INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct RollCall {
    pub fabric: Fabric,
    pub present: HashSet<usize>,
    /// Looking for them takes milliseconds, so it begins only when somebody needs the connection manager.
    search: Option<Search>,
}

struct Search {
    missing: Vec<usize>,
    next_look: Instant,
    deadline: Instant,
}

impl RollCall {
    pub fn is_complete(&mut self, now: Instant) -> bool {
        let begin = || Search { missing: (1..MAX_PROCESSES - 1).collect(), next_look: now, deadline: now + PATIENCE };
        let search = self.search.get_or_insert_with(begin);
        search.missing.retain(|number| !self.present.contains(number));
        if now >= search.next_look {
            search.missing.retain(|&number| !self.fabric.is_number_free(number));
            search.next_look = now + INTERVAL;
        }
        search.missing.is_empty() || now >= search.deadline
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.search.as_ref().map(|search| search.next_look)
    }
}
