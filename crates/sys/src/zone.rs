//! A large part of a shared file, of which a process maps only the windows that it touches.
//!
//! The windows of all files lie side by side in the address space, so they share page tables.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};

use rustix::mm::{MprotectFlags, MremapFlags};

use crate::shared::map_shared;
use crate::{Generation, ParentOnly, Segment, Shared, reserve, view};

/// The size of the first windows, which is a multiple of every page size.
pub const WINDOW_UNIT: usize = 64 << 10;
/// Windows double in size after this power of two of them, so about a hundred reach 4 GiB.
const STEP_BITS: u32 = 3;

/// A sealed file that processes share.
#[derive(Clone, Copy)]
pub enum ZoneFile<'a> {
    Kept(&'a Arc<ParentOnly>),
    /// The descriptor will be closed, as the process has no room for it.
    Lent(BorrowedFd<'a>),
}

enum Source {
    File(Arc<ParentOnly>),
    /// The address of a mapping of the zone's first page, from which `mremap` makes others without a descriptor.
    FirstPage(usize),
}

pub struct Zone {
    source: Source,
    start: usize,
    bytes: usize,
    is_read_only: bool,
    generation: Generation,
    /// The address of each window, or zero.
    windows: Box<[AtomicUsize]>,
    /// Repeats the first, where nearly all that is used lies.
    first_window: AtomicUsize,
}

/// The index of the window that holds this offset, and the power of two of its size.
#[inline(always)]
fn window_at(offset: usize) -> (usize, u32) {
    let unit = offset / WINDOW_UNIT;
    let shift = (unit | 1 << STEP_BITS).ilog2() - STEP_BITS;
    (((shift as usize) << STEP_BITS) + (unit >> shift), shift + WINDOW_UNIT.ilog2())
}

fn unmap(address: usize, size: usize) {
    // SAFETY: each caller passes a mapping of this module's, to which nothing refers.
    let _ = unsafe { rustix::mm::munmap(address as *mut _, size) };
}

impl Zone {
    /// The range lies in the file, and both its ends are multiples of [`WINDOW_UNIT`].
    pub fn new(file: ZoneFile<'_>, range: std::ops::Range<usize>, is_read_only: bool) -> io::Result<Self> {
        let source = match file {
            ZoneFile::Kept(file) => Source::File(file.clone()),
            ZoneFile::Lent(file) => {
                Source::FirstPage(
                    reserve::draw_for(|| map_shared(file, range.start as u64, crate::page_size()))? as usize
                )
            }
        };
        let windows = (0..=window_at(range.len()).0).map(|_| AtomicUsize::new(0)).collect();
        Ok(Self {
            source,
            start: range.start,
            bytes: range.len(),
            is_read_only,
            generation: Generation::current(),
            windows,
            first_window: AtomicUsize::new(0),
        })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The offsets that each window covers, in order. Nothing may lie across two.
    pub fn window_ranges(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        let from =
            |start: usize| (start < self.bytes).then(|| start..self.bytes.min(start + (1 << window_at(start).1)));
        std::iter::successors(from(0), move |last| from(last.end))
    }

    /// The words from this offset in bytes to the end of its window. `None` past the zone, or if it cannot be mapped.
    #[inline(always)]
    pub fn words(&self, offset: usize) -> Option<&[AtomicU64]> {
        let (index, bits) = window_at(offset);
        let (within, left) = (offset & ((1 << bits) - 1) & !7, self.bytes.checked_sub(offset & !7)?);
        let address = match self.windows.get(index)?.load(Acquire) {
            0 => self.map_window(offset)?,
            address => address,
        };
        // SAFETY: the window is mapped for as long as `self` lives, and any bytes are valid atomics.
        Some(unsafe {
            std::slice::from_raw_parts((address + within) as *const AtomicU64, left.min((1 << bits) - within) / 8)
        })
    }

    /// Takes the zone as an array, whose elements are a power of two apart.
    #[inline(always)]
    pub fn element<T: Shared>(&self, index: usize) -> Option<&T> {
        let (stride, first) = (size_of::<T>().next_power_of_two(), self.first_window.load(Acquire));
        if index < WINDOW_UNIT / stride && first != 0 {
            // SAFETY: the window is whole, aligned, and mapped for as long as `self` lives. Any bytes are a valid `T`.
            return Some(unsafe { &*((first + index * stride) as *const T) });
        }
        self.later_element(index, stride)
    }

    #[inline(never)]
    fn later_element<T: Shared>(&self, index: usize, stride: usize) -> Option<&T> {
        let element = view(self.words(index.checked_mul(stride)?)?, 0, 1)?.first();
        if self.bytes >= WINDOW_UNIT && self.first_window.load(Relaxed) == 0 {
            self.first_window.store(self.windows[0].load(Acquire), Release);
        }
        element
    }

    /// Maps one value by itself, for as long as the result lives. The offset is a multiple of [`WINDOW_UNIT`].
    pub fn segment<T: Shared>(&self, offset: usize) -> io::Result<Segment<T>> {
        if offset.saturating_add(size_of::<T>()) > self.bytes {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        // SAFETY: the mapping is new, shared, and as large as `T`.
        unsafe { Segment::from_mapping(self.map(offset, size_of::<T>())?) }
    }

    fn map(&self, offset: usize, size: usize) -> io::Result<*mut c_void> {
        match &self.source {
            Source::File(file) => map_shared(file.as_fd(), (self.start + offset) as u64, size),
            Source::FirstPage(page) => {
                // SAFETY: with an old size of zero the kernel leaves that mapping alone, and picks the new one's address.
                let whole = unsafe { rustix::mm::mremap(*page as *mut _, 0, offset + size, MremapFlags::MAYMOVE)? };
                unmap(whole as usize, offset);
                Ok(whole.wrapping_byte_add(offset))
            }
        }
    }

    #[cold]
    fn map_window(&self, offset: usize) -> Option<usize> {
        let range = self.window_ranges().find(|range| range.contains(&offset))?;
        let address = reserve::draw_for(|| self.map(range.start, range.len())).ok()?;
        // SAFETY: the range is the new mapping, which nothing refers to yet.
        let is_ready =
            !self.is_read_only || unsafe { rustix::mm::mprotect(address, range.len(), MprotectFlags::READ) }.is_ok();
        let window = &self.windows[window_at(offset).0];
        if !is_ready || window.compare_exchange(0, address as usize, AcqRel, Acquire).is_err() {
            unmap(address as usize, range.len());
        }
        Some(window.load(Acquire)).filter(|&address| address != 0)
    }
}

impl Drop for Zone {
    fn drop(&mut self) {
        // A forked child has no such mappings, and may have put something else at their addresses.
        if self.generation.is_current() {
            let mapped =
                self.window_ranges().zip(&self.windows).map(|(range, window)| (window.load(Relaxed), range.len()));
            mapped.filter(|&(address, _)| address != 0).for_each(|(address, size)| unmap(address, size));
            if let Source::FirstPage(page) = self.source {
                unmap(page, crate::page_size());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_without_a_descriptor_sees_every_window_of_one_that_has_it() {
        let (range, file) = (WINDOW_UNIT..102 * WINDOW_UNIT, crate::sealed_file("test", 103 * WINDOW_UNIT).unwrap());
        let lent = Zone::new(ZoneFile::Lent(file.as_fd()), range.clone(), true).unwrap();
        let kept = Zone::new(ZoneFile::Kept(&Arc::new(file.into())), range.clone(), false).unwrap();
        for (index, window) in kept.window_ranges().enumerate() {
            assert_eq!((window_at(window.start).0, kept.words(window.start).unwrap().len()), (index, window.len() / 8));
            kept.words(window.end - 8).unwrap()[0].store(window.end as u64, Relaxed);
            assert_eq!(lent.words(window.end - 8).unwrap()[0].load(Relaxed), window.end as u64);
        }
        assert!(kept.element::<AtomicU64>(range.len() / 8).is_none());
    }
}
