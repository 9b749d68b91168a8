//! Turns a completion's timestamp into the time of day.
//!
//! The two clocks differ by a constant until somebody sets the time. Measuring it anew for each completion would add the jitter
//! of the measurement, and later completions could then seem earlier.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

/// A change of the difference by more than this many nanoseconds means that the time has been set.
const TOLERANCE: u64 = 1_000_000;

/// The least and the most that the time of day can be ahead of the monotonic clock.
fn measure() -> (u64, u64) {
    let before = engine::clock();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    (now.saturating_sub(engine::clock()), now.saturating_sub(before))
}

pub(super) fn time_of_day(timestamp: u64) -> u64 {
    static AHEAD: AtomicU64 = AtomicU64::new(0);
    loop {
        let (known, (least, most)) = (AHEAD.load(Relaxed), measure());
        if (least.saturating_sub(TOLERANCE)..=most + TOLERANCE).contains(&known) {
            return timestamp + known;
        } else if most - least < TOLERANCE {
            let _ = AHEAD.compare_exchange(known, least.midpoint(most), Relaxed, Relaxed);
        }
    }
}
