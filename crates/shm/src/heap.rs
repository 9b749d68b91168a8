//! Hands out the arena's variable-sized parts. Only the owner allocates; its bookkeeping is private.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;

use super::Arena;

/// Two cache lines, which processors fetch as a pair.
const ALIGNMENT: usize = 16;

/// Words of the heap, zeroed when handed out.
#[derive(Debug)]
pub struct Block {
    pub offset: u32,
    words: usize,
}

/// Queues come in few sizes, so a freed block simply waits for the next request of its size.
#[derive(Default)]
pub struct Heap {
    /// The words that each window of the heap has left. A block lies in one window.
    unused: Vec<std::ops::Range<usize>>,
    free: HashMap<usize, Vec<u32>>,
}

impl Heap {
    pub fn allocate(&mut self, arena: &Arena, bytes: usize) -> Option<Block> {
        let words = bytes.div_ceil(8).next_multiple_of(ALIGNMENT);
        if let Some(offset) = self.free.get_mut(&words).and_then(Vec::pop) {
            return Some(Block { offset, words });
        }
        if self.unused.is_empty() {
            // Offset zero stands for no block.
            self.unused.extend(arena.heap.window_ranges().map(|bytes| (bytes.start / 8).max(ALIGNMENT)..bytes.end / 8));
        }
        let room = self.unused.iter_mut().find(|room| room.len() >= words)?;
        arena.heap.words(room.start * 8)?;
        room.start += words;
        Some(Block { offset: (room.start - words) as u32, words })
    }

    pub fn free(&mut self, arena: &Arena, block: Block) {
        sys::release_pages(arena.words(&block));
        self.free.entry(block.words).or_default().push(block.offset);
    }
}

impl Arena {
    pub fn heap_bytes(&self) -> usize {
        self.heap.bytes()
    }

    pub fn words(&self, block: &Block) -> &[AtomicU64] {
        &self.heap.words(block.offset as usize * 8).expect("mapped when it was allocated")[..block.words]
    }

    /// The structure at an offset that came from shared memory.
    #[inline(always)]
    pub fn at<T: sys::Shared>(&self, offset: u32) -> Option<&T> {
        if offset == 0 {
            None
        } else {
            sys::view(self.heap.words((offset as usize & !(ALIGNMENT - 1)) * 8)?, 0, 1)?.first()
        }
    }
}
