//! The header that goes before a MAD in a program's buffer. The buffer need not be aligned.

use std::ffi::{c_int, c_void};

use ctypes::*;

use crate::failure::Error;
use crate::guard::{OrNegativeErrno, OrNull, OrZero, export};
use crate::verbs::*;

pub(super) const HEADER: usize = size_of::<ib_user_mad>();

pub(super) unsafe fn read<T>(pointer: *const T, name: &'static str) -> Result<T, Error> {
    let bytes = input_list(pointer.cast::<u8>(), size_of::<T>(), name)?;
    // SAFETY: the bytes are those of a `T`, a plain C structure.
    Ok(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

unsafe fn change(umad: *mut ib_user_mad, edit: impl FnOnce(&mut ib_mad_addr)) -> Result<(), Error> {
    let mut header = read(umad, "umad")?;
    edit(&mut header.addr);
    output_sized(umad, HEADER, header, "umad")
}

unsafe fn set_address(umad: *mut ib_user_mad, lid: u16, qpn: u32, sl: c_int, qkey: u32) -> Result<(), Error> {
    change(umad, |address| *address = ib_mad_addr { lid, qpn, sl: sl as u8, qkey, ..*address })
}

export! {
    "IBUMAD_1.0" fn umad_size() -> OrZero<usize> {
        Ok(HEADER)
    }

    "IBUMAD_1.0" fn umad_get_mad(umad: *mut c_void) -> OrNull<c_void> {
        Ok(umad.wrapping_byte_add(HEADER))
    }

    "IBUMAD_1.0" fn umad_get_mad_addr(umad: *mut ib_user_mad) -> OrNull<ib_mad_addr> {
        Ok(umad.wrapping_byte_add(std::mem::offset_of!(ib_user_mad, addr)).cast())
    }

    "IBUMAD_1.0" fn umad_status(umad: *mut ib_user_mad) -> OrNegativeErrno<c_int> {
        Ok(read(umad, "umad")?.status as c_int)
    }

    "IBUMAD_1.0" fn umad_set_addr(umad: *mut ib_user_mad, lid: c_int, qpn: c_int, sl: c_int, qkey: c_int) -> OrNegativeErrno {
        set_address(umad, (lid as u16).to_be(), (qpn as u32).to_be(), sl, (qkey as u32).to_be())
    }

    "IBUMAD_1.0" fn umad_set_addr_net(umad: *mut ib_user_mad, lid: u16, qpn: u32, sl: c_int, qkey: u32) -> OrNegativeErrno {
        set_address(umad, lid, qpn, sl, qkey)
    }

    "IBUMAD_1.0" fn umad_set_grh(umad: *mut ib_user_mad, route: *const ib_mad_addr) -> OrNegativeErrno {
        let route = read(route, "mad_addr");
        change(umad, |address| match route {
            Ok(ib_mad_addr { gid, gid_index, hop_limit, traffic_class, flow_label, .. }) => {
                *address = ib_mad_addr { grh_present: 1, gid, gid_index, hop_limit, traffic_class, flow_label: flow_label.to_be(), ..*address };
            }
            Err(_) => address.grh_present = 0,
        })
    }

    "IBUMAD_1.0" fn umad_set_pkey(umad: *mut ib_user_mad, index: c_int) -> OrNegativeErrno {
        change(umad, |address| address.pkey_index = index as u16)
    }

    "IBUMAD_1.0" fn umad_get_pkey(umad: *mut ib_user_mad) -> OrNegativeErrno<c_int> {
        Ok(read(umad, "umad")?.addr.pkey_index.into())
    }
}
