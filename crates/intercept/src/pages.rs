//! Makes the system calls that can take pages away, and works out which they took.
//!
//! All of it runs inside allocators, in signals' handlers and in children of any kind, so nothing here allocates.

use std::ffi::c_long;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use sys::pins::{self, Change, Hold, Scope};
use sys::{Extent, FileId, page_size};

const MADV_DONTNEED_LOCKED: i32 = 24;
const MADV_GUARD_INSTALL: i32 = 102;
const NO_MEMORY: isize = -libc::ENOMEM as isize;

/// Whether [`system_call`] has to see this call.
#[inline]
pub fn may_take_pages(number: c_long) -> bool {
    use libc::*;
    [
        SYS_mmap,
        SYS_munmap,
        SYS_mremap,
        SYS_madvise,
        SYS_mprotect,
        SYS_pkey_mprotect,
        SYS_brk,
        SYS_shmat,
        SYS_shmdt,
        SYS_remap_file_pages,
    ]
    .contains(&number)
}

#[inline]
pub fn is_error(result: isize) -> bool {
    (-4095..0).contains(&result)
}

/// The pages that a call on this range concerns. It fails, and so concerns none, unless the range starts at a page.
#[inline]
fn pages(address: usize, length: usize) -> Range<u64> {
    let mask = page_size() - 1;
    let end = address.checked_add(length).and_then(|end| end.checked_add(mask)).filter(|_| address & mask == 0);
    address as u64..end.map_or(address, |end| end & !mask) as u64
}

#[inline]
fn has(flags: usize, wanted: i32) -> bool {
    flags as i32 & wanted == wanted
}

/// A call that the program has asked for.
#[derive(Clone, Copy)]
struct Call {
    number: c_long,
    arguments: [usize; 6],
}

/// Returns the kernel's own answer, in which an error is its negated number.
///
/// # Safety
/// The program has asked for this call.
#[inline]
pub unsafe fn system_call(number: c_long, arguments: [usize; 6]) -> isize {
    let call = Call { number, arguments };
    match number {
        libc::SYS_mmap => call.map(),
        _ if pins::are_in_use() => call.follow(),
        _ => call.make(),
    }
}

/// Runs a call that moves the program break from `before` to `wanted` if it can, and returns where the break then is.
pub fn moving_break(before: usize, wanted: usize, call: impl FnOnce() -> usize) -> usize {
    let above = |address: usize| (address as u64).checked_next_multiple_of(page_size() as u64).unwrap_or(u64::MAX);
    pins::holding(Scope::Range(above(wanted)..above(before)), |hold| {
        let now = call();
        hold.record(above(now)..above(before), Change::Unmapped);
        now
    })
}

impl Call {
    #[inline]
    fn make(self) -> isize {
        // SAFETY: the program has asked for this call, on this range or on one that holds it.
        unsafe { sys::system_call(self.number, self.arguments) }
    }

    #[inline]
    fn range(self) -> Range<u64> {
        pages(self.arguments[0], self.arguments[1])
    }

    /// The same call on a part of its range.
    fn on(mut self, part: Range<u64>) -> Self {
        self.arguments[..2].copy_from_slice(&[part.start as usize, (part.end - part.start) as usize]);
        self
    }

    /// Makes it with copies held off `scope`. If any region is there, `record` says what has come of it.
    #[inline]
    fn held(self, scope: Scope, record: impl FnOnce(&Hold, isize)) -> isize {
        pins::holding(scope, |hold| {
            let result = self.make();
            if !hold.is_empty() {
                record(hold, result);
            }
            result
        })
    }

    /// For a call that makes the change to all of its range, or fails and makes none.
    #[inline]
    fn changing(self, scope: Scope, change: Change) -> isize {
        let range = scope.range();
        self.held(scope, |hold, result| hold.record(if result == 0 { range } else { 0..0 }, change))
    }

    fn follow(self) -> isize {
        let [first, _, third, fourth, ..] = self.arguments;
        match self.number {
            libc::SYS_munmap | libc::SYS_remap_file_pages => {
                self.changing(Scope::Range(self.range()), Change::Unmapped)
            }
            libc::SYS_shmdt => self.changing(Scope::Segment(first as u64), Change::Detached),
            libc::SYS_pkey_mprotect if fourth as i32 > 0 => self.protect(Change::Keyed),
            libc::SYS_mprotect | libc::SYS_pkey_mprotect => self.protect(protection(third)),
            libc::SYS_madvise => match third as i32 {
                libc::MADV_FREE => self.around_pins(),
                libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED => self.discard(Change::Discarded),
                libc::MADV_REMOVE | MADV_GUARD_INSTALL => self.discard(Change::Unmapped),
                _ => self.make(),
            },
            libc::SYS_brk if first != 0 => {
                let before = Self { arguments: [0; 6], ..self }.make();
                moving_break(before as usize, first, || self.make() as usize) as isize
            }
            libc::SYS_shmat => self.attach(),
            libc::SYS_mremap => self.remap(),
            _ => self.make(),
        }
    }

    /// The part of its range that a call which failed has got through. The kernel goes from mapping to mapping, and stops at
    /// the first that it refuses. To repeat the call on what comes before that changes nothing.
    fn part_done(self, is_done: impl Fn(isize) -> bool) -> Range<u64> {
        let (Range { start, end }, page) = (self.range(), page_size() as u64);
        let (mut done, mut refused) = (start, end);
        while refused - done > page {
            let middle = done + (refused - done) / page / 2 * page;
            *(if is_done(self.on(start..middle).make()) { &mut done } else { &mut refused }) = middle;
        }
        start..done
    }

