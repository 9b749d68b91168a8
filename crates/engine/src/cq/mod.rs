//! Completion queues. Completions made in this process go straight to a private queue; those that arrive come through
//! lanes, and are collected into it when the program polls.

mod channel;
mod lanes;
pub mod pacing;

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;
pub use channel::Channel;
use pacing::Pace;
use shm::{Arming, Block, CqLive, MAX_LANE_SLOTS, MAX_PROCESSES, slot_of};
use sys::{Lock, LockGuard, Part, clock};
use verbs::Completion;
use wire::{AsyncEventType, Code, Qpn, WcStatus};

use crate::context_state::ContextState;
use crate::error::{Error, Result};
use crate::events::{EventSource, UnackedEvents};
use crate::poll_owner::PollOwner;
use crate::process::Process;
use crate::registry::{Registry, UseCount};
use crate::report::report;

/// How many waiting queue pairs one poll retries.
const RETRIES_PER_POLL: usize = 8;

/// A queue pair whose requests wait. A poll retries them, which spares the progress thread a core.
pub trait Retry: Send + Sync {
    /// Returns whether to call again.
    fn retry_from_poll(&self) -> bool;
}

/// The queue pairs of a device.
pub trait Producers: Send + Sync {
    /// Has the queue pair act on a request that it refused, and say why.
    fn handle_signals(&self, qpn: Qpn);
}

/// The completion queues of one device, and what their polls drive.
pub struct CqTable {
    pub process: Arc<Process>,
    pub queues: Registry<CompletionQueue>,
    pub poll_owner: Arc<PollOwner>,
    pub producers: Weak<dyn Producers>,
}

#[derive(Clone, Default)]
pub struct CqOptions {
    pub channel: Option<Arc<Channel>>,
    pub timestamps: bool,
    /// The queue then grows past its size instead of failing.
    pub ignore_overrun: bool,
    /// Flushed requests get no line on stderr, as the caller says why itself.
    pub quiet_flushes: bool,
}

pub struct CompletionQueue {
    pub(crate) context: Arc<ContextState>,
    pub(crate) slot: usize,
    pub(crate) users: UseCount,
    pub events: EventSource,
    /// How many completions the queue pairs' own queues can leave in it.
    pub(crate) fed_depth: AtomicU64,
    process: Arc<Process>,
    table: Arc<CqTable>,
    options: CqOptions,
    live: Part<CqLive>,
    inner: Lock<Inner>,
    waiting: Lock<VecDeque<Arc<dyn Retry>>>,
    has_waiting: AtomicBool,
    channel_events: UnackedEvents,
    /// The program has armed the queue and not yet taken the event.
    expects_event: AtomicBool,
}

struct Inner {
    entries: VecDeque<Completion>,
    size: u32,
    /// How many entries were there after the last collecting. Whatever is in the lanes is younger than those.
    batch: usize,
    /// How many more entries to take from the one busy lane before looking how many it has.
    run: u32,
    /// The processes whose lanes are polled, each with a count of fruitless polls.
    active: Vec<(usize, u32)>,
    pace: Pace,
    overrun: bool,
    /// `None` once destroyed.
    block: Option<Block>,
}

fn check_size(process: &Process, size: u32) -> Result<()> {
    if size == 0 {
        Err(Error::invalid("cqe", 0, "at least 1"))
    } else {
        Error::at_most("cqe", size, process.settings.limits.cqe, "max_cqe")
    }
}

impl CompletionQueue {
    pub(crate) fn new(
        context: &Arc<ContextState>,
        table: &Arc<CqTable>,
        size: u32,
        options: CqOptions,
    ) -> Result<Arc<Self>> {
        context.check_works()?;
        check_size(&table.process, size)?;
        options.channel.iter().try_for_each(|channel| context.check_owns(&channel.context, "completion channel"))?;
        let process = &table.process;
        let cq = table.queues.add(|slot| {
            let block = process.allocate(size_of::<CqLive>())?;
            let live =
                Part::<CqLive>::new(&process.own.arena, |arena| arena.at(block.offset).expect("allocated to fit"));
            live.room.store(size, Relaxed);
            let record = &process.arena.published.cqs[slot];
            record.lane_mask.store((size + 1).next_power_of_two().clamp(16, MAX_LANE_SLOTS as u32) - 1, Relaxed);
            record.has_timestamps.store(options.timestamps.into(), Relaxed);
            record.channel.store(options.channel.as_ref().map_or(0, |channel| channel.serial), Relaxed);
            record
                .channel_fd
                .store(options.channel.as_ref().map_or(0, |channel| channel.fd.as_fd().as_raw_fd() as u32), Relaxed);
            record.live.store(block.offset, Release);
            // Pages that are never reached cost nothing, and the data path then has no need to allocate.
            let entries = VecDeque::with_capacity((size as usize + 1).min(1 << 16));
            Ok(Arc::new(Self {
                context: context.clone(),
                slot,
                users: UseCount::default(),
                events: EventSource::new(&context.events),
                fed_depth: AtomicU64::new(0),
                process: process.clone(),
                table: table.clone(),
                options,
                live,
                inner: Lock::new(Inner {
                    entries,
                    size,
                    batch: 0,
                    run: 0,
                    active: Vec::with_capacity(4),
                    pace: Pace::default(),
                    overrun: false,
                    block: Some(block),
                }),
                waiting: Lock::default(),
                has_waiting: AtomicBool::new(false),
                channel_events: UnackedEvents::default(),
                expects_event: AtomicBool::new(false),
            }))
        })?;
        cq.options.channel.iter().for_each(|channel| channel.join(&cq));
        Ok(cq)
    }

