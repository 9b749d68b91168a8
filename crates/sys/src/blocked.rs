//! Which threads are waiting, inside this library, for another thread.
//!
//! A call that takes pages away waits for the requests under way. It may come from inside the allocator, or from a
//! signal's handler, and so hold a lock that one of those requests needs. This is how it finds that out.

use std::sync::atomic::{AtomicUsize, Ordering::*};

use crate::thread_tag;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// It waits for one of our locks, or is in the allocator.
    ByLock,
    /// It waits for a call that takes pages away, and looks at its keys again afterwards.
    ByHold,
}

#[repr(align(64))]
struct Slot(AtomicUsize);

/// Each is zero, or a thread's tag plus its reason.
static SLOTS: [Slot; 64] = [const { Slot(AtomicUsize::new(0)) }; 64];

/// The calling thread counts as blocked while this lives, unless every slot was taken.
pub(crate) struct Mark(Option<&'static Slot>);

#[inline]
pub(crate) fn on(reason: Blocked) -> Mark {
    let (word, usual) = (thread_tag() + reason as usize, thread_tag() >> 12);
    let mut slots = (usual..usual + SLOTS.len()).map(|index| &SLOTS[index % SLOTS.len()]);
    Mark(slots.find(|slot| slot.0.compare_exchange(0, word, SeqCst, Relaxed).is_ok()))
}

impl Drop for Mark {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().for_each(|slot| slot.0.store(0, SeqCst));
    }
}

impl Blocked {
    /// Whether the thread that has this tag is blocked so.
    pub fn applies_to(self, thread: usize) -> bool {
        SLOTS.iter().any(|slot| slot.0.load(SeqCst) == thread + self as usize)
    }
}
