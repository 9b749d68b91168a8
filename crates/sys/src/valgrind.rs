//! Requests to Valgrind. On a real processor they do nothing.

const MEMCHECK: usize = (b'M' as usize) << 24 | (b'C' as usize) << 16;
const MAKE_INACCESSIBLE: usize = MEMCHECK;
const IGNORE_ACCESS_ERRORS: usize = MEMCHECK + 14;

fn request(words: [usize; 6]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the rotations add up to two full turns, and the exchange is of a register with itself.
    unsafe {
        std::arch::asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx", in("rax") &raw const words, inout("rdx") 0_usize => _);
    }
    let _ = words;
}

fn request_for<T>(kind: usize, value: &T) {
    request([kind, std::ptr::from_ref(value) as usize, size_of::<T>(), 0, 0, 0]);
}

/// Keeps the search for leaks from reading shared memory. It would bring every page into being, or in a forked child,
/// which lacks the mapping, take a fault on every word.
pub fn hide_from_leak_search<T>(value: &T) {
    request_for(IGNORE_ACCESS_ERRORS, value);
}

/// Lets the search pass over a vast part of what is hidden in one step, not word by word.
pub fn skip_in_leak_search<T>(value: &T) {
    request_for(MAKE_INACCESSIBLE, value);
}
