//! What the adapters and their ports look like. This works on every link.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::{Arc, Mutex};

use ctypes::*;
use engine::subnet::SubnetError;
use engine::{Adapter, LinkKind, Port, Settings};
use intercept::{link_of, port_attributes};
use sys::{PerProcess, Unpoisoned};

use crate::failure::Error;
use crate::guard::{OrErrno, OrMinusOne, OrNegativeErrno, OrNull, Void, export};
use crate::verbs::*;

/// What `pkeys` points at, on any link.
type Pkeys = [u16; engine::subnet::PKEYS];

fn present_adapters() -> engine::Result<Vec<Settings>> {
    Ok(Settings::of_each_device()?.into_iter().filter(engine::is_present).collect())
}

/// The adapter and the number of its port. NULL means any adapter, on InfiniBand if there is one, and 0 any port. Of those it takes
/// the first whose link has come furthest.
pub(super) unsafe fn find(name: *const c_char, port: c_int) -> Result<(Settings, u8), Error> {
    // SAFETY: a name that is not null is a C string.
    let name = present(name).map(|_| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    let suited = present_adapters()?.into_iter().filter(|it| name.as_ref().is_none_or(|name| name == it.name()));
    let mut suited = Vec::from_iter(suited);
    let first = suited
        .iter()
        .min_by_key(|it| it.node.is_none())
        .ok_or_else(|| Error::NoAdapter(name.unwrap_or_default().into()))?;
    engine::Error::at_most("the port number", count("portnum", port)?, first.device().ports.into(), "numports")?;
    let is_on_subnet = first.node.is_some();
    suited.retain(|it| it.node.is_some() == is_on_subnet);
    let wanted = |&(_, number): &(&Settings, u8)| port == 0 || port == number.into();
    let ports = Vec::from_iter(
        suited.iter().flat_map(|it| (1..=it.device().ports).map(move |number| (it, number))).filter(wanted),
    );
    let state = |&(settings, number): &(&Settings, u8)| {
        (ports.len() > 1).then(|| Some(current_port(settings, number).ok()?.status()?.state))?
    };
    let (settings, number) =
        ports.iter().min_by_key(|port| Reverse(state(port))).copied().unwrap_or((&suited[0], Port::FIRST));
    Ok((settings.clone(), number))
}

/// On InfiniBand, the adapter that management calls and `/sys` show. A process that has asked stays on the subnet, so that
/// its LID stays the same.
pub(crate) fn adapter_of(settings: &Settings) -> engine::Result<Option<Arc<Adapter>>> {
    static ADAPTERS: PerProcess<Mutex<HashMap<usize, Arc<Adapter>>>> = PerProcess::new();
    let mut adapters = ADAPTERS.get().locked();
    if !adapters.get(&settings.index).is_some_and(|adapter| adapter.is_intact()) && settings.node.is_some() {
        adapters.insert(settings.index, Arc::new(Adapter::open(settings)?));
    }
    Ok(adapters.get(&settings.index).cloned())
}

fn current_port(settings: &Settings, number: u8) -> engine::Result<Port> {
    let port = Port::new(settings, number);
    if let Some((adapter, node)) = adapter_of(settings)?.zip(settings.node.as_ref()) {
        port.set_status(adapter.subnet().ports(node.info.guid)?.swap_remove(usize::from(number - 1)).into());
    }
    Ok(port)
}

fn describe_port(settings: &Settings, number: u8) -> Result<umad_port, Error> {
    let (port, is_down) =
        (&current_port(settings, number)?, engine::device_status(settings).outage.is_port_down(number));
    let (attributes, gid, pkeys) =
        (port_attributes(port, is_down), u128::from_be_bytes(port.gid(0)?.gid.0), port.pkeys());
    Ok(umad_port {
        ca_name: c_text(settings.name()),
        portnum: number.into(),
        base_lid: attributes.lid.into(),
        lmc: attributes.lmc.into(),
        sm_lid: attributes.sm_lid.into(),
        sm_sl: attributes.sm_sl.into(),
        state: attributes.state,
        phys_state: attributes.phys_state.into(),
        rate: link_of(port).megabits_per_second() / 1000,
        capmask: attributes.port_cap_flags.to_be(),
        gid_prefix: ((gid >> 64) as u64).to_be(),
        port_guid: (gid as u64).to_be(),
        pkeys_size: pkeys.len() as u32,
        pkeys: Box::into_raw(Box::new(std::array::from_fn(|index| pkeys.get(index).copied().unwrap_or(0)) as Pkeys))
            .cast(),
        link_layer: c_text(if settings.node.is_some() { "InfiniBand" } else { "Ethernet" }),
    })
}

/// Returns how many of them the list had room for.
unsafe fn fill<T>(list: *mut T, room: usize, items: Vec<T>) -> Result<c_int, Error> {
    let list = output_list(list, room.min(items.len()), "cas")?;
    list.iter_mut().zip(items).for_each(|(place, item)| *place = item);
    Ok(list.len() as c_int)
}

/// Frees what a structure of ours points at, once.
unsafe fn take<T>(pointer: &mut *mut T) -> Option<Box<T>> {
    // SAFETY: the calls of this file fill such fields from `Box::into_raw`.
    (!pointer.is_null()).then(|| unsafe { Box::from_raw(std::mem::take(pointer)) })
}

unsafe fn release(port: &mut umad_port) {
    take(&mut std::mem::take(&mut port.pkeys).cast::<Pkeys>());
}

fn pair(settings: &Settings) -> Result<umad_ca_pair, Error> {
    settings.node.as_ref().ok_or(SubnetError::NotAttached)?;
    let (name, port) = (c_text(settings.name()), Port::FIRST.into());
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
        fill(names, count("max", most)? as usize, present_adapters()?.iter().map(|it| c_text(it.name())).collect())
    }

    /// The first is that of port 0, which only a switch has.
    "IBUMAD_1.0" fn umad_get_ca_portguids(name: *const c_char, guids: *mut u64, most: c_int) -> OrNegativeErrno<c_int> {
        let mut all = vec![0];
        for port in Port::all(&find(name, 0)?.0) {
            all.push((u128::from_be_bytes(port.gid(0)?.gid.0) as u64).to_be());
        }
        if !guids.is_null() {
            engine::Error::at_most("the number of port GUIDs", all.len() as u32, count("max", most)?, "max")?;
            output_list(guids, all.len(), "portguids")?.copy_from_slice(&all);
        }
        Ok(all.len() as c_int)
    }

    "IBUMAD_1.0" fn umad_get_ca(name: *const c_char, ca: *mut umad_ca) -> OrNegativeErrno {
        let (settings, _) = &find(name, 0)?;
        let (ca, guid) = (output(ca, "ca")?, u64::from_ne_bytes(Port::new(settings, Port::FIRST).guid));
        *ca = umad_ca {
            ca_name: c_text(settings.name()),
            node_type: if settings.link == LinkKind::Iwarp { 4 } else { 1 },
            numports: settings.device().ports.into(),
            fw_ver: c_text(env!("CARGO_PKG_VERSION")),
            ca_type: c_text("softfabric"),
            hw_ver: c_text("0"),
            node_guid: guid,
            system_guid: settings.node.as_ref().map_or(guid, |node| node.info.system_guid.to_be()),
            ..Default::default()
        };
        for number in Port::FIRST..=settings.device().ports {
            ca.ports[usize::from(number)] = Box::into_raw(Box::new(describe_port(settings, number)?));
        }
        Ok(())
    }

    "IBUMAD_1.0" fn umad_release_ca(ca: *mut umad_ca) -> OrNegativeErrno {
        output(ca, "ca")?.ports.iter_mut().filter_map(|port| take(port)).for_each(|mut port| release(&mut port));
        Ok(())
    }

    "IBUMAD_1.0" fn umad_get_port(name: *const c_char, portnum: c_int, port: *mut umad_port) -> OrNegativeErrno {
        let (settings, number) = find(name, portnum)?;
        let port = output(port, "port")?;
        *port = describe_port(&settings, number)?;
        Ok(())
    }

    "IBUMAD_1.0" fn umad_release_port(port: *mut umad_port) -> OrNegativeErrno {
        release(output(port, "port")?);
        Ok(())
    }

    "IBUMAD_1.1" fn umad_get_ca_device_list() -> OrNull<umad_device_node> {
        present_devices().into_iter().try_rfold(ptr::null_mut(), |next, index| {
            Ok(Box::into_raw(Box::new(umad_device_node { next, ca_name: input(device_at(index), "device")?.name.as_ptr() })))
        })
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
        fill(pairs, most, present_adapters()?.iter().filter_map(|settings| pair(settings).ok()).collect())
    }

    "IBUMAD_1.4" fn umad_get_smi_gsi_pair_by_ca_name(name: *const c_char, portnum: u8, found: *mut umad_ca_pair, _enforce_smi: u32) -> OrMinusOne {
        *output(found, "ca_pair")? = pair(&find(name, portnum.into())?.0)?;
        Ok(())
    }
}
