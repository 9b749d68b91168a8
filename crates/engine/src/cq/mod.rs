//! Completion queues. Completions made in this process go straight to a private queue; those that arrive come through
//! lanes, and are collected into it when the program polls.

mod audit;
mod channel;
mod deliveries;
mod lanes;
mod order;
pub mod pacing;
mod poll;
mod producer;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, Weak};

pub use channel::Channel;
pub use producer::Producer;
use shm::{Block, CqLive, MAX_LANE_SLOTS, MAX_PROCESSES, Place};
use sys::{Lock, Part};
use verbs::Completion;
use wire::{AsyncEventType, Code, Qpn};

use crate::context_state::ContextState;
use crate::error::{Error, Result};
use crate::events::{EventSource, UnackedEvents};
use crate::fifo::Fifo;
use crate::poll_owner::PollOwner;
use crate::process::Process;
use crate::registry::{Registry, UseCount};
use crate::report::report;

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

/// The rings through which this process and its peers on this host send requests.
pub trait Rings: Send + Sync {
    /// Serves the peers' requests, and completes ours. A caller that `is_polling` will be back in a moment.
    fn poll(&self, cqs: &CqTable, is_polling: bool);

    /// Only completes ours.
    fn settle(&self, cqs: &CqTable);

    /// As [`Self::poll`], for a thread that may sleep next. If it `takes_back`, it executes itself those of its signalled
    /// requests that have not been served.
    fn finish(&self, cqs: &CqTable, takes_back: bool);

    fn are_in_use(&self) -> bool;
}

/// The completion queues of one device, and what their polls drive.
pub struct CqTable {
    pub process: Arc<Process>,
    pub queues: Registry<CompletionQueue>,
    pub poll_owner: Arc<PollOwner>,
    pub rings: Arc<dyn Rings>,
    pub deliveries: deliveries::Deliveries,
    pub producers: Weak<dyn Producers>,
    pub unpolled: Mutex<Vec<audit::Unpolled>>,
}

#[derive(Clone, Default)]
pub struct CqOptions {
    pub channel: Option<Arc<Channel>>,
    pub timestamps: bool,
    /// The queue then grows past its size instead of failing.
    pub ignore_overrun: bool,
    /// Flushed requests get no line on stderr, as the caller says why itself.
    pub quiet_flushes: bool,
    /// `--check` is on, and the program itself polls the queue.
    pub is_audited: bool,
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
    /// These two are changed under the lock, and let a poll that finds nothing do without it. A queue that has overflowed
    /// is never empty.
    is_empty: AtomicBool,
    has_active_lanes: AtomicBool,
    /// These four are hints: how many polls there have been, how many when one last found something, when the clock was
    /// last read, and the mask of the polls that read it.
    polls: AtomicU32,
    fruitful_poll: AtomicU32,
    looked_at: AtomicU64,
    look_mask: AtomicU32,
    channel_events: UnackedEvents,
    expects_event: AtomicBool,
    is_event_driven: AtomicBool,
}

