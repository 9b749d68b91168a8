//! Puts jumps at the entries of another library's functions, which catches that library's own calls too.

use std::io;

use rustix::mm::MprotectFlags;

use crate::{arch, page_size};

/// Makes the function at the first address of each pair jump to the second. An entry that has another library's jump, or a
/// debugger's breakpoint, is left alone.
///
/// # Safety
/// The entries lie in one mapping of code, and each pair has one signature. No thread is within the first instructions.
pub unsafe fn redirect(pairs: &[(usize, usize)]) -> io::Result<()> {
    let entries = || pairs.iter().map(|pair| pair.0);
    let (Some(first), Some(last)) = (entries().min(), entries().max()) else { return Ok(()) };
    let start = first / page_size() * page_size();
    // SAFETY: the code stays executable, and the caller vouches for the rest.
    unsafe {
        let protect = |more| {
            let access = MprotectFlags::READ | MprotectFlags::EXEC | more;
            rustix::mm::mprotect(start as *mut _, last + arch::LONGEST_JUMP - start, access)
        };
        protect(MprotectFlags::WRITE)?;
        pairs.iter().for_each(|&(entry, to)| arch::write_jump(entry, to));
        Ok(protect(MprotectFlags::empty())?)
    }
}
