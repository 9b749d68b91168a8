//! Memory regions. RMA reaches them through the engine's rkeys, and atomics through the domain's own list. A key that
//! the program chose is not an rkey, so the initiator first looks it up in that list (see `one_sided`).

use engine::{Access, OwnedRegion};

use crate::flags::*;
use crate::frame::Extent;
use crate::limits::MAX_REGIONS;
use crate::memory::Buffer;
use crate::{Counter, Domain, Error, Result, Terms};

/// What the `mr_mode` of a domain comes to.
#[derive(Clone, Copy)]
pub(crate) struct RegionMode {
    pub chooses_keys: bool,
    uses_virtual_addresses: bool,
    is_allocated: bool,
    /// The terms had RMA or atomics. Otherwise their mode says nothing of remote access, and the first endpoint that has
    /// either settles it.
    pub is_settled: bool,
}

impl RegionMode {
    pub fn of(terms: &Terms) -> Self {
        let has = |bit| terms.mr_mode & (MR_BASIC | bit) != 0;
        Self {
            chooses_keys: has(MR_PROV_KEY),
            uses_virtual_addresses: has(MR_VIRT_ADDR),
            is_allocated: has(MR_ALLOCATED),
            is_settled: terms.caps & (RMA | ATOMIC) != 0,
        }
    }
}

/// The memory and the access that a key allows.
pub(crate) struct RegionEntry {
    buffer: Buffer,
    /// The address by which peers name the first byte.
    start: u64,
    access: u64,
    pub region: OwnedRegion,
    /// The counter of remote writes.
    pub counter: Option<usize>,
}

impl RegionEntry {
    pub fn open(&self, extent: Extent, needs: u64) -> Option<Buffer> {
        let (offset, length) = (usize::try_from(extent.address.checked_sub(self.start)?).ok()?, extent.length as usize);
        let fits = offset.checked_add(length)? <= self.buffer.len();
        (fits && self.access & needs == needs).then(|| self.buffer.split(offset).1.split(length).0)
    }
}

pub struct Region {
    domain: Domain,
    /// `None` if peers have no access. Local use needs no registration, so nothing is then registered with the engine.
    remote_key: Option<u64>,
    pub key: u64,
}

impl Region {
    pub fn new(domain: &Domain, buffer: Buffer, access: u64, requested_key: u64) -> Result<Self> {
        Error::only_flags(access, SEND | RECV | READ | WRITE | REMOTE_READ | REMOTE_WRITE)?;
        let state = &mut *domain.lock();
        Error::room_for("memory regions in one domain", state.region_count + 1, MAX_REGIONS)?;
        let (mode, mut remote_key) = (state.region_mode, None);
        if access & (REMOTE_READ | REMOTE_WRITE) != 0 && buffer.len() != 0 {
            if !mode.chooses_keys && state.remote_regions.contains_key(&requested_key) {
                return Err(Error::KeyInUse(requested_key));
            }
            let mut rights = Access::empty();
            rights.set(Access::REMOTE_READ, access & REMOTE_READ != 0);
            rights.set(Access::REMOTE_WRITE | Access::LOCAL_WRITE, access & REMOTE_WRITE != 0);
            rights.set(Access::ON_DEMAND, !mode.is_allocated);
            let start = if mode.uses_virtual_addresses { buffer.address() as u64 } else { 0 };
            let region = OwnedRegion::new(&state.device.domain, buffer.memory(), start, rights)?;
            let key = *remote_key.insert(if mode.chooses_keys { region.rkey().0.into() } else { requested_key });
            state.remote_regions.insert(key, RegionEntry { buffer, start, access, region, counter: None });
        }
        state.region_count += 1;
        // A region without remote access gets key 0, which the engine never issues.
        let key = if mode.chooses_keys { remote_key.unwrap_or(0) } else { requested_key };
        Ok(Self { domain: domain.clone(), remote_key, key })
    }

    /// Counts the writes and atomics that change the region, through endpoints that have `FI_RMA_EVENT`.
    pub fn bind_counter(&self, counter: &Counter, flags: u64) -> Result<()> {
        Error::only_flags(flags, REMOTE_WRITE)?;
        self.domain.check_same(&counter.domain)?;
        let state = &mut *self.domain.lock();
        match self.remote_key.and_then(|key| state.remote_regions.get_mut(&key)).map(|entry| &mut entry.counter) {
            Some(unbound @ None) => *unbound = Some(counter.key),
            _ => return Err(Error::rule("a region that peers may access takes one counter, and any other none")),
        }
        state.counters[counter.key].users += 1;
        Ok(())
    }

    /// Afterwards no peer reaches the memory.
    pub fn close(&self) {
        let mut state = self.domain.lock();
        state.region_count -= 1;
        if let Some(counter) = self.remote_key.and_then(|key| state.remote_regions.remove(&key)?.counter) {
            state.counters[counter].users -= 1;
        }
    }
}
