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
mod ports;
mod process_id;
mod qps;
mod receives;
mod ring;
mod set;

/// The loom tests compile the structures against their own versions of this module and of the sizes.
mod sync {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

    pub use sys::{Backoff, shared_structs};
}

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use sys::{Doorbell, LifeSign, ParentOnly, Segment, SharedBytes, Zone};
use verbs::limits::{MAX_ATTACHMENTS, MAX_CQ, MAX_PORTS, MAX_QP, MAX_SGE, MAX_SRQ};

pub use attachments::Attachment;
pub use completions::{Arming, CqLive, CqRecord};
pub use hazards::{Hazard, HazardSlot, HazardValue, KeyScope};
pub use heap::{Block, HEAP_BYTES, Heap};
pub use key_record::{KEY_SLOTS, KeyKind, KeyRecord, MrEntry, key_slot, lkey_of, random_rkey, rkey_of};
pub use keys::{KeyUser, Resolved};
pub use lane::{Lane, LaneWriter, MAX_LANE_SLOTS, Place, RecvCompletion};
pub use lock::{LockOwner, OwnedLock};
pub use offer::{MAX_CHUNKS, Offered};
pub use process_id::{MAX_PROCESSES, ProcessId, number_of, process_of, slot_of};
pub use qps::{QpLive, QpRecord, Signals};
pub use receives::{QueueLive, QueueRecord, Receive, Receives};
pub use ring::{Progress, Ring, Slot, Turn};
pub use set::SharedSet;
pub use verbs::limits::QP_SLOT_BITS;

// SAFETY: it is made of atomic integers only.
unsafe impl<const WORDS: usize> sys::Shared for SharedSet<WORDS> {}

// One copy must take a full scatter list, and a datagram's GRH before it.
const _: () = assert!((MAX_SGE as usize) < sys::MAX_PIECES);

const HAZARD_SLOTS: usize = 1024;
pub const RING_SLOTS: usize = 256;
pub const RING_DATA_BYTES: usize = 256 << 10;
/// Lanes and rings each have a zone of this many chunks, which holds one less than two to this power.
const ZONE_CHUNKS: usize = 15;
/// Parts of the file start at multiples of this. Each is mapped by itself, so it is a multiple of every page size.
const PART_ALIGNMENT: usize = 64 << 10;
const LANE_UNIT: usize = size_of::<Lane>().next_multiple_of(PART_ALIGNMENT);
const RING_UNIT: usize = size_of::<RingArea>().next_multiple_of(PART_ALIGNMENT);
const HEAP_START: usize = size_of::<Tables>().next_multiple_of(PART_ALIGNMENT);
const LANES_START: usize = HEAP_START + HEAP_BYTES;
const RINGS_START: usize = LANES_START + Zone::<LANE_UNIT>::bytes(ZONE_CHUNKS);
/// The file is sparse.
pub const FILE_BYTES: usize = RINGS_START + Zone::<RING_UNIT>::bytes(ZONE_CHUNKS);
const ZONE_WORDS: usize = (1 << ZONE_CHUNKS) / 64;
/// Receive queues: first one for each queue pair, then the shared ones.
pub const MAX_QUEUES: usize = MAX_QP + MAX_SRQ;
const ATOMIC_LOCKS: usize = 64;

/// One process's view of an arena. The tables are mapped whole, and the rest as it comes into use.
pub struct Arena {
    tables: Segment<Tables>,
    heap: Zone<{ heap::HEAP_UNIT }>,
    lanes: Zone<LANE_UNIT>,
    rings: Zone<RING_UNIT>,
}

