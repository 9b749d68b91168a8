//! Regions of dma-bufs, and memory that can be exported as one.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};

use ctypes::*;
use engine::{Access, Exportable, Region};

use super::*;
use crate::failure::Error;
use crate::guard::{OrMinusOne, OrNull, Void, export};

/// Programs see none of it.
#[repr(C)]
pub(crate) struct Buffer {
    pd: *mut ibv_pd,
}

objects! {
    Buffer: "buf" => Exportable;
}

pub(super) unsafe fn register_dma_buf(
    pd: *mut ibv_pd,
    fd: c_int,
    (offset, length, iova): (u64, usize, u64),
    access: u32,
) -> Result<*mut ibv_mr, Error> {
    if fd < 0 {
        // UCX and NCCL make this call to learn whether the dma-bufs of GPUs work, and take EBADF for yes.
        return Err(Error::Silent(if sys::cuda::is_loaded() { libc::EBADF } else { libc::EOPNOTSUPP }));
    }
    // SAFETY: it is borrowed for this call alone, and a number that is not open fails the first use.
    let file = unsafe { BorrowedFd::borrow_raw(fd) };
    hand_out_region(pd, offset as *mut c_void, length, |domain| {
        Region::of_dma_buf(domain, file, (offset, length as u64, iova), Access::from_c(access)?)
    })
}

/// Checks that a range which is to be registered lies in a buffer of that domain.
pub(super) unsafe fn check_in_buffer(
    pd: *mut ibv_pd,
    buf: *mut Buffer,
    addr: *mut c_void,
    length: usize,
) -> Result<(), Error> {
    let whole = inner(buf)?.extent();
    let end = (addr as u64).checked_sub(whole.address).and_then(|offset| offset.checked_add(length as u64));
    if input(buf, "buf")?.pd != pd {
        Err(engine::Error::Rule("the buffer was allocated for another protection domain").into())
    } else if end.is_none_or(|end| end > whole.length) {
        Err(engine::Error::Rule("the range does not lie in the buffer").into())
    } else {
        Ok(())
    }
}

export! {
    "IBVERBS_1.12" fn ibv_reg_dmabuf_mr(pd: *mut ibv_pd, offset: u64, length: usize, iova: u64, fd: c_int, access: c_int) -> OrNull<ibv_mr> {
        register_dma_buf(pd, fd, (offset, length, iova), access as u32)
    }

    "IBVERBS_1.16" fn ibv_dm_export_dmabuf_fd(dm: *mut ibv_dm) -> OrMinusOne<c_int> {
        Ok(inner(dm)?.bytes.export()?.into_raw_fd())
    }

    "IBVERBS_1.17" fn ibv_alloc_buf(pd: *mut ibv_pd, size: usize, buf: *mut *mut Buffer) -> OrNull<c_void> {
        let (place, memory) = (domain_of(pd).and(output(buf, "buf"))?, Exportable::new(size)?);
        let address = memory.extent().address;
        *place = hand_out(Buffer { pd }, memory);
        Ok(address as *mut c_void)
    }

    "IBVERBS_1.17" fn ibv_reg_buf_mr(pd: *mut ibv_pd, buf: *mut Buffer, addr: *mut c_void, length: usize, access: c_int) -> OrNull<ibv_mr> {
        check_in_buffer(pd, buf, addr, length)?;
        register(pd, addr, length, addr as u64, access as u32)
    }

    "IBVERBS_1.18" fn ibv_export_buf_dmabuf_fd(buf: *mut Buffer) -> OrMinusOne<c_int> {
        Ok(inner(buf)?.export()?.into_raw_fd())
    }

    "IBVERBS_1.17" fn ibv_free_buf(buf: *mut Buffer) -> Void {
        destroy(buf, |_| Ok(()))
    }
}
