//! A domain: the state of all its objects, and the progress function that handles their completions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use engine::{Arming, Completion, Context, CqOptions, EventFd, OwnedRegion, Settings, cm};
use slab::Slab;
use sys::{Lock, LockGuard};

use crate::addresses::{AddressTable, Peers};
use crate::completions::Queue;
use crate::connection::Connection;
use crate::counter::CounterState;
use crate::endpoint::EndpointState;
use crate::memory::register_implicit_region;
use crate::operation::Operation;
use crate::region::{RegionEntry, RegionMode};
use crate::region_cache::RegionCache;
use crate::{Error, EventQueue, Fault, Result, Terms, WaitObject, progress};

/// The initial size of the engine's completion queue, which grows when full. It starts small so as to stay in the
/// cache.
const ENGINE_COMPLETIONS: u32 = 1024;
const BATCH: usize = 32;
/// How many batches are handled before the lock is given up.
const MAX_BATCHES: usize = 256;
/// A blocking call polls for this long first, as falling asleep and waking take about as long.
const SPIN: Duration = Duration::from_micros(20);

/// The engine's objects that all of a domain's connections share.
pub(crate) struct Device {
    pub settings: Settings,
    pub context: Arc<Context>,
    pub domain: Arc<engine::Domain>,
    pub channel: Arc<engine::Channel>,
    pub cq: Arc<engine::CompletionQueue>,
    pub cm: cm::Channel,
    /// An on-demand region that covers the whole address space, for local access only. `None` once the domain is
    /// closed.
    pub implicit_region: Option<OwnedRegion>,
}

impl Device {
    /// The lkey that is valid for any of the program's buffers.
    #[inline(always)]
    pub fn implicit_lkey(&self) -> wire::Lkey {
        self.implicit_region.as_ref().map_or_else(Default::default, |region| region.lkey())
    }
}

/// Objects name each other by their keys in these tables.
pub(crate) struct State {
    pub device: Device,
    pub endpoints: Slab<EndpointState>,
    pub connections: Slab<Connection>,
    pub operations: Slab<Operation>,
    pub last_serial: u64,
    pub queues: Slab<Queue>,
    pub counters: Slab<CounterState>,
    pub tables: Slab<AddressTable>,
    pub peers: Peers,
    pub remote_regions: HashMap<u64, RegionEntry>,
    pub region_count: usize,
    pub region_mode: RegionMode,
    pub region_cache: RegionCache,
    /// The event queue of the endpoints that have none of their own.
    pub events: Option<Arc<EventQueue>>,
    /// Receives that have matched, and are fetching their data from the sender.
    pub fetches: usize,
    /// Connections that are closing. Each has the time at which it is removed, and the error for its unfinished
    /// operations.
    pub closing: Vec<(usize, Instant, Fault)>,
    /// Connections whose peers have been told to pause, or to keep their data.
    pub pausing: Vec<usize>,
    pub signals: Arc<ProgressSignals>,
}

/// The signals between the program's threads and the progress thread, which need no lock.
pub(crate) struct ProgressSignals {
    /// The program has polled since the progress thread last checked.
    pub polled: AtomicBool,
    /// The progress thread is waiting for the lock. A program that polls in a loop must yield, or the thread would
    /// starve.
    pub wants_lock: AtomicBool,
    /// Wakes the progress thread at once.
    pub wakeup: EventFd,
}

pub(crate) struct Shared {
    pub state: Lock<State>,
    pub signals: Arc<ProgressSignals>,
    pub thread: progress::Thread,
}

#[derive(Clone)]
pub struct Domain(pub(crate) Arc<Shared>);

impl Domain {
    pub fn new(terms: &Terms) -> Result<Self> {
        let settings = Settings::from_environment()?;
        let (context, cm) = (Context::open(&settings)?, engine::cm_channel(&settings)?);
        let (channel, wakeup) = (context.create_channel()?, EventFd::new()?);
        let domain = context.alloc_domain()?;
        let implicit_region = Some(register_implicit_region(&domain)?);
        let options = CqOptions {
            channel: Some(channel.clone()),
            ignore_overrun: true,
            quiet_flushes: true,
            ..CqOptions::default()
        };
        let cq = context.create_cq(ENGINE_COMPLETIONS, options)?;
        let signals =
            Arc::new(ProgressSignals { polled: AtomicBool::new(false), wants_lock: AtomicBool::new(false), wakeup });
        let state = Lock::new(State {
            device: Device { settings, context, domain, channel, cq, cm, implicit_region },
            endpoints: Slab::new(),
            connections: Slab::new(),
            operations: Slab::with_capacity(64),
            last_serial: 0,
            queues: Slab::new(),
            counters: Slab::new(),
            tables: Slab::new(),
            peers: Peers::default(),
            remote_regions: HashMap::new(),
            region_count: 0,
            region_mode: RegionMode::of(terms),
            region_cache: RegionCache::default(),
            events: None,
            fetches: 0,
            closing: Vec::new(),
            pausing: Vec::new(),
            signals: signals.clone(),
        });
        let domain = Self(Arc::new(Shared { state, signals, thread: progress::Thread::default() }));
        progress::start(&domain.0).inspect_err(|_| _ = domain.close())?;
        Ok(domain)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> LockGuard<'_, State> {
        self.0.state.lock()
    }

