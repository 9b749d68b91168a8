//! Turns scatter lists into ranges of this process's memory.
//!
//! This is the one place where an address that a program registered becomes memory that we touch. [`super::Memory`]
//! states what the program has promised of it.

use arrayvec::ArrayVec;
use sys::{Extent, MAX_PIECES, Span};
use wire::Lkey;

use crate::arena::{Arena, Claimant};
use crate::limits::MAX_MESSAGE;
use crate::{Access, Failure, Payload};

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
    #[inline(always)]
    pub fn push(&mut self, span: Span<'a>) {
        self.spans.push(span);
        self.length += span.len() as u32;
    }

    #[inline(always)]
    pub fn resolve(&mut self, arena: &Arena, domain: u32, payload: Payload<'a>, needs: Access) -> Result<(), Failure> {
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
