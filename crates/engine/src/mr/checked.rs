//! What may be registered, and how its memory will be reached. A range is checked once against the mappings, and its pages
//! are then followed (`sys::pins`).

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shm::{Arena, Block, KeyKind, MrEntry, key_slot};
use sys::cuda::Blocks;
use sys::pins::{Label, Pin};
use sys::{Extent, FileWindow, Inspection, Unpoisoned};
use verbs::Access;
use verbs::limits::OnDemand;
use wire::Rkey;

use super::MrTable;
use super::dma_buf::Attachment;
use super::locked::LockedPages;
use crate::error::{Error, Result};

/// Memory that a program gives over to requests, its peers' included.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub(super) extent: Extent,
    pub(super) is_watched: bool,
    pub(super) is_pinned: bool,
}

impl Memory {
    /// # Safety
    /// Until its region is deregistered, the range may be read and written at any time, as far as the region's access
    /// flags allow. Unless it is paged on demand or [`Self::unwatched`], its pages stay while requests name it, or go
    /// under a hold of [`sys::pins`].
    pub unsafe fn new(address: u64, length: u64) -> Self {
        Self { extent: Extent { address, length }, is_watched: true, is_pinned: false }
    }

    /// Its pages may go unseen, so only the kernel will touch them.
    pub fn unwatched(self) -> Self {
        Self { is_watched: false, ..self }
    }

    /// Registering it will do what Linux's pin does: fault its pages in, and fail where they cannot be had.
    pub fn pinned(self) -> Self {
        Self { is_pinned: true, ..self }
    }
}

