//! Requests to Valgrind. On a real processor they do nothing.

use crate::arch::valgrind_request;

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MEMCHECK: usize = (b'M' as usize) << 24 | (b'C' as usize) << 16;
const IGNORE_ACCESS_ERRORS: usize = MEMCHECK + 14;

#[inline]
pub fn is_under_valgrind() -> bool {
    valgrind_request(&[RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0]) != 0
}

/// Keeps the search for leaks from reading shared memory. It would bring every page into being, or in a forked child,
/// which lacks the mapping, take a fault on every word.
pub(crate) fn hide_from_leak_search(address: usize, size: usize) {
    valgrind_request(&[IGNORE_ACCESS_ERRORS, address, size, 0, 0, 0]);
}
