//! Which addresses any pin covers. It is asked without a lock, so that a call that touches no region takes none.
//!
//! It is a radix tree in which a range counts at the few entries that lie wholly within it. Tables are reused and never
//! freed. Those on the way to a pin stay in place, so a reader that races with a writer finds every pin that lasts.

use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::*};

use crate::Unpoisoned;

/// No page is smaller than two to this power.
const PAGE_BITS: u32 = 12;
const INDEX_BITS: u32 = 6;
const ROOT_SHIFT: u32 = PAGE_BITS + 8 * INDEX_BITS;

#[derive(Default)]
struct Entry {
    /// The pins that cover all of it, and those that cover a part and so count further down.
    whole: AtomicU32,
    partial: AtomicU32,
    below: AtomicPtr<Table>,
}

struct Table([Entry; 1 << INDEX_BITS]);

impl Default for Table {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Entry::default()))
    }
}

impl Entry {
    #[inline]
    fn below(&self) -> Option<&'static Table> {
        // SAFETY: the pointer is null or comes from a leaked box.
        unsafe { self.below.load(Acquire).as_ref() }
    }
}

impl Table {
    /// The entries from address `first` to address `last`, each with its part of those.
    #[inline]
    fn entries(&self, shift: u32, first: u64, last: u64) -> impl Iterator<Item = (&Entry, u64, u64)> {
        (first >> shift..(last >> shift) + 1).map(move |number| {
            let (start, entry) = (number << shift, &self.0[number as usize % self.0.len()]);
            (entry, first.max(start), last.min(start | ((1 << shift) - 1)))
        })
    }

    fn count(&self, shift: u32, (first, last): (u64, u64), change: i32, spare: &mut Vec<&'static Table>) {
        let add = |count: &AtomicU32| {
            count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
            count.load(Relaxed)
        };
        for (entry, first, last) in self.entries(shift, first, last) {
            if shift == PAGE_BITS || last - first == (1 << shift) - 1 {
                add(&entry.whole);
                continue;
            }
            let below = entry.below().or_else(|| spare.pop()).unwrap_or_else(|| Box::leak(Box::default()));
            below.count(shift - INDEX_BITS, (first, last), change, spare);
            if add(&entry.partial) == 0 {
                entry.below.store(ptr::null_mut(), Relaxed);
                spare.push(below);
            } else {
                entry.below.store(ptr::from_ref(below).cast_mut(), Release);
            }
        }
    }

    fn find(&self, shift: u32, (first, last): (u64, u64), is_covered: bool) -> Option<u64> {
        self.entries(shift, first, last).find_map(|(entry, first, last)| {
            match (entry.whole.load(Relaxed) != 0, entry.below().filter(|_| shift != PAGE_BITS)) {
                (false, Some(below)) => below.find(shift - INDEX_BITS, (first, last), is_covered),
                (state, _) => (state == is_covered).then_some(first),
            }
        })
    }
}

#[derive(Default)]
pub(super) struct Coverage {
    root: Table,
    /// Writers hold its lock. They allocate, and so may become readers meanwhile.
    spare: Mutex<Vec<&'static Table>>,
}

impl Coverage {
    /// Counts a pin in with 1, and out with -1. The range is not empty.
    pub fn count(&self, range: &Range<u64>, change: i32) {
        self.root.count(ROOT_SHIFT, (range.start, range.end - 1), change, &mut self.spare.locked());
    }

    /// The first address of a range whose page is covered, or the first whose page is not.
    #[inline]
    pub fn find(&self, range: &Range<u64>, is_covered: bool) -> Option<u64> {
        (!range.is_empty()).then(|| self.root.find(ROOT_SHIFT, (range.start, range.end - 1), is_covered))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_of_every_size_are_found_exactly_and_leave_nothing() {
        let (coverage, page) = (Coverage::default(), 1 << PAGE_BITS);
        let ranges = [5 * page..6 * page, 63 * page..4200 * page, 1 << 40..(1 << 46) + page];
        ranges.iter().chain(&ranges).for_each(|range| coverage.count(range, 1));
        ranges.iter().for_each(|range| coverage.count(range, -1));
        let mut from = 0;
        for range in &ranges {
            assert_eq!(coverage.find(&(from..u64::MAX), true), Some(range.start));
            assert_eq!(coverage.find(&(range.start..u64::MAX), false), Some(range.end));
            from = range.end;
        }
        assert_eq!(coverage.find(&(from..u64::MAX), true), None);
        ranges.iter().for_each(|range| coverage.count(range, -1));
        assert!(coverage.root.0.iter().all(|entry| entry.below().is_none() && entry.whole.load(Relaxed) == 0));
    }
}
