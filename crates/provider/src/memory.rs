//! The memory that the provider touches: the program's buffers, and its own slots for frames. All its `unsafe` is here.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::*};

use arrayvec::ArrayVec;
use engine::{Access, Memory, OwnedRegion, Sge};
use sys::{Lock, PerProcess, Scratch, Span};
use wire::Lkey;

use crate::limits::{MAX_MESSAGE, MAX_PIECES};
use crate::operation::Operation;
use crate::{Error, Result};

/// A range of the program's memory that it has handed to an operation or a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Buffer {
    address: usize,
    length: usize,
}

impl Buffer {
    /// # Safety
    /// Until the operation that it is given to has ended, or the region is closed, the range may be read at any time. It
    /// may be written too, if it is where a receive, a read or a fetch puts its result or a region that peers may write.
    #[inline(always)]
    pub unsafe fn new(address: usize, length: usize) -> Self {
        Self { address, length }
    }

    #[inline(always)]
    pub(crate) fn address(self) -> usize {
        self.address
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.length
    }

    /// The first `length` bytes, or as many as there are, and the rest.
    #[inline(always)]
    pub(crate) fn split(self, length: usize) -> (Self, Self) {
        let length = length.min(self.length);
        (Self { length, ..self }, Self { address: self.address + length, length: self.length - length })
    }

    #[inline(always)]
    pub(crate) fn span(self) -> Span<'static> {
        // SAFETY: by the promise of `new`, and no message reaches 4 GiB.
        unsafe { Span::new(self.address, self.length.min(MAX_MESSAGE)) }
    }

    pub(crate) fn memory(self) -> Memory {
        // SAFETY: by the promise of `new`. A region on it ends with its operation, or is paged on demand.
        unsafe { Memory::new(self.address as u64, self.length as u64) }
    }

    /// The pages that it lies in, which are mapped and protected as it is.
    pub(crate) fn pages(self) -> Self {
        let skew = self.address % sys::page_size();
        let length = (skew + self.length).next_multiple_of(sys::page_size());
        Self { address: self.address - skew, length }
    }

    pub(crate) fn entry(self, lkey: Lkey) -> Sge {
        Sge { address: self.address as u64, length: self.length as u32, lkey }
    }

    /// Replaces an element of up to 16 bytes, atomically, by what `change` makes of it. Returns the old value.
    ///
    /// Values are the element's bytes as a little-endian number. With `None`, nothing is written.
    pub(crate) fn update(self, change: impl Fn(u128) -> Option<u128>) -> u128 {
        macro_rules! exchange {
            ($atomic:ty, $word:ty) => {{
                // SAFETY: by the promise of `new`, and the element is aligned and of this size.
                let word = unsafe { <$atomic>::from_ptr(self.address as *mut $word) };
                let change = |old: $word| change(old.to_le().into()).map(|new| <$word>::from_le(new as $word));
                word.fetch_update(AcqRel, Acquire, change).unwrap_or_else(|old| old).to_le().into()
            }};
        }
        match self.length {
            1 => exchange!(AtomicU8, u8),
            2 if self.address.is_multiple_of(2) => exchange!(AtomicU16, u16),
            4 if self.address.is_multiple_of(4) => exchange!(AtomicU32, u32),
            8 if self.address.is_multiple_of(8) => exchange!(AtomicU64, u64),
            _ => {
                // Not the domain's lock, as two domains may have registered the same element.
                static WIDE_ELEMENTS: PerProcess<Lock<()>> = PerProcess::new();
                let (_alone, mut old) = (WIDE_ELEMENTS.get().lock(), [0; 16]);
                Span::sink(&mut old).fill(self.span());
                let old = u128::from_le_bytes(old);
                change(old).inspect(|new| self.span().fill(Span::source(&new.to_le_bytes())));
                old
            }
        }
    }
}

/// The pieces of one operation's local memory. None is empty.
#[derive(Clone, Debug, Default)]
pub struct Buffers {
    pieces: ArrayVec<Buffer, MAX_PIECES>,
    length: usize,
    pub(crate) is_null: bool,
}

impl Buffers {
    /// For a receive whose buffer is NULL. As on a card, it fails only if a message has bytes to put there.
    pub fn null() -> Self {
        Self { is_null: true, ..Self::default() }
    }

