//! A domain's thread. It makes and ends connections, and makes progress whenever the program does not.
//!
//! It would only compete with a program that polls, so it then looks in less and less often. Once the program has
//! stopped, it arms the engine's queue and sleeps until something arrives.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use engine::{Bell, cm};
use rustix::event::{PollFd, PollFlags};

use crate::Result;
use crate::domain::Shared;

const FIRST_TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(8);

/// The thread of an object that the program closes.
#[derive(Default)]
pub struct Thread(Mutex<Option<JoinHandle<()>>>);

impl Thread {
    fn handle(&self) -> MutexGuard<'_, Option<JoinHandle<()>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `turn` until it returns false. The bells that it sleeps on are made not to block.
    pub fn start(&self, bells: &[&Bell], mut turn: impl FnMut() -> bool + Send + 'static) -> Result<()> {
        bells.iter().try_for_each(|bell| bell.never_block())?;
        let run = move || {
            while catch_unwind(AssertUnwindSafe(&mut turn)).unwrap_or_else(|_| {
                std::thread::sleep(LONGEST_TICK);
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

    /// A close must wait for this. A thread that ends gives its stack back through `madvise`, which MPI libraries hook
    /// with code that they unload straight after the close.
    pub fn join(&self) {
        let handle = self.handle().take();
        let _ = handle.map(JoinHandle::join);
    }
}

/// Sleeps until a bell rings or the time runs out, and takes one ring from each that has one.
pub fn sleep<const N: usize>(bells: [&Bell; N], timeout: Option<Duration>) -> [bool; N] {
    let mut polled = bells.map(|bell| PollFd::new(bell, PollFlags::IN));
    let _ = rustix::event::poll(&mut polled, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
    std::array::from_fn(|index| !polled[index].revents().is_empty() && bells[index].take_ring())
}

struct Attendant {
    shared: Arc<Shared>,
    cm: cm::Channel,
    channel: Arc<engine::Channel>,
    tick: Option<Duration>,
}

pub fn start(shared: &Arc<Shared>) -> Result<()> {
    let (cm, channel) = {
        let device = &shared.state.lock().device;
        (device.cm.clone(), device.channel.clone())
    };
    let mut attendant =
        Attendant { shared: shared.clone(), cm: cm.clone(), channel: channel.clone(), tick: Some(FIRST_TICK) };
    shared.thread.start(&[&shared.signs.call, &cm.bell, &channel.bell], move || attendant.turn())
}

impl Attendant {
    /// Returns whether the domain is still open.
    fn turn(&mut self) -> bool {
        let signs = &self.shared.signs;
        let [is_called, has_news, has_fired] = sleep([&signs.call, &self.cm.bell, &self.channel.bell], self.tick);
        if has_fired && let Some(cq) = self.channel.take_event() {
            cq.acknowledge_events(1);
        }
        if signs.polled.swap(false, Relaxed) && !is_called && !has_news {
            self.tick = Some(self.tick.map_or(FIRST_TICK, |tick| (2 * tick).min(LONGEST_TICK)));
            return true;
        }
        signs.wants_lock.store(true, Relaxed);
        let state = &mut *self.shared.state.lock();
        signs.wants_lock.store(false, Relaxed);
        if state.device.everything.is_none() {
            return false;
        }
        // Taken under the lock, so that its token still names what it did.
        if has_news && let Some(event) = self.cm.take() {
            state.hear(event);
        }
        state.rest();
        self.tick = (!state.doomed.is_empty()).then_some(LONGEST_TICK);
        true
    }
}
