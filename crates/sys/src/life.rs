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

thread_local! {
    static IN_USE: std::cell::Cell<*const RobustList> = const { std::cell::Cell::new(std::ptr::null()) };
}

impl LifeSign {
    /// Ties the sign to the calling thread, which must use no robust mutex afterwards: this replaces libc's list.
    pub fn hold(&'static self) -> io::Result<()> {
        // The kernel reads it as the thread ends, when the stack may be gone. The thread-local shows leak checkers that.
        let list = Box::leak(Box::new(RobustList { first: 0, futex_offset: 0, pending: 0, entry: 0 }));
        IN_USE.set(list);
        IN_USE.with(|cell| _ = std::hint::black_box(cell));
        let (head, entry) = (&raw const *list as usize, &raw const list.entry as usize);
        *list = RobustList {
            first: entry,
            futex_offset: (self.word.as_ptr() as isize).wrapping_sub(entry as isize),
            pending: 0,
            entry: head,
        };
        // SAFETY: the list and the word are never freed. The kernel reads the three words of the head.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, &raw mut *list, 3 * size_of::<usize>()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        self.word.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, Release);
        Ok(())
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
    fn the_sign_goes_out_with_its_thread() {
        static SIGN: LifeSign = LifeSign { word: AtomicU32::new(0) };
        let holder = std::thread::spawn(|| SIGN.hold().map(|()| SIGN.is_alive()));
        assert!(holder.join().unwrap().unwrap());
        assert!(!SIGN.is_alive());
    }
}
