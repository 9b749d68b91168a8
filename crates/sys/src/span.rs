//! Ranges of this process's memory that others may change at any moment, and copies between lists of them.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// The longest list of ranges that one copy takes.
pub const MAX_PIECES: usize = 33;

const READ_ONLY: u64 = 1 << 32;

/// Bytes that can be read, and written unless they came from [`Span::source`].
///
/// Like a `&[Cell<u8>]`, it may be copied and written through because it stays on its thread and never lends its bytes.
/// Other threads and processes may write registered and shared memory at any time, as a card does, so each access is
/// volatile or hidden from the compiler, which then assumes nothing about the contents.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    address: usize,
    /// With [`READ_ONLY`]. As two whole words, a span stays in registers.
    length: u64,
    borrows: PhantomData<&'a [Cell<u8>]>,
}

impl<'a> Span<'a> {
    /// # Safety
    /// For `'a`, the range may be read and written behind Rust's back: no reference covers it. It is under 4 GiB.
    #[inline(always)]
    pub unsafe fn new(address: usize, length: usize) -> Self {
        Self { address, length: u64::from(length as u32), borrows: PhantomData }
    }

    #[inline(always)]
    pub fn source(bytes: &'a [u8]) -> Self {
        Self {
            address: bytes.as_ptr() as usize,
            length: u64::from(bytes.len() as u32) | READ_ONLY,
            borrows: PhantomData,
        }
    }

    #[inline(always)]
    pub fn sink(bytes: &'a mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as usize, length: u64::from(bytes.len() as u32), borrows: PhantomData }
    }

    pub fn of_word(word: &'a AtomicU64) -> Self {
        Self { address: word.as_ptr() as usize, length: 8 | READ_ONLY, borrows: PhantomData }
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.address
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.length as u32 as usize
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The first `length` bytes, or as many as there are, and the rest.
    #[inline(always)]
    pub fn split(self, length: usize) -> (Self, Self) {
        let length = length.min(self.len());
        let rest = Self { address: self.address + length, length: self.length - length as u64, ..self };
        (Self { length: self.length & READ_ONLY | length as u64, ..self }, rest)
    }

    #[inline(always)]
    pub(crate) fn writable_address(self) -> usize {
        assert!(self.length & READ_ONLY == 0, "a source was used as a sink");
        self.address
    }

    /// Copies as much as both spans have, in no set order. An aligned word is moved whole.
    #[inline(always)]
    pub fn fill(self, from: Span<'_>) {
        let Ok(()) = self.fill_with(Plain, from);
    }

    #[inline(always)]
    fn fill_with<S: Stores>(self, stores: S, from: Span<'_>) -> Result<(), S::Error> {
        let (length, from, to) =
            (self.len().min(from.len()), from.address as *const u8, self.writable_address() as *mut u8);
        /// Moves a `T` at each offset. It reads all first, as the ranges may overlap when a program talks to itself.
        macro_rules! words {
            ($type:ty: $($offset:expr),+) => {{
                let words = [$(($offset, from.add($offset).cast::<Unaligned<$type>>().read_volatile().0)),+];
                for (offset, value) in words {
                    stores.word(to.add(offset), value.into(), size_of::<$type>())?;
                }
                Ok(())
            }};
        }
        // SAFETY: both ranges are valid by construction, and each offset leaves room for its word.
        unsafe {
            match length {
                8 => words!(u64: 0),
                33.. => stores.bytes(from, to, length),
                9..=16 => words!(u64: 0, length - 8),
                17.. => words!(u64: 0, 8, length - 16, length - 8),
                4 => words!(u32: 0),
                5..=7 => words!(u32: 0, length - 4),
                2 => words!(u16: 0),
                3 => words!(u16: 0, 1),
                1 => words!(u8: 0),
                0 => Ok(()),
            }
        }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len(), 0);
        Span::sink(&mut bytes[start..]).fill(self);
    }

    /// # Safety
    /// Nobody changes the bytes while the slice is in use.
    #[inline]
    pub unsafe fn as_slice(self) -> &'a [u8] {
        // SAFETY: the range is valid by construction, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len()) }
    }

    /// Replaces an aligned word by what `change` makes of it, atomically, and returns the old value.
    pub fn update_word(self, change: impl Fn(u64) -> u64) -> Option<u64> {
        let word = self.writable_address() as *mut u64;
        // SAFETY: the span is valid, and checked to be one aligned word.
        let word = (self.len() == 8 && word.is_aligned()).then(|| unsafe { AtomicU64::from_ptr(word) })?;
        word.fetch_update(Ordering::AcqRel, Ordering::Acquire, |old| Some(change(old))).ok()
    }
}

