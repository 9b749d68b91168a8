//! `stat` and its kin as system calls. Before version 2.33, glibc's shared library has no functions of these names.

use std::ffi::{c_char, c_int, c_void};

pub unsafe extern "C" fn fstatat(directory: c_int, path: *const c_char, status: *mut c_void, flags: c_int) -> c_int {
    // SAFETY: the arguments are the caller's. On 64-bit Linux the kernel's `struct stat` is the C library's.
    unsafe { libc::syscall(libc::SYS_newfstatat, directory, path, status, flags) as c_int }
}

pub unsafe extern "C" fn stat(path: *const c_char, status: *mut c_void) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { fstatat(libc::AT_FDCWD, path, status, 0) }
}

pub unsafe extern "C" fn lstat(path: *const c_char, status: *mut c_void) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { fstatat(libc::AT_FDCWD, path, status, libc::AT_SYMLINK_NOFOLLOW) }
}
