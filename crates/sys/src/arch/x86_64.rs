//! The assembly for x86-64.

use std::arch::{asm, naked_asm};
use std::sync::atomic::AtomicU32;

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
            ".pushsection .text.unlikely, \"ax\"",
            // An invalid instruction that holds the signature which the C library has registered.
            ".byte 0x0f, 0xb9, 0x3d",
            ".long 0x53053053",
            "6: jmp 2f",
            ".popsection",
            "2: lea {seen}, [rip + 3b]",
            "mov [{sequence}], {seen}",
            "4: mov {seen:e}, [{flag}]",
            "test {seen:e}, {seen:e}",
            "jnz 5f",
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
            1 => restartable!(sequence, flag, ["mov [{to}], {value:l}"], to = in(reg) to, value = in(reg) value,),
            2 => restartable!(sequence, flag, ["mov [{to}], {value:x}"], to = in(reg) to, value = in(reg) value,),
            4 => restartable!(sequence, flag, ["mov [{to}], {value:e}"], to = in(reg) to, value = in(reg) value,),
            _ => restartable!(sequence, flag, ["mov [{to}], {value}"], to = in(reg) to, value = in(reg) value,),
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
    /// The string instruction takes a while to start.
    const LONG: usize = 2048;
    // SAFETY: only the caller's ranges are touched. The registers always say how far the copy has got.
    unsafe {
        if length >= LONG {
            return restartable!(
                sequence, flag, ["rep movsb"],
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") length => _,
            );
        }
        restartable!(
            sequence, flag,
            [
                "7: cmp {at}, {last}", "cmova {at}, {last}",
                "movups {low}, [{from} + {at}]", "movups {high}, [{from} + {at} + 16]",
                "movups [{to} + {at}], {low}", "movups [{to} + {at} + 16], {high}",
                "lea {at}, [{at} + 32]", "jb 7b"
            ],
            from = in(reg) from, to = in(reg) to, last = in(reg) length - 32, at = inout(reg) 0_usize => _,
            low = out(xmm_reg) _, high = out(xmm_reg) _,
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
    let result;
    // SAFETY: the caller vouches for the call.
    unsafe {
        restartable!(
            sequence, flag, ["syscall"],
            inout("rax") number as isize => result, in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") 0, out("rcx") _, out("r11") _,
        )
    }
    .map(|()| result)
}

/// Returns the kernel's own answer, in which an error is its negated number. It leaves errno alone.
///
/// # Safety
/// The call is safe with these arguments.
#[inline(always)]
pub unsafe fn system_call(number: i64, arguments: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller vouches for the call.
    unsafe {
        asm!(
            "syscall",
            inout("rax") number as isize => result, in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5], out("rcx") _, out("r11") _,
            options(nostack),
        );
    }
    result
}

pub const LONGEST_JUMP: usize = 16;

/// A function's first instruction, after its landing pad.
unsafe fn first_instruction(entry: usize) -> usize {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    // SAFETY: the caller's function has that many bytes.
    entry + if unsafe { *(entry as *const [u8; 4]) } == ENDBR64 { ENDBR64.len() } else { 0 }
}

/// The byte that says what kind of instruction a function begins with.
///
/// # Safety
/// It is a function's entry.
pub unsafe fn first_opcode(entry: usize) -> u8 {
    // SAFETY: passed on.
    unsafe { (first_instruction(entry) as *const u8).read_volatile() }
}

/// Makes a function jump to `to`, unless it begins with a jump or a breakpoint already. The jump has 5 bytes where that
/// reaches, as a thread may be in the system call that follows them.
///
/// # Safety
/// [`LONGEST_JUMP`] bytes at `entry` are writable, and are the function's or its padding.
pub unsafe fn write_jump(entry: usize, to: usize) {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        let at = first_instruction(entry);
        let mut code = *(at as *const [u8; 8]);
        if matches!(code, [0xe9 | 0xcc, ..] | [0xff, 0x25, ..] | [0x48, 0xb8, ..] | [0x49, 0xbb, ..]) {
            return;
        } else if let Ok(distance) = i32::try_from(to.wrapping_sub(at + 5) as isize) {
            code[0] = 0xe9;
            code[1..5].copy_from_slice(&distance.to_le_bytes());
        } else {
            // `mov rax, to` and `jmp rax`.
            let [a, b, c, d, e, f, g, h] = to.to_le_bytes();
            ((at + 8) as *mut [u8; 4]).write([g, h, 0xff, 0xe0]);
            code = [0x48, 0xb8, a, b, c, d, e, f];
        }
        (at as *mut u64).write_unaligned(u64::from_le_bytes(code));
    }
}