/// How many bytes before `end` share the last aligned word. Programs watch that word to see a write arrive.
#[inline(always)]
pub fn last_word_length(end: usize) -> usize {
    end.wrapping_sub(1) % 8 + 1
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

/// The instructions with which a copy writes.
pub(crate) trait Stores: Copy {
    type Error;

    /// # Safety
    /// The size is 1, 2, 4 or 8, and `to` has room for that many of the value's low bytes.
    unsafe fn word(self, to: *mut u8, value: u64, size: usize) -> Result<(), Self::Error>;

    /// # Safety
    /// Both ranges are valid, and have more than 32 bytes.
    unsafe fn bytes(self, from: *const u8, to: *mut u8, length: usize) -> Result<(), Self::Error>;
}

#[derive(Clone, Copy)]
struct Plain;

impl Stores for Plain {
    type Error = std::convert::Infallible;

    #[inline(always)]
    unsafe fn word(self, to: *mut u8, value: u64, size: usize) -> Result<(), Self::Error> {
        // SAFETY: the caller vouches for the room.
        unsafe {
            match size {
                1 => to.write_volatile(value as u8),
                2 => to.cast::<Unaligned<u16>>().write_volatile(Unaligned(value as u16)),
                4 => to.cast::<Unaligned<u32>>().write_volatile(Unaligned(value as u32)),
                _ => to.cast::<Unaligned<u64>>().write_volatile(Unaligned(value)),
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn bytes(self, from: *const u8, to: *mut u8, length: usize) -> Result<(), Self::Error> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { ptr::copy(std::hint::black_box(from), std::hint::black_box(to), length) };
        Ok(())
    }
}

/// Copies until either list ends. The last word of each piece lands after all that comes before it.
#[inline(always)]
pub fn copy(from: &[Span<'_>], to: &[Span<'_>]) {
    let Ok(()) = copy_with(Plain, from, to);
}

#[inline(always)]
pub(crate) fn copy_with<S: Stores>(stores: S, from: &[Span<'_>], to: &[Span<'_>]) -> Result<(), S::Error> {
    match (from, to) {
        ([from], [to]) => copy_piece(stores, *from, *to),
        _ => copy_lists(stores, from, to),
    }
}

#[inline(never)]
fn copy_lists<S: Stores>(stores: S, from: &[Span<'_>], to: &[Span<'_>]) -> Result<(), S::Error> {
    let mut sinks = to.iter().copied();
    let Some(mut sink) = sinks.next() else { return Ok(()) };
    for mut source in from.iter().copied() {
        while !source.is_empty() {
            while sink.is_empty() {
                let Some(next) = sinks.next() else { return Ok(()) };
                sink = next;
            }
            copy_piece(stores, source, sink)?;
            (source, sink) = (source.split(sink.len()).1, sink.split(source.len()).1);
        }
    }
    Ok(())
}

#[inline(always)]
fn copy_piece<S: Stores>(stores: S, from: Span<'_>, to: Span<'_>) -> Result<(), S::Error> {
    let length = from.len().min(to.len());
    if length == 8 && to.address.is_multiple_of(8) {
        fence(Ordering::Release);
        return to.split(8).0.fill_with(stores, from.split(8).0);
    }
    let body = length.saturating_sub(last_word_length(to.address + length));
    let ((from_body, from_tail), (to_body, to_tail)) = (from.split(body), to.split(body));
    if body != 0 {
        to_body.fill_with(stores, from_body)?;
    }
    fence(Ordering::Release);
    to_tail.split(8).0.fill_with(stores, from_tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_cut_anywhere_carry_the_same_bytes() {
        let source: Vec<u8> = (1..=40).collect();
        for (cut_from, cut_to) in (0..=40).flat_map(|from| (0..=37).map(move |to| (from, to))) {
            let mut sink = [0; 39];
            let (from, to) = (Span::source(&source).split(cut_from), Span::sink(&mut sink[1..38]).split(cut_to));
            copy(&[from.0, from.1], &[to.0, to.1]);
            assert_eq!((sink[0], &sink[1..38], sink[38]), (0, &source[..37], 0));
        }
    }
}
