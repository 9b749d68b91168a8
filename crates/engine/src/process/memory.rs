//! Ranges of registered memory, in this process or a peer, and copies to and from them.
//!
//! This is the one place where an address that a program registered becomes memory that we touch. Addresses come in only
//! from a key table, so no function here takes one from its caller.

use std::io;
use std::sync::atomic::Ordering::*;

use rustix::io::Errno;
use shm::{KeyUser, Resolved};
use sys::{Direction, Extent, PeerMemory, Revocable, Revoked, Span};
use verbs::{Access, KeyFault, NakReason, Sge};
use wire::Lkey;

use super::{Peer, Process, own_memory_file};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryFault {
    /// A page is missing on one side or the other.
    Unmapped,
    Ended,
    /// Only the process itself can make this copy. Nothing has moved.
    Denied,
    /// The process has withdrawn something since the request was checked. Some of the bytes may have moved.
    Revoked,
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
    /// The owner's guard from before the key was checked.
    guard: u64,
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
    extents: Extents,
    /// The flags of [`Access::KIND`] that any of them has. With `MAY_FAULT`, pages may be missing on either side of a copy.
    pub kind: Access,
    guard: u64,
}

/// Nearly every request has one, which then needs no memory of its own.
#[derive(Default)]
struct Extents {
    one: Option<Extent>,
    /// All of them, once there are several.
    many: Vec<Extent>,
}

impl Extents {
    #[inline(always)]
    fn push(&mut self, extent: Extent) {
        match self.one {
            None => self.one = Some(extent),
            Some(first) => self.many = Self::grown(std::mem::take(&mut self.many), first, extent),
        }
    }

    #[inline(never)]
    fn grown(mut many: Vec<Extent>, first: Extent, next: Extent) -> Vec<Extent> {
        many.extend([first, next].into_iter().skip(usize::from(!many.is_empty())));
        many
    }
}

impl std::ops::Deref for Extents {
    type Target = [Extent];

    #[inline(always)]
    fn deref(&self) -> &[Extent] {
        if self.many.is_empty() { self.one.as_slice() } else { &self.many }
    }
}

impl<'a> From<Range<'a>> for Ranges<'a> {
    #[inline(always)]
    fn from(range: Range<'a>) -> Self {
        let mut ranges = Self::new(range.owner);
        ranges.push(range);
        ranges
    }
}

impl<'a> Ranges<'a> {
    #[inline(always)]
    pub fn new(owner: &'a Peer) -> Self {
        Self { owner, extents: Extents::default(), kind: Access::empty(), guard: 0 }
    }

