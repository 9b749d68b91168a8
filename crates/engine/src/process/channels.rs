//! How a producer in any process signals a completion channel's descriptor.

use std::collections::{HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Weak};

use shm::{CqLive, CqRecord, ProcessId};
use sys::Lock;

use super::Peer;
use crate::event_fd::EventFd;

/// Descriptors of peers' channels that a process keeps open.
const MAX_BORROWED: usize = 32;

type ChannelName = (ProcessId, u32);

#[derive(Default)]
pub struct Channels {
    /// By serial number.
    own: Lock<HashMap<u32, Weak<EventFd>>>,
    /// The peers' that were signalled last, most recent first. `None` where the kernel would not share one.
    borrowed: Lock<VecDeque<(ChannelName, Option<Arc<EventFd>>)>>,
}

impl Channels {
    pub fn add(&self, serial: u32, fd: &Arc<EventFd>) {
        let mut own = self.own.lock();
        own.retain(|_, known| known.strong_count() != 0);
        own.insert(serial, Arc::downgrade(fd));
    }

    pub(super) fn forget_peers(&self) {
        self.borrowed.lock().clear();
    }

    fn get(&self, owner: &Peer, record: &CqRecord) -> Option<Arc<EventFd>> {
        let name = (owner.id, record.channel.load(Relaxed));
        if owner.is_own() {
            return self.own.lock().get(&name.1)?.upgrade();
        }
        let mut borrowed = self.borrowed.lock();
        let known = borrowed.iter().position(|(known, _)| *known == name).and_then(|index| borrowed.remove(index));
        let fetch = || owner.copy_descriptor(record.channel_fd.load(Relaxed) as RawFd).map(|fd| Arc::new(fd.into()));
        let fd = known.map_or_else(fetch, |(_, fd)| fd);
        borrowed.truncate(MAX_BORROWED - 1);
        borrowed.push_front((name, fd.clone()));
        fd
    }

    /// Gives a completion queue's channel an event. The caller's hazard keeps the queue and its channel from being freed.
    #[inline(never)]
    pub fn raise(&self, owner: &Peer, slot: usize, record: &CqRecord, live: &CqLive) {
        owner.arena.record_event(slot, live);
        if let Some(fd) = self.get(owner, record) {
            fd.add(1);
        } else {
            live.events.owed.fetch_add(1, SeqCst);
            owner.arena.signal(&owner.arena.live.signalled_cqs, slot);
        }
    }
}
