//! The memory that a process shares with its peers, so that they can do a card's work for it.
//!
//! [`Published`] is written by the owner alone, and peers map it read-only. Everything after it is open to all, so
//! each number read from there is checked before use. Records are never freed, only reused: a stale reader sees
//! another valid record, never unmapped memory.

mod attachments;
mod backing;
mod completions;
mod hazards;
mod heap;
mod key_record;
mod keys;
mod lane;
mod lock;
mod offer;
mod process_id;
mod qps;
mod receives;
mod set;

/// The loom tests compile the structures against their own versions of this module and of [`HAZARD_SLOTS`].
mod sync {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

    pub use sys::{Backoff, shared_structs};
}

use std::sync::atomic::{AtomicU32, AtomicU64};

use sys::{Doorbell, LifeSign};
use verbs::limits::{MAX_ATTACHMENTS, MAX_CQ, MAX_QP, MAX_SGE, MAX_SRQ};

pub use attachments::Attachment;
pub use completions::{Arming, CqLive, CqRecord};
pub use hazards::{Hazard, HazardSlot, KeyScope};
pub use heap::{Block, HEAP_BYTES, Heap};
pub use key_record::{KEY_SLOTS, KeyKind, KeyRecord, MrEntry, key_slot, lkey_of, random_rkey, rkey_of};
pub use keys::{KeyUser, Resolved};
pub use lane::{EAGER_LIMIT, Entry, IN_LINE, Lane, LaneReader, LaneWriter, MAX_LANE_SLOTS, Place, RecvCompletion};
pub use lock::{LockOwner, OwnedLock};
pub use offer::{MAX_CHUNKS, Offered};
pub use process_id::{MAX_PROCESSES, ProcessId, number_of, process_of, slot_of};
pub use qps::{QpLive, QpRecord, Signals};
pub use receives::{QueueLive, QueueRecord, Receive, Receives};
pub use set::SharedSet;
pub use verbs::limits::QP_SLOT_BITS;

// SAFETY: it is made of atomic integers only.
unsafe impl<const WORDS: usize> sys::Shared for SharedSet<WORDS> {}

// One copy must take a full scatter list, and a datagram's GRH before it.
const _: () = assert!((MAX_SGE as usize) < sys::MAX_PIECES);

const HAZARD_SLOTS: usize = 1024;
pub const MAX_LANES: usize = 1 << 15;
/// Receive queues: first one for each queue pair, then the shared ones.
pub const MAX_QUEUES: usize = MAX_QP + MAX_SRQ;
const HEAP_WORDS: usize = 1 << 29;
const ATOMIC_LOCKS: usize = 64;

sys::shared_structs! {
    pub struct Arena {
        pub published: Published,
        pub live: Live,
        rings: [lane::Ring; MAX_LANES],
        heap: [AtomicU64; HEAP_WORDS],
    }

    #[repr(align(4096))]
    pub struct Published {
        pub life: LifeSign,
        pub id: AtomicU32,
        /// As the owner sees it. A peer trusts it only after reading `cookie` at `cookie_address` in that process.
        pub pid: AtomicU32,
        pub cookie: AtomicU64,
        pub cookie_address: AtomicU64,
        /// Its adapter on a subnet. Zero on the other links.
        pub lid: AtomicU32,
        pub guid: AtomicU64,
        /// After setting it, the owner changes the version of each of its queue pairs.
        pub port_is_down: AtomicU32,
        pub attachments_used: AtomicU32,
        pub attachments: [Attachment; MAX_ATTACHMENTS],
        pub qps: [QpRecord; MAX_QP],
        pub queues: [QueueRecord; MAX_QUEUES],
        pub cqs: [CqRecord; MAX_CQ],
        pub keys: [KeyRecord; KEY_SLOTS],
    }

    /// Packets that were not taken. Whoever drops one counts it.
    pub struct Counters {
        pub discarded: AtomicU64,
        pub bad_pkeys: AtomicU32,
        pub bad_qkeys: AtomicU32,
    }


    pub struct Live {
        /// Wakes the owner's progress thread, which then drains the three sets below.
        pub doorbell: Doorbell,
        pub signalled_qps: SharedSet<{ MAX_QP / 64 }>,
        pub signalled_srqs: SharedSet<{ MAX_SRQ / 64 }>,
        pub signalled_cqs: SharedSet<{ MAX_CQ / 64 }>,
        /// Processes whose requests wait for the owner to post a receive, ready a queue pair or empty a lane.
        pub waiters: SharedSet<{ MAX_PROCESSES / 64 }>,
        /// Completion queues with an event that their channel has yet to collect.
        pub fired: SharedSet<{ MAX_CQ / 64 }>,
        pub last_ticket: AtomicU64,
        pub counters: Counters,
        /// Key slots of windows that have been invalidated.
        pub revoked: SharedSet<{ KEY_SLOTS / 64 }>,
        pub lanes_in_use: SharedSet<{ MAX_LANES / 64 }>,
        /// Lanes that may hold payload which has yet to reach its receive's buffer.
        pub deferring: SharedSet<{ MAX_LANES / 64 }>,
        atomic_locks: [AtomicLock; ATOMIC_LOCKS],
        pub offer: offer::Offer,
        pub hazards: hazards::Hazards,
        pub qps: [QpLive; MAX_QP],
        pub queues: [QueueLive; MAX_QUEUES],
        lanes: [lane::Header; MAX_LANES],
    }

    #[repr(align(64))]
    struct AtomicLock {
        lock: OwnedLock,
    }
}

impl Arena {
    pub const READ_ONLY: usize = size_of::<Published>();

    pub fn hide_from_leak_search(&self) {
        sys::hide_from_leak_search(self);
        sys::skip_in_leak_search(&self.rings);
        sys::skip_in_leak_search(&self.heap);
    }

    #[inline(always)]
    pub fn is_port_down(&self) -> bool {
        self.published.port_is_down.load(std::sync::atomic::Ordering::SeqCst) != 0
    }

    /// The lock that makes an atomic's read and write of this address one step.
    pub fn atomic_lock(&self, address: u64) -> &OwnedLock {
        &self.live.atomic_locks[(address / 8) as usize % ATOMIC_LOCKS].lock
    }

    /// Asks the owner's progress thread to look at one member of a `signalled` set.
    pub fn signal<const WORDS: usize>(&self, set: &SharedSet<WORDS>, slot: usize) {
        set.insert(slot);
        self.live.doorbell.ring();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_come_out_of_a_set_once_and_gaps_are_refilled_first() {
        let (set, _file) = sys::Segment::<super::SharedSet<2>>::create("test").unwrap();
        assert_eq!([0, 2, 127, 127, 128].map(|number| set.insert(number)), [true, true, true, false, false]);
        assert_eq!(set.insert_lowest(), Some(1));
        set.remove(2);
        assert_eq!(set.drain().collect::<Vec<_>>(), [0, 1, 127]);
        assert_eq!(set.iter().count(), 0);
    }
}
