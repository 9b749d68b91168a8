//! The layout of an arena's file, and how a process finds its parts.
//!
//! The header is mapped whole. Each table is a [`Zone`], so a peer maps only the windows that its requests touch. A lookup
//! gives `None` if its window cannot be mapped, which never happens to the owner once the object has been made.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use rustix::io::Errno;
use sys::{Doorbell, LifeSign, ParentOnly, Segment, Shared, WINDOW_UNIT, Zone, ZoneFile};
use verbs::limits::{MAX_ATTACHMENTS, MAX_CQ, MAX_PORTS, MAX_QP, MAX_SRQ};

use crate::hazards::Hazards;
use crate::keys::KEY_RECORDS;
use crate::ports::OtherGids;
use crate::ring_area::{MAX_RINGS, RING_UNIT};
use crate::*;

/// The file is sparse. It is as large as `ulimit -f` allows, up to what these three parts can use.
const MOST_HEAP_BYTES: usize = 4 << 30;
const MOST_LANES: usize = 1 << 15;
const MOST_VARIABLE_BYTES: [usize; 3] =
    [MOST_HEAP_BYTES, MOST_LANES * size_of::<Lane>().next_power_of_two(), MAX_RINGS * RING_UNIT];
pub const LEAST_FILE_BYTES: usize = 64 << 20;
const ATOMIC_LOCK_BITS: u32 = 8;

/// One process's view of an arena.
pub struct Arena {
    header: Segment<Header>,
    /// Absent if this process had no descriptor to spare.
    file: Option<Arc<ParentOnly>>,
    qp_records: Table<QpRecord>,
    qps: Table<QpLive>,
    queue_records: Table<QueueRecord>,
    queues: Table<QueueLive>,
    cq_records: Table<CqRecord>,
    pub(crate) keys: Table<KeyRecord>,
    pub(crate) heap: Zone,
    pub(crate) lanes: Table<Lane>,
    pub(crate) rings: Zone,
    pub(crate) rings_start: usize,
}

pub(crate) struct Table<T>(Zone, PhantomData<fn() -> T>);

impl<T: Shared> Table<T> {
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&T> {
        self.0.element(index)
    }
}

sys::shared_structs! {
    pub struct Header {
        pub published: Published,
        pub live: Live,
    }

    /// Written by the owner alone.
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
        /// Whether it serves rings with [`sys::Revocable`] stores that a stop cannot slip past.
        pub has_revocable_turns: AtomicU32,
        /// Whether it has ever registered GPU memory, into which long copies are much cheaper than short ones.
        pub has_gpu_memory: AtomicU32,
        /// How many tiers of the key table have been used.
        pub key_tiers: AtomicU32,
        /// The GUIDs of its ports on a subnet. Zero on the other links.
        pub port_guids: [AtomicU64; MAX_PORTS],
        /// A bit for each port. After setting one, the owner changes the version of each of that port's queue pairs.
        pub ports_down: AtomicU32,
        pub lacks_atomics: AtomicU32,
        /// Where `run --require-rdma` counts its traffic, or zero.
        pub tally: AtomicU64,
        /// By number, the id of each process that it has connected a queue pair to.
        pub connected: [AtomicU32; MAX_PROCESSES],
        pub other_gids: [OtherGids; MAX_PORTS],
        pub attachments_used: AtomicU32,
        pub attachments: [Attachment; MAX_ATTACHMENTS],
    }

    /// Packets that were not taken. Whoever drops one counts it.
    #[repr(align(64))]
    pub struct Counters {
        pub discarded: AtomicU64,
        pub bad_pkeys: AtomicU32,
        pub bad_qkeys: AtomicU32,
    }

    pub struct Live {
        pub presence: Presence,
        /// Wakes the owner's progress thread, which then drains the sets below, and looks at `has_stuck_lock`.
        pub doorbell: Doorbell,
        /// Wakes a poller that has given way.
        pub poller: Doorbell,
        pub signalled_qps: SharedSet<{ MAX_QP / 64 }>,
        pub signalled_srqs: SharedSet<{ MAX_SRQ / 64 }>,
        pub signalled_cqs: SharedSet<{ MAX_CQ / 64 }>,
        /// Receive queues with a receive that was claimed, and could be neither used nor given back.
        pub queues_to_rebuild: SharedSet<{ MAX_QUEUES / 64 }>,
        /// A stopped process holds one of the locks of atomics.
        pub has_stuck_lock: AtomicU32,
        /// Processes whose requests wait for the owner to post a receive, ready a queue pair or empty a lane.
        pub waiters: SharedSet<{ MAX_PROCESSES / 64 }>,
        /// Completion queues with an event that their channel has yet to collect.
        pub fired: SharedSet<{ MAX_CQ / 64 }>,
        pub last_ticket: AtomicU64,
        pub counters: Counters,
        pub lanes_in_use: SharedSet<{ MOST_LANES / 64 }>,
        pub rings_in_use: SharedSet<{ MAX_RINGS / 64 }>,
        /// Rings that have been opened or closed since the owner last looked.
        pub signalled_rings: SharedSet<{ MAX_RINGS / 64 }>,
        /// Processes that copy through the owner's `/proc/PID/mem`, where no guard can stop a copy.
        pub unguarded: SharedSet<{ MAX_PROCESSES / 64 }>,
        atomic_locks: [AtomicLock; 1 << ATOMIC_LOCK_BITS],
        pub hazards: Hazards,
        /// Key slots of windows that have been invalidated.
        pub revoked: SharedSet<{ KEY_SLOTS / 64 }>,
    }

    #[repr(align(64))]
    struct AtomicLock {
        lock: OwnedLock,
    }
}

