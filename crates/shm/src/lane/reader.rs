//! The consumer's end of a lane: taking entries, and settling their payload.

use std::sync::atomic::Ordering::*;

use sys::Span;
use wire::{Code, Qpn, WcStatus};

use super::{
    AHEAD, DATA_BYTES, DEFERRED, IN_LINE, Lane, MAX_LANE_SLOTS, Place, RecvCompletion, Ring, Slot, WRITE, ahead,
};
use crate::lock::Held;
use verbs::CompletionFlags;

pub struct LaneReader<'a> {
    pub(super) lane: Lane<'a>,
    pub(super) _held: Held<'a>,
}

impl<'a> LaneReader<'a> {
    /// How many of the waiting entries to take now: at least `enough`, if there are so many. The newest of a stream are
    /// left for next time, as reading near its end would have the processor take lines that the producer is about to write.
    #[inline(always)]
    pub fn measure_run(&self, enough: u32) -> u32 {
        let (lane, consumer) = (&self.lane, &self.lane.header.consumer);
        let (first, mask) = (consumer.head.load(Relaxed), consumer.mask.load(Relaxed));
        if lane.entry(first.wrapping_add(1)).is_none() {
            return 1;
        }
        // The producer moves its tail after it has published, so the tail may lag.
        let waiting = ahead(lane.header.producer.tail.load(Acquire), first).clamp(2, MAX_LANE_SLOTS as u32);
        let run = waiting.saturating_sub(AHEAD).max(enough.min(waiting));
        (2..run.min(AHEAD)).for_each(|step| sys::prefetch(lane.slot(first.wrapping_add(step), mask)));
        run
    }

    /// Hands up to `most` entries of a run to `take`, with whether the payload has yet to be put in place. `take` says
    /// whether to go on.
    #[inline(always)]
    pub fn consume(&self, run: u32, most: u32, mut take: impl FnMut(Entry<'a>, bool) -> bool) {
        let (ring, consumer) = (self.lane.ring, &self.lane.header.consumer);
        let (first, settled) = (consumer.head.load(Relaxed), consumer.settled.load(Relaxed));
        let (mut head, mut data_head) = (first, consumer.data_head.load(Relaxed));
        let (mask, end) = (consumer.mask.load(Relaxed), first.wrapping_add(run.min(most)));
        let stop_fetching = first.wrapping_add(run.saturating_sub(AHEAD));
        while head != end {
            let slot = self.lane.slot(head, mask);
            if slot.sequence.load(Acquire) != head.wrapping_add(1) {
                break;
            }
            if ahead(stop_fetching, head) != 0 {
                sys::prefetch(self.lane.slot(head.wrapping_add(AHEAD), mask));
            }
            let entry = Entry { slot, ring, position: head };
            data_head = entry.data_end().unwrap_or(data_head);
            let goes_on = take(entry, ahead(settled, head) == 0);
            head = head.wrapping_add(1);
            if !goes_on {
                break;
            }
        }
        if ahead(settled, head) == 0 {
            consumer.settled.store(head, Relaxed);
        }
        consumer.data_head.store(data_head, Release);
        consumer.head.store(head, Release);
    }

    /// Has `place` put every deferred payload in its buffer. An entry for which that fails completes with an error.
    pub fn settle(&self, mut place: impl FnMut(Entry<'a>) -> bool) {
        for entry in self.lane.unsettled_entries() {
            if !place(entry) {
                entry.slot.qpn_status.fetch_or(WcStatus::LocalProtection as u32, Relaxed);
            }
            self.lane.header.consumer.settled.store(entry.position.wrapping_add(1), Release);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub(super) slot: &'a Slot,
    pub(super) ring: &'a Ring,
    pub(super) position: u32,
}

impl<'a> Entry<'a> {
    #[inline(always)]
    pub fn place(&self) -> Place {
        Place { queue: self.slot.queue.load(Relaxed).into(), slot: self.slot.receive.load(Relaxed).into() }
    }

    #[inline(always)]
    pub fn arrival(&self) -> RecvCompletion {
        let slot = self.slot;
        let (qpn_status, source_flags) = (slot.qpn_status.load(Relaxed), slot.source_flags.load(Relaxed));
        let stamp_level = slot.stamp_level.load(Relaxed);
        RecvCompletion {
            qpn: Qpn::new(qpn_status >> 8),
            source: Qpn::new(source_flags >> 8),
            length: slot.length.load(Relaxed),
            extra: slot.extra.load(Relaxed),
            flags: CompletionFlags::from_bits_truncate(source_flags as u8),
            status: match qpn_status & 0xff {
                0 => WcStatus::Success,
                number => WcStatus::from_number(number).unwrap_or(WcStatus::General),
            },
            service_level: stamp_level as u8 & 15,
            is_write: source_flags as u8 & WRITE != 0,
            timestamp: stamp_level >> 4,
        }
    }

    /// The arrival and payload of a successful message on a connection that lies in the entry's own line.
    #[inline(always)]
    pub fn in_line(&self) -> Option<(RecvCompletion, Span<'a>)> {
        let slot = self.slot;
        let (qpn_status, source_flags) = (slot.qpn_status.load(Relaxed), slot.source_flags.load(Relaxed));
        let immediate = CompletionFlags::WITH_IMM.bits();
        if qpn_status as u8 != 0 || source_flags as u8 & !immediate != DEFERRED || slot.stamp_level.load(Relaxed) != 0 {
            return None;
        }
        let payload = slot.bytes(slot.length.load(Relaxed) as usize)?;
        let arrival = RecvCompletion::new(Qpn::new(qpn_status >> 8), Qpn::new(source_flags >> 8), payload.len() as u32);
        let flags = CompletionFlags::from_bits_retain(source_flags as u8 & immediate);
        Some((RecvCompletion { extra: slot.extra.load(Relaxed), flags, ..arrival }, payload))
    }

    #[inline(always)]
    fn deferred_length(&self) -> Option<usize> {
        (self.slot.source_flags.load(Relaxed) as u8 & DEFERRED != 0).then(|| self.slot.length.load(Relaxed) as usize)
    }

    #[inline(always)]
    fn data_end(&self) -> Option<u32> {
        let length = self.deferred_length().filter(|&length| length > IN_LINE)?;
        Some((self.slot.payload[0].load(Relaxed) as u32).wrapping_add(length.next_multiple_of(64) as u32))
    }

    /// The payload, if it is deferred.
    #[inline(always)]
    pub fn payload(&self) -> Option<Span<'a>> {
        match self.deferred_length()? {
            length @ ..=IN_LINE => self.slot.bytes(length),
            length => self.ring.data.span(self.slot.payload[0].load(Relaxed) as u32 as usize % DATA_BYTES, length),
        }
    }
}
