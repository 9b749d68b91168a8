//! The data path's lock. It is released by a plain store, so unlocking does not wait for a message's cache line to
//! leave the core, as the atomic exchange of a futex mutex would.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::blocked::{self, Blocked};

/// Off the data path, locks are the standard library's. A panic is caught at the C boundary and the program goes on, so
/// poisoning is ignored.
pub trait Unpoisoned<T> {
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Unpoisoned<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.try_lock().ok().unwrap_or_else(|| {
            let _blocked = blocked::on(Blocked::ByLock);
            self.lock().unwrap_or_else(PoisonError::into_inner)
        })
    }
}

/// Waits for something that is usually brief: spins, then yields, then sleeps for longer and longer.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    const SPINS: u32 = 64;
    const YIELDS: u32 = Self::SPINS + 32;

    pub fn wait(&mut self) {
        match self.0 {
            ..Self::SPINS => std::hint::spin_loop(),
            Self::SPINS..Self::YIELDS => std::thread::yield_now(),
            // The raw system call, as libc's is a cancellation point.
            round => {
                let pause = Duration::from_micros(20 << (round - Self::YIELDS).min(6));
                let _ = pause.try_into().map(|pause| rustix::thread::nanosleep(&pause));
            }
        }
        self.0 = self.0.saturating_add(1);
    }

    /// Whether the next wait would sleep.
    pub fn is_long(&self) -> bool {
        self.0 >= Self::YIELDS
    }
}

#[derive(Default)]
pub struct Lock<T> {
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the flag lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<LockGuard<'_, T>> {
        if self.held.swap(true, Acquire) {
            None
        } else {
            Some(LockGuard { lock: self, borrows: std::marker::PhantomData })
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> LockGuard<'_, T> {
        match self.try_lock() {
            Some(guard) => guard,
            None => self.wait(),
        }
    }

    /// Gives up if the holder is slow, as one is that waits for a stopped peer.
    pub fn lock_briefly(&self) -> Option<LockGuard<'_, T>> {
        let mut backoff = Backoff::default();
        loop {
            match self.try_lock() {
                None if !backoff.is_long() => backoff.wait(),
                outcome => return outcome,
            }
        }
    }

    #[cold]
    fn wait(&self) -> LockGuard<'_, T> {
        let (mut backoff, _blocked) = (Backoff::default(), blocked::on(Blocked::ByLock));
        loop {
            backoff.wait();
            if !self.held.load(Relaxed)
                && let Some(guard) = self.try_lock()
            {
                return guard;
            }
        }
    }
}

pub struct LockGuard<'a, T> {
    lock: &'a Lock<T>,
    borrows: std::marker::PhantomData<&'a mut T>,
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the flag.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the flag, and is borrowed uniquely.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for LockGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.held.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_increment_is_lost() {
        let total = Lock::new(0_u32);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *total.lock() += 1));
            }
        });
        assert_eq!(*total.lock(), 200_000);
    }
}
