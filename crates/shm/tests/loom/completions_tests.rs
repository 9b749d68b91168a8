//! A completion queue's arming and events, with a producer killed at any store.

use std::sync::atomic::Ordering::SeqCst;

use crate::completions::{Arming, Events};
use crate::lane_tests::Queue;
use crate::sync::{Zeroed, fence};
use crate::{race_and_check, race_and_kill};

fn armed(arming: Arming) -> Events {
    let events = Events::zeroed();
    events.arm(arming);
    events
}

/// What a producer does after it has published a completion. Returns whether that raised an event.
fn notify(events: &Events, solicited: bool, ticket: u64) -> bool {
    events.disarm(solicited).then(|| events.record(ticket)).is_some()
}

#[test]
fn an_owner_that_arms_and_then_polls_finds_the_completion_or_gets_an_event() {
    race_and_check(
        || {
            // A lane's first entry brings further fences, which would hide a weak one.
            let queue = Queue::new();
            queue.publish(1);
            queue.lane.pop().unwrap();
            queue
        },
        |queue| {
            queue.cq.events.arm(Arming::Any);
            fence(SeqCst);
            queue.lane.has_entries()
        },
        |queue| {
            queue.publish(2);
            notify(&queue.cq.events, false, 1);
        },
        |queue, has_found, ()| assert!(has_found || queue.cq.events.are_pending()),
    );
}

#[test]
fn one_arming_gives_two_producers_exactly_one_event() {
    race_and_check(
        || armed(Arming::Any),
        |events| notify(events, false, 1),
        |events| notify(events, true, 2),
        |events, first, second| {
            assert_ne!(first, second);
            assert_eq!(events.take(), (1, if first { 1 } else { 2 }));
        },
    );
}

#[test]
fn only_a_solicited_completion_uses_up_a_solicited_arming() {
    race_and_check(
        || armed(Arming::Solicited),
        |events| notify(events, false, 1),
        |events| notify(events, true, 2),
        |events, plain, solicited| assert_eq!((plain, solicited, events.take()), (false, true, (1, 2))),
    );
}

#[test]
fn a_solicited_arming_does_not_narrow_an_earlier_one() {
    race_and_check(
        || armed(Arming::Any),
        |events| events.arm(Arming::Solicited),
        |events| notify(events, false, 1),
        |_, (), has_raised| assert!(has_raised),
    );
}

#[test]
fn a_producer_killed_between_disarming_and_recording_leaves_the_queue_neither_armed_nor_pending() {
    loom::model(|| {
        let states = [0, 1, 2, 3].map(|stores| {
            let events = armed(Arming::Any);
            crate::sync::kill_after(stores, || notify(&events, false, 1));
            (events.is_armed(), events.are_pending())
        });
        assert_eq!(states, [(true, false), (false, false), (false, false), (false, true)]);
    });
}

#[test]
fn an_event_is_taken_once_and_with_its_ticket_whenever_its_producer_is_killed() {
    race_and_kill(
        Events::zeroed,
        Events::take,
        |events| events.record(7),
        |events, early, recorded| {
            let taken = [early, events.take()].into_iter().filter(|&(count, _)| count != 0);
            assert_eq!(Vec::from_iter(taken), Vec::from_iter(recorded.map(|()| (1, 7))));
        },
    );
}
