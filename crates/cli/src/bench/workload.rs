//! What is measured.

use std::fmt;

use serde::{Deserialize, Serialize};

pub const SMALL: u32 = 8;
pub const LARGE: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Verb {
    pub const ALL: [Self; 5] = [Self::Send, Self::Write, Self::Read, Self::FetchAdd, Self::CompareSwap];

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    pub fn name(self) -> &'static str {
        ["send", "write", "read", "fetch-add", "compare-swap"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Metric {
    Latency,
    Rate,
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    pub verb: Verb,
    pub metric: Metric,
}

impl Workload {
    pub fn all() -> Vec<Self> {
        let of = |verb| [Metric::Latency, Metric::Rate, Metric::Bandwidth].map(|metric| Self { verb, metric });
        Verb::ALL.into_iter().flat_map(of).filter(|each| !each.verb.is_atomic() || each.size() == SMALL).collect()
    }

    pub fn size(self) -> u32 {
        if self.metric == Metric::Bandwidth { LARGE } else { SMALL }
    }

    /// Only the target sees a send or a write arrive, so it answers, and the latency is half the round trip.
    pub fn is_ping_pong(self) -> bool {
        self.metric == Metric::Latency && matches!(self.verb, Verb::Send | Verb::Write)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb.name(), ["latency", "message rate", "bandwidth"][self.metric as usize])
    }
}
