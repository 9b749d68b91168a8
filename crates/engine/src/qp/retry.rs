//! Who retries a request that has to wait, and when it has waited long enough to fail.
//!
//! A program that polls retries its own requests, and the progress thread then only checks now and again that it still
//! does. Otherwise that thread asks the peer to wake it, and sleeps until then or until the timers run out.

use std::mem::discriminant;
use std::time::{Duration, Instant};

use verbs::{Attributes, Failure, NoResponse, RemoteQp};
use wire::{Qpn, rnr_delay};

use super::send::SendQueue;
use super::{QpTable, QueuePair};
use crate::cq::Retry;
use crate::link::{Attempt, Blocked, Trigger};

/// How often the progress thread looks in on a program that retries by polling.
const TICK: Duration = Duration::from_millis(1);
/// A receive posted just as we asked to be woken may have missed the request, so the first sleep is short.
const FIRST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Nobody wakes a request that waits for a lock, or a datagram that waits for its receiver.
const LONGEST_UNWOKEN_SLEEP: Duration = Duration::from_millis(10);
/// Polls retry no more often than this, which keeps them off the cache lines that the peer is about to write.
const POLL_PAUSE: Duration = Duration::from_micros(4);
const RNR_FOR_EVER: u8 = 7;

pub struct Waiting {
    blocked: Blocked,
    since: Instant,
    tried_at: Instant,
}

/// Who knows that the queue pair has work waiting.
#[derive(Clone, Copy, Default)]
pub struct Retriers {
    by_cq: bool,
    by_thread: bool,
    /// The progress thread will look within a [`TICK`], so a new wait need not wake it.
    thread_is_near: bool,
    polled: bool,
}

impl Waiting {
    /// How long the timers let it last, and the failure that it then becomes.
    fn limit(&self, attributes: &Attributes) -> Option<(Duration, Failure)> {
        let Attributes { peer, rnr_retry, .. } = *attributes;
        match self.blocked {
            Blocked::NoAnswer(reason @ NoResponse::Ended(_)) => {
                Some((attributes.retry_time_for_ended_peer(), Failure::NoAnswer(peer, reason)))
            }
            Blocked::NoAnswer(reason) => Some((attributes.retry_time()?, Failure::NoAnswer(peer, reason))),
            Blocked::NoReceive { timer, pid, .. } if rnr_retry != RNR_FOR_EVER => Some((
                rnr_delay(timer) * rnr_retry.into(),
                Failure::NoReceive(RemoteQp { qpn: peer, pid: Some(pid) }, rnr_retry),
            )),
            _ => None,
        }
    }

    /// How long the progress thread may sleep before it tries again.
    fn pause(&self, attributes: &Attributes) -> Duration {
        let longest = match self.blocked {
            Blocked::Until(due) => return due.saturating_duration_since(Instant::now()),
            Blocked::NoReceive { newly_awaited: true, .. } => FIRST_SLEEP,
            Blocked::Busy => LONGEST_UNWOKEN_SLEEP,
            _ => LONGEST_SLEEP,
        };
        let waited = self.since.elapsed();
        let left = self.limit(attributes).map_or(longest, |(limit, _)| limit.saturating_sub(waited));
        waited.clamp(FIRST_SLEEP, longest).min(left)
    }

    pub fn describe(&self, peer: Qpn) -> Option<String> {
        match self.blocked {
            Blocked::NoAnswer(reason) => Some(format!("QP {peer} {reason}")),
            Blocked::NoReceive { .. } => Some(format!("QP {peer} {}", NoResponse::NoReceive)),
            Blocked::Busy => Some("its peer is not polling, or holds a lock".to_owned()),
            Blocked::Until(_) => Some("--fault or --check holds it back".to_owned()),
            Blocked::Fenced => None,
        }
    }

    /// Looking for an absent peer is too costly for every poll.
    fn suits_polls(&self) -> bool {
        !matches!(self.blocked, Blocked::NoAnswer(NoResponse::NoProcess | NoResponse::NotMet))
    }
}

impl SendQueue {
    /// `None` if the next request waits, and this is not the time to try it again.
    #[inline]
    pub(super) fn attempt(&self, trigger: Trigger) -> Option<Attempt> {
        let wants_waking = trigger == Trigger::Timer;
        let waited = match &self.waiting {
            None => Duration::ZERO,
            Some(Waiting { blocked: Blocked::Until(due), .. }) => (*due <= Instant::now()).then_some(Duration::ZERO)?,
            Some(waiting) => {
                let now = (wants_waking || trigger == Trigger::Poll && waiting.suits_polls()).then(Instant::now)?;
                let is_time = wants_waking || now - waiting.tried_at >= POLL_PAUSE;
                is_time.then(|| now - waiting.since)?
            }
        };
        Some(Attempt { wants_waking, waited, ..Attempt::FIRST })
    }
}

