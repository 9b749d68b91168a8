//! A lane carries receive completions from one process into one completion queue, and small messages with them.
//!
//! Each completion is one cache line. Its sequence number is written last, so a producer that dies leaves no half entry.
//! Up to 32 bytes of payload share that line; up to [`EAGER_LIMIT`] lie in a ring beside it. Such payload is *deferred*:
//! it reaches the receive's buffer when the owner polls, or sooner if someone *settles* the lane.

mod reader;
mod writer;

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::*};

use sys::{SharedBytes, Span};
use verbs::{Completion, CompletionFlags, Opcode};
use wire::{Qpn, WcStatus};

use super::lock::Held;
use super::{Arena, CqLive, CqRecord, LockOwner, MAX_LANES, OwnedLock};
use crate::{MAX_PROCESSES, ProcessId};
pub use reader::{Entry, LaneReader};
pub use writer::LaneWriter;

pub const MAX_LANE_SLOTS: usize = 1024;
/// Beyond this, one copy by the kernel beats two through the ring. It admits a full datagram with its GRH.
pub const EAGER_LIMIT: u32 = 4096 + 64;
/// How many entries or receives ahead a stream fetches: about as many as pass during one trip between distant cores.
pub const AHEAD: u32 = 24;
/// How many cache lines a stream takes back from their reader at once, by storing to them. The next lock waits for a store to
/// such a line, but for a row of them hardly longer than for one. Prefetching should do as well, and on some hosts does nothing.
pub const LINES_AT_ONCE: u32 = 8;
pub const IN_LINE: usize = 32;
const DATA_BYTES: usize = 64 * 1024;

/// The owner polls the lane.
const ACTIVE: u32 = 1;
/// The lane is in the arena's `deferring` set.
const LISTED: u32 = 1 << 1;
/// Datagrams no longer wait for this receiver.
const GIVEN_UP: u32 = 1 << 2;

/// Beside [`CompletionFlags`] in a slot.
const DEFERRED: u8 = 1 << 6;
const WRITE: u8 = 1 << 7;

sys::shared_structs! {
    pub struct Header {
        producer: Producer,
        consumer: Consumer,
    }

    /// Changed under `lock`, which others take only to retire a flag or the lane itself.
    #[repr(align(128))]
    struct Producer {
        lock: OwnedLock,
        /// The completion queue and process number that the lane serves, plus one; zero while it is free.
        serves: AtomicU32,
        writer: AtomicU32,
        flags: AtomicU32,
        tail: AtomicU32,
        data_tail: AtomicU32,
        /// Slots promised to copies that are under way.
        reserved: AtomicU32,
        /// One past the last deferred entry.
        deferred_until: AtomicU32,
        /// The consumer's positions when last read, which spares most messages that cache line.
        known_head: AtomicU32,
        known_data_head: AtomicU32,
    }

    /// Changed under `lock`, by the owner or by whoever settles. Positions move after the copy, so a death repeats it.
    #[repr(align(128))]
    struct Consumer {
        lock: OwnedLock,
        mask: AtomicU32,
        head: AtomicU32,
        data_head: AtomicU32,
        /// Entries before this position have their payload in place.
        settled: AtomicU32,
    }

    #[repr(align(4096))]
    pub struct Ring {
        slots: [Slot; MAX_LANE_SLOTS],
        data: SharedBytes<DATA_BYTES>,
    }

    #[repr(align(64))]
    struct Slot {
        sequence: AtomicU32,
        length: AtomicU32,
        extra: AtomicU32,
        queue: AtomicU16,
        receive: AtomicU16,
        /// The receiving queue pair, above the status.
        qpn_status: AtomicU32,
        /// The sending queue pair, above the flags.
        source_flags: AtomicU32,
        /// The service level, below a timestamp.
        stamp_level: AtomicU64,
        /// Small payload, or where in the data ring larger payload starts.
        payload: [AtomicU64; IN_LINE / 8],
    }
}

/// What a receive's completion says of the message.
#[derive(Clone, Copy, Debug)]
pub struct RecvCompletion {
    pub qpn: Qpn,
    pub source: Qpn,
    pub length: u32,
    pub extra: u32,
    pub flags: CompletionFlags,
    pub status: WcStatus,
    pub service_level: u8,
    /// A write with immediate data, not a send.
    pub is_write: bool,
    pub timestamp: u64,
}

impl Slot {
    #[inline(always)]
    fn bytes(&self, length: usize) -> Option<Span<'_>> {
        sys::view::<SharedBytes<IN_LINE>>(&self.payload, 0, 1)?[0].span(0, length)
    }
}

impl RecvCompletion {
    /// A plain send that succeeded.
    #[inline(always)]
    pub fn new(qpn: Qpn, source: Qpn, length: u32) -> Self {
        let (flags, status) = (CompletionFlags::empty(), WcStatus::Success);
        Self { qpn, source, length, extra: 0, flags, status, service_level: 0, is_write: false, timestamp: 0 }
    }

