//! `ibv_poll_cq` and `ibv_req_notify_cq`. A thread that polls also does the device's work, which spares the progress thread
//! a core: it retries requests, serves rings and reads the network.

use std::sync::Arc;
use std::sync::atomic::{Ordering::*, fence};

use shm::{Arming, slot_of};
use verbs::Completion;
use wire::{Code, WcStatus};

use super::{CompletionQueue, Retry};
use crate::error::{Error, Result};
use crate::report::{note, report};

/// How many waiting queue pairs one poll retries.
const RETRIES_PER_POLL: usize = 8;
/// Rings are served by each poll that would find nothing, and by one in this many of the others.
const POLLS_PER_TURN: u32 = 16;
/// The clock is read once in this many polls. If they were all empty and took no longer than this, the thread is spinning.
const POLLS_PER_LOOK: u32 = 64;
const SPINNING_NANOS: u64 = 100_000;

impl CompletionQueue {
    /// Hands over up to `most` completions, oldest first. Fails once a queue that has overflowed is empty.
    #[inline(always)]
    pub fn poll(&self, most: usize, take: impl FnMut(usize, &Completion)) -> Result<usize> {
        let (polls, is_armed) = (self.polls.load(Relaxed).wrapping_add(1), self.expects_event());
        self.polls.store(polls, Relaxed);
        if self.is_empty.load(Relaxed) || polls.is_multiple_of(POLLS_PER_TURN) {
            self.table.rings.poll(&self.table, is_armed);
            if self.has_waiting.load(Relaxed) {
                self.retry_waiting(RETRIES_PER_POLL);
            }
        }
        if self.may_have_arrivals() {
            self.collect_up_to(most);
        }
        if !self.table.poll_owner.is_idle() && self.is_empty.load(Relaxed) {
            self.table.poll_owner.poll(is_armed);
        }
        let count = if self.is_empty.load(Relaxed) { 0 } else { self.take(most, take)? };
        if count != 0 {
            self.fruitful_poll.store(polls, Relaxed);
        }
        let has_helped = count == 0 && self.process.help_to_copy();
        if polls.is_multiple_of(POLLS_PER_LOOK) && !is_armed {
            self.look_around(polls.wrapping_sub(self.fruitful_poll.load(Relaxed)) >= POLLS_PER_LOOK / 2 && !has_helped);
        }
        Ok(count)
    }

    #[inline(never)]
    fn collect_up_to(&self, most: usize) {
        let mut inner = self.inner.lock();
        if inner.entries.len() < most {
            self.collect(&mut inner);
        }
    }

    #[inline(always)]
    fn take(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> Result<usize> {
        let (mut inner, mut count, mut failed) = (self.inner.lock(), 0, Vec::new());
        while count < most
            && let Some(completion) = inner.entries.remove_front()
        {
            if !completion.is_receive() {
                self.process.arena.live.qps[slot_of(completion.qpn)].own.retired.store(completion.retires, Release);
            }
            if completion.status != WcStatus::Success {
                self.note_failure(completion, &mut failed);
            }
            take(count, completion);
            count += 1;
        }
        if count == 0 && inner.overrun && inner.entries.is_empty() {
            return Err(Error::Overrun(inner.size));
        } else if count != 0 && inner.entries.is_empty() {
            self.is_empty.store(!inner.overrun, Relaxed);
            self.live.holds_unpolled.value.store(0, Relaxed);
            self.set_room(inner.size);
        }
        drop(inner);
        if count != 0 && !self.table.poll_owner.is_idle() {
            self.table.poll_owner.note_completions();
        }
        failed.iter().for_each(|completion| self.explain(completion));
        Ok(count)
    }

    /// Keeps a copy of a completion that needs explaining.
    #[cold]
    fn note_failure(&self, completion: &mut Completion, failed: &mut Vec<Completion>) {
        if completion.flush_cause.is_some() || completion.status != WcStatus::Flushed {
            failed.push(*completion);
        }
        if self.options.is_audited {
            self.spoil(completion);
        }
    }

    #[inline(never)]
    fn look_around(&self, is_idle: bool) {
        let now = self.process.publish_poll();
        if now.saturating_sub(self.looked_at.swap(now, Relaxed)) < SPINNING_NANOS && is_idle {
            self.process.give_way(now);
            self.looked_at.store(sys::clock(), Relaxed);
        }
    }

    /// The program may exit as soon as it sees a failure, so the reason must be out by then.
    #[cold]
    fn explain(&self, failed: &Completion) {
        if let Some(cause) = failed.flush_cause.filter(|_| !self.options.quiet_flushes) {
            let reason = format_args!("QP {} is in the error state and flushes its requests: {cause}", failed.qpn);
            match cause {
                verbs::FlushCause::Modified | verbs::FlushCause::Disconnected => note(WcStatus::Flushed.name(), reason),
                _ => report(WcStatus::Flushed.name(), reason),
            }
        } else if failed.is_receive() {
            self.table.producers.upgrade().inspect(|producers| producers.handle_signals(failed.qpn));
        }
    }

    pub(crate) fn retry_on_poll(&self, qp: Arc<dyn Retry>) {
        let mut waiting = self.waiting.lock();
        waiting.push_back(qp);
        self.has_waiting.store(true, Relaxed);
    }

    /// A queue pair's lock comes before the list's, but a retry only tries it.
    #[inline(never)]
    fn retry_waiting(&self, most: usize) {
        let Some(mut waiting) = self.waiting.try_lock() else { return };
        for _ in 0..waiting.len().min(most) {
            let again = waiting.pop_front().filter(|qp| qp.retry_from_poll());
            again.into_iter().for_each(|qp| waiting.push_back(qp));
        }
        self.has_waiting.store(!waiting.is_empty(), Relaxed);
    }

    /// Whether the program has armed the queue and not yet taken the event, and so may be asleep.
    #[inline(always)]
    pub(crate) fn expects_event(&self) -> bool {
        self.expects_event.load(Relaxed)
    }

    /// Asks for one event, for the next completion of that kind.
    pub fn arm(&self, arming: Arming) {
        self.expects_event.store(true, Relaxed);
        self.live.events.arm(arming);
        // Either a producer sees the queue armed, or the poll that follows sees its completion. The fence sees to that
        // for other processes, and the lock for this one.
        fence(SeqCst);
        drop(self.inner.lock());
        self.process.stop_serving();
        self.table.rings.poll(&self.table, true);
        if self.has_waiting.load(Relaxed) {
            self.retry_waiting(usize::MAX);
        }
        self.table.poll_owner.note_arming();
        if self.options.is_audited && arming == Arming::Any {
            self.audit_arming();
        }
    }
}
