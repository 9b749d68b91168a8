//! The data path's queue. Entries are written and read where they lie.
//!
//! `VecDeque` builds an entry on the stack and then copies it, and that copy waits for every store before it, the one to the
//! peer's cache line included. It also walks through its whole capacity, where this stays within the most that it has held.

use std::ops::Index;

#[derive(Default)]
pub struct Fifo<T> {
    /// Its length is zero or a power of two. An entry that has been removed stays until it is overwritten.
    entries: Vec<T>,
    head: usize,
    length: usize,
}

impl<T: Default> Fifo<T> {
    /// It allocates nothing more until it holds more than this. Pages that are never reached cost nothing.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { entries: Vec::with_capacity(capacity.next_power_of_two()), head: 0, length: 0 }
    }

    /// As [`Self::with_capacity`]. `None` if there is no memory for that.
    pub fn try_with_capacity(capacity: usize) -> Option<Self> {
        let mut entries = Vec::new();
        entries.try_reserve_exact(capacity.next_power_of_two()).ok()?;
        Some(Self { entries, head: 0, length: 0 })
    }

    /// Whether the next entry takes more memory.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.length == self.entries.len()
    }

    /// Gives back the memory of a burst, if it is empty.
    pub fn shrink(&mut self) {
        if self.length == 0 && self.entries.len() > 4 {
            sys::release_vector(std::mem::take(self).entries);
        }
    }

    /// Adds an entry at the back, which the caller overwrites.
    #[inline(always)]
    pub fn add(&mut self) -> &mut T {
        if self.length == self.entries.len() {
            self.grow();
        }
        let place = self.place(self.length);
        self.length += 1;
        &mut self.entries[place]
    }

    #[cold]
    fn grow(&mut self) {
        self.entries.rotate_left(std::mem::take(&mut self.head));
        self.entries.resize_with((2 * self.length).max(1), T::default);
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        (self.head + index) & self.entries.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        (self.length != 0).then(|| &self[0])
    }

    #[inline(always)]
    pub fn back(&self) -> Option<&T> {
        (self.length != 0).then(|| &self[self.length - 1])
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.length).map(|index| &self[index])
    }

    /// Removes the oldest entry, and lends it.
    #[inline(always)]
    pub fn remove_front(&mut self) -> Option<&mut T> {
        self.length = self.length.checked_sub(1)?;
        let (place, next) = (self.head, self.place(1));
        self.head = next;
        Some(&mut self.entries[place])
    }

    #[inline(always)]
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        let mut kept = 0;
        for index in 0..self.length {
            if keep(&self[index]) {
                let (to, from) = (self.place(kept), self.place(index));
                self.entries.swap(to, from);
                kept += 1;
            }
        }
        self.length = kept;
    }
}

impl<T> Index<usize> for Fifo<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        assert!(index < self.length, "past the queue's end");
        &self.entries[self.place(index)]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_holds_what_the_standard_queue_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let (mut ours, mut theirs) = (Fifo::default(), VecDeque::new());
            for value in 0..200 {
                match rng.u8(..40) {
                    0 => {
                        ours.truncate(value % 9);
                        theirs.truncate(value % 9);
                    }
                    1 => {
                        ours.retain(|held| held % 3 != 0);
                        theirs.retain(|held| held % 3 != 0);
                    }
                    2..16 => assert_eq!(ours.remove_front().copied(), theirs.pop_front()),
                    _ => {
                        *ours.add() = value;
                        theirs.push_back(value);
                    }
                }
                assert!(ours.iter().eq(&theirs));
                assert_eq!((ours.front(), ours.back()), (theirs.front(), theirs.back()));
            }
        }
    }
}
