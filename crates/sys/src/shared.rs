//! Memory that several processes map at once, and the types that may live in it.

use std::cell::UnsafeCell;
use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use rustix::fd::AsFd;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::arch::{prefetch_address, prefetch_address_for_write};
use crate::{Generation, Span};

/// A type that another process may overwrite at any moment.
///
/// # Safety
/// Every bit pattern is a valid value, every field is interior-mutable, and nothing in it is a pointer.
pub unsafe trait Shared: Sync {}

// SAFETY: an atomic integer has no invalid value.
unsafe impl Shared for AtomicU8 {}
// SAFETY: as above.
unsafe impl Shared for AtomicU16 {}
// SAFETY: as above.
unsafe impl Shared for AtomicU32 {}
// SAFETY: as above.
unsafe impl Shared for AtomicU64 {}
// SAFETY: an array adds no state to its elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}

/// Defines structures with a fixed layout that are [`Shared`] because each of their fields is.
#[macro_export]
macro_rules! shared_structs {
    ($($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty,)+
    })+) => {$(
        $(#[$meta])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $type,)+
        }

        // SAFETY: the bounds make the compiler check every field.
        unsafe impl $crate::Shared for $name where $($type: $crate::Shared,)+ {}
    )+};
}

/// Payload in shared memory. It is only ever copied, never borrowed.
#[repr(transparent)]
pub struct SharedBytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: the bytes are reached through raw copies alone, and a torn copy is still bytes.
unsafe impl<const N: usize> Sync for SharedBytes<N> {}
// SAFETY: as above.
unsafe impl<const N: usize> Shared for SharedBytes<N> {}

impl<const N: usize> SharedBytes<N> {
    #[inline(always)]
    pub fn span(&self, offset: usize, length: usize) -> Option<Span<'_>> {
        (offset <= N && length <= N - offset).then(|| {
            // SAFETY: the range lies inside `self`, which is interior-mutable.
            unsafe { Span::new(self.0.get() as usize + offset, length) }
        })
    }

    /// Starts to fetch these bytes, as far as they exist.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize, length: usize, for_write: bool) {
        let (start, end) = (self.0.get() as usize + offset, self.0.get() as usize + N.min(offset + length));
        for line in 0..end.saturating_sub(start).div_ceil(64) {
            if for_write { prefetch_address_for_write(start + 64 * line) } else { prefetch_address(start + 64 * line) }
        }
    }
}

/// How large a file may be. Growing one past that raises SIGXFSZ, which would end the program.
pub fn file_size_limit() -> usize {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.map_or(usize::MAX, |most| most as usize)
}

/// An anonymous file whose size nobody can change.
pub fn sealed_file(name: &str, size: usize) -> io::Result<OwnedFd> {
    if size > file_size_limit() {
        return Err(rustix::io::Errno::FBIG.into());
    }
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let file = crate::above_standard_streams(file)?;
    rustix::fs::ftruncate(&file, size as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Maps part of a sealed file, out of reach of `fork`, core dumps and `mlockall(MCL_FUTURE)`.
pub(crate) fn map_shared(file: BorrowedFd<'_>, offset: u64, size: usize) -> io::Result<*mut std::ffi::c_void> {
    let (access, page) = (ProtFlags::READ | ProtFlags::WRITE, rustix::param::page_size().min(size));
    // SAFETY: the kernel picks the address, so nothing is replaced, and each later call concerns that mapping alone.
    unsafe {
        // A locked mapping is filled at once, so it starts as one page, and grows once it is unlocked.
        let first = rustix::mm::mmap(ptr::null_mut(), page, access, MapFlags::SHARED, file, offset)?;
        let _ = rustix::mm::munlock(first, page);
        let address = rustix::mm::mremap(first, page, size, MremapFlags::MAYMOVE)
            .inspect_err(|_| _ = rustix::mm::munmap(first, page))?;
        rustix::mm::madvise(address, size, Advice::LinuxDontFork)?;
        rustix::mm::madvise(address, size, Advice::LinuxDontDump)?;
        crate::valgrind::hide_from_leak_search(address as usize, size);
        Ok(address)
    }
}

/// A mapping of an anonymous file that holds one `T`. Pages cost memory only once touched.
pub struct Segment<T: Shared> {
    root: NonNull<T>,
    generation: Generation,
    owns: PhantomData<T>,
}

// SAFETY: a segment hands out only `&T`, and `T` is `Sync`.
unsafe impl<T: Shared> Send for Segment<T> {}
// SAFETY: as above.
unsafe impl<T: Shared> Sync for Segment<T> {}

impl<T: Shared> Segment<T> {
    /// Makes a zeroed segment, and the descriptor by which other processes map it.
    pub fn create(name: &str) -> io::Result<(Self, OwnedFd)> {
        let file = sealed_file(name, size_of::<T>())?;
        Ok((Self::open(file.as_fd(), 0)?, file))
    }

    /// Maps another process's segment. A store to the first `read_only` bytes faults in the process that makes it.
    pub fn open(file: BorrowedFd<'_>, read_only: usize) -> io::Result<Self> {
        let size = size_of::<T>();
        if rustix::fs::fstat(file)?.st_size < size as i64 {
            return Err(rustix::io::Errno::PROTO.into());
        }
        let address = crate::reserve::draw_for(|| map_shared(file, 0, size))?;
        // SAFETY: the mapping is new, and as large as `T`.
        let segment = unsafe { Self::from_mapping(address)? };
        // SAFETY: the range is in the new mapping, which nothing refers to yet.
        unsafe { rustix::mm::mprotect(address, read_only.min(size), MprotectFlags::READ)? };
        Ok(segment)
    }

    /// # Safety
    /// The address is that of a shared mapping as large as `T`, which nothing else owns.
    pub(crate) unsafe fn from_mapping(address: *mut std::ffi::c_void) -> io::Result<Self> {
        let root = NonNull::new(address.cast()).ok_or(rustix::io::Errno::NOMEM)?;
        Ok(Self { root, generation: Generation::current(), owns: PhantomData })
    }
}

impl<T: Shared> Deref for Segment<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is as large as `T`, page-aligned and alive, and any bytes are a valid `T`.
        unsafe { self.root.as_ref() }
    }
}

