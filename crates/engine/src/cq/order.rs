//! Completes a datagram queue pair's receives in the order in which they were posted, as a card does.
//!
//! Its senders claim receives in that order, but fill them at the same time and report them by different ways. So a
//! completion is held while an earlier receive is outstanding, and a poll waits for that one's sender.

use std::cmp::Ordering;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

use shm::{Place, Receive, Receives, RecvCompletion};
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

    /// Goes on from `due`, which has completed or is given up, through the held completions of the queue that `place` is in.
    #[inline]
    fn add_after<'a>(&mut self, receives: &Receives<'a>, mut due: Receive<'a>, place: Place) {
        loop {
            receives.pass(&due);
            if self.held.is_empty() {
                return;
            }
            due = receives.due();
            let Some(completion) = self.held.remove(&Place { slot: due.slot, ..place }) else { return };
            self.add(receives, &due, completion);
        }
    }
}

impl CompletionQueue {
    /// Completes a receive that is still in its ring and frees its slot, now or when its turn has come.
    #[inline(never)]
    pub(super) fn add_arrival(&self, inner: &mut Inner, place: Place, received: &RecvCompletion) {
        let Some(receives) = self.receives_of(place) else { return };
        let (receive, due) = (receives.at(place.slot), receives.is_ordered().then(|| receives.due()));
        let order = due.map_or(Ordering::Less, |due| receive.cmp_posting(&due));
        if order.is_gt() {
            inner.held.insert(place, self.completion_of(receive.id(), received));
            return self.has_active_lanes.store(true, Release);
        }
        inner.add(&receives, &receive, self.completion_of(receive.id(), received));
        if let Some(due) = due.filter(|_| order.is_eq()) {
            inner.add_after(&receives, due, place);
        }
    }

    /// The ring of a receive, unless that has been flushed or moved.
    #[inline(always)]
    fn receives_of(&self, place: Place) -> Option<Receives<'_>> {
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

    /// Gives up the place in the order of each receive that is outstanding before this one.
    #[cold]
    fn pass_outstanding(&self, inner: &mut Inner, place: Place) {
        let Some(receives) = self.receives_of(place) else {
            inner.held.remove(&place);
            return;
        };
        while inner.held.contains_key(&place) {
            inner.add_after(&receives, receives.due(), place);
            self.is_empty.store(false, Relaxed);
        }
        self.check_room(inner);
    }
}
