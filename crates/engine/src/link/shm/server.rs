//! The rings of one process, in both directions, and who looks after them. A thread that polls any queue does, and
//! otherwise the progress thread.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shm::{ProcessId, Progress, Ring};
use smallvec::SmallVec;
use sys::{Lock, LockGuard, Unpoisoned, clock};

use super::inbound::{Inbound, Served, Visitor};
use super::outbound::Outbound;
use super::pair::Pair;
use super::routing::IDLE;
use super::take_back::{Patience, TIMEOUT};
use crate::cq::pacing::Pace;
use crate::cq::{CqTable, Rings};
use crate::process::{Peer, Process};

/// In nanoseconds: how long the progress thread waits for the next request, after how long a wait it offers its core, and
/// how long it serves before it sees to its other work.
const LINGER: u64 = 50_000;
const YIELD_AFTER: u64 = 5_000;
const SHIFT: u64 = 500_000;
/// How often the progress thread looks in on a ring whose program may have stopped polling, and for how many nanoseconds
/// after the last request.
const TICK: Duration = Duration::from_millis(1);
const TICKING: u64 = 10_000_000;
/// One poll in this many asks whether a ring has stalled.
const POLLS_PER_CHECK: u32 = 32;

#[derive(Default)]
pub struct Server {
    incoming: Lock<Incoming>,
    /// It is held while queue pairs are told of their requests, so it comes before their locks.
    outgoing: Lock<Vec<Arc<Pair>>>,
    /// Pairs whose ring has been opened, on their way into `outgoing`.
    opened: Lock<Vec<Arc<Pair>>>,
    has_incoming: AtomicBool,
    has_outgoing: AtomicBool,
    has_opened: AtomicBool,
    /// Two hints, which spare most polls the lock: some pair may be awaited, and how many polls there have been.
    pub(super) is_awaited: AtomicBool,
    polls: AtomicU32,
    pairs: Mutex<HashMap<ProcessId, Arc<Pair>>>,
}

#[derive(Default)]
struct Incoming {
    rings: Vec<Inbound>,
    pace: Pace,
}

impl Rings for Server {
    #[inline]
    fn poll(&self, cqs: &CqTable, is_polling: bool) {
        let visitor = if is_polling { Visitor::Polling } else { Visitor::Passing };
        let served = self.try_serve(cqs, visitor);
        if served.has_ack {
            self.settle(cqs);
            self.try_serve(cqs, visitor);
        } else if served.requests != 1 {
            self.try_settle(cqs);
        }
    }

    #[inline]
    fn settle(&self, cqs: &CqTable) {
        self.for_each_awaited(cqs, |pair, outbound| outbound.listen(&cqs.process, pair, Ring::unannounced));
    }

    fn finish(&self, cqs: &CqTable, takes_back: bool) {
        let is_last = cqs.process.arena.live.presence.server() == shm::Server::Nobody;
        for _ in 0..shm::RING_SLOTS {
            let hear = |pair: &Pair, outbound: &mut Outbound| {
                outbound.listen(&cqs.process, pair, after_turn);
                (takes_back && pair.is_awaited.load(Relaxed))
                    .then(|| outbound.attend(&cqs.process, pair, Patience::None));
            };
            self.for_each_awaited(cqs, hear);
            if !self.may_have_requests(cqs) {
                return;
            }
            let served =
                self.serve(&mut self.incoming.lock(), cqs, if is_last { Visitor::Last } else { Visitor::Passing });
            // A thread that is expected back leaves the rest of a stream for then.
            if !served.has_ack && (served.requests == 0 || !is_last) {
                return;
            }
        }
    }

    fn are_in_use(&self) -> bool {
        self.has_incoming.load(Relaxed) || self.has_outgoing.load(Relaxed)
    }
}

/// How far the target has got once its present turn is over, which may have looked at our queues before they were armed.
/// One that is slower than this leaves its completions to the next tick.
fn after_turn(ring: &Ring) -> Progress {
    let (first, mut deadline) = (ring.unannounced(), None);
    let mut latest = first;
    while latest.is_in_turn && latest == first && clock() < *deadline.get_or_insert_with(|| clock() + TIMEOUT) {
        latest = ring.unannounced();
    }
    latest
}

