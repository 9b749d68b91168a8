//! Stores and copies that another process can forbid, even if this one is stopped in the middle of them.
//!
//! Each runs in a restartable sequence that begins by reading a flag. The kernel sends a thread that was interrupted there
//! back to the start. So once the flag is set and the thread has been seen stopped, it changes nothing more.

use std::cell::Cell;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*, fence};

use rustix::io::Errno;

use crate::arch::{self, KEEPS_STORE_ORDER};
use crate::span::{Stores, copy_with};
use crate::{Span, last_word_length};

/// Where `rseq_cs` lies in the kernel's `struct rseq`.
const SEQUENCE_FIELD: isize = 8;

/// The flag was set. Part of a copy may have been made before that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revoked;

/// How far from a thread's control block the C library keeps its `struct rseq`. It has none before glibc 2.35, and
/// under Valgrind.
#[inline]
fn rseq_offset() -> Option<isize> {
    static OFFSET: OnceLock<Option<isize>> = OnceLock::new();
    fn variable<T: Copy>(name: &CStr) -> Option<T> {
        // SAFETY: both names are constants of the C library's, of the types that `sys/rseq.h` gives.
        unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            // The program must not find a message of ours.
            libc::dlerror();
            found.cast::<T>().as_ref().copied()
        }
    }
    *OFFSET.get_or_init(|| variable::<u32>(c"__rseq_size").filter(|&size| size != 0).and(variable(c"__rseq_offset")))
}

/// Whether a stopped thread of this process is sure to see the flag. The first call, which is made at load, takes the
/// loader's lock.
pub fn are_stores_revocable() -> bool {
    rseq_offset().is_some()
}

/// It stays on the thread that made it.
#[derive(Clone, Copy)]
pub struct Revocable<'a> {
    flag: &'a AtomicU32,
    sequence: *mut u64,
    thread: PhantomData<&'a Cell<u8>>,
}

impl<'a> Revocable<'a> {
    /// Stores are made while `flag` is zero.
    #[inline(always)]
    pub fn new(flag: &'a AtomicU32) -> Self {
        static UNREAD: AtomicU64 = AtomicU64::new(0);
        let field = |offset| arch::thread_tag().wrapping_add_signed(offset + SEQUENCE_FIELD) as *mut u64;
        Self { flag, sequence: rseq_offset().map_or(UNREAD.as_ptr(), field), thread: PhantomData }
    }

    /// The same stores, whatever the flag says.
    #[inline(always)]
    pub fn irrevocably(self) -> Self {
        static NEVER: AtomicU32 = AtomicU32::new(0);
        Self { flag: &NEVER, ..self }
    }

    /// As a store with release ordering.
    #[inline(always)]
    pub fn store(self, word: &AtomicU64, value: u64) -> Result<(), Revoked> {
        fence(Release);
        // SAFETY: the word is atomic, and the store is of all of it.
        unsafe { self.word(word.as_ptr().cast(), value, 8) }
    }

    /// As [`crate::copy`].
    #[inline(always)]
    pub fn copy(self, from: &[Span<'_>], to: &[Span<'_>]) -> Result<(), Revoked> {
        copy_with(self, from, to)
    }

    /// Has the kernel fill `to` from a file, which fails where a page is missing. The last word lands last.
    pub fn read_file(self, file: BorrowedFd<'_>, offset: u64, to: Span<'_>) -> Result<Result<(), Errno>, Revoked> {
        let (body, tail) = to.split(to.len().saturating_sub(last_word_length(to.address() + to.len())));
        let pieces =
            [body, tail].map(|part| libc::iovec { iov_base: part.writable_address() as _, iov_len: part.len() });
        let mut offset = offset as usize;
        // The kernel puts no fence between the pieces of one call.
        for call in pieces[usize::from(body.is_empty())..].chunks(if KEEPS_STORE_ORDER { 2 } else { 1 }) {
            fence(Release);
            let arguments = [file.as_raw_fd() as usize, call.as_ptr() as usize, call.len(), offset];
            // SAFETY: the pieces come from a span, and `sequence` is this thread's.
            let moved = unsafe { arch::system_call_unless(self.sequence, self.flag, libc::SYS_preadv, arguments) };
            match moved.ok_or(Revoked)? {
                error @ ..0 => return Ok(Err(Errno::from_raw_os_error(-error as i32))),
                moved if moved as usize == call.iter().map(|piece| piece.iov_len).sum() => offset += moved as usize,
                _ => return Ok(Err(Errno::FAULT)),
            }
        }
        Ok(Ok(()))
    }
}

impl Stores for Revocable<'_> {
    type Error = Revoked;

    #[inline(always)]
    unsafe fn word(self, to: *mut u8, value: u64, size: usize) -> Result<(), Revoked> {
        // SAFETY: the caller vouches for the address, and `sequence` is this thread's.
        unsafe { arch::store_unless(self.sequence, self.flag, to, value, size) }.ok_or(Revoked)
    }

    #[inline(always)]
    unsafe fn bytes(self, from: *const u8, to: *mut u8, length: usize) -> Result<(), Revoked> {
        // SAFETY: as above.
        unsafe { arch::copy_unless(self.sequence, self.flag, from, to, length) }.ok_or(Revoked)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn every_length_is_copied_whole_until_the_flag_is_set() {
        let (flag, source) = (AtomicU32::new(0), Vec::from_iter((0..9000).map(|index| (index % 251 + 1) as u8)));
        let file = crate::sealed_file("test", source.len()).unwrap();
        rustix::io::pwrite(&file, &source, 0).unwrap();
        for (length, is_revoked) in (1..300).chain([4095, 8999]).flat_map(|length| [(length, false), (length, true)]) {
            flag.store(is_revoked.into(), Relaxed);
            let (mut copied, mut read, stores) = (vec![0; length + 2], vec![0; length + 2], Revocable::new(&flag));
            let outcome = stores.copy(&[Span::source(&source)], &[Span::sink(&mut copied[1..=length])]);
            assert_eq!(stores.read_file(file.as_fd(), 0, Span::sink(&mut read[1..=length])), outcome.map(Ok));
            let expected = if is_revoked { vec![0; length + 2] } else { [&[0], &source[..length], &[0]].concat() };
            assert_eq!((outcome.is_err(), &copied, &read), (is_revoked, &expected, &expected));
        }
    }
}
