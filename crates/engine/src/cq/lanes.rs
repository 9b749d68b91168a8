//! Collects the completions that other processes have left in a queue's lanes.

use std::sync::atomic::Ordering::*;

use shm::{MAX_PROCESSES, ProcessId};

use super::{CompletionQueue, Inner};

/// A lane is no longer polled after this many polls have found nothing in it.
const IDLE_POLLS: u32 = 4096;
/// More than an arena has lanes, so that only a chain which a peer has corrupted is cut short.
const MOST_CHAINED: usize = 1 << 15;

impl Inner {
    fn activate(&mut self, process: usize) {
        if self.active.iter().all(|&(known, _)| known != process) {
            self.active.push((process, 0));
        }
    }
}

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
        if self.may_have_arrivals() && self.survey(inner) {
            self.take_arrivals(inner);
        }
    }

    /// Brings the list of busy lanes up to date. Returns whether any has entries.
    #[inline(never)]
    pub(super) fn survey(&self, inner: &mut Inner) -> bool {
        if self.live.needs_scan.load(Acquire) != 0 {
            self.has_active_lanes.store(true, Relaxed);
            self.live.needs_scan.store(0, SeqCst);
            self.live.newly_active.drain().for_each(|process| inner.activate(process));
        }
        let (arena, mut has_entries) = (&self.process.arena, false);
        inner.active.retain_mut(|(process, idle)| {
            // A lane that cannot be mapped just now is tried again.
            let Some(lane) = arena.lane_of(&self.live, *process) else {
                return self.live.lanes[*process].load(Relaxed) != 0;
            };
            *idle = if lane.has_entries() || arena.follow_lane(&self.live, *process, lane) { 0 } else { *idle + 1 };
            has_entries |= *idle == 0;
            *idle % IDLE_POLLS != IDLE_POLLS - 1 || !lane.deactivate()
        });
        self.has_active_lanes.store(!inner.active.is_empty() || !inner.held.is_empty(), Release);
        has_entries
    }

    #[inline(never)]
    pub(super) fn take_arrivals(&self, inner: &mut Inner) {
        let arena = &self.process.arena;
        self.live.holds_unpolled.value.store(1, Relaxed);
        self.is_empty.store(false, Relaxed);
        for index in 0..inner.active.len() {
            let (process, _) = inner.active[index];
            for lane in std::iter::from_fn(|| arena.lane_of(&self.live, process)).take(MOST_CHAINED) {
                for (place, received) in std::iter::from_fn(|| lane.pop()).take(shm::MAX_LANE_SLOTS) {
                    self.add_arrival(inner, place, &received);
                }
                if !arena.follow_lane(&self.live, process, lane) {
                    break;
                }
            }
        }
        if inner.entries.len() > inner.size as usize {
            self.overflow(inner);
        }
        self.note_taken(inner);
    }

    /// Collects from the lanes whose writers `picks`, even if one has died before it could say that its lane is busy.
    /// Returns the numbers of those processes.
    pub(super) fn collect_all(&self, inner: &mut Inner, picks: impl Fn(ProcessId) -> bool) -> Vec<usize> {
        let is_picked =
            |process: &usize| self.process.arena.lane_of(&self.live, *process).is_some_and(|lane| picks(lane.writer()));
        let picked = Vec::from_iter((0..MAX_PROCESSES).filter(is_picked));
        picked.iter().for_each(|&process| inner.activate(process));
        self.survey(inner).then(|| self.take_arrivals(inner));
        picked
    }

    pub(crate) fn drain_lanes(&self) {
        let mut inner = self.inner.lock();
        if inner.block.is_some() {
            self.collect(&mut inner);
            self.wait_for_held(inner);
        }
    }

    /// Frees the lanes of processes that have ended. One that was `interrupted` may also have owed an event.
    pub(crate) fn recover(&self, has_ended: impl Fn(ProcessId) -> bool, interrupted: bool) {
        let (mut inner, arena) = (self.inner.lock(), &self.process.arena);
        if inner.block.is_none() {
            return;
        }
        for process in self.collect_all(&mut inner, &has_ended) {
            let may_owe_event = interrupted && self.expects_event.load(SeqCst);
            arena.close_lane(&self.live, process, |writer| !has_ended(writer));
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
