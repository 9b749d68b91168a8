//! Requests to Valgrind. On a real processor they do nothing.

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MEMCHECK: usize = (b'M' as usize) << 24 | (b'C' as usize) << 16;
const IGNORE_ACCESS_ERRORS: usize = MEMCHECK + 14;

fn request(words: [usize; 6]) -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        let mut answer = 0;
        // SAFETY: the rotations add up to two full turns, and the exchange is of a register with itself.
        unsafe {
            std::arch::asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx", in("rax") &raw const words, inout("rdx") answer);
        }
        answer
    }
    #[cfg(not(target_arch = "x86_64"))]
    words.first().map_or(0, |_| 0)
}

#[inline]
pub fn is_under_valgrind() -> bool {
    request([RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0]) != 0
}

/// Keeps the search for leaks from reading shared memory. It would bring every page into being, or in a forked child,
/// which lacks the mapping, take a fault on every word.
pub(crate) fn hide_from_leak_search(address: usize, size: usize) {
    request([IGNORE_ACCESS_ERRORS, address, size, 0, 0, 0]);
}
