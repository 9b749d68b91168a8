//! The producer's end of a lane: finding room, and publishing a completion with its payload.

use std::sync::atomic::Ordering::*;

use sys::Span;

use super::{
    ACTIVE, AHEAD, DATA_BYTES, DEFERRED, GIVEN_UP, IN_LINE, LINES_AT_ONCE, LISTED, Lane, Place, Producer,
    RecvCompletion, WRITE,
};
use crate::lock::Held;
use crate::{Arena, CqLive};

/// Gives a lane the `wanted` flags, and puts it where they say.
#[cold]
fn raise_flags(arena: &Arena, index: usize, cq: &CqLive, process: usize, wanted: u32) {
    let flags = &arena.lane(index).header.producer.flags;
    let old = flags.load(Relaxed);
    if wanted & !old & LISTED != 0 {
        arena.live.deferring.insert(index);
    }
    if old & ACTIVE == 0 {
        cq.newly_active.insert(process);
        cq.needs_scan.store(1, SeqCst);
    }
    flags.store((old | wanted) & !GIVEN_UP, Relaxed);
}

pub struct LaneWriter<'a> {
    pub(super) lane: Lane<'a>,
    pub(super) cq: &'a CqLive,
    pub(super) process: usize,
    pub(super) mask: u32,
    pub(super) _held: Held<'a>,
}

