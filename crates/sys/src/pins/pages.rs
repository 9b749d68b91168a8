//! What has become of the pages of one pin. Only a holder of the pins' lock changes it.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Extent, FileId, Inspection, SharedPart, page_size};

/// What a call has done to a range.
#[derive(Clone, Copy)]
pub enum Change {
    Unmapped,
    /// Private pages have been dropped. Shared ones stay in their file.
    Discarded,
    /// The System V segment that was attached at the range's start has gone, however long it was.
    Detached,
    /// A file has been mapped there, shared, from this offset on. If the file `is_unique`, no earlier one had its id.
    Mapped {
        file: FileId,
        offset: u64,
        is_unique: bool,
    },
    Protected {
        may_read: bool,
        may_write: bool,
    },
    /// It has been given a protection key, which each thread may lock, and which later calls of `mprotect` keep.
    Keyed,
}

pub(super) struct Pages {
    pub range: Range<u64>,
    writes: bool,
    shared: Vec<SharedPart>,
    /// A bit for each page. It is empty if the pin only has to know whether any has gone.
    lost: Box<[AtomicU64]>,
    lost_count: AtomicU64,
    /// The start and end of a range that holds every page which the processor may not touch.
    protected: [AtomicU64; 2],
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

impl Pages {
    pub fn new(memory: Extent, found: Inspection, writes: bool, is_on_demand: bool) -> Self {
        let page = page_size() as u64;
        let range = memory.address / page * page..(memory.address + memory.length).next_multiple_of(page);
        let words = if is_on_demand { 0 } else { ((range.end - range.start) / page).div_ceil(64) };
        Self {
            writes,
            shared: found.shared,
            lost: (0..words).map(|_| AtomicU64::new(0)).collect(),
            lost_count: AtomicU64::new(0),
            protected: if found.is_write_only { [range.start, range.end] } else { [0; 2] }.map(AtomicU64::new),
            range,
        }
    }

    /// The words that have the bits of a range's pages, each with the mask of those.
    fn bits(&self, range: &Range<u64>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let (part, page) = (overlap(range, &self.range), page_size() as u64);
        let (first, end) = match part.is_empty() {
            true => (0, 0),
            false => ((part.start - self.range.start) / page, (part.end - self.range.start).div_ceil(page)),
        };
        (first / 64..end.div_ceil(64).min(self.lost.len() as u64)).map(move |word| {
            let mask = u64::MAX << first.saturating_sub(word * 64) & u64::MAX >> ((word + 1) * 64).saturating_sub(end);
            (&self.lost[word as usize], mask)
        })
    }

    fn lose(&self, range: &Range<u64>) {
        let newly = |(word, mask): (&AtomicU64, u64)| u64::from((mask & !word.fetch_or(mask, Relaxed)).count_ones());
        let is_uncounted = self.lost.is_empty() && !overlap(range, &self.range).is_empty();
        self.lost_count.fetch_add(self.bits(range).map(newly).sum::<u64>() + u64::from(is_uncounted), Relaxed);
    }

    fn regain(&self, range: &Range<u64>) {
        let newly = |(word, mask): (&AtomicU64, u64)| u64::from((mask & word.fetch_and(!mask, Relaxed)).count_ones());
        self.lost_count.fetch_sub(self.bits(range).map(newly).sum(), Relaxed);
    }

    /// Loses a range but for the shared parts that `stays` picks.
    fn lose_except(&self, range: &Range<u64>, stays: impl Fn(&SharedPart) -> bool) {
        let mut from = range.start;
        for part in self.shared.iter().filter(|part| stays(part)) {
            self.lose(&(from..part.range.start.min(range.end)));
            from = from.max(part.range.end);
        }
        self.lose(&(from..range.end));
    }

    fn protect(&self, range: Range<u64>) {
        let [start, end] = &self.protected;
        let before = if self.is_protected() { start.load(Relaxed)..end.load(Relaxed) } else { range.clone() };
        start.store(range.start.min(before.start), Relaxed);
        end.store(range.end.max(before.end), Relaxed);
    }

