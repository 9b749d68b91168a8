//! Completion channels.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use sys::Lock;

use super::CompletionQueue;
use crate::context_state::ContextState;
use crate::error::{Error, Result};
use crate::event_fd::EventFd;
use crate::process::Process;

pub struct Channel {
    pub(crate) context: Arc<ContextState>,
    process: Arc<Process>,
    pub(crate) serial: u32,
    pub fd: Arc<EventFd>,
    members: Lock<Members>,
}

#[derive(Default)]
struct Members {
    by_slot: HashMap<usize, Arc<CompletionQueue>>,
    /// One entry for each event that has been collected from shared memory, oldest first.
    fired: VecDeque<usize>,
}

impl Channel {
    pub(crate) fn new(context: &Arc<ContextState>, process: &Arc<Process>) -> Result<Arc<Self>> {
        let (serial, fd) = (process.next_serial(), Arc::new(EventFd::new()?));
        process.channels.add(serial, &fd);
        context.objects.enter();
        Ok(Arc::new(Self { context: context.clone(), process: process.clone(), serial, fd, members: Lock::default() }))
    }

    /// Call it after each read of the descriptor. `None` if that event was withdrawn meanwhile.
    pub fn take_event(&self) -> Option<Arc<CompletionQueue>> {
        let mut members = self.members.lock();
        if members.fired.is_empty() {
            self.collect(&mut members);
        }
        let slot = members.fired.pop_front()?;
        members.by_slot.get(&slot).inspect(|cq| cq.hand_out_event()).cloned()
    }

    fn collect(&self, members: &mut Members) {
        let arena = &self.process.arena;
        let mut found = Vec::new();
        for slot in arena.live.fired.iter().filter(|slot| members.by_slot.contains_key(slot)) {
            arena.live.fired.remove(slot);
            if let Some((_, live)) = arena.cq(slot) {
                let count = live.events.pending.swap(0, SeqCst).min(u16::MAX.into());
                found.extend((0..count).map(|_| (live.events.ticket.load(Relaxed), slot)));
            }
        }
        found.sort_unstable();
        members.fired.extend(found.into_iter().map(|(_, slot)| slot));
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
