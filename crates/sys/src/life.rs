//! Shows other processes, without a system call on their side, that this one has neither ended nor called `exec`.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::*};

const THREAD_ID_BITS: u32 = 0x3fff_ffff;

crate::shared_structs! {
    /// A robust futex: it holds a thread's id, which the kernel clears when that thread ends.
    pub struct LifeSign {
        word: AtomicU32,
    }
}

/// The kernel's `robust_list_head`, followed by the list's only entry.
#[repr(C)]
struct RobustList {
    first: usize,
    futex_offset: isize,
    pending: usize,
    entry: usize,
}

/// Puts libc's list back, before ours leaves the stack.
struct Restore<'a>(&'a LifeSign, usize, usize);

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        self.0.word.store(0, Release);
        // SAFETY: the kernel gave these for this thread.
        unsafe { libc::syscall(libc::SYS_set_robust_list, self.1, self.2) };
    }
}

impl LifeSign {
    /// Shows the sign while `body` runs on this thread. It must use no robust mutex, as this replaces libc's list.
    pub fn hold<T>(&self, body: impl FnOnce() -> T) -> io::Result<T> {
        let mut list = RobustList { first: 0, futex_offset: 0, pending: 0, entry: 0 };
        let (head, entry) = (&raw const list as usize, &raw const list.entry as usize);
        let futex_offset = (self.word.as_ptr() as isize).wrapping_sub(entry as isize);
        list = RobustList { first: entry, futex_offset, pending: 0, entry: head };
        let mut old = Restore(self, 0, 3 * size_of::<usize>());
        // SAFETY: the kernel fills in two words, and then reads a list that outlives `old`.
        if unsafe {
            libc::syscall(libc::SYS_get_robust_list, 0, &raw mut old.1, &raw mut old.2);
            libc::syscall(libc::SYS_set_robust_list, &raw mut list, 3 * size_of::<usize>()) != 0
        } {
            return Err(io::Error::last_os_error());
        }
        self.word.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, Release);
        Ok(body())
    }

    #[inline(always)]
    pub fn is_alive(&self) -> bool {
        self.word.load(Acquire) & THREAD_ID_BITS != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sign_is_up_only_while_it_is_held() {
        let sign = LifeSign { word: AtomicU32::new(0) };
        assert!(sign.hold(|| sign.is_alive()).unwrap());
        assert!(!sign.is_alive());
    }
}
