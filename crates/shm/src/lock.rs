//! A lock in shared memory. It names its holder, so that another process can take it over when the holder has died.

use std::sync::atomic::Ordering::*;

use crate::ProcessId;
use crate::sync::{AtomicU32, Backoff, shared_structs};

/// A process that takes locks and hazards.
pub trait LockOwner {
    fn id(&self) -> ProcessId;

    /// Whether every thread of that process has ended. It may cost system calls.
    fn is_gone(&self, other: ProcessId) -> bool;
}

shared_structs! {
    pub struct OwnedLock {
        holder: AtomicU32,
    }
}

pub struct Held<'a> {
    lock: &'a OwnedLock,
    /// The last holder died with it, and may have left its work half done.
    pub inherited: bool,
}

impl OwnedLock {
    #[inline(always)]
    pub fn try_lock(&self, me: &impl LockOwner) -> Option<Held<'_>> {
        self.take_from(0, me)
    }

    pub fn is_held(&self) -> bool {
        self.holder.load(SeqCst) != 0
    }

    /// As [`Self::try_lock`], and also takes it over from a holder that has died.
    pub fn try_lock_or_inherit(&self, me: &impl LockOwner) -> Option<Held<'_>> {
        let holder = self.holder.load(Relaxed);
        (holder == 0 || me.is_gone(ProcessId::from_bits(holder))).then(|| self.take_from(holder, me))?
    }

    /// Gives up if another process keeps the lock for longer than a running one would.
    #[inline(always)]
    pub fn lock_briefly(&self, me: &impl LockOwner) -> Option<Held<'_>> {
        match self.try_lock(me) {
            None => self.contend(me),
            held => held,
        }
    }

    #[inline(always)]
    fn take_from(&self, holder: u32, me: &impl LockOwner) -> Option<Held<'_>> {
        self.holder.compare_exchange(holder, me.id().bits(), SeqCst, Relaxed).ok()?;
        Some(Held { lock: self, inherited: holder != 0 })
    }

    #[cold]
    fn contend(&self, me: &impl LockOwner) -> Option<Held<'_>> {
        let mut backoff = Backoff::default();
        loop {
            match self.holder.load(Relaxed) {
                0 => match self.try_lock(me) {
                    Some(held) => return Some(held),
                    None => continue,
                },
                holder if holder != me.id().bits() && backoff.is_long() => {
                    return me.is_gone(ProcessId::from_bits(holder)).then(|| self.take_from(holder, me))?;
                }
                _ => backoff.wait(),
            }
        }
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.holder.store(0, Release);
    }
}
