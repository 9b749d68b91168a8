//! Whether a request that is put into one of the owner's rings would be served soon.
//!
//! All of it is a hint. A requester that was misled takes its request back, so a writer may die at any point.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

/// For how many nanoseconds a poll vouches for the next one.
const POLL_LEASE: u64 = 40_000;
/// For how long a program that has an event to take is expected to come for it.
const EVENT_LEASE: u64 = 200_000;
const WAKING: u32 = u32::MAX;

sys::shared_structs! {
    /// Its first line is read for each request and each poll, and seldom written.
    #[repr(align(128))]
    pub struct Presence {
        server: AtomicU32,
        /// A requester asks the progress thread to serve.
        pub is_wanted: AtomicU32,
        /// Set after `signalled_rings` changes.
        pub needs_scan: AtomicU32,
        lease: Lease,
    }

    #[repr(align(128))]
    struct Lease {
        /// After this time, `server` is out of date.
        until: AtomicU64,
        /// Where and when a thread last polled, so that a poller on the same core can give way to it.
        core: AtomicU32,
        polled_at: AtomicU64,
        /// Completion events that have been raised, and that the program has yet to take.
        events: AtomicU32,
    }
}

/// Who would serve a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Nobody,
    /// A thread that polls on this core.
    Polling(u32),
    /// The thread that comes to take a completion event.
    Waking,
}

impl Presence {
    #[inline(always)]
    pub fn server(&self) -> Server {
        match self.server.load(SeqCst) {
            0 => Server::Nobody,
            WAKING => Server::Waking,
            core => Server::Polling(core - 1),
        }
    }

    /// As [`Self::server`], if that is not out of date. Asking slows the owner's next poll.
    #[inline]
    pub fn server_at(&self, now: u64) -> Server {
        if now < self.lease.until.load(Relaxed) { self.server() } else { Server::Nobody }
    }

    /// The core and the time of the last poll that was noted.
    pub fn last_poll(&self) -> (u32, u64) {
        (self.lease.core.load(Relaxed), self.lease.polled_at.load(Relaxed))
    }

    #[inline]
    pub fn note_poll(&self, core: u32, now: u64) {
        if self.server.load(Relaxed) != core + 1 || self.lease.until.load(Relaxed) < now + POLL_LEASE * 3 / 4 {
            self.lease.until.store(now + POLL_LEASE, Relaxed);
            self.lease.core.store(core, Relaxed);
            self.lease.polled_at.store(now, Relaxed);
        }
        if self.server.load(Relaxed) != core + 1 {
            self.server.store(core + 1, Release);
        }
    }

    pub fn note_event(&self, now: u64) {
        self.lease.events.fetch_add(1, SeqCst);
        if self.server() == Server::Nobody {
            self.expect_waking(now);
        }
    }

    fn expect_waking(&self, now: u64) {
        self.lease.until.store(now + EVENT_LEASE, Relaxed);
        if self.server.load(Relaxed) != WAKING {
            self.server.store(WAKING, SeqCst);
        }
    }

    /// The program has taken these events, or they have been withdrawn.
    pub fn forget_events(&self, count: u32) {
        let _ = self.lease.events.fetch_update(SeqCst, SeqCst, |events| Some(events.saturating_sub(count)));
    }

    /// The owner's threads may sleep from now on, unless an event awaits them. It serves its rings once more after this.
    pub fn leave(&self, now: impl FnOnce() -> u64) {
        if self.lease.events.load(SeqCst) == 0 { self.clear() } else { self.expect_waking(now()) }
    }

    /// For a requester that has waited in vain, too.
    pub fn clear(&self) {
        if self.server.load(SeqCst) != 0 {
            self.server.store(0, SeqCst);
        }
    }
}
