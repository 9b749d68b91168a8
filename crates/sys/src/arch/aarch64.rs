//! The assembly for aarch64.

use std::arch::{asm, naked_asm};
use std::sync::atomic::AtomicU32;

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

/// A restartable sequence, which runs the instructions unless the word at `{flag}` is set. The last one commits, and the
/// others may be run again. It gives `None` if the flag was set.
macro_rules! restartable {
    ($sequence:expr, $flag:expr, [$($instruction:literal),+], $($operands:tt)*) => {{
        let seen: u64;
        asm!(
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 32",
            "3: .quad 0, 4f, 5f - 4f, 6f",
            ".popsection",
            "b 2f",
            // The signature that the C library has registered, which is a breakpoint.
            ".inst 0xd428bc00",
            "6:",
            "2: adrp {seen}, 3b",
            "add {seen}, {seen}, :lo12:3b",
            "str {seen}, [{sequence}]",
            "4: ldr {seen:w}, [{flag}]",
            "cbnz {seen:w}, 5f",
            $($instruction,)+
            "5:",
            sequence = in(reg) $sequence,
            flag = in(reg) $flag,
            seen = out(reg) seen,
            $($operands)*
            options(nostack),
        );
        (seen == 0).then_some(())
    }};
}

/// Stores the low `size` bytes of `value`, once and whole, unless `flag` is set.
///
/// # Safety
/// `sequence` is this thread's `rseq_cs`, or a word that nobody reads. The size is 1, 2, 4 or 8, and `to` has that room.
#[inline(always)]
pub unsafe fn store_unless(sequence: *mut u64, flag: &AtomicU32, to: *mut u8, value: u64, size: usize) -> Option<()> {
    // SAFETY: the caller vouches for both addresses that are written.
    unsafe {
        match size {
            1 => restartable!(sequence, flag, ["strb {value:w}, [{to}]"], to = in(reg) to, value = in(reg) value,),
            2 => restartable!(sequence, flag, ["strh {value:w}, [{to}]"], to = in(reg) to, value = in(reg) value,),
            4 => restartable!(sequence, flag, ["str {value:w}, [{to}]"], to = in(reg) to, value = in(reg) value,),
            _ => restartable!(sequence, flag, ["str {value}, [{to}]"], to = in(reg) to, value = in(reg) value,),
        }
    }
}

/// Copies for as long as `flag` is not set.
///
/// # Safety
/// As for [`store_unless`]. Both ranges are valid, do not overlap, and have at least 32 bytes.
#[inline(always)]
pub unsafe fn copy_unless(
    sequence: *mut u64,
    flag: &AtomicU32,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Option<()> {
    // SAFETY: only the caller's ranges are touched. The registers always say how far the copy has got.
    unsafe {
        restartable!(
            sequence, flag,
            [
                "7: cmp {at}, {last}", "csel {at}, {at}, {last}, lo",
                "add {place}, {from}, {at}", "ldp {low:q}, {high:q}, [{place}]",
                "add {place}, {to}, {at}", "stp {low:q}, {high:q}, [{place}]",
                "add {at}, {at}, 32", "b.lo 7b"
            ],
            from = in(reg) from, to = in(reg) to, last = in(reg) length - 32, at = inout(reg) 0_usize => _,
            place = out(reg) _, low = out(vreg) _, high = out(vreg) _,
        )
    }
}

/// Makes a system call unless `flag` is set. Its fifth argument is zero.
///
/// # Safety
/// As for [`store_unless`], and the call is safe with these arguments.
pub unsafe fn system_call_unless(
    sequence: *mut u64,
    flag: &AtomicU32,
    number: i64,
    arguments: [usize; 4],
) -> Option<isize> {
    let result: usize;
    // SAFETY: the caller vouches for the call.
    unsafe {
        restartable!(
            sequence, flag, ["svc 0"],
            in("x8") number, inout("x0") arguments[0] => result, in("x1") arguments[1], in("x2") arguments[2],
            in("x3") arguments[3], in("x4") 0,
        )
    }
    .map(|()| result as isize)
}

/// Returns the kernel's own answer, in which an error is its negated number. It leaves errno alone.
///
/// # Safety
/// The call is safe with these arguments.
#[inline(always)]
pub unsafe fn system_call(number: i64, arguments: [usize; 6]) -> isize {
    let result: usize;
    // SAFETY: the caller vouches for the call.
    unsafe {
        asm!(
            "svc 0",
            in("x8") number, inout("x0") arguments[0] => result, in("x1") arguments[1], in("x2") arguments[2],
            in("x3") arguments[3], in("x4") arguments[4], in("x5") arguments[5],
            options(nostack),
        );
    }
    result as isize
}

pub const LONGEST_JUMP: usize = 20;

/// A function's first instruction, after its landing pad.
unsafe fn first_instruction(entry: usize) -> *mut u32 {
    const BTI_C: u32 = 0xd503_245f;
    // SAFETY: the caller's function has more than one instruction.
    unsafe { (entry as *mut u32).add(usize::from(*(entry as *const u32) == BTI_C)) }
}

/// The bits that say what kind of instruction a function begins with.
///
/// # Safety
/// It is a function's entry.
pub unsafe fn first_opcode(entry: usize) -> u8 {
    // SAFETY: passed on.
    (unsafe { first_instruction(entry).read_volatile() } >> 26) as u8
}

/// Makes a function jump to `to`, unless it begins with a jump or a breakpoint already. The jump is one instruction where
/// that reaches, as a thread may be in the system call that follows it.
///
/// # Safety
/// [`LONGEST_JUMP`] bytes at `entry` are writable, and are the function's or its padding.
pub unsafe fn write_jump(entry: usize, to: usize) {
    const LDR_X16: u32 = 0x5800_0050;
    const BR_X16: u32 = 0xd61f_0200;
    // SAFETY: the caller vouches for the bytes. Each word is flushed to where instructions are fetched from.
    unsafe {
        let at = first_instruction(entry);
        // `b`, `brk`, a load from a literal, and the `movz` with a shift by which others begin to build an address.
        let others = [
            (0xfc00_0000, 0x1400_0000),
            (0xffe0_0000, 0xd420_0000),
            (0xff00_0000, 0x5800_0000),
            (0xffe0_0000, 0xd2e0_0000),
        ];
        if others.iter().any(|&(mask, bits)| *at & mask == bits) {
            return;
        }
        let distance = to.wrapping_sub(at.addr()) as isize / 4;
        let (near, far) =
            ([0x1400_0000 | distance as u32 & 0x03ff_ffff], [LDR_X16, BR_X16, to as u32, (to >> 32) as u32]);
        let code = if (-1 << 25..1 << 25).contains(&distance) { &near[..] } else { &far };
        for (index, &word) in code.iter().enumerate().rev() {
            at.add(index).write_volatile(word);
            asm!("dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) at.add(index), options(nostack));
        }
    }
}
