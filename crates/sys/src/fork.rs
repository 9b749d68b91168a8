//! Keeps a forked child apart from its parent: it starts with fresh state, and without the descriptors whose closing
//! tells others that the parent has ended.

use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::*};

static GENERATION: AtomicU32 = AtomicU32::new(0);

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    crate::descriptor::close_parent_only();
}

pub(crate) fn watch_for_forks() {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handler makes only async-signal-safe calls.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

/// Tells a process from the children that it forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// That of no process.
    pub const NONE: Self = Self(u32::MAX);

    pub fn current() -> Self {
        watch_for_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether it is that of a process which this one was forked from.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 < GENERATION.load(Relaxed)
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

/// A static value that starts afresh in a forked child, where the parent's may be locked by a thread that is gone.
pub struct PerProcess<T>(AtomicPtr<Value<T>>);

struct Value<T> {
    generation: Generation,
    value: T,
    /// Keeps a leak checker from reporting the parent's.
    _inherited: *mut Self,
}

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only statics make sense")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The value if this process has made one. It never allocates, so a signal's handler may call it.
    pub fn peek(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or comes from a leaked box.
        let Value { generation, value, .. } = unsafe { self.0.load(Acquire).as_ref() }?;
        generation.is_current().then_some(value)
    }

    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: the pointer is null or comes from a leaked box.
            match unsafe { seen.as_ref() } {
                Some(Value { generation, value, .. }) if generation.is_current() => return value,
                _ => {
                    let fresh = Box::into_raw(Box::new(Value {
                        generation: Generation::current(),
                        value: T::default(),
                        _inherited: seen,
                    }));
                    let _ = self.0.compare_exchange(seen, fresh, AcqRel, Relaxed);
                }
            }
        }
    }
}

/// Has `exit` call a function, in this process and in the children that it forks.
pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the function stays.
    unsafe { libc::atexit(function) };
}

/// As [`at_exit`], for a function that is told the exit status.
pub fn on_exit(function: extern "C" fn(i32, usize)) {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(i32, usize), argument: usize) -> i32;
    }
    // SAFETY: as for `at_exit`.
    unsafe { on_exit(function, 0) };
}

/// Ends the process with its C streams flushed, and runs none of its handlers.
pub fn exit_at_once(status: i32) -> ! {
    unsafe extern "C" {
        fn fcloseall() -> i32;
    }
    // SAFETY: no stream is used again. Unlike `fflush`, this does not wait for a thread that is reading one.
    unsafe {
        fcloseall();
        libc::_exit(status)
    }
}
