//! Device memory: bytes that a program reaches only by copying, or through a zero-based region.

use std::sync::Arc;

use sys::Span;

use super::Exportable;
use crate::context_state::ContextState;
use crate::error::{Error, Result};
use crate::registry::{Quota, UseCount};

/// Cards move device memory in words of this size, so a program that is to run on one must too.
const COPY_ALIGNMENT: u64 = 4;
/// Allocations are page-aligned.
const MAX_LOG_ALIGNMENT: u32 = 12;

pub struct DeviceMemory {
    pub(crate) context: Arc<ContextState>,
    quota: Arc<Quota>,
    pub(crate) users: UseCount,
    pub bytes: Exportable,
}

impl DeviceMemory {
    pub(crate) fn new(
        context: &Arc<ContextState>,
        quota: &Arc<Quota>,
        length: usize,
        log_alignment: u32,
    ) -> Result<Arc<Self>> {
        Error::at_most("the length", length as u64, quota.most as u64, "max_dm_size")?;
        Error::at_most("log_align_req", log_alignment, MAX_LOG_ALIGNMENT, "a page")?;
        let bytes = Exportable::new(length)?;
        quota.take(length)?;
        Ok(Arc::new(Self { context: context.clone(), quota: quota.clone(), users: UseCount::default(), bytes }))
    }

    pub(crate) fn span(&self, offset: u64, length: u64) -> Result<Span<'_>> {
        let size = self.bytes.extent().length;
        let outside = Error::AboveLimit {
            what: "the range's end",
            value: offset.saturating_add(length),
            most: size,
            limit: "the allocation",
        };
        u32::try_from(length).ok().and_then(|length| self.bytes.span(offset, length)).ok_or(outside)
    }

    fn span_to_copy(&self, offset: u64, length: usize) -> Result<Span<'_>> {
        for (what, value) in [("the offset", offset), ("the length", length as u64)] {
            if value % COPY_ALIGNMENT != 0 {
                return Err(Error::invalid(what, value, "a multiple of 4"));
            }
        }
        self.span(offset, length as u64)
    }

    pub fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        self.span_to_copy(offset, from.len()).map(|to| sys::copy(&[Span::source(from)], &[to]))
    }

    pub fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        self.span_to_copy(offset, to.len()).map(|from| sys::copy(&[from], &[Span::sink(to)]))
    }

    pub fn check_unused(&self) -> Result<()> {
        self.users.check_none("device memory", "regions")
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.quota.give_back(self.bytes.extent().length as usize);
    }
}
