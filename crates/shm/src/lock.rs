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

/// Above the holder's id: a serial number, so that a thread whose lock was broken does not release its successor's.
const SERIAL_SHIFT: u32 = ProcessId::BITS;
/// In place of a serial number: the lock's owner holds it for this process, in a turn of that one's ring.
const IN_TURN: u32 = u32::MAX >> SERIAL_SHIFT;

shared_structs! {
    pub struct OwnedLock {
        holder: AtomicU32,
    }
}

pub struct Held<'a> {
    lock: &'a OwnedLock,
    holder: u32,
}

impl OwnedLock {
    /// Gives up if another keeps the lock for longer than a running thread would, and then names that process.
    #[inline(always)]
    pub fn lock_briefly(&self, me: &impl LockOwner, serial: u32) -> Result<Held<'_>, ProcessId> {
        self.lock_as(me, me.id().bits() | (serial % IN_TURN) << SERIAL_SHIFT)
    }

    /// As [`Self::lock_briefly`], in a turn of that requester's ring.
    #[inline(always)]
    pub fn lock_in_turn(&self, me: &impl LockOwner, requester: ProcessId) -> Result<Held<'_>, ProcessId> {
        self.lock_as(me, requester.bits() | IN_TURN << SERIAL_SHIFT)
    }

    /// Takes the lock if a turn of this requester's ring has it. That turn must have been revoked.
    pub fn take_from_turn(&self, requester: ProcessId) -> Option<Held<'_>> {
        let holder = requester.bits() | IN_TURN << SERIAL_SHIFT;
        (self.holder.load(Acquire) == holder).then(|| Held { lock: self, holder })
    }

    /// Frees the lock if `can_write_no_more` says so of a peer that holds it for a request of its own.
    pub fn break_if(&self, can_write_no_more: impl FnOnce(ProcessId) -> bool) {
        let holder = self.holder.load(SeqCst);
        if holder != 0 && holder >> SERIAL_SHIFT != IN_TURN && can_write_no_more(ProcessId::from_bits(holder)) {
            drop(Held { lock: self, holder });
        }
    }

    #[inline(always)]
    fn lock_as(&self, me: &impl LockOwner, holder: u32) -> Result<Held<'_>, ProcessId> {
        self.take_from(0, holder).or_else(|_| self.contend(me, holder))
    }

    #[inline(always)]
    fn take_from(&self, old: u32, holder: u32) -> Result<Held<'_>, ProcessId> {
        self.holder.compare_exchange(old, holder, SeqCst, Relaxed).map_err(ProcessId::from_bits)?;
        Ok(Held { lock: self, holder })
    }

    #[cold]
    fn contend(&self, me: &impl LockOwner, holder: u32) -> Result<Held<'_>, ProcessId> {
        let mut backoff = Backoff::default();
        loop {
            match self.holder.load(Relaxed) {
                0 => match self.take_from(0, holder) {
                    Ok(held) => return Ok(held),
                    Err(_) => continue,
                },
                other if backoff.is_long() && me.is_gone(ProcessId::from_bits(other)) => {
                    return self.take_from(other, holder);
                }
                other if backoff.is_long() => return Err(ProcessId::from_bits(other)),
                _ => backoff.wait(),
            }
        }
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let _ = self.lock.holder.compare_exchange(self.holder, 0, Release, Relaxed);
    }
}