impl std::ops::Deref for Arena {
    type Target = Header;

    #[inline(always)]
    fn deref(&self) -> &Header {
        &self.header
    }
}

/// Whether the owner of this arena has connected a queue pair to that process.
pub fn is_connected(arena: BorrowedFd<'_>, process: ProcessId) -> bool {
    let (mut word, offset) = ([0; 4], std::mem::offset_of!(Published, connected) + 4 * process.number());
    rustix::io::pread(arena, &mut word, offset as u64).is_ok() && u32::from_ne_bytes(word) == process.bits()
}

/// Cuts a file into zones, from its header on.
struct Layout<'a> {
    file: ZoneFile<'a>,
    used: usize,
}

impl Layout<'_> {
    fn zone(&mut self, bytes: usize, is_read_only: bool) -> io::Result<Zone> {
        let start = self.used;
        self.used += bytes.next_multiple_of(WINDOW_UNIT);
        Zone::new(self.file, start..self.used, is_read_only)
    }

    fn table<T>(&mut self, count: usize, is_read_only: bool) -> io::Result<Table<T>> {
        Ok(Table(self.zone(count * size_of::<T>().next_power_of_two(), is_read_only)?, PhantomData))
    }
}

impl Arena {
    /// Makes an empty arena, and the descriptor by which other processes open it.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let most = LEAST_FILE_BYTES + MOST_VARIABLE_BYTES.iter().sum::<usize>();
        let file = sys::sealed_file("softfabric", sys::file_size_limit().clamp(LEAST_FILE_BYTES, most))?;
        Ok((Self::map(ZoneFile::Kept(&Arc::new(file.try_clone()?.into())), false)?, file))
    }

    /// Opens another process's.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        Self::map(ZoneFile::Kept(&Arc::new(file.into())), true)
    }

    /// As [`Self::open`], for a descriptor that cannot be kept.
    pub fn open_lent(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(ZoneFile::Lent(file), true)
    }

    fn map(file: ZoneFile<'_>, is_foreign: bool) -> io::Result<Self> {
        let (descriptor, kept) = match file {
            ZoneFile::Kept(file) => (file.as_fd(), Some(file.clone())),
            ZoneFile::Lent(file) => (file, None),
        };
        let size = Some(rustix::fs::fstat(descriptor)?.st_size as usize).filter(|&size| size >= LEAST_FILE_BYTES);
        let size = size.ok_or(Errno::PROTO)?;
        let header = Segment::open(descriptor, if is_foreign { size_of::<Published>() } else { 0 })?;
        let mut layout = Layout { file, used: size_of::<Header>() };
        let (qp_records, qps) = (layout.table(MAX_QP, is_foreign)?, layout.table(MAX_QP, false)?);
        let (queue_records, queues) = (layout.table(MAX_QUEUES, is_foreign)?, layout.table(MAX_QUEUES, false)?);
        let (cq_records, keys) = (layout.table(MAX_CQ, is_foreign)?, layout.table(KEY_RECORDS, is_foreign)?);
        let (left, wanted) = ((size - layout.used) / WINDOW_UNIT, MOST_VARIABLE_BYTES.iter().sum::<usize>());
        let [heap, lanes, rings] = MOST_VARIABLE_BYTES.map(|most| most.min(most * left / wanted * WINDOW_UNIT));
        let (heap, lanes) = (layout.zone(heap, false)?, Table(layout.zone(lanes, false)?, PhantomData));
        let (rings_start, rings) = (layout.used, layout.zone(rings, false)?);
        Ok(Self {
            header,
            file: kept,
            qp_records,
            qps,
            queue_records,
            queues,
            cq_records,
            keys,
            heap,
            lanes,
            rings,
            rings_start,
        })
    }

    pub fn file(&self) -> Option<&ParentOnly> {
        self.file.as_deref()
    }

    #[inline(always)]
    pub fn qp_record(&self, slot: usize) -> Option<&QpRecord> {
        self.qp_records.get(slot)
    }

    #[inline(always)]
    pub fn qp_live(&self, slot: usize) -> Option<&QpLive> {
        self.qps.get(slot)
    }

    #[inline(always)]
    pub fn queue_record(&self, index: usize) -> Option<&QueueRecord> {
        self.queue_records.get(index)
    }

    #[inline(always)]
    pub fn queue_live(&self, index: usize) -> Option<&QueueLive> {
        self.queues.get(index)
    }

    #[inline(always)]
    pub fn receives(&self, index: usize) -> Option<Receives<'_>> {
        let (record, live) = (self.queue_record(index)?, self.queue_live(index)?);
        let words = self.heap.words(8 * Some(record.ring.load(Acquire) as usize).filter(|&offset| offset != 0)?)?;
        let (slots, max_sge) = (record.mask.load(Relaxed) as usize + 1, record.max_sge.load(Relaxed).into());
        let busy = sys::view(words, Receives::flags_offset(slots, max_sge), slots)?;
        Some(Receives::new(record, live, words, busy))
    }

    /// As [`Self::receives`], for one who would claim. The caller's hazard must be set.
    #[inline(always)]
    pub fn open_receives(&self, index: usize) -> Option<Receives<'_>> {
        if self.queue_record(index)?.paused.load(SeqCst) == 0 { self.receives(index) } else { None }
    }

    #[inline(always)]
    pub fn cq_record(&self, slot: usize) -> Option<&CqRecord> {
        self.cq_records.get(slot)
    }

    #[inline(always)]
    pub fn cq(&self, slot: usize) -> Option<(&CqRecord, &CqLive)> {
        let record = self.cq_record(slot)?;
        Some((record, self.at(record.live.load(Acquire))?))
    }

    /// Leaves an event for the queue's channel. The channel's descriptor must be written next.
    pub fn record_event(&self, slot: usize, cq: &CqLive) {
        self.live.presence.note_event(sys::clock());
        cq.events.record(self.live.last_ticket.fetch_add(1, Relaxed));
        self.live.fired.insert(slot);
    }

    /// The lock that makes an atomic's read and write of this address one step.
    #[inline]
    pub fn atomic_lock(&self, address: u64) -> &OwnedLock {
        let hash = (address / 8).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - ATOMIC_LOCK_BITS);
        &self.live.atomic_locks[hash as usize].lock
    }

    pub fn atomic_locks(&self) -> impl Iterator<Item = &OwnedLock> {
        self.live.atomic_locks.iter().map(|line| &line.lock)
    }

    /// Asks the owner's progress thread to look at one member of a set.
    pub fn signal<const WORDS: usize>(&self, set: &SharedSet<WORDS>, slot: usize) {
        set.insert(slot);
        self.live.doorbell.ring();
    }
}
