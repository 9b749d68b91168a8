//! Counts the memory that a card would pin against `RLIMIT_MEMLOCK`, as Linux does. Nothing is really locked.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::Resource;
use rustix::thread::CapabilitySet;
use sys::{Extent, PerProcess};

use crate::error::{Error, Result};
use crate::settings::Settings;

/// Of all the process's devices. Pages that are registered twice count twice.
static LOCKED_BYTES: PerProcess<AtomicU64> = PerProcess::new();

/// The whole pages of one region.
#[derive(Default)]
pub struct LockedPages(u64);

impl LockedPages {
    pub fn new(settings: &Settings, memory: Extent) -> Result<Self> {
        let limit =
            settings.lacks(CapabilitySet::IPC_LOCK).then(|| rustix::process::getrlimit(Resource::Memlock).current);
        let (Some(Some(most)), page) = (limit, rustix::param::page_size() as u64) else { return Ok(Self(0)) };
        let length = ((memory.address + memory.length).div_ceil(page) - memory.address / page).saturating_mul(page);
        let add = |locked: u64| locked.checked_add(length).filter(|&all| all <= most);
        match LOCKED_BYTES.get().fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(length)),
            Err(locked) => Err(Error::LockedMemory { length, locked, most }),
        }
    }
}

impl Drop for LockedPages {
    fn drop(&mut self) {
        if self.0 != 0 {
            LOCKED_BYTES.get().fetch_sub(self.0, Relaxed);
        }
    }
}
