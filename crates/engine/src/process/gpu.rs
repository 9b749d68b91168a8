//! Copies to and from ranges of this process that may lie on a GPU.

use sys::{Direction, Extent, Span};

use super::{MemoryFault, Process, Ranges};

/// As [`Ranges::transfer`]. A scatter list may mix kinds of memory, so the driver is asked about each range.
///
/// # Safety
/// The extents are registered for that access.
#[inline(never)]
pub(super) unsafe fn transfer(
    process: &Process,
    extents: &[Extent],
    direction: Direction,
    local: &[Span<'_>],
) -> Result<(), MemoryFault> {
    let (mut extents, mut extent) = (extents.iter().copied(), Extent::default());
    for mut bytes in local.iter().copied() {
        while !bytes.is_empty() {
            while extent.length == 0 {
                let Some(next) = extents.next() else { return Ok(()) };
                extent = next;
            }
            let (part, rest) = bytes.split(extent.length as usize);
            let length = part.len() as u64;
            // SAFETY: passed on.
            match unsafe { sys::cuda::copy(extent.address, direction, part) } {
                Some(Ok(())) => {}
                Some(Err(error)) => {
                    crate::report::report("GPU", format_args!("a copy at {:#x} failed: {error}", extent.address));
                    return Err(MemoryFault::Unmapped);
                }
                None => {
                    Ranges::for_kernel(process, [Extent { length, ..extent }]).transfer(process, direction, &[part])?
                }
            }
            (extent, bytes) = (Extent { address: extent.address + length, length: extent.length - length }, rest);
        }
    }
    Ok(())
}
