//! Completes a datagram queue pair's receives in the order in which they were posted, as a card does.
//!
//! Its senders claim receives in that order, but fill them at the same time and report them by different ways. So a
//! completion is held while the receive before it is outstanding, and a poll waits for that one's sender.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

use shm::{Place, Receive, Receives};
use sys::{Backoff, LockGuard};
use verbs::Completion;

use super::{CompletionQueue, Inner};

impl Inner {
    #[inline(always)]
    fn add(&mut self, receives: &Receives<'_>, receive: &Receive<'_>, completion: Completion) {
        if !self.overrun {
            *self.entries.add() = completion;
        }
        receives.release(receive);
    }

    /// Adds the completion that is held for this place, and those that wait for it in turn.
    #[inline(never)]
    fn add_held(&mut self, receives: &Receives<'_>, mut place: Place) {
        while let Some(completion) = self.held.remove(&place) {
            self.add(receives, &receives.at(place.slot), completion);
            place = beside(receives, place, 1);
        }
    }
}

impl CompletionQueue {
    /// Completes a receive that is still in its ring, and frees its slot.
    #[inline(always)]
    pub(super) fn add_receive(
        &self,
        inner: &mut Inner,
        (receives, receive, place): (&Receives<'_>, &Receive<'_>, Place),
        completion: Completion,
    ) {
        if receives.must_wait(receive) {
            return self.hold(inner, place, completion);
        }
        inner.add(receives, receive, completion);
        if !inner.held.is_empty() {
            inner.add_held(receives, beside(receives, place, 1));
        }
    }

    #[inline(never)]
    fn hold(&self, inner: &mut Inner, place: Place, completion: Completion) {
        inner.held.insert(place, completion);
        self.has_active_lanes.store(true, Release);
    }

    /// The ring of a receive, unless that has been flushed or moved.
    #[inline(always)]
    pub(super) fn receives_of(&self, place: Place) -> Option<Receives<'_>> {
        self.process.arena.receives(place.queue).filter(|receives| receives.epoch() == place.epoch)
    }

    /// Waits for the completions that are held now. They pass a receive whose sender was stopped or killed while filling it.
    #[inline(never)]
    pub(super) fn wait_for_held<'a>(&'a self, mut inner: LockGuard<'a, Inner>) {
        let since = Instant::now();
        for place in Vec::from_iter(inner.held.keys().copied()) {
            let mut backoff = Backoff::default();
            while inner.held.contains_key(&place) {
                drop(inner);
                backoff.wait();
                // This is asked before the lanes are read, so a sender that has finished meanwhile is not passed.
                let is_abandoned = backoff.is_long() && !self.process.may_be_filling(place.queue, since);
                inner = self.inner.lock();
                if inner.block.is_none() {
                    return;
                }
                self.collect(&mut inner);
                if is_abandoned {
                    self.pass_outstanding(&mut inner, place);
                }
            }
        }
    }

    /// Adds the run of held completions that this one is in.
    #[cold]
    fn pass_outstanding(&self, inner: &mut Inner, place: Place) {
        let Some(receives) = self.receives_of(place) else {
            inner.held.remove(&place);
            return;
        };
        let run = std::iter::successors(Some(place), |&place| Some(beside(&receives, place, -1)));
        if let Some(first) = run.take(inner.held.len()).take_while(|place| inner.held.contains_key(place)).last() {
            inner.add_held(&receives, first);
            self.is_empty.store(false, Relaxed);
            self.check_room(inner);
        }
    }
}

#[inline(always)]
fn beside(receives: &Receives<'_>, place: Place, step: i32) -> Place {
    Place { slot: receives.at(place.slot.wrapping_add_signed(step)).slot, ..place }
}
