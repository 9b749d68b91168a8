//! A value that is seldom replaced, and that is read with no lock and no thread-local. So a forked child can read it, and so
//! can a thread that must not wait for the loader.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub struct Latest<T> {
    /// From `Box::into_raw`.
    current: AtomicPtr<Arc<T>>,
    readers: AtomicUsize,
    /// Earlier values, which stay until a store finds no reader.
    replaced: Mutex<Vec<Replaced<T>>>,
    owns: PhantomData<Arc<T>>,
}

/// Not a `Box`, which would claim to be the only way to the value.
struct Replaced<T>(AtomicPtr<Arc<T>>);

impl<T> Drop for Replaced<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and is dropped only once no reader can have it.
        drop(unsafe { Box::from_raw(*self.0.get_mut()) });
    }
}

/// The value as it was at [`Latest::load`].
pub struct Reading<'a, T> {
    value: *const Arc<T>,
    readers: &'a AtomicUsize,
}

impl<T> Latest<T> {
    pub fn new(value: Arc<T>) -> Self {
        let current = AtomicPtr::new(Box::into_raw(Box::new(value)));
        Self { current, readers: AtomicUsize::new(0), replaced: Mutex::default(), owns: PhantomData }
    }

    #[inline]
    pub fn load(&self) -> Reading<'_, T> {
        self.readers.fetch_add(1, SeqCst);
        Reading { value: self.current.load(SeqCst), readers: &self.readers }
    }

    /// It never waits, as a forked child may have inherited a reader or a writer that will not finish.
    pub fn store(&self, value: Arc<T>) {
        let old = Replaced(self.current.swap(Box::into_raw(Box::new(value)), SeqCst).into());
        let Ok(mut replaced) = self.replaced.try_lock() else { return std::mem::forget(old) };
        replaced.push(old);
        if self.readers.load(SeqCst) == 0 {
            replaced.clear();
        }
    }
}

impl<T> Drop for Latest<T> {
    fn drop(&mut self) {
        drop(Replaced(std::mem::take(&mut self.current)));
    }
}

impl<T: fmt::Debug> fmt::Debug for Latest<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.load().fmt(f)
    }
}

impl<T> Deref for Reading<'_, T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        // SAFETY: this reader was counted before it took the pointer, so a store that replaces the value keeps it.
        unsafe { &*self.value }
    }
}

impl<T> Drop for Reading<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.readers.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_value_lasts_while_it_is_read_and_goes_at_a_later_store() {
        let values = [1, 2, 3].map(Arc::new);
        let counts = || values.each_ref().map(|value| Arc::strong_count(value) - 1);
        let latest = Latest::new(values[0].clone());
        let reading = latest.load();
        latest.store(values[1].clone());
        assert_eq!((**reading, **latest.load(), counts()), (1, 2, [1, 1, 0]));
        drop(reading);
        latest.store(values[2].clone());
        assert_eq!(counts(), [0, 0, 1]);
        drop(latest);
        assert_eq!(counts(), [0; 3]);
    }
}
