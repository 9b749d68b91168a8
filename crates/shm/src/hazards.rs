//! Hazard pointers: who is in the middle of a request on this process, and on which queue and key.
//!
//! An initiator sets a hazard and then reads the records that it needs. The owner withdraws a record and then waits for the
//! hazards that concern it. One of the two sees the other, so nothing is used after it has been withdrawn. A hazard is one
//! word that names its process, and those of a dead process are ignored.

use std::sync::atomic::Ordering::*;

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
    }
}

/// A hazard as the owner reads it.
#[derive(Clone, Copy)]
pub struct HazardValue(u64);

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

pub struct Hazard<'a>(&'a AtomicU64);

impl Hazard<'_> {
    /// For a hazard that concerns no queue.
    pub const NO_QUEUE: usize = u16::MAX as usize;
}

impl Drop for Hazard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl Hazards {
    /// Sets a hazard on the usual slot, or else on the next that is free. `serial` tells successive requests apart, so that
    /// a waiter does not mistake the next for the last.
    #[inline(always)]
    pub fn enter(&self, me: ProcessId, queue: usize, keys: KeyScope, serial: u32) -> Option<Hazard<'_>> {
        let names = u64::from(me.bits()) | (queue as u64) << QUEUE_SHIFT;
        let (hazard, usual) =
            (names | keys.0 << KEY_SHIFT | u64::from(serial) << SERIAL_SHIFT, me.number() * 4 + queue % 4);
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
        let word = &self.lines[index % HAZARD_SLOTS].word;
        if word.compare_exchange(0, hazard, SeqCst, Relaxed).is_ok() { Some(Hazard(word)) } else { None }
    }

    fn current(&self) -> impl Iterator<Item = (&AtomicU64, HazardValue)> {
        fence(SeqCst);
        let lines = self.ever_used.iter().map(|index| &self.lines[index].word);
        lines.map(|line| (line, HazardValue(line.load(Acquire)))).filter(|(_, seen)| seen.0 != 0)
    }

    /// Waits for the requests now under way that `concerns` picks. About one that is slow, `keep_waiting` is asked again
    /// and again.
    pub fn wait(&self, concerns: impl Fn(HazardValue) -> bool, mut keep_waiting: impl FnMut(ProcessId) -> bool) {
        for (line, seen) in self.current().filter(|(_, seen)| concerns(*seen)) {
            let mut backoff = Backoff::default();
            while line.load(Acquire) == seen.0 && (!backoff.is_long() || keep_waiting(seen.process())) {
                backoff.wait();
            }
        }
    }

    pub fn has_any_but(&self, process: ProcessId) -> bool {
        self.current().any(|(_, seen)| seen.process() != process)
    }

    /// Removes the hazards of processes that have ended, and returns them.
    pub fn sweep(&self, has_ended: impl Fn(ProcessId) -> bool) -> Vec<HazardValue> {
        let dead = self.current().filter(|(_, seen)| has_ended(seen.process()));
        dead.filter(|(line, seen)| line.compare_exchange(seen.0, 0, Relaxed, Relaxed).is_ok())
            .map(|(_, seen)| seen)
            .collect()
    }
}
