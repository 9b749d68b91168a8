//! This process as a member of a fabric: its arena, its connection to the agent, and the peers that it has met.

mod channels;
mod cluster;
mod gather;
mod gpu;
mod memory;
mod node;
mod pages;
mod peer;
mod presence;
mod withdrawal;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex, Weak};

use agent::{Client, FabricState, SharedCounters};
pub use cluster::Cluster;
pub use gather::Gather;
pub use memory::{MemoryFault, Range, Ranges};
use node::Node;
pub use node::Route;
pub use peer::{Mapped, Peer, own_memory_file};
use shm::{Arena, Block, Hazard, Heap, KeyScope, LockOwner, ProcessId};
use sys::reserve::Reserve;
use sys::{Backoff, Generation, Lock, Segment, Unpoisoned};
use verbs::{Address, AddressAttributes, Payload};
use wire::Gid;

use crate::error::{Error, Result};
use crate::port::Port;
use crate::report::report;
use crate::settings::Settings;

pub type Siblings = Arc<Mutex<Vec<Weak<Process>>>>;

pub struct Process {
    pub id: ProcessId,
    pub generation: Generation,
    pub settings: Settings,
    pub ports: Vec<Arc<Port>>,
    /// The members that this process has for its other devices.
    siblings: Siblings,
    /// Present on InfiniBand.
    pub node: Option<Node>,
    pub cluster: Option<Cluster>,
    /// A cluster or `--require-rdma` wants to know what its requests move.
    pub is_tallied: bool,
    /// This process as its own peer.
    pub own: Arc<Peer>,
    pub arena: Arc<Arena>,
    pub counters: Arc<Segment<SharedCounters>>,
    /// This process, or one that it has met, has a capture file.
    pub is_recording: AtomicBool,
    pub channels: channels::Channels,
    /// The device owns it, so that it closes even if the program leaves objects behind.
    agent: Weak<Client>,
    fabric_state: Lock<Arc<Segment<FabricState>>>,
    habits: presence::Habits,
    reserve: Reserve,
    heap: Mutex<Heap>,
    /// Present while a stopped peer may yet resume a request. Freed blocks wait here for that.
    retired: Mutex<Option<Vec<Block>>>,
    peers: Mutex<HashMap<usize, Arc<Peer>>>,
    last_serial: AtomicU32,
}

impl Process {
    pub fn new(
        settings: &Settings,
        own: Arc<Peer>,
        counters: Segment<SharedCounters>,
        agent: &Arc<Client>,
        siblings: &Siblings,
    ) -> Result<Self> {
        let ports = Port::all(settings);
        ports.iter().for_each(|port| own.arena.publish_other_gids(port.number, &port.other_gids()));
        own.arena.published.lacks_atomics.store((!settings.limits.has_atomics).into(), Relaxed);
        let process = Self {
            id: own.id,
            generation: Generation::current(),
            settings: settings.clone(),
            ports,
            siblings: siblings.clone(),
            node: settings.node.as_ref().map(|node| Node::attach(agent, node, &own.arena)).transpose()?,
            cluster: settings.host.and_then(Cluster::open),
            is_tallied: settings.host.is_some() || own.tally.is_some(),
            arena: own.arena.clone(),
            counters: Arc::new(counters),
            is_recording: AtomicBool::new(own.capture.is_some()),
            own,
            channels: Default::default(),
            agent: Arc::downgrade(agent),
            fabric_state: Lock::new(agent.fabric_state()),
            habits: Default::default(),
            reserve: Reserve::default(),
            retired: Mutex::default(),
            heap: Mutex::default(),
            peers: Mutex::default(),
            last_serial: AtomicU32::new(0),
        };
        process.follow_subnet().map(|()| process)
    }

    /// The number must be one of its ports'.
    #[inline(always)]
    pub fn port(&self, number: u8) -> &Arc<Port> {
        &self.ports[usize::from(number - 1)]
    }

    pub fn address(&self, attributes: AddressAttributes) -> Result<Address> {
        Port::among(&self.ports, attributes.port.into())?.address(attributes)
    }

    /// Whether it is an address of this fabric on this host.
    pub fn is_local(&self, gid: Gid) -> bool {
        self.ports[0].is_local(gid)
    }

    /// What to add to the line about a key that this device does not know.
    #[cold]
    pub fn hint_at_owner(&self, key: u32) -> String {
        let siblings = Vec::from_iter(self.siblings.locked().iter().filter_map(Weak::upgrade));
        let owner = siblings.iter().find(|other| other.id != self.id && other.arena.has_key(key));
        owner.map_or(String::new(), |owner| {
            let (owner, own) = (owner.settings.name(), self.settings.name());
            format!(". The key belongs to the device {owner}, and the queue pair to {own}: register the memory with each device")
        })
    }

    pub fn agent(&self) -> Result<Arc<Client>> {
        self.agent.upgrade().ok_or(Error::Closed)
    }

    pub fn fabric_state(&self) -> Arc<Segment<FabricState>> {
        self.fabric_state.lock().clone()
    }

