//! Memory regions. No page is touched: a region is a range of addresses, checked once against the mappings, whose pages
//! are then followed (`sys::pins`).

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shm::{Arena, Block, KeyKind, MrEntry, key_slot, lkey_of};
use sys::cuda::Blocks;
use sys::pins::Pin;
use sys::{Extent, FileWindow, Inspection, RangeFault, Scratch, Unpoisoned};
use verbs::limits::{MAX_MESSAGE, OnDemand};
use verbs::{Access, KeyFault, Sge};
use wire::{Lkey, Rkey};

use super::dma_buf::Attachment;
use super::keys::{KeyUse, RegionState};
use super::locked::LockedPages;
use super::{DeviceMemory, Domain, MrTable};
use crate::check::Site;
use crate::error::{Error, Result};

/// Memory that a program gives over to requests, its peers' included.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    extent: Extent,
    is_watched: bool,
}

impl Memory {
    /// # Safety
    /// Until its region is deregistered, the range may be read and written at any time, as far as the region's access
    /// flags allow. Unless it is paged on demand or [`Self::unwatched`], its pages stay while requests name it, or
    /// [`sys::pins`] is told first.
    pub unsafe fn new(address: u64, length: u64) -> Self {
        Self { extent: Extent { address, length }, is_watched: true }
    }

