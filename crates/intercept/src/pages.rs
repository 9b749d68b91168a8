//! Which pages a system call or the allocator takes away. All of it runs inside allocators, so nothing here allocates.

use std::ffi::{c_long, c_void};
use std::ops::Range;

use sys::page_size;
use sys::pins::{self, Change};

const MADV_DONTNEED_LOCKED: i32 = 24;
const MADV_GUARD_INSTALL: i32 = 102;

/// The flags in the word before a block of glibc's, beside its size.
const IS_MAPPED: usize = 2;
const IN_THREAD_HEAP: usize = 4;
/// A thread's heap is aligned to this size, and its third word says how much of it is in use.
const THREAD_HEAP: usize = 64 << 20;
/// Freeing a block of up to this size never returns memory to the kernel.
const FAST_BLOCK: usize = 128;

unsafe extern "C" {
    static __curbrk: usize;
    fn __libc_free(block: *mut c_void);
}

/// The pages that a call on this range concerns. It fails, and so concerns none, unless the range starts at a page.
fn pages(address: usize, length: usize) -> Range<usize> {
    let end = address.checked_add(length).and_then(|end| end.checked_next_multiple_of(page_size()));
    address..end.filter(|_| address.is_multiple_of(page_size())).unwrap_or(address)
}

/// The whole pages from `start` on that lie before `end`, or hold it.
fn tail(start: usize, end: usize) -> Range<usize> {
    start.next_multiple_of(page_size())..end.next_multiple_of(page_size())
}

pub fn program_break() -> usize {
    // SAFETY: glibc keeps the word, which any thread may be changing.
    unsafe { (&raw const __curbrk).read_volatile() }
}

/// Runs a system call, and reports the pages that it takes. `arguments` has as many as matter.
#[inline]
pub fn around(number: c_long, arguments: &[usize], call: impl FnOnce() -> isize) -> isize {
    if !pins::are_in_use() {
        return call();
    }
    let [first, second, third, fourth, fifth] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    let has = |flags: usize, wanted: i32| flags as i32 & wanted == wanted;
    match number {
        libc::SYS_munmap => pins::note(pages(first, second), Change::Unmapped),
        libc::SYS_mmap if has(fourth, libc::MAP_FIXED) && !has(fourth, libc::MAP_FIXED_NOREPLACE) => {
            pins::note(pages(first, second), Change::Unmapped);
        }
        libc::SYS_mprotect if has(third, libc::PROT_READ | libc::PROT_WRITE) => {}
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => pins::note(pages(first, second), Change::MayFault),
        libc::SYS_madvise => match third as i32 {
            libc::MADV_DONTNEED | libc::MADV_FREE | MADV_DONTNEED_LOCKED => {
                pins::note(pages(first, second), Change::Discarded)
            }
            libc::MADV_REMOVE | MADV_GUARD_INSTALL => pins::note(pages(first, second), Change::Unmapped),
            _ => {}
        },
        libc::SYS_brk if first != 0 => pins::note(tail(first, program_break()), Change::Unmapped),
        libc::SYS_shmdt => pins::note(pages(first, attached_size(first)), Change::Unmapped),
        libc::SYS_shmat if has(third, libc::SHM_REMAP) => {
            pins::note(pages(second & !(page_size() - 1), segment_size(first as i32)), Change::Unmapped);
        }
        libc::SYS_mremap => {
            if has(fourth, libc::MREMAP_FIXED) {
                pins::note(pages(fifth, third), Change::Unmapped);
            }
            pins::note(pages(first, second), Change::MayFault);
            let address = call();
            if address != -1 {
                let kept = if address as usize == first { third } else { 0 };
                pins::note(tail(first + kept, first + second), Change::Unmapped);
            }
            return address;
        }
        _ => {}
    }
    call()
}

fn segment_size(id: i32) -> usize {
    // SAFETY: all zeroes are a valid description, which the call fills in or leaves.
    unsafe {
        let mut segment: libc::shmid_ds = std::mem::zeroed();
        libc::shmctl(id, libc::IPC_STAT, &raw mut segment);
        segment.shm_segsz
    }
}

