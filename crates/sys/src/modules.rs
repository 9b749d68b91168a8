//! Which file of this process some code came from.

use std::ffi::CStr;
use std::mem::MaybeUninit;

/// The program or library that holds an address, and where in memory that file starts.
pub fn module_at(address: usize) -> Option<(String, usize)> {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is only compared. Zeroes are a valid result, and a name lasts while its file is loaded.
    unsafe {
        libc::dladdr(address as *const _, found.as_mut_ptr());
        let libc::Dl_info { dli_fname, dli_fbase, .. } = found.assume_init();
        (!dli_fname.is_null()).then(|| (CStr::from_ptr(dli_fname).to_string_lossy().into_owned(), dli_fbase as usize))
    }
}