    /// A new agent comes with a new one.
    pub fn set_fabric_state(&self, fabric_state: Arc<Segment<FabricState>>) {
        let old = std::mem::replace(&mut *self.fabric_state.lock(), fabric_state);
        self.forget_subnet(&old);
    }

    /// Never zero, and not repeated for a very long time.
    pub fn next_serial(&self) -> u32 {
        self.last_serial.fetch_add(1, Relaxed) % u32::MAX + 1
    }

    /// Sets aside the address space that this many queue pairs may need to connect and to send. An object is made only
    /// while that is there, so the allocations that making it takes cannot fail either.
    pub fn reserve_for(&self, queue_pairs: usize) -> Result<()> {
        const BYTES: (usize, usize) = (6 << 20, 2 << 20);
        self.reserve.fill(BYTES.0 + queue_pairs * BYTES.1).map_err(|_| Error::NoMemory)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Block> {
        self.heap
            .locked()
            .allocate(&self.arena, bytes)
            .ok_or(Error::Exhausted { what: "bytes of queues", most: self.arena.heap_bytes() })
    }

    pub fn free(&self, block: Block) {
        let (mut retired, mut heap) = (self.retired.locked(), self.heap.locked());
        match &mut *retired {
            Some(blocks) if self.arena.live.hazards.has_any(|hazard| hazard.process() != self.id) => blocks.push(block),
            _ => retired.take().into_iter().flatten().chain([block]).for_each(|block| heap.free(&self.arena, block)),
        }
    }

    /// The living process that has this number. Only the first meeting involves the agent.
    pub fn peer(&self, number: usize) -> Option<Arc<Peer>> {
        if number == self.id.number() {
            return Some(self.own.clone());
        }
        if let Some(known) = self.peers.locked().get(&number).filter(|peer| peer.is_alive()) {
            return Some(known.clone());
        }
        sys::uncancellable(|| self.meet(number))
    }

    #[cold]
    #[inline(never)]
    fn meet(&self, number: usize) -> Option<Arc<Peer>> {
        let asked =
            self.agent().ok()?.meet(number, |credentials, may_keep| Peer::meet(credentials, may_keep, &self.settings));
        let met = asked.inspect_err(|error| report("agent", format_args!("cannot ask for a peer: {error}")));
        let peer = Arc::new(met.ok()??.ok().filter(Peer::is_alive)?);
        self.is_recording.fetch_or(peer.capture.is_some(), Relaxed);
        // Another thread may have met it meanwhile. All must share one `Peer`, whose lock guards our lanes in its arena.
        let mut peers = self.peers.locked();
        let known = peers.entry(number).or_insert_with(|| peer.clone());
        if !known.is_alive() {
            *known = peer;
        }
        Some(known.clone())
    }

    /// That process, if it has been met and lives.
    pub fn known_peer(&self, id: ProcessId) -> Option<Arc<Peer>> {
        self.peers.locked().get(&id.number()).filter(|peer| peer.id == id && peer.is_alive()).cloned()
    }

    /// Lets go of the mappings and descriptors of the peers that `keep` does not pick.
    pub fn retain_peers(&self, keep: impl Fn(&Peer) -> bool) {
        let mut peers = self.peers.locked();
        peers.retain(|_, peer| keep(peer));
        self.channels.retain_peers(|id| peers.get(&id.number()).is_some_and(|peer| peer.id == id));
    }

    /// Whether traffic to this address keeps off the wire.
    pub fn stays_here(&self, to: Gid) -> bool {
        !self.settings.always_wire && self.is_local(to)
    }

    /// Keeps this process's regions and receive queues from being freed during one step of its own.
    #[inline(always)]
    pub fn own_hazard(&self, serial: u32) -> Hazard<'_> {
        let mut backoff = Backoff::default();
        loop {
            match self.arena.live.hazards.enter(self.id, Hazard::NO_QUEUE, KeyScope::ANY_KEY, serial) {
                Some(hazard) => return hazard,
                None => backoff.wait(),
            }
        }
    }

    /// The same for a request's own bytes, if they lie in regions.
    #[inline(always)]
    pub fn hazard_for(&self, payload: Payload<'_>, serial: u32) -> Option<Hazard<'_>> {
        if matches!(payload, Payload::Gather(_)) { Some(self.own_hazard(serial)) } else { None }
    }

    /// Wakes the processes whose requests wait on this one. Their timers do for one that it has not met, as asking the
    /// agent could take long.
    pub fn wake_waiters(&self) {
        for peer in self.arena.live.waiters.drain().filter_map(|number| {
            if number == self.id.number() { Some(self.own.clone()) } else { self.peers.locked().get(&number).cloned() }
        }) {
            peer.arena.live.doorbell.ring();
        }
    }
}

impl LockOwner for Process {
    #[inline]
    fn id(&self) -> ProcessId {
        self.id
    }

    fn is_gone(&self, other: ProcessId) -> bool {
        let number = other.number();
        // A sign of life goes out with one thread. Only the process's number shows that the others have ended too.
        other != self.id
            && self.known_peer(other).is_none()
            && (self.settings.fabric.is_number_free(number) || self.peer(number).is_some_and(|peer| peer.id != other))
    }
}
