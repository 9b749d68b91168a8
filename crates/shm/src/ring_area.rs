//! The part of an arena that holds rings. A requester takes a free one, and the owner frees it once it has been closed.

use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use sys::{Segment, SharedBytes, WINDOW_UNIT};

use crate::{Arena, Ring};

pub const RING_DATA_BYTES: usize = 1 << 20;
/// Two for each process, as one that it has closed may not have been freed yet.
pub(crate) const MAX_RINGS: usize = 2 * crate::MAX_PROCESSES;
pub(crate) const RING_UNIT: usize = size_of::<RingArea>().next_multiple_of(WINDOW_UNIT);

sys::shared_structs! {
    pub struct RingArea {
        pub requester: Requester,
        pub atomic: PendingAtomic,
        pub claim: PendingClaim,
        pub ring: Ring,
        /// The payload that does not fit the slots.
        pub data: SharedBytes<RING_DATA_BYTES>,
    }

    /// Written by the requester. If it dies, the owner closes the ring in its place.
    #[repr(align(128))]
    pub struct Requester {
        /// Written last when the ring is opened.
        pub process: AtomicU32,
        /// The target must change nothing more for this ring, not even in the turn that it has begun.
        pub is_revoked: AtomicU32,
        /// The requester that has finished with it, so that the target frees it. One that has left the fabric may say so
        /// after the ring has gone to another.
        pub closed_by: AtomicU32,
    }

    /// The store that an atomic has yet to make, written by the target before the request counts as served. A requester
    /// that has revoked the turn makes it instead.
    #[repr(align(128))]
    pub struct PendingAtomic {
        /// The request's position, with a bit above it. Zero once the store has been made.
        pub position: AtomicU64,
        pub address: AtomicU64,
        pub value: AtomicU64,
    }

    /// The receive that the target is claiming from a queue which other senders use too. A requester that has revoked the
    /// turn gives it back, as its later messages would otherwise pass it by.
    #[repr(align(128))]
    pub struct PendingClaim {
        /// The request's position, with a bit above it. Zeroed by the target once it has recorded the claim, or by the
        /// requester once it has given the receive back.
        pub position: AtomicU64,
        pub queue: AtomicU32,
        pub receive: AtomicU32,
    }
}

impl Arena {
    pub fn map_ring(&self, index: usize) -> io::Result<Segment<RingArea>> {
        self.rings.segment(index * RING_UNIT)
    }

    /// Where a ring lies in the arena's file.
    pub fn ring_offset(&self, index: usize) -> usize {
        self.rings_start + index * RING_UNIT
    }

    /// Has the owner look at a ring the next time that it serves any.
    pub fn signal_ring(&self, index: usize) {
        self.live.signalled_rings.insert(index);
        self.live.presence.needs_scan.store(1, SeqCst);
    }
}
