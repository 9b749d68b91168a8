//! The C library's calls that take a path. These run in every program under `run`, in signal handlers and inside
//! allocators too, so a path that is not ours costs a comparison and nothing else.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::os::fd::{FromRawFd, OwnedFd};

use intercept::interpose::{NextSymbol, may_be_device_path};
use intercept::sysfs;

use super::device::describe_devices;
use super::raw_stat;
use crate::guard::{OrMinusOne, OrZero, guard_uncancellable};
use crate::umad::issm;

/// The new path lies on the stack, so a thread that is cancelled in `call` leaves nothing to drop.
#[inline(never)]
unsafe fn redirected<R>(path: *const c_char, name: &str, call: impl FnOnce(*const c_char) -> R) -> R {
    // SAFETY: the path is a C string.
    let number = unsafe { CStr::from_ptr(path) }.to_bytes().strip_prefix(issm::PATH.as_bytes());
    if let Some(number) = number.filter(|_| name.contains("open") && !name.contains("opendir")) {
        return open_issm(number, call);
    }
    let mut buffer = [0; libc::PATH_MAX as usize];
    let is_redirected = guard_uncancellable::<OrZero<bool>>("sysfs", || {
        // SAFETY: the path is a C string.
        let target = sysfs::redirect(
            unsafe { CStr::from_ptr(path) }.to_bytes(),
            name.contains("opendir") || name.contains("scandir"),
            describe_devices,
        )?;
        let target = target.filter(|target| target.len() < buffer.len());
        Ok(target.map(|target| buffer[..target.len()].copy_from_slice(&target)).is_some())
    });
    call(if is_redirected { buffer.as_ptr().cast() } else { path })
}

/// The program gets its own opening of the pipe that stands for the device, with the flags that it has asked for.
unsafe fn open_issm<R>(number: &[u8], call: impl FnOnce(*const c_char) -> R) -> R {
    let (pipe, mut path) = (guard_uncancellable::<OrMinusOne<c_int>>("issm", || issm::open(number)), [0; 32]);
    let refusal = *libc::__errno_location();
    if pipe >= 0 {
        let _ = write!(&mut path[..], "/proc/self/fd/{pipe}");
    }
    // Each of these calls fails on an empty path.
    let opened = call(path.as_ptr().cast());
    let errno = if pipe < 0 { refusal } else { *libc::__errno_location() };
    (pipe >= 0).then(|| drop(OwnedFd::from_raw_fd(pipe)));
    *libc::__errno_location() = errno;
    opened
}

/// Each line gives names that share a signature, then the arguments before and after the path. A name may have the version
/// to look for, or a substitute for a C library that lacks it.
macro_rules! path_calls {
    ($($($name:ident $(@ $version:tt)? $(or $substitute:ident)?),+ : $signature:tt;)+) => {
        $($(path_calls!(@one $name, path_calls!(@version $($version)?), [$($substitute)?], $signature);)+)+

        pub fn find_all() {
            $($($name::NEXT.get();)+)+
        }
    };
    (@version) => { None };
    (@version $version:expr) => { Some($version) };
    (@one $name:ident, $version:expr, [$($substitute:ident)?], [($($before:ident: $before_type:ty),*) ($($after:ident: $after_type:ty),*) -> $result:ty]) => {
        mod $name {
            use super::*;

            pub static NEXT: NextSymbol =
                NextSymbol::new(c_name!(stringify!($name)), $version)$(.or(|| raw_stat::$substitute as *mut c_void))?;

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($before: $before_type,)* path: *const c_char $(, $after: $after_type)*) -> $result {
                type Call = unsafe extern "C-unwind" fn($($before_type,)* *const c_char $(, $after_type)*) -> $result;
                // SAFETY: a program that calls this name has a C library that defines it, with this signature.
                let call = |path| unsafe { std::mem::transmute::<*mut c_void, Call>(NEXT.get())($($before,)* path $(, $after)*) };
                // SAFETY: the path is null or a C string.
                if unsafe { may_be_device_path(path) } { redirected(path, stringify!($name), call) } else { call(path) }
            }
        }
    };
}

/// The oldest symbol version of this architecture's glibc.
const FIRST: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
const FIRST_AT: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.4" } else { FIRST };
type Any = *mut c_void;

// `open` takes its mode as a variable argument, which 64-bit Linux passes as it does a fixed one.
path_calls! {
    open, open64: [() (flags: c_int, mode: c_uint) -> c_int];
    openat, openat64: [(directory: c_int) (flags: c_int, mode: c_uint) -> c_int];
    __open_2, __open64_2, access, euidaccess, eaccess: [() (flags: c_int) -> c_int];
    __openat_2, __openat64_2: [(directory: c_int) (flags: c_int) -> c_int];
    faccessat: [(directory: c_int) (mode: c_int, flags: c_int) -> c_int];
    chdir: [() () -> c_int];
    opendir, canonicalize_file_name: [() () -> Any];
    freopen, freopen64: [() (mode: Any, stream: Any) -> Any];
    fopen, fopen64, realpath @ c"GLIBC_2.3": [() (more: Any) -> Any];
    __realpath_chk: [() (resolved: Any, room: usize) -> Any];
    scandir, scandir64: [() (list: Any, filter: Any, compare: Any) -> c_int];
    scandirat, scandirat64: [(directory: c_int) (list: Any, filter: Any, compare: Any) -> c_int];
    stat or stat, stat64 or stat, lstat or lstat, lstat64 or lstat: [() (status: Any) -> c_int];
    statfs, statfs64, statvfs, statvfs64: [() (status: Any) -> c_int];
    fstatat or fstatat, fstatat64 or fstatat: [(directory: c_int) (status: Any, flags: c_int) -> c_int];
    statx: [(directory: c_int) (flags: c_int, mask: c_uint, status: Any) -> c_int];
    __xstat @ FIRST, __xstat64 @ FIRST, __lxstat @ FIRST, __lxstat64 @ FIRST: [(form: c_int) (status: Any) -> c_int];
    __fxstatat @ FIRST_AT, __fxstatat64 @ FIRST_AT: [(form: c_int, directory: c_int) (status: Any, flags: c_int) -> c_int];
    __readlinkat_chk: [(directory: c_int) (buffer: Any, size: usize, room: usize) -> isize];
    readlink, listxattr, llistxattr: [() (buffer: Any, size: usize) -> isize];
    __readlink_chk: [() (buffer: Any, size: usize, room: usize) -> isize];
    readlinkat: [(directory: c_int) (buffer: Any, size: usize) -> isize];
    getxattr, lgetxattr: [() (name: Any, value: Any, size: usize) -> isize];
}
