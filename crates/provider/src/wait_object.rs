//! How a thread sleeps until a queue or a counter changes.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use engine::Bell;

use crate::flags::{WAIT_FD, WAIT_NONE, WAIT_UNSPEC, WAIT_YIELD};
use crate::{Error, Result};

/// The wait object of a completion queue, an event queue or a counter.
pub struct WaitObject {
    /// `enum fi_wait_obj`.
    pub kind: u32,
    bell: Option<Bell>,
    /// Counts the notifications. Each sleeper waits for it to change, so none can consume another's wake-up.
    generation: Mutex<u64>,
    changed: Condvar,
}

impl WaitObject {
    /// Present with `FI_WAIT_FD`.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.bell.as_ref().map(AsFd::as_fd)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.kind == WAIT_NONE {
            Err(Error::rule("the object was opened with FI_WAIT_NONE, so it cannot be waited for"))
        } else {
            Ok(())
        }
    }

    fn generation(&self) -> MutexGuard<'_, u64> {
        self.generation.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Repeats `attempt`, sleeping between tries. When it finds nothing, it must arm the [`Notifier`]. Returns `None` on
    /// timeout.
    pub(crate) fn until<T>(&self, timeout: Option<Duration>, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        loop {
            let seen = *self.generation();
            if let Some(found) = attempt() {
                return Some(found);
            }
            let is_unchanged = |generation: &mut u64| *generation == seen;
            match timeout {
                Some(timeout) => drop(self.changed.wait_timeout_while(
                    self.generation(),
                    timeout.checked_sub(start.elapsed())?,
                    is_unchanged,
                )),
                None => drop(self.changed.wait_while(self.generation(), is_unchanged)),
            }
        }
    }
}

/// The producer's side of a [`WaitObject`], kept under the object's lock. It costs nothing while nobody sleeps.
pub(crate) struct Notifier {
    pub wait_object: Arc<WaitObject>,
    is_armed: bool,
}

impl Notifier {
    pub fn new(kind: u32) -> Result<Self> {
        let bell = match kind {
            WAIT_NONE | WAIT_UNSPEC | WAIT_YIELD => None,
            WAIT_FD => Some(Bell::new()?),
            _ => return Err(Error::Unsupported("wait sets, FI_WAIT_POLLFD or FI_WAIT_MUTEX_COND: use FI_WAIT_FD")),
        };
        bell.iter().try_for_each(Bell::never_block)?;
        let is_armed = bell.is_some();
        Ok(Self {
            wait_object: Arc::new(WaitObject { kind, bell, generation: Mutex::new(0), changed: Condvar::new() }),
            is_armed,
        })
    }

    pub fn arm(&mut self) {
        if !std::mem::replace(&mut self.is_armed, true) {
            self.wait_object.bell.as_ref().map(Bell::take_ring);
        }
    }

    #[inline(always)]
    pub fn notify(&mut self) {
        if self.is_armed {
            self.notify_waiters();
        }
    }

    #[cold]
    fn notify_waiters(&mut self) {
        self.is_armed = false;
        *self.wait_object.generation() += 1;
        self.wait_object.changed.notify_all();
        self.wait_object.bell.iter().for_each(|bell| bell.ring(1));
    }
}
