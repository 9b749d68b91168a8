//! What this process has with one peer on its host. All their queue pairs share one ring in each direction.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::*};

use smallvec::SmallVec;
use sys::{Lock, LockGuard};

use super::outbound::Outbound;
use crate::link::Owner;
use crate::process::Peer;

pub struct Pair {
    pub peer: Arc<Peer>,
    /// How far we have served the peer's ring, which each of our requests tells it.
    pub ack_to_send: AtomicU32,
    /// What its last request has told us. That spares a ping-pong a cache miss.
    pub ack_received: AtomicU32,
    /// The last of those that our queue pairs have heard.
    pub ack_told: AtomicU32,
    /// The address of the slot that a reply would fill, if we have sent since we last received. It is only prefetched.
    pub reply_slot: AtomicUsize,
    /// These two are changed under the lock, and let a poll do without it. The ring has requests that have not been seen
    /// served, and a queue pair has something to do when they are.
    pub is_busy: AtomicBool,
    pub is_awaited: AtomicBool,
    pub outbound: Lock<Outbound>,
}

impl Pair {
    pub fn new(peer: Arc<Peer>) -> Self {
        let (ack_to_send, ack_received, ack_told, reply_slot, is_busy, is_awaited, outbound) = Default::default();
        Self { peer, ack_to_send, ack_received, ack_told, reply_slot, is_busy, is_awaited, outbound }
    }

    /// Unlocks, and has each queue pair that has news complete its requests, or submit them again. The caller holds no
    /// queue pair's lock, nor the server's.
    #[inline]
    pub fn tell_senders(&self, outbound: LockGuard<'_, Outbound>) {
        let ack = outbound.last_ack;
        if !outbound.senders.have_news() || self.tell_news(outbound) {
            self.ack_told.store(ack, Release);
        }
    }

    /// Returns whether all could be told. The pair counts as awaited until then, so that no reply passes their completions.
    #[inline]
    fn tell_news(&self, mut outbound: LockGuard<'_, Outbound>) -> bool {
        let mut untold = SmallVec::<[(usize, Arc<dyn Owner>, bool); 4]>::new();
        outbound.senders.take_news(|index, owner, is_idle| untold.push((index, owner, is_idle)));
        drop(outbound);
        untold.retain(|(_, owner, is_idle)| !owner.try_advance(*is_idle));
        let mut outbound = self.outbound.lock();
        untold.iter().for_each(|(index, ..)| outbound.senders.give_news(*index));
        outbound.publish_hints(self);
        // The last reference to a queue pair may be among them, and dropping that takes the lock.
        drop(outbound);
        untold.is_empty()
    }
}