struct Inner {
    entries: Fifo<Completion>,
    size: u32,
    /// The processes whose lanes are polled, each with a count of fruitless polls.
    active: Vec<(usize, u32)>,
    /// Completions that wait for an earlier receive's. Polls look at the lanes for as long as there are any.
    held: BTreeMap<Place, Completion>,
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
        let settings = &table.process.settings;
        settings.require(settings.limits.has_timestamps || !options.timestamps, "timestamps")?;
        options.channel.iter().try_for_each(|channel| context.check_owns(&channel.context, "completion channel"))?;
        let process = &table.process;
        let cq = table.queues.add(|slot| {
            let record = process.arena.cq_record(slot).ok_or(Error::NoMemory)?;
            let entries = Fifo::try_with_capacity(size as usize + 1).ok_or(Error::NoMemory)?;
            let block = process.allocate(size_of::<CqLive>())?;
            let live =
                Part::<CqLive>::new(&process.own.arena, |arena| arena.at(block.offset).expect("allocated to fit"));
            live.room.store(size, Relaxed);
            record.lane_mask.store((size + 1).next_power_of_two().clamp(16, MAX_LANE_SLOTS as u32) - 1, Relaxed);
            record.has_timestamps.store(options.timestamps.into(), Relaxed);
            record.channel.store(options.channel.as_ref().map_or(0, |channel| channel.serial), Relaxed);
            record
                .channel_fd
                .store(options.channel.as_ref().map_or(0, |channel| channel.fd.as_fd().as_raw_fd() as u32), Relaxed);
            record.live.store(block.offset, Release);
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
                    active: Vec::with_capacity(4),
                    held: BTreeMap::new(),
                    overrun: false,
                    block: Some(block),
                }),
                waiting: Lock::default(),
                is_empty: AtomicBool::new(true),
                has_active_lanes: AtomicBool::new(false),
                polls: AtomicU32::new(0),
                fruitful_poll: AtomicU32::new(0),
                looked_at: AtomicU64::new(0),
                look_mask: AtomicU32::new(0),
                is_event_driven: AtomicBool::new(false),
                has_waiting: AtomicBool::new(false),
                channel_events: UnackedEvents::default(),
                expects_event: AtomicBool::new(false),
            }))
        })?;
        cq.options.channel.iter().for_each(|channel| channel.join(&cq));
        context.objects.enter();
        Ok(cq)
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

    fn raise_event(&self) {
        self.process.arena.record_event(self.slot, &self.live);
        self.signal_channel(1);
    }

    fn signal_channel(&self, times: u64) {
        self.options.channel.iter().for_each(|channel| channel.fd.add(times));
    }

    /// Drops the completions of a queue pair that is reset or destroyed, as cards do. Returns how many were of receives.
    pub(crate) fn purge(&self, qpn: Qpn) -> usize {
        let mut inner = self.inner.lock();
        let receives =
            inner.entries.iter().filter(|completion| completion.qpn == qpn && completion.is_receive()).count();
        inner.entries.retain(|completion| completion.qpn != qpn);
        self.is_empty.store(inner.entries.is_empty() && !inner.overrun, Relaxed);
        receives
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
        self.collect(&mut inner);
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

    pub(crate) fn hand_out_event(&self) {
        self.expects_event.store(self.live.events.is_armed(), SeqCst);
        self.channel_events.hand_out();
    }

    fn is_armed(&self) -> bool {
        self.inner.lock().block.is_some() && self.live.events.is_armed()
    }

    pub(crate) fn describe(&self) -> crate::status::CqStatus {
        self.drain_lanes();
        let (is_armed, inner) = (self.is_armed(), self.inner.lock());
        let (number, used, users) = (self.slot as u32, inner.entries.len() as u32, self.users.get());
        crate::status::CqStatus { number, used, size: inner.size, is_armed, users }
    }

    pub fn acknowledge_events(&self, count: u32) {
        self.channel_events.acknowledge(count.into());
    }

    pub fn resize(&self, size: u32) -> Result<()> {
        check_size(&self.process, size)?;
        let mut inner = self.inner.lock();
        self.collect(&mut inner);
        let held = inner.entries.len();
        if held > size as usize {
            return Err(Error::TooSmall { held, size });
        }
        inner.size = size;
        self.set_room(size - held as u32);
        Ok(())
    }

    pub fn is_used(&self) -> bool {
        self.users.get() > 0
    }

    pub fn destroy(&self) -> Result<()> {
        self.users.check_none("completion queue", "queues")?;
        self.release();
        self.channel_events.wait("ibv_destroy_cq", "ibv_ack_cq_events");
        self.events.retire("ibv_destroy_cq");
        self.context.objects.leave();
        Ok(())
    }

    /// Its queue pairs are gone, and with them every producer.
    pub(crate) fn release(&self) {
        let (own, arena) = (&*self.process, &self.process.arena);
        let mut inner = self.inner.lock();
        let Some(block) = inner.block.take() else { return };
        self.collect_all(&mut inner, |_| true);
        drop(inner);
        self.options.channel.iter().for_each(|channel| channel.leave(self.slot));
        self.waiting.lock().clear();
        for process in 0..MAX_PROCESSES {
            arena.close_lane(&self.live, process, |_| false);
        }
        arena.cq_record(self.slot).inspect(|record| record.live.store(0, Release));
        own.free(block);
        self.table.queues.remove(self.slot);
    }
}
