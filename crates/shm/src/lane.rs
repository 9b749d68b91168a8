//! A lane carries receive completions from one process into one completion queue, for messages that the requester has put
//! in place itself.
//!
//! An entry's sequence number is written last, so a producer that dies leaves no half entry. The owner never waits for one.

use std::sync::atomic::Ordering::*;

use verbs::{Completion, CompletionFlags, Opcode};
use wire::{Code, Qpn, WcStatus};

use crate::sync::{AtomicU16, AtomicU32, AtomicU64, fence, shared_structs};
use crate::{CqLive, MAX_LANE_SLOTS, ProcessId};

/// In place of a writer: the owner is freeing the lane.
const CLOSED: u32 = u32::MAX;
/// Beside [`CompletionFlags`] in a slot.
const WRITE: u8 = 1 << 7;

shared_structs! {
    pub struct Lane {
        producer: Producer,
        consumer: Consumer,
        slots: [Slot; MAX_LANE_SLOTS],
    }

    /// Changed by the writer, but for `writer` and `is_active`, which the owner takes away.
    #[repr(align(128))]
    struct Producer {
        /// The completion queue and process number that the lane serves, plus one; zero while it is free.
        serves: AtomicU32,
        writer: AtomicU32,
        /// The owner polls the lane.
        is_active: AtomicU32,
        /// For how many microseconds datagrams have waited for this receiver, less what it has earned back.
        waited: AtomicU32,
        tail: AtomicU32,
        /// Slots promised to copies that are under way.
        reserved: AtomicU32,
        /// The number of the lane in which the writer has gone on, or zero.
        next: AtomicU16,
    }

    /// Changed by the owner alone.
    #[repr(align(128))]
    struct Consumer {
        mask: AtomicU32,
        head: AtomicU32,
    }

    pub struct Slot {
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
            flags: flags - CompletionFlags::SOLICITED,
            is_solicited: flags.contains(CompletionFlags::SOLICITED),
            service_level,
            ..Completion::new(id, self.qpn, opcode, self.status)
        }
    }
}

/// Which receive a completion is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub queue: usize,
    pub epoch: u32,
    pub slot: u32,
}

impl Lane {
    #[inline(always)]
    fn entry(&self, position: u32) -> Option<&Slot> {
        let slot = &self.slots[(position & self.consumer.mask.load(Relaxed)) as usize % MAX_LANE_SLOTS];
        (slot.sequence.load(Acquire) == position.wrapping_add(1)).then_some(slot)
    }

    pub(crate) fn open(&self, me: ProcessId, serves: u32, mask: u32) {
        self.consumer.mask.store(mask, Relaxed);
        self.producer.writer.store(me.bits(), Relaxed);
        self.producer.serves.store(serves, Release);
    }

    /// Makes the caller its writer, in place of a dead process that had the same number. `None` if it is another's by now.
    #[inline(always)]
    pub(crate) fn adopt(&self, me: ProcessId, serves: u32) -> Option<()> {
        let Self { producer, .. } = self;
        (producer.serves.load(Acquire) == serves).then_some(())?;
        match producer.writer.load(Acquire) {
            writer if writer == me.bits() => {}
            0 | CLOSED => return None,
            dead => {
                ProcessId::from_bits(dead).number().eq(&me.number()).then_some(())?;
                producer.writer.compare_exchange(dead, me.bits(), AcqRel, Relaxed).ok()?;
                producer.reserved.store(0, Relaxed);
                // It may have died between an entry and its count, or before it had told the owner.
                if self.entry(producer.tail.load(Relaxed)).is_some() {
                    producer.tail.fetch_add(1, Relaxed);
                }
                producer.is_active.store(0, Relaxed);
            }
        }
        Some(())
    }

    /// Keeps any further writer out, if it is empty and `in_use` does not pick its last. Returns whether it did.
    pub(crate) fn close(&self, in_use: impl Fn(ProcessId) -> bool) -> bool {
        let writer = self.producer.writer.load(Acquire);
        !in_use(ProcessId::from_bits(writer))
            && !self.has_entries()
            && self.next() == 0
            && self.producer.writer.compare_exchange(writer, CLOSED, AcqRel, Relaxed).is_ok()
    }

    /// Makes it free again, but for the slots that it returns, which the caller zeroes.
    pub(crate) fn clear(&self) -> &[Slot] {
        let Self { producer, consumer, slots } = self;
        let used =
            (consumer.head.load(Relaxed) as usize).min(consumer.mask.load(Relaxed) as usize + 1).min(slots.len());
        let Producer { serves, writer, is_active, waited, tail, reserved, next } = producer;
        serves.store(0, Relaxed);
        [writer, is_active, waited, tail, reserved, &consumer.head].iter().for_each(|field| field.store(0, Release));
        next.store(0, Release);
        &slots[..used]
    }

    #[inline(always)]
    pub(crate) fn next(&self) -> u16 {
        self.producer.next.load(Acquire)
    }

    #[inline(always)]
    pub fn has_entries(&self) -> bool {
        self.entry(self.consumer.head.load(Relaxed)).is_some()
    }

    #[inline(always)]
    pub fn writer(&self) -> ProcessId {
        ProcessId::from_bits(self.producer.writer.load(Relaxed))
    }

    /// Whether the owner may stop polling an idle lane. Either this sees a new entry, or its writer sees the flag.
    pub fn deactivate(&self) -> bool {
        self.producer.is_active.store(0, Relaxed);
        fence(SeqCst);
        !self.has_entries() && self.next() == 0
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
}

impl<'a> LaneWriter<'a> {
    #[inline(always)]
    pub(crate) fn new(lane: &'a Lane, cq: &'a CqLive, process: usize) -> Self {
        Self { lane, cq, process, mask: lane.consumer.mask.load(Relaxed) }
    }

    /// Hands what has been promised over to an open lane, which has this number.
    pub(crate) fn go_on_in(&self, next: &'a Lane, number: u16) -> Self {
        let (old, new) = (&self.lane.producer, &next.producer);
        new.reserved.store(old.reserved.load(Relaxed), Relaxed);
        new.waited.store(old.waited.load(Relaxed), Relaxed);
        old.next.store(number, Release);
        Self::new(next, self.cq, self.process)
    }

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

    /// For how many microseconds datagrams have waited for this receiver.
    pub fn waited(&self) -> &'a AtomicU32 {
        &self.lane.producer.waited
    }

    /// The caller has checked for room. It ends with a fence, so the caller may look next whether the queue is armed.
    pub fn publish(&self, place: Place, completion: &RecvCompletion) {
        let producer = &self.lane.producer;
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
        fence(SeqCst);
        if producer.is_active.load(Relaxed) == 0 {
            producer.is_active.store(1, Relaxed);
            self.cq.newly_active.insert(self.process);
            self.cq.needs_scan.store(1, SeqCst);
        }
    }
}
