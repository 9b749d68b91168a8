//! Calls of the C library that this one stands before. Each passes everything on, at most with another path.

#[cfg(target_arch = "x86_64")]
mod dlopen;
mod paths;

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The definition that ours hides.
struct Next {
    name: &'static CStr,
    /// For a name that `dlsym` does not find, or finds in a superseded version.
    version: Option<&'static CStr>,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static CStr, version: Option<&'static CStr>) -> Self {
        Self { name, version, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline]
    fn get(&self) -> *mut c_void {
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
        // Where this library comes after the C library, nothing is next, but our own calls may still arrive here.
        let found = in_scope(libc::RTLD_NEXT).or_else(|| in_scope(libc::RTLD_DEFAULT)).unwrap_or_default();
        self.address.store(found, Relaxed);
        found
    }
}

/// `dlsym` is not safe in a signal handler or after `fork`, so it runs as the library is loaded.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn find_all() {
        paths::find_all();
        // SAFETY: it takes no argument. A name that was not found must not show in the program's next call.
        unsafe { libc::dlerror() };
    }
    find_all
};

/// The path by which this library was loaded.
pub fn own_path() -> Option<&'static CStr> {
    // SAFETY: the structure is all pointers. The name that `dladdr` gives lasts, as the library is never unloaded.
    unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(own_path as *const _, &mut library) != 0).then(|| CStr::from_ptr(library.dli_fname))
    }
}
