//! How a thread sleeps until a queue or a counter changes.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use engine::Bell;

use crate::flags::{WAIT_FD, WAIT_NONE, WAIT_UNSPEC, WAIT_YIELD};
use crate::{Error, Result};

/// An object's wait object.
pub struct Waiting {
    /// `enum fi_wait_obj`.
    pub kind: u32,
    bell: Option<Bell>,
    /// Counts the rings, so that one sleeper cannot take another's.
    round: Mutex<u64>,
    changed: Condvar,
}

impl Waiting {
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

    fn round(&self) -> MutexGuard<'_, u64> {
        self.round.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Repeats `attempt`, which sets the [`Alarm`] when it finds nothing. `None` once the time has run out.
    pub(crate) fn until<T>(&self, timeout: Option<Duration>, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        loop {
            let seen = *self.round();
            if let Some(found) = attempt() {
                return Some(found);
            }
            let is_unrung = |round: &mut u64| *round == seen;
            match timeout {
                Some(timeout) => drop(self.changed.wait_timeout_while(
                    self.round(),
                    timeout.checked_sub(start.elapsed())?,
                    is_unrung,
                )),
                None => drop(self.changed.wait_while(self.round(), is_unrung)),
            }
        }
    }
}

/// The producer's side of a [`Waiting`], kept under the object's lock. It costs nothing while nobody sleeps.
pub(crate) struct Alarm {
    pub waiting: Arc<Waiting>,
    is_set: bool,
}

impl Alarm {
    pub fn new(kind: u32) -> Result<Self> {
        let bell = match kind {
            WAIT_NONE | WAIT_UNSPEC | WAIT_YIELD => None,
            WAIT_FD => Some(Bell::new()?),
            _ => return Err(Error::Absent("wait sets, FI_WAIT_POLLFD or FI_WAIT_MUTEX_COND: use FI_WAIT_FD")),
        };
        bell.iter().try_for_each(Bell::never_block)?;
        let is_set = bell.is_some();
        Ok(Self { waiting: Arc::new(Waiting { kind, bell, round: Mutex::new(0), changed: Condvar::new() }), is_set })
    }

    pub fn set(&mut self) {
        if !std::mem::replace(&mut self.is_set, true) {
            self.waiting.bell.as_ref().map(Bell::take_ring);
        }
    }

    #[inline(always)]
    pub fn ring(&mut self) {
        if self.is_set {
            self.ring_once();
        }
    }

    #[cold]
    fn ring_once(&mut self) {
        self.is_set = false;
        *self.waiting.round() += 1;
        self.waiting.changed.notify_all();
        self.waiting.bell.iter().for_each(|bell| bell.ring(1));
    }
}
