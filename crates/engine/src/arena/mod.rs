//! The memory that a process shares with its peers, so that they can play the card for it.
//!
//! [`Published`] is written by the owner alone, and peers map it read-only. Everything after it is open to all, so
//! each number read from there is checked before use. Records are never freed, only reused: a stale reader sees
//! another valid record, never unmapped memory.

mod backing;
mod completions;
mod heap;
mod keys;
mod lane;
mod lock;
mod marks;
mod offer;
mod qps;
mod receives;

use std::sync::atomic::{AtomicU32, AtomicU64};

use agent::MAX_PROCESSES;
use sys::{Doorbell, LifeSign, SharedSet};
use wire::Qpn;

pub use completions::{Arming, CqLive, CqRecord};
pub use heap::{Block, Heap};
pub use keys::{Claimant, Grant, KEY_SLOTS, KeyKind, KeyRecord, Resolved, key_slot, lkey_of, random_rkey, rkey_of};
pub use lane::{Arrival, EAGER_LIMIT, Entry, IN_LINE, Lane, LaneReader, LaneWriter, MAX_LANE_SLOTS, Place};
pub use lock::{Locker, OwnedLock};
pub use marks::{Mark, MarkLine, Touches};
pub use offer::{MAX_CHUNKS, Offered};
pub use qps::{QpLive, QpRecord, Signals};
pub use receives::{QueueLive, QueueRecord, Receive, Receives};

use crate::limits::{MAX_ATTACHMENTS, MAX_CQ, MAX_QP, MAX_SRQ, QP_SLOT_BITS};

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

    /// A queue pair's membership of a multicast group. `qpn` is written last, and is zero in a free record.
    pub struct Attachment {
        pub group: [AtomicU64; 2],
        pub qpn: AtomicU32,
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
        pub marks: marks::Marks,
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

/// The number of a process's queue pair or shared receive queue.
pub fn number_of(process: usize, slot: usize) -> Qpn {
    Qpn::new((process << QP_SLOT_BITS | slot) as u32)
}

#[inline(always)]
pub fn process_of(number: Qpn) -> usize {
    (number.get() >> QP_SLOT_BITS) as usize
}

#[inline(always)]
pub fn slot_of(number: Qpn) -> usize {
    number.get() as usize % MAX_QP
}