/// Returns how soon to look again, or `None` if the ring has been closed.
fn tick_pair(process: &Process, pair: &Pair, mut outbound: LockGuard<'_, Outbound>, now: u64) -> Option<Duration> {
    outbound.attend(process, pair, Patience::Ticking);
    if outbound.senders.tick() || outbound.senders.have_news() {
        outbound.routing.last_request = now;
    }
    let idle = now.saturating_sub(outbound.routing.last_request);
    outbound.is_ticking &= idle < TICKING;
    let pause = if outbound.is_ticking {
        Some(TICK)
    } else if idle < IDLE && pair.peer.is_alive() {
        Some(Duration::from_nanos(IDLE - idle))
    } else {
        outbound.routing.stop();
        outbound.close();
        outbound.is_listed = false;
        None
    };
    pair.tell_senders(outbound);
    pause
}

impl Server {
    pub fn pair(&self, peer: &Arc<Peer>) -> Arc<Pair> {
        self.pairs.locked().entry(peer.id).or_insert_with(|| Arc::new(Pair::new(peer.clone()))).clone()
    }

    /// Has polls and the progress thread look after a pair's ring. The caller holds its lock.
    #[cold]
    pub fn watch(&self, process: &Process, pair: &Arc<Pair>, outbound: &mut Outbound) {
        if !std::mem::replace(&mut outbound.is_listed, true) {
            let mut opened = self.opened.lock();
            opened.push(pair.clone());
            self.has_opened.store(true, Release);
            self.has_outgoing.store(true, Release);
        }
        outbound.is_ticking = true;
        process.arena.live.doorbell.ring();
    }

    #[inline(always)]
    fn list_opened(&self, outgoing: &mut Vec<Arc<Pair>>) {
        if self.has_opened.load(Acquire) {
            let mut opened = self.opened.lock();
            self.has_opened.store(false, Relaxed);
            outgoing.append(&mut opened);
        }
    }

    /// Completes the requests that have been announced as served, unless another thread is at that.
    #[inline]
    fn try_settle(&self, cqs: &CqTable) {
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        let checks = polls.is_multiple_of(POLLS_PER_CHECK);
        if (self.is_awaited.load(Relaxed) || checks && self.has_outgoing.load(Acquire))
            && let Some(mut outgoing) = self.outgoing.try_lock()
        {
            self.list_opened(&mut outgoing);
            self.is_awaited.store(false, Relaxed);
            for pair in &*outgoing {
                if (pair.is_awaited.load(Relaxed) || checks && pair.is_busy.load(Relaxed))
                    && let Some(mut outbound) = pair.outbound.try_lock()
                {
                    if checks && outbound.stands_still() {
                        outbound.attend(&cqs.process, pair, Patience::Polling);
                    } else if pair.is_awaited.load(Relaxed) {
                        outbound.listen(&cqs.process, pair, Ring::announced);
                    }
                    pair.tell_senders(outbound);
                }
                if pair.is_awaited.load(Relaxed) {
                    self.is_awaited.store(true, Relaxed);
                }
            }
        }
    }

    /// Waits for any other thread that is completing requests, so that the caller's next poll finds their completions.
    fn for_each_awaited(&self, cqs: &CqTable, mut action: impl FnMut(&Pair, &mut Outbound)) {
        cqs.deliveries.wait();
        if self.has_outgoing.load(Acquire) {
            let mut outgoing = self.outgoing.lock();
            self.list_opened(&mut outgoing);
            for pair in outgoing.iter().filter(|pair| pair.is_awaited.load(Relaxed)) {
                let mut outbound = pair.outbound.lock();
                action(pair, &mut outbound);
                pair.tell_senders(outbound);
            }
        }
    }

    /// The progress thread's look at the rings that this process fills. Returns how soon it should come back.
    ///
    /// It waits for no lock. It may have taken the holder's core, and polls would find the ones that it holds taken.
    pub fn tick(&self, process: &Process) -> Option<Duration> {
        self.has_outgoing.load(Acquire).then_some(())?;
        let Some(mut outgoing) = self.outgoing.try_lock() else { return Some(TICK) };
        self.list_opened(&mut outgoing);
        let (now, mut pauses) = (clock(), SmallVec::<[Duration; 8]>::new());
        outgoing.retain(|pair| {
            let pause = pair.outbound.try_lock().map_or(Some(TICK), |outbound| tick_pair(process, pair, outbound, now));
            pause.inspect(|&pause| pauses.push(pause)).is_some()
        });
        if outgoing.is_empty() {
            let opened = self.opened.lock();
            self.has_outgoing.store(!opened.is_empty(), Release);
        }
        pauses.into_iter().min()
    }

    #[inline(always)]
    fn may_have_requests(&self, cqs: &CqTable) -> bool {
        self.has_incoming.load(Relaxed) || cqs.process.arena.live.presence.needs_scan.load(SeqCst) != 0
    }

