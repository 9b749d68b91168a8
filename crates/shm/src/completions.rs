//! A completion queue as its producers see it: which lane is whose, and whether the owner wants an event.

use std::sync::atomic::Ordering::*;

use crate::sync::{AtomicU16, AtomicU32, AtomicU64, shared_structs};
use crate::{MAX_PROCESSES, SharedSet};

shared_structs! {
    #[repr(align(32))]
    pub struct CqRecord {
        /// The heap offset of its [`CqLive`]; zero where there is no queue.
        pub live: AtomicU32,
        /// One less than the number of slots in each of its lanes.
        pub lane_mask: AtomicU32,
        pub has_timestamps: AtomicU32,
        /// Its channel's serial number, or zero, and that channel's descriptor in the owner.
        pub channel: AtomicU32,
        pub channel_fd: AtomicU32,
    }

    pub struct CqLive {
        /// Set after `newly_active` changes, and when a lane may hold too much.
        /// This line is read for every message and every poll, and seldom written.
        pub needs_scan: AtomicU32,
        /// A producer with more completions waiting than this asks the owner to look for an overrun.
        pub room: AtomicU32,
        pub events: Events,
        /// Whether the owner has taken completions from lanes that the program has yet to see.
        pub holds_unpolled: Word,
        /// Processes whose lanes have become busy since the owner last looked.
        pub newly_active: SharedSet<{ MAX_PROCESSES.div_ceil(64) }>,
        /// For each process, its oldest lane's index plus one.
        pub lanes: [AtomicU16; MAX_PROCESSES],
    }

    #[repr(align(128))]
    pub struct Word {
        pub value: AtomicU32,
    }

    /// A producer that dies between disarming and ringing loses an event; the owner makes it good when it hears of it.
    #[repr(align(128))]
    pub struct Events {
        armed: AtomicU32,
        pending: AtomicU32,
        /// Rings of the channel that producers left to the owner's progress thread.
        pub owed: AtomicU32,
        /// Orders the events of queues that share a channel.
        ticket: AtomicU64,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arming {
    Solicited = 1,
    Any = 2,
}

impl Events {
    pub fn arm(&self, arming: Arming) {
        self.armed.fetch_max(arming as u32, SeqCst);
    }

    pub fn is_armed(&self) -> bool {
        self.armed.load(SeqCst) != 0
    }

    /// Whether a completion that is not solicited would raise an event.
    #[inline(always)]
    pub fn is_armed_for_any(&self) -> bool {
        self.armed.load(SeqCst) >= Arming::Any as u32
    }

    /// Whether a new completion uses up the arming. A failure counts as solicited.
    #[inline(always)]
    pub fn disarm(&self, solicited: bool) -> bool {
        let least = if solicited { Arming::Solicited } else { Arming::Any } as u32;
        self.armed.fetch_update(SeqCst, SeqCst, |armed| (armed >= least).then_some(0)).is_ok()
    }

    /// Adds the event that [`Self::disarm`] has granted.
    pub fn record(&self, ticket: u64) {
        self.ticket.store(ticket, Relaxed);
        self.pending.fetch_add(1, SeqCst);
    }

    #[inline]
    pub fn are_pending(&self) -> bool {
        self.pending.load(SeqCst) != 0
    }

    /// Takes the events that have been recorded. Returns how many, and the last one's ticket.
    pub fn take(&self) -> (u32, u64) {
        (self.pending.swap(0, SeqCst), self.ticket.load(Relaxed))
    }
}
