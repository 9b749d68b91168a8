//! How a thread sleeps until a queue or a counter changes.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use engine::EventFd;
use rustix::io::Errno;
use rustix::thread::futex;

use crate::flags::{WAIT_FD, WAIT_NONE, WAIT_UNSPEC, WAIT_YIELD};
use crate::{Error, Result};

/// The kernel restarts an untimed sleep after a handler with `SA_RESTART`, but never a timed one. libfabric's own
/// providers sleep in `epoll_wait`, which any handler ends, so every sleep here has a timeout.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 3600);

/// The wait object of a completion queue, an event queue or a counter.
pub struct WaitObject {
    /// `enum fi_wait_obj`.
    pub kind: u32,
    fd: Option<EventFd>,
    /// Counts the notifications. Each sleeper waits for it to change, so none can consume another's wake-up.
    generation: AtomicU32,
}

impl WaitObject {
    /// Present with `FI_WAIT_FD`.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.kind == WAIT_NONE { Err(Error::NoWaitObject) } else { Ok(()) }
    }

    /// Repeats `attempt`, sleeping between tries. When it finds nothing, it must arm the [`Notifier`]. Returns `None` on
    /// timeout, and fails if a signal's handler runs.
    pub(crate) fn until<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        let start = Instant::now();
        loop {
            let seen = self.generation.load(SeqCst);
            if let Some(found) = attempt() {
                return Ok(Some(found));
            }
            let Some(left) = timeout.map_or(Some(LONGEST_SLEEP), |timeout| timeout.checked_sub(start.elapsed())) else {
                return Ok(None);
            };
            if futex::wait(&self.generation, futex::Flags::PRIVATE, seen, left.try_into().ok().as_ref())
                == Err(Errno::INTR)
            {
                return Err(Error::Interrupted);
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
        let fd = match kind {
            WAIT_NONE | WAIT_UNSPEC | WAIT_YIELD => None,
            WAIT_FD => Some(EventFd::new()?),
            _ => return Err(Error::Unsupported("wait sets, FI_WAIT_POLLFD or FI_WAIT_MUTEX_COND: use FI_WAIT_FD")),
        };
        fd.iter().try_for_each(EventFd::set_nonblocking)?;
        let is_armed = fd.is_some();
        Ok(Self { wait_object: Arc::new(WaitObject { kind, fd, generation: AtomicU32::new(0) }), is_armed })
    }

    pub fn arm(&mut self) {
        if !std::mem::replace(&mut self.is_armed, true) {
            self.wait_object.fd.as_ref().map(EventFd::try_read);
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
        self.wait_object.generation.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.wait_object.generation, futex::Flags::PRIVATE, i32::MAX as u32);
        self.wait_object.fd.iter().for_each(|fd| fd.add(1));
    }
}