sys::shared_structs! {
    pub struct Tables {
        pub published: Published,
        pub live: Live,
    }

    /// A ring, what its requester is, and the payload that does not fit its slots.
    pub struct RingArea {
        pub requester: Requester,
        pub ring: Ring,
        pub data: SharedBytes<RING_DATA_BYTES>,
    }

    /// Written by the requester before its first request, but for the last three.
    #[repr(align(128))]
    pub struct Requester {
        pub process: AtomicU32,
        pub qpn: AtomicU32,
        pub transport: AtomicU32,
        pub mtu: AtomicU32,
        /// Where requests go that name no queue pair themselves.
        pub peer: AtomicU32,
        /// The target looks at the ring when it polls. It clears this, and the requester then signals the ring again.
        pub is_active: AtomicU32,
        /// The requester sleeps until the target has had a turn.
        pub wants_waking: AtomicU32,
        /// The requester has finished with it, so the target frees it.
        pub is_closed: AtomicU32,
    }

    /// Whether a request in a ring would be served soon. It is read for each request, and seldom written.
    #[repr(align(128))]
    pub struct Serving {
        /// One more than the core of a thread that polls, or zero. A requester that waits in vain clears it.
        pub core: AtomicU32,
        /// A requester asks the progress thread to poll.
        pub is_wanted: AtomicU32,
        /// Set after `signalled_rings` changes.
        pub needs_scan: AtomicU32,
    }

    /// Where and when a thread of the owner's last polled, so that a poller on the same core can give way to it.
    #[repr(align(128))]
    pub struct LastPoll {
        pub core: AtomicU32,
        pub time: AtomicU64,
    }

    #[repr(align(65536))]
    pub struct Published {
        pub life: LifeSign,
        pub id: AtomicU32,
        /// As the owner sees it. A peer trusts it only after reading `cookie` at `cookie_address` in that process.
        pub pid: AtomicU32,
        pub cookie: AtomicU64,
        pub cookie_address: AtomicU64,
        /// The address of its [`sys::Guard`].
        pub guard: AtomicU64,
        /// By number, the id of each process that it has connected a queue pair to.
        pub connected: [AtomicU32; MAX_PROCESSES],
        /// Its adapter on a subnet. Zero on the other links.
        pub lid: AtomicU32,
        pub guid: AtomicU64,
        /// A bit for each port. After setting one, the owner changes the version of each of that port's queue pairs.
        pub ports_down: AtomicU32,
        pub lacks_atomics: AtomicU32,
        pub other_gids: [ports::OtherGids; MAX_PORTS],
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
        pub lanes_in_use: SharedSet<ZONE_WORDS>,
        pub rings_in_use: SharedSet<ZONE_WORDS>,
        /// Rings that have become active or been closed since the owner last looked.
        pub signalled_rings: SharedSet<ZONE_WORDS>,
        pub serving: Serving,
        pub last_poll: LastPoll,
        /// Wakes a poller that has given way.
        pub poller: Doorbell,
        /// Processes that copy through the owner's `/proc/PID/mem`, where no guard can stop a copy.
        pub unguarded: SharedSet<{ MAX_PROCESSES / 64 }>,
        atomic_locks: [AtomicLock; ATOMIC_LOCKS],
        pub offer: offer::Offer,
        pub hazards: hazards::Hazards,
        pub qps: [QpLive; MAX_QP],
        pub queues: [QueueLive; MAX_QUEUES],
    }

    #[repr(align(64))]
    struct AtomicLock {
        lock: OwnedLock,
    }
}

impl std::ops::Deref for Arena {
    type Target = Tables;

    #[inline(always)]
    fn deref(&self) -> &Tables {
        &self.tables
    }
}

/// Whether the owner of this arena has connected a queue pair to that process.
pub fn is_connected(arena: BorrowedFd<'_>, process: ProcessId) -> bool {
    let (mut word, offset) = ([0; 4], std::mem::offset_of!(Published, connected) + 4 * process.number());
    rustix::io::pread(arena, &mut word, offset as u64).is_ok() && u32::from_ne_bytes(word) == process.bits()
}

impl Arena {
    /// Makes an empty arena, and the descriptor by which other processes open it.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = sys::sealed_file("softfabric", FILE_BYTES)?;
        Ok((Self::map(file.try_clone()?, 0)?, file))
    }

    /// Opens another process's.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        let is_whole = rustix::fs::fstat(&file)?.st_size == FILE_BYTES as i64;
        if is_whole { Self::map(file, size_of::<Published>()) } else { Err(rustix::io::Errno::PROTO.into()) }
    }

    fn map(file: OwnedFd, read_only: usize) -> io::Result<Self> {
        let file = Arc::new(ParentOnly::from(file));
        Ok(Self {
            tables: Segment::open(file.as_fd(), read_only)?,
            heap: Zone::new(&file, HEAP_START, heap::HEAP_CHUNKS),
            lanes: Zone::new(&file, LANES_START, ZONE_CHUNKS),
            rings: Zone::new(&file, RINGS_START, ZONE_CHUNKS),
        })
    }

    pub fn ring(&self, index: usize) -> Option<&RingArea> {
        self.rings.element(index)
    }

    /// Has the owner look at a ring the next time that it serves any.
    pub fn signal_ring(&self, index: usize) {
        self.live.signalled_rings.insert(index);
        self.live.serving.needs_scan.store(1, SeqCst);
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
