//! `glob`, which lists directories through calls inside the C library unless it is given others.

use std::ffi::{CStr, c_char, c_int, c_void};

use intercept::interpose::NextSymbol;

const GLOB_ALTDIRFUNC: c_int = 1 << 9;

/// `glob_t`.
#[repr(C)]
struct Glob {
    results: [usize; 3],
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const (); 5],
}

type Call = unsafe extern "C-unwind" fn(*const c_char, c_int, *mut c_void, *mut Glob) -> c_int;

static GLOB: NextSymbol = NextSymbol::new(c"glob", None);

pub fn find_all() {
    GLOB.get();
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn glob(
    pattern: *const c_char,
    flags: c_int,
    on_error: *mut c_void,
    found: *mut Glob,
) -> c_int {
    let is_ours = |pattern: &[u8]| pattern.starts_with(b"/sys/class/") || pattern.starts_with(b"/dev/infiniband");
    // SAFETY: the C library defines the name with this signature, and the pointers are null or as `glob` describes them.
    unsafe {
        let next = std::mem::transmute::<*mut c_void, Call>(GLOB.get());
        if pattern.is_null()
            || found.is_null()
            || flags & GLOB_ALTDIRFUNC != 0
            || !is_ours(CStr::from_ptr(pattern).to_bytes())
        {
            return next(pattern, flags, on_error, found);
        }
        // Three of these names are interposed.
        (*found).functions =
            [libc::closedir as _, libc::readdir as _, libc::opendir as _, libc::lstat as _, libc::stat as _];
        let result = next(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
        (*found).flags &= !GLOB_ALTDIRFUNC;
        result
    }
}

/// On 64-bit Linux the two are one function.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn glob64(
    pattern: *const c_char,
    flags: c_int,
    on_error: *mut c_void,
    found: *mut Glob,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe { glob(pattern, flags, on_error, found) }
}
