//! Follows what becomes of the pages of registered memory.
//!
//! A card pins them, so that memory which is mapped later at the same address is out of a peer's reach. We cannot, but the
//! C library's calls that take pages away report to [`note`] first. That runs inside allocators, so nothing here allocates
//! or frees under the lock: the tree is intrusive, and a map of lost pages comes straight from the kernel.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;
use intrusive_collections::{Bound, KeyAdapter, RBTree, RBTreeAtomicLink, intrusive_adapter};

use crate::{Extent, Lock, PerProcess, Scratch};

/// Pins are sorted by size into classes that are this many bits apart, so that a search knows how far back one can start.
const CLASS_BITS: u32 = 4;
const SMALLEST_BITS: u32 = 12;
const FILTER_SLOTS: usize = 1 << 12;
const MAX_OWNERS: usize = 8;

/// What is about to happen to a range, or has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// It keeps its pages, but touching them may fault.
    MayFault,
    /// The same, as the allocator has it back and may return it to the kernel at any later call.
    Freed,
    /// Private pages are dropped. Shared ones stay in their file.
    Discarded,
    Unmapped,
}

pub trait Owner: Send + Sync {
    /// From now on only the kernel may touch the memory of this key, and only after [`Pin::is_whole`] if it `has_lost`
    /// pages. It must not allocate.
    fn restrict(&self, key: u32, has_lost: bool);

    /// Waits for the copies that began before that. It must not allocate.
    fn wait_for_copies(&self);
}

struct Node {
    link: RBTreeAtomicLink,
    range: Range<u64>,
    is_shared: bool,
    owner: Arc<dyn Owner>,
    key: u32,
    is_restricted: AtomicBool,
    is_freed: AtomicBool,
    /// A bit for each page. If it could not be mapped, all count as lost.
    lost: OnceLock<Option<Scratch>>,
}

intrusive_adapter!(ByClassAndStart = Arc<Node>: Node { link: RBTreeAtomicLink });

impl KeyAdapter<'_> for ByClassAndStart {
    type Key = (u32, u64);

    fn get_key(&self, node: &Node) -> Self::Key {
        (node.class(), node.range.start)
    }
}

struct Pins {
    tree: Lock<RBTree<ByClassAndStart>>,
    /// A bit for each class that has been used.
    classes: AtomicU64,
    /// Counts of pins by a hash of class and address, which let most calls pass without the lock.
    filter: Box<[AtomicU32]>,
    freed: AtomicUsize,
}

impl Default for Pins {
    fn default() -> Self {
        let (tree, classes, freed) = Default::default();
        Self { tree, classes, filter: (0..FILTER_SLOTS).map(|_| AtomicU32::new(0)).collect(), freed }
    }
}

static PINS: PerProcess<Pins> = PerProcess::new();

/// No pin of the class is longer than two to this power.
fn bits_of(class: u32) -> u32 {
    (SMALLEST_BITS + class * CLASS_BITS).min(63)
}

fn pages(range: &Range<u64>) -> Range<u64> {
    let page = rustix::param::page_size() as u64;
    range.start / page..range.end.div_ceil(page)
}

impl Pins {
    #[inline]
    fn counts(&self, class: u32, range: &Range<u64>) -> impl Iterator<Item = &AtomicU32> {
        let blocks = range.start >> bits_of(class)..=(range.end - 1) >> bits_of(class);
        blocks.take(FILTER_SLOTS).map(move |block| &self.filter[(block as usize + 613 * class as usize) % FILTER_SLOTS])
    }
}

impl Node {
    fn class(&self) -> u32 {
        let bits = u64::BITS - (self.range.end - self.range.start - 1).leading_zeros();
        bits.saturating_sub(SMALLEST_BITS).div_ceil(CLASS_BITS)
    }

    /// Sets the bits of a range's pages if `lose`. Returns whether all of them were clear, and whether all were set.
    fn visit(&self, map: &Scratch, range: &Range<u64>, lose: bool) -> (bool, bool) {
        let (own, wanted) = (pages(&self.range), pages(range));
        let (first, end) = (wanted.start.max(own.start) - own.start, wanted.end.min(own.end).saturating_sub(own.start));
        (first / 64..end.div_ceil(64)).fold((true, true), |(were_clear, were_set), word| {
            let mask = u64::MAX << first.saturating_sub(word * 64) & u64::MAX >> ((word + 1) * 64).saturating_sub(end);
            let old =
                map.span(word * 8, 8).and_then(|span| span.update_word(|old| if lose { old | mask } else { old }));
            (
                were_clear && old.is_some_and(|old| old & mask == 0),
                were_set && old.is_some_and(|old| old & mask == mask),
            )
        })
    }

    /// Returns whether that was news.
    fn apply(&self, pins: &Pins, range: &Range<u64>, change: Change) -> bool {
        if change == Change::Freed && !self.is_freed.swap(true, Relaxed) {
            pins.freed.fetch_add(1, SeqCst);
        }
        let (has_lost, is_new) = match change {
            Change::Discarded if self.is_shared => return false,
            Change::MayFault | Change::Freed => (false, !self.is_restricted.swap(true, Relaxed)),
            Change::Discarded | Change::Unmapped => {
                let make = || Scratch::new(pages(&self.range).count().div_ceil(64) * 8).ok();
                (true, self.lost.get_or_init(make).as_ref().is_none_or(|map| !self.visit(map, range, true).1))
            }
        };
        if is_new {
            self.owner.restrict(self.key, has_lost);
        }
        is_new
    }
}