    #[inline]
    pub fn completion(&self, id: u64, status: WcStatus) -> Completion {
        let opcode = if self.is_write { Opcode::ReceiveWrite } else { Opcode::Receive };
        let Self { timestamp, source, length, extra, flags, service_level, .. } = *self;
        let base = Completion::new(id, self.qpn, opcode, status);
        Completion { timestamp, source, length, extra, flags, service_level, ..base }
    }
}

/// Which receive a completion is for.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub queue: usize,
    pub slot: u32,
}

#[derive(Clone, Copy)]
pub struct Lane<'a> {
    pub index: usize,
    arena: &'a Arena,
    header: &'a Header,
    ring: &'a Ring,
}

#[inline(always)]
fn service(cq: usize, process: usize) -> u32 {
    (cq * MAX_PROCESSES + process + 1) as u32
}

/// How far `to` is ahead of `from`, or zero if it is behind.
#[inline(always)]
fn ahead(to: u32, from: u32) -> u32 {
    (to.wrapping_sub(from) as i32).max(0) as u32
}

impl Arena {
    #[inline(always)]
    pub fn lane(&self, index: usize) -> Lane<'_> {
        let index = index % MAX_LANES;
        Lane { index, arena: self, header: &self.live.lanes[index], ring: &self.rings[index] }
    }

    #[inline(always)]
    pub fn lane_of(&self, cq: &CqLive, process: usize) -> Option<Lane<'_>> {
        Some(self.lane(usize::from(cq.lanes[process % MAX_PROCESSES].load(Acquire).checked_sub(1)?)))
    }

    /// Locks the caller's lane, making it if need be. `None` if it is not to be had just now.
    pub fn write_lane<'a>(
        &'a self,
        me: &impl LockOwner,
        slot: usize,
        record: &CqRecord,
        cq: &'a CqLive,
    ) -> Option<LaneWriter<'a>> {
        let process = me.id().number();
        let lane =
            self.lane_of(cq, process).or_else(|| self.open_lane(slot, record.lane_mask.load(Relaxed), cq, process))?;
        let writer =
            LaneWriter { lane, cq, process, mask: record.lane_mask.load(Relaxed), _held: lane.lock_producer(me)? };
        // It may have been closed, and given to another, since it was looked up.
        if writer.producer().serves.load(Relaxed) != service(slot, process) {
            return None;
        }
        if lane.writer() != me.id() {
            writer.producer().writer.store(me.id().bits(), Relaxed);
            writer.producer().reserved.store(0, Relaxed);
        }
        Some(writer)
    }

    #[cold]
    fn open_lane(&self, slot: usize, mask: u32, cq: &CqLive, process: usize) -> Option<Lane<'_>> {
        let lane = self.lane(self.live.lanes_in_use.insert_lowest()?);
        lane.header.consumer.mask.store(mask, Relaxed);
        lane.header.producer.serves.store(service(slot, process), Relaxed);
        if cq.lanes[process].compare_exchange(0, lane.index as u16 + 1, AcqRel, Relaxed).is_err() {
            lane.header.producer.serves.store(0, Relaxed);
            self.live.lanes_in_use.remove(lane.index);
        }
        self.lane_of(cq, process)
    }
}

impl<'a> Lane<'a> {
    /// Starts to take the next slot's line from the poller, which then overlaps with the checks before a message.
    #[inline(always)]
    pub fn prepare(&self, mask: u32) {
        sys::prefetch_for_write(self.slot(self.header.producer.tail.load(Relaxed), mask));
    }

    /// Locks a lane that the caller has written to before. It may be another's by now, unless the queue pair still exists.
    #[inline(always)]
    pub fn try_write(self, me: &impl LockOwner, mask: u32, cq: &'a CqLive) -> Option<LaneWriter<'a>> {
        let held = self.header.producer.lock.try_lock(me)?;
        Some(LaneWriter { lane: self, cq, process: me.id().number(), mask, _held: held })
    }

    #[inline(always)]
    fn slot(&self, position: u32, mask: u32) -> &'a Slot {
        &self.ring.slots[(position & mask) as usize % MAX_LANE_SLOTS]
    }

