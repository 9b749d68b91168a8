//! Hazard pointers: who is in the middle of a request on this process, and on which queue and key.
//!
//! An initiator sets a hazard and then reads the records that it needs. The owner withdraws a record and then waits for the
//! hazards that concern it. One of the two sees the other, so nothing is used after it has been withdrawn. A hazard is one
//! word that names its process, and those of a dead process are ignored.

use std::sync::atomic::{Ordering::*, compiler_fence};

use crate::sync::{AtomicU64, Backoff, fence, shared_structs};
use crate::{HAZARD_SLOTS, ProcessId, SharedSet, key_slot};

const KEY_BITS: u32 = 20;
const QUEUE_SHIFT: u32 = ProcessId::BITS;
const KEY_SHIFT: u32 = QUEUE_SHIFT + 16;
const SERIAL_SHIFT: u32 = KEY_SHIFT + KEY_BITS;

/// The registered memory that a request may reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeyScope(u64);

impl KeyScope {
    pub const ANY_KEY: Self = Self((1 << KEY_BITS) - 1);

    /// No key has slot zero.
    pub const NO_KEY: Self = Self(0);

    #[inline]
    pub fn key(key: u32) -> Self {
        Self(key_slot(key) as u64)
    }
}

shared_structs! {
    pub struct Hazards {
        ever_used: SharedSet<{ HAZARD_SLOTS.div_ceil(64) }>,
        lines: [Line; HAZARD_SLOTS],
    }

    #[repr(align(128))]
    struct Line {
        word: AtomicU64,
        /// The tag of the holder's thread, from before it reads any record until after it has used them. Otherwise zero.
        thread: AtomicU64,
    }
}

/// A hazard as the owner reads it.
#[derive(Clone, Copy)]
pub struct HazardValue(u64);

/// A request that has been under way for a while.
pub struct Holder {
    pub process: ProcessId,
    /// The tag of its thread, or zero if that is not using any record at the moment.
    pub thread: usize,
    /// The same for as long as it is the same request. Never zero.
    pub request: u64,
}

impl HazardValue {
    pub fn process(self) -> ProcessId {
        ProcessId::from_bits(self.0 as u32)
    }

    /// A queue pair's slot or, for XRC, the index of the shared receive queue.
    pub fn queue(self) -> usize {
        usize::from((self.0 >> QUEUE_SHIFT) as u16)
    }

    pub fn keys(self) -> KeyScope {
        KeyScope(self.0 >> KEY_SHIFT & KeyScope::ANY_KEY.0)
    }

    pub fn may_touch(self, key: u32) -> bool {
        [KeyScope::ANY_KEY, KeyScope::key(key)].contains(&self.keys())
    }
}

pub struct Hazard<'a>(&'a Line);

impl Hazard<'_> {
    /// For a hazard that concerns no queue.
    pub const NO_QUEUE: usize = u16::MAX as usize;
}

impl Drop for Hazard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.thread.store(0, Release);
        self.0.word.store(0, Release);
    }
}

impl Hazards {
    /// Sets a hazard on the usual slot, or else on the next that is free. `serial` tells successive requests apart, so that
    /// a waiter does not mistake the next for the last.
    #[inline(always)]
    pub fn enter(&self, me: ProcessId, queue: usize, keys: KeyScope, serial: u32) -> Option<Hazard<'_>> {
        let names = u64::from(me.bits()) | (queue as u64) << QUEUE_SHIFT;
        let hazard = names | keys.0 << KEY_SHIFT | u64::from(serial) << SERIAL_SHIFT;
        // The tags of threads lie a stack and a guard page apart.
        let usual =
            me.number() * 4 + if queue == Hazard::NO_QUEUE { (sys::thread_tag() >> 12) % 16 } else { queue % 4 };
        match self.try_enter(usual, hazard) {
            None => self.enter_elsewhere(usual, hazard),
            entered => entered,
        }
    }

    #[cold]
    fn enter_elsewhere(&self, usual: usize, hazard: u64) -> Option<Hazard<'_>> {
        (usual + 1..usual + HAZARD_SLOTS).find_map(|index| self.try_enter(index, hazard))
    }

    #[inline(always)]
    fn try_enter(&self, index: usize, hazard: u64) -> Option<Hazard<'_>> {
        if !self.ever_used.contains(index % HAZARD_SLOTS) {
            self.ever_used.insert(index % HAZARD_SLOTS);
        }
        let line = &self.lines[index % HAZARD_SLOTS];
        line.word.compare_exchange(0, hazard, SeqCst, Relaxed).ok()?;
        line.thread.store(sys::thread_tag() as u64, Relaxed);
        compiler_fence(SeqCst);
        Some(Hazard(line))
    }

    fn current(&self) -> impl Iterator<Item = (&Line, HazardValue)> {
        fence(SeqCst);
        let lines = self.ever_used.iter().map(|index| &self.lines[index]);
        lines.map(|line| (line, HazardValue(line.word.load(Acquire)))).filter(|(_, seen)| seen.0 != 0)
    }

    /// Waits for the requests now under way that `concerns` picks. About one that is slow, `keep_waiting` is asked again
    /// and again.
    pub fn wait(&self, concerns: impl Fn(HazardValue) -> bool, mut keep_waiting: impl FnMut(Holder) -> bool) {
        for (line, seen) in self.current().filter(|(_, seen)| concerns(*seen)) {
            let mut backoff = Backoff::default();
            let holder =
                || Holder { process: seen.process(), thread: line.thread.load(Acquire) as usize, request: seen.0 };
            while line.word.load(Acquire) == seen.0 && (!backoff.is_long() || keep_waiting(holder())) {
                backoff.wait();
            }
        }
    }

    pub fn has_any(&self, picks: impl Fn(HazardValue) -> bool) -> bool {
        self.current().any(|(_, seen)| picks(seen))
    }

    /// Removes the hazards of processes that have ended, and returns them.
    pub fn sweep(&self, has_ended: impl Fn(ProcessId) -> bool) -> Vec<HazardValue> {
        let dead = self.current().filter(|(_, seen)| has_ended(seen.process()));
        dead.filter(|(line, seen)| line.word.compare_exchange(seen.0, 0, Relaxed, Relaxed).is_ok())
            .map(|(_, seen)| seen)
            .collect()
    }
}
