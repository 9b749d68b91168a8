//! Regions, windows and device memory.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use ctypes::*;
use engine::{Access, Advice, DeviceMemory, Memory, Region, Window, WindowType};

use super::dma_buf::{check_in_buffer, register_dma_buf};
use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrMinusOne, OrNull, export, guard, operations};

const CHANGE_TRANSLATION: c_int = 1;
const CHANGE_PD: c_int = 1 << 1;
const CHANGE_ACCESS: c_int = 1 << 2;
const REREG_ERR_CMD: c_int = -4;
const INIT_IOVA: u64 = 1;
const INIT_ADDR: u64 = 1 << 1;
const INIT_FD: u64 = 1 << 2;
const INIT_FD_OFFSET: u64 = 1 << 3;
const INIT_BUF: u64 = 1 << 5;
const ADVISE_FLUSH: u64 = 1;

objects! {
    ibv_mr: "mr" => Region;
    ibv_mw: "mw" => Window;
    ibv_dm: "dm" => Arc<DeviceMemory>;
}

unsafe fn memory(address: *mut c_void, length: usize) -> Memory {
    // SAFETY: to register memory is to promise just this.
    let memory = unsafe { Memory::new(address as u64, length as u64) }.pinned();
    #[cfg(not(test))]
    if crate::interposed::memory::is_effective() {
        return memory;
    }
    memory.unwatched()
}

pub(super) unsafe fn hand_out_region(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    make: impl FnOnce(&Arc<engine::Domain>) -> engine::Result<Region>,
) -> Result<*mut ibv_mr, Error> {
    let (domain, context) = domain_of(pd)?;
    let region = make(domain)?;
    let (lkey, rkey) = (region.lkey().0, region.rkey().0);
    Ok(hand_out(ibv_mr { context, pd, addr, length, handle: rkey, lkey, rkey }, region))
}

pub(super) unsafe fn register(
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    start: u64,
    access: u32,
) -> Result<*mut ibv_mr, Error> {
    hand_out_region(pd, address, length, |domain| {
        Region::new(domain, memory(address, length), start, Access::from_c(access)?)
    })
}

export! {
    "IBVERBS_1.1" fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_int) -> OrNull<ibv_mr> {
        register(pd, addr, length, addr as u64, access as u32)
    }

    "IBVERBS_1.7" fn ibv_reg_mr_iova(pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_int) -> OrNull<ibv_mr> {
        register(pd, addr, length, iova, access as u32)
    }

    "IBVERBS_1.8" fn ibv_reg_mr_iova2(pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_uint) -> OrNull<ibv_mr> {
        register(pd, addr, length, iova, access)
    }

    "IBVERBS_1.15" fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *mut ibv_mr_init_attr) -> OrNull<ibv_mr> {
        let attr = input(attr, "mr_init_attr")?;
        only_bits(attr.comp_mask, INIT_IOVA | INIT_ADDR | INIT_FD | INIT_FD_OFFSET | INIT_BUF, "regions with DMA handles")?;
        if attr.comp_mask == INIT_FD | INIT_FD_OFFSET | INIT_IOVA {
            return register_dma_buf(pd, attr.fd, (attr.fd_offset, attr.length, attr.iova), attr.access as u32);
        } else if attr.comp_mask & (INIT_ADDR | INIT_FD | INIT_FD_OFFSET) != INIT_ADDR {
            return Err(engine::Error::Rule("comp_mask needs either IBV_REG_MR_MASK_ADDR, or all of _FD, _FD_OFFSET and _IOVA").into());
        } else if attr.comp_mask & INIT_BUF != 0 {
            check_in_buffer(pd, attr.buf.cast(), attr.addr, attr.length)?;
        }
        register(pd, attr.addr, attr.length, if attr.comp_mask & INIT_IOVA == 0 { attr.addr as u64 } else { attr.iova }, attr.access as u32)
    }

    /// It fails with -1, `IBV_REREG_MR_ERR_INPUT`, for what libibverbs refuses by itself, and otherwise as a refusal of the
    /// kernel's does. Either way the old region is still valid.
    "IBVERBS_1.1" fn ibv_rereg_mr(mr: *mut ibv_mr, flags: c_int, pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_int) -> OrMinusOne<c_int> {
        let (region, wants) = (inner(mr)?, |change| flags & change != 0);
        let bad_flags = || engine::Error::invalid("flags", flags, "some of enum ibv_rereg_mr_flags").into();
        if wants(!(CHANGE_TRANSLATION | CHANGE_PD | CHANGE_ACCESS)) {
            return Err(bad_flags());
        } else if wants(CHANGE_TRANSLATION) && (addr.is_null() || length == 0) {
            return Err(engine::Error::Rule("IBV_REREG_MR_CHANGE_TRANSLATION needs an address and a length").into());
        } else if access != 0 && !wants(CHANGE_ACCESS) {
            return Err(engine::Error::invalid("access", access, "0 without IBV_REREG_MR_CHANGE_ACCESS").into());
        }
        let change = || {
            if flags == 0 {
                return Err(bad_flags());
            }
            let domain = wants(CHANGE_PD).then(|| domain_of(pd)).transpose()?.map(|(domain, _)| domain);
            let access = wants(CHANGE_ACCESS).then(|| Access::from_c(access as u32)).transpose()?;
            Ok(region.change(domain, wants(CHANGE_TRANSLATION).then(|| memory(addr, length)), access)?)
        };
        if guard::<OrMinusOne>("ibv_rereg_mr", change) != 0 {
            return Ok(REREG_ERR_CMD);
        }
        let mr = output(mr, "mr")?;
        if wants(CHANGE_PD) {
            mr.pd = pd;
        }
        if wants(CHANGE_TRANSLATION) {
            (mr.addr, mr.length) = (addr, length);
        }
        Ok(0)
    }

    "IBVERBS_1.1" fn ibv_dereg_mr(mr: *mut ibv_mr) -> OrErrno {
        destroy(mr, Region::destroy)
    }
}

