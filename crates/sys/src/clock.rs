//! The clock of completion timestamps.

use rustix::time::ClockId;

/// Nanoseconds on a monotonic clock that all processes of a host share.
#[inline]
pub fn clock() -> u64 {
    let now = rustix::time::clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
