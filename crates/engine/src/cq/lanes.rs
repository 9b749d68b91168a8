//! Collects the completions that other processes have left in a queue's lanes.

use std::sync::atomic::Ordering::*;

use shm::{Lane, MAX_PROCESSES, ProcessId};

use super::{CompletionQueue, Inner};

/// A lane is no longer polled after this many polls have found nothing in it.
const IDLE_POLLS: u32 = 4096;

impl CompletionQueue {
    /// Needs no lock. A thread that collects sets each flag before it clears the one that is read before it: `needs_scan`,
    /// then `has_active_lanes`, then `is_empty`.
    #[inline(always)]
    pub(super) fn may_have_arrivals(&self) -> bool {
        self.live.needs_scan.load(Acquire) != 0 || self.has_active_lanes.load(Acquire)
    }

    /// Moves everything that has arrived into the private queue.
    #[inline(always)]
    pub(super) fn collect(&self, inner: &mut Inner) {
        if !inner.active.is_empty() || self.live.needs_scan.load(Acquire) != 0 {
            self.collect_active(inner);
        }
    }

    #[inline(never)]
    fn collect_active(&self, inner: &mut Inner) {
        if self.live.needs_scan.load(Acquire) != 0 {
            self.has_active_lanes.store(true, Relaxed);
            self.live.needs_scan.store(0, SeqCst);
            for process in self.live.newly_active.drain() {
                if inner.active.iter().all(|&(known, _)| known != process) {
                    inner.active.push((process, 0));
                }
            }
        }
        let (Inner { active, entries, .. }, own) = (&mut *inner, &*self.process);
        active.retain_mut(|(process, idle)| {
            let Some(lane) = own.arena.lane_of(&self.live, *process) else { return false };
            *idle = if lane.has_entries() { 0 } else { *idle + 1 };
            if *idle == 0 {
                self.live.holds_unpolled.value.store(1, Relaxed);
                self.is_empty.store(false, Relaxed);
                self.completions_of(lane).for_each(|completion| *entries.add() = completion);
            }
            *idle % IDLE_POLLS != IDLE_POLLS - 1 || !lane.deactivate(own)
        });
        self.has_active_lanes.store(!active.is_empty(), Release);
        if inner.entries.len() > inner.size as usize {
            self.overflow(inner);
        }
    }

    /// Takes a lane's entries, and frees the slots of their receives.
    fn completions_of(&self, lane: &Lane) -> impl Iterator<Item = verbs::Completion> {
        std::iter::from_fn(|| lane.pop()).take(shm::MAX_LANE_SLOTS).filter_map(|(place, received)| {
            let receives = self.process.arena.receives(place.queue)?;
            (receives.record.epoch.load(SeqCst) == place.epoch).then(|| {
                let receive = receives.at(place.slot);
                let mut completion = received.completion(receive.id());
                self.process.set_origin(&mut completion);
                receives.release(&receive);
                completion
            })
        })
    }

    pub(crate) fn drain_lanes(&self) {
        let mut inner = self.inner.lock();
        if inner.block.is_some() {
            self.collect(&mut inner);
        }
    }

    /// Frees the lanes of processes that have ended. One that was `interrupted` may also have owed an event.
    pub(crate) fn recover(&self, has_ended: impl Fn(ProcessId) -> bool, interrupted: bool) {
        let (mut inner, arena) = (self.inner.lock(), &self.process.arena);
        if inner.block.is_none() {
            return;
        }
        let lanes = (0..MAX_PROCESSES).filter_map(|process| Some((process, arena.lane_of(&self.live, process)?)));
        for (process, lane) in lanes.filter(|(_, lane)| has_ended(lane.writer())) {
            let may_owe_event = (interrupted || lane.is_being_written()) && self.expects_event.load(SeqCst);
            self.collect(&mut inner);
            arena.close_lane(&*self.process, &self.live, process, |writer| !has_ended(writer));
            if let Some(channel) = self.options.channel.as_ref().filter(|_| may_owe_event) {
                let events = &self.live.events;
                let lost = if events.is_armed() {
                    !inner.entries.is_empty() && events.disarm(true)
                } else {
                    !channel.fd.is_readable()
                };
                if lost {
                    arena.record_event(self.slot, &self.live);
                }
                channel.recover_events();
            }
        }
    }
}
