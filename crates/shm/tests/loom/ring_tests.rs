//! The ring, with either side stopped or killed at any step.
//!
//! Neither side waits for the other, so loom's preemptions are stops of any length. A killed side runs only its first steps.

use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use crate::ring::Ring;
use crate::sync::Zeroed;
use crate::{RING_SLOTS, race};

/// Loom fails a test in which two sides touch a cell without one being ordered after the other.
struct Link {
    ring: Ring,
    payloads: [UnsafeCell<u32>; RING_SLOTS],
    /// The target's memory: the requests that have been run, by either side.
    executed: UnsafeCell<Vec<u32>>,
}

impl Link {
    fn new() -> Self {
        Self { ring: Ring::zeroed(), payloads: Default::default(), executed: UnsafeCell::default() }
    }

    fn payload<T>(&self, position: u32, touch: impl FnOnce(&mut u32) -> T) -> T {
        // SAFETY: loom checks that no other access is concurrent.
        self.payloads[position as usize % RING_SLOTS].with_mut(|payload| touch(unsafe { &mut *payload }))
    }

    fn memory<T>(&self, touch: impl FnOnce(&mut Vec<u32>) -> T) -> T {
        // SAFETY: as above.
        self.executed.with_mut(|executed| touch(unsafe { &mut *executed }))
    }

    fn post(&self, position: u32) {
        self.payload(position, |payload| *payload = position);
        self.ring.slot(position).words[0].store(position.into(), Relaxed);
        self.ring.publish(position, position.into());
    }

    /// One turn and its announcement. The target is killed once it has made `steps` steps.
    fn serve(&self, mut steps: u32) {
        let mut lives = || steps.checked_sub(1).map(|left| steps = left).is_some();
        let Some(mut turn) = self.ring.try_serve() else { return };
        while let Some(slot) = turn.next() {
            if !lives() {
                return std::mem::forget(turn);
            }
            let request = self.payload(turn.position(), |payload| *payload);
            assert_eq!([request.into(), slot.header(), slot.words[0].load(Relaxed)], [u64::from(turn.position()); 3]);
            self.memory(|executed| executed.push(request));
            turn.advance();
        }
        if !lives() {
            return std::mem::forget(turn);
        }
        drop(turn);
        if lives() {
            self.ring.announce();
        }
    }

    /// Runs what it can take back. Returns how many requests it may now complete.
    fn take_back(&self, tail: u32) -> u32 {
        let seen = self.ring.progress();
        if !self.ring.take_back(seen, tail) {
            return self.ring.announced().next;
        }
        self.memory(|executed| executed.extend(seen.next..tail));
        tail
    }
}

#[test]
fn a_request_runs_once_and_before_it_completes_whenever_the_target_is_killed() {
    for steps in 0..=4 {
        loom::model(move || {
            let link = Arc::new(Link::new());
            let target = link.clone();
            let target = thread::spawn(move || target.serve(steps));
            (0..2).for_each(|position| link.post(position));
            let completed = link.take_back(2) as usize;
            target.join().unwrap();
            let executed = link.memory(|executed| executed.clone());
            assert!([0, 1].starts_with(&executed) && completed <= executed.len(), "{completed} of {executed:?}");
            assert_eq!(link.ring.progress().next as usize, executed.len());
        });
    }
}

#[test]
fn a_killed_requester_leaves_only_whole_requests() {
    for (whole, is_filling) in [(0, true), (1, false), (1, true), (2, false)] {
        loom::model(move || {
            let link = Arc::new(Link::new());
            let requester = link.clone();
            let requester = thread::spawn(move || {
                (0..whole).for_each(|position| requester.post(position));
                is_filling.then(|| requester.payload(whole, |payload| *payload = u32::MAX));
            });
            link.serve(u32::MAX);
            requester.join().unwrap();
            link.serve(u32::MAX);
            link.memory(|executed| assert_eq!(*executed, Vec::from_iter(0..whole)));
        });
    }
}

#[test]
fn a_slot_is_filled_again_only_after_the_target_has_read_it() {
    race(
        Link::new,
        |link| {
            link.post(0);
            if link.ring.announced().next == 1 {
                link.payload(RING_SLOTS as u32, |payload| *payload = u32::MAX);
            }
        },
        |link| link.serve(u32::MAX),
    );
}

#[test]
fn a_slot_is_the_requesters_again_once_the_turn_that_served_it_is_over() {
    race(
        Link::new,
        |link| {
            link.post(0);
            let progress = link.ring.progress();
            if progress.next == 1 && !progress.is_in_turn {
                link.payload(RING_SLOTS as u32, |payload| *payload = u32::MAX);
            }
        },
        |link| {
            if let Some(mut turn) = link.ring.try_serve() {
                turn.advance();
                link.payload(0, |payload| assert_eq!(*payload, 0));
            }
        },
    );
}

#[test]
fn requests_after_a_take_back_see_what_the_requester_did_itself() {
    race(
        Link::new,
        |link| {
            link.post(0);
            if link.take_back(1) == 1 {
                link.post(1);
            }
        },
        |link| (0..2).for_each(|_| link.serve(u32::MAX)),
    );
}

#[test]
fn a_declined_request_is_never_served() {
    race(
        Link::new,
        |link| {
            link.post(0);
            link.take_back(1);
        },
        |link| {
            link.ring.try_serve().into_iter().for_each(|turn| turn.decline());
            assert!(link.ring.progress() == 0.into() || link.ring.try_serve().is_none());
        },
    );
}

#[test]
fn a_ring_is_awaited_only_until_those_requests_are_served_or_taken_back() {
    let ends: [fn(&Link); 2] = [|link| link.serve(u32::MAX), |link| _ = link.take_back(1)];
    for end in ends {
        loom::model(move || {
            let link = Link::new();
            link.post(0);
            assert!(!link.ring.is_awaited());
            link.ring.await_up_to(1);
            assert!(link.ring.is_awaited());
            end(&link);
            link.post(1);
            assert!(!link.ring.is_awaited());
            link.serve(u32::MAX);
            assert!(!link.ring.is_awaited());
        });
    }
}
