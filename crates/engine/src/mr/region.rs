//! Memory regions. Nothing is pinned or touched: a region is a range of addresses, checked once against the mappings.

use std::ops::Deref;
use std::sync::Arc;

use shm::{Arena, Block, KeyKind, MrEntry, key_slot, lkey_of};
use sys::{Extent, Scratch, Unpoisoned};
use verbs::limits::MAX_MESSAGE;
use verbs::{Access, KeyFault, Sge};
use wire::{Lkey, Rkey};

use super::keys::{KeyUse, RegionState};
use super::{DeviceMemory, Domain, MrTable};
use crate::error::{Error, Result};
use crate::process::Process;

/// Memory that a program gives over to requests, its peers' included.
#[derive(Clone, Copy, Debug)]
pub struct Memory(Extent);

impl Memory {
    /// # Safety
    /// Until its region is deregistered, the range may be read and written at any time, as far as the region's access
    /// flags allow. Unless it is paged on demand, it stays mapped while requests name it.
    pub unsafe fn new(address: u64, length: u64) -> Self {
        Self(Extent { address, length })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Prefetch,
    PrefetchForWrite,
    /// Maps the pages that are present, which here is always so.
    PrefetchWithoutFault,
}

pub struct Region {
    table: Arc<MrTable>,
    rkey: Rkey,
}

fn check_access(access: Access) -> Result<()> {
    let changes = access & (Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    if !changes.is_empty() && !access.contains(Access::LOCAL_WRITE) {
        Err(Error::NeedsLocalWrite(changes))
    } else if access.contains(Access::FLUSH_PERSISTENT) {
        Err(Error::Unsupported("persistent memory"))
    } else {
        Ok(())
    }
}

/// Checks a range that requests will call `start`, and describes its file to peers if they could map it.
fn check_range(process: &Process, memory: Extent, start: u64, access: Access) -> Result<Option<Block>> {
    check_access(access)?;
    if memory.length == 0 {
        return Err(Error::invalid("the length", 0, "at least 1"));
    }
    if memory.address.max(start).checked_add(memory.length).is_none() {
        return Err(Error::Rule("the range runs past the end of the address space"));
    }
    if access.contains(Access::ON_DEMAND) {
        return Ok(None);
    }
    let backing = sys::inspect_range(memory, access.contains(Access::LOCAL_WRITE)).map_err(Error::Range)?;
    let Some(backing) = backing else { return Ok(None) };
    let block = process.allocate(Arena::BACKING_BYTES)?;
    process.arena.describe_backing(&block, &backing);
    Ok(Some(block))
}

fn offset_of(block: Option<&Block>) -> u32 {
    block.map_or(0, |block| block.offset)
}

impl Region {
    /// Requests name the first byte as `start`, or as zero if the access is zero-based.
    pub fn new(domain: &Arc<Domain>, Memory(memory): Memory, start: u64, access: Access) -> Result<Self> {
        let start = if access.contains(Access::ZERO_BASED) { 0 } else { start };
        domain.context.check_works()?;
        let backing = check_range(&domain.table.process, memory, start, access)?;
        let access = if domain.table.auditor.is_some() { access | Access::CHECKED } else { access };
        Self::register(domain, KeyKind::Region, memory, start, access, backing, None)
    }

    pub fn on_device_memory(
        domain: &Arc<Domain>,
        memory: &Arc<DeviceMemory>,
        offset: u64,
        length: u64,
        access: Access,
    ) -> Result<Self> {
        check_access(access)?;
        domain.context.check_owns(&memory.context, "device memory")?;
        if !access.contains(Access::ZERO_BASED) {
            return Err(Error::Rule("a region of device memory needs IBV_ACCESS_ZERO_BASED"));
        }
        let extent = memory.span(offset, length)?.into();
        Self::register(domain, KeyKind::Region, extent, 0, access, None, Some(memory.clone()))
            .inspect(|_| memory.users.enter())
    }

    /// A region that reads as zeroes and swallows writes. It has no use for an rkey.
    pub fn null(domain: &Arc<Domain>) -> Result<Self> {
        let cell = &domain.table.null_memory;
        let scratch = match cell.get() {
            Some(scratch) => scratch,
            None => Scratch::new(2 * MAX_MESSAGE as usize)
                .map(|fresh| cell.get_or_init(|| fresh))
                .map_err(Error::system("map memory"))?,
        };
        Self::register(domain, KeyKind::Null, scratch.extent(), 0, Access::LOCAL_WRITE, None, None)
    }

    fn register(
        domain: &Arc<Domain>,
        kind: KeyKind,
        memory: Extent,
        start: u64,
        access: Access,
        mut backing: Option<Block>,
        on: Option<Arc<DeviceMemory>>,
    ) -> Result<Self> {
        let table = domain.table.clone();
        let rkey = table.keys.locked().take(domain, false, |rkey| {
            let entry = MrEntry {
                rkey,
                kind,
                domain: domain.handle,
                access,
                start,
                memory,
                backing: offset_of(backing.as_ref()),
            };
            table.process.arena.published.keys[key_slot(rkey.0)].publish(&entry);
            KeyUse::Region(RegionState { entry, backing: backing.take(), memory: on, windows: Vec::new() })
        });
        backing.into_iter().for_each(|unused| table.process.free(unused));
        Ok(Self { table, rkey: rkey? })
    }

    pub fn rkey(&self) -> Rkey {
        self.rkey
    }

    pub fn lkey(&self) -> Lkey {
        lkey_of(self.rkey)
    }

    /// Its entry and whether it is ordinary memory, once no window is bound to it.
    fn unbound_entry(&self) -> Result<(MrEntry, bool)> {
        let mut keys = self.table.keys.locked();
        let state = keys.region(key_slot(self.rkey.0)).ok_or(Error::Rule("the region's context has been closed"))?;
        let (windows, outcome) =
            (state.windows.clone(), (state.entry, state.memory.is_none() && state.entry.kind == KeyKind::Region));
        let count = windows.iter().filter(|&&slot| !self.table.process.arena.live.revoked.contains(slot)).count();
        if count != 0 {
            return Err(Error::InUse { what: "region", count, users: "bound windows" });
        }
        windows.into_iter().for_each(|window| keys.unbind(window));
        Ok(outcome)
    }

    /// Changes what is given and keeps the rest, the keys included. After a refusal the region is as it was.
    pub fn change(&self, domain: Option<&Arc<Domain>>, memory: Option<Memory>, access: Option<Access>) -> Result<()> {
        let (old, true) = self.unbound_entry()? else {
            return Err(Error::Rule("only a region of ordinary memory can be changed"));
        };
        let access = access.map_or(old.access, |access| access | old.access & Access::CHECKED);
        let (memory, start) = memory.map_or((old.memory, old.start), |Memory(memory)| (memory, memory.address));
        let start = if access.contains(Access::ZERO_BASED) { 0 } else { start };
        let mut backing = check_range(&self.table.process, memory, start, access)?;
        let handle = domain.map_or(old.domain, |domain| domain.handle);
        let entry = MrEntry { domain: handle, access, start, memory, backing: offset_of(backing.as_ref()), ..old };
        self.table.withdraw_key(self.rkey);
        if let Some(taken) = self.table.keys.locked().taken.get_mut(&key_slot(self.rkey.0))
            && let KeyUse::Region(state) = &mut taken.usage
        {
            if let Some(domain) = domain {
                domain.users.enter();
                std::mem::replace(&mut taken.domain, domain.clone()).users.leave();
            }
            state.entry = entry;
            std::mem::swap(&mut state.backing, &mut backing);
            self.table.process.arena.published.keys[key_slot(self.rkey.0)].publish(&entry);
        }
        backing.into_iter().for_each(|old| self.table.process.free(old));
        Ok(())
    }

    /// Waits for requests that are under way. Afterwards none reaches the memory.
    pub fn destroy(&self) -> Result<()> {
        self.unbound_entry()?;
        self.table.auditor.iter().for_each(|auditor| auditor.before_deregistration(self.lkey()));
        self.table.release_key(self.rkey);
        Ok(())
    }
}

/// A region that ends when it is dropped, for users of the engine that bind no windows.
pub struct OwnedRegion(Region);

impl OwnedRegion {
    pub fn new(domain: &Arc<Domain>, memory: Memory, start: u64, access: Access) -> Result<Self> {
        Region::new(domain, memory, start, access).map(Self)
    }
}

impl Deref for OwnedRegion {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.0
    }
}

impl Drop for OwnedRegion {
    fn drop(&mut self) {
        // With no window it fails only if the context has been closed, which ended the region too.
        let _ = self.0.destroy();
    }
}

impl Domain {
    /// Faults in parts of regions that are paged on demand.
    pub fn advise(&self, advice: Advice, list: &[Sge]) -> Result<()> {
        let write = advice == Advice::PrefetchForWrite;
        let needs = if write { Access::ON_DEMAND | Access::LOCAL_WRITE } else { Access::ON_DEMAND };
        list.iter().enumerate().try_for_each(|(index, sge)| {
            let (span, _) =
                self.table.process.span(sge, self.handle, needs).map_err(|fault| Error::Advice { index, fault })?;
            match advice {
                Advice::PrefetchWithoutFault => Ok(()),
                _ => sys::prefault(span.into(), write).map_err(|_| Error::Advice { index, fault: KeyFault::Unmapped }),
            }
        })
    }
}
