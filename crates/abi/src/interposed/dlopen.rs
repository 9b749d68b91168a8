//! Leads `dlopen` of an RDMA library here, even by a full path or from a program whose RPATH has a copy of its own.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::{Next, own_path};

static NEXT: Next = Next::new(c"dlopen", None);

const LIBRARIES: [&[u8]; 5] = [b"libibverbs", b"librdmacm", b"libibumad", b"libmlx5", b"libefa"];

/// `libNAME.so`, with any version after it.
fn names_an_rdma_library(path: &[u8]) -> bool {
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let version = LIBRARIES.iter().find_map(|stem| file.strip_prefix(*stem)?.strip_prefix(b".so"));
    version.is_some_and(|version| version.iter().all(|byte| b".0123456789".contains(byte)))
}

/// It comes back in `rax` and `rdx`.
#[repr(C)]
struct Choice {
    path: *const c_char,
    next: *mut c_void,
}

extern "C" fn choose(path: *const c_char) -> Choice {
    // SAFETY: a path that is not null is a C string.
    let is_ours = !path.is_null() && names_an_rdma_library(unsafe { CStr::from_ptr(path) }.to_bytes());
    Choice { path: is_ours.then(own_path).flatten().map_or(path, CStr::as_ptr), next: NEXT.get() }
}

/// The loader searches by the RPATH of whoever called, which it takes from the return address. So this must jump.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    std::arch::naked_asm!("push rsi", "call {choose}", "pop rsi", "mov rdi, rax", "jmp rdx", choose = sym choose)
}
