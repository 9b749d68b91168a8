//! Address space that is set aside while objects are made, for the calls that a card never fails for lack of it.
//!
//! Connecting and sending map a peer's memory and allocate. At `ulimit -v` they give pieces of the reserve back to the
//! kernel, and try again. The allocator does that too, so nothing here allocates or locks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::{io, ptr};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

use crate::blocked::{self, Blocked};

const PIECE_BYTES: usize = 2 << 20;
/// The address of each piece, or zero.
static PIECES: [AtomicUsize; 32] = [const { AtomicUsize::new(0) }; 32];
static USERS: AtomicUsize = AtomicUsize::new(0);

/// The reserve lasts for as long as one of these does.
pub struct Reserve(());

impl Default for Reserve {
    fn default() -> Self {
        USERS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Reserve {
    /// Sees to it that about this many bytes are set aside, up to 64 MiB.
    pub fn fill(&self, bytes: usize) -> io::Result<()> {
        for piece in PIECES.iter().take(bytes.div_ceil(PIECE_BYTES)).filter(|piece| piece.load(Relaxed) == 0) {
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            // SAFETY: the kernel picks the address, so nothing is replaced.
            let fresh = unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), PIECE_BYTES, ProtFlags::empty(), flags)? };
            release(piece.swap(fresh as usize, AcqRel));
        }
        Ok(())
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        if USERS.fetch_sub(1, SeqCst) == 1 {
            while draw() {}
        }
    }
}

/// Returns whether there was a piece.
fn release(address: usize) -> bool {
    // SAFETY: the address has just been taken out of `PIECES`, and nothing ever refers to a piece.
    address != 0 && unsafe { rustix::mm::munmap(address as *mut _, PIECE_BYTES) }.is_ok()
}

#[cold]
fn draw() -> bool {
    PIECES.iter().rev().any(|piece| release(piece.swap(0, AcqRel)))
}

/// Makes a mapping, out of the reserve if the address space is full.
pub fn draw_for<T>(mut map: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match map() {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOMEM) && draw() => {}
            outcome => return outcome,
        }
    }
}

/// The C library's allocator, which draws on the reserve before it fails.
pub struct Allocator;

#[inline(always)]
fn persist(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let _blocked = blocked::on(Blocked::ByLock);
    loop {
        let block = allocate();
        if !block.is_null() || !draw() {
            return block;
        }
    }
}

// SAFETY: every call goes to `System` with the caller's arguments, and one that has failed has changed nothing.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        persist(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        persist(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        persist(|| unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let _blocked = blocked::on(Blocked::ByLock);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
