//! What the adapter and its port look like. This works on every link.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::{Arc, Mutex};

use ctypes::*;
use engine::status::{Observer, PortStatus};
use engine::subnet::SubnetError;
use engine::{Adapter, Port, Settings};
use sys::{PerProcess, Unpoisoned};

use crate::failure::Error;
use crate::guard::{OrErrno, OrMinusOne, OrNegativeErrno, OrNull, Void, export};
use crate::verbs::*;

const NAME: &str = "soft0";

/// NULL and port 0 mean any.
pub(super) fn check(name: *const c_char, port: c_int) -> Result<(), Error> {
    // SAFETY: a name that is not null is a C string.
    let name = present(name).map(|_| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    match name.filter(|name| name != NAME) {
        Some(name) => Err(Error::NoAdapter(name.into_owned())),
        None if port == 0 => Ok(()),
        None => Ok(Port::check_number(count("portnum", port)?)?),
    }
}

/// On InfiniBand, the adapter that management calls and `/sys` show. A process that has asked stays on the subnet, so that
/// its LID stays the same.
pub(crate) fn own_adapter() -> engine::Result<Option<Arc<Adapter>>> {
    static ADAPTER: PerProcess<Mutex<Option<Arc<Adapter>>>> = PerProcess::new();
    let (settings, mut adapter) = (Settings::from_environment()?, ADAPTER.get().locked());
    if !adapter.as_ref().is_some_and(|adapter| adapter.is_intact()) && settings.node.is_some() {
        *adapter = Some(Arc::new(Adapter::open(&settings)?));
    }
    Ok(adapter.clone())
}

/// The port's state and counters, for a process that need not be on the fabric.
pub(crate) fn port_status() -> engine::Result<PortStatus> {
    Observer::new(&Settings::from_environment()?.fabric)?.port()
}

fn describe_port() -> Result<umad_port, Error> {
    let (port, node) = (&Port::discover(), own_adapter()?.map(|adapter| adapter.node));
    let (attributes, gid) =
        (port_attributes(port, node.as_ref(), port_status()?.is_down), u128::from_be_bytes(port.gid(0)?.gid.0));
    Ok(umad_port {
        ca_name: c_text(NAME),
        portnum: Port::NUMBER.into(),
        base_lid: attributes.lid.into(),
        sm_lid: attributes.sm_lid.into(),
        state: attributes.state,
        phys_state: attributes.phys_state.into(),
        rate: (SPEED_IN_100_MBPS / 10) as u32,
        capmask: attributes.port_cap_flags.to_be(),
        gid_prefix: ((gid >> 64) as u64).to_be(),
        port_guid: (gid as u64).to_be(),
        pkeys_size: 1,
        pkeys: Box::into_raw(Box::new(engine::limits::PKEY)),
        link_layer: c_text(if node.is_some() { "InfiniBand" } else { "Ethernet" }),
        ..Default::default()
    })
}

/// Frees what a structure of ours points at, once.
fn take<T>(pointer: &mut *mut T) -> Option<Box<T>> {
    // SAFETY: the calls of this file fill such fields from `Box::into_raw`.
    (!pointer.is_null()).then(|| unsafe { Box::from_raw(std::mem::take(pointer)) })
}

fn pair() -> Result<umad_ca_pair, Error> {
    Port::discover().node_name().ok_or(SubnetError::NotAttached)?;
    let (name, port) = (c_text(NAME), Port::NUMBER.into());
    Ok(umad_ca_pair { smi_name: name, smi_preferred_port: port, gsi_name: name, gsi_preferred_port: port })
}

export! {
    "IBUMAD_1.0" fn umad_init() -> OrMinusOne {
        Ok(())
    }

    "IBUMAD_1.0" fn umad_done() -> OrMinusOne {
        Ok(())
    }

    "IBUMAD_1.0" fn umad_get_cas_names(names: *mut [c_char; 20], most: c_int) -> OrMinusOne<c_int> {
        output_list(names, count("max", most)?.min(1) as usize, "cas")?.fill(c_text(NAME));
        Ok(most.min(1))
    }

    /// The first is that of port 0, which only a switch has.
    "IBUMAD_1.0" fn umad_get_ca_portguids(name: *const c_char, guids: *mut u64, most: c_int) -> OrNegativeErrno<c_int> {
        check(name, 0)?;
        if !guids.is_null() {
            engine::Error::at_most("the number of port GUIDs", 2, count("max", most)?, "max")?;
            let guid = u128::from_be_bytes(Port::discover().gid(0)?.gid.0) as u64;
            output_list(guids, 2, "portguids")?.copy_from_slice(&[0, guid.to_be()]);
        }
        Ok(2)
    }

    "IBUMAD_1.0" fn umad_get_ca(name: *const c_char, ca: *mut umad_ca) -> OrNegativeErrno {
        check(name, 0)?;
        let (ca, guid) = (output(ca, "ca")?, u64::from_ne_bytes(Port::discover().guid));
        *ca = umad_ca {
            ca_name: c_text(NAME),
            node_type: if is_iwarp() { 4 } else { 1 },
            numports: 1,
            fw_ver: c_text(env!("CARGO_PKG_VERSION")),
            ca_type: c_text("softfabric"),
            hw_ver: c_text("0"),
            node_guid: guid,
            system_guid: guid,
            ..Default::default()
        };
        ca.ports[usize::from(Port::NUMBER)] = Box::into_raw(Box::new(describe_port()?));
        Ok(())
    }

    "IBUMAD_1.0" fn umad_release_ca(ca: *mut umad_ca) -> OrNegativeErrno {
        output(ca, "ca")?.ports.iter_mut().filter_map(take).for_each(|mut port| drop(take(&mut port.pkeys)));
        Ok(())
    }

    "IBUMAD_1.0" fn umad_get_port(name: *const c_char, portnum: c_int, port: *mut umad_port) -> OrNegativeErrno {
        check(name, portnum)?;
        let port = output(port, "port")?;
        *port = describe_port()?;
        Ok(())
    }

    "IBUMAD_1.0" fn umad_release_port(port: *mut umad_port) -> OrNegativeErrno {
        take(&mut output(port, "port")?.pkeys);
        Ok(())
    }

    "IBUMAD_1.0" fn umad_get_issm_path(name: *const c_char, portnum: c_int, _path: *mut c_char, _most: c_int) -> OrNegativeErrno {
        check(name, portnum)?;
        Err(engine::Error::Unsupported("a subnet manager other than its own").into())
    }

    "IBUMAD_1.1" fn umad_get_ca_device_list() -> OrNull<umad_device_node> {
        Ok(Box::into_raw(Box::new(umad_device_node { next: ptr::null_mut(), ca_name: c"soft0".as_ptr() })))
    }

    "IBUMAD_1.1" fn umad_free_ca_device_list(head: *mut umad_device_node) -> Void {
        let mut next = head;
        while let Some(node) = take(&mut next) {
            next = node.next;
        }
        Ok(())
    }

    /// By name. A `size` of zero stands for the whole list.
    "IBUMAD_1.2" fn umad_sort_ca_device_list(head: *mut *mut umad_device_node, size: usize) -> OrErrno {
        let head = output(head, "head")?;
        let mut nodes: Vec<_> = std::iter::successors(output(*head, "head").ok(), |node| output(node.next, "next").ok()).collect();
        if size != 0 && size != nodes.len() {
            return Err(engine::Error::invalid("size", size as u64, "0 or the length of the list").into());
        }
        // SAFETY: each node's name is a C string.
        nodes.sort_by_key(|node| unsafe { CStr::from_ptr(node.ca_name) });
        *head = nodes.into_iter().rfold(ptr::null_mut(), |next, node| {
            node.next = next;
            node
        });
        Ok(())
    }

    "IBUMAD_1.4" fn umad_get_smi_gsi_pairs(pairs: *mut umad_ca_pair, most: usize) -> OrMinusOne<c_int> {
        let Ok(pair) = pair() else { return Ok(0) };
        output_list(pairs, most.min(1), "cas")?.fill(pair);
        Ok(most.min(1) as c_int)
    }

    "IBUMAD_1.4" fn umad_get_smi_gsi_pair_by_ca_name(name: *const c_char, portnum: u8, found: *mut umad_ca_pair, _enforce_smi: u32) -> OrMinusOne {
        check(name, portnum.into())?;
        *output(found, "ca_pair")? = pair()?;
        Ok(())
    }
}
