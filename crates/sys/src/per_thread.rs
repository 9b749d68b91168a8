//! Values that each thread has of its own, and that are dropped when it ends.
//!
//! `thread_local!` takes the loader's lock at a thread's first use of a value that needs dropping, and has dropped the value
//! by the time that `exit` runs its handlers. These take no lock, and can be used for as long as their thread runs.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::LocalKey;

/// Declares a [`PerThread`], as `thread_local!` would a `RefCell` with a constant value.
#[macro_export]
macro_rules! per_thread {
    ($($(#[$attribute:meta])* static $name:ident: $type:ty = $value:expr;)+) => {$(
        $(#[$attribute])*
        const $name: $crate::PerThread<$type> = {
            ::std::thread_local! {
                static SLOT: $crate::per_thread::Slot<$type> = const { $crate::per_thread::Slot::new($value) };
            }
            fn clear() {
                SLOT.with($crate::per_thread::Slot::clear);
            }
            $crate::PerThread { slot: &SLOT, clear }
        };
    )+};
}

/// Made by [`per_thread!`].
#[derive(Clone, Copy)]
pub struct PerThread<T: 'static> {
    #[doc(hidden)]
    pub slot: &'static LocalKey<Slot<T>>,
    #[doc(hidden)]
    pub clear: fn(),
}

impl<T> PerThread<T> {
    #[inline]
    pub fn with<R>(self, action: impl FnOnce(&RefCell<T>) -> R) -> R {
        self.slot.with(|slot| {
            if slot.next.get().is_none() {
                slot.next.set(Some(enlist(self.clear)));
            }
            action(&slot.value)
        })
    }
}

/// A list of the slots that a thread has used. Each is named by the function that clears it.
type List = Option<fn()>;

#[doc(hidden)]
pub struct Slot<T> {
    value: ManuallyDrop<RefCell<T>>,
    /// The rest of the list, while this slot is on it.
    next: Cell<Option<List>>,
}

impl<T: Default> Slot<T> {
    pub const fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(RefCell::new(value)), next: Cell::new(None) }
    }

    /// The slot must be the first of the list.
    pub fn clear(&self) {
        USED.set(self.next.take().flatten());
        drop(self.value.try_borrow_mut().map(|mut value| std::mem::take(&mut *value)));
    }
}

thread_local! {
    static USED: Cell<List> = const { Cell::new(None) };
}

/// The C library calls its destructor in each thread that has given it a value.
static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
static IS_UNLOADED: AtomicBool = AtomicBool::new(false);

/// Puts a slot at the head of the list, and returns the rest. If the C library has no key left, its value is leaked.
#[cold]
fn enlist(clear: fn()) -> List {
    extern "C" fn on_thread_end(_: *mut c_void) {
        while let Some(clear) = USED.get() {
            clear();
        }
    }
    let create = || {
        let mut key = 0;
        // SAFETY: the key is deleted before the function is unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(on_thread_end)) } == 0).then_some(key)
    };
    if !IS_UNLOADED.load(SeqCst)
        && let Some(key) = *KEY.get_or_init(create)
    {
        // SAFETY: the key exists. Its value is never read, and only has to be other than null.
        unsafe { libc::pthread_setspecific(key, ptr::dangling()) };
    }
    USED.replace(Some(clear))
}

/// A plugin that is built on the Rust API may be unloaded while threads that have called it live on.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn on_unload() {
        IS_UNLOADED.store(true, SeqCst);
        if let Some(&Some(key)) = KEY.get() {
            // SAFETY: the key exists, and is given no value from now on.
            unsafe { libc::pthread_key_delete(key) };
        }
    }
    on_unload
};

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    #[test]
    fn each_thread_has_its_own_values_and_drops_them_when_it_ends() {
        per_thread! {
            static FIRST: Option<Arc<()>> = None;
            static SECOND: Vec<Arc<()>> = Vec::new();
        }
        let counted = Arc::new(());
        FIRST.with(|first| first.replace(Some(counted.clone())));
        let its_own = counted.clone();
        let body = move || {
            let found = FIRST.with(|first| first.replace(Some(its_own.clone())));
            (0..2).for_each(|_| SECOND.with(|second| second.borrow_mut().push(its_own.clone())));
            (found, Arc::strong_count(&its_own))
        };
        assert_eq!(crate::pthread::run_on_new_thread(body).unwrap(), (None, 6));
        assert_eq!(Arc::strong_count(&counted), 2);
    }
}