/// `shmdt` does not say how long its segment is. No allocator calls it, so this one may allocate.
fn attached_size(address: usize) -> usize {
    sys::segment_at(address as u64).map_or(0, segment_size)
}

/// Runs a call of the allocator's that may give the end of the main heap back.
pub fn around_trim<T>(call: impl FnOnce() -> T) -> T {
    let (before, result) = (program_break(), call());
    pins::note(tail(program_break(), before), Change::Unmapped);
    result
}

/// glibc calls the kernel directly, so its `free` and `realloc` are followed instead. Other allocators call `munmap`.
#[derive(Clone, Copy)]
pub struct Allocator {
    is_glibc: bool,
}

impl Allocator {
    #[inline]
    pub fn with_free(free: *mut c_void) -> Self {
        Self { is_glibc: free.addr() == __libc_free as unsafe extern "C" fn(_) as usize }
    }

    /// The bytes of a block, and its flags.
    #[inline]
    unsafe fn block(self, block: *mut c_void) -> Option<(Range<usize>, usize)> {
        // SAFETY: the caller's block is glibc's, so it follows its size. Under Valgrind it is not.
        let word = (self.is_glibc && !block.is_null() && !sys::is_under_valgrind())
            .then(|| unsafe { block.cast::<usize>().sub(1).read() })?;
        Some((block.addr()..(block.addr() - 16).saturating_add(word & !7), word & 7))
    }

    /// # Safety
    /// `block` is null, or is the allocator's.
    #[inline]
    pub unsafe fn around_free(self, block: *mut c_void, call: impl FnOnce()) {
        // SAFETY: passed on.
        match unsafe { self.block(block) } {
            None => call(),
            Some((bytes, flags)) if flags & IS_MAPPED != 0 => {
                pins::note(bytes, Change::Unmapped);
                call();
            }
            Some((bytes, flags)) => around_heap(bytes, flags, call),
        }
    }

    /// # Safety
    /// As for [`Self::around_free`].
    pub unsafe fn around_realloc(
        self,
        block: *mut c_void,
        size: usize,
        call: impl FnOnce() -> *mut c_void,
    ) -> *mut c_void {
        // SAFETY: passed on.
        let Some((bytes, flags)) = (unsafe { self.block(block) }) else { return call() };
        if flags & IS_MAPPED == 0 {
            return around_heap(bytes, flags, call);
        }
        pins::note(bytes.clone(), Change::MayFault);
        let moved = call();
        match moved {
            _ if moved == block => pins::note(tail(bytes.start + size, bytes.end), Change::Unmapped),
            _ if moved.is_null() && size != 0 => {}
            _ => pins::note(bytes, Change::Unmapped),
        }
        moved
    }
}

/// A block in a heap keeps its pages, and a region on it goes on working, until some call shrinks that heap.
#[inline]
fn around_heap<T>(bytes: Range<usize>, flags: usize, call: impl FnOnce() -> T) -> T {
    pins::note(bytes.clone(), Change::Freed);
    if !pins::cover_freed_memory() || bytes.len() <= FAST_BLOCK {
        return call();
    } else if flags & IN_THREAD_HEAP == 0 {
        return around_trim(call);
    }
    let (heap, result) = (bytes.start & !(THREAD_HEAP - 1), call());
    // The whole heap may be gone, so the kernel reads it.
    let (errno, mut size) = (std::io::Error::last_os_error().raw_os_error(), [0; 8]);
    match sys::PeerMemory::CrossMemory(rustix::process::getpid()).read(heap as u64 + 16, &mut size) {
        Err(error) if error.raw_os_error() != Some(libc::EFAULT) => {}
        _ => pins::note(tail(heap + usize::from_ne_bytes(size).min(THREAD_HEAP), heap + THREAD_HEAP), Change::Unmapped),
    }
    sys::set_errno(errno.unwrap_or(0));
    result
}
