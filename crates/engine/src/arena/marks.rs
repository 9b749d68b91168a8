//! Who is in the middle of a request on this process, and on what.
//!
//! An initiator sets a mark and then reads the records that it needs. The owner withdraws a record and then waits for the
//! marks that concern it. One of the two sees the other, so nothing is used after it has been withdrawn. A mark is one
//! word that names its process, and a dead process's marks count for nothing.

use std::sync::atomic::{AtomicU64, Ordering::*, fence};

use agent::ProcessId;
use sys::{Backoff, SharedSet};

use super::Locker;

const MARKS: usize = 1024;
const KEY_BITS: u32 = 20;
const QUEUE_SHIFT: u32 = ProcessId::BITS;
const KEY_SHIFT: u32 = QUEUE_SHIFT + 16;
const SERIAL_SHIFT: u32 = KEY_SHIFT + KEY_BITS;

/// The registered memory that a request may reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Touches(u64);

impl Touches {
    pub const ANY_KEY: Self = Self((1 << KEY_BITS) - 1);
    pub const NOTHING: Self = Self(Self::ANY_KEY.0 - 1);

    #[inline]
    pub fn key(key: u32) -> Self {
        Self(super::key_slot(key) as u64)
    }
}

sys::shared_structs! {
    pub struct Marks {
        ever_used: SharedSet<{ MARKS / 64 }>,
        lines: [Line; MARKS],
    }

    #[repr(align(128))]
    struct Line {
        word: AtomicU64,
    }
}

/// A mark as the owner reads it.
#[derive(Clone, Copy)]
pub struct Seen(u64);

impl Seen {
    pub fn process(self) -> ProcessId {
        ProcessId::from_bits(self.0 as u32)
    }

    /// A queue pair's slot or, for XRC, the index of the shared receive queue.
    pub fn queue(self) -> usize {
        usize::from((self.0 >> QUEUE_SHIFT) as u16)
    }

    pub fn may_touch(self, key: u32) -> bool {
        [Touches::ANY_KEY, Touches::key(key)].contains(&Touches(self.0 >> KEY_SHIFT & Touches::ANY_KEY.0))
    }
}

pub struct Mark<'a>(&'a AtomicU64);

impl Mark<'_> {
    /// For a mark that concerns no queue.
    pub const NO_QUEUE: usize = u16::MAX as usize;

    /// From here on the request may reach any region. Resolve keys after this.
    pub fn widen(&self) {
        self.0.fetch_or(Touches::ANY_KEY.0 << KEY_SHIFT, SeqCst);
    }
}

impl Drop for Mark<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

/// A place for one process's marks on one queue.
pub struct MarkLine<'a> {
    word: &'a AtomicU64,
    names: u64,
}

impl<'a> MarkLine<'a> {
    /// `serial` tells successive requests apart, so that a waiter does not mistake the next for the last.
    #[inline(always)]
    pub fn try_enter(&self, touches: Touches, serial: u32) -> Option<Mark<'a>> {
        let mark = self.names | touches.0 << KEY_SHIFT | u64::from(serial) << SERIAL_SHIFT;
        if self.word.compare_exchange(0, mark, SeqCst, Relaxed).is_ok() { Some(Mark(self.word)) } else { None }
    }
}

impl Marks {
    #[inline(always)]
    pub fn line(&self, me: ProcessId, queue: usize) -> MarkLine<'_> {
        self.line_at(me.number() * 4 + queue % 4, me, queue)
    }

    #[inline(always)]
    fn line_at(&self, index: usize, me: ProcessId, queue: usize) -> MarkLine<'_> {
        if !self.ever_used.contains(index % MARKS) {
            self.ever_used.insert(index % MARKS);
        }
        MarkLine { word: &self.lines[index % MARKS].word, names: u64::from(me.bits()) | (queue as u64) << QUEUE_SHIFT }
    }

    /// Sets a mark on the usual line, or else on the next that is free.
    #[inline(always)]
    pub fn enter(&self, me: ProcessId, queue: usize, touches: Touches, serial: u32) -> Option<Mark<'_>> {
        match self.line(me, queue).try_enter(touches, serial) {
            None => (me.number() * 4..)
                .take(MARKS)
                .find_map(|index| self.line_at(index, me, queue).try_enter(touches, serial)),
            mark => mark,
        }
    }

    fn current(&self) -> impl Iterator<Item = (&AtomicU64, Seen)> {
        fence(SeqCst);
        let lines = self.ever_used.iter().map(|index| &self.lines[index].word);
        lines.map(|line| (line, Seen(line.load(Acquire)))).filter(|(_, seen)| seen.0 != 0)
    }

    /// Waits for the requests now under way that `concerns` picks. Unless `patient`, gives up on a stopped process.
    pub fn wait(&self, me: &impl Locker, patient: bool, concerns: impl Fn(Seen) -> bool) -> bool {
        self.current().filter(|(_, seen)| concerns(*seen)).all(|(line, seen)| {
            let mut backoff = Backoff::default();
            // Widening changes the word, but it is still the same request.
            while (line.load(Acquire) ^ seen.0) & !(Touches::ANY_KEY.0 << KEY_SHIFT) == 0 {
                if backoff.is_long() {
                    if me.is_gone(seen.process()) {
                        break;
                    } else if !patient {
                        return false;
                    }
                }
                backoff.wait();
            }
            true
        })
    }

    /// Removes the marks of processes that have ended, and returns them.
    pub fn sweep(&self, has_ended: impl Fn(ProcessId) -> bool) -> Vec<Seen> {
        let dead = self.current().filter(|(_, seen)| has_ended(seen.process()));
        dead.filter(|(line, seen)| line.compare_exchange(seen.0, 0, Relaxed, Relaxed).is_ok())
            .map(|(_, seen)| seen)
            .collect()
    }
}
