//! Stops or kills this process at a moment that a timer chooses, so in the middle of whatever its threads are doing.

use std::{mem, ptr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upset {
    None,
    /// Both sides are stopped in every round, and the test wakes them.
    Stops,
    /// Side 1 is killed in one round. It is the requester of some connections and the target of others.
    Kill,
}

/// The kill comes in one of these first rounds.
const KILLING_ROUNDS: u64 = 4;

impl Upset {
    /// Sets the timers of a round whose requests are about to be posted.
    pub fn arrange(self, seed: u64, side: usize, round: usize) {
        let mut random = fastrand::Rng::with_seed(seed << 16 | (round << 1 | side) as u64);
        match self {
            Self::Stops => {
                [300, 2000, 8000].into_iter().for_each(|latest| signal_in(libc::SIGSTOP, random.i64(1..latest)))
            }
            Self::Kill if side == 1 && round as u64 == seed % KILLING_ROUNDS => {
                signal_in(libc::SIGKILL, random.i64(1..1000))
            }
            _ => {}
        }
    }
}

fn signal_in(signal: libc::c_int, micros: i64) {
    // SAFETY: both structures are plain data, and the timer is set only once the kernel has made it.
    unsafe {
        let (mut event, mut time, mut timer): (libc::sigevent, libc::itimerspec, _) =
            (mem::zeroed(), mem::zeroed(), ptr::null_mut());
        (event.sigev_notify, event.sigev_signo, time.it_value.tv_nsec) = (libc::SIGEV_SIGNAL, signal, 1000 * micros);
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &raw const time, ptr::null_mut()), 0);
    }
}
