//! Copies bytes to and from memory that other threads may be using at the same time.
//!
//! Rust's memory model forbids racing atomic accesses of different sizes to the same bytes. So every access here is to a
//! whole aligned word, and a write that covers only part of a word merges its bytes in with compare-and-swap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

pub const WORD: usize = size_of::<u64>();

/// How many of `length` bytes from `offset` come before the first word boundary.
fn head_length(offset: usize, length: usize) -> usize {
    (offset.wrapping_neg() % WORD).min(length)
}

/// Fills `to` with the bytes of `words` from byte `offset` on.
pub fn read(words: &[AtomicU64], offset: usize, to: &mut [u8]) {
    let (head, rest) = to.split_at_mut(head_length(offset, to.len()));
    let (body, tail) = rest.as_chunks_mut::<WORD>();
    let (body_words, tail_words) = words[offset.div_ceil(WORD)..].split_at(body.len());
    if !head.is_empty() {
        read_part(&words[offset / WORD], offset % WORD, head);
    }
    for (bytes, word) in body.iter_mut().zip(body_words) {
        *bytes = word.load(Relaxed).to_ne_bytes();
    }
    if !tail.is_empty() {
        read_part(&tail_words[0], 0, tail);
    }
    // This pairs with the fences in `write`: after seeing a write's last word, later reads see the rest of that write.
    fence(Acquire);
}

fn read_part(word: &AtomicU64, start: usize, to: &mut [u8]) {
    to.copy_from_slice(&word.load(Relaxed).to_ne_bytes()[start..][..to.len()]);
}

/// Copies `from` into `words` from byte `offset` on. Programs poll the last word of a write to learn that all of it has
/// arrived, so that word is stored last.
pub fn write(words: &[AtomicU64], offset: usize, from: &[u8]) {
    let Some(last_byte) = from.len().checked_sub(1) else { return };
    let (early, last) = from.split_at(last_byte.saturating_sub((offset + last_byte) % WORD));
    let (head, body) = early.split_at(head_length(offset, early.len()));
    // A reader that sees any of these bytes also sees this thread's earlier writes.
    fence(Release);
    if !head.is_empty() {
        write_part(&words[offset / WORD], offset % WORD, head);
    }
    for (bytes, word) in body.as_chunks::<WORD>().0.iter().zip(&words[offset.div_ceil(WORD)..]) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
    fence(Release);
    let last_offset = offset + early.len();
    match last.try_into() {
        Ok(bytes) => words[last_offset / WORD].store(u64::from_ne_bytes(bytes), Relaxed),
        Err(_) => write_part(&words[last_offset / WORD], last_offset % WORD, last),
    }
}

/// A load followed by a store would undo a concurrent write to the word's other bytes.
fn write_part(word: &AtomicU64, start: usize, from: &[u8]) {
    let merge = |old: u64| {
        let mut bytes = old.to_ne_bytes();
        bytes[start..][..from.len()].copy_from_slice(from);
        u64::from_ne_bytes(bytes)
    };
    let mut old = word.load(Relaxed);
    while let Err(current) = word.compare_exchange_weak(old, merge(old), Relaxed, Relaxed) {
        old = current;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_at_any_alignment_moves_exactly_its_own_bytes() {
        let source: Vec<u8> = (1..=40).collect();
        for (offset, length) in (0..=40).flat_map(|offset| (0..=40 - offset).map(move |length| (offset, length))) {
            let words = [const { AtomicU64::new(u64::MAX) }; 5];
            write(&words, offset, &source[..length]);
            let mut expected = [0xff; 40];
            expected[offset..][..length].copy_from_slice(&source[..length]);
            assert_eq!(words.each_ref().map(|word| word.load(Relaxed).to_ne_bytes()).as_flattened(), expected);

            let mut copy = vec![0; length];
            read(&words, offset, &mut copy);
            assert_eq!(copy, source[..length]);
        }
    }
}
