//! Threads that come straight from the C library.
//!
//! A program holds the loader's lock while a library's constructor or destructor runs, and may wait for our threads there.
//! So they must never need that lock. One of `std::thread` needs it before its body begins, to register the destructor of a
//! thread-local. So do `thread::current`, `park`, `scope` and the channels of `mpsc`, as well as `dlsym` and `dladdr`.

use std::ffi::{CString, c_void};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::{Arc, Mutex};

use crate::{DeferredCancellation, Unpoisoned};

const STACK_SIZE: usize = 2 << 20;

type Body<'a> = Box<dyn FnOnce() + Send + 'a>;

/// A thread that can be joined. Dropping this lets it run on.
pub struct JoinHandle<T = ()> {
    thread: Joinable,
    /// The thread shares it until its body has ended.
    result: Arc<Mutex<Option<T>>>,
}

struct Joinable(libc::pthread_t);

impl Drop for Joinable {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

impl<T> JoinHandle<T> {
    /// Waits for the thread to end. `None` if its body panicked, or if it is the calling thread, which then runs on.
    pub fn join(self) -> Option<T> {
        let _deferred = DeferredCancellation::new();
        // SAFETY: it has no precondition.
        if self.thread.0 != unsafe { libc::pthread_self() } {
            // SAFETY: the thread has been neither joined nor detached, and will not be again.
            unsafe { libc::pthread_join(ManuallyDrop::new(self.thread).0, ptr::null_mut()) };
        }
        self.result.locked().take()
    }

    /// Whether the body has ended, so that [`Self::join`] would return promptly.
    pub fn is_finished(&self) -> bool {
        Arc::strong_count(&self.result) == 1
    }

    pub(crate) fn id(&self) -> libc::pthread_t {
        self.thread.0
    }
}

/// Runs `action` with every signal blocked, so that what it starts inherits that mask.
pub(crate) fn without_signals<T>(action: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = action();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        result
    }
}

/// # Safety
/// What `body` borrows outlasts the thread.
unsafe fn create(body: Body<'_>) -> io::Result<Joinable> {
    extern "C" fn enter(body: *mut c_void) -> *mut c_void {
        // SAFETY: `create` has given up this box, and its caller keeps what that borrows.
        let body = unsafe { Box::from_raw(body.cast::<Body<'_>>()) };
        let _ = catch_unwind(AssertUnwindSafe(body));
        ptr::null_mut()
    }
    let (body, mut thread) = (Box::into_raw(Box::new(body)), 0);
    let mut create_with = |stack_size| {
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first, and only a thread that starts takes the box.
        unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), stack_size);
            let errno = libc::pthread_create(&mut thread, attributes.as_ptr(), enter, body.cast());
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            errno
        }
    };
    // The program's thread-locals come out of the stack, and one that is too small for them is refused.
    let sizes = (0..10).map(|doublings| STACK_SIZE << doublings);
    match without_signals(|| sizes.map(&mut create_with).find(|&errno| errno != libc::EINVAL)) {
        Some(0) => Ok(Joinable(thread)),
        errno => {
            // SAFETY: no thread has taken the box.
            drop(unsafe { Box::from_raw(body) });
            Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EINVAL)))
        }
    }
}

/// # Safety
/// What `body` and its result borrow outlasts the thread.
unsafe fn spawn_unchecked<T: Send>(name: &str, body: impl FnOnce() -> T + Send) -> io::Result<JoinHandle<T>> {
    let (name, result) = (CString::new(name)?, Arc::new(Mutex::new(None)));
    let its_result = result.clone();
    let named = Box::new(move || {
        let _ = rustix::thread::set_name(&name);
        let value = body();
        *its_result.locked() = Some(value);
    });
    // SAFETY: passed on.
    Ok(JoinHandle { thread: unsafe { create(named) }?, result })
}

/// Starts a thread that blocks every signal.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // SAFETY: nothing is borrowed.
    unsafe { spawn_unchecked(name, body) }
}

/// Runs `body` on a thread that blocks every signal, and waits for it.
pub(crate) fn run_on_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> io::Result<T> {
    crate::uncancellable(|| {
        // SAFETY: the thread is joined at once.
        unsafe { spawn_unchecked("softfabric-open", body) }?.join().ok_or(io::ErrorKind::Other.into())
    })
}