    /// Spans of this process, which are of this kind.
    pub(super) fn of_spans(process: &'a Process, spans: &[Span<'_>], kind: Access) -> Self {
        Self { kind, ..Self::for_kernel(process, spans.iter().map(|&span| span.into())) }
    }

    /// Registered ranges of this process, for the kernel to copy.
    pub(super) fn for_kernel(process: &'a Process, extents: impl IntoIterator<Item = Extent>) -> Self {
        let mut ranges = Self { kind: Access::MAY_FAULT, ..Self::new(&process.own) };
        extents.into_iter().for_each(|extent| ranges.extents.push(extent));
        ranges
    }

    /// Whether they are another process's, and out of the kernel's reach. Only it knows which pages a region has lost.
    #[inline(always)]
    pub fn need_owner(&self) -> bool {
        self.kind.intersects(Access::LOST_PAGES | Access::OWNER_ONLY) && !self.owner.is_own()
    }

    #[inline(always)]
    fn push(&mut self, range: Range<'_>) {
        self.guard = if self.extents.is_empty() { range.guard } else { self.guard };
        self.extents.push(range.extent);
        self.kind |= range.entry.access & Access::KIND;
    }

    /// Adds where the `length` bytes go that start `skip` bytes into a receive's scatter list. Returns the last key used.
    #[inline(always)]
    pub fn scatter(
        &mut self,
        domain: u32,
        list: impl Iterator<Item = Sge>,
        skip: u32,
        length: u32,
    ) -> Result<Lkey, NakReason> {
        let (owner, user) = (self.owner, KeyUser { domain, responder: None });
        let (mut to_skip, mut left, mut room, mut lkey) = (skip, length, 0_u32, Lkey::default());
        for sge in list {
            let skipped = sge.length.min(to_skip);
            let used = (sge.length - skipped).min(left);
            (to_skip, left, room) = (to_skip - skipped, left - used, room.saturating_add(sge.length));
            if used != 0 {
                let address = sge.address.wrapping_add(skipped.into());
                let range = owner.resolve(sge.lkey.0, user, address, used, Access::LOCAL_WRITE);
                self.push(range.map_err(|fault| NakReason::ReceiveKey(sge.lkey, fault))?);
                lkey = sge.lkey;
            }
        }
        if left == 0 { Ok(lkey) } else { Err(NakReason::TooLong { length: skip.saturating_add(length), room }) }
    }

    #[inline(always)]
    pub fn extents(&self) -> impl Iterator<Item = Extent> + Clone {
        self.extents.iter().copied()
    }

    /// Their bytes. They must be this process's.
    #[inline(always)]
    pub fn own_spans(&self) -> impl Iterator<Item = Span<'static>> {
        assert!(self.owner.is_own(), "another process's addresses were taken for ours");
        self.extents().map(own_span)
    }

    /// Writes ranges of this process that do not fault.
    #[inline(always)]
    pub fn fill_own(&self, stores: Revocable<'_>, from: &[Span<'_>]) -> Result<(), Revoked> {
        match (self.extents.len(), self.own_spans().next()) {
            (1, Some(only)) => stores.copy(from, &[only]),
            _ => stores.copy(from, &Vec::from_iter(self.own_spans())),
        }
    }

    /// [`Direction::ToPeer`] writes the ranges.
    #[inline(always)]
    pub fn transfer(&self, process: &Process, direction: Direction, local: &[Span<'_>]) -> Result<(), MemoryFault> {
        match (&self.extents[..], direction) {
            ([], _) => {}
            _ if self.kind.contains(Access::MAY_FAULT) || !self.owner.is_own() => {
                return self.transfer_indirectly(process, direction, local);
            }
            (&[only], Direction::ToPeer) => sys::copy(local, &[own_span(only)]),
            (&[only], Direction::FromPeer) => sys::copy(&[own_span(only)], local),
            (_, Direction::ToPeer) => sys::copy(local, &self.extents().map(own_span).collect::<Vec<_>>()),
            (_, Direction::FromPeer) => sys::copy(&self.extents().map(own_span).collect::<Vec<_>>(), local),
        }
        Ok(())
    }

    /// As [`Self::transfer`], for ranges of this process.
    #[inline(always)]
    pub fn copy_own(&self, process: &Process, direction: Direction, other: Span<'_>) -> Result<(), KeyFault> {
        self.transfer(process, direction, &[other]).map_err(|_| KeyFault::Unmapped)
    }

    /// Has the kernel or the GPU's driver make the copy.
    #[inline(never)]
    fn transfer_indirectly(
        &self,
        process: &Process,
        direction: Direction,
        local: &[Span<'_>],
    ) -> Result<(), MemoryFault> {
        let (owner, guard) = (self.owner, (!self.owner.is_own()).then_some(self.guard));
        if self.need_owner() {
            return Err(MemoryFault::Denied);
        } else if self.kind.contains(Access::ON_GPU) {
            // SAFETY: the ranges are registered, and this process's.
            return unsafe { super::gpu::transfer(process, &self.extents, direction, local) };
        } else if let Some(memory) = owner.usable_cross_memory().filter(|_| !self.kind.contains(Access::PROTECTED)) {
            // SAFETY: the ranges are registered.
            let outcome = unsafe { memory.transfer(guard, direction, local, &self.extents) };
            match outcome.map_err(|error| owner.classify(&error, self.guard)) {
                Err(MemoryFault::Denied) => owner.cross_memory_denied.store(true, Relaxed),
                Err(MemoryFault::Unmapped)
                    if self.kind.contains(Access::UNWATCHED) && owner.memory_file(process).is_some() => {}
                outcome => return outcome,
            }
        }
        let missing = || if owner.is_alive() { MemoryFault::Denied } else { MemoryFault::Ended };
        let file = owner.memory_file(process).ok_or_else(missing)?;
        if let Some(guard) = guard {
            // From here on the owner waits for us, instead of revoking.
            owner.arena.live.unguarded.insert(process.id.number());
            (owner.arena.published.guard.load(SeqCst) == guard).then_some(()).ok_or(MemoryFault::Revoked)?;
        }
        // SAFETY: as above.
        unsafe { file.transfer(None, direction, local, &self.extents) }
            .map_err(|error| owner.classify(&error, self.guard))
    }
}

impl Process {
    /// The bytes of any scatter entry, and their flags of [`Access::KIND`].
    #[inline(always)]
    pub fn span(&self, sge: &Sge, domain: u32, needs: Access) -> Result<(Span<'static>, Access), KeyFault> {
        let user = KeyUser { domain, responder: None };
        let resolved = self.own.resolve(sge.lkey.0, user, sge.address, sge.length, needs)?;
        Ok((own_span(resolved.extent), resolved.entry.access & Access::KIND))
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
        let guard = self.arena.published.guard.load(SeqCst);
        let resolved = self.arena.resolve(key, user, address, length.into(), needs)?;
        let mut range = Range { owner: self, resolved, guard };
        if resolved.entry.access.intersects(Access::LOST_PAGES | Access::ON_GPU) && self.is_own() {
            range.resolved.entry.access =
                self.access_if_whole(resolved.entry.region_slot(), resolved.entry.access, resolved.extent)?;
        }
        Ok(range)
    }

    /// Whether this process can copy to its memory, as far as it knows.
    pub fn is_reachable(&self, process: &Process) -> bool {
        self.is_own() || self.usable_cross_memory().is_some() || self.memory_file(process).is_some()
    }

    /// Makes the store of an atomic that it had checked and counted, in a turn that we have revoked since.
    #[cold]
    pub fn finish_atomic(&self, process: &Process, address: u64, value: u64) {
        let mut word = Ranges { guard: self.arena.published.guard.load(SeqCst), ..Ranges::new(self) };
        word.extents.push(Extent { address, length: 8 });
        if !self.is_own() {
            let _ = word.transfer(process, Direction::ToPeer, &[Span::source(&value.to_ne_bytes())]);
        }
    }

    #[cold]
    fn classify(&self, error: &io::Error, guard: u64) -> MemoryFault {
        match Errno::from_io_error(error) {
            _ if !self.is_alive() => MemoryFault::Ended,
            Some(Errno::STALE) if self.arena.published.guard.load(SeqCst) != guard => MemoryFault::Revoked,
            Some(Errno::FAULT | Errno::NOMEM) => MemoryFault::Unmapped,
            // Cross-memory attach also says ESRCH of a process whose first thread has ended.
            Some(Errno::SRCH) if self.usable_cross_memory().is_none() => MemoryFault::Ended,
            _ => MemoryFault::Denied,
        }
    }

    /// Its `/proc/PID/mem`, which the agent gives only to a process that it has connected a queue pair to, or
    /// shares an XRC domain with.
    fn memory_file(&self, process: &Process) -> Option<&PeerMemory> {
        // While the peer lives, its number is not another's.
        let ask = || process.agent().ok()?.peer_credentials(self.id.number()).ok()??.memory.filter(|_| self.is_alive());
        let fetch = || if self.is_own() { own_memory_file() } else { ask() }.map(|file| PeerMemory::File(file.into()));
        let may_ask = self.is_own() || self.shares_xrc_domain.load(Relaxed) || self.is_connected_to(process);
        may_ask.then(|| self.memory_file.get_or_init(fetch).as_ref())?
    }
}
