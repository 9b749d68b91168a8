//! Wakes one sleeping thread from any process, with no descriptor.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rustix::thread::futex;

const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;
const RUNG: u32 = 2;

crate::shared_structs! {
    /// Anyone rings; one thread waits. A ringer that dies before its system call leaves the bell rung and the thread
    /// asleep, so whoever hears of a death calls [`Doorbell::ring_loudly`].
    #[repr(align(64))]
    pub struct Doorbell {
        state: AtomicU32,
    }
}

impl Doorbell {
    pub fn ring(&self) {
        if self.state.swap(RUNG, SeqCst) == ASLEEP {
            self.ring_loudly();
        }
    }

    /// For a waiter that sleeps only briefly, and may therefore be missed.
    #[inline]
    pub fn ring_if_asleep(&self) {
        if self.state.load(SeqCst) == ASLEEP {
            self.ring();
        }
    }

    /// Rings with a system call, whatever the bell's state.
    pub fn ring_loudly(&self) {
        self.state.store(RUNG, SeqCst);
        let _ = futex::wake(&self.state, futex::Flags::empty(), 1);
    }

    /// Returns at once if the bell rang since the last call. It may also return early.
    pub fn wait(&self, timeout: Option<Duration>) {
        if self.state.compare_exchange(AWAKE, ASLEEP, SeqCst, SeqCst).is_ok() {
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            let _ = futex::wait(&self.state, futex::Flags::empty(), ASLEEP, timeout.as_ref());
        }
        self.state.store(AWAKE, SeqCst);
    }
}
