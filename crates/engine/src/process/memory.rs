//! Ranges of registered memory, in this process or a peer, and copies to and from them.
//!
//! This is the one place where an address that a program registered becomes memory that we touch. Addresses come in only
//! from a key table, so no function here takes one from its caller.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use shm::{KeyUser, Receive, Receives, Resolved};
use smallvec::SmallVec;
use sys::{Direction, Extent, PeerMemory, Span};
use verbs::{Access, KeyFault, NakReason, Sge};

use super::{Peer, Process, own_memory_file, parallel_copy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryFault {
    /// A page is missing on one side or the other.
    Unmapped,
    Ended,
    Denied,
}

#[inline(always)]
fn own_span(extent: Extent) -> Span<'static> {
    // SAFETY: the extent is from this process's key table, which peers cannot write and which only `Region` fills, with
    // what `Memory::new` vouches for. A message is at most 2 GiB, and deregistration waits for requests under way.
    unsafe { Span::new(extent.address as usize, extent.length as usize) }
}

/// What one key has opened.
#[derive(Clone, Copy)]
pub struct Range<'a> {
    owner: &'a Peer,
    resolved: Resolved,
}

impl std::ops::Deref for Range<'_> {
    type Target = Resolved;

    #[inline(always)]
    fn deref(&self) -> &Resolved {
        &self.resolved
    }
}

/// What one or more keys of a process have opened.
pub struct Ranges<'a> {
    owner: &'a Peer,
    extents: SmallVec<[Extent; 2]>,
    /// Pages may be missing on either side of a copy, so only the kernel may make it.
    pub on_demand: bool,
}

impl<'a> Ranges<'a> {
    #[inline(always)]
    pub fn new(owner: &'a Peer, range: Option<Range<'_>>) -> Self {
        let mut ranges = Self { owner, extents: SmallVec::new(), on_demand: false };
        range.into_iter().for_each(|range| ranges.push(range));
        ranges
    }

    /// Spans of this process, for the kernel to copy.
    pub(super) fn of_spans(process: &'a Process, spans: &[Span<'_>]) -> Self {
        Self { owner: &process.own, extents: spans.iter().map(|&span| span.into()).collect(), on_demand: true }
    }

    #[inline(always)]
    pub fn push(&mut self, range: Range<'_>) {
        assert!(std::ptr::eq(self.owner, range.owner), "ranges of two processes were mixed");
        self.extents.push(range.extent);
        self.on_demand |= range.is_on_demand();
    }

    #[inline(always)]
    pub fn extents(&self) -> impl Iterator<Item = Extent> + Clone {
        self.extents.iter().copied()
    }

    /// [`Direction::ToPeer`] writes the ranges.
    #[inline]
    pub fn transfer(&self, process: &Process, direction: Direction, local: &[Span<'_>]) -> Result<(), MemoryFault> {
        self.owner.transfer(process, direction, local, &self.extents, self.on_demand)
    }

    /// As [`Self::transfer`], for ranges of this process. Deferred messages that overlap them are placed first.
    #[inline]
    pub fn copy_own(&self, process: &Process, direction: Direction, other: Span<'_>) -> Result<(), KeyFault> {
        if !self.owner.settle(process, self.extents()) {
            process.settle_all();
        }
        self.transfer(process, direction, &[other]).map_err(|_| KeyFault::Unmapped)
    }
}

impl Process {
    /// The bytes of a scatter entry that lies in an ordinary region.
    #[inline(always)]
    pub fn plain_span(&self, sge: &Sge, domain: u32, write: bool) -> Option<Span<'static>> {
        self.arena.plain(sge, domain, write).map(own_span)
    }

    /// Where `length` bytes go, if they all fit a receive's first scatter entry and that lies in an ordinary region.
    #[inline(always)]
    pub fn plain_buffer(&self, receives: &Receives<'_>, receive: &Receive<'_>, length: u32) -> Option<Span<'static>> {
        self.plain_span(&receive.first(length)?, receives.domain, true)
    }

    /// The bytes of any scatter entry, and whether they are paged on demand.
    #[inline(always)]
    pub fn span(&self, sge: &Sge, domain: u32, needs: Access) -> Result<(Span<'static>, bool), KeyFault> {
        let user = KeyUser { domain, responder: None };
        let resolved = self.arena.resolve(sge.lkey.0, user, sge.address, sge.length.into(), needs)?;
        Ok((own_span(resolved.extent), resolved.is_on_demand()))
    }
}

