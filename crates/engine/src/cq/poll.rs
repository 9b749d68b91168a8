//! `ibv_poll_cq` and `ibv_req_notify_cq`. A thread that polls also does the device's work, which spares the progress thread
//! a core: it retries requests, serves rings and reads the network.

use std::sync::Arc;
use std::sync::atomic::{Ordering::*, fence};

use shm::{Arming, Server, slot_of};
use verbs::Completion;
use wire::{Code, WcStatus};

use super::{CompletionQueue, Inner, Retry};
use crate::error::{Error, Result};
use crate::report::{note, report};

/// How many waiting queue pairs one poll retries.
const RETRIES_PER_POLL: usize = 8;
/// The links are served by each poll that would find nothing, and by one in this many of the others, so that no source of
/// completions can starve another.
const POLLS_PER_TURN: u32 = 16;
/// The clock is read once in at most this many polls, and as often as it takes for no more nanoseconds than these to pass.
const POLLS_PER_LOOK: u32 = 64;
const LOOK_NANOS: u64 = 10_000;

impl CompletionQueue {
    /// Hands over up to `most` completions, oldest first. Fails once a queue that has overflowed is empty.
    #[inline(always)]
    pub fn poll(&self, most: usize, take: impl FnMut(usize, &Completion)) -> Result<usize> {
        let (polls, was_empty, table) =
            (self.polls.load(Relaxed).wrapping_add(1), self.is_empty.load(Relaxed), &*self.table);
        self.polls.store(polls, Relaxed);
        let is_polling = self.process.count_poll(|| !was_empty && self.expects_event());
        if is_polling
            && (polls & self.look_mask.load(Relaxed) == 0
                || self.process.arena.live.presence.server() == Server::Nobody)
        {
            self.look_around(polls);
        }
        let is_turn = polls.is_multiple_of(POLLS_PER_TURN);
        if was_empty || is_turn {
            table.rings.poll(table, is_polling);
            if self.has_waiting.load(Relaxed) {
                self.retry_waiting(RETRIES_PER_POLL);
            }
        }
        if self.may_have_arrivals() {
            self.collect_in_order();
        }
        if !table.poll_owner.is_idle() && (self.is_empty.load(Relaxed) || is_turn) {
            table.poll_owner.poll(is_polling);
        }
        let count = if self.is_empty.load(Relaxed) { 0 } else { self.take(most, take)? };
        if count != 0 {
            self.fruitful_poll.store(polls, Relaxed);
        }
        Ok(count)
    }

    /// A message may answer a request of ours. As on a card, that request's completion then comes first.
    #[inline(never)]
    fn collect_in_order(&self) {
        let mut inner = self.inner.lock();
        if self.survey(&mut inner) || !inner.held.is_empty() {
            drop(inner);
            self.table.rings.settle(&self.table);
            let mut inner = self.inner.lock();
            self.take_arrivals(&mut inner);
            if !inner.held.is_empty() {
                self.wait_for_held(inner);
            }
        }
    }

    /// Lets polls do without the lock, if nothing is left in the queue.
    #[inline(always)]
    pub(super) fn note_taken(&self, inner: &Inner) {
        if inner.entries.is_empty() {
            self.is_empty.store(!inner.overrun, Relaxed);
            self.live.holds_unpolled.value.store((!inner.held.is_empty()).into(), Relaxed);
            self.set_room(inner.size);
        }
    }

    #[inline(always)]
    fn take(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> Result<usize> {
        let (mut inner, mut count, mut failed) = (self.inner.lock(), 0, Vec::new());
        while count < most
            && let Some(completion) = inner.entries.remove_front()
        {
            if !completion.is_receive() {
                self.process
                    .arena
                    .qp_live(slot_of(completion.qpn))
                    .inspect(|live| live.retired.store(completion.retires, Release));
            }
            if completion.status != WcStatus::Success {
                self.note_failure(completion, &mut failed);
            }
            take(count, completion);
            count += 1;
        }
        if count == 0 && inner.overrun && inner.entries.is_empty() {
            return Err(Error::Overrun(inner.size));
        }
        self.note_taken(&inner);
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
    fn look_around(&self, polls: u32) {
        let (now, mask) = (self.process.show_presence(), self.look_mask.load(Relaxed));
        let is_spinning = now.saturating_sub(self.looked_at.load(Relaxed)) < LOOK_NANOS;
        self.looked_at.store(now, Relaxed);
        self.look_mask.store(if is_spinning { (2 * mask + 1) % POLLS_PER_LOOK } else { mask / 4 }, Relaxed);
        if is_spinning && mask == POLLS_PER_LOOK - 1 {
            if self.is_event_driven() && !self.expects_event() {
                self.is_event_driven.store(false, Relaxed);
            }
            if polls.wrapping_sub(self.fruitful_poll.load(Relaxed)) >= POLLS_PER_LOOK / 2 && self.process.give_way(now)
            {
                self.looked_at.store(self.process.show_presence(), Relaxed);
            }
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
    fn expects_event(&self) -> bool {
        self.expects_event.load(Relaxed)
    }

    /// Whether the program may sleep until a send completes, as it has armed the queue for that since it last spun on it.
    #[inline(always)]
    pub(crate) fn is_event_driven(&self) -> bool {
        self.is_event_driven.load(Relaxed)
    }

    /// Asks for one event, for the next completion of that kind.
    pub fn arm(&self, arming: Arming) {
        // Nobody would raise the event of a request that was posted before now, so that is finished here.
        let is_news = arming == Arming::Any && self.has_channel() && !self.is_event_driven();
        if is_news {
            self.is_event_driven.store(true, SeqCst);
        }
        self.expects_event.store(true, Relaxed);
        self.live.events.arm(arming);
        // Either a producer sees the queue armed, or the poll that follows sees its completion. The fence sees to that
        // for other processes, and the lock for this one.
        fence(SeqCst);
        drop(self.inner.lock());
        self.process.expect_sleep();
        self.table.rings.finish(&self.table, is_news);
        if self.has_waiting.load(Relaxed) {
            self.retry_waiting(usize::MAX);
        }
        self.table.poll_owner.note_arming();
        if self.options.is_audited {
            self.audit_arming(arming);
        }
    }
}
