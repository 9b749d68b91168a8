//! What the interposed C library functions need: the definitions that they hide, and which paths they redirect.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

const CLASSES: &str = "/sys/class";
const INFINIBAND: &[u8] = b"/infiniband";

/// The definition that an interposed function hides, which is normally the C library's.
pub struct NextSymbol {
    name: &'static CStr,
    /// For a name that `dlsym` does not find, or finds in a superseded version.
    version: Option<&'static CStr>,
    /// For a name that the C library may lack.
    substitute: Option<fn() -> *mut c_void>,
    address: AtomicPtr<c_void>,
}

impl NextSymbol {
    pub const fn new(name: &'static CStr, version: Option<&'static CStr>) -> Self {
        Self { name, version, substitute: None, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// `substitute` gives the function to call if no later library defines the name.
    pub const fn or(self, substitute: fn() -> *mut c_void) -> Self {
        Self { substitute: Some(substitute), ..self }
    }

    #[inline]
    pub fn get(&self) -> *mut c_void {
        let known = self.address.load(Relaxed);
        if known.is_null() { self.find() } else { known }
    }

    #[cold]
    fn find(&self) -> *mut c_void {
        let in_scope = |scope: *mut c_void| {
            // SAFETY: the names are C strings, and the scopes are the loader's own.
            let versioned =
                self.version.map(|version| unsafe { libc::dlvsym(scope, self.name.as_ptr(), version.as_ptr()) });
            // SAFETY: as above.
            let plain = || unsafe { libc::dlsym(scope, self.name.as_ptr()) };
            Some(versioned.filter(|found| !found.is_null()).unwrap_or_else(plain)).filter(|found| !found.is_null())
        };
        // If this library comes after the C library in the search order, `RTLD_NEXT` finds nothing. Its own calls may
        // still reach the interposer, so fall back on the default definition.
        let next = in_scope(libc::RTLD_NEXT).or_else(|| self.substitute.map(|substitute| substitute()));
        let found = next.or_else(|| in_scope(libc::RTLD_DEFAULT)).unwrap_or_default();
        self.address.store(found, Relaxed);
        found
    }
}

/// Whether [`crate::sysfs`] may serve `path`. It neither allocates nor locks, so it may run in a
/// signal handler or inside an allocator.
///
/// # Safety
///
/// `path` must be null or a C string.
#[inline]
pub unsafe fn may_be_device_path(path: *const c_char) -> bool {
    // SAFETY: the comparison stops at the first byte that differs, which is the terminator at the latest.
    let starts_with = |prefix: &str| prefix.bytes().zip(0..).all(|(byte, at)| unsafe { *path.add(at) } as u8 == byte);
    let is_about_us = || {
        // SAFETY: the path is a C string.
        let rest = &unsafe { CStr::from_ptr(path) }.to_bytes()[CLASSES.len()..];
        rest.len() <= 1 || rest.windows(INFINIBAND.len()).any(|part| part == INFINIBAND)
    };
    !path.is_null()
        && ((starts_with(CLASSES) && is_about_us())
            || starts_with("/dev/infiniband")
            || crate::sysfs::PEER_MEMORY.into_iter().any(starts_with))
}

/// The path that `dlopen` should open instead of `path`, if that names a library which this one replaces.
pub fn replacement_library(path: &CStr) -> Option<&'static CStr> {
    names_an_rdma_library(path.to_bytes()).then(own_path).flatten()
}

const LIBRARIES: [&[u8]; 5] = [b"libibverbs", b"librdmacm", b"libibumad", b"libmlx5", b"libefa"];

/// Whether the file name is one of [`LIBRARIES`] followed by `.so`, with any version after it.
fn names_an_rdma_library(path: &[u8]) -> bool {
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let version = LIBRARIES.iter().find_map(|stem| file.strip_prefix(*stem)?.strip_prefix(b".so"));
    version.is_some_and(|version| version.iter().all(|byte| b".0123456789".contains(byte)))
}

/// The path by which this library was loaded.
pub(crate) fn own_path() -> Option<&'static CStr> {
    // SAFETY: the structure is all pointers. The name that `dladdr` gives lasts, as the library is never unloaded.
    unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(own_path as *const _, &mut library) != 0).then(|| CStr::from_ptr(library.dli_fname))
    }
}
