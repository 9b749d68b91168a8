//! Who retries a request that has to wait, and when it has waited long enough to fail.
//!
//! A program that polls retries its own requests, and the progress thread then only checks now and again that it still
//! does. Otherwise that thread asks the peer to wake it, and sleeps until then or until the timers run out.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wire::{Qpn, ack_timeout, rnr_delay};

use super::send::Sender;
use super::{Attributes, QueuePair};
use crate::link::{Attempt, Halt, Stall};
use crate::pacing::PAUSE_NANOS;
use crate::{Failure, Party, Silence};

/// How often the progress thread looks in on a program that retries by polling.
const TICK: Duration = Duration::from_millis(1);
/// A receive posted just as we asked to be woken may have missed the request, so the first sleep is short.
const FIRST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Nobody wakes a request that waits for a lock, or a datagram that waits for its receiver.
const LONGEST_UNWOKEN_SLEEP: Duration = Duration::from_millis(10);
const RNR_FOR_EVER: u8 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Post,
    Poll,
    Timer,
}

pub struct Waiting {
    stall: Stall,
    since: Instant,
    tried_at: Instant,
}

/// Who knows that the queue pair has work waiting.
#[derive(Default)]
pub struct Watch {
    by_cq: bool,
    by_thread: bool,
    /// The progress thread will look within a [`TICK`], so a new wait need not wake it.
    thread_is_near: bool,
    polled: bool,
}

impl Stall {
    /// How long the timers let it last, and the failure that it then becomes.
    fn limit(self, Sender { attributes, link, .. }: &Sender) -> Option<(Duration, Failure)> {
        let Attributes { peer, rnr_retry, retry_count, timeout, .. } = *attributes;
        match self {
            Self::NoAnswer(silence) => {
                Some((ack_timeout(timeout)? * (u32::from(retry_count) + 1), Failure::NoAnswer(peer, silence)))
            }
            Self::NoReceive { timer, .. } if rnr_retry != RNR_FOR_EVER => Some((
                rnr_delay(timer) * rnr_retry.into(),
                Failure::NoReceive(Party { qpn: peer, pid: link.local.peer_pid() }, rnr_retry),
            )),
            Self::NoReceive { .. } | Self::Busy => None,
        }
    }
}

impl Sender {
    /// `None` if this is no occasion to try again. Looking for an absent peer is too costly for every poll.
    #[inline]
    pub(super) fn attempt(&self, occasion: Occasion) -> Option<Attempt> {
        let wants_waking = occasion == Occasion::Timer;
        let Some(waiting) = &self.waiting else {
            return Some(Attempt { is_queued: true, wants_waking, waited: Duration::ZERO });
        };
        let now = (wants_waking || occasion == Occasion::Poll && waiting.suits_polls()).then(Instant::now)?;
        (wants_waking || now - waiting.tried_at >= Duration::from_nanos(PAUSE_NANOS)).then(|| Attempt {
            is_queued: true,
            wants_waking,
            waited: now - waiting.since,
        })
    }
}

impl Waiting {
    pub fn words(&self, peer: Qpn) -> String {
        match self.stall {
            Stall::NoAnswer(silence) => format!("QP {peer} {silence}"),
            Stall::NoReceive { .. } => format!("QP {peer} {}", Silence::NoReceive),
            Stall::Busy => "its peer is not polling, or holds a lock".to_owned(),
        }
    }

    fn suits_polls(&self) -> bool {
        !matches!(self.stall, Stall::NoAnswer(Silence::NoProcess))
    }
}

impl QueuePair {
    /// Deals with the backlog's first request having failed, or having to wait.
    pub(super) fn halt(self: &Arc<Self>, sender: &mut Sender, halt: Halt, occasion: Occasion) {
        let stall = match halt {
            Halt::Fail(failure) => return self.fail_first(sender, failure),
            Halt::Stall(stall) => stall,
        };
        let now = Instant::now();
        let continued = sender.waiting.as_ref().filter(|waiting| discriminant(&waiting.stall) == discriminant(&stall));
        let (since, is_new) = (continued.map_or(now, |waiting| waiting.since), continued.is_none());
        sender.waiting = Some(Waiting { stall, since, tried_at: now });
        if let Some((_, failure)) = stall.limit(sender).filter(|(limit, _)| now - since >= *limit) {
            return self.fail_first(sender, failure);
        }
        self.ask_for_polls(sender);
        if is_new && occasion != Occasion::Timer {
            self.call_thread(sender);
        }
    }

    pub(super) fn ask_for_polls(self: &Arc<Self>, sender: &mut Sender) {
        if !std::mem::replace(&mut sender.watch.by_cq, true) {
            self.queues.send_cq.iter().for_each(|cq| cq.retry_on_poll(self.clone()));
        }
    }

    pub(super) fn call_thread(self: &Arc<Self>, sender: &mut Sender) {
        if !std::mem::replace(&mut sender.watch.by_thread, true) {
            self.device.watched.lock().push(self.clone());
        }
        if !std::mem::replace(&mut sender.watch.thread_is_near, true) {
            self.device.arena().live.doorbell.ring();
        }
    }

    /// Returns whether the CQ should call again.
    pub(crate) fn retry_from_poll(self: &Arc<Self>) -> bool {
        let Some(mut sender) = self.sender.try_lock() else { return true };
        self.heed_refusal(&mut sender);
        sender.watch.polled = sender.waiting.as_ref().is_none_or(Waiting::suits_polls);
        self.advance(&mut sender, Occasion::Poll);
        sender.watch.by_cq = sender.waiting.is_some() || sender.next_due().is_some();
        sender.watch.by_cq
    }

    /// Returns how soon the progress thread should call again, if at all.
    pub(crate) fn retry_on_timer(self: &Arc<Self>) -> Option<Duration> {
        let Some(mut sender) = self.sender.try_lock() else { return Some(TICK) };
        self.heed_refusal(&mut sender);
        self.flush_receives_if_owed(&mut sender);
        // A program with a channel polls too, but then sleeps.
        let polls = std::mem::take(&mut sender.watch.polled)
            && self.queues.send_cq.as_ref().is_some_and(|cq| !cq.has_channel());
        sender.watch.thread_is_near = polls;
        if polls {
            return Some(TICK);
        }
        self.advance(&mut sender, Occasion::Timer);
        let pause = sender.waiting.as_ref().map(|&Waiting { stall, since, .. }| {
            let waited = since.elapsed();
            let longest = match stall {
                Stall::NoReceive { newly_awaited: true, .. } => FIRST_SLEEP,
                Stall::Busy => LONGEST_UNWOKEN_SLEEP,
                _ => LONGEST_SLEEP,
            };
            let left = stall.limit(&sender).map_or(longest, |(limit, _)| limit.saturating_sub(waited));
            waited.clamp(FIRST_SLEEP, longest).min(left)
        });
        let pause = pause.or(sender.owes_receive_flush.then_some(LONGEST_UNWOKEN_SLEEP));
        let pause =
            pause.into_iter().chain(sender.next_due().map(|due| due.saturating_duration_since(Instant::now()))).min();
        // A plan that has just asked for this thread must not keep the next one from waking it.
        sender.watch.thread_is_near = false;
        sender.watch.by_thread = pause.is_some();
        pause
    }
}