    /// Gives each ring a turn, unless another thread is at that. It takes no queue pair's lock.
    #[inline(always)]
    pub(super) fn try_serve(&self, cqs: &CqTable, visitor: Visitor) -> Served {
        match self.may_have_requests(cqs).then(|| self.incoming.try_lock()) {
            Some(Some(mut incoming)) => self.serve(&mut incoming, cqs, visitor),
            _ => Served::default(),
        }
    }

    #[inline(always)]
    fn serve(&self, incoming: &mut Incoming, cqs: &CqTable, visitor: Visitor) -> Served {
        if cqs.process.arena.live.presence.needs_scan.load(Acquire) != 0 {
            self.scan(incoming, cqs);
        }
        incoming.rings.iter_mut().for_each(Inbound::announce);
        incoming.pace.wait(|| incoming.rings.iter().any(Inbound::is_awaited));
        let mut served = Served::default();
        incoming.rings.iter_mut().for_each(|ring| _ = ring.serve(cqs, visitor, &mut served));
        if served.requests != 0 && !served.has_answers {
            incoming.pace.note_batch(served.requests, served.bytes);
        }
        served
    }

    #[cold]
    fn scan(&self, incoming: &mut Incoming, cqs: &CqTable) {
        let (process, rings) = (&cqs.process, &mut incoming.rings);
        self.has_incoming.store(true, Relaxed);
        process.arena.live.presence.needs_scan.store(0, SeqCst);
        for index in process.arena.live.signalled_rings.drain() {
            if rings.iter().all(|ring| ring.index != index) {
                rings.extend(Inbound::open(process, index));
            }
        }
        rings.extract_if(.., |ring| ring.is_closed()).for_each(|ring| ring.retire(cqs));
        rings.iter_mut().for_each(|ring| ring.meet(|id| Some(self.pair(&process.known_peer(id)?))));
        self.has_incoming.store(!rings.is_empty(), Relaxed);
    }

    /// Serves what waits, before a queue pair changes state: a card would have done so already.
    pub fn catch_up(&self, cqs: &CqTable) {
        if self.may_have_requests(cqs) {
            let mut incoming = self.incoming.lock();
            _ = (0..shm::RING_SLOTS)
                .take_while(|_| self.serve(&mut incoming, cqs, Visitor::Locked).requests != 0)
                .count();
        }
    }

    /// Waits for the turn under way. Later ones see what the caller has changed.
    pub fn wait_for_turn(&self) {
        drop(self.incoming.lock());
    }

    /// The progress thread's turn at the rings of peers. Returns whether requests are still coming.
    pub fn serve_if_wanted(&self, cqs: &CqTable) -> bool {
        let (process, presence) = (&cqs.process, &cqs.process.arena.live.presence);
        if presence.is_wanted.swap(0, Relaxed) == 0 {
            if presence.needs_scan.load(SeqCst) != 0 {
                self.scan(&mut self.incoming.lock(), cqs);
            }
            return false;
        }
        let (began, mut last) = (clock(), clock());
        loop {
            let (served, now) = (self.try_serve(cqs, Visitor::Passing), process.show_presence());
            served.has_ack.then(|| self.settle(cqs));
            last = if served.requests != 0 { now } else { last };
            if now - last > LINGER {
                presence.clear();
                self.finish(cqs, false);
                return false;
            } else if served.requests != 0 && now - began > SHIFT {
                presence.is_wanted.store(1, Relaxed);
                return true;
            } else if now - last > YIELD_AFTER {
                std::thread::yield_now();
            }
        }
    }

    /// Serves and frees the rings of processes that have ended.
    pub fn recover(&self, cqs: &CqTable, has_ended: impl Fn(ProcessId) -> bool) {
        let (arena, mut incoming) = (&cqs.process.arena, self.incoming.lock());
        // One may have died before it could signal its ring.
        arena.live.rings_in_use.iter().for_each(|index| arena.signal_ring(index));
        self.scan(&mut incoming, cqs);
        incoming.rings.iter().for_each(|ring| ring.close_if(&has_ended));
        self.scan(&mut incoming, cqs);
        self.pairs.locked().retain(|_, pair| pair.peer.is_alive());
    }

    /// No queue pair and no thread may be left.
    pub fn close(&self) {
        self.incoming.lock().rings.clear();
        let mut outgoing = self.outgoing.lock();
        self.list_opened(&mut outgoing);
        outgoing.drain(..).for_each(|pair| pair.outbound.lock().close());
        self.pairs.locked().clear();
    }
}
