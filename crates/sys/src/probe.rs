//! Learns about a range of memory from the kernel's calls alone: by faulting it in, and where `/proc` is out of reach.

use std::io;

use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags};

use crate::{Extent, PeerMemory, RangeFault, page_size};

/// A signal's handler may ask.
pub fn is_mapped(range: Extent) -> bool {
    let skew = range.address % page_size() as u64;
    // SAFETY: with this flag the kernel only looks the range up.
    unsafe { rustix::mm::msync((range.address - skew) as *mut _, (range.length + skew) as usize, MsyncFlags::ASYNC) }
        .is_ok()
}

/// Faults a range in ahead of its use. Before Linux 5.14 it fails with EINVAL.
pub fn prefault(range: impl Into<Extent>, write: bool) -> io::Result<()> {
    let range: Extent = range.into();
    let skew = range.address as usize % page_size();
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: populating changes no byte.
    Ok(unsafe { rustix::mm::madvise((range.address as usize - skew) as *mut _, range.length as usize + skew, advice) }?)
}

fn can_prefault() -> bool {
    prefault(Extent::default(), false).is_ok()
}

/// A byte of each page of a range.
fn pages(range: Extent) -> impl Iterator<Item = Extent> {
    let page = page_size() as u64;
    let numbers = range.address / page..(range.address + range.length).div_ceil(page);
    numbers.map(move |number| Extent { address: (number * page).max(range.address), length: 1 })
}

/// Faults in a range that is mapped with that access, as pinning it would.
pub fn fault_in(range: Extent, write: bool) -> Result<(), RangeFault> {
    // Finding this out page by page would have the kernel kill some process.
    const SURELY_FITS: u64 = 1 << 28;
    if range.length > SURELY_FITS {
        let system = rustix::system::sysinfo();
        if range.length / u64::from(system.mem_unit) > system.totalram {
            return Err(RangeFault::NoMemory);
        }
    }
    let first_without = |has: &dyn Fn(Extent) -> bool| {
        pages(range).find(|&page| !has(page)).map_or(Ok(()), |page| Err(RangeFault::NoPage(page.address)))
    };
    match prefault(range, write).map_err(|error| Errno::from_io_error(&error)) {
        Ok(()) => Ok(()),
        Err(Some(Errno::NOMEM)) => Err(RangeFault::NoMemory),
        Err(_) if can_prefault() => first_without(&|page| prefault(page, write).is_ok()),
        Err(_) => {
            let memory = PeerMemory::CrossMemory(rustix::process::getpid());
            let is_missing = |error: io::Error| Errno::from_io_error(&error) == Some(Errno::FAULT);
            first_without(&|page| !memory.read(page.address, &mut [0]).is_err_and(is_missing))
        }
    }
}

/// Checks a range in a `chroot`, or at the descriptor limit. Before Linux 5.14 it can only see that it is mapped.
pub(crate) fn probe_range(range: Extent, write: bool) -> Result<(), RangeFault> {
    range.address.checked_add(range.length).ok_or(RangeFault::Unmapped(range.address))?;
    let can_prefault = can_prefault();
    let allows = |part, write| {
        !can_prefault
            || prefault(part, write).err().and_then(|error| Errno::from_io_error(&error)) != Some(Errno::INVAL)
    };
    let check = |part: Extent| match part.address {
        address if !is_mapped(part) => Err(RangeFault::Unmapped(address)),
        _ if allows(part, write) => Ok(()),
        address if allows(part, false) => Err(RangeFault::ReadOnly(address)),
        address => Err(RangeFault::Unreadable(address)),
    };
    check(range).or_else(|_| pages(range).try_for_each(check))
}
