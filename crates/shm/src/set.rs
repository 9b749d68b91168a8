//! A set of small numbers in shared memory. Each change is one atomic operation, so a writer may die at any point.

use std::sync::atomic::Ordering::*;

use crate::sync::AtomicU64;

/// Holds numbers below `64 * WORDS`; larger ones are ignored. A scan stops at the highest number ever inserted.
#[repr(C, align(64))]
pub struct SharedSet<const WORDS: usize> {
    pub(crate) words_used: AtomicU64,
    pub(crate) words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> SharedSet<WORDS> {
    /// Whether the number was absent.
    pub fn insert(&self, number: usize) -> bool {
        let (index, bit) = (number / 64, 1 << (number % 64));
        let Some(word) = self.words.get(index) else { return false };
        if self.words_used.load(Relaxed) <= index as u64 {
            self.words_used.fetch_max(index as u64 + 1, SeqCst);
        }
        word.fetch_or(bit, SeqCst) & bit == 0
    }

    pub fn remove(&self, number: usize) {
        if let Some(word) = self.words.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), SeqCst);
        }
    }

    #[inline(always)]
    pub fn contains(&self, number: usize) -> bool {
        self.words.get(number / 64).is_some_and(|word| word.load(SeqCst) >> (number % 64) & 1 == 1)
    }

    /// Inserts the lowest absent number, and returns it.
    pub fn insert_lowest(&self) -> Option<usize> {
        let absent = |(index, word): (usize, &AtomicU64)| ones(index, !word.load(Relaxed));
        self.words.iter().enumerate().flat_map(absent).find(|&number| self.insert(number))
    }

    /// False until the first insertion, and cheaper than a scan.
    #[inline(always)]
    pub fn was_ever_used(&self) -> bool {
        self.words_used.load(SeqCst) != 0
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.used().flat_map(|(index, word)| ones(index, word.load(SeqCst)))
    }

    /// Removes the numbers as it yields them. Run it to its end.
    pub fn drain(&self) -> impl Iterator<Item = usize> {
        self.used()
            .filter(|(_, word)| word.load(SeqCst) != 0)
            .flat_map(|(index, word)| ones(index, word.swap(0, SeqCst)))
    }

    fn used(&self) -> impl Iterator<Item = (usize, &AtomicU64)> {
        self.words.iter().take(self.words_used.load(SeqCst) as usize).enumerate()
    }
}

fn ones(index: usize, mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(index * 64 + bit as usize)
    })
}