operations! {
    control_path;
    fn ibv_alloc_null_mr(pd: *mut ibv_pd) -> OrNull<ibv_mr> {
        hand_out_region(pd, ptr::null_mut(), usize::MAX, Region::null)
    }

    fn ibv_advise_mr(pd: *mut ibv_pd, advice: u32, flags: u32, list: *mut ibv_sge, length: u32) -> OrErrno {
        only_bits(flags, ADVISE_FLUSH, "those flags for advice")?;
        let kinds = [Advice::Prefetch, Advice::PrefetchForWrite, Advice::PrefetchWithoutFault];
        let advice = kinds.get(advice as usize).ok_or(engine::Error::Unsupported("that kind of advice"))?;
        Ok(inner(pd)?.domain.advise(*advice, scatter_list(list, length as usize)?)?)
    }

    fn ibv_alloc_mw(pd: *mut ibv_pd, kind: u32) -> OrNull<ibv_mw> {
        let (domain, context) = domain_of(pd)?;
        let known = [WindowType::One, WindowType::Two].into_iter().find(|&known| known as u32 == kind);
        let window = Window::new(domain, known.ok_or(engine::Error::invalid("type", kind, "1 or 2"))?)?;
        Ok(hand_out(ibv_mw { context, pd, rkey: window.rkey().0, handle: window.rkey().0, type_: kind }, window))
    }

    fn ibv_dealloc_mw(mw: *mut ibv_mw) -> OrErrno {
        destroy(mw, |window| {
            window.destroy();
            Ok(())
        })
    }

    fn ibv_alloc_dm(context: *mut ibv_context, attr: *mut ibv_alloc_dm_attr) -> OrNull<ibv_dm> {
        let attr = input(attr, "attr")?;
        only_bits(attr.comp_mask, 0, "options for device memory")?;
        let memory = inherited(context)?.alloc_device_memory(attr.length, attr.log_align_req)?;
        Ok(hand_out(ibv_dm { context, memcpy_to_dm: Some(ibv_memcpy_to_dm), memcpy_from_dm: Some(ibv_memcpy_from_dm), ..Default::default() }, memory))
    }

    fn ibv_free_dm(dm: *mut ibv_dm) -> OrErrno {
        destroy(dm, |memory| memory.check_unused())
    }

    fn ibv_memcpy_to_dm(dm: *mut ibv_dm, offset: u64, from: *const c_void, length: usize) -> OrErrno {
        Ok(inner(dm)?.write(offset, input_list(from.cast(), length, "host_addr")?)?)
    }

    fn ibv_memcpy_from_dm(to: *mut c_void, dm: *mut ibv_dm, offset: u64, length: usize) -> OrErrno {
        Ok(inner(dm)?.read(offset, output_list(to.cast(), length, "host_addr")?)?)
    }

    fn ibv_reg_dm_mr(pd: *mut ibv_pd, dm: *mut ibv_dm, offset: u64, length: usize, access: c_uint) -> OrNull<ibv_mr> {
        let memory = inner(dm)?;
        hand_out_region(pd, ptr::null_mut(), length, |domain| Region::on_device_memory(domain, memory, offset, length as u64, Access::from_c(access)?))
    }
}
