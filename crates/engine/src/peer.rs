//! A process on this host, this one included, and the ways into its memory.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use agent::{Capture, Credentials, ProcessId};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;
use sys::{Direction, Extent, FileWindow, Lock, PeerMemory, Segment, Span};

use crate::arena::{Arena, Resolved, key_slot};
use crate::device::Device;
use crate::memory::{own_spans, random};
use crate::{Result, Settings, teamwork};

/// Mappings of one peer's regions that are kept at once.
const MAX_MAPPED: usize = 1024;

pub struct Peer {
    pub id: ProcessId,
    pub pid: u32,
    pub arena: Segment<Arena>,
    pub teamwork: teamwork::Record,
    /// Where its traffic is recorded.
    pub capture: Option<Arc<Capture>>,
    is_own: bool,
    cross_memory: Option<PeerMemory>,
    /// A seccomp filter may come at any time.
    cross_memory_denied: AtomicBool,
    /// Fetched only when needed, as it costs a descriptor.
    memory_file: OnceLock<Option<PeerMemory>>,
    mapped: Lock<HashMap<usize, Arc<Mapped>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryFault {
    /// A page is missing on one side or the other.
    Unmapped,
    Ended,
    Denied,
}

/// The outcome of trying to map the file behind one of a peer's regions.
pub struct Mapped {
    owner: ProcessId,
    slot: usize,
    version: u32,
    window: Option<FileWindow>,
}

impl Mapped {
    #[inline]
    pub fn span(&self, resolved: &Resolved) -> Option<Span<'_>> {
        self.part(resolved.extent.address.wrapping_sub(resolved.grant.memory.address), resolved.extent.length as u32)
    }

    /// The mapping is of whole pages, so it may reach past the region.
    #[inline(always)]
    pub fn part(&self, offset: u64, length: u32) -> Option<Span<'_>> {
        self.window.as_ref()?.span(offset, length)
    }

    #[inline]
    pub fn is_for(&self, owner: &Peer, resolved: &Resolved) -> bool {
        (self.owner, self.slot, self.version) == (owner.id, key_slot(resolved.grant.rkey.0), resolved.version)
    }
}