    #[inline(always)]
    pub fn push(&mut self, piece: Buffer) -> Result<()> {
        if piece.length == 0 {
            return Ok(());
        } else if piece.address == 0 || piece.address.checked_add(piece.length).is_none() {
            return Err(Error::rule("a buffer is NULL, or runs past the end of the address space"));
        }
        self.length = self.length.saturating_add(piece.length);
        self.pieces.try_push(piece).map_err(|_| Error::rule("the operation has more buffers than iov_limit"))
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub(crate) fn pieces(&self) -> &[Buffer] {
        &self.pieces
    }

    /// Returns a copy of the bytes, which lasts as long as the operation. An operation can hold one.
    pub(crate) fn copy_for(&self, operation: &mut Operation) -> Self {
        assert!(operation.copy.is_empty(), "an operation's first copy would be freed");
        operation.copy = vec![0; self.length];
        self.copy_to(&mut operation.copy);
        let piece = Buffer { address: operation.copy.as_ptr().addr(), length: self.length };
        Self { pieces: (self.length != 0).then_some(piece).into_iter().collect(), ..*self }
    }

    /// Takes up to `length` bytes off the front.
    pub(crate) fn take_front(&mut self, length: usize) -> Self {
        let mut front = Self::default();
        for piece in &mut self.pieces {
            let taken;
            (taken, *piece) = piece.split(length - front.length);
            front.pieces.extend((taken.length != 0).then_some(taken));
            front.length += taken.length;
        }
        self.pieces.retain(|piece| piece.length != 0);
        self.length -= front.length;
        front
    }

    /// Copies in as many of `bytes` as fit.
    #[inline(always)]
    pub(crate) fn fill(&self, bytes: &[u8]) {
        let mut from = Span::source(bytes);
        for piece in &self.pieces {
            piece.span().fill(from);
            from = from.split(piece.length).1;
        }
    }

    #[inline(always)]
    pub(crate) fn copy_to(&self, bytes: &mut [u8]) {
        let mut to = Span::sink(bytes);
        for piece in &self.pieces {
            to.fill(piece.span());
            to = to.split(piece.length).1;
        }
    }
}

/// Registers the whole address space for local access, so that requests need no registration of their own.
pub(crate) fn register_implicit_region(domain: &Arc<engine::Domain>) -> Result<OwnedRegion> {
    // SAFETY: no peer has access, and the provider names only `Buffer`s by this key.
    let implicit_region = unsafe { Memory::new(0, u64::MAX) };
    Ok(OwnedRegion::new(domain, implicit_region, 0, Access::LOCAL_WRITE | Access::ON_DEMAND)?)
}

/// Registered buffers for frames. A slot belongs to the engine from its posting until its completion.
pub(crate) struct Slots {
    /// Declared first, so that it is deregistered before the pages are unmapped.
    region: OwnedRegion,
    pages: Scratch,
}

impl Slots {
    /// As much as the engine carries to a peer on this host without a system call.
    pub const BYTES: usize = crate::limits::MAX_EAGER + 64;

    pub fn new(domain: &Arc<engine::Domain>, count: usize) -> Result<Self> {
        let pages = Scratch::new(count * Self::BYTES).map_err(engine::Error::system("map memory"))?;
        let whole = Buffer { address: pages.extent().address as usize, length: count * Self::BYTES };
        Ok(Self { region: OwnedRegion::new(domain, whole.memory(), whole.address as u64, Access::LOCAL_WRITE)?, pages })
    }

    #[inline(always)]
    pub fn entry(&self, slot: usize, length: usize) -> Sge {
        let (extent, offset) = (self.pages.extent(), (slot * Self::BYTES) as u64);
        assert!(offset < extent.length && length <= Self::BYTES, "a frame lies outside its slots");
        Sge { address: extent.address + offset, length: length as u32, lkey: self.region.lkey() }
    }

    /// The slot must not be posted.
    #[inline(always)]
    pub fn frame(&mut self, slot: usize, length: usize) -> &mut [u8] {
        // SAFETY: `entry` checks that the range lies in our pages, which nothing else touches while the slot is ours.
        unsafe { std::slice::from_raw_parts_mut(self.entry(slot, length).address as *mut u8, length) }
    }
}
