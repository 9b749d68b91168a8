//! Redirects `dlopen` of an RDMA library to this one, even by a full path or from a program whose RPATH has a copy of its own.

use std::ffi::{CStr, c_char, c_int, c_void};

use intercept::interpose::{NextSymbol, replacement_library};

static NEXT: NextSymbol = NextSymbol::new(c"dlopen", None);

/// The path to open and the `dlopen` to jump to. They are returned in two registers.
#[repr(C)]
struct Choice {
    path: *const c_char,
    next: *mut c_void,
}

unsafe extern "C" fn choose(path: *const c_char) -> Choice {
    // SAFETY: a path that is not null is a C string.
    let replacement = if path.is_null() { None } else { replacement_library(unsafe { CStr::from_ptr(path) }) };
    Choice { path: replacement.map_or(path, CStr::as_ptr), next: NEXT.get() }
}

/// The loader searches by the RPATH of whoever called, which it takes from the return address. So this function must
/// jump to the real `dlopen`, and not call it.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("push rsi", "call {choose}", "pop rsi", "mov rdi, rax", "jmp rdx", choose = sym choose);
    // With branch target identification, only a jump through x16 or x17 may enter a function.
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "bti c",
        "stp x1, x30, [sp, #-16]!",
        "bl {choose}",
        "mov x16, x1",
        "ldp x1, x30, [sp], #16",
        "br x16",
        choose = sym choose,
    );
}
