//! Keeps a forked child apart from its parent: it starts with fresh state, and without the descriptors whose closing
//! tells others that the parent has ended.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering::*};

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Every [`ParentOnly`] descriptor. Nodes are reused and never freed, so the fork handler walks them without a lock.
static PARENT_ONLY: AtomicPtr<Node> = AtomicPtr::new(ptr::null_mut());

const FREE: i32 = -1;

struct Node {
    fd: AtomicI32,
    next: Option<&'static Node>,
}

fn first_node() -> Option<&'static Node> {
    // SAFETY: the pointer is null or comes from a leaked box.
    unsafe { PARENT_ONLY.load(Acquire).as_ref() }
}

fn nodes() -> impl Iterator<Item = &'static Node> {
    std::iter::successors(first_node(), |node| node.next)
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for fd in nodes().map(|node| node.fd.swap(FREE, Relaxed)).filter(|&fd| fd != FREE) {
        // SAFETY: its owner belongs to the parent's generation, and so is neither used nor closed in the child.
        unsafe { rustix::io::close(fd) };
    }
}

/// Tells a process from the children that it forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// That of no process.
    pub const NONE: Self = Self(u32::MAX);

    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handler makes only async-signal-safe calls.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self(GENERATION.load(Relaxed))
    }

    /// Whether it is that of a process which this one was forked from.
    pub fn is_inherited(self) -> bool {
        self.0 < GENERATION.load(Relaxed)
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

/// A descriptor that is closed in a forked child.
pub struct ParentOnly {
    fd: Option<OwnedFd>,
    node: &'static Node,
    generation: Generation,
}

impl From<OwnedFd> for ParentOnly {
    fn from(fd: OwnedFd) -> Self {
        let generation = Generation::current();
        let raw = fd.as_raw_fd();
        let reused = nodes().find(|node| node.fd.compare_exchange(FREE, raw, AcqRel, Relaxed).is_ok());
        let node = reused.unwrap_or_else(|| {
            loop {
                let next = first_node();
                let node: &Node = Box::leak(Box::new(Node { fd: AtomicI32::new(raw), next }));
                let expected = next.map_or(ptr::null(), ptr::from_ref).cast_mut();
                if PARENT_ONLY.compare_exchange(expected, ptr::from_ref(node).cast_mut(), AcqRel, Relaxed).is_ok() {
                    break node;
                }
            }
        });
        Self { fd: Some(fd), node, generation }
    }
}

impl AsFd for ParentOnly {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.generation.is_current(), "a forked child used a descriptor of its parent's");
        self.fd.as_ref().expect("present until dropped").as_fd()
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        if self.generation.is_current() {
            self.node.fd.store(FREE, Release);
        } else {
            std::mem::forget(self.fd.take());
        }
    }
}

/// A static value that starts afresh in a forked child, where the parent's may be locked by a thread that is gone.
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only statics make sense")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: the pointer is null or comes from a leaked box.
            match unsafe { seen.as_ref() } {
                Some((generation, value)) if generation.is_current() => return value,
                _ => {
                    let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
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
