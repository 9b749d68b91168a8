//! What a thread that polls shows its peers, and how it gives way to one that needs its core.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sys::{Unpoisoned, clock};

use super::{Peer, Process};

/// A peer that has polled within this many nanoseconds, which is several time slices, would be polling now if it could.
const RECENT: u64 = 20_000_000;
/// A message ends the nap at once. Whatever else the program waits for is this late at most.
const NAP: Duration = Duration::from_micros(50);

/// One more than the number of the core that this thread is on.
#[inline]
fn own_core() -> u32 {
    rustix::thread::sched_getcpu() as u32 + 1
}

impl Process {
    /// Says that rings are being served, which brings requests to them.
    #[inline(always)]
    pub fn note_serving(&self) {
        if self.arena.live.serving.core.load(Relaxed) == 0 {
            self.arena.live.serving.core.store(own_core(), Relaxed);
        }
    }

    pub fn stop_serving(&self) {
        self.arena.live.serving.core.store(0, Relaxed);
    }

    /// Says where and when it polled. Returns the time.
    pub fn publish_poll(&self) -> u64 {
        let (live, core, now) = (&self.arena.live, own_core(), clock());
        live.last_poll.core.store(core, Relaxed);
        live.last_poll.time.store(now, Relaxed);
        if ![0, core].contains(&live.serving.core.load(Relaxed)) {
            live.serving.core.store(core, Relaxed);
        }
        now
    }

    /// For a thread that spins on an empty queue: sleeps for a moment if that keeps a peer from this core. Yielding would
    /// cost a whole time slice beside any other busy process.
    pub fn give_way(&self, now: u64) {
        let core = own_core();
        let needs_core = |peer: &Peer| {
            let last = &peer.arena.live.last_poll;
            last.core.load(Relaxed) == core && now.saturating_sub(last.time.load(Relaxed)) < RECENT
        };
        if self.peers.locked().values().any(|peer| needs_core(peer)) {
            self.stop_serving();
            self.arena.live.poller.wait(Some(NAP));
        }
    }
}

impl Peer {
    /// Whether it would serve a ring now, on a core other than ours.
    #[inline(always)]
    pub fn is_serving(&self) -> bool {
        ![0, own_core()].contains(&self.arena.live.serving.core.load(Relaxed))
    }

    /// Asks its progress thread to serve rings for as long as requests keep coming.
    pub fn ask_to_serve(&self) {
        self.arena.live.serving.is_wanted.store(1, Relaxed);
        self.arena.live.doorbell.ring();
        self.arena.live.poller.ring_if_asleep();
    }
}
