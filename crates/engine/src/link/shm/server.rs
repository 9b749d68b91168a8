//! The target's end of the rings: which to look at, and who looks. A thread that polls any queue does, and otherwise the
//! progress thread, for as long as requests keep coming.

use std::sync::atomic::{AtomicBool, Ordering::*};

use shm::ProcessId;
use sys::{Lock, clock};
use wire::Qpn;

use super::inbound::{Inbound, Served};
use crate::cq::pacing::Pace;
use crate::cq::{CqTable, Rings};

/// A ring is no longer looked at after this many polls have found nothing in it.
const IDLE_POLLS: u32 = 1 << 14;
/// In nanoseconds: how long the progress thread waits for the next request, after how long a wait it offers its core, and
/// how long it serves before it sees to its other work.
const LINGER: u64 = 50_000;
const YIELD_AFTER: u64 = 5_000;
const SHIFT: u64 = 500_000;

#[derive(Default)]
pub struct Server {
    state: Lock<State>,
    has_rings: AtomicBool,
}

#[derive(Default)]
struct State {
    rings: Vec<Inbound>,
    pace: Pace,
}

impl Rings for Server {
    #[inline]
    fn poll(&self, cqs: &CqTable, may_sleep: bool) {
        if !may_sleep {
            cqs.process.note_serving();
        }
        if self.has_work(cqs)
            && let Some(mut state) = self.state.try_lock()
        {
            self.serve(&mut state, cqs, !may_sleep);
        }
    }
}

impl Server {
    #[inline(always)]
    fn has_work(&self, cqs: &CqTable) -> bool {
        self.has_rings.load(Relaxed) || cqs.process.arena.live.serving.needs_scan.load(Acquire) != 0
    }

    /// Gives each ring a turn. Returns whether any request was served.
    #[inline(always)]
    fn serve(&self, state: &mut State, cqs: &CqTable, may_delay_ack: bool) -> bool {
        if cqs.process.arena.live.serving.needs_scan.load(Acquire) != 0 {
            self.scan(state, cqs);
        }
        state.rings.iter_mut().for_each(Inbound::announce);
        state.pace.wait();
        let (mut served, mut has_idle) = (Served::default(), false);
        for ring in &mut state.rings {
            ring.serve(cqs, may_delay_ack, &mut served);
            has_idle |= ring.idle_polls >= IDLE_POLLS;
        }
        if served.requests != 0 && !served.has_answers {
            state.pace.note_batch(served.requests, served.bytes);
        }
        if has_idle {
            state.rings.retain_mut(|ring| ring.idle_polls < IDLE_POLLS || !ring.retire(cqs));
            self.has_rings.store(!state.rings.is_empty(), Relaxed);
        }
        served.requests != 0
    }

    #[cold]
    fn scan(&self, state: &mut State, cqs: &CqTable) {
        let arena = &cqs.process.arena;
        arena.live.serving.needs_scan.store(0, SeqCst);
        for index in arena.live.signalled_rings.drain() {
            if state.rings.iter().all(|ring| ring.index != index) {
                state.rings.extend(Inbound::open(&cqs.process, index));
            }
        }
        state.rings.retain_mut(|ring| !ring.is_closed() || !ring.retire(cqs));
        self.has_rings.store(!state.rings.is_empty(), Relaxed);
    }

    /// Serves what waits, before a queue pair changes state: a card would have done so already.
    pub fn catch_up(&self, cqs: &CqTable) {
        if self.has_work(cqs) {
            let mut state = self.state.lock();
            _ = (0..shm::RING_SLOTS).take_while(|_| self.serve(&mut state, cqs, false)).count();
        }
    }

    /// Waits for the turn under way, and flushes a receive that a message for this queue pair had begun to fill.
    pub fn abandon(&self, cqs: &CqTable, qpn: Qpn) {
        self.state.lock().rings.iter_mut().for_each(|ring| ring.abandon(cqs, qpn));
    }

    /// The progress thread's turn. Returns whether requests are still coming.
    pub fn serve_if_wanted(&self, cqs: &CqTable) -> bool {
        let (process, serving) = (&cqs.process, &cqs.process.arena.live.serving);
        if serving.is_wanted.swap(0, Relaxed) == 0 {
            self.poll(cqs, true);
            return false;
        }
        let (began, mut last) = (clock(), clock());
        loop {
            process.note_serving();
            let (has_served, now) =
                (self.state.try_lock().is_some_and(|mut state| self.serve(&mut state, cqs, false)), clock());
            last = if has_served { now } else { last };
            if now - last > LINGER {
                process.stop_serving();
                self.catch_up(cqs);
                return false;
            } else if has_served && now - began > SHIFT {
                serving.is_wanted.store(1, Relaxed);
                return true;
            } else if now - last > YIELD_AFTER {
                std::thread::yield_now();
            }
        }
    }

    /// Serves and frees the rings of processes that have ended.
    pub fn recover(&self, cqs: &CqTable, has_ended: impl Fn(ProcessId) -> bool) {
        let arena = &cqs.process.arena;
        let state = self.state.lock();
        for (index, area) in arena.live.rings_in_use.iter().filter_map(|index| Some((index, arena.ring(index)?))) {
            if Some(area.requester.process.load(Acquire))
                .is_some_and(|bits| bits != 0 && has_ended(ProcessId::from_bits(bits)))
            {
                area.requester.is_closed.store(1, Release);
                arena.signal_ring(index);
            }
        }
        drop(state);
        self.catch_up(cqs);
    }

    pub fn close(&self) {
        self.state.lock().rings.clear();
    }
}
