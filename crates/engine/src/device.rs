//! This process on one fabric: its arena, its objects, the peers that it has met, and its two threads.
//!
//! A device lasts as long as the process, whatever contexts come and go.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak, mpsc};

use agent::{Client, Credentials, Introduction, Notice, Notices, ProcessId, Tally};
use sys::{Backoff, Generation, Lock, PerProcess, Segment};
use wire::{Gid, Mtu};

use crate::arena::{Arena, Block, Heap, Locker, Mark, Touches};
use crate::channel::Bells;
use crate::domain::Quota;
use crate::limits::{MAX_AH, MAX_CQ, MAX_DEVICE_MEMORY, MAX_PD, MAX_QP, MAX_SRQ};
use crate::link::iwarp;
use crate::link::roce::Endpoint;
use crate::link::watch::{Source, Watch};
use crate::memory::Keys;
use crate::multicast::Groups;
use crate::node::Node;
use crate::peer::{Peer, own_memory_file};
use crate::registry::Registry;
use crate::{
    CompletionQueue, Context, Error, Injector, Port, QueuePair, Result, Settings, SharedReceiveQueue, capture, check,
    cm, progress,
};

pub struct Device {
    pub id: ProcessId,
    pub generation: Generation,
    pub settings: Settings,
    /// This process as its own peer.
    pub own: Arc<Peer>,
    arena: &'static Arena,
    pub agent: Client,
    pub tally: &'static Segment<Tally>,
    pub injector: &'static Injector,
    pub is_checked: bool,
    /// Each request gets a plan, and waits until it is due.
    pub plans_requests: bool,
    /// This process, or one that it has met, has a capture file.
    pub is_recording: AtomicBool,
    pub contexts: Lock<Vec<Weak<Context>>>,
    pub qps: Registry<QueuePair>,
    pub srqs: Registry<SharedReceiveQueue>,
    pub cqs: Registry<CompletionQueue>,
    pub keys: Lock<Keys>,
    pub groups: Groups,
    pub cm: cm::Manager,
    pub bells: Bells,
    /// Queue pairs with work that the progress thread must see through.
    pub watched: Lock<Vec<Arc<QueuePair>>>,
    pub domains: Quota,
    pub address_handles: Quota,
    pub device_memory: Quota,
    pub port_mtu: Mtu,
    /// Present on InfiniBand.
    pub node: Option<Node>,
    /// Opened when a queue pair first needs it.
    pub wire: OnceLock<&'static Endpoint>,
    streams: OnceLock<&'static iwarp::Endpoint>,
    /// That of whichever of the two is open.
    pub watch: OnceLock<&'static Watch>,
    /// Held by the thread that copies a chunk for an initiator.
    pub helping: Lock<()>,
    opening_wire: Mutex<()>,
    heap: Lock<Heap>,
    peers: Lock<HashMap<usize, Arc<Peer>>>,
    last_serial: AtomicU32,
}