impl QueuePair {
    /// The next request is blocked. It fails if it has been for too long.
    pub(super) fn wait(&self, sq: &mut SendQueue, blocked: Blocked, trigger: Trigger) {
        let now = Instant::now();
        let continued = sq.waiting.take().filter(|waiting| discriminant(&waiting.blocked) == discriminant(&blocked));
        let since = continued.as_ref().map_or(now, |waiting| waiting.since);
        let counters = &self.info.counters;
        // The retries of one host come at no card's pace, so a request counts once however long it waits.
        if let (None, Blocked::NoReceive { .. }) = (&continued, blocked) {
            counters.out_of_buffer.add(1);
            counters.rnr_nak_retry_err.add(1);
        }
        match sq.waiting.insert(Waiting { blocked, since, tried_at: now }).limit(&sq.attributes) {
            Some((limit, Failure::NoAnswer(..))) if now - since >= limit && self.migrate(sq) => {
                self.tell_peer_of_migration(sq);
                sq.waiting = Some(Waiting { blocked, since: now, tried_at: now });
                self.ask_for_retries(sq, true);
            }
            Some((limit, failure)) if now - since >= limit => {
                if let Failure::NoAnswer(..) = failure {
                    counters.local_ack_timeout_err.add(u64::from(sq.attributes.retry_count) + 1);
                }
                self.fail_first(sq, failure);
            }
            _ => self.ask_for_retries(sq, continued.is_none() && trigger != Trigger::Timer),
        }
    }

    /// Has polls of the send CQ come back to it and, if `wake_thread`, the progress thread too.
    #[inline(always)]
    pub(super) fn ask_for_retries(&self, sq: &mut SendQueue, wake_thread: bool) {
        if !sq.retriers.by_cq || wake_thread && !sq.retriers.thread_is_near {
            self.enlist(sq, wake_thread);
        }
    }

    #[inline(never)]
    fn enlist(&self, sq: &mut SendQueue, wake_thread: bool) {
        let Some(this) = self.this.upgrade() else { return };
        if !std::mem::replace(&mut sq.retriers.by_cq, true) {
            self.info.send_cq.iter().for_each(|cq| cq.retry_on_poll(this.clone()));
        }
        if wake_thread && !std::mem::replace(&mut sq.retriers.by_thread, true) {
            self.table.timed.lock().push(this);
        }
        if wake_thread && !std::mem::replace(&mut sq.retriers.thread_is_near, true) {
            self.info.process.arena.live.doorbell.ring();
        }
    }

    /// Returns how soon the progress thread should call again, if at all.
    fn retry_on_timer(&self) -> Option<Duration> {
        let Some(mut sq) = self.send_queue.try_lock() else { return Some(TICK) };
        self.handle_refusal(&mut sq);
        self.flush_receives_if_owed(&mut sq);
        let polls = std::mem::take(&mut sq.retriers.polled) && self.info.process.is_polling();
        sq.retriers.thread_is_near = polls;
        if polls {
            return Some(TICK);
        }
        self.advance(&mut sq, Trigger::Timer);
        let pauses = [
            sq.waiting.as_ref().map(|waiting| waiting.pause(&sq.attributes)),
            sq.owes_receive_flush.then_some(LONGEST_UNWOKEN_SLEEP),
            sq.flush_in,
        ];
        let pause = pauses.into_iter().flatten().min();
        if pause.is_none() {
            sq.backlog.shrink();
        }
        (sq.retriers.thread_is_near, sq.retriers.by_thread) = (false, pause.is_some());
        pause
    }
}

impl Retry for QueuePair {
    fn retry_from_poll(&self) -> bool {
        let Some(mut sq) = self.send_queue.try_lock() else { return true };
        self.handle_refusal(&mut sq);
        sq.retriers.polled = sq.waiting.as_ref().is_none_or(Waiting::suits_polls);
        self.advance(&mut sq, Trigger::Poll);
        // The thread has left this to polls, and the program is about to stop making them.
        let is_urgent =
            sq.waiting.is_some() && !self.info.process.is_polling() || sq.flush_in.is_some_and(|pause| pause < TICK);
        if is_urgent && sq.retriers.thread_is_near && std::mem::take(&mut sq.retriers.polled) {
            sq.retriers.thread_is_near = false;
            self.info.process.arena.live.doorbell.ring();
        }
        sq.retriers.by_cq = sq.waiting.is_some() || sq.flush_in.is_some();
        sq.retriers.by_cq
    }
}

impl QpTable {
    /// The progress thread's turn at the requests that wait. Returns how soon it should come back.
    pub fn run_timers(&self) -> Option<Duration> {
        let (mut timed, mut soonest) = (std::mem::take(&mut *self.timed.lock()), None);
        timed.retain(|qp| {
            // While we hold its lock, a poll cannot complete even those of its requests that a ring has carried.
            qp.info.cqs.deliveries.begin();
            let pause = qp.retry_on_timer();
            qp.info.cqs.deliveries.end();
            pause.inspect(|&pause| soonest = Some(pause.min(soonest.unwrap_or(pause)))).is_some()
        });
        self.timed.lock().append(&mut timed);
        soonest
    }

    /// For a device that closes.
    pub fn stop_timers(&self) {
        self.timed.lock().clear();
    }
}
