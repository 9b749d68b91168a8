//! A lane carries receive completions from one process into one completion queue, for messages that the requester has put
//! in place itself.
//!
//! An entry's sequence number is written last, so a producer that dies leaves no half entry. The owner never waits for one.

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::*};

use verbs::{Completion, CompletionFlags, Opcode};
use wire::{Code, Qpn, WcStatus};

use crate::lock::Held;
use crate::{Arena, CqLive, CqRecord, LockOwner, MAX_PROCESSES, OwnedLock, ProcessId};

pub const MAX_LANE_SLOTS: usize = 1024;

/// The owner polls the lane.
const ACTIVE: u32 = 1;
/// Datagrams no longer wait for this receiver.
const GIVEN_UP: u32 = 1 << 1;
/// Beside [`CompletionFlags`] in a slot.
const WRITE: u8 = 1 << 7;

sys::shared_structs! {
    pub struct Lane {
        producer: Producer,
        consumer: Consumer,
        slots: [Slot; MAX_LANE_SLOTS],
    }

    /// Changed under `lock`, which the owner only ever tries, to retire a flag or the lane itself.
    #[repr(align(128))]
    struct Producer {
        lock: OwnedLock,
        /// The completion queue and process number that the lane serves, plus one; zero while it is free.
        serves: AtomicU32,
        writer: AtomicU32,
        flags: AtomicU32,
        tail: AtomicU32,
        /// Slots promised to copies that are under way.
        reserved: AtomicU32,
    }

    /// Changed by the owner alone.
    #[repr(align(128))]
    struct Consumer {
        mask: AtomicU32,
        head: AtomicU32,
    }

    struct Slot {
        sequence: AtomicU32,
        length: AtomicU32,
        extra: AtomicU32,
        epoch: AtomicU32,
        queue: AtomicU16,
        receive: AtomicU16,
        /// The receiving queue pair, above the status.
        qpn_status: AtomicU32,
        /// The sending queue pair, above the flags.
        source_flags: AtomicU32,
        /// The service level, below a timestamp.
        stamp_level: AtomicU64,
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

impl RecvCompletion {
    /// A plain send that succeeded.
    #[inline(always)]
    pub fn new(qpn: Qpn, source: Qpn, length: u32) -> Self {
        let (flags, status) = (CompletionFlags::empty(), WcStatus::Success);
        Self { qpn, source, length, extra: 0, flags, status, service_level: 0, is_write: false, timestamp: 0 }
    }

    #[inline(always)]
    pub fn completion(&self, id: u64) -> Completion {
        let opcode = if self.is_write { Opcode::ReceiveWrite } else { Opcode::Receive };
        let Self { timestamp, source, length, extra, flags, service_level, .. } = *self;
        Completion {
            timestamp,
            source,
            length,
            extra,
            flags,
            service_level,
            ..Completion::new(id, self.qpn, opcode, self.status)
        }
    }
}

/// Which receive a completion is for.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub queue: usize,
    pub epoch: u32,
    pub slot: u32,
}

fn service(cq: usize, process: usize) -> u32 {
    (cq * MAX_PROCESSES + process + 1) as u32
}

impl Arena {
    #[inline(always)]
    pub fn lane_of(&self, cq: &CqLive, process: usize) -> Option<&Lane> {
        self.lanes.element(usize::from(cq.lanes[process % MAX_PROCESSES].load(Acquire).checked_sub(1)?))
    }

    /// Locks the caller's lane, making it if need be. `None` if it is not to be had just now.
    pub fn write_lane<'a>(
        &'a self,
        me: &impl LockOwner,
        slot: usize,
        record: &CqRecord,
        cq: &'a CqLive,
    ) -> Option<LaneWriter<'a>> {
        let (process, mask) = (me.id().number(), record.lane_mask.load(Relaxed));
        let lane = self.lane_of(cq, process).or_else(|| self.open_lane(slot, mask, cq, process))?;
        let writer = LaneWriter { lane, cq, process, mask, _held: lane.lock_producer(me)? };
        // It may have been closed, and given to another, since it was looked up.
        if lane.producer.serves.load(Relaxed) != service(slot, process) {
            return None;
        } else if lane.writer() != me.id() {
            lane.producer.writer.store(me.id().bits(), Relaxed);
            lane.producer.reserved.store(0, Relaxed);
        }
        Some(writer)
    }

    #[cold]
    fn open_lane(&self, slot: usize, mask: u32, cq: &CqLive, process: usize) -> Option<&Lane> {
        let index = self.live.lanes_in_use.insert_lowest()?;
        let is_installed = self.lanes.element::<Lane>(index).is_some_and(|lane| {
            lane.consumer.mask.store(mask, Relaxed);
            lane.producer.serves.store(service(slot, process), Relaxed);
            cq.lanes[process].compare_exchange(0, index as u16 + 1, AcqRel, Relaxed).is_ok()
        });
        if !is_installed {
            self.live.lanes_in_use.remove(index);
        }
        self.lane_of(cq, process)
    }

    /// Frees a process's lane if it is empty, unless `in_use` says otherwise of its last writer.
    pub fn close_lane(&self, me: &impl LockOwner, cq: &CqLive, process: usize, in_use: impl Fn(ProcessId) -> bool) {
        let Some(lane) = self.lane_of(cq, process) else { return };
        let Some(_held) = lane.lock_producer(me).filter(|_| !lane.has_entries() && !in_use(lane.writer())) else {
            return;
        };
        let (index, Lane { producer, consumer, slots }) = (cq.lanes[process].swap(0, Release), lane);
        sys::release_pages(&slots[..(producer.tail.load(Relaxed) as usize).min(MAX_LANE_SLOTS)]);
        let fields =
            [&producer.serves, &producer.writer, &producer.flags, &producer.reserved, &producer.tail, &consumer.head];
        fields.iter().for_each(|field| field.store(0, Relaxed));
        self.live.lanes_in_use.remove(usize::from(index).wrapping_sub(1));
    }
}

