//! A process on this host, this one included: its arena, and the mappings of its regions.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};

use agent::{Capture, Credentials};
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use shm::{Arena, ProcessId, Resolved, key_slot};
use sys::pins::Pin;
use sys::{FileWindow, Guard, Lock, PeerMemory, Segment, Span, Unpoisoned};
use wire::Rkey;

use super::Process;
use crate::settings::Settings;
use crate::tally::Tally;

/// Mappings of one peer's regions that are kept at once.
const MAX_MAPPED: usize = 1024;

pub struct Peer {
    pub id: ProcessId,
    pub pid: u32,
    pub arena: Arc<Arena>,
    /// Held by the thread that writes to one of our lanes in its arena.
    pub lane_writer: Lock<()>,
    /// Where its traffic is recorded.
    pub capture: Option<Arc<Capture>>,
    pub tally: Option<Segment<Tally>>,
    is_own: bool,
    cross_memory: Option<PeerMemory>,
    /// A seccomp filter may come at any time.
    pub(super) cross_memory_denied: AtomicBool,
    /// This process has had a request for one of its XRC queues, which entitles it to the file below.
    pub shares_xrc_domain: AtomicBool,
    /// Fetched only when needed, as it costs a descriptor.
    pub(super) memory_file: OnceLock<Option<PeerMemory>>,
    /// These four are only for this process itself. The pins and blocks are by key slot.
    pub(super) guard: Mutex<Option<Guard>>,
    /// The last request that was still under way when a call that took pages away stopped waiting for it.
    pub(super) abandoned: AtomicU64,
    pub pins: Mutex<HashMap<usize, Arc<Pin>>>,
    pub gpu_blocks: Mutex<HashMap<usize, Arc<sys::cuda::Blocks>>>,
    mapped: Mutex<HashMap<usize, Arc<Mapped>>>,
}

/// The outcome of trying to map the file behind one of a peer's regions.
pub struct Mapped {
    owner: ProcessId,
    rkey: Rkey,
    version: u32,
    window: Option<FileWindow>,
}

impl Mapped {
    /// The mapping is of whole pages, so it may reach past the region.
    #[inline(always)]
    pub fn part(&self, offset: u64, length: u32) -> Option<Span<'_>> {
        self.window.as_ref()?.span(offset, length)
    }

    #[inline(always)]
    pub fn opens(&self, rkey: Rkey) -> bool {
        self.rkey == rkey && self.window.is_some()
    }

    #[inline]
    fn is_for(&self, owner: &Peer, resolved: &Resolved) -> bool {
        (self.owner, self.rkey, self.version) == (owner.id, resolved.entry.rkey, resolved.version)
    }
}

