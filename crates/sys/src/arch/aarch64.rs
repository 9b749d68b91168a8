//! The assembly for aarch64.

use std::arch::{asm, naked_asm};

use super::Entry;

/// Whether other cores see a thread's separate copies in the order that it made them, with no fence between.
pub const KEEPS_STORE_ORDER: bool = false;

/// The address of this thread's control block. A thread-local costs a shared library a call; this costs one move.
#[inline(always)]
pub fn thread_tag() -> usize {
    let tag;
    // SAFETY: every program may read this register.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) tag, options(pure, nomem, nostack, preserves_flags)) };
    tag
}

#[inline(always)]
pub fn prefetch_address(address: usize) {
    // SAFETY: a prefetch has no effect that a program can see, whatever its address.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) };
}

/// Starts to take a cache line away from other cores. The address need not be mapped.
#[inline(always)]
pub fn prefetch_address_for_write(address: usize) {
    // SAFETY: a prefetch has no effect that a program can see, whatever its address.
    unsafe { asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) };
}

/// Returns Valgrind's answer, or zero on a real processor.
#[inline]
pub fn valgrind_request(words: &[usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to two full turns, and the last instruction leaves its register as it is.
    unsafe {
        asm!(
            "ror x12, x12, #3",
            "ror x12, x12, #13",
            "ror x12, x12, #51",
            "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") words,
            inout("x3") answer,
        );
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
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        ".cfi_def_cfa_register sp",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    )
}