    /// Takes the lock for a call that programs repeat in a tight loop, yielding first if the progress thread wants it.
    #[inline(always)]
    pub(crate) fn lock_to_poll(&self) -> LockGuard<'_, State> {
        if self.0.signals.wants_lock.load(Relaxed) {
            std::thread::yield_now();
        }
        self.lock()
    }

    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) { Ok(()) } else { Err(Error::OtherDomain) }
    }

    /// Polls briefly until `outcome` gives a value, and then sleeps while the progress thread takes over. Returns
    /// `None` on timeout.
    pub(crate) fn wait<T>(
        &self,
        wait_object: &WaitObject,
        timeout: Option<Duration>,
        outcome: impl Fn(&mut State) -> Option<T>,
        arm_notifier: impl Fn(&mut State),
    ) -> Result<Option<T>> {
        wait_object.check()?;
        let start = Instant::now();
        while start.elapsed() < SPIN {
            let state = &mut *self.lock_to_poll();
            state.progress();
            if let Some(found) = outcome(state) {
                return Ok(Some(found));
            }
        }
        wait_object.until(timeout, || {
            let state = &mut *self.lock();
            outcome(state).or_else(|| {
                state.drain_and_arm();
                let found = outcome(state);
                if found.is_none() {
                    arm_notifier(state);
                }
                found
            })
        })
    }

    pub fn bind_events(&self, events: &Arc<EventQueue>, flags: u64) -> Result<()> {
        Error::only_flags(flags, 0)?;
        match &mut self.lock().events {
            Some(_) => return Err(Error::rule("the domain has an event queue already")),
            unbound => *unbound = Some(events.clone()),
        }
        Ok(())
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.lock();
        let objects = state.endpoints.len() + state.queues.len() + state.counters.len() + state.tables.len();
        Error::unused(
            "domain",
            objects + state.region_count,
            "endpoints, queues, counters, address vectors or regions",
        )?;
        (state.device.implicit_region, state.events, state.region_cache) = (None, None, RegionCache::default());
        state.signals.wakeup.add(1);
        drop(state);
        self.0.thread.join();
        let state = self.lock();
        state.device.cq.destroy()?;
        Ok(state.device.domain.destroy()?)
    }
}

impl State {
    /// Handles one batch of completions. Returns whether there were any.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.signals.polled.store(true, Relaxed);
        let any = self.take_batch();
        if !self.closing.is_empty() || !self.pausing.is_empty() {
            self.run_deferred_work();
        }
        any
    }

    #[inline(always)]
    fn take_batch(&mut self) -> bool {
        let mut batch = ArrayVec::<Completion, BATCH>::new();
        // Only an overrun makes a poll fail, and this queue grows instead.
        let _ = self.device.cq.poll(BATCH, |_, completion| batch.push(*completion));
        for completion in &batch {
            self.handle(completion);
        }
        !batch.is_empty()
    }

    #[cold]
    fn run_deferred_work(&mut self) {
        self.resume_peers();
        let now = Instant::now();
        while let Some(index) = self.closing.iter().position(|&(_, due, _)| due <= now) {
            // Destroying a queue pair drops its completions, so messages that have arrived are taken first.
            let _ = (0..MAX_BATCHES).all(|_| self.take_batch());
            let (key, _, fault) = self.closing.swap_remove(index);
            self.finish_close(key, fault);
        }
    }

    /// Handles all waiting completions, and arms the completion queue so that the next one wakes the progress thread.
    pub fn drain_and_arm(&mut self) {
        let mut drain = |arm: bool| {
            if arm {
                self.device.cq.arm(Arming::Any);
            }
            (0..MAX_BATCHES).any(|_| !self.progress())
        };
        // Drain before arming, or each completion that this work causes would wake the progress thread.
        let is_done = drain(false) & drain(true);
        self.signals.polled.store(false, Relaxed);
        if !is_done {
            self.signals.wakeup.add(1);
        }
    }
}