impl Device {
    /// Joins the fabric, unless this process already has.
    pub fn open(settings: &Settings) -> Result<&'static Self> {
        static DEVICES: PerProcess<Mutex<Vec<&'static Device>>> = PerProcess::new();
        let mut devices = DEVICES.get().lock().unwrap_or_else(PoisonError::into_inner);
        let suits = |its: &Settings| its.fabric == settings.fabric && its.faults == settings.faults;
        if let Some(device) = devices.iter().find(|device| suits(&device.settings)) {
            return Ok(device);
        }
        let device = Self::join(settings)?;
        devices.push(device);
        Ok(device)
    }

    fn join(settings: &Settings) -> Result<&'static Self> {
        let introduction = Introduction::new(&settings.fabric)?;
        let (arena, arena_file) = Segment::<Arena>::create("softfabric")
            .map_err(Error::system("make shared memory (see ulimit -v and -f)"))?;
        let (tally, tally_file) =
            Segment::<Tally>::create("softfabric-tally").map_err(Error::system("make shared memory"))?;
        let capture = capture::own_file()?;
        let shared = capture.as_ref().map(|file| capture::share(file.try_clone()?)).transpose();
        let own = Peer::own(introduction.id, arena, shared.map_err(Error::system("open the capture file"))?, settings)?;
        let own: &'static Arc<Peer> = Box::leak(Box::new(Arc::new(own)));
        // The sign of life must be up before any peer can look at it, so the thread starts ahead of its device.
        let ready: &'static OnceLock<&'static Self> = Box::leak(Box::default());
        let (started, has_started) = mpsc::channel();
        let run = move || {
            let _ = started.send(own.arena.published.life.hold());
            progress::run(ready.wait());
        };
        sys::spawn_thread("softfabric", run)
            .and_then(|_| has_started.recv().unwrap_or(Ok(())))
            .map_err(Error::system("start a thread"))?;

        if !settings.proc_mem_only {
            sys::admit_peers();
        }
        let memory = own_memory_file();
        let (agent, notices) = introduction.join(
            settings.launch.clone(),
            tally_file,
            Credentials { arena: arena_file, memory, capture },
        )?;
        own.arena.published.port_is_down.store(agent.board().port_is_down.load(Relaxed), SeqCst);
        let injector: &Injector = Box::leak(Box::new(Injector::new(settings.faults.clone())));
        let node = Port::get().node_name().map(|name| Node::attach(&agent, name, &own.arena)).transpose()?;
        let device: &Self = Box::leak(Box::new(Self {
            id: own.id,
            generation: Generation::current(),
            settings: settings.clone(),
            own: own.clone(),
            arena: &own.arena,
            groups: Groups::new(agent.board()),
            cm: cm::Manager::new(agent.cm_line(), settings.link, own, injector),
            agent,
            tally: Box::leak(Box::new(tally)),
            injector,
            is_checked: check::is_on(),
            plans_requests: check::is_on() || settings.faults.touch_requests(),
            is_recording: AtomicBool::new(own.capture.is_some()),
            contexts: Lock::default(),
            qps: Registry::new("queue pairs", MAX_QP),
            srqs: Registry::new("shared receive queues", MAX_SRQ),
            cqs: Registry::new("completion queues", MAX_CQ),
            keys: Lock::default(),
            bells: Bells::default(),
            watched: Lock::default(),
            domains: Quota::new("protection domains", MAX_PD),
            address_handles: Quota::new("address handles", MAX_AH),
            device_memory: Quota::new("bytes of device memory", MAX_DEVICE_MEMORY),
            port_mtu: Port::get().mtu,
            node,
            wire: OnceLock::new(),
            streams: OnceLock::new(),
            watch: OnceLock::new(),
            helping: Lock::default(),
            opening_wire: Mutex::default(),
            heap: Lock::default(),
            peers: Lock::default(),
            last_serial: AtomicU32::new(0),
        }));
        sys::spawn_thread("softfabric-news", move || device.listen(notices))
            .map_err(Error::system("start a thread"))?;
        Ok(ready.get_or_init(|| device))
    }

    #[inline(always)]
    pub fn arena(&self) -> &'static Arena {
        self.arena
    }

    /// Whether no tool needs to see each request, so that the short way through the local link may be used.
    pub fn is_unwatched(&self) -> bool {
        !self.plans_requests && !self.is_recording.load(Relaxed)
    }

    /// Never zero, and not repeated for a very long time.
    pub fn next_serial(&self) -> u32 {
        self.last_serial.fetch_add(1, Relaxed) % u32::MAX + 1
    }

    pub fn allocate(&self, bytes: usize) -> Result<Block> {
        self.heap.lock().allocate(bytes)
    }

    pub fn free(&self, block: Block) {
        self.heap.lock().free(self.arena(), block);
    }

    /// The living process that has this number. Only the first meeting involves the agent.
    pub fn peer(&self, number: usize) -> Option<Arc<Peer>> {
        if number == self.id.number() {
            return Some(self.own.clone());
        }
        if let Some(known) = self.peers.lock().get(&number).filter(|peer| peer.is_alive()) {
            return Some(known.clone());
        }
        let credentials = self
            .agent
            .introduce(number)
            .inspect_err(|error| crate::report("agent", format_args!("cannot ask for a peer: {error}")));
        let peer = Arc::new(Peer::meet(credentials.ok()??, &self.settings).ok().filter(Peer::is_alive)?);
        self.is_recording.fetch_or(peer.capture.is_some(), Relaxed);
        self.peers.lock().insert(number, peer.clone());
        Some(peer)
    }

    /// That process, if it has been met and lives.
    pub fn known_peer(&self, id: ProcessId) -> Option<Arc<Peer>> {
        self.peers.lock().get(&id.number()).filter(|peer| peer.id == id && peer.is_alive()).cloned()
    }

    /// Whether traffic to this address keeps off the wire.
    pub fn stays_here(&self, to: Gid) -> bool {
        !self.settings.always_wire && Port::get().is_local(to)
    }

    pub fn open_wire(&'static self) -> Result<&'static Endpoint> {
        let _alone = self.opening_wire.lock().unwrap_or_else(PoisonError::into_inner);
        match self.wire.get() {
            Some(endpoint) => Ok(endpoint),
            None if self.settings.local_only => Err(Error::LocalOnly),
            None => {
                let endpoint = Endpoint::open(self)?;
                self.watch.get_or_init(|| &endpoint.watch);
                Ok(self.wire.get_or_init(|| endpoint))
            }
        }
    }

    pub fn open_streams(&self) -> Result<&'static iwarp::Endpoint> {
        let _alone = self.opening_wire.lock().unwrap_or_else(PoisonError::into_inner);
        let endpoint = self.streams.get().copied().map_or_else(iwarp::Endpoint::open, Ok)?;
        self.watch.get_or_init(|| &endpoint.watch);
        Ok(self.streams.get_or_init(|| endpoint))
    }

    /// Keeps this process's regions and receive queues in being for the length of one step of its own.
    #[inline]
    pub fn mark_own(&self, serial: u32) -> Mark<'_> {
        let mut backoff = Backoff::default();
        loop {
            match self.arena().live.marks.enter(self.id, Mark::NO_QUEUE, Touches::ANY_KEY, serial) {
                Some(mark) => return mark,
                None => backoff.wait(),
            }
        }
    }

    /// Wakes the processes whose requests wait on this one.
    pub fn wake_waiters(&self) {
        for peer in self.arena().live.waiters.drain().filter_map(|number| self.peer(number)) {
            peer.arena.live.doorbell.ring();
        }
    }

    fn listen(&self, mut notices: Notices) {
        loop {
            match notices.next(&self.agent) {
                (Notice::Order(order), answers) => answers.into_iter().for_each(|answers| self.obey(order, answers)),
                (Notice::Left(id), _) => self.clear_up(|process| process == id),
                (Notice::Cm(handle, news), _) => {
                    if matches!(news, agent::cm::News::Disconnected) {
                        self.catch_up_with_wire();
                    }
                    self.cm.hear(handle, news)
                }
                (Notice::Rejoined, _) => {
                    self.wire.get().iter().for_each(|endpoint| endpoint.give_up_socket());
                    self.node.iter().for_each(|node| node.move_to(self.agent.board()));
                    self.cm.move_to(self.agent.cm_line());
                    self.groups.move_to(self, self.agent.board());
                    self.clear_up(|process| self.is_gone(process));
                }
            }
        }
    }

    /// A peer's last acknowledgements left before its disconnect, but that came through the agent and may have passed
    /// them. A program that heard of it first would flush requests that have succeeded.
    fn catch_up_with_wire(&self) {
        const MOST_BATCHES: usize = 64;
        if let Some(endpoint) = self.wire.get()
            && (0..MOST_BATCHES).take_while(|_| endpoint.serve(true)).count() != 0
        {
            endpoint.watch.note_activity();
        }
    }

    /// Undoes what processes left half done, and lets go of what they no longer need.
    fn clear_up(&self, has_ended: impl Fn(ProcessId) -> bool) {
        self.peers.lock().retain(|_, peer| peer.is_alive());
        self.finish_helping();
        let interrupted = self.arena().live.marks.sweep(&has_ended);
        for cq in self.cqs.all() {
            cq.clear_up(&has_ended, !interrupted.is_empty());
        }
        for queue in interrupted.iter().map(|mark| mark.queue()) {
            match queue.checked_sub(MAX_QP) {
                None => self.qps.get(queue).iter().for_each(|qp| qp.recover_receives()),
                Some(slot) => self.srqs.get(slot).iter().for_each(|srq| srq.queue.rebuild_in_place()),
            }
        }
        // The dead may have been about to wake the progress thread, and requests may be waiting for them.
        self.arena().live.doorbell.ring_loudly();
    }
}

impl Locker for Device {
    #[inline]
    fn id(&self) -> ProcessId {
        self.id
    }

    fn is_gone(&self, other: ProcessId) -> bool {
        let number = other.number();
        // A sign of life goes out with one thread. Only the process's number shows that the others have ended too.
        let is_gone = other != self.id
            && self.known_peer(other).is_none()
            && (self.settings.fabric.is_number_free(number) || self.peer(number).is_some_and(|peer| peer.id != other));
        if is_gone {
            self.finish_helping();
        }
        is_gone
    }
}
