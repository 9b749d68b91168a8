//! Memory regions. RMA reaches them through the engine's keys, and atomics through the domain's own list.

use engine::{Access, OwnedRegion};

use crate::flags::{READ, RECV, REMOTE_READ, REMOTE_WRITE, SEND, WRITE};
use crate::frame::Extent;
use crate::limits::MAX_REGIONS;
use crate::memory::Buffer;
use crate::{Domain, Error, Result};

/// The memory and the access that an rkey allows, for checking atomic operations.
pub(crate) struct RegionEntry {
    buffer: Buffer,
    /// The address by which peers name the first byte.
    start: u64,
    access: u64,
    _key: OwnedRegion,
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
    remote_key: Option<u32>,
    pub key: u64,
}

impl Region {
    pub fn new(domain: &Domain, buffer: Buffer, access: u64, requested_key: u64) -> Result<Self> {
        Error::only_flags(access, SEND | RECV | READ | WRITE | REMOTE_READ | REMOTE_WRITE)?;
        let state = &mut *domain.lock();
        Error::room_for("memory regions in one domain", state.region_count + 1, MAX_REGIONS)?;
        let mut remote_key = None;
        if state.chooses_keys && access & (REMOTE_READ | REMOTE_WRITE) != 0 && buffer.len() != 0 {
            let mut rights = Access::empty();
            rights.set(Access::REMOTE_READ, access & REMOTE_READ != 0);
            rights.set(Access::REMOTE_WRITE | Access::LOCAL_WRITE, access & REMOTE_WRITE != 0);
            let start = if state.uses_virtual_addresses { buffer.address() as u64 } else { 0 };
            let key = OwnedRegion::new(&state.device.domain, buffer.memory(), start, rights)?;
            state
                .remote_regions
                .insert(*remote_key.insert(key.rkey().0), RegionEntry { buffer, start, access, _key: key });
        }
        state.region_count += 1;
        // A region without remote access gets key 0, which the engine never issues.
        let key = if state.chooses_keys { remote_key.map_or(0, u64::from) } else { requested_key };
        Ok(Self { domain: domain.clone(), remote_key, key })
    }

    /// Afterwards no peer reaches the memory.
    pub fn close(&self) {
        let mut state = self.domain.lock();
        state.region_count -= 1;
        self.remote_key.and_then(|key| state.remote_regions.remove(&key));
    }
}