    /// Its pages may go unseen, so only the kernel will touch them.
    pub fn unwatched(self) -> Self {
        Self { is_watched: false, ..self }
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

/// A range that may be registered.
struct Checked {
    memory: Extent,
    start: u64,
    access: Access,
    /// The description of its file, if peers could map that.
    backing: Option<Block>,
    /// Present if its pages are to be followed, and says whether they are shared.
    is_shared: Option<bool>,
    locked: LockedPages,
    gpu_blocks: Option<Arc<Blocks>>,
    mapping: Option<FileWindow>,
}

impl Checked {
    /// Memory of our own, which stays.
    fn own(memory: Extent, access: Access) -> Self {
        let (backing, is_shared, locked, gpu_blocks, mapping) = Default::default();
        Self { memory, start: 0, access, backing, is_shared, locked, gpu_blocks, mapping }
    }

    /// `None` unless the memory is a GPU driver's, given what its mappings say.
    fn of_gpu(
        Memory { extent: memory, is_watched }: Memory,
        access: Access,
        found: &Result<Inspection, RangeFault>,
    ) -> Result<Option<Self>> {
        if matches!(found, Ok(Inspection { is_of_gpu: false, .. })) {
            return Ok(None);
        }
        match Blocks::find(memory).map_err(Error::Gpu)? {
            Some(blocks) if blocks.is_host && found.is_ok() && is_watched => {
                Ok(Some(Self { is_shared: Some(true), ..Self::own(memory, access | Access::OWNER_ONLY) }))
            }
            Some(blocks) => {
                let access = access | Access::MAY_FAULT | Access::OWNER_ONLY | Access::ON_GPU;
                Ok(Some(Self { gpu_blocks: Some(Arc::new(blocks)), ..Self::own(memory, access) }))
            }
            None if found.is_ok() => Err(Error::OtherGpu),
            None => Ok(None),
        }
    }

    /// Requests will call its first byte `start`. It `is_counted` if its pages count as locked already.
    fn new(
        table: &MrTable,
        whole @ Memory { extent: memory, is_watched }: Memory,
        start: u64,
        access: Access,
        is_counted: bool,
    ) -> Result<Self> {
        check_access(access)?;
        let (start, settings) = (if access.contains(Access::ZERO_BASED) { 0 } else { start }, &table.process.settings);
        // As in Linux, a region that may get windows counts as writable.
        let writes = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        if memory.length == 0 {
            return Err(Error::invalid("the length", 0, "at least 1"));
        } else if memory.address.max(start).checked_add(memory.length).is_none() {
            return Err(Error::Rule("the range runs past the end of the address space"));
        } else if access.contains(Access::ON_DEMAND) {
            settings.require(settings.limits.on_demand != OnDemand::None, "on-demand paging")?;
            settings.require(
                settings.limits.on_demand == OnDemand::Implicit || memory.length != u64::MAX,
                "implicit on-demand paging",
            )?;
            if !is_watched {
                return Ok(Self { start, ..Self::own(memory, access | Access::MAY_FAULT) });
            }
        }
        let found = table.mappings.inspect(memory, writes);
        if let Some(on_gpu) = Self::of_gpu(whole, access, &found)? {
            return Ok(Self { start, ..on_gpu });
        } else if access.contains(Access::ON_DEMAND) {
            // While all of it stays mapped, the processor pages it in as well as the kernel would.
            let is_followed = table.auditor.is_none();
            let is_shared = found.ok().filter(|found| is_followed && !found.may_shrink).map(|found| found.is_shared);
            let access = if is_shared.is_some() { access } else { access | Access::MAY_FAULT };
            return Ok(Self { start, is_shared, ..Self::own(memory, access) });
        }
        Error::at_most("the length", memory.length, settings.limits.mr_size, "max_mr_size")
            .map_err(|error| settings.blame_card(error))?;
        let locked = if is_counted { LockedPages::default() } else { LockedPages::new(settings, memory)? };
        let found = found.map_err(Error::Range)?;
        let may_fault = found.may_shrink || !is_watched || table.auditor.is_some();
        let describe = |backing| {
            table
                .process
                .allocate(Arena::BACKING_BYTES)
                .inspect(|block| table.process.arena.describe_backing(block, &backing))
        };
        let (access, backing) =
            (if may_fault { access | Access::MAY_FAULT } else { access }, found.backing.map(describe).transpose()?);
        Ok(Self { start, backing, is_shared: Some(found.is_shared), locked, ..Self::own(memory, access) })
    }

    fn publish(&self, table: &MrTable, rkey: Rkey, kind: KeyKind, domain: u32) -> MrEntry {
        let (&Self { memory, start, access, .. }, own) = (self, &table.process.own);
        let entry = MrEntry {
            rkey,
            kind,
            domain,
            access,
            start,
            memory,
            backing: self.backing.as_ref().map_or(0, |block| block.offset),
        };
        if let Some(blocks) = &self.gpu_blocks {
            own.gpu_blocks.locked().insert(key_slot(rkey.0), blocks.clone());
            own.arena.published.has_gpu_memory.store(1, Relaxed);
        }
        table.record(rkey).iter().for_each(|record| record.publish(&entry));
        let pin = self.is_shared.map(|is_shared| Pin::new(memory, is_shared, own.clone(), rkey.0));
        own.pins.locked().extend(pin.map(|pin| (key_slot(rkey.0), pin)));
        entry
    }
}

impl Region {
    /// Requests name the first byte as `start`, or as zero if the access is zero-based.
    pub fn new(domain: &Arc<Domain>, memory: Memory, start: u64, access: Access) -> Result<Self> {
        domain.context.check_works()?;
        Self::register(domain, KeyKind::Region, Checked::new(&domain.table, memory, start, access, false)?, None)
    }

    /// `length` bytes of a dma-buf from `offset` on, whose first requests name as `iova`. The descriptor may then be closed.
    pub fn of_dma_buf(
        domain: &Arc<Domain>,
        file: BorrowedFd<'_>,
        (offset, length, iova): (u64, u64, u64),
        access: Access,
    ) -> Result<Self> {
        domain.context.check_works()?;
        check_access(access)?;
        let checked = |address, access| {
            let memory = Memory { extent: Extent { address, length }, is_watched: true };
            Checked::new(&domain.table, memory, iova, access - Access::ON_DEMAND, true)
        };
        let writes = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        let checked = match Attachment::new(file, (offset, length, iova), writes)? {
            Attachment::AtIova => checked(iova, access)?,
            Attachment::Mapped { window, is_file: true } => {
                let checked = checked(window.address(), access)?;
                Checked { mapping: Some(window), ..checked }
            }
            Attachment::Mapped { window, is_file: false } => {
                let own = Checked::own(Extent { address: window.address(), length }, access | Access::OWNER_ONLY);
                Checked { start: iova, mapping: Some(window), ..own }
            }
        };
        Self::register(domain, KeyKind::Region, checked, None)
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
        Self::register(domain, KeyKind::Region, Checked::own(extent, access), Some(memory.clone()))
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
        Self::register(domain, KeyKind::Null, Checked::own(scratch.extent(), Access::LOCAL_WRITE), None)
    }

    fn register(
        domain: &Arc<Domain>,
        kind: KeyKind,
        mut checked: Checked,
        on: Option<Arc<DeviceMemory>>,
    ) -> Result<Self> {
        let (table, site) = (domain.table.clone(), domain.table.auditor.as_ref().map(|_| Arc::new(Site::here())));
        let rkey = table.keys.locked().take(domain, false, |rkey| {
            let entry = checked.publish(&table, rkey, kind, domain.handle);
            KeyUse::Region(RegionState {
                entry,
                backing: checked.backing.take(),
                locked: std::mem::take(&mut checked.locked),
                site,
                memory: on,
                mapping: checked.mapping.take(),
                windows: Vec::new(),
            })
        });
        checked.backing.into_iter().for_each(|unused| table.process.free(unused));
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
        let (windows, outcome) = (
            state.windows.clone(),
            (state.entry, state.memory.is_none() && state.mapping.is_none() && state.entry.kind == KeyKind::Region),
        );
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
        let was_watched =
            self.table.record(self.rkey).is_some_and(|record| !record.access().contains(Access::MAY_FAULT));
        let same = (Memory { extent: old.memory, is_watched: was_watched }, old.start);
        let is_same = memory.is_none();
        let (memory, start) = memory.map_or(same, |memory| (memory, memory.extent.address));
        let mut checked =
            Checked::new(&self.table, memory, start, access.unwrap_or(old.access - Access::KIND), is_same)?;
        self.table.withdraw_key(self.rkey);
        self.table.forget_pages(self.rkey);
        if let Some(taken) = self.table.keys.locked().taken.get_mut(&key_slot(self.rkey.0))
            && let KeyUse::Region(state) = &mut taken.usage
        {
            if let Some(domain) = domain {
                domain.users.enter();
                std::mem::replace(&mut taken.domain, domain.clone()).users.leave();
            }
            state.entry = checked.publish(&self.table, self.rkey, old.kind, taken.domain.handle);
            std::mem::swap(&mut state.backing, &mut checked.backing);
            if !is_same {
                std::mem::swap(&mut state.locked, &mut checked.locked);
            }
        }
        checked.backing.into_iter().for_each(|old| self.table.process.free(old));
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
                _ => sys::prefault(span, write).map_err(|_| Error::Advice { index, fault: KeyFault::Unmapped }),
            }
        })
    }
}
