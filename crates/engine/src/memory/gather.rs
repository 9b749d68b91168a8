//! Turns scatter lists into ranges of this process's memory.
//!
//! This is the one place where an address that a program registered becomes memory that we touch. [`super::Memory`]
//! states what the program has promised of it.

use arrayvec::ArrayVec;
use sys::{Direction, Extent, MAX_PIECES, Span};
use wire::Lkey;

use crate::arena::{Arena, Claimant};
use crate::device::Device;
use crate::limits::MAX_MESSAGE;
use crate::{Access, Failure, KeyFault, Operation, Payload, QueuePair};

#[inline(always)]
pub fn own_span(extent: Extent) -> Span<'static> {
    // SAFETY: extents come from this process's key table, which only `Region` fills and which peers cannot write. A
    // message is at most 2 GiB, and deregistration waits for requests that are under way.
    unsafe { Span::new(extent.address as usize, extent.length as usize) }
}

/// The extents must have been resolved in this process's own arena.
#[inline]
pub fn own_spans(extents: &[Extent]) -> ArrayVec<Span<'static>, MAX_PIECES> {
    extents.iter().copied().map(own_span).collect()
}

/// The local side of one request.
#[derive(Clone, Default)]
pub struct Gather<'a> {
    pub spans: ArrayVec<Span<'a>, MAX_PIECES>,
    pub length: u32,
    /// The key of an entry that is paged on demand.
    pub on_demand: Option<Lkey>,
}

impl<'a> Gather<'a> {
    #[inline]
    pub fn push(&mut self, span: Span<'a>) {
        self.spans.push(span);
        self.length += span.len() as u32;
    }

    /// Checks a request's scatter list, and fills in where it leads.
    #[inline]
    pub fn of_request(&mut self, qp: &QueuePair, operation: &Operation, payload: Payload<'a>) -> Result<(), Failure> {
        let needs = if operation.fills_local_memory() { Access::LOCAL_WRITE } else { Access::empty() };
        self.resolve(qp.device.arena(), qp.domain, payload, needs)?;
        match operation {
            Operation::Atomic(..) if self.length < 8 => Err(Failure::AtomicLength(self.length)),
            Operation::AtomicWrite(_) if self.length != 8 => Err(Failure::AtomicLength(self.length)),
            _ => Ok(()),
        }
    }

    /// `length` of these bytes, from `offset` on.
    #[inline(always)]
    pub fn part(&self, offset: u32, length: usize) -> ArrayVec<Span<'a>, MAX_PIECES> {
        let (mut to_skip, mut left, mut parts) = (offset as usize, length, ArrayVec::new());
        for span in &self.spans {
            let (skipped, rest) = span.split(to_skip);
            let part = rest.split(left).0;
            (to_skip, left) = (to_skip - skipped.len(), left - part.len());
            parts.extend((!part.is_empty()).then_some(part));
        }
        parts
    }

    /// Copies between `other` and as many of these bytes, from `offset` on. [`Direction::ToPeer`] writes these.
    #[inline]
    pub fn copy_part(
        &self,
        device: &Device,
        offset: u32,
        direction: Direction,
        other: Span<'_>,
    ) -> Result<(), Failure> {
        let parts = self.part(offset, other.len());
        match (self.on_demand, direction) {
            (None, Direction::ToPeer) => sys::copy(&[other], &parts),
            (None, Direction::FromPeer) => sys::copy(&parts, &[other]),
            (Some(lkey), _) => {
                let extents: Vec<Extent> = parts.into_iter().map(Extent::from).collect();
                device.copy_own(direction, other, &extents, true).map_err(|fault| Failure::Key(lkey, fault))?;
            }
        }
        Ok(())
    }

    #[inline]
    fn resolve(&mut self, arena: &Arena, domain: u32, payload: Payload<'a>, needs: Access) -> Result<(), Failure> {
        let list = match payload {
            Payload::Gather(list) => list,
            Payload::Inline(bytes) => {
                self.push(Span::source(bytes));
                return Ok(());
            }
        };
        for sge in list.iter().filter(|sge| sge.length != 0) {
            if sge.length > MAX_MESSAGE - self.length {
                let length = list.iter().map(|sge| u64::from(sge.length)).sum();
                return Err(Failure::TooLong { length, most: MAX_MESSAGE, limit: "max_msg_sz" });
            }
            let resolved = arena
                .resolve(sge.lkey.0, Claimant { domain, responder: None }, sge.address, sge.length.into(), needs)
                .map_err(|fault| Failure::Key(sge.lkey, fault))?;
            if resolved.is_on_demand() {
                self.on_demand = Some(sge.lkey);
            }
            self.push(own_span(resolved.extent));
        }
        Ok(())
    }

    /// Whether our side is the one that lacks a page, after the kernel has said that one side does.
    #[cold]
    pub fn lacks_pages(&self, write: bool) -> bool {
        self.spans.iter().any(|&span| sys::inspect_range(span.into(), write).is_err())
    }
}

impl Device {
    /// Copies between `other` and ranges that our own keys resolved to. [`Direction::ToPeer`] writes the ranges.
    #[inline]
    pub fn copy_own(
        &self,
        direction: Direction,
        other: Span<'_>,
        extents: &[Extent],
        on_demand: bool,
    ) -> Result<(), KeyFault> {
        if !self.own.settle(self, extents.iter().copied()) {
            self.settle_all();
        }
        self.own.transfer(self, direction, &[other], extents, on_demand).map_err(|_| KeyFault::Unmapped)
    }
}
