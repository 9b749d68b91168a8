//! A domain's progress thread. It handles connection events, and makes progress whenever the program does not.
//!
//! While the program polls, the thread would only compete with it for the lock, so it wakes less and less often. Once
//! the program has stopped polling, the thread arms the engine's completion queue and sleeps until something arrives.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use engine::{EventFd, cm};
use rustix::event::{PollFd, PollFlags};
use sys::JoinHandle;

use crate::Result;
use crate::domain::Shared;

const MIN_INTERVAL: Duration = Duration::from_millis(1);
const MAX_INTERVAL: Duration = Duration::from_millis(8);

/// A background thread that belongs to an object, and is joined when the program closes that object.
#[derive(Default)]
pub struct Thread(Mutex<Option<JoinHandle>>);

impl Thread {
    fn handle(&self) -> MutexGuard<'_, Option<JoinHandle>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `run_once` until it returns false. The eventfds that the thread sleeps on are made non-blocking first.
    pub fn start(&self, bells: &[&EventFd], mut run_once: impl FnMut() -> bool + Send + 'static) -> Result<()> {
        bells.iter().try_for_each(|bell| bell.set_nonblocking())?;
        let run = move || {
            while catch_unwind(AssertUnwindSafe(&mut run_once)).unwrap_or_else(|_| {
                std::thread::sleep(MAX_INTERVAL);
                true
            }) {}
        };
        let handle = sys::spawn_thread("softfabric-ofi", run).map_err(engine::Error::system("start a thread"))?;
        *self.handle() = Some(handle);
        Ok(())
    }

    pub fn has_started(&self) -> bool {
        self.handle().is_some()
    }

    /// Closing the object must wait for its thread. An exiting thread releases its stack with `madvise`, and MPI
    /// libraries hook that call with code that they unload straight after the close.
    pub fn join(&self) {
        let handle = self.handle().take();
        let _ = handle.map(JoinHandle::join);
    }
}

/// Sleeps until one of the eventfds is readable or the timeout passes. Consumes one count from each readable eventfd,
/// and returns which those were.
pub fn sleep<const N: usize>(bells: [&EventFd; N], timeout: Option<Duration>) -> [bool; N] {
    let mut polled = bells.map(|bell| PollFd::new(bell, PollFlags::IN));
    let _ = rustix::event::poll(&mut polled, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
    std::array::from_fn(|index| !polled[index].revents().is_empty() && bells[index].try_read())
}

struct ProgressThread {
    shared: Arc<Shared>,
    cm: cm::Channel,
    channel: Arc<engine::Channel>,
    interval: Option<Duration>,
}

pub fn start(shared: &Arc<Shared>) -> Result<()> {
    let (cm, channel) = {
        let device = &shared.state.lock().device;
        (device.cm.clone(), device.channel.clone())
    };
    let mut progress = ProgressThread {
        shared: shared.clone(),
        cm: cm.clone(),
        channel: channel.clone(),
        interval: Some(MIN_INTERVAL),
    };
    shared.thread.start(&[&shared.signals.wakeup, &cm.fd, &channel.fd], move || progress.run_once())
}

impl ProgressThread {
    /// Returns whether the domain is still open.
    fn run_once(&mut self) -> bool {
        let signals = &self.shared.signals;
        let [is_woken, has_cm_event, has_cq_event] =
            sleep([&signals.wakeup, &self.cm.fd, &self.channel.fd], self.interval);
        if has_cq_event && let Some(cq) = self.channel.take_event() {
            cq.acknowledge_events(1);
        }
        if signals.polled.swap(false, Relaxed) && !is_woken && !has_cm_event {
            self.interval = Some(self.interval.map_or(MIN_INTERVAL, |interval| (2 * interval).min(MAX_INTERVAL)));
            return true;
        }
        signals.wants_lock.store(true, Relaxed);
        let state = &mut *self.shared.state.lock();
        signals.wants_lock.store(false, Relaxed);
        if state.device.implicit_region.is_none() {
            return false;
        }
        // Take the event under the lock. Otherwise its connection could be removed, and the key in its token reused.
        if has_cm_event && let Some(event) = self.cm.take() {
            state.handle_cm_event(event);
        }
        state.drain_and_arm();
        self.interval = (!state.closing.is_empty()).then_some(MAX_INTERVAL);
        true
    }
}
