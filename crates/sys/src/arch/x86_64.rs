//! The assembly for x86-64.

use std::arch::{asm, naked_asm};

use super::Entry;

/// Whether other cores see a thread's separate copies in the order that it made them, with no fence between.
pub const KEEPS_STORE_ORDER: bool = true;

/// The address of this thread's control block. A thread-local costs a shared library a call; this costs one load.
#[inline(always)]
pub fn thread_tag() -> usize {
    let tag;
    // SAFETY: the ABI puts the block's own address in its first word.
    unsafe { asm!("mov {}, fs:0", out(reg) tag, options(pure, nomem, nostack, preserves_flags)) };
    tag
}

#[inline(always)]
pub fn prefetch_address(address: usize) {
    // SAFETY: a prefetch has no effect that a program can see, whatever its address.
    unsafe { asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) };
}

/// Starts to take a cache line away from other cores. The address need not be mapped.
#[inline(always)]
pub fn prefetch_address_for_write(address: usize) {
    // SAFETY: a prefetch has no effect that a program can see, whatever its address.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) };
}

/// Returns Valgrind's answer, or zero on a real processor.
#[inline]
pub fn valgrind_request(words: &[usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to two full turns, and the exchange is of a register with itself.
    unsafe {
        asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx", in("rax") words, inout("rdx") answer);
    }
    answer
}

/// Calls `entry` on the stack that ends at `top`. The directives let a backtrace go on into the caller's frames.
///
/// # Safety
/// The stack is aligned, large enough and used by nothing else, and `entry` does not unwind.
#[unsafe(naked)]
pub unsafe extern "C" fn call_on_stack(argument: &mut &mut dyn FnMut(), entry: Entry, top: usize) {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}
