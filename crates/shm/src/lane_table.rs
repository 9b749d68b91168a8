//! Which lanes of an arena belong to which completion queue and process.
//!
//! A writer that fills its lane goes on in a further one, so it never waits for an owner that is stopped. The queue's table
//! names the oldest, and the owner frees each that it has emptied. Neither side takes a lock of the other's.

use std::sync::atomic::Ordering::*;

use crate::{Arena, CqLive, CqRecord, Lane, LaneWriter, MAX_PROCESSES, ProcessId};

fn service(cq: usize, process: usize) -> u32 {
    (cq * MAX_PROCESSES + process + 1) as u32
}

impl Arena {
    /// `number` is one more than a lane's index, and zero for none.
    #[inline(always)]
    fn lane(&self, number: u16) -> Option<&Lane> {
        self.lanes.get(usize::from(number.checked_sub(1)?))
    }

    /// The lane that the owner reads next.
    #[inline(always)]
    pub fn lane_of(&self, cq: &CqLive, process: usize) -> Option<&Lane> {
        self.lane(cq.lanes[process % MAX_PROCESSES].load(Acquire))
    }

    /// The caller's newest lane, which is made if need be. `None` if it is not to be had just now. One thread of a
    /// process at a time may hold a writer.
    pub fn write_lane<'a>(
        &'a self,
        me: ProcessId,
        slot: usize,
        (record, cq): (&CqRecord, &'a CqLive),
    ) -> Option<LaneWriter<'a>> {
        let (process, serves) = (me.number(), service(slot, me.number()));
        if cq.lanes[process].load(Acquire) == 0 {
            cq.lanes[process].store(self.open_lane(me, serves, record.lane_mask.load(Relaxed))?, Release);
        }
        let mut lane = self.lane_of(cq, process)?;
        // The owner may free a lane that has a successor at any moment, and only the caller makes one that it would accept.
        loop {
            let next = lane.next();
            lane.adopt(me, serves)?;
            match next {
                0 => return Some(LaneWriter::new(lane, cq, process)),
                next => lane = self.lane(next)?,
            }
        }
    }

    /// Goes on in a further lane. `None` if the arena has no more.
    #[cold]
    pub fn extend_lane<'a>(&'a self, me: ProcessId, slot: usize, full: &LaneWriter<'a>) -> Option<LaneWriter<'a>> {
        let number = self.open_lane(me, service(slot, me.number()), crate::MAX_LANE_SLOTS as u32 - 1)?;
        Some(full.go_on_in(self.lane(number)?, number))
    }

    #[cold]
    fn open_lane(&self, me: ProcessId, serves: u32, mask: u32) -> Option<u16> {
        let index = self.live.lanes_in_use.insert_lowest()?;
        let Some(lane) = self.lanes.get(index) else {
            self.live.lanes_in_use.remove(index);
            return None;
        };
        lane.open(me, serves, mask);
        Some(index as u16 + 1)
    }

    /// Frees a process's oldest lane if it is empty and has a successor. Returns whether it did.
    #[inline(always)]
    pub fn follow_lane(&self, cq: &CqLive, process: usize, lane: &Lane) -> bool {
        let next = lane.next();
        let is_done = next != 0 && !lane.has_entries();
        if is_done {
            self.free_lane(lane, cq.lanes[process].swap(next, AcqRel));
        }
        is_done
    }

    /// Frees a process's lane if it is empty, unless `in_use` says otherwise of its last writer.
    pub fn close_lane(&self, cq: &CqLive, process: usize, in_use: impl Fn(ProcessId) -> bool) {
        if let Some(lane) = self.lane_of(cq, process).filter(|lane| lane.close(in_use)) {
            self.free_lane(lane, cq.lanes[process].swap(0, AcqRel));
        }
    }

    #[cold]
    fn free_lane(&self, lane: &Lane, number: u16) {
        sys::release_pages(lane.clear());
        self.live.lanes_in_use.remove(usize::from(number).wrapping_sub(1));
    }
}