impl Peer {
    #[inline(always)]
    pub fn resolve(
        &self,
        key: u32,
        user: KeyUser,
        address: u64,
        length: u32,
        needs: Access,
    ) -> Result<Range<'_>, KeyFault> {
        Ok(Range { owner: self, resolved: self.arena.resolve(key, user, address, length.into(), needs)? })
    }

    /// Where the `length` bytes go that start `skip` bytes into a receive's scatter list.
    #[inline(always)]
    pub fn scatter(
        &self,
        domain: u32,
        list: impl Iterator<Item = Sge>,
        skip: u32,
        length: u32,
    ) -> Result<Ranges<'_>, NakReason> {
        let (mut ranges, user) = (Ranges::new(self, None), KeyUser { domain, responder: None });
        let (mut to_skip, mut left, mut room) = (skip, length, 0_u32);
        for sge in list {
            let skipped = sge.length.min(to_skip);
            let used = (sge.length - skipped).min(left);
            (to_skip, left, room) = (to_skip - skipped, left - used, room.saturating_add(sge.length));
            if used != 0 {
                let address = sge.address.wrapping_add(skipped.into());
                let range = self.resolve(sge.lkey.0, user, address, used, Access::LOCAL_WRITE);
                ranges.push(range.map_err(|fault| NakReason::ReceiveKey(sge.lkey, fault))?);
            }
        }
        if left == 0 { Ok(ranges) } else { Err(NakReason::TooLong { length: skip.saturating_add(length), room }) }
    }

    /// Copies between our memory and ranges that the peer's keys resolved to. `on_demand` if either side may lack pages.
    #[inline]
    fn transfer(
        &self,
        process: &Process,
        direction: Direction,
        local: &[Span<'_>],
        remote: &[Extent],
        on_demand: bool,
    ) -> Result<(), MemoryFault> {
        if self.is_own() && !on_demand {
            let own: SmallVec<[_; 2]> = remote.iter().copied().map(own_span).collect();
            match direction {
                Direction::ToPeer => sys::copy(local, &own),
                Direction::FromPeer => sys::copy(&own, local),
            }
            return Ok(());
        }
        if let Some(memory) = self.usable_cross_memory() {
            let outcome = match (local, remote) {
                (&[span], &[extent]) if span.len() >= parallel_copy::WORTH_SHARING && !self.is_own() => {
                    self.transfer_together(process, memory, direction, (span, extent))
                }
                // SAFETY: the ranges are registered.
                _ => unsafe { memory.transfer(direction, local, remote) },
            };
            match outcome.map_err(|error| self.classify(&error)) {
                Err(MemoryFault::Denied) => self.cross_memory_denied.store(true, Relaxed),
                outcome => return outcome,
            }
        }
        let file =
            self.memory_file.get_or_init(|| self.fetch_memory_file(process).map(|file| PeerMemory::File(file.into())));
        let missing = if self.is_alive() { MemoryFault::Denied } else { MemoryFault::Ended };
        // SAFETY: as above.
        unsafe { file.as_ref().ok_or(missing)?.transfer(direction, local, remote) }
            .map_err(|error| self.classify(&error))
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
    fn fetch_memory_file(&self, process: &Process) -> Option<OwnedFd> {
        if self.is_own() {
            return own_memory_file();
        }
        // While the peer lives, its number is not another's.
        process.agent().ok()?.peer_credentials(self.id.number()).ok()??.memory.filter(|_| self.is_alive())
    }
}
