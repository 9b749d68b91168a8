//! A domain: the state behind all its objects, and the progress that moves it on.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use engine::{Arming, Bell, Completion, Context, CqOptions, OwnedRegion, Settings, cm};
use slab::Slab;
use sys::{Lock, LockGuard};

use crate::addresses::{Peers, Table};
use crate::completions::Queue;
use crate::connection::Connection;
use crate::counter::Tally;
use crate::endpoint::Station;
use crate::flags::{MR_BASIC, MR_PROV_KEY, MR_VIRT_ADDR};
use crate::memory::register_everything;
use crate::operation::Operation;
use crate::region::Grant;
use crate::{Error, Fault, Result, Terms, Waiting, attendant};

/// The engine's queue grows if it must. It is kept small to stay in the cache.
const ENGINE_COMPLETIONS: u32 = 1024;
const BATCH: usize = 32;
/// How many batches are handled before the lock is given up.
const LONGEST_RUN: usize = 256;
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
    /// Present until the domain closes.
    pub everything: Option<OwnedRegion>,
}

impl Device {
    /// The key for any of the program's buffers.
    #[inline(always)]
    pub fn everything(&self) -> wire::Lkey {
        self.everything.as_ref().map_or_else(Default::default, |region| region.lkey())
    }
}

/// Objects name each other by their keys in these tables.
pub(crate) struct State {
    pub device: Device,
    pub stations: Slab<Station>,
    pub connections: Slab<Connection>,
    pub operations: Slab<Operation>,
    pub last_serial: u64,
    pub queues: Slab<Queue>,
    pub tallies: Slab<Tally>,
    pub tables: Slab<Table>,
    pub peers: Peers,
    pub grants: HashMap<u32, Grant>,
    pub regions: usize,
    pub chooses_keys: bool,
    pub uses_virtual_addresses: bool,
    /// Connections that have ended, each with the time at which it is cleared away and the fault of what is left on it.
    pub doomed: Vec<(usize, Instant, Fault)>,
    /// Connections whose peers have been told to pause.
    pub pausing: Vec<usize>,
    pub signs: Arc<Signs>,
}

/// What the program and the attendant tell each other without the lock.
pub(crate) struct Signs {
    /// The program has made progress since the attendant last looked.
    pub polled: AtomicBool,
    /// The attendant waits for the lock, which a program that spins would hardly ever leave free.
    pub wants_lock: AtomicBool,
    /// Has the attendant look at once.
    pub call: Bell,
}

pub(crate) struct Shared {
    pub state: Lock<State>,
    pub signs: Arc<Signs>,
    pub thread: attendant::Thread,
}

#[derive(Clone)]
pub struct Domain(pub(crate) Arc<Shared>);

impl Domain {
    pub fn new(terms: &Terms) -> Result<Self> {
        let settings = Settings::from_environment()?;
        let (context, cm) = (Context::open(&settings)?, cm::Channel::new(&settings)?);
        let (channel, call) = (engine::Channel::new(&context)?, Bell::new()?);
        let domain = engine::Domain::new(&context)?;
        let everything = Some(register_everything(&domain)?);
        let options = CqOptions {
            channel: Some(channel.clone()),
            ignore_overrun: true,
            quiet_flushes: true,
            ..CqOptions::default()
        };
        let cq = engine::CompletionQueue::new(&context, ENGINE_COMPLETIONS, options)?;
        let signs = Arc::new(Signs { polled: AtomicBool::new(false), wants_lock: AtomicBool::new(false), call });
        let state = Lock::new(State {
            device: Device { settings, context, domain, channel, cq, cm, everything },
            stations: Slab::new(),
            connections: Slab::new(),
            operations: Slab::with_capacity(64),
            last_serial: 0,
            queues: Slab::new(),
            tallies: Slab::new(),
            tables: Slab::new(),
            peers: Peers::default(),
            grants: HashMap::new(),
            regions: 0,
            chooses_keys: terms.mr_mode & (MR_BASIC | MR_PROV_KEY) != 0,
            uses_virtual_addresses: terms.mr_mode & (MR_BASIC | MR_VIRT_ADDR) != 0,
            doomed: Vec::new(),
            pausing: Vec::new(),
            signs: signs.clone(),
        });
        let domain = Self(Arc::new(Shared { state, signs, thread: attendant::Thread::default() }));
        attendant::start(&domain.0).inspect_err(|_| _ = domain.close())?;
        Ok(domain)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> LockGuard<'_, State> {
        self.0.state.lock()
    }

    /// For a call that programs repeat in a tight loop.
    #[inline(always)]
    pub(crate) fn lock_to_poll(&self) -> LockGuard<'_, State> {
        if self.0.signs.wants_lock.load(Relaxed) {
            std::thread::yield_now();
        }
        self.lock()
    }

    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) { Ok(()) } else { Err(Error::OtherDomain) }
    }

    /// Makes progress until there is an `outcome`, or sleeps while the attendant does. `None` if the time ran out.
    pub(crate) fn wait<T>(
        &self,
        waiting: &Waiting,
        timeout: Option<Duration>,
        outcome: impl Fn(&mut State) -> Option<T>,
        set_alarm: impl Fn(&mut State),
    ) -> Result<Option<T>> {
        waiting.check()?;
        let start = Instant::now();
        while start.elapsed() < SPIN {
            let state = &mut *self.lock_to_poll();
            state.progress();
            if let Some(found) = outcome(state) {
                return Ok(Some(found));
            }
        }
        Ok(waiting.until(timeout, || {
            let state = &mut *self.lock();
            outcome(state).or_else(|| {
                state.rest();
                let found = outcome(state);
                if found.is_none() {
                    set_alarm(state);
                }
                found
            })
        }))
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.lock();
        let objects = state.stations.len() + state.queues.len() + state.tallies.len() + state.tables.len();
        Error::unused("domain", objects + state.regions, "endpoints, queues, counters, address vectors or regions")?;
        state.device.everything = None;
        state.signs.call.ring(1);
        drop(state);
        self.0.thread.join();
        let state = self.lock();
        state.device.cq.destroy()?;
        Ok(state.device.domain.destroy()?)
    }
}

impl State {
    /// Handles one batch of what has happened. Returns whether there was anything.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.signs.polled.store(true, Relaxed);
        let any = self.take_batch();
        if !self.doomed.is_empty() || !self.pausing.is_empty() {
            self.tidy();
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
    fn tidy(&mut self) {
        self.resume_peers();
        let now = Instant::now();
        while let Some(index) = self.doomed.iter().position(|&(_, due, _)| due <= now) {
            // Destroying a queue pair drops its completions, so messages that have arrived are taken first.
            let _ = (0..LONGEST_RUN).all(|_| self.take_batch());
            let (key, _, fault) = self.doomed.swap_remove(index);
            self.bury(key, fault);
        }
    }

    /// Does what there is to do, and has the next completion wake the attendant.
    pub fn rest(&mut self) {
        let mut drain = |arm: bool| {
            if arm {
                self.device.cq.arm(Arming::Any);
            }
            (0..LONGEST_RUN).any(|_| !self.progress())
        };
        // Arming last spares the attendant an event for each completion that this work makes.
        let is_done = drain(false) & drain(true);
        self.signs.polled.store(false, Relaxed);
        if !is_done {
            self.signs.call.ring(1);
        }
    }
}
