//! The local side of a request: its scatter list, as ranges of this process's memory.

use arrayvec::ArrayVec;
use rustix::io::Errno;
use sys::{Direction, Span};
use verbs::{Access, Failure, KeyFault, Operation, Payload};
use wire::Lkey;

use super::{Process, Ranges};

/// Small enough to move about on a thread's smallest stack. A `SmallVec` would not let the lifetime shrink.
#[derive(Clone, Default)]
pub struct Spans<'a> {
    few: ArrayVec<Span<'a>, 4>,
    /// All of them, once there are more than a few.
    many: Vec<Span<'a>>,
}

impl<'a> Spans<'a> {
    #[inline(always)]
    fn push(&mut self, span: Span<'a>) {
        if self.few.is_full() { self.push_further(span) } else { self.few.push(span) }
    }

    #[inline(never)]
    fn push_further(&mut self, span: Span<'a>) {
        self.many.extend(self.few.iter().skip(self.many.len()).chain([&span]));
    }
}

impl<'a> std::ops::Deref for Spans<'a> {
    type Target = [Span<'a>];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        if self.many.is_empty() { &self.few } else { &self.many }
    }
}

#[derive(Clone, Default)]
pub struct Gather<'a> {
    pub spans: Spans<'a>,
    pub length: u32,
    /// The key of an entry that the processor must not touch, as it may fault.
    pub on_demand: Option<Lkey>,
    /// The flags of [`Access::KIND`] that any such entry has.
    pub kind: Access,
    /// Present for a read or atomic that goes out though its answer has nowhere to go. It then has a length and no spans.
    pub sink_fault: Option<(Lkey, KeyFault)>,
}

impl<'a> Gather<'a> {
    pub fn inline(bytes: &'a [u8]) -> Self {
        let mut local = Self::default();
        local.push(Span::source(bytes));
        local
    }

    /// Adds a request's scatter list, after checking it against the keys of `domain`. It is filled where it lies, as a
    /// move would wait for the stores before it.
    #[inline(always)]
    pub fn add(
        &mut self,
        process: &Process,
        domain: u32,
        operation: &Operation,
        payload: Payload<'a>,
    ) -> Result<(), Failure> {
        let needs = if operation.fills_local_memory() { Access::LOCAL_WRITE } else { Access::empty() };
        let (local, most) = (self, process.settings.limits.message);
        match payload {
            Payload::Inline(bytes) => local.push(Span::source(bytes)),
            Payload::Gather(list) => {
                for sge in list.iter().filter(|sge| sge.length != 0) {
                    if sge.length > most - local.length {
                        return Err(Failure::TooLong { length: payload.length(), most, limit: "max_msg_sz" });
                    }
                    let (span, kind) =
                        process.span(sge, domain, needs).map_err(|fault| Failure::Key(sge.lkey, fault))?;
                    if kind.contains(Access::MAY_FAULT) {
                        local.on_demand = Some(sge.lkey);
                        local.kind |= kind;
                    }
                    local.push(span);
                }
            }
        }
        match operation {
            Operation::Atomic(..) if local.length < 8 => Err(Failure::AtomicLength(local.length)),
            Operation::AtomicWrite(_) if local.length != 8 => Err(Failure::AtomicLength(local.length)),
            _ => Ok(()),
        }
    }

    /// Takes over from an [`Self::add`] that has failed. A card looks at the lkey of a read or atomic only when the answer
    /// comes, so the responder has by then refused the request or run it.
    #[cold]
    pub fn defer(
        &mut self,
        process: &Process,
        operation: &Operation,
        length: u64,
        failure: Failure,
    ) -> Result<(), Failure> {
        let lengths = operation.length_moved(0).into()..=process.settings.limits.message.into();
        match failure {
            Failure::Key(lkey, fault) if operation.fills_local_memory() && lengths.contains(&length) => {
                *self = Self { length: length as u32, sink_fault: Some((lkey, fault)), ..Self::default() };
                Ok(())
            }
            _ => Err(failure),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, span: Span<'a>) {
        self.spans.push(span);
        self.length += span.len() as u32;
    }

    /// `length` of these bytes, from `offset` on.
    #[inline(always)]
    pub fn part(&self, offset: u32, length: usize) -> Spans<'a> {
        let (mut to_skip, mut left, mut parts) = (offset as usize, length, Spans::default());
        for span in &*self.spans {
            let (skipped, rest) = span.split(to_skip);
            let part = rest.split(left).0;
            (to_skip, left) = (to_skip - skipped.len(), left - part.len());
            if !part.is_empty() {
                parts.push(part);
            }
        }
        parts
    }

    /// Copies between `other` and as many of these bytes, from `offset` on. [`Direction::ToPeer`] writes these.
    #[inline(always)]
    pub fn copy_part(
        &self,
        process: &Process,
        offset: u32,
        direction: Direction,
        other: Span<'_>,
    ) -> Result<(), Failure> {
        if let ([only], None) = (&self.spans[..], self.on_demand) {
            let part = only.split(offset as usize).1;
            let (from, to) = if direction == Direction::ToPeer { (other, part) } else { (part, other) };
            sys::copy(&[from], &[to]);
            return Ok(());
        }
        self.copy_pieces(process, offset, direction, other)
    }

    #[inline(never)]
    fn copy_pieces(
        &self,
        process: &Process,
        offset: u32,
        direction: Direction,
        other: Span<'_>,
    ) -> Result<(), Failure> {
        if let (None, 0, Direction::FromPeer) = (self.on_demand, offset, direction) {
            sys::copy(&self.spans, &[other]);
            return Ok(());
        }
        let parts = self.part(offset, other.len());
        match (self.on_demand, direction) {
            (None, Direction::ToPeer) => sys::copy(&[other], &parts),
            (None, Direction::FromPeer) => sys::copy(&parts, &[other]),
            (Some(_), _) => self.copy_spans(process, &parts, direction, other)?,
        }
        Ok(())
    }

    /// Has the kernel or the GPU's driver copy between `other` and spans that are a part of these bytes.
    pub fn copy_spans(
        &self,
        process: &Process,
        spans: &[Span<'_>],
        direction: Direction,
        other: Span<'_>,
    ) -> Result<(), Failure> {
        let copied =
            Ranges::of_spans(process, spans, Access::MAY_FAULT | self.kind).copy_own(process, direction, other);
        copied.map_err(|fault| Failure::Key(self.on_demand.unwrap_or_default(), fault))
    }

    pub fn to_vec(&self, process: &Process, offset: u32, length: u32) -> Result<Vec<u8>, Failure> {
        let mut bytes = vec![0; length as usize];
        self.copy_part(process, offset, Direction::FromPeer, Span::sink(&mut bytes)).map(|()| bytes)
    }

    /// Whether our side is the one that lacks a page, after the kernel has said that one side does.
    #[cold]
    pub fn lacks_pages(&self, write: bool) -> bool {
        // A truncated file is still mapped, so only touching it shows that its pages have gone.
        let is_truncated =
            |span| sys::prefault(span, write).is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::FAULT));
        self.spans
            .iter()
            .any(|&span| sys::Mappings::default().inspect(span.into(), write).is_err() || is_truncated(span))
    }
}
