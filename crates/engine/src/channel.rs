//! Completion channels, and how a producer in any process rings one.

use std::collections::{HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use agent::ProcessId;
use sys::Lock;

use crate::arena::{CqLive, CqRecord};
use crate::bell::Bell;
use crate::device::Device;
use crate::peer::Peer;
use crate::{CompletionQueue, Context, Error, Result};

/// Descriptors of peers' channels that a process keeps open.
const MAX_BELLS: usize = 32;

pub struct Channel {
    pub(crate) context: Arc<Context>,
    pub(crate) serial: u32,
    /// Rung once for each event.
    pub bell: Bell,
    members: Lock<Members>,
}

#[derive(Default)]
struct Members {
    by_slot: HashMap<usize, Arc<CompletionQueue>>,
    /// One entry for each event that has been collected from shared memory, oldest first.
    fired: VecDeque<usize>,
}

impl Channel {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            context: context.clone(),
            serial: context.device.next_serial(),
            bell: Bell::new()?,
            members: Lock::default(),
        }))
    }

    /// Call it after each read of the bell. `None` if that event was withdrawn meanwhile.
    pub fn take_event(&self) -> Option<Arc<CompletionQueue>> {
        let mut members = self.members.lock();
        if members.fired.is_empty() {
            self.collect(&mut members);
        }
        let slot = members.fired.pop_front()?;
        members.by_slot.get(&slot).inspect(|cq| cq.lend_event()).cloned()
    }

    fn collect(&self, members: &mut Members) {
        let arena = self.context.device.arena();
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
        self.bell.unring(before - members.fired.len());
    }

    /// Rings for events whose producer died before it could.
    pub(crate) fn ring_if_silent(&self) {
        let mut members = self.members.lock();
        self.collect(&mut members);
        if !members.fired.is_empty() && !self.bell.is_ringing() {
            self.bell.ring(members.fired.len() as u64);
        }
    }

    pub fn check_unused(&self) -> Result<()> {
        match self.members.lock().by_slot.len() {
            0 => Ok(()),
            count => Err(Error::InUse { what: "completion channel", count, users: "completion queues" }),
        }
    }
}

/// The peers' channels that this process rang last, most recent first. `None` where the kernel would not share one.
#[derive(Default)]
pub struct Bells(Lock<VecDeque<(ChannelName, Option<Arc<Bell>>)>>);

type ChannelName = (ProcessId, u32);

impl Bells {
    fn get(&self, owner: &Peer, record: &CqRecord) -> Option<Arc<Bell>> {
        let name = (owner.id, record.channel.load(Relaxed));
        let mut bells = self.0.lock();
        let known = bells.iter().position(|(known, _)| *known == name).and_then(|index| bells.remove(index));
        let fetch = || owner.copy_descriptor(record.channel_fd.load(Relaxed) as RawFd).map(|fd| Arc::new(fd.into()));
        let bell = known.map_or_else(fetch, |(_, bell)| bell);
        bells.truncate(MAX_BELLS - 1);
        bells.push_front((name, bell.clone()));
        bell
    }
}

impl Device {
    /// Gives a completion queue's channel an event. The caller's mark keeps the queue, and so the channel, in being.
    #[inline(never)]
    pub fn ring_channel(&self, owner: &Peer, slot: usize, record: &CqRecord, live: &CqLive) {
        owner.arena.record_event(slot, live);
        if owner.is_own() {
            self.cqs.get(slot).iter().for_each(|cq| cq.ring(1));
        } else if let Some(bell) = self.bells.get(owner, record) {
            bell.ring(1);
        } else {
            live.events.owed.fetch_add(1, SeqCst);
            owner.arena.signal(&owner.arena.live.signalled_cqs, slot);
        }
    }
}