impl Lane {
    #[inline(always)]
    fn entry(&self, position: u32) -> Option<&Slot> {
        let slot = &self.slots[(position & self.consumer.mask.load(Relaxed)) as usize % MAX_LANE_SLOTS];
        (slot.sequence.load(Acquire) == position.wrapping_add(1)).then_some(slot)
    }

    #[inline(always)]
    fn lock_producer(&self, me: &impl LockOwner) -> Option<Held<'_>> {
        let held = self.producer.lock.lock_briefly(me)?;
        if held.inherited && self.entry(self.producer.tail.load(Relaxed)).is_some() {
            self.producer.tail.fetch_add(1, Relaxed);
        }
        Some(held)
    }

    pub fn is_being_written(&self) -> bool {
        self.producer.lock.is_held()
    }

    #[inline(always)]
    pub fn has_entries(&self) -> bool {
        self.entry(self.consumer.head.load(Relaxed)).is_some()
    }

    #[inline(always)]
    pub fn writer(&self) -> ProcessId {
        ProcessId::from_bits(self.producer.writer.load(Relaxed))
    }

    /// Whether the owner may stop polling an idle lane. The producer activates it again before its next entry.
    pub fn deactivate(&self, me: &impl LockOwner) -> bool {
        let held = self.producer.lock.try_lock(me).filter(|_| !self.has_entries());
        held.inspect(|_| _ = self.producer.flags.fetch_and(!ACTIVE, Relaxed)).is_some()
    }

    /// Takes the oldest entry. Only the owner does, one thread at a time.
    #[inline]
    pub fn pop(&self) -> Option<(Place, RecvCompletion)> {
        let head = self.consumer.head.load(Relaxed);
        let slot = self.entry(head)?;
        let (qpn_status, source_flags) = (slot.qpn_status.load(Relaxed), slot.source_flags.load(Relaxed));
        let (queue, epoch, stamp_level) =
            (slot.queue.load(Relaxed).into(), slot.epoch.load(Relaxed), slot.stamp_level.load(Relaxed));
        let place = Place { queue, epoch, slot: slot.receive.load(Relaxed).into() };
        let completion = RecvCompletion {
            qpn: Qpn::new(qpn_status >> 8),
            source: Qpn::new(source_flags >> 8),
            length: slot.length.load(Relaxed),
            extra: slot.extra.load(Relaxed),
            flags: CompletionFlags::from_bits_truncate(source_flags as u8),
            status: WcStatus::from_number(qpn_status & 0xff).unwrap_or(WcStatus::General),
            service_level: stamp_level as u8 & 15,
            is_write: source_flags as u8 & WRITE != 0,
            timestamp: stamp_level >> 4,
        };
        self.consumer.head.store(head.wrapping_add(1), Release);
        Some((place, completion))
    }
}

pub struct LaneWriter<'a> {
    lane: &'a Lane,
    cq: &'a CqLive,
    process: usize,
    mask: u32,
    _held: Held<'a>,
}

impl LaneWriter<'_> {
    /// Whether more than `count` entries wait for the owner.
    #[inline(always)]
    pub fn holds_more_than(&self, count: u32) -> bool {
        let Lane { producer, consumer, .. } = self.lane;
        let end = producer.tail.load(Relaxed).wrapping_add(producer.reserved.load(Relaxed));
        end.wrapping_sub(consumer.head.load(Acquire)) > count
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.holds_more_than(self.mask)
    }

    /// Keeps a slot for a completion that is published after a copy, or gives it back.
    pub fn reserve(&self, slots: i32) {
        let reserved = &self.lane.producer.reserved;
        reserved.store(reserved.load(Relaxed).saturating_add_signed(slots), Relaxed);
    }

    pub fn has_given_up(&self) -> bool {
        self.lane.producer.flags.load(Relaxed) & GIVEN_UP != 0
    }

    /// Lasts until the next entry is published.
    pub fn give_up(&self) {
        self.lane.producer.flags.fetch_or(GIVEN_UP, Relaxed);
    }

    /// The caller has checked for room.
    pub fn publish(&self, place: Place, completion: &RecvCompletion) {
        let producer = &self.lane.producer;
        if producer.flags.load(Relaxed) & ACTIVE == 0 {
            self.cq.newly_active.insert(self.process);
            self.cq.needs_scan.store(1, SeqCst);
        }
        producer.flags.store(ACTIVE, Relaxed);
        let tail = producer.tail.load(Relaxed);
        let slot = &self.lane.slots[(tail & self.mask) as usize % MAX_LANE_SLOTS];
        let flags = completion.flags.bits() | if completion.is_write { WRITE } else { 0 };
        slot.length.store(completion.length, Relaxed);
        slot.extra.store(completion.extra, Relaxed);
        slot.epoch.store(place.epoch, Relaxed);
        slot.queue.store(place.queue as u16, Relaxed);
        slot.receive.store(place.slot as u16, Relaxed);
        slot.qpn_status.store(completion.qpn.get() << 8 | completion.status as u32, Relaxed);
        slot.source_flags.store(completion.source.get() << 8 | u32::from(flags), Relaxed);
        slot.stamp_level.store(completion.timestamp << 4 | u64::from(completion.service_level & 15), Relaxed);
        slot.sequence.store(tail.wrapping_add(1), Release);
        producer.tail.store(tail.wrapping_add(1), Relaxed);
    }
}