impl<T: Shared> Drop for Segment<T> {
    fn drop(&mut self) {
        // A forked child has no such mapping, and may have put something else at its address.
        if self.generation.is_current() {
            // SAFETY: no borrow of the mapping outlives `self`.
            let _ = unsafe { rustix::mm::munmap(self.root.as_ptr().cast(), size_of::<T>()) };
        }
    }
}

/// A reference into something shared, such as a segment, that keeps it alive, and costs the data path no more than a plain one.
pub struct Part<T> {
    value: NonNull<T>,
    _whole: Arc<dyn Send + Sync>,
}

// SAFETY: a part hands out only `&T`, and `T` is `Sync`.
unsafe impl<T: Sync> Send for Part<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Part<T> {}

impl<T> Part<T> {
    pub fn new<Whole: Send + Sync + 'static>(whole: &Arc<Whole>, pick: impl FnOnce(&Whole) -> &T) -> Self {
        Self { value: pick(whole).into(), _whole: whole.clone() }
    }

    pub fn find<Whole: Send + Sync + 'static>(
        whole: &Arc<Whole>,
        find: impl FnOnce(&Whole) -> Option<&T>,
    ) -> Option<Self> {
        Some(Self { value: find(whole)?.into(), _whole: whole.clone() })
    }
}

impl<T> Deref for Part<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value was borrowed from the whole, which `self` keeps in its place and which nobody can borrow mutably.
        unsafe { self.value.as_ref() }
    }
}

/// Views shared words, from `offset`, as `count` values of `T`. `None` if they do not fit or are misaligned.
#[inline(always)]
pub fn view<T: Shared>(words: &[AtomicU64], offset: usize, count: usize) -> Option<&[T]> {
    let words = words.get(offset..)?;
    let start = words.as_ptr().cast::<T>();
    if !start.is_aligned() || count.checked_mul(size_of::<T>())? > size_of_val(words) {
        return None;
    }
    // SAFETY: checked to fit and be aligned; any bytes are valid for a `Shared` type.
    Some(unsafe { std::slice::from_raw_parts(start, count) })
}

/// Zeroes part of a segment, and gives its whole pages back to the system.
pub fn release_pages<T: Shared>(values: &[T]) {
    let page = rustix::param::page_size();
    let start = values.as_ptr() as usize;
    let end = start + size_of_val(values);
    let (first, last) = (start.next_multiple_of(page), end / page * page);
    let zero = |from: usize, to: usize| {
        // SAFETY: the range lies in `values`, which is interior-mutable throughout.
        let bytes = unsafe { std::slice::from_raw_parts(from as *const AtomicU8, to - from) };
        // Testing first keeps the loop cheap over what was never used.
        bytes.iter().filter(|byte| byte.load(Relaxed) != 0).for_each(|byte| byte.store(0, Relaxed));
    };
    // SAFETY: the pages lie in `values`, and zero is a valid value of every `Shared` type.
    if first < last && unsafe { rustix::mm::madvise(first as *mut _, last - first, Advice::LinuxRemove) }.is_ok() {
        zero(start, first);
        zero(last, end);
    } else {
        zero(start, end);
    }
}

/// Frees a vector's memory, and gives its whole pages back to the system, which the allocator might not.
pub fn release_vector<T>(mut values: Vec<T>) {
    values.clear();
    let (page, room) = (rustix::param::page_size(), values.spare_capacity_mut().as_mut_ptr_range());
    let (first, last) = (room.start.addr().next_multiple_of(page), room.end.addr() / page * page);
    if first < last {
        // SAFETY: the pages lie in the vector's allocation, and hold no value.
        let _ = unsafe { rustix::mm::madvise(first as *mut _, last - first, Advice::LinuxDontNeed) };
    }
}

/// Starts to fetch a cache line that will be read soon.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    prefetch_address(ptr::from_ref(value) as usize);
}

/// Starts to take a cache line away from other cores, ahead of a store to it.
#[inline(always)]
pub fn prefetch_for_write<T>(value: &T) {
    prefetch_address_for_write(ptr::from_ref(value) as usize);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_words_read_as_zero_and_their_neighbours_stay() {
        let (segment, _file) = Segment::<[AtomicU64; 2048]>::create("test").unwrap();
        segment.iter().for_each(|word| word.store(7, Relaxed));
        release_pages(&segment[3..2000]);
        let kept: Vec<usize> = (0..2048).filter(|&index| segment[index].load(Relaxed) != 0).collect();
        assert_eq!(kept, (0..3).chain(2000..2048).collect::<Vec<_>>());
    }

    #[test]
    fn a_view_never_leaves_its_words() {
        let words = [const { AtomicU64::new(0) }; 4];
        assert!(view::<AtomicU32>(&words, 1, 6).is_some());
        assert!(view::<AtomicU32>(&words, 1, 7).is_none());
        assert!(view::<AtomicU32>(&words, 5, 0).is_none());
        assert!(view::<AtomicU32>(&words, 0, usize::MAX).is_none());
    }
}
