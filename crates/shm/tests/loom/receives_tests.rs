//! The ring of posted receives, with its owner or an initiator killed at any store.

use verbs::Sge;
use wire::Lkey;

use crate::receives::{Claimant, QueueLive, QueueRecord, Receive, Receives};
use crate::sync::{AtomicU8, AtomicU64, Zeroed, shared_structs};
use crate::{race_and_check, race_and_kill};

const SLOTS: usize = 2;

shared_structs! {
    struct Queue {
        record: QueueRecord,
        live: QueueLive,
        words: [AtomicU64; 4 * SLOTS],
        busy: [AtomicU8; SLOTS],
    }
}

/// Its id, and then what its scatter list says.
fn contents(receive: &Receive<'_>) -> Vec<u64> {
    let list = receive.list().flat_map(|sge| [sge.address, sge.length.into(), sge.lkey.0.into()]);
    [receive.id()].into_iter().chain(list).collect()
}

impl Queue {
    /// With the receives from 1 to `COUNT`.
    fn holding<const COUNT: u32>() -> Self {
        let queue = Self::zeroed();
        (0..COUNT).for_each(|tail| assert_eq!(queue.post(tail, tail + 1), tail + 1));
        queue
    }

    fn view(&self) -> Receives<'_> {
        Receives::new(&self.record, &self.live, &self.words, &self.busy)
    }

    /// Every field of the receive is its id.
    fn post(&self, tail: u32, id: u32) -> u32 {
        self.view().post(tail, id.into(), &[Sge { address: id.into(), length: id, lkey: Lkey(id) }])
    }

    /// Claims the oldest receive, checks that it is whole, and returns its id.
    fn claim(&self) -> Option<u64> {
        self.claim_as(Claimant::UNNAMED)
    }

    fn claim_as(&self, claimant: Claimant) -> Option<u64> {
        let view = self.view();
        loop {
            let receive = view.peek()?;
            let seen = contents(&receive);
            if view.claim(&receive, claimant) {
                assert_eq!(seen, [seen[0]; 4]);
                return Some(seen[0]);
            }
        }
    }

    /// The ids that were claimed earlier, and then those of all that are left.
    fn claim_rest(&self, earlier: impl IntoIterator<Item = u64>) -> Vec<u64> {
        earlier.into_iter().chain(std::iter::from_fn(|| self.claim())).collect()
    }

    fn outstanding(&self, tail: u32, posted: u32) -> Vec<u64> {
        self.view().outstanding(tail, posted).iter().map(Receive::id).collect()
    }
}

#[test]
fn receives_are_claimed_whole_and_in_the_order_of_posting() {
    race_and_check(
        Queue::zeroed,
        |queue| queue.post(queue.post(0, 1), 2),
        |queue| queue.claim_rest(None),
        |queue, _, claimed| assert_eq!(queue.claim_rest(claimed), [1, 2]),
    );
}

#[test]
fn two_claimers_never_get_the_same_receive() {
    race_and_check(Queue::holding::<2>, Queue::claim, Queue::claim, |_, first, second| {
        assert_eq!([first.min(second), first.max(second)], [Some(1), Some(2)]);
    });
}

#[test]
fn a_killed_poster_leaves_nothing_half_posted() {
    race_and_kill(
        Queue::zeroed,
        Queue::claim,
        |queue| queue.post(0, 1),
        |queue, claimed, posted| assert_eq!(queue.claim_rest(claimed), Vec::from_iter(posted.map(|_| 1))),
    );
}

#[test]
fn a_skipped_slot_is_never_due_and_its_receive_stays_the_oldest() {
    race_and_check(
        || {
            let queue = Queue::holding::<2>();
            assert_eq!(queue.claim_rest(None), [1, 2]);
            queue.view().release(&queue.view().at(1));
            queue.view().pass(&queue.view().at(1));
            queue
        },
        |queue| queue.view().at(0).cmp_posting(&queue.view().due()),
        |queue| queue.post(2, 3),
        |queue, given_up, _| {
            let (view, due) = (queue.view(), queue.view().due());
            assert!(given_up.is_lt() && view.at(0).cmp_posting(&due).is_lt());
            assert_eq!((due.position, due.id(), view.at(1).cmp_posting(&due).is_eq()), (3, 3, true));
        },
    );
}

#[test]
fn a_busy_slot_is_skipped_and_keeps_its_receive_whenever_the_poster_is_killed() {
    race_and_kill(
        || {
            let queue = Queue::holding::<2>();
            assert_eq!(queue.claim_rest(None), [1, 2]);
            queue.view().release(&queue.view().at(1));
            queue
        },
        Queue::claim,
        |queue| assert_eq!(queue.post(2, 3), 4),
        |queue, claimed, posted| {
            assert_eq!(queue.claim_rest(claimed), Vec::from_iter(posted.map(|()| 3)));
            assert_eq!(contents(&queue.view().at(0)), [1; 4]);
        },
    );
}

#[test]
fn a_receive_is_given_back_only_if_no_later_one_has_been_claimed() {
    race_and_check(
        || {
            let queue = Queue::holding::<2>();
            assert_eq!(queue.claim(), Some(1));
            queue
        },
        |queue| queue.view().unclaim(0, Claimant::UNNAMED),
        Queue::claim,
        |queue, is_back, claimed| assert_eq!(queue.claim_rest(claimed), if is_back { vec![1, 2] } else { vec![2] }),
    );
}

#[test]
fn a_turns_claim_is_undone_once_though_the_turn_and_its_requester_both_try() {
    race_and_check(
        || {
            let queue = Queue::holding::<2>();
            assert_eq!(queue.claim_as(Claimant::turn_of_ring(0)), Some(1));
            queue
        },
        |queue| queue.view().unclaim(0, Claimant::turn_of_ring(0)),
        |queue| (queue.view().unclaim(0, Claimant::turn_of_ring(0)), queue.claim()),
        |queue, by_turn, (by_requester, claimed)| {
            assert_ne!(by_turn, by_requester);
            assert_eq!(queue.claim_rest(claimed), [1, 2]);
        },
    );
}

#[test]
fn a_killed_claimer_leaves_its_receive_outstanding_exactly_once() {
    race_and_kill(
        Queue::holding::<2>,
        |queue| {
            let id = queue.claim().unwrap();
            queue.view().release(&queue.view().at(id as u32 - 1));
            id
        },
        |queue| queue.claim().map(|id| queue.view().unclaim(id as u32 - 1, Claimant::UNNAMED)),
        |queue, completed, _| assert_eq!(queue.outstanding(2, 2), [3 - completed]),
    );
}
