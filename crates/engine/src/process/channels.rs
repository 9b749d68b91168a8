//! How a producer in any process signals a completion channel's descriptor.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Weak};

use rustix::process::{Resource, getrlimit};
use shm::{CqLive, CqRecord, ProcessId};
use sys::Lock;

use super::Peer;
use crate::event_fd::EventFd;

/// The descriptors of peers' channels take no more than one in this many of those that the process may have. The events
/// of further channels go through their owner's progress thread.
const SHARE_OF_LIMIT: u64 = 4;
/// Once that share is used, the descriptors of destroyed channels are looked for after this many events that had none.
const MISSES_PER_SWEEP: u32 = 256;

#[derive(Default)]
pub struct Channels {
    /// By serial number.
    own: Lock<HashMap<u32, Weak<EventFd>>>,
    borrowed: Lock<Borrowed>,
}

/// The slot of a queue that uses a channel, and its descriptor unless the kernel would not share that.
type Fetched = (usize, Option<Arc<EventFd>>);

#[derive(Default)]
struct Borrowed {
    /// By process and serial number.
    channels: HashMap<(ProcessId, u32), Fetched>,
    misses: u32,
    /// How many there were after the last sweep.
    swept: usize,
}

impl Borrowed {
    #[cold]
    fn fetch(&mut self, owner: &Peer, slot: usize, record: &CqRecord) -> Option<Arc<EventFd>> {
        if !self.misses.is_multiple_of(MISSES_PER_SWEEP) {
            self.misses += 1;
            return None;
        }
        let most = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| (limit / SHARE_OF_LIMIT) as usize);
        if self.channels.len() >= most.min(2 * self.swept + 16) {
            let is_used =
                |slot, serial| owner.arena.cq(slot).is_some_and(|(record, _)| record.channel.load(Relaxed) == serial);
            self.channels.retain(|&(id, serial), &mut (slot, _)| id != owner.id || is_used(slot, serial));
            self.swept = self.channels.len();
        }
        self.misses = (self.channels.len() >= most).into();
        (self.misses == 0).then_some(())?;
        let fd = owner.copy_descriptor(record.channel_fd.load(Relaxed) as RawFd).map(|fd| Arc::new(fd.into()));
        self.channels.insert((owner.id, record.channel.load(Relaxed)), (slot, fd.clone()));
        fd
    }
}

impl Channels {
    pub fn add(&self, serial: u32, fd: &Arc<EventFd>) {
        let mut own = self.own.lock();
        own.retain(|_, known| known.strong_count() != 0);
        own.insert(serial, Arc::downgrade(fd));
    }

    pub(super) fn retain_peers(&self, keep: impl Fn(ProcessId) -> bool) {
        self.borrowed.lock().channels.retain(|&(id, _), _| keep(id));
    }

    fn get(&self, owner: &Peer, slot: usize, record: &CqRecord) -> Option<Arc<EventFd>> {
        let serial = record.channel.load(Relaxed);
        if owner.is_own() {
            return self.own.lock().get(&serial)?.upgrade();
        }
        let mut borrowed = self.borrowed.lock();
        match borrowed.channels.get(&(owner.id, serial)) {
            Some((_, fd)) => fd.clone(),
            None => borrowed.fetch(owner, slot, record),
        }
    }

    /// Gives a completion queue's channel an event. The caller's hazard keeps the queue and its channel from being freed.
    #[inline(never)]
    pub fn raise(&self, owner: &Peer, slot: usize, record: &CqRecord, live: &CqLive) {
        owner.arena.record_event(slot, live);
        if let Some(fd) = self.get(owner, slot, record) {
            fd.add(1);
        } else {
            live.events.owed.fetch_add(1, SeqCst);
            owner.arena.signal(&owner.arena.live.signalled_cqs, slot);
        }
    }
}