    pub fn segments_at(&self, address: u64) -> impl Iterator<Item = &SharedPart> {
        self.shared.iter().filter(move |part| part.file.is_segment() && part.origin == address)
    }

    pub fn apply(&self, range: &Range<u64>, change: Change) {
        match change {
            Change::Unmapped => self.lose(range),
            Change::Discarded => self.lose_except(range, |_| true),
            Change::Detached => self.segments_at(range.start).for_each(|part| self.lose(&part.range)),
            Change::Mapped { file, offset, is_unique } => {
                // On overlayfs and Btrfs, a file's device is not that of its mapping.
                let is_same = |part: &SharedPart| {
                    (part.origin, part.file.inode) == (range.start.wrapping_sub(offset), file.inode)
                        && (part.file.device == file.device || !is_unique)
                };
                self.lose_except(range, is_same);
                let regained = self.shared.iter().filter(|part| is_unique && is_same(part));
                regained.for_each(|part| self.regain(&overlap(&part.range, range)));
            }
            Change::Protected { may_read: true, may_write } if may_write || !self.writes => {
                let [start, end] = &self.protected;
                if range.contains(&start.load(Relaxed)) {
                    start.store(range.end, Relaxed);
                } else if range.contains(&end.load(Relaxed).wrapping_sub(1)) {
                    end.store(range.start, Relaxed);
                }
            }
            Change::Protected { .. } => self.protect(overlap(range, &self.range)),
            Change::Keyed => self.protect(0..u64::MAX),
        }
    }

    pub fn has_lost(&self) -> bool {
        self.lost_count.load(Relaxed) != 0
    }

    pub fn is_protected(&self) -> bool {
        self.protected[0].load(Relaxed) < self.protected[1].load(Relaxed)
    }

    pub fn are_whole(&self, range: &Range<u64>) -> bool {
        self.bits(range).all(|(word, mask)| word.load(Relaxed) & mask == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(first: u64, end: u64) -> Range<u64> {
        first * page_size() as u64..end * page_size() as u64
    }

    const FILE: FileId = FileId { device: 1, inode: 7 };

    /// Pages 10 to 209, of which 70 to 79 are the start of a file.
    fn pages() -> Pages {
        let shared = vec![SharedPart { range: at(70, 80), origin: at(70, 80).start, file: FILE }];
        let memory = Extent { address: at(10, 210).start + 1, length: at(0, 200).end - 2 };
        Pages::new(memory, Inspection { shared, ..Inspection::default() }, true, false)
    }

    fn lost(pages: &Pages) -> Vec<u64> {
        (0..300).filter(|&page| !pages.are_whole(&at(page, page + 1))).collect()
    }

    #[test]
    fn discarding_spares_shared_pages() {
        let pages = pages();
        pages.apply(&at(68, 82), Change::Discarded);
        pages.apply(&at(209, 250), Change::Discarded);
        assert_eq!(lost(&pages), [68, 69, 80, 81, 209]);
    }

    #[test]
    fn only_the_same_part_of_the_same_file_brings_pages_back() {
        let (pages, page) = (pages(), page_size() as u64);
        pages.apply(&at(72, 75), Change::Unmapped);
        pages.apply(&at(72, 73), Change::Mapped { file: FILE, offset: 0, is_unique: true });
        pages.apply(&at(73, 77), Change::Mapped { file: FILE, offset: 3 * page, is_unique: false });
        assert_eq!(lost(&pages), [72, 73, 74]);
        pages.apply(&at(70, 80), Change::Mapped { file: FILE, offset: 0, is_unique: true });
        assert!(lost(&pages).is_empty() && !pages.has_lost());
    }

    #[test]
    fn pages_count_as_protected_until_all_have_their_access_back() {
        let pages = pages();
        let protect = |range, may_write| {
            pages.apply(&range, Change::Protected { may_read: true, may_write });
            pages.is_protected()
        };
        let steps =
            [(at(0, 20), false), (at(30, 40), false), (at(0, 35), true), (at(35, 50), true), (at(11, 12), false)];
        assert_eq!(steps.map(|(range, may_write)| protect(range, may_write)), [true, true, true, false, true]);
        assert!(!protect(at(11, 12), true) && !pages.has_lost());
    }
}