    /// For a call that the kernel carries out mapping by mapping.
    fn in_steps(self, change: Change, is_done: impl Fn(isize) -> bool) -> isize {
        self.held(Scope::Range(self.range()), |hold, result| {
            hold.record(if is_done(result) { self.range() } else { self.part_done(is_done) }, change);
        })
    }

    fn protect(self, change: Change) -> isize {
        self.in_steps(change, |result| result == 0)
    }

    /// Across a hole, `madvise` fails and still discards all that is mapped.
    fn discard(self, change: Change) -> isize {
        self.in_steps(change, |result| result == 0 || result == NO_MEMORY)
    }

    /// A pin defeats `MADV_FREE`, so registered pages are left out of the call.
    fn around_pins(self) -> isize {
        let (Range { mut start, end }, mut result) = (self.range(), 0);
        if pins::find(&(start..end), true).is_none() {
            return self.make();
        }
        while let Some(free) = pins::find(&(start..end), false).filter(|_| result == 0 || result == NO_MEMORY) {
            start = pins::find(&(free + 1..end), true).unwrap_or(end);
            result = Some(self.on(free..start).make()).filter(|&part| part != 0).unwrap_or(result);
        }
        result
    }

    /// For a call that maps `length` bytes, over `replaced` if that is not empty. `mapped` says what a range then holds. It
    /// may be what a region had there before.
    #[inline]
    fn mapping(self, replaced: Range<u64>, length: usize, mapped: impl Fn() -> Option<[Change; 2]>) -> isize {
        let record = |hold: &Hold, range: &Range<u64>, changes: &[Change]| {
            changes.iter().for_each(|&change| hold.record(range.clone(), change));
        };
        let result = self.held(Scope::Range(replaced.clone()), |hold, result| match is_error(result) {
            true => record_holes(hold, replaced.clone()),
            false => record(hold, &replaced, mapped().as_ref().map_or(&[Change::Unmapped], |changes| changes)),
        });
        let range = pages(result as usize, length);
        if !is_error(result)
            && replaced.is_empty()
            && pins::find(&range, true).is_some()
            && let Some(changes) = mapped()
        {
            pins::holding(Scope::Range(range.clone()), |hold| record(hold, &range, &changes));
        }
        result
    }

    #[inline]
    fn map(self) -> isize {
        let [_, length, access, flags, descriptor, offset] = self.arguments;
        let is_of_file = has(flags, libc::MAP_SHARED) && !has(flags, libc::MAP_ANONYMOUS) && descriptor as i32 >= 0;
        // SAFETY: the program has lent the descriptor to this call. It is only asked about, which fails if it is not open.
        let descriptor = is_of_file.then(|| unsafe { BorrowedFd::borrow_raw(descriptor as i32) });
        let file = descriptor.and_then(sys::note_mapped_file);
        if !pins::are_in_use() {
            return self.make();
        }
        let replaces = has(flags, libc::MAP_FIXED) && !has(flags, libc::MAP_FIXED_NOREPLACE);
        self.mapping(if replaces { self.range() } else { 0..0 }, length, || {
            let is_unique = rustix::fs::fstatfs(descriptor?).is_ok_and(|system| sys::keeps_files_in_memory(&system));
            Some([Change::Mapped { file: file?, offset: offset as u64, is_unique }, protection(access)])
        })
    }

    fn attach(self) -> isize {
        let [id, address, flags, ..] = self.arguments;
        // SAFETY: all zeroes are a valid description, which the call fills in or leaves.
        let length = unsafe {
            let mut segment: libc::shmid_ds = std::mem::zeroed();
            sys::system_call(libc::SYS_shmctl, [id, libc::IPC_STAT as usize, (&raw mut segment).addr(), 0, 0, 0]);
            segment.shm_segsz
        };
        let replaced = if has(flags, libc::SHM_REMAP) { pages(address & !(page_size() - 1), length) } else { 0..0 };
        self.mapping(replaced, length, || {
            let mapped = Change::Mapped { file: FileId::of_segment(id as i32), offset: 0, is_unique: true };
            Some([mapped, Change::Protected { may_read: true, may_write: !has(flags, libc::SHM_RDONLY) }])
        })
    }

    fn remap(self) -> isize {
        let [address, _, new_length, flags, to, _] = self.arguments;
        let (old, target) = (self.range(), if has(flags, libc::MREMAP_FIXED) { pages(to, new_length) } else { 0..0 });
        pins::holding(Scope::Range(target.clone()), |at_target| {
            let result = self.held(Scope::Range(old.clone()), |hold, result| match result {
                _ if is_error(result) => record_holes(hold, old.clone()),
                _ if result as usize == address => {
                    hold.record(pages(address, new_length).end..old.end, Change::Unmapped)
                }
                _ if has(flags, libc::MREMAP_DONTUNMAP) => hold.record(old.clone(), Change::Discarded),
                _ => hold.record(old.clone(), Change::Unmapped),
            });
            match is_error(result) {
                true => record_holes(at_target, target.clone()),
                false => at_target.record(target.clone(), Change::Unmapped),
            }
            result
        })
    }
}

fn protection(access: usize) -> Change {
    Change::Protected { may_read: has(access, libc::PROT_READ), may_write: has(access, libc::PROT_WRITE) }
}

/// A call that replaces a mapping may fail after it has removed the old one.
fn record_holes(hold: &Hold, Range { mut start, end }: Range<u64>) {
    let page = page_size() as u64;
    while let Some(first) = pins::find(&(start..end), true).filter(|_| !hold.is_empty()) {
        start = pins::find(&(first + 1..end), false).unwrap_or(end);
        if !sys::is_mapped(Extent { address: first, length: start - first }) {
            let holes =
                (first..start).step_by(page as usize).filter(|&address| !sys::is_mapped(Extent { address, length: 1 }));
            holes.for_each(|address| hold.record(address..address + page, Change::Unmapped));
        }
    }
}
