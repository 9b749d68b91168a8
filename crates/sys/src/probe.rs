//! Checks a range of memory where `/proc` is out of reach: in a `chroot`, or at the descriptor limit.

use rustix::io::Errno;
use rustix::mm::MsyncFlags;

use crate::{Extent, RangeFault, prefault};

/// Faults the pages in, as a card's registration does. Before Linux 5.14 it can only see that they are mapped.
pub(crate) fn probe_range(range: Extent, write: bool) -> Result<(), RangeFault> {
    let page = rustix::param::page_size() as u64;
    let end = range.address.checked_add(range.length).ok_or(RangeFault::Unmapped(range.address))?;
    let is_mapped = |part: Extent| {
        let skew = part.address % page;
        // SAFETY: with this flag the kernel only looks the range up.
        unsafe { rustix::mm::msync((part.address - skew) as *mut _, (part.length + skew) as usize, MsyncFlags::ASYNC) }
            .is_ok()
    };
    let can_populate = prefault(Extent::default(), false).is_ok();
    let allows = |part, write| {
        !can_populate
            || prefault(part, write).err().and_then(|error| Errno::from_io_error(&error)) != Some(Errno::INVAL)
    };
    let check = |part: Extent| match part.address {
        address if !is_mapped(part) => Err(RangeFault::Unmapped(address)),
        address if !allows(part, false) => Err(RangeFault::Unreadable(address)),
        address if write && !allows(part, true) => Err(RangeFault::ReadOnly(address)),
        _ => Ok(()),
    };
    let pages = (range.address / page..end.div_ceil(page)).map(|index| (index * page).max(range.address));
    check(range).or_else(|_| pages.map(|address| Extent { address, length: 1 }).try_for_each(check))
}
