//! What an object knows of the context that it belongs to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::events::EventQueue;
use crate::registry::UseCount;

pub struct ContextState {
    pub device: Arc<str>,
    pub events: Arc<EventQueue>,
    /// A fault made the device fail, or removed it, while the context was open.
    pub has_failed: AtomicBool,
    /// The last queue pair to go asked for inline room and was never used, as when a library searches for that limit.
    pub is_probing: AtomicBool,
    /// The domains, channels, completion queues and queue pairs that have not ended. Whatever else needs the device uses one
    /// of those. References cannot tell, as our threads may hold a destroyed object for a moment.
    pub objects: UseCount,
}

impl ContextState {
    pub fn check_works(&self) -> Result<()> {
        if self.has_failed.load(Relaxed) { Err(Error::DeviceFailed) } else { Ok(()) }
    }

    #[inline]
    pub fn check_same_device(&self, other: &Self, what: &'static str) -> Result<()> {
        if std::ptr::eq(self, other) || self.device == other.device {
            return Ok(());
        }
        Err(Error::OtherDevice { what, owner: other.device.clone(), user: self.device.clone() })
    }

    pub fn check_owns(&self, other: &Self, what: &'static str) -> Result<()> {
        self.check_works()?;
        self.check_same_device(other, what)?;
        if std::ptr::eq(self, other) { Ok(()) } else { Err(Error::OtherContext(what)) }
    }
}