/// Absent in a process that has made itself undumpable.
pub fn own_memory_file() -> Option<OwnedFd> {
    rustix::fs::open("/proc/thread-self/mem", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
        .and_then(sys::above_standard_streams)
        .ok()
}

impl Peer {
    pub fn own(id: ProcessId, arena: Arena, capture: Option<Arc<Capture>>, settings: &Settings) -> io::Result<Self> {
        let (published, pid) = (&arena.published, rustix::process::getpid());
        published.id.store(id.bits(), Relaxed);
        published.pid.store(pid.as_raw_nonzero().get() as u32, Relaxed);
        published.cookie.store(fastrand::u64(..) ^ sys::clock(), Relaxed);
        published.cookie_address.store(published.cookie.as_ptr() as u64, Relaxed);
        published.has_revocable_turns.store(sys::are_stores_revocable().into(), Relaxed);
        published.tally.store(Tally::inherited_locator(), Relaxed);
        let guard = Guard::new()?;
        published.guard.store(guard.address(), Relaxed);
        Ok(Self {
            is_own: true,
            guard: Mutex::new(Some(guard)),
            capture,
            ..Self::new(arena, (!settings.proc_mem_only).then_some(PeerMemory::CrossMemory(pid)))
        })
    }

    pub fn meet(credentials: Credentials, may_keep: bool, settings: &Settings) -> io::Result<Self> {
        let arena =
            if may_keep { Arena::open(credentials.arena) } else { Arena::open_lent(credentials.arena.as_fd()) }?;
        let published = &arena.published;
        // Its process id may be of another namespace, and mean some other process here.
        let is_the_peer = |memory: &PeerMemory| {
            let mut cookie = [0; 8];
            memory.read(published.cookie_address.load(Relaxed), &mut cookie).is_ok()
                && u64::from_ne_bytes(cookie) == published.cookie.load(Relaxed)
        };
        let pid = Pid::from_raw(published.pid.load(Relaxed) as i32).filter(|_| !settings.proc_mem_only);
        let cross_memory = pid.map(PeerMemory::CrossMemory).filter(is_the_peer);
        let capture = credentials.capture.map(crate::capture::share).transpose()?;
        let peer = Self { capture, ..Self::new(arena, cross_memory) };
        if peer.cross_memory.is_none() && credentials.memory.is_some() {
            peer.memory_file.get_or_init(|| credentials.memory.map(|file| PeerMemory::File(file.into())));
        }
        Ok(peer)
    }

    fn new(arena: Arena, cross_memory: Option<PeerMemory>) -> Self {
        Self {
            id: ProcessId::from_bits(arena.published.id.load(Relaxed)),
            pid: arena.published.pid.load(Relaxed),
            tally: Tally::open(arena.published.tally.load(Relaxed)),
            arena: Arc::new(arena),
            lane_writer: Lock::default(),
            capture: None,
            is_own: false,
            cross_memory,
            cross_memory_denied: AtomicBool::new(false),
            shares_xrc_domain: AtomicBool::new(false),
            memory_file: OnceLock::new(),
            guard: Mutex::default(),
            abandoned: AtomicU64::new(0),
            pins: Mutex::default(),
            gpu_blocks: Mutex::default(),
            mapped: Mutex::default(),
        }
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.arena.published.life.is_alive()
    }

    /// A request has moved this many bytes to or from its memory.
    #[inline(always)]
    pub fn count_served(&self, bytes: u32) {
        if let Some(tally) = &self.tally {
            tally.served.fetch_add(bytes.into(), Relaxed);
        }
    }

    #[inline]
    pub fn is_own(&self) -> bool {
        self.is_own
    }

    /// Whether it has connected a queue pair to this process, and so has met it.
    #[inline]
    pub fn is_connected_to(&self, process: &Process) -> bool {
        self.arena.published.connected[process.id.number()].load(SeqCst) == process.id.bits()
    }

    #[inline]
    pub fn usable_cross_memory(&self) -> Option<&PeerMemory> {
        self.cross_memory.as_ref().filter(|_| !self.cross_memory_denied.load(Relaxed))
    }

    pub fn copy_descriptor(&self, fd: RawFd) -> Option<OwnedFd> {
        self.usable_cross_memory()?.copy_descriptor(fd).ok().filter(|_| self.is_alive())
    }

    /// The same bytes in our own address space, if they are shared memory. `last` caches the mapping.
    #[inline(always)]
    pub fn mapped<'m>(&self, resolved: &Resolved, last: &'m mut Option<Arc<Mapped>>) -> Option<Span<'m>> {
        if resolved.entry.backing == 0 || resolved.entry.is_window() || resolved.is_on_demand() || self.is_own {
            return None;
        } else if last.as_ref().is_none_or(|last| !last.is_for(self, resolved)) {
            *last = Some(self.map(resolved));
        }
        let offset = resolved.extent.address.wrapping_sub(resolved.entry.memory.address);
        last.as_ref()?.part(offset, resolved.extent.length as u32)
    }

    /// Maps the file behind a region, or remembers that this cannot be done.
    #[cold]
    fn map(&self, resolved: &Resolved) -> Arc<Mapped> {
        let slot = key_slot(resolved.entry.rkey.0);
        let mut mapped = self.mapped.locked();
        if let Some(known) = mapped.get(&slot).filter(|known| known.is_for(self, resolved)) {
            return known.clone();
        }
        // Mappings of deregistered regions would keep their files' pages alive.
        mapped.retain(|&slot, known| self.arena.key_record(slot).is_ok_and(|record| record.is_at(known.version)));
        let backing = self.arena.backing(resolved.entry.backing).filter(|_| mapped.len() < MAX_MAPPED);
        let window = backing.and_then(|backing| FileWindow::open(&backing, resolved.entry.memory.length).ok());
        mapped
            .entry(slot)
            .insert_entry(Arc::new(Mapped {
                owner: self.id,
                rkey: resolved.entry.rkey,
                version: resolved.version,
                window,
            }))
            .get()
            .clone()
    }
}
