//! The one policy on who does this process's work now: a thread of the program's, or one of ours.
//!
//! A program that polls is present, whether or not its queues are armed, as UCX and libfabric arm once and then poll for
//! ever. Only the first few polls after an arming say nothing, since a program makes those on its way to sleep.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use shm::Server;
use sys::{Unpoisoned, clock};

use super::{Peer, Process};

const POLLS_BEFORE_SLEEP: u32 = 8;
/// A peer that has polled within this many nanoseconds, which is several time slices, would be polling now if it could.
const RECENT: u64 = 20_000_000;
/// A message ends the nap at once. Whatever else the program waits for is this late at most.
const NAP: Duration = Duration::from_micros(50);

#[derive(Default)]
#[repr(align(64))]
pub struct Habits {
    /// It stops at [`POLLS_BEFORE_SLEEP`], so that threads which poll do not write it.
    polls_since_arming: AtomicU32,
    /// The program waits for events in a call of ours, and the last one came before that had to sleep. Arming is then no
    /// sign of sleep, as that call will say when it sleeps.
    waits_with_us: AtomicBool,
}

#[inline]
fn own_core() -> u32 {
    rustix::thread::sched_getcpu() as u32
}

impl Process {
    /// Whether the program's polls may be taken to go on.
    #[inline(always)]
    pub fn is_polling(&self) -> bool {
        self.habits.polls_since_arming.load(Relaxed) >= POLLS_BEFORE_SLEEP
    }

    /// Counts a poll, unless it `is_draining` an armed queue. Returns [`Self::is_polling`].
    #[inline(always)]
    pub fn count_poll(&self, is_draining: impl FnOnce() -> bool) -> bool {
        let polls = self.habits.polls_since_arming.load(Relaxed);
        if polls < POLLS_BEFORE_SLEEP && !is_draining() {
            self.habits.polls_since_arming.store(polls + 1, Relaxed);
        }
        polls >= POLLS_BEFORE_SLEEP
    }

    /// Tells peers that this thread serves their rings, which brings requests to them. Returns the time.
    #[inline]
    pub fn show_presence(&self) -> u64 {
        let now = clock();
        self.arena.live.presence.note_poll(own_core(), now);
        now
    }

    /// The program has armed a queue or taken an event, and so may be on its way to sleep. The caller serves the rings next.
    pub fn expect_sleep(&self) {
        if !self.habits.waits_with_us.load(Relaxed) {
            self.habits.polls_since_arming.store(0, Relaxed);
            self.arena.live.presence.leave(clock);
        }
    }

    /// A call that waits for an event has found it without sleeping, or is about to sleep.
    pub fn note_wait(&self, sleeps: bool) {
        self.habits.waits_with_us.store(!sleeps, Relaxed);
        if !sleeps {
            self.habits.polls_since_arming.store(POLLS_BEFORE_SLEEP, Relaxed);
        }
        self.expect_sleep();
    }

    /// Whether a thread that spun here would keep a peer from this core.
    pub fn shares_core(&self, now: u64) -> bool {
        let core = own_core();
        let needs_core = |peer: &Peer| {
            let (its_core, polled_at) = peer.arena.live.presence.last_poll();
            its_core == core && now.saturating_sub(polled_at) < RECENT
        };
        self.peers.locked().values().any(|peer| needs_core(peer))
    }

    /// For a thread that spins on an empty queue: sleeps for a moment if a peer needs the core. Yielding would cost a whole
    /// time slice beside any other busy process. Returns whether it slept.
    pub fn give_way(&self, now: u64) -> bool {
        let is_needed = self.shares_core(now);
        if is_needed {
            self.arena.live.presence.clear();
            self.arena.live.poller.wait(Some(NAP));
        }
        is_needed
    }
}

impl Peer {
    /// Whether it would serve a ring now, which a thread on our own core would not.
    #[inline]
    pub fn is_present(&self, now: u64) -> bool {
        match self.arena.live.presence.server_at(now) {
            Server::Nobody => false,
            Server::Polling(core) => core != own_core(),
            Server::Waking => true,
        }
    }

    /// Asks its progress thread to serve rings for as long as requests keep coming.
    pub fn ask_to_serve(&self) {
        self.arena.live.presence.is_wanted.store(1, Relaxed);
        self.arena.live.doorbell.ring();
        self.arena.live.poller.ring_if_asleep();
    }
}
