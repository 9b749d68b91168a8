//! The lines on stderr that say why something failed.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use sys::{PerProcess, Unpoisoned};
use wire::{Code, WcStatus};

/// Each topic may write this many lines at once, and then one per [`REFILL`].
const BURST: u32 = 20;
const REFILL: Duration = Duration::from_secs(1);

static LAST: PerProcess<Mutex<Option<String>>> = PerProcess::new();

struct RateLimit {
    lines: u32,
    counted_at: Instant,
    withheld: u64,
    /// The topic's latest reason, and how many times in a row it has been given.
    latest: (String, u64),
}

impl RateLimit {
    fn new(now: Instant) -> Self {
        Self { lines: BURST, counted_at: now, withheld: 0, latest: Default::default() }
    }

    /// What follows the line, if it is to be written. One that repeats is written the 1st, 10th, 100th time and so on.
    fn admit(&mut self, reason: &str, now: Instant) -> Option<String> {
        if self.latest.0 == reason {
            self.latest.1 += 1;
            let times = self.latest.1;
            return (10_u64.pow(times.ilog10()) == times).then(|| format!(" ({times} times in a row)"));
        }
        let withheld = self.spend(now)?;
        self.latest = (reason.to_owned(), 1);
        Some(if withheld == 0 { String::new() } else { format!(" ({withheld} more lines withheld)") })
    }

    /// If a line may be written now, how many were withheld before it.
    fn spend(&mut self, now: Instant) -> Option<u64> {
        let earned =
            (now.saturating_duration_since(self.counted_at).as_nanos() / REFILL.as_nanos()).min(BURST.into()) as u32;
        if earned > 0 {
            (self.lines, self.counted_at) = ((self.lines + earned).min(BURST), now);
        }
        if self.lines == 0 {
            self.withheld += 1;
            return None;
        }
        self.lines -= 1;
        Some(std::mem::take(&mut self.withheld))
    }
}

/// Writes `softfabric: TOPIC: REASON`. The topic is a call's or a status's name; a flood on one hides no other.
#[cold]
pub fn report(topic: &'static str, reason: impl Display) {
    static QUIET: LazyLock<bool> = LazyLock::new(|| crate::settings::is_set("SOFTFABRIC_QUIET"));
    static LIMITS: PerProcess<Mutex<HashMap<&str, RateLimit>>> = PerProcess::new();
    let (now, line) = (Instant::now(), format!("{topic}: {reason}"));
    let more = LIMITS.get().locked().entry(topic).or_insert_with(|| RateLimit::new(now)).admit(&line, now);
    if let Some(more) = more.filter(|_| !*QUIET) {
        write(&line, more);
    }
    let mut last = LAST.get().locked();
    // A flush follows from an earlier error, which says more.
    if last.is_none() || topic != WcStatus::Flushed.name() {
        *last = Some(line);
    }
}

/// For what a correct program brings about on purpose: a refusal that it uses as a probe, or a flush that it asked for. The
/// line is written only under `--trace`, and `status` shows it unless the process has had a real failure.
#[cold]
pub fn note(topic: &'static str, reason: impl Display) {
    static TRACES: LazyLock<bool> = LazyLock::new(|| crate::settings::is_set("SOFTFABRIC_TRACE"));
    if *TRACES {
        report(topic, reason);
    } else {
        LAST.get().locked().get_or_insert_with(|| format!("{topic}: {reason}"));
    }
}

/// Writes a line and what follows it, whatever the limit and `--quiet`.
pub fn report_always(line: String, more: impl Display) {
    sys::uncancellable(|| write(&line, more));
    *LAST.get().locked() = Some(line);
}

/// One write, so that lines of several processes do not mix.
fn write(line: &str, more: impl Display) {
    let _ = rustix::io::write(std::io::stderr(), format!("softfabric: {line}{more}\n").as_bytes());
}

/// This process's latest line, even if `--quiet` kept it from stderr.
pub fn last() -> Option<String> {
    LAST.get().locked().clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_line_is_written_once_and_then_counted() {
        let now = Instant::now();
        let mut limit = RateLimit::new(now);
        let written: Vec<_> = (0..500).filter_map(|_| limit.admit("same", now)).collect();
        assert_eq!(written, ["", " (10 times in a row)", " (100 times in a row)"]);
        assert_eq!(limit.admit("another", now).as_deref(), Some(""));
    }

    #[test]
    fn a_flood_is_cut_and_then_counted() {
        let start = Instant::now();
        let mut limit = RateLimit::new(start);
        assert_eq!((0..100).filter_map(|_| limit.spend(start)).count(), BURST as usize);
        assert_eq!(limit.spend(start + REFILL), Some(100 - u64::from(BURST)));
        assert_eq!(limit.spend(start + REFILL), None);
    }
}
