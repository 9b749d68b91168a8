//! Names of a MAD's numbers, and dumps for debugging.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use ctypes::*;
use wire::mad::{MadStatus, SaStatus, names};
use wire::{Code, Gid};

use super::buffer::read;
use crate::failure::Error;
use crate::guard::{OrNull, OrZero, Void, export};

fn to_c(text: &'static CStr) -> Result<*mut c_char, Error> {
    Ok(text.as_ptr().cast_mut())
}

/// The program asked for the line, so it is written whatever `--quiet` says.
fn dump(prefix: &str, address: &ib_mad_addr) {
    let ib_mad_addr { sl, grh_present, gid_index, hop_limit, traffic_class, pkey_index, .. } = *address;
    let [qpn, qkey, flow_label] = [address.qpn, address.qkey, address.flow_label].map(u32::from_be);
    let line = format!(
        "softfabric: {prefix}qpn {qpn} qkey {qkey:#x} lid {} sl {sl} pkey_index {pkey_index} grh_present {grh_present} \
         gid_index {gid_index} hop_limit {hop_limit} traffic_class {traffic_class} flow_label {flow_label:#x} gid {}\n",
        u16::from_be(address.lid),
        Gid(address.gid),
    );
    let _ = std::io::stderr().write_all(line.as_bytes());
}

export! {
    "IBUMAD_1.0" fn umad_class_str(class: u8) -> OrNull<c_char> {
        to_c(names::of_class(class))
    }

    "IBUMAD_1.0" fn umad_method_str(class: u8, method: u8) -> OrNull<c_char> {
        to_c(names::of_method(class, method))
    }

    "IBUMAD_1.0" fn umad_attribute_str(class: u8, attribute: u16) -> OrNull<c_char> {
        to_c(names::of_attribute(class, u16::from_be(attribute)))
    }

    "IBUMAD_1.0" fn umad_common_mad_status_str(status: u16) -> OrNull<c_char> {
        let parts = [0x01, 0x02, 0x1c].map(|mask| u16::from_be(status) & mask);
        let first = parts.into_iter().find(|&part| part != 0).unwrap_or(0);
        to_c(MadStatus::from_number(first.into()).map_or(names::UNKNOWN, Code::label))
    }

    "IBUMAD_1.0" fn umad_sa_mad_status_str(status: u16) -> OrNull<c_char> {
        to_c(SaStatus::from_word(u16::from_be(status)).map_or(c"Undefined Error", Code::label))
    }

    /// Keeps the level for the program to read back. Failures are explained at every level.
    "IBUMAD_1.0" fn umad_debug(level: c_int) -> OrZero<c_int> {
        static LEVEL: AtomicI32 = AtomicI32::new(0);
        if level >= 0 {
            LEVEL.store(level, Relaxed);
        }
        Ok(LEVEL.load(Relaxed))
    }

    "IBUMAD_1.0" fn umad_addr_dump(address: *const ib_mad_addr) -> Void {
        read(address, "addr").map(|address| dump("", &address))
    }

    "IBUMAD_1.0" fn umad_dump(umad: *const ib_user_mad) -> Void {
        let ib_user_mad { agent_id, status, timeout_ms, addr, .. } = read(umad, "umad")?;
        dump(&format!("agent {agent_id} status {status} timeout {timeout_ms} ms "), &addr);
        Ok(())
    }
}
