//! Completion channels.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use smallvec::SmallVec;
use sys::{Lock, clock};

use super::{CompletionQueue, CqTable};
use crate::context_state::ContextState;
use crate::error::{Error, Result};
use crate::event_fd::EventFd;

/// For how many nanoseconds a thread that waits for an event serves the rings before it sleeps. Waking it takes about as long.
const SPIN: u64 = 30_000;
/// After a spin that has brought nothing, ever more waits do without, up to this many.
const MOST_SKIPS: u32 = 1024;
/// With more queues than this, the set of those that have fired is quicker to go through.
const FEW_MEMBERS: usize = 8;

pub struct Channel {
    pub(crate) context: Arc<ContextState>,
    table: Arc<CqTable>,
    pub(crate) serial: u32,
    pub fd: Arc<EventFd>,
    members: Lock<Members>,
}

#[derive(Default)]
struct Members {
    by_slot: BTreeMap<usize, Arc<CompletionQueue>>,
    /// One entry for each event that has been collected from shared memory, oldest first.
    fired: VecDeque<usize>,
    /// How many waits sleep at once, and how many of those are left.
    skips: (u32, u32),
}

impl Channel {
    pub(crate) fn new(context: &Arc<ContextState>, table: &Arc<CqTable>) -> Result<Arc<Self>> {
        let process = &table.process;
        let (serial, fd) = (process.next_serial(), Arc::new(EventFd::new()?));
        process.channels.add(serial, &fd);
        context.objects.enter();
        Ok(Arc::new(Self { context: context.clone(), table: table.clone(), serial, fd, members: Lock::default() }))
    }

    /// Call it before each read of the descriptor that may block. While peers use rings, the thread stays for a moment to
    /// serve them, and so often finds its event without sleeping.
    pub fn prepare_to_wait(&self) {
        let (table, process) = (&*self.table, &self.table.process);
        if self.has_event() {
            return;
        }
        let may_spin = table.rings.are_in_use() && self.is_time_to_spin() && self.fd.blocks();
        let began = clock();
        if may_spin && !process.shares_core(began) {
            while process.show_presence() - began < SPIN {
                table.rings.poll(table, false);
                if self.has_event() {
                    self.members.lock().skips = (0, 0);
                    return process.note_wait(false);
                }
            }
            let skips = &mut self.members.lock().skips;
            skips.0 = (2 * skips.0 + 1).min(MOST_SKIPS);
            skips.1 = skips.0 / 4;
        }
        process.note_wait(true);
        table.rings.finish(table, false);
        table.poll_owner.note_arming();
    }

    fn is_time_to_spin(&self) -> bool {
        let left = &mut self.members.lock().skips.1;
        std::mem::replace(left, left.saturating_sub(1)) == 0
    }

    fn has_event(&self) -> bool {
        let mut members = self.members.lock();
        if members.fired.is_empty() {
            self.collect(&mut members);
        }
        !members.fired.is_empty()
    }

    /// Call it after each read of the descriptor. `None` if that event was withdrawn meanwhile.
    pub fn take_event(&self) -> Option<Arc<CompletionQueue>> {
        let (table, mut members) = (&*self.table, self.members.lock());
        if members.fired.is_empty() {
            self.collect(&mut members);
        }
        let slot = members.fired.pop_front()?;
        let cq = members.by_slot.get(&slot).inspect(|cq| cq.hand_out_event()).cloned();
        drop(members);
        table.process.arena.live.presence.forget_events(1);
        table.process.expect_sleep();
        // The event may be for a request that a peer has served, whose completion is made here.
        table.rings.finish(table, false);
        cq
    }

    fn collect(&self, Members { by_slot, fired, .. }: &mut Members) {
        let (set, mut found) = (&self.table.process.arena.live.fired, SmallVec::<[_; 4]>::new());
        let mut take = |cq: &CompletionQueue| {
            set.remove(cq.slot);
            let (count, ticket) = cq.live.events.take();
            found.extend((0..count.min(u16::MAX.into())).map(|_| (ticket, cq.slot)));
        };
        if by_slot.len() <= FEW_MEMBERS {
            by_slot.values().filter(|cq| cq.live.events.are_pending()).for_each(|cq| take(cq));
        } else {
            set.iter().filter_map(|slot| by_slot.get(&slot)).for_each(|cq| take(cq));
        }
        found.sort_unstable();
        fired.extend(found.into_iter().map(|(_, slot)| slot));
    }

    pub(crate) fn join(&self, cq: &Arc<CompletionQueue>) {
        self.members.lock().by_slot.insert(cq.slot, cq.clone());
    }

    /// Withdraws a queue with the events that the program has not taken.
    pub(crate) fn leave(&self, slot: usize) {
        let mut members = self.members.lock();
        self.collect(&mut members);
        members.by_slot.remove(&slot);
        let before = members.fired.len();
        members.fired.retain(|&fired| fired != slot);
        self.fd.take_back(before - members.fired.len());
        self.table.process.arena.live.presence.forget_events((before - members.fired.len()) as u32);
    }

    /// Signals the descriptor for events whose producer died before it could.
    pub(crate) fn recover_events(&self) {
        let mut members = self.members.lock();
        self.collect(&mut members);
        if !members.fired.is_empty() && !self.fd.is_readable() {
            self.fd.add(members.fired.len() as u64);
        }
    }

    pub fn destroy(&self) -> Result<()> {
        match self.members.lock().by_slot.len() {
            0 => self.context.objects.leave(),
            count => return Err(Error::InUse { what: "completion channel", count, users: "completion queues" }),
        }
        Ok(())
    }
}
