//! A large part of a shared file, of which a process maps only as much as has come into use.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use crate::{Generation, ParentOnly, Shared, view};

/// Each chunk is twice the size of the one before, so a few mappings reach any size. Nothing may lie across two.
/// `UNIT` is the first one's size in bytes, which is a multiple of every page size.
pub struct Zone<const UNIT: usize> {
    file: Arc<ParentOnly>,
    start: u64,
    chunks: Box<[OnceLock<Chunk>]>,
}

struct Chunk {
    address: usize,
    size: usize,
    generation: Generation,
}

impl<const UNIT: usize> Zone<UNIT> {
    pub const fn bytes(chunks: usize) -> usize {
        UNIT * ((1 << chunks) - 1)
    }

    /// The file must be sealed against shrinking, and reach past the zone's end.
    pub fn new(file: &Arc<ParentOnly>, start: usize, chunks: usize) -> Self {
        Self { file: file.clone(), start: start as u64, chunks: (0..chunks).map(|_| OnceLock::new()).collect() }
    }

    /// The words from this offset in bytes to the end of its chunk. `None` past the zone, or if the address space is full.
    #[inline(always)]
    pub fn words(&self, offset: usize) -> Option<&[AtomicU64]> {
        let index = (offset / UNIT + 1).ilog2() as usize;
        let chunk = self.chunks.get(index)?.get().or_else(|| self.map(index))?;
        // SAFETY: the chunk is mapped for as long as `self` lives, and any bytes are valid atomics.
        let words = unsafe { std::slice::from_raw_parts(chunk.address as *const AtomicU64, chunk.size / 8) };
        words.get((offset - Self::bytes(index)) / 8..)
    }

    /// Takes the zone as an array, whose elements are a unit apart.
    #[inline(always)]
    pub fn element<T: Shared>(&self, index: usize) -> Option<&T> {
        view(self.words(index.checked_mul(UNIT)?)?, 0, 1)?.first()
    }

    #[cold]
    fn map(&self, index: usize) -> Option<&Chunk> {
        let (offset, size) = (self.start + Self::bytes(index) as u64, UNIT << index);
        let address = crate::shared::map_shared(self.file.as_fd(), offset, size).ok()? as usize;
        let chunk = Chunk { address, size, generation: Generation::current() };
        Some(self.chunks[index].get_or_init(|| chunk))
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: no borrow of the mapping outlives its zone.
            let _ = unsafe { rustix::mm::munmap(self.address as *mut _, self.size) };
        }
    }
}
