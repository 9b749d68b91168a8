//! The thread that does what a card would do unasked: it retries requests on their timers, acts on what peers have
//! signalled, and helps with their large copies. It sleeps for as long as there is none of that.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::device::Device;

pub fn run(device: &Device) -> ! {
    loop {
        // The thread also holds the process's sign of life, so it must outlast a bug.
        let timeout = catch_unwind(AssertUnwindSafe(|| attend(device))).unwrap_or(Some(Duration::from_secs(1)));
        if timeout != Some(Duration::ZERO) {
            device.arena().live.doorbell.wait(timeout);
        }
    }
}

/// Returns how soon to come back.
fn attend(device: &Device) -> Option<Duration> {
    let live = &device.arena().live;
    live.signalled_qps.drain().filter_map(|slot| device.qps.get(slot)).for_each(|qp| qp.heed_signals());
    live.signalled_srqs.drain().filter_map(|slot| device.srqs.get(slot)).for_each(|srq| srq.heed_signals());
    live.signalled_cqs.drain().filter_map(|slot| device.cqs.get(slot)).for_each(|cq| cq.heed_signals());

    let mut watched = std::mem::take(&mut *device.watched.lock());
    let mut soonest = None;
    watched.retain(|qp| {
        qp.retry_on_timer().inspect(|&pause| soonest = Some(pause.min(soonest.unwrap_or(pause)))).is_some()
    });
    let mut current = device.watched.lock();
    watched.append(&mut current);
    *current = watched;
    drop(current);
    if device.help_with_stream() { Some(Duration::ZERO) } else { soonest }
}