    /// Hands over up to `most` completions, oldest first. Fails once a queue that has overflowed is empty.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> Result<usize> {
        if self.has_waiting.load(Relaxed) {
            self.retry_waiting();
        }
        let mut inner = self.inner.lock();
        let taken = self.take_directly(&mut inner, most, &mut take);
        match taken {
            Some(count @ 1..) if inner.entries.is_empty() => Ok(count),
            _ => self.poll_in_general(inner, most, taken, take),
        }
    }

    /// `taken` is what came of taking directly.
    #[inline(always)]
    fn poll_in_general<'a>(
        &'a self,
        mut inner: LockGuard<'a, Inner>,
        most: usize,
        taken: Option<usize>,
        mut take: impl FnMut(usize, &Completion),
    ) -> Result<usize> {
        if taken.is_none() && inner.batch < most {
            let before = inner.entries.len();
            inner.pace.wait();
            // A program that is about to sleep must not miss a completion that it could not have just now.
            if !self.collect_for_poll(&mut inner, most) && self.live.events.disarm(true) {
                self.raise_event();
            }
            match inner.entries.len().saturating_sub(before) {
                0 => {}
                arrived => inner.pace.note_batch(arrived),
            }
        }
        if inner.entries.is_empty() && !self.table.poll_owner.is_idle() {
            drop(inner);
            self.table.poll_owner.poll(self.expects_event.load(Relaxed));
            inner = self.inner.lock();
        }
        if inner.entries.is_empty() {
            let outcome = if inner.overrun { Err(Error::Overrun(inner.size)) } else { Ok(0) };
            drop(inner);
            self.process.help_to_copy();
            return outcome;
        }
        let (mut count, mut failed) = (taken.unwrap_or(0), Vec::new());
        while count < most
            && let Some(completion) = inner.entries.pop_front()
        {
            if !completion.is_receive() {
                self.process.arena.live.qps[slot_of(completion.qpn)].retired.value.store(completion.retires, Release);
            }
            if completion.status != WcStatus::Success
                && (completion.flush_cause.is_some() || completion.status != WcStatus::Flushed)
            {
                failed.push(completion);
            }
            take(count, &completion);
            count += 1;
        }
        inner.batch = inner.batch.saturating_sub(count);
        if inner.entries.is_empty() {
            self.live.holds_unpolled.value.store(0, Relaxed);
            self.set_room(inner.size);
        }
        drop(inner);
        for completion in &failed {
            self.explain(completion);
        }
        Ok(count)
    }

    /// The program may exit as soon as it sees a failure, so the reason must be out by then.
    #[cold]
    fn explain(&self, failed: &Completion) {
        if let Some(cause) = failed.flush_cause.filter(|_| !self.options.quiet_flushes) {
            report(
                WcStatus::Flushed.name(),
                format_args!("QP {} is in the error state and flushes its requests: {cause}", failed.qpn),
            );
        } else if failed.is_receive() {
            self.table.producers.upgrade().inspect(|producers| producers.handle_signals(failed.qpn));
        }
    }

    #[inline]
    fn set_room(&self, room: u32) {
        if self.live.room.load(Relaxed) != room {
            self.live.room.store(room, Relaxed);
        }
    }

    #[cold]
    fn overflow(&self, inner: &mut Inner) {
        if self.options.ignore_overrun {
            return;
        }
        inner.entries.truncate(inner.size as usize);
        if !std::mem::replace(&mut inner.overrun, true) {
            // The queue pairs' locks come before ours, so the progress thread fails them.
            self.process.arena.signal(&self.process.arena.live.signalled_cqs, self.slot);
            let depth = self.fed_depth.load(Relaxed);
            let (size, kind) = (inner.size, AsyncEventType::CqError);
            report(
                kind.name(),
                format_args!(
                    "a CQ of {size} entries overflowed, fed by queues of depth {depth} in all: poll sooner, or make it that large"
                ),
            );
            self.events.raise(kind);
        }
    }

    /// Adds a completion that was made in this process.
    #[inline(always)]
    pub(crate) fn push(&self, mut completion: Completion, solicited: bool) {
        if self.options.timestamps {
            completion.timestamp = clock();
        }
        let mut inner = self.inner.lock();
        if inner.overrun {
            return;
        }
        if inner.entries.len() * 2 >= inner.size as usize {
            self.push_when_crowded(&mut inner, completion);
        } else {
            inner.entries.push_back(completion);
        }
        drop(inner);
        if self.options.channel.is_some()
            && self.live.events.disarm(solicited || completion.status != WcStatus::Success)
        {
            self.raise_event();
        }
    }

    #[inline(never)]
    fn push_when_crowded(&self, inner: &mut Inner, completion: Completion) {
        inner.entries.push_back(completion);
        self.look_for_overrun(inner);
        if inner.entries.len() > inner.size as usize {
            self.overflow(inner);
        }
        self.set_room(inner.size.saturating_sub(inner.entries.len() as u32));
    }

    fn raise_event(&self) {
        self.process.arena.record_event(self.slot, &self.live);
        self.signal_channel(1);
    }

    fn signal_channel(&self, times: u64) {
        self.options.channel.iter().for_each(|channel| channel.fd.add(times));
    }

    /// Drops the completions of a queue pair that is reset or destroyed, as cards do.
    pub(crate) fn purge(&self, qpn: Qpn) {
        let mut inner = self.inner.lock();
        inner.entries.retain(|completion| completion.qpn != qpn);
        inner.batch = 0;
    }

    /// Does what producers asked of the progress thread. Returns whether it has overflowed, which fails its queue pairs.
    pub(crate) fn handle_signals(&self) -> bool {
        let mut inner = self.inner.lock();
        if inner.block.is_none() {
            return false;
        }
        let owed = self.live.events.owed.swap(0, SeqCst);
        if owed != 0 {
            self.signal_channel(owed.into());
        }
        self.collect_unasked(&mut inner);
        self.set_room(if self.options.ignore_overrun {
            u32::MAX
        } else {
            inner.size.saturating_sub(inner.entries.len() as u32)
        });
        let overrun = inner.overrun;
        drop(inner);
        self.process.wake_waiters();
        overrun
    }

    /// How many entries it takes before it overflows.
    pub(crate) fn limit(&self) -> Option<u32> {
        (!self.options.ignore_overrun).then(|| self.inner.lock().size)
    }

    pub(crate) fn has_channel(&self) -> bool {
        self.options.channel.is_some()
    }

    pub(crate) fn retry_on_poll(&self, qp: Arc<dyn Retry>) {
        let mut waiting = self.waiting.lock();
        waiting.push_back(qp);
        self.has_waiting.store(true, Relaxed);
    }

    #[inline(never)]
    fn retry_waiting(&self) {
        let mut turn = ArrayVec::<_, RETRIES_PER_POLL>::new();
        let Some(mut waiting) = self.waiting.try_lock() else { return };
        let count = waiting.len().min(RETRIES_PER_POLL);
        turn.extend(waiting.drain(..count));
        drop(waiting);
        turn.retain(|qp| qp.retry_from_poll());
        let mut waiting = self.waiting.lock();
        waiting.extend(turn);
        self.has_waiting.store(!waiting.is_empty(), Relaxed);
    }

    /// Asks for one event, for the next completion of that kind.
    pub fn arm(&self, arming: Arming) {
        self.expects_event.store(true, Relaxed);
        self.live.events.arm(arming);
        self.wait_for_writers();
        self.table.poll_owner.note_arming();
    }

    pub(crate) fn hand_out_event(&self) {
        self.expects_event.store(self.live.events.is_armed(), SeqCst);
        self.channel_events.hand_out();
    }

    pub fn acknowledge_events(&self, count: u32) {
        self.channel_events.acknowledge(count.into());
    }

    pub fn resize(&self, size: u32) -> Result<()> {
        check_size(&self.process, size)?;
        let mut inner = self.inner.lock();
        self.collect_unasked(&mut inner);
        let held = inner.entries.len();
        if held > size as usize {
            return Err(Error::TooSmall { held, size });
        }
        inner.size = size;
        self.set_room(size - held as u32);
        Ok(())
    }

    pub fn destroy(&self) -> Result<()> {
        self.users.check_none("completion queue", "queues")?;
        self.release();
        self.channel_events.wait("ibv_destroy_cq", "ibv_ack_cq_events");
        self.events.retire("ibv_destroy_cq");
        Ok(())
    }

    /// Its queue pairs are gone, and with them every producer.
    pub(crate) fn release(&self) {
        let (own, arena) = (&*self.process, &self.process.arena);
        self.drain_lanes(true);
        let Some(block) = self.inner.lock().block.take() else { return };
        self.options.channel.iter().for_each(|channel| channel.leave(self.slot));
        self.waiting.lock().clear();
        for process in 0..MAX_PROCESSES {
            arena.lane_of(&self.live, process).iter().for_each(|lane| lane.close(own, &self.live, process, |_| false));
        }
        arena.published.cqs[self.slot].live.store(0, Release);
        own.free(block);
        self.table.queues.remove(self.slot);
    }
}
