//! Keeps the late copy of small messages from showing: whatever else is about to touch their buffers places them first.

use arrayvec::ArrayVec;
use sys::{Backoff, Direction, Extent, MAX_PIECES};

use crate::arena::{Arena, Entry};
use crate::device::Device;
use crate::peer::{MemoryFault, Peer};

/// With more entries than this in a lane, placing them all once beats checking them all for every request.
const WORTH_CHECKING: u32 = 32;
/// So few lanes are checked faster than they are taken off the list and put back.
const ALWAYS_LISTED: usize = 4;

/// Where a deferred payload belongs, or `None` if its keys no longer allow that.
#[inline]
fn destination(arena: &Arena, entry: Entry<'_>, length: usize) -> Option<ArrayVec<Extent, MAX_PIECES>> {
    let (place, mut extents) = (entry.place(), ArrayVec::new());
    let receives = arena.receives(place.queue)?;
    receives.scatter(&receives.at(place.slot), length as u32, |extent, _| extents.push(extent)).ok()?;
    Some(extents)
}

impl Peer {
    fn place(&self, device: &Device, entry: Entry<'_>) -> bool {
        entry.payload().is_none_or(|payload| {
            destination(&self.arena, entry, payload.len())
                .is_some_and(|extents| self.transfer(device, Direction::ToPeer, &[payload], &extents, false).is_ok())
        })
    }

    /// Places the deferred messages whose buffers overlap these ranges. False if a stopped process is in the way.
    #[inline]
    pub fn settle(&self, device: &Device, ranges: impl Iterator<Item = Extent> + Clone) -> bool {
        !self.arena.live.deferring.was_ever_used() || self.settle_lanes(device, ranges)
    }

    #[inline(never)]
    fn settle_lanes(&self, device: &Device, ranges: impl Iterator<Item = Extent> + Clone) -> bool {
        let overlaps = |entry: Entry<'_>| {
            let extents = entry.payload().and_then(|payload| destination(&self.arena, entry, payload.len()));
            extents.iter().flatten().any(|extent| ranges.clone().any(|range| range.overlaps(*extent)))
        };
        self.arena.live.deferring.iter().enumerate().all(|(seen, index)| {
            let lane = self.arena.lane(index);
            match lane.unsettled().1 {
                0 if seen >= ALWAYS_LISTED => lane.unlist(device),
                ..=WORTH_CHECKING if !lane.unsettled_entries().any(overlaps) => {}
                _ => match lane.read(device) {
                    Some(reader) => reader.settle(|entry| self.place(device, entry)),
                    None => return !lane.unsettled_entries().any(overlaps),
                },
            }
            true
        })
    }
}

impl Device {
    /// Places a message of this process's through the kernel. A card would have written it long ago, so the program may
    /// since have unmapped its buffer, as UCX does while its cache keeps the region.
    pub fn place_warily(&self, entry: Entry<'_>) -> bool {
        let Some(payload) = entry.payload() else { return true };
        let Some(extents) = destination(self.arena(), entry, payload.len()) else { return false };
        match self.own.transfer(self, Direction::ToPeer, &[payload], &extents, true) {
            Err(MemoryFault::Denied) => self.own.place(self, entry),
            outcome => outcome.is_ok(),
        }
    }

    /// Places every message deferred for this process, and waits for anyone who is placing one.
    pub fn settle_all(&self) {
        for lane in self.arena().live.deferring.iter().map(|index| self.arena().lane(index)) {
            let mut backoff = Backoff::default();
            while lane.unsettled().1 != 0 {
                if let Some(reader) = lane.read(self) {
                    reader.settle(|entry| self.place_warily(entry));
                    break;
                }
                backoff.wait();
            }
        }
    }
}
