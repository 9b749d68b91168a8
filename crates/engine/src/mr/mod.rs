//! Protection domains and registered memory: regions and windows, and the keys that name them.

mod checked;
mod device_memory;
mod dma_buf;
mod domain;
mod keys;
mod locked;
mod region;
mod window;

use std::sync::{Arc, Mutex, OnceLock};

pub use checked::Memory;
pub use device_memory::DeviceMemory;
pub use dma_buf::Exportable;
pub use domain::{AddressHandle, Domain, XrcDomain};
pub use region::{Advice, OwnedRegion, Region};
pub use window::{Window, WindowType};

use crate::check::Auditor;
use crate::process::Process;
use crate::registry::Quota;

/// The keys of one device, and its counts of what belongs to domains.
pub struct MrTable {
    pub process: Arc<Process>,
    /// Present under `--check`.
    pub auditor: Option<Arc<dyn Auditor>>,
    keys: Mutex<keys::Keys>,
    mappings: sys::Mappings,
    domains: Quota,
    /// By handle, for `status`.
    pub live_domains: sys::Lock<std::collections::BTreeMap<u32, std::sync::Weak<Domain>>>,
    address_handles: Quota,
    pub device_memory: Arc<Quota>,
    /// What null regions write to, followed by as many zeroes for them to read.
    null_memory: OnceLock<sys::Scratch>,
}

impl MrTable {
    pub fn new(process: Arc<Process>, auditor: Option<Arc<dyn Auditor>>) -> Self {
        let limits = process.settings.limits;
        Self {
            process,
            auditor,
            keys: Mutex::default(),
            mappings: sys::Mappings::open(),
            live_domains: sys::Lock::default(),
            domains: Quota::new("protection domains", limits.pd),
            address_handles: Quota::new("address handles", limits.ah),
            device_memory: Arc::new(Quota::new("bytes of device memory", limits.device_memory)),
            null_memory: OnceLock::new(),
        }
    }
}
