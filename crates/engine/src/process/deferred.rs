//! Keeps the late copy of small messages from showing: whatever else is about to touch their buffers places them first.

use shm::Entry;
use sys::{Backoff, Direction, Extent};

use super::{MemoryFault, Peer, Process, Ranges};

/// With more entries than this in a lane, placing them all once beats checking them all for every request.
const WORTH_CHECKING: u32 = 32;
/// So few lanes are checked faster than they are taken off the list and put back.
const ALWAYS_LISTED: usize = 4;

impl Peer {
    /// Where a deferred payload belongs, or `None` if its keys no longer allow that.
    #[inline]
    fn destination(&self, entry: Entry<'_>) -> Option<Ranges<'_>> {
        let (place, length) = (entry.place(), entry.payload()?.len() as u32);
        let receives = self.arena.receives(place.queue)?;
        self.scatter(receives.domain, receives.at(place.slot).list(), 0, length).ok()
    }

    fn place(&self, process: &Process, entry: Entry<'_>, by_kernel: bool) -> Result<(), MemoryFault> {
        let Some(payload) = entry.payload() else { return Ok(()) };
        let mut ranges = self.destination(entry).ok_or(MemoryFault::Unmapped)?;
        ranges.on_demand = by_kernel;
        ranges.transfer(process, Direction::ToPeer, &[payload])
    }

    /// Places the deferred messages whose buffers overlap these ranges. False if a stopped process is in the way.
    #[inline]
    pub fn settle(&self, process: &Process, ranges: impl Iterator<Item = Extent> + Clone) -> bool {
        !self.arena.live.deferring.was_ever_used() || self.settle_lanes(process, ranges)
    }

    #[inline(never)]
    fn settle_lanes(&self, process: &Process, ranges: impl Iterator<Item = Extent> + Clone) -> bool {
        let overlaps = |entry: Entry<'_>| {
            let buffers = self.destination(entry);
            buffers.iter().flat_map(Ranges::extents).any(|extent| ranges.clone().any(|range| range.overlaps(extent)))
        };
        self.arena.live.deferring.iter().enumerate().all(|(seen, index)| {
            let lane = self.arena.lane(index);
            match lane.unsettled().1 {
                0 if seen >= ALWAYS_LISTED => lane.unlist(process),
                ..=WORTH_CHECKING if !lane.unsettled_entries().any(overlaps) => {}
                _ => match lane.read(process) {
                    Some(reader) => reader.settle(|entry| self.place(process, entry, false).is_ok()),
                    None => return !lane.unsettled_entries().any(overlaps),
                },
            }
            true
        })
    }
}

impl Process {
    /// Places a message of this process's through the kernel. A card would have written it long ago, so the program may
    /// since have unmapped its buffer, as UCX does while its cache keeps the region.
    pub fn place_by_kernel(&self, entry: Entry<'_>) -> bool {
        match self.own.place(self, entry, true) {
            Err(MemoryFault::Denied) => self.own.place(self, entry, false).is_ok(),
            outcome => outcome.is_ok(),
        }
    }

    /// Places every message deferred for this process, and waits for anyone who is placing one.
    pub fn settle_all(&self) {
        for lane in self.arena.live.deferring.iter().map(|index| self.arena.lane(index)) {
            let mut backoff = Backoff::default();
            while lane.unsettled().1 != 0 {
                if let Some(reader) = lane.read(self) {
                    reader.settle(|entry| self.place_by_kernel(entry));
                    break;
                }
                backoff.wait();
            }
        }
    }
}
