//! The state that the C library keeps for the calling thread: errno, and whether it may be cancelled.

use std::ffi::c_int;

#[inline]
pub fn set_errno(errno: c_int) {
    // SAFETY: libc returns the address of this thread's errno.
    unsafe { *libc::__errno_location() = errno };
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// Defers `pthread_cancel` while it lives. Cancellation unwinds the stack, and would abort at `catch_unwind`.
pub struct DeferredCancellation {
    previous: c_int,
}

impl DeferredCancellation {
    #[expect(clippy::new_without_default, reason = "making one changes the thread's state")]
    #[inline]
    pub fn new() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut previous = 0;
        // SAFETY: the state is valid and `previous` is writable.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous) };
        Self { previous }
    }
}

impl Drop for DeferredCancellation {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the state came from the same call, and the pointer is writable.
        unsafe { pthread_setcancelstate(self.previous, &mut 0) };
    }
}

/// Runs `action` with thread cancellation held back. Some of libc's calls would otherwise unwind through our frames.
/// It is for work off the data path, so it also sees that the stack is large enough.
pub fn uncancellable<T>(action: impl FnOnce() -> T) -> T {
    let _deferred = DeferredCancellation::new();
    crate::with_enough_stack(action)
}
