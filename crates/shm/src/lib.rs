//! The memory that a process shares with its peers, so that they can do a card's work for it.
//!
//! Records are written by the owner alone, and peers map them read-only. Everything else is open to all, so each number
//! read from there is checked before use. Records are never freed, only reused: a stale reader sees another valid record,
//! never unmapped memory.

mod arena;
mod attachments;
mod backing;
mod completions;
mod hazards;
mod heap;
mod key_record;
mod keys;
mod lane;
mod lane_table;
mod lock;
mod ports;
mod presence;
mod process_id;
mod qps;
mod receives;
mod ring;
mod ring_area;
mod set;

/// The loom tests compile the structures against their own versions of this module and of the sizes.
mod sync {
    pub use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

    pub use sys::{Backoff, shared_structs};
}

pub use arena::{Arena, LEAST_FILE_BYTES, is_connected};
pub use attachments::Attachment;
pub use completions::{Arming, CqLive, CqRecord};
pub use hazards::{Hazard, HazardValue, Holder, KeyScope};
pub use heap::{Block, Heap};
pub use key_record::{KEY_SLOTS, KeyKind, KeyRecord, MrEntry, key_slot, lkey_of, random_rkey, rkey_of};
pub use keys::{KeyUser, Resolved};
pub use lane::{Lane, LaneWriter, Place, RecvCompletion};
pub use lock::{Held, LockOwner, OwnedLock};
pub use presence::{Presence, Server};
pub use process_id::{MAX_PROCESSES, ProcessId, number_of, process_of, slot_of};
pub use qps::{Expected, QpLive, QpRecord, Signals};
pub use receives::{Claimant, QueueLive, QueueRecord, Receive, Receives};
pub use ring::{Progress, Ring, Slot, Turn};
pub use ring_area::{RING_DATA_BYTES, RingArea};
pub use set::SharedSet;
pub use verbs::limits::QP_SLOT_BITS;
use verbs::limits::{MAX_QP, MAX_SGE, MAX_SRQ};

// SAFETY: it is made of atomic integers only.
unsafe impl<const WORDS: usize> sys::Shared for SharedSet<WORDS> {}

// One copy must take a full scatter list, and a datagram's GRH before it.
const _: () = assert!((MAX_SGE as usize) < sys::MAX_PIECES);

const HAZARD_SLOTS: usize = 1024;
pub const RING_SLOTS: usize = 512;
pub const MAX_LANE_SLOTS: usize = 512;
/// Receive queues: first one for each queue pair, then the shared ones.
pub const MAX_QUEUES: usize = MAX_QP + MAX_SRQ;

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
