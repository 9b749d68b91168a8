//! What the shared structures take from their crate's `sync`, on loom.
//!
//! Loom treats a `SeqCst` access as `AcqRel`. What `SeqCst` adds is that such a store is ordered before a later such load,
//! so these atomics put a fence between exactly those.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{self, SeqCst};

pub use loom::sync::atomic::fence;

loom::thread_local! {
    static HAS_STORED: Cell<bool> = Cell::new(false);
    static STORES_LEFT: Cell<Option<u32>> = Cell::new(None);
}

struct Killed;

/// Runs `work`, but ends it with `None` where it would exceed that many stores and updates.
///
/// The kill unwinds, so `work` must hold nothing that stores when it is dropped.
pub fn kill_after<T>(stores: u32, work: impl FnOnce() -> T) -> Option<T> {
    STORES_LEFT.with(|left| left.set(Some(stores)));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    if outcome.as_ref().is_err_and(|panic| !panic.is::<Killed>()) {
        resume_unwind(outcome.err().unwrap());
    }
    STORES_LEFT.with(Cell::take);
    outcome.ok()
}

fn before_store() {
    match STORES_LEFT.with(Cell::get) {
        Some(0) => resume_unwind(Box::new(Killed)),
        Some(stores) => STORES_LEFT.with(|left| left.set(Some(stores - 1))),
        None => {}
    }
}

fn before_load(ordering: Ordering) {
    if ordering == SeqCst && HAS_STORED.with(Cell::take) {
        fence(SeqCst);
    }
}

fn after_store(ordering: Ordering) {
    HAS_STORED.with(|has_stored| has_stored.set(has_stored.get() || ordering == SeqCst));
}

fn update<T>(ordering: Ordering, access: impl FnOnce() -> T) -> T {
    before_store();
    before_load(ordering);
    let old = access();
    after_store(ordering);
    old
}

/// As fresh shared memory is.
pub trait Zeroed {
    fn zeroed() -> Self;
}

macro_rules! atomics {
    ($($name:ident: $int:ty),+) => {$(
        pub struct $name(loom::sync::atomic::$name);

        impl Zeroed for $name {
            fn zeroed() -> Self {
                Self(Default::default())
            }
        }

        impl $name {
            pub fn load(&self, ordering: Ordering) -> $int {
                before_load(ordering);
                self.0.load(ordering)
            }

            pub fn store(&self, value: $int, ordering: Ordering) {
                before_store();
                self.0.store(value, ordering);
                after_store(ordering);
            }

            pub fn compare_exchange(&self, old: $int, new: $int, success: Ordering, failure: Ordering) -> Result<$int, $int> {
                update(success, || self.0.compare_exchange(old, new, success, failure))
            }

            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut change: impl FnMut($int) -> Option<$int>,
            ) -> Result<$int, $int> {
                let mut old = self.load(failure);
                while let Some(new) = change(old) {
                    match self.compare_exchange(old, new, success, failure) {
                        Ok(_) => return Ok(old),
                        Err(found) => old = found,
                    }
                }
                Err(old)
            }

            atomics!(@updates $int: swap fetch_add fetch_or fetch_and fetch_max);
        }
    )+};
    (@updates $int:ty: $($call:ident)+) => {$(
        pub fn $call(&self, value: $int, ordering: Ordering) -> $int {
            update(ordering, || self.0.$call(value, ordering))
        }
    )+};
}

atomics!(AtomicU8: u8, AtomicU16: u16, AtomicU32: u32, AtomicU64: u64);

impl<T: Zeroed, const N: usize> Zeroed for [T; N] {
    fn zeroed() -> Self {
        std::array::from_fn(|_| T::zeroed())
    }
}

impl<const WORDS: usize> Zeroed for crate::SharedSet<WORDS> {
    fn zeroed() -> Self {
        Self { words_used: Zeroed::zeroed(), words: Zeroed::zeroed() }
    }
}

macro_rules! shared_structs {
    ($($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty,)+
    })+) => {$(
        $visibility struct $name {
            $($field_visibility $field: $type,)+
        }

        impl $crate::sync::Zeroed for $name {
            fn zeroed() -> Self {
                Self { $($field: $crate::sync::Zeroed::zeroed(),)+ }
            }
        }
    )+};
}
pub(crate) use shared_structs;

#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub fn wait(&mut self) {
        self.0 += 1;
        loom::thread::yield_now();
    }

    pub fn is_long(&self) -> bool {
        self.0 > 1
    }
}
