//! The consumer's end of a lane: taking entries, and settling their payload.

use std::sync::atomic::Ordering::*;

use sys::Span;
use wire::{Code, Qpn, WcStatus};

use super::{AHEAD, Arrival, DATA_BYTES, DEFERRED, IN_LINE, Lane, MAX_LANE_SLOTS, Place, Ring, Slot, WRITE, ahead};
use crate::CompletionFlags;
use crate::arena::lock::Held;

pub struct LaneReader<'a> {
    pub(super) lane: Lane<'a>,
    pub(super) _held: Held<'a>,
}

impl<'a> LaneReader<'a> {
    /// Hands each waiting entry to `take`, with whether its payload has yet to be put in place.
    /// Once it has had `enough`, it leaves the newest entries of a stream for next time.
    #[inline(always)]
    pub fn consume(&self, enough: u32, mut take: impl FnMut(Entry<'a>, bool)) {
        let consumer = &self.lane.header.consumer;
        let (first, settled) = (consumer.head.load(Relaxed), consumer.settled.load(Relaxed));
        let (mut head, mut data_head) = (first, consumer.data_head.load(Relaxed));
        let mask = consumer.mask.load(Relaxed);
        // One lap at most, so that a fast producer cannot keep the poller here.
        let mut count = MAX_LANE_SLOTS as u32;
        while head.wrapping_sub(first) < count
            && let Some(entry) = self.lane.entry(head)
        {
            // A second entry makes it a stream. Reading near its end would have the processor fetch ahead, and take lines
            // that the producer is about to write.
            let taken = head.wrapping_sub(first);
            if taken == 1 {
                let waiting = ahead(self.lane.header.producer.tail.load(Acquire), first).min(count);
                count = waiting.saturating_sub(AHEAD).max(enough.min(waiting));
                (2..count.min(AHEAD + 1))
                    .for_each(|step| sys::prefetch(self.lane.slot(first.wrapping_add(step), mask)));
            }
            if taken != 0 && taken + AHEAD < count {
                sys::prefetch(self.lane.slot(head.wrapping_add(AHEAD), mask));
            }
            take(entry, ahead(settled, head) == 0);
            data_head = entry.data_end().unwrap_or(data_head);
            head = head.wrapping_add(1);
        }
        consumer.settled.store(head, Relaxed);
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
    pub fn arrival(&self) -> Arrival {
        let slot = self.slot;
        let (qpn_status, source_flags) = (slot.qpn_status.load(Relaxed), slot.source_flags.load(Relaxed));
        let stamp_level = slot.stamp_level.load(Relaxed);
        Arrival {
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
