//! Open ports, their agents, and the sending and receiving of MADs. A port's id is its descriptor.

use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};

use ctypes::*;
use engine::subnet::{Envelope, MadPort, PKEYS, Peer, Registration, SubnetError};
use sys::{PerProcess, Unpoisoned};
use wire::mad::class;

use super::adapter;
use super::buffer::{HEADER, read};
use crate::failure::Error;
use crate::guard::{OrErrno, OrNegativeErrno, export, guard_uncancellable};
use crate::verbs::*;

const USER_RMPP: u32 = 1;
/// The OUI that `umad_register` implies in a vendor's class.
const OPENIB: u32 = 0x00_1405;

static PORTS: PerProcess<Mutex<HashMap<c_int, Arc<MadPort>>>> = PerProcess::new();

unsafe extern "C-unwind" {
    /// A cancellation point, so it may unwind.
    fn poll(descriptors: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

fn port(id: c_int) -> Result<Arc<MadPort>, Error> {
    PORTS.get().locked().get(&id).cloned().ok_or(Error::NoMadPort(id))
}

unsafe fn open(name: *const c_char, portnum: c_int) -> Result<c_int, Error> {
    let (settings, number) = adapter::find(name, portnum)?;
    let port = adapter::adapter_of(&settings)?.ok_or(SubnetError::NotAttached)?.open_for_mads(number)?;
    let id = port.as_fd().as_raw_fd();
    PORTS.get().locked().insert(id, Arc::new(port));
    Ok(id)
}

fn register(id: c_int, attributes: umad_reg_attr) -> Result<c_int, Error> {
    let umad_reg_attr { mgmt_class, mgmt_class_version, flags, method_mask: [low, high], oui, rmpp_version } =
        attributes;
    engine::Error::at_most("rmpp_version", rmpp_version, 1, "the only version of RMPP")?;
    let (methods, whole_messages) =
        (u128::from(high) << 64 | u128::from(low), rmpp_version != 0 && flags & USER_RMPP == 0);
    let registration = Registration { class: mgmt_class, version: mgmt_class_version, oui, methods, whole_messages };
    Ok(port(id)?.register(registration)? as c_int)
}

unsafe fn wanted(class: c_int, version: c_int, rmpp_version: u8, oui: u32, methods: *const [u64; 2]) -> umad_reg_attr {
    let (mgmt_class, mgmt_class_version, method_mask) =
        (class as u8, version as u8, read(methods, "method_mask").unwrap_or_default());
    umad_reg_attr { mgmt_class, mgmt_class_version, flags: 0, method_mask, oui, rmpp_version }
}

/// Returns the agent's number. A message that does not fit stays, and `length` says what it needs.
unsafe fn receive(id: c_int, umad: *mut ib_user_mad, length: *mut c_int) -> Result<c_int, Error> {
    let length = output(length, "length")?;
    let room = count("length", *length)? as usize;
    let buffer = output_list(umad.cast::<u8>(), HEADER + room, "umad")?;
    let (Envelope { agent, peer, timeout, retries, timed_out }, mad) =
        port(id)?.receive(room)?.ok_or(Error::Silent(libc::EAGAIN))?;
    let fits = mad.len().min(room);
    buffer[HEADER..][..fits].copy_from_slice(&mad[..fits]);
    let addr = ib_mad_addr {
        lid: peer.lid.to_be(),
        qpn: peer.qpn.to_be(),
        qkey: peer.qkey.to_be(),
        sl: peer.service_level,
        path_bits: peer.path_bits,
        pkey_index: peer.pkey_index,
        ..Default::default()
    };
    let status = if timed_out { libc::ETIMEDOUT as u32 } else { 0 };
    let header = ib_user_mad {
        agent_id: agent,
        status,
        timeout_ms: timeout,
        retries,
        length: (HEADER + mad.len()) as u32,
        addr,
    };
    output_sized(umad, HEADER, header, "umad")?;
    *length = mad.len() as c_int;
    if fits < mad.len() { Err(Error::Silent(libc::ENOSPC)) } else { Ok(agent as c_int) }
}

/// Blocks while owning nothing, so that the thread can be cancelled.
fn wait(call: &'static str, id: c_int, timeout: c_int) -> c_int {
    if let failure @ ..0 = guard_uncancellable::<OrNegativeErrno>(call, || port(id).map(drop)) {
        return failure;
    }
    // SAFETY: it is given one descriptor, which it may write to.
    let errno = match unsafe { poll(&mut libc::pollfd { fd: id, events: libc::POLLIN, revents: 0 }, 1, timeout) } {
        1.. => return 0,
        0 => libc::ETIMEDOUT,
        _ => std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO),
    };
    guard_uncancellable::<OrNegativeErrno>(call, || Err(Error::Silent(errno)))
}

export! {
    cancellable;
    "IBUMAD_1.0" fn umad_poll(portid: c_int, timeout_ms: c_int) -> c_int {
        wait("umad_poll", portid, timeout_ms)
    }

    "IBUMAD_1.0" fn umad_recv(portid: c_int, umad: *mut ib_user_mad, length: *mut c_int, timeout_ms: c_int) -> c_int {
        match if timeout_ms == 0 { 0 } else { wait("umad_recv", portid, timeout_ms) } {
            0 => guard_uncancellable::<OrNegativeErrno<c_int>>("umad_recv", || receive(portid, umad, length)),
            failure => failure,
        }
    }
}

export! {
    "IBUMAD_1.0" fn umad_open_port(name: *const c_char, portnum: c_int) -> OrNegativeErrno<c_int> {
        open(name, portnum)
    }

    "IBUMAD_1.3" fn umad_open_smi_port(name: *const c_char, portnum: c_int) -> OrNegativeErrno<c_int> {
        open(name, portnum)
    }

    "IBUMAD_1.0" fn umad_close_port(portid: c_int) -> OrNegativeErrno {
        let closed = PORTS.get().locked().remove(&portid);
        closed.map(drop).ok_or(Error::NoMadPort(portid))
    }

    "IBUMAD_1.0" fn umad_get_fd(portid: c_int) -> OrNegativeErrno<c_int> {
        port(portid).map(|_| portid)
    }

    "IBUMAD_1.0" fn umad_register(portid: c_int, class: c_int, version: c_int, rmpp_version: u8, methods: *const [u64; 2]) -> OrNegativeErrno<c_int> {
        register(portid, wanted(class, version, rmpp_version, OPENIB, methods))
    }

    "IBUMAD_1.0" fn umad_register_oui(portid: c_int, class: c_int, rmpp_version: u8, oui: *const [u8; 3], methods: *const [u64; 2]) -> OrNegativeErrno<c_int> {
        if !u8::try_from(class).is_ok_and(|class| class::WITH_OUI.contains(&class)) {
            return Err(engine::Error::invalid("mgmt_class", class, "a vendor's class, from 0x30 to 0x4f").into());
        }
        let [high, middle, low] = *input(oui, "oui")?;
        register(portid, wanted(class, 1, rmpp_version, u32::from_be_bytes([0, high, middle, low]), methods))
    }

    "IBUMAD_1.0" fn umad_register2(portid: c_int, attr: *mut umad_reg_attr, agent: *mut u32) -> OrErrno {
        let (attr, agent) = (output(attr, "attr")?, output(agent, "agent_id")?);
        if attr.flags & !USER_RMPP != 0 {
            // The caller learns which flags exist.
            let flags = std::mem::replace(&mut attr.flags, USER_RMPP);
            return Err(engine::Error::invalid("flags", flags, "0 or UMAD_USER_RMPP").into());
        } else if class::WITH_OUI.contains(&attr.mgmt_class) && !(1..1 << 24).contains(&attr.oui) {
            return Err(engine::Error::invalid("oui", attr.oui, "24 bits, not all zero").into());
        }
        *agent = register(portid, *attr)? as u32;
        Ok(())
    }

    "IBUMAD_1.0" fn umad_unregister(portid: c_int, agent: c_int) -> OrNegativeErrno {
        Ok(port(portid)?.unregister(count("agentid", agent)?)?)
    }

    /// A negative timeout waits as long as one can be.
    "IBUMAD_1.0" fn umad_send(portid: c_int, agent: c_int, umad: *mut ib_user_mad, length: c_int, timeout_ms: c_int, retries: c_int) -> OrNegativeErrno {
        let (agent, timeout, retries) = (count("agentid", agent)?, timeout_ms as u32, retries.max(0) as u32);
        let header = ib_user_mad { agent_id: agent, timeout_ms: timeout, retries, ..read(umad, "umad")? };
        output_sized(umad, HEADER, header, "umad")?;
        let ib_mad_addr { lid, qpn, qkey, sl, path_bits, pkey_index, .. } = header.addr;
        engine::Error::at_most("pkey_index", pkey_index, PKEYS as u16 - 1, "the last of the port's table")?;
        let peer = Peer { lid: u16::from_be(lid), qpn: u32::from_be(qpn), qkey: u32::from_be(qkey), service_level: sl, path_bits, pkey_index };
        let mad = &input_list(umad.cast::<u8>(), HEADER + count("length", length)? as usize, "umad")?[HEADER..];
        Ok(port(portid)?.send(Envelope { agent, peer, timeout, retries, timed_out: false }, mad)?)
    }
}