/// Absent in a process that has made itself undumpable.
pub fn own_memory_file() -> Option<OwnedFd> {
    rustix::fs::open("/proc/thread-self/mem", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()
}

impl Peer {
    pub fn own(
        id: ProcessId,
        arena: Segment<Arena>,
        capture: Option<Arc<Capture>>,
        settings: &Settings,
    ) -> Result<Self> {
        let (published, pid) = (&arena.published, rustix::process::getpid());
        published.id.store(id.bits(), Relaxed);
        published.pid.store(pid.as_raw_nonzero().get() as u32, Relaxed);
        published.cookie.store(u64::from_ne_bytes(random()?), Relaxed);
        published.cookie_address.store(published.cookie.as_ptr() as u64, Relaxed);
        Ok(Self {
            is_own: true,
            capture,
            ..Self::new(arena, (!settings.proc_mem_only).then_some(PeerMemory::CrossMemory(pid)))
        })
    }

    pub fn meet(credentials: Credentials, settings: &Settings) -> io::Result<Self> {
        let arena = Segment::<Arena>::open(credentials.arena.as_fd(), Arena::READ_ONLY)?;
        let published = &arena.published;
        // Its process id may be of another namespace, and mean some other process here.
        let is_the_peer = |memory: &PeerMemory| {
            let (mut cookie, at) = ([0; 8], Extent { address: published.cookie_address.load(Relaxed), length: 8 });
            memory.transfer(Direction::FromPeer, &[Span::sink(&mut cookie)], &[at]).is_ok()
                && u64::from_ne_bytes(cookie) == published.cookie.load(Relaxed)
        };
        let pid = Pid::from_raw(published.pid.load(Relaxed) as i32).filter(|_| !settings.proc_mem_only);
        let cross_memory = pid.map(PeerMemory::CrossMemory).filter(is_the_peer);
        let capture = credentials.capture.map(crate::capture::share).transpose()?;
        let peer = Self { capture, ..Self::new(arena, cross_memory) };
        if peer.cross_memory.is_none() {
            peer.memory_file.get_or_init(|| credentials.memory.map(PeerMemory::File));
        }
        Ok(peer)
    }

    fn new(arena: Segment<Arena>, cross_memory: Option<PeerMemory>) -> Self {
        arena.hide_from_leak_search();
        Self {
            id: ProcessId::from_bits(arena.published.id.load(Relaxed)),
            pid: arena.published.pid.load(Relaxed),
            arena,
            teamwork: teamwork::Record::default(),
            capture: None,
            is_own: false,
            cross_memory,
            cross_memory_denied: AtomicBool::new(false),
            memory_file: OnceLock::new(),
            mapped: Lock::default(),
        }
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.arena.published.life.is_alive()
    }

    #[inline]
    pub fn is_own(&self) -> bool {
        self.is_own
    }

    /// Copies between our memory and ranges that the peer's keys resolved to. `on_demand` if either side may lack pages.
    #[inline]
    pub fn transfer(
        &self,
        device: &Device,
        direction: Direction,
        local: &[Span<'_>],
        remote: &[Extent],
        on_demand: bool,
    ) -> Result<(), MemoryFault> {
        if self.is_own && !on_demand {
            match direction {
                Direction::ToPeer => sys::copy(local, &own_spans(remote)),
                Direction::FromPeer => sys::copy(&own_spans(remote), local),
            }
            return Ok(());
        }
        if let Some(memory) = self.usable_cross_memory() {
            let outcome = match (local, remote) {
                (&[span], &[extent]) if span.len() >= teamwork::WORTH_SHARING && !self.is_own => {
                    self.transfer_together(device, memory, direction, (span, extent))
                }
                _ => memory.transfer(direction, local, remote),
            };
            match outcome.map_err(|error| self.classify(&error)) {
                Err(MemoryFault::Denied) => self.cross_memory_denied.store(true, Relaxed),
                outcome => return outcome,
            }
        }
        let file = self.memory_file.get_or_init(|| self.fetch_memory_file(device).map(PeerMemory::File));
        let missing = if self.is_alive() { MemoryFault::Denied } else { MemoryFault::Ended };
        file.as_ref().ok_or(missing)?.transfer(direction, local, remote).map_err(|error| self.classify(&error))
    }

    #[inline]
    pub fn usable_cross_memory(&self) -> Option<&PeerMemory> {
        self.cross_memory.as_ref().filter(|_| !self.cross_memory_denied.load(Relaxed))
    }

    #[cold]
    fn classify(&self, error: &io::Error) -> MemoryFault {
        match Errno::from_io_error(error) {
            _ if !self.is_alive() => MemoryFault::Ended,
            Some(Errno::FAULT | Errno::NOMEM) => MemoryFault::Unmapped,
            // Cross-memory attach also says ESRCH of a process whose first thread has ended.
            Some(Errno::SRCH) if self.usable_cross_memory().is_none() => MemoryFault::Ended,
            _ => MemoryFault::Denied,
        }
    }

    #[cold]
    fn fetch_memory_file(&self, device: &Device) -> Option<OwnedFd> {
        if self.is_own {
            return own_memory_file();
        }
        // While the peer lives, its number is not another's.
        device.agent.introduce(self.id.number()).ok()??.memory.filter(|_| self.is_alive())
    }

    pub fn copy_descriptor(&self, fd: RawFd) -> Option<OwnedFd> {
        self.usable_cross_memory()?.copy_descriptor(fd).ok().filter(|_| self.is_alive())
    }

    /// Maps the file behind a region, or remembers that this cannot be done.
    #[cold]
    pub fn map(&self, resolved: &Resolved) -> Arc<Mapped> {
        let slot = key_slot(resolved.grant.rkey.0);
        let mut mapped = self.mapped.lock();
        if let Some(known) = mapped.get(&slot).filter(|known| known.is_for(self, resolved)) {
            return known.clone();
        }
        // Mappings of deregistered regions would keep their files' pages alive.
        mapped.retain(|&slot, known| self.arena.published.keys[slot].is_at(known.version));
        let backing = self.arena.backing(resolved.grant.backing).filter(|_| mapped.len() < MAX_MAPPED);
        let window = backing.and_then(|backing| FileWindow::open(&backing, resolved.grant.memory.length).ok());
        mapped
            .entry(slot)
            .insert_entry(Arc::new(Mapped { owner: self.id, slot, version: resolved.version, window }))
            .get()
            .clone()
    }
}