impl LaneWriter<'_> {
    #[inline(always)]
    pub(super) fn producer(&self) -> &Producer {
        &self.lane.header.producer
    }

    /// Whether more than `count` entries wait for the owner.
    #[inline(always)]
    pub fn holds_more_than(&self, count: u32) -> bool {
        let producer = self.producer();
        let end = producer.tail.load(Relaxed).wrapping_add(producer.reserved.load(Relaxed));
        end.wrapping_sub(producer.known_head.load(Relaxed)) > count && {
            let head = self.lane.header.consumer.head.load(Acquire);
            producer.known_head.store(head, Relaxed);
            end.wrapping_sub(head) > count
        }
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.holds_more_than(self.mask)
    }

    /// Whether a message with payload would go in without a look at the consumer or a word to it, and leave no more
    /// than `room` waiting.
    #[inline(always)]
    pub fn is_ready(&self, room: u32) -> bool {
        let producer = self.producer();
        let end = producer.tail.load(Relaxed).wrapping_add(producer.reserved.load(Relaxed));
        end.wrapping_sub(producer.known_head.load(Relaxed)) < room.min(self.mask)
            && producer.flags.load(Relaxed) == ACTIVE | LISTED
    }

    /// Where payload of this length would start and end. It never wraps around the ring's end.
    #[inline(always)]
    fn data_place(&self, length: u32) -> (u32, u32) {
        let (tail, size) = (self.producer().data_tail.load(Relaxed), length.next_multiple_of(64));
        let to_end = DATA_BYTES as u32 - tail % DATA_BYTES as u32;
        let start = if size <= to_end { tail } else { tail.wrapping_add(to_end) };
        (start, start.wrapping_add(size))
    }

    #[inline(always)]
    pub fn can_carry(&self, length: u32) -> bool {
        let known = &self.producer().known_data_head;
        length as usize <= IN_LINE || {
            let end = self.data_place(length).1;
            if end.wrapping_sub(known.load(Relaxed)) > DATA_BYTES as u32 {
                known.store(self.lane.header.consumer.data_head.load(Acquire), Relaxed);
            }
            end.wrapping_sub(known.load(Relaxed)) <= DATA_BYTES as u32
        }
    }

    /// Keeps a slot for a completion that is published after a copy, or gives it back.
    pub fn reserve(&self, slots: i32) {
        let reserved = &self.producer().reserved;
        reserved.store(reserved.load(Relaxed).saturating_add_signed(slots), Relaxed);
    }

    pub fn has_given_up(&self) -> bool {
        self.producer().flags.load(Relaxed) & GIVEN_UP != 0
    }

    /// Lasts until the next message is published.
    pub fn give_up(&self) {
        self.producer().flags.fetch_or(GIVEN_UP, Relaxed);
    }

    /// Adds a completion, with its payload if that is deferred. The caller has checked for room.
    #[inline(always)]
    pub fn publish(&self, place: Place, arrival: &RecvCompletion, payload: Option<&[Span<'_>]>) {
        let (producer, length) = (self.producer(), arrival.length);
        let payload = payload.filter(|_| length != 0);
        let wanted = if payload.is_some() { ACTIVE | LISTED } else { ACTIVE };
        if producer.flags.load(Relaxed) & (wanted | GIVEN_UP) != wanted {
            raise_flags(self.lane.arena, self.lane.index, self.cq, self.process, wanted);
        }
        let tail = producer.tail.load(Relaxed);
        let slot = self.lane.slot(tail, self.mask);
        match payload {
            Some(payload) if length as usize > IN_LINE => {
                let (start, end) = self.data_place(length);
                let room = self.lane.ring.data.span(start as usize % DATA_BYTES, length as usize);
                match (payload, room) {
                    ([only], Some(room)) => room.fill(*only),
                    _ => sys::copy(payload, room.as_slice()),
                }
                producer.data_tail.store(end, Relaxed);
                slot.payload[0].store(start.into(), Relaxed);
            }
            Some(payload) => sys::copy(payload, slot.bytes(length as usize).as_slice()),
            None => {}
        }
        self.commit(tail, place, arrival, payload.is_some());
    }

    /// As [`Self::publish`], for a payload of 1 to [`IN_LINE`] bytes and a lane that [`Self::is_ready`].
    /// Returns the address of the next slot.
    #[inline(always)]
    pub fn publish_in_line(&self, place: Place, arrival: &RecvCompletion, payload: Span<'_>) -> usize {
        let tail = self.producer().tail.load(Relaxed);
        if let Some(room) = self.lane.slot(tail, self.mask).bytes(payload.len()) {
            room.fill(payload);
        }
        self.commit(tail, place, arrival, true);
        std::ptr::from_ref(self.lane.slot(tail.wrapping_add(1), self.mask)).addr()
    }

    #[inline(always)]
    fn commit(&self, tail: u32, place: Place, arrival: &RecvCompletion, is_deferred: bool) {
        let (producer, slot, length) = (self.producer(), self.lane.slot(tail, self.mask), arrival.length);
        if is_deferred {
            producer.deferred_until.store(tail.wrapping_add(1), Release);
        }
        let flags =
            arrival.flags.bits() | if arrival.is_write { WRITE } else { 0 } | if is_deferred { DEFERRED } else { 0 };
        slot.length.store(length, Relaxed);
        slot.extra.store(arrival.extra, Relaxed);
        slot.queue.store(place.queue as u16, Relaxed);
        slot.receive.store(place.slot as u16, Relaxed);
        slot.qpn_status.store(arrival.qpn.get() << 8 | arrival.status as u32, Relaxed);
        slot.source_flags.store(arrival.source.get() << 8 | u32::from(flags), Relaxed);
        slot.stamp_level.store(arrival.timestamp << 4 | u64::from(arrival.service_level & 15), Relaxed);
        slot.sequence.store(tail.wrapping_add(1), Release);
        producer.tail.store(tail.wrapping_add(1), Relaxed);
        sys::prefetch_for_write(self.lane.slot(tail.wrapping_add(AHEAD), self.mask));
        if tail.is_multiple_of(LINES_AT_ONCE) {
            self.take_lines(tail.wrapping_add(LINES_AT_ONCE));
        }
    }

    /// Stores to [`LINES_AT_ONCE`] slots from `first`, if the owner is done with them.
    #[inline(always)]
    fn take_lines(&self, first: u32) {
        if first.wrapping_add(LINES_AT_ONCE).wrapping_sub(self.producer().known_head.load(Relaxed)) <= self.mask {
            (0..LINES_AT_ONCE)
                .for_each(|step| self.lane.slot(first.wrapping_add(step), self.mask).length.store(0, Relaxed));
        }
    }
}