/// A range whose pages are followed until this is dropped.
pub struct Pin(Arc<Node>, &'static Pins);

impl Pin {
    /// The range is not empty.
    pub fn new(memory: Extent, is_shared: bool, owner: Arc<dyn Owner>, key: u32) -> Self {
        let (range, (link, is_restricted, is_freed, lost)) =
            (memory.address..memory.address + memory.length, Default::default());
        let (node, pins) =
            (Arc::new(Node { link, range, is_shared, owner, key, is_restricted, is_freed, lost }), PINS.get());
        pins.tree.lock().insert(node.clone());
        pins.classes.fetch_or(1 << node.class(), SeqCst);
        pins.counts(node.class(), &node.range).for_each(|count| _ = count.fetch_add(1, SeqCst));
        Self(node, pins)
    }

    /// Whether this part still has all the pages that it had.
    pub fn is_whole(&self, part: Extent) -> bool {
        let range = part.address..part.address.saturating_add(part.length);
        range.is_empty()
            || self.0.lost.get().is_none_or(|map| map.as_ref().is_some_and(|map| self.0.visit(map, &range, false).0))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Self(node, pins) = self;
        // SAFETY: the node has been in this tree since `new`. It outlives the lock, as `self` has it too.
        drop(unsafe { pins.tree.lock().cursor_mut_from_ptr(Arc::as_ptr(node)).remove() });
        pins.counts(node.class(), &node.range).for_each(|count| _ = count.fetch_sub(1, SeqCst));
        pins.freed.fetch_sub(node.is_freed.load(Relaxed).into(), SeqCst);
    }
}

/// Whether this process has ever had a pin.
#[inline]
pub fn are_in_use() -> bool {
    PINS.peek().is_some()
}

/// Whether any pin is on memory that has been [`Change::Freed`].
#[inline]
pub fn cover_freed_memory() -> bool {
    PINS.peek().is_some_and(|pins| pins.freed.load(Relaxed) != 0)
}

/// Tells the owners of the pins in a range. When it returns, no copy relies on those pages.
#[inline]
pub fn note(range: Range<usize>, change: Change) {
    let Some(pins) = PINS.peek().filter(|_| !range.is_empty()) else { return };
    let (range, mut classes) = (range.start as u64..range.end as u64, pins.classes.load(Relaxed));
    while classes != 0 {
        let class = classes.trailing_zeros();
        classes &= classes - 1;
        if pins.counts(class, &range).any(|count| count.load(Relaxed) != 0) {
            note_in_class(pins, class, &range, change);
        }
    }
}

#[inline(never)]
fn note_in_class(pins: &Pins, class: u32, range: &Range<u64>, change: Change) {
    let (tree, mut owners) = (pins.tree.lock(), ArrayVec::<Arc<dyn Owner>, MAX_OWNERS>::new());
    let (first, end) = ((class, range.start.saturating_sub(1 << bits_of(class))), (class, range.end));
    for node in tree.range(Bound::Included(&first), Bound::Excluded(&end)).filter(|node| node.range.end > range.start) {
        if node.apply(pins, range, change) && !owners.iter().any(|known| Arc::ptr_eq(known, &node.owner)) {
            owners.try_push(node.owner.clone()).unwrap_or_else(|full| full.element().wait_for_copies());
        }
    }
    drop(tree);
    owners.iter().for_each(|owner| owner.wait_for_copies());
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[derive(Default)]
    struct Log(Mutex<Vec<(u32, bool)>>);

    impl Owner for Log {
        fn restrict(&self, key: u32, has_lost: bool) {
            self.0.lock().unwrap().push((key, has_lost));
        }

        fn wait_for_copies(&self) {}
    }

    #[test]
    fn exactly_the_pages_that_went_are_lost_in_pins_of_every_size() {
        let (log, page, base) = (Arc::new(Log::default()), rustix::param::page_size() as u64, 1 << 40);
        let at = |first: u64, count: u64| Extent { address: base + first * page, length: count * page };
        let pin = |memory, is_shared, key| Pin::new(memory, is_shared, log.clone(), key);
        let pins =
            [pin(at(0, 1), false, 0), pin(at(63, 1), false, 1), pin(at(0, 5000), false, 2), pin(at(63, 2), true, 3)];
        let range = |part: Extent| part.address as usize..(part.address + part.length) as usize;
        note(range(at(63, 3)), Change::Discarded);
        note(range(at(63, 3)), Change::Discarded);
        note(range(at(0, 1)), Change::MayFault);
        assert_eq!(*log.0.lock().unwrap(), [(1, true), (2, true), (0, false), (2, false)]);
        let lost: Vec<_> = (0..5000).filter(|&index| !pins[2].is_whole(at(index, 1))).collect();
        assert_eq!(lost, [63, 64, 65]);
        assert!(pins[2].is_whole(at(66, 4000)) && !pins[2].is_whole(at(0, 64)) && pins[3].is_whole(at(63, 2)));
    }
}
