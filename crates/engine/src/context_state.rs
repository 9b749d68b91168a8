//! What an object knows of the context that it belongs to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::events::EventQueue;

pub struct ContextState {
    pub events: Arc<EventQueue>,
    /// `softfabric fault` made the device fail while the context was open.
    pub has_failed: AtomicBool,
}

impl ContextState {
    pub fn check_works(&self) -> Result<()> {
        if self.has_failed.load(Relaxed) { Err(Error::DeviceFailed) } else { Ok(()) }
    }

    pub fn check_owns(&self, other: &Self, what: &'static str) -> Result<()> {
        self.check_works()?;
        if std::ptr::eq(self, other) { Ok(()) } else { Err(Error::OtherContext(what)) }
    }
}
