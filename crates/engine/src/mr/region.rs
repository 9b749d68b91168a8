//! Memory regions: their keys, from registration until they end.

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use shm::{KeyKind, MrEntry, key_slot, lkey_of};
use sys::{Scratch, Unpoisoned};
use verbs::limits::MAX_MESSAGE;
use verbs::{Access, KeyFault, Sge};
use wire::{Lkey, Rkey};

use super::checked::{Checked, Memory, check_access};
use super::keys::{KeyUse, RegionState};
use super::{DeviceMemory, Domain, MrTable};
use crate::check::Site;
use crate::error::{Error, Result};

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

impl Region {
    /// Requests name the first byte as `start`, or as zero if the access is zero-based.
    pub fn new(domain: &Arc<Domain>, memory: Memory, start: u64, access: Access) -> Result<Self> {
        domain.context.check_works()?;
        Self::register(domain, KeyKind::Region, Checked::new(&domain.table, memory, start, access, false)?, None)
    }

    /// `place` is an offset into a dma-buf, a length, and the iova by which requests name the first byte. The descriptor
    /// may then be closed.
    pub fn of_dma_buf(
        domain: &Arc<Domain>,
        file: BorrowedFd<'_>,
        place: (u64, u64, u64),
        access: Access,
    ) -> Result<Self> {
        domain.context.check_works()?;
        let checked = Checked::of_dma_buf(&domain.table, file, place, access)?;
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

    /// A region that reads as zeroes and swallows writes, a peer's too.
    pub fn null(domain: &Arc<Domain>) -> Result<Self> {
        let cell = &domain.table.null_memory;
        let scratch = match cell.get() {
            Some(scratch) => scratch,
            None => Scratch::new(2 * MAX_MESSAGE as usize)
                .map(|fresh| cell.get_or_init(|| fresh))
                .map_err(Error::system("map memory"))?,
        };
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        Self::register(domain, KeyKind::Null, Checked::own(scratch.extent(), access), None)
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

    /// Whether the processor may copy its bytes, as opposed to only the kernel or a driver.
    pub fn is_plain(&self) -> bool {
        self.table.record(self.rkey).is_some_and(|record| !record.access().intersects(Access::KIND))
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
        let is_watched = self.table.process.own.pins.locked().contains_key(&key_slot(self.rkey.0));
        let same = (Memory { extent: old.memory, is_watched, is_pinned: false }, old.start);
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
