//! A lane, with its writer killed at any store and its owner giving it up at any moment.

use std::sync::atomic::Ordering::SeqCst;

use softfabric_shm::ProcessId;
use wire::Qpn;

use crate::lane::{Lane, LaneWriter, Place, RecvCompletion};
use crate::sync::{Zeroed, shared_structs};
use crate::{CqLive, MAX_LANE_SLOTS, race_and_check, race_and_kill};

const PROCESS: usize = 1;
const SERVES: u32 = 7;
const MASK: u32 = MAX_LANE_SLOTS as u32 - 1;

shared_structs! {
    pub struct Queue {
        pub cq: CqLive,
        pub lane: Lane,
        further: Lane,
    }
}

/// One of the processes that have had the number `PROCESS`.
fn process(tag: u32) -> ProcessId {
    ProcessId::new(PROCESS as u32, tag)
}

/// Every field of it tells which entry it is.
fn entry(number: u32) -> (Place, RecvCompletion) {
    let plain = RecvCompletion::new(Qpn::new(number), Qpn::new(number), number);
    let place = Place { queue: number as usize, epoch: number, slot: number };
    (place, RecvCompletion { extra: number, timestamp: number.into(), ..plain })
}

fn publish(writer: &LaneWriter<'_>, number: u32) {
    let (place, completion) = entry(number);
    writer.publish(place, &completion);
}

/// Checks that the oldest entry is whole, and returns its number.
fn pop(lane: &Lane) -> Option<u32> {
    let seen = lane.pop()?;
    assert_eq!(format!("{seen:?}"), format!("{:?}", entry(seen.1.length)));
    Some(seen.1.length)
}

impl Queue {
    pub fn new() -> Self {
        let queue = Self::zeroed();
        queue.lane.open(process(1), SERVES, MASK);
        queue
    }

    /// With a lane that the owner polls and has emptied.
    fn active() -> Self {
        let queue = Self::new();
        queue.publish(1);
        assert!(queue.take_signal());
        assert_eq!(pop(&queue.lane), Some(1));
        queue
    }

    fn writer(&self) -> LaneWriter<'_> {
        LaneWriter::new(&self.lane, &self.cq, PROCESS)
    }

    pub fn publish(&self, number: u32) {
        publish(&self.writer(), number);
    }

    fn publish_further(&self, number: u32) {
        self.further.open(process(1), SERVES, MASK);
        publish(&self.writer().go_on_in(&self.further, 2), number);
    }

    /// Whether the owner has been told to poll the lane.
    fn take_signal(&self) -> bool {
        self.cq.needs_scan.swap(0, SeqCst) != 0 && self.cq.newly_active.drain().eq([PROCESS])
    }

    /// Follows the writer as `Arena::follow_lane` does.
    fn pop(&self) -> Option<u32> {
        pop(if self.lane.next() != 0 && !self.lane.has_entries() { &self.further } else { &self.lane })
    }

    /// The entries that were taken earlier, and then all that are left.
    fn pop_rest(&self, earlier: impl IntoIterator<Item = u32>) -> Vec<u32> {
        earlier.into_iter().chain(std::iter::from_fn(|| self.pop())).collect()
    }
}

#[test]
fn a_slot_is_written_again_only_after_the_owner_has_read_it() {
    race_and_check(
        || {
            let queue = Queue::new();
            (1..=2).for_each(|number| queue.publish(number));
            queue
        },
        Queue::pop,
        |queue| (!queue.writer().is_full()).then(|| queue.publish(3)).map_or(2, |()| 3),
        |queue, popped, last| assert_eq!(queue.pop_rest(popped), Vec::from_iter(1..=last)),
    );
}

#[test]
fn an_entry_is_never_missed_while_the_owner_deactivates_the_lane() {
    race_and_check(
        Queue::active,
        |queue| queue.lane.deactivate(),
        |queue| queue.publish(2),
        |queue, is_idle, ()| assert!(!is_idle || queue.take_signal()),
    );
}

#[test]
fn an_entry_in_a_further_lane_is_never_missed_while_the_owner_deactivates_the_first() {
    race_and_check(
        Queue::active,
        |queue| queue.lane.deactivate(),
        |queue| queue.publish_further(2),
        |queue, is_idle, ()| assert!(!is_idle || queue.take_signal()),
    );
}

#[test]
fn a_killed_writer_leaves_whole_entries_which_its_successor_neither_overwrites_nor_repeats() {
    race_and_kill(
        Queue::new,
        Queue::pop,
        |queue| queue.publish(1),
        |queue, popped, finished| {
            let was_published = popped.is_some() || queue.lane.has_entries();
            assert!(was_published || finished.is_none());
            queue.take_signal();
            queue.lane.adopt(process(2), SERVES).unwrap();
            queue.publish(2);
            assert!(queue.take_signal());
            assert_eq!(queue.pop_rest(popped), if was_published { vec![1, 2] } else { vec![2] });
        },
    );
}

#[test]
fn a_dead_writers_lane_is_closed_or_adopted_but_never_both() {
    race_and_check(
        Queue::new,
        |queue| queue.lane.close(|writer| writer != process(1)),
        |queue| queue.lane.adopt(process(2), SERVES).is_some(),
        |_, is_closed, is_adopted| assert_ne!(is_closed, is_adopted),
    );
}

#[test]
fn entries_keep_their_order_when_the_writer_goes_on_in_a_further_lane() {
    race_and_check(
        Queue::new,
        Queue::pop,
        |queue| {
            queue.publish(1);
            queue.publish_further(2);
        },
        |queue, popped, ()| assert_eq!(queue.pop_rest(popped), [1, 2]),
    );
}