    #[inline(always)]
    fn entry(&self, position: u32) -> Option<Entry<'a>> {
        let slot = self.slot(position, self.header.consumer.mask.load(Relaxed));
        (slot.sequence.load(Acquire) == position.wrapping_add(1)).then_some(Entry { slot, ring: self.ring, position })
    }

    #[inline(always)]
    fn lock_producer(&self, me: &impl LockOwner) -> Option<Held<'a>> {
        let producer = &self.header.producer;
        let held = producer.lock.lock_briefly(me)?;
        if held.inherited && self.entry(producer.tail.load(Relaxed)).is_some() {
            producer.tail.fetch_add(1, Relaxed);
        }
        Some(held)
    }

    pub fn is_being_written(&self) -> bool {
        self.header.producer.lock.is_held()
    }

    /// Waits for the message that is being written. False if a stopped process is in the middle of one.
    pub fn wait_for_writer(&self, me: &impl LockOwner) -> bool {
        !self.is_being_written() || self.lock_producer(me).is_some()
    }

    #[inline(always)]
    pub fn has_entries(&self) -> bool {
        self.entry(self.header.consumer.head.load(Acquire)).is_some()
    }

    /// How many entries the owner has yet to take. The producer moves its tail after it has published, so the count may
    /// lack a message that is being written.
    pub fn waiting(&self) -> u32 {
        let Header { producer, consumer } = self.header;
        if self.has_entries() { ahead(producer.tail.load(Acquire), consumer.head.load(Acquire)).max(1) } else { 0 }
    }

    /// As [`Self::has_entries`], for the poller. It also fetches the slot after, which it will look at as soon as it has
    /// taken the entry, so that the message does not wait for a second cache line.
    #[inline(always)]
    pub fn expect_entry(&self) -> bool {
        let consumer = &self.header.consumer;
        sys::prefetch(self.slot(consumer.head.load(Relaxed).wrapping_add(1), consumer.mask.load(Relaxed)));
        self.has_entries()
    }

    #[inline(always)]
    pub fn writer(&self) -> ProcessId {
        ProcessId::from_bits(self.header.producer.writer.load(Relaxed))
    }

    /// The first position whose payload may not be in place, and how many follow it.
    pub fn unsettled(&self) -> (u32, u32) {
        let consumer = &self.header.consumer;
        let head = consumer.head.load(Acquire);
        let first = head.wrapping_add(ahead(consumer.settled.load(Acquire), head));
        (first, ahead(self.header.producer.deferred_until.load(Acquire), first).min(MAX_LANE_SLOTS as u32))
    }

    /// Unless the caller holds the consumer's lock, these may be overwritten as they are read.
    pub fn unsettled_entries(self) -> impl Iterator<Item = Entry<'a>> {
        let (first, count) = self.unsettled();
        (0..count).map_while(move |step| self.entry(first.wrapping_add(step)))
    }

    /// Takes a drained lane out of the `deferring` set. The producer puts it back with its next deferred message.
    pub fn unlist(&self, me: &impl LockOwner) {
        if let Some(_held) = self.header.producer.lock.try_lock(me).filter(|_| self.unsettled().1 == 0) {
            self.header.producer.flags.fetch_and(!LISTED, Relaxed);
            self.arena.live.deferring.remove(self.index);
        }
    }

    /// Whether the owner may stop polling an idle lane. The producer activates it again before its next message.
    pub fn deactivate(&self, me: &impl LockOwner) -> bool {
        let held = self.header.producer.lock.try_lock(me).filter(|_| !self.has_entries());
        held.inspect(|_| _ = self.header.producer.flags.fetch_and(!ACTIVE, Relaxed)).is_some()
    }

    #[inline(always)]
    pub fn read(self, me: &impl LockOwner) -> Option<LaneReader<'a>> {
        Some(LaneReader { _held: self.header.consumer.lock.lock_briefly(me)?, lane: self })
    }

    /// Frees a lane that is empty, unless `in_use` says otherwise of its last writer.
    pub fn close(self, me: &impl LockOwner, cq: &CqLive, process: usize, in_use: impl Fn(ProcessId) -> bool) {
        let (Some(_writing), Some(_reading)) = (self.lock_producer(me), self.read(me)) else { return };
        if self.has_entries() || in_use(self.writer()) {
            return;
        }
        let Header { producer, consumer } = self.header;
        cq.lanes[process].store(0, Release);
        self.arena.live.deferring.remove(self.index);
        // Positions run on from one use of a lane to the next, so old entries need no clearing.
        let (mut head, mut data_head) = (consumer.head.load(Relaxed), consumer.data_head.load(Relaxed));
        if head > 256 || data_head > 16 * 1024 {
            sys::release_pages(std::slice::from_ref(self.ring));
            (head, data_head) = (0, 0);
        }
        let positions =
            [&producer.tail, &producer.deferred_until, &producer.known_head, &consumer.head, &consumer.settled];
        positions.iter().for_each(|position| position.store(head, Relaxed));
        [&producer.data_tail, &producer.known_data_head, &consumer.data_head]
            .iter()
            .for_each(|position| position.store(data_head, Relaxed));
        [&producer.serves, &producer.writer, &producer.flags, &producer.reserved]
            .iter()
            .for_each(|field| field.store(0, Relaxed));
        self.arena.live.lanes_in_use.remove(self.index);
    }
}