pub(super) fn check_access(access: Access) -> Result<()> {
    let changes = access & (Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    if !changes.is_empty() && !access.contains(Access::LOCAL_WRITE) {
        Err(Error::NeedsLocalWrite(changes))
    } else if access.contains(Access::FLUSH_PERSISTENT) {
        Err(Error::Unsupported("persistent memory"))
    } else {
        Ok(())
    }
}

/// As in Linux, a region that may get windows counts as writable.
fn writes(access: Access) -> bool {
    access.intersects(Access::LOCAL_WRITE | Access::MW_BIND)
}

/// A range that may be registered.
pub(super) struct Checked {
    memory: Extent,
    start: u64,
    access: Access,
    /// The description of its file, if peers could map that.
    pub backing: Option<Block>,
    /// Present if its pages are to be followed.
    followed: Option<Inspection>,
    pub locked: LockedPages,
    gpu_blocks: Option<Arc<Blocks>>,
    pub mapping: Option<FileWindow>,
}

impl Checked {
    /// Memory of our own, which stays.
    pub fn own(memory: Extent, access: Access) -> Self {
        let (backing, followed, locked, gpu_blocks, mapping) = Default::default();
        Self { memory, start: 0, access, backing, followed, locked, gpu_blocks, mapping }
    }

    /// The checks that every kind of memory passes. Requests will call its first byte `start`.
    fn named(table: &MrTable, memory: Extent, start: u64, access: Access) -> Result<Self> {
        check_access(access)?;
        let (start, settings) = (if access.contains(Access::ZERO_BASED) { 0 } else { start }, &table.process.settings);
        // Linux refuses a range that touches no page, and counts an empty one as touching the page that it lies in.
        if memory.length == 0 && memory.address.is_multiple_of(sys::page_size() as u64) {
            return Err(Error::invalid("the length", 0, "at least 1 for a region that starts a page"));
        } else if memory.address.max(start).checked_add(memory.length).is_none() {
            return Err(Error::Rule("the range runs past the end of the address space"));
        } else if access.contains(Access::ON_DEMAND) {
            settings.require(settings.limits.on_demand != OnDemand::None, "on-demand paging")?;
            settings.require(
                settings.limits.on_demand == OnDemand::Implicit || memory.length != u64::MAX,
                "implicit on-demand paging",
            )?;
        } else {
            Error::at_most("the length", memory.length, settings.limits.mr_size, "max_mr_size")
                .map_err(|error| settings.blame_card(error))?;
        }
        Ok(Self { start, ..Self::own(memory, access) })
    }

    fn with(self, kind: Access) -> Self {
        Self { access: self.access | kind, ..self }
    }

    fn on_gpu(self, blocks: Blocks) -> Self {
        Self {
            gpu_blocks: Some(Arc::new(blocks)),
            ..self.with(Access::MAY_FAULT | Access::OWNER_ONLY | Access::ON_GPU)
        }
    }

    /// It `is_counted` if its pages count as locked already.
    pub fn new(table: &MrTable, memory: Memory, start: u64, access: Access, is_counted: bool) -> Result<Self> {
        let (Memory { extent, is_watched, is_pinned }, settings) = (memory, &table.process.settings);
        let (named, is_on_demand) = (Self::named(table, extent, start, access)?, access.contains(Access::ON_DEMAND));
        if is_on_demand && !is_watched || extent.length == 0 {
            return Ok(named.with(Access::MAY_FAULT));
        }
        let found = sys::with_enough_stack(|| table.mappings.inspect(extent, writes(access)));
        if !matches!(found, Ok(Inspection { is_of_gpu: false, .. })) {
            match Blocks::find(extent).map_err(Error::Gpu)? {
                Some(blocks) if blocks.is_host && found.is_ok() && is_watched => {
                    return Ok(Self { followed: found.ok(), ..named.with(Access::OWNER_ONLY) });
                }
                Some(blocks) => return Ok(named.on_gpu(blocks)),
                None if found.is_ok() => return Err(Error::OtherGpu),
                None => {}
            }
        }
        let is_plain = |found: &Inspection| is_watched && !found.may_shrink && table.auditor.is_none();
        if is_on_demand {
            // While all of it stays mapped, the processor pages it in as well as the kernel would.
            return Ok(match found.ok().filter(is_plain) {
                None => named.with(Access::MAY_FAULT),
                followed => Self { followed, ..named },
            });
        }
        let locked = if is_counted { LockedPages::default() } else { LockedPages::new(settings, extent)? };
        let mut found = found.map_err(Error::Range)?;
        if is_pinned {
            if let (Some(file), Some(_)) = (found.on_disk.take(), &settings.card) {
                return Err(Error::FileOnDisk(file));
            }
            sys::fault_in(extent, writes(access)).map_err(Error::Range)?;
        }
        let describe = |backing| {
            let block = table.process.allocate(Arena::BACKING_BYTES);
            block.inspect(|block| table.process.arena.describe_backing(block, &backing))
        };
        let named = if is_plain(&found) { named } else { named.with(Access::MAY_FAULT) };
        let named = if is_watched { named } else { named.with(Access::UNWATCHED) };
        let backing = found.backing.take().map(describe).transpose()?;
        Ok(Self { backing, followed: is_watched.then_some(found), locked, ..named })
    }

    pub fn of_dma_buf(
        table: &MrTable,
        file: BorrowedFd<'_>,
        place @ (_, length, iova): (u64, u64, u64),
        access: Access,
    ) -> Result<Self> {
        check_access(access)?;
        let (access, at) = (access - Access::ON_DEMAND, |address| Extent { address, length });
        match Attachment::new(file, place, writes(access))? {
            Attachment::AtIova(blocks) => Ok(Self::named(table, at(iova), iova, access)?.on_gpu(blocks)),
            Attachment::Mapped { window, is_file } => {
                let memory = Memory { extent: at(window.address()), is_watched: true, is_pinned: false };
                let checked = match is_file {
                    true => Self::new(table, memory, iova, access, true)?,
                    false => Self::named(table, memory.extent, iova, access)?.with(Access::OWNER_ONLY),
                };
                Ok(Self { mapping: Some(window), ..checked })
            }
        }
    }

    pub fn publish(&mut self, table: &MrTable, rkey: Rkey, kind: KeyKind, domain: u32) -> MrEntry {
        let (&Self { memory, start, access, .. }, own) = (&*self, &table.process.own);
        let backing = self.backing.as_ref().map_or(0, |block| block.offset);
        let entry = MrEntry { rkey, kind, domain, access, start, memory, backing };
        if let Some(blocks) = self.gpu_blocks.take() {
            own.gpu_blocks.locked().insert(key_slot(rkey.0), blocks);
            own.arena.published.has_gpu_memory.store(1, Relaxed);
        }
        table.record(rkey).iter().for_each(|record| record.publish(&entry));
        if let Some(found) = self.followed.take() {
            let (uses, label) =
                ((writes(access), access.contains(Access::ON_DEMAND)), Label { key: rkey.0, access: access.bits() });
            let pin = Arc::new(Pin::new((memory, found), uses, own.clone(), label));
            own.pins.locked().insert(key_slot(rkey.0), pin);
        }
        entry
    }
}
