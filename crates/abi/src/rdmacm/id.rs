//! Ids: their making, addresses, options and end.

use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr;
use std::sync::Mutex;

use ctypes::*;
use engine::cm::{self, IdOption};
use engine::{Port, Transport};
use libc::sockaddr;
use sys::Unpoisoned;
use wire::Gid;
use wire::cm::PortSpace;

use super::address::Address;
use super::addrinfo::Resolved;
use super::channel::new_channel;
use super::device;
use super::event::{acknowledge_kept, complete};
use crate::failure::Error;
use crate::guard::{OrMinusOne, OrZero, export};
use crate::verbs::*;

const LEVEL_ID: c_int = 0;
const LEVEL_IB: c_int = 1;
/// The selector of a path record's value that is neither a floor nor a ceiling.
const EXACTLY: u8 = 2;

pub(crate) struct Id {
    pub id: cm::Id,
    pub(super) extras: Mutex<Extras>,
    _counted: device::IdCount,
}

#[derive(Default)]
pub(super) struct Extras {
    /// The channel is the id's own, and each call waits for its event.
    pub is_synchronous: bool,
    /// What `rdma_get_request` makes each request's queue pair from.
    pub qp_template: Option<Box<ibv_qp_init_attr>>,
    pub resolved: Option<Box<Resolved>>,
    path: Box<ibv_sa_path_rec>,
}

objects! {
    rdma_cm_id: "id" => Id;
}

fn wrap(whole: rdma_cm_id, id: cm::Id, is_synchronous: bool) -> Result<*mut rdma_cm_id, Error> {
    let whole = rdma_cm_id { qp_type: id.route()?.transport as u32, ..whole };
    let extras = Mutex::new(Extras { is_synchronous, ..Extras::default() });
    let pointer = hand_out(whole, Id { id: id.clone(), extras, _counted: device::IdCount::new() });
    id.set_token(pointer as usize)?;
    Ok(pointer)
}

pub(super) unsafe fn create(
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    ps: u32,
    transport: Transport,
) -> Result<*mut rdma_cm_id, Error> {
    let space =
        PortSpace::from_number(ps.into()).ok_or(engine::Error::invalid("ps", ps, "one of enum rdma_port_space"))?;
    let is_synchronous = channel.is_null();
    let channel = if is_synchronous { new_channel()? } else { channel };
    let id = cm::Id::new(inner(channel)?, space, transport);
    wrap(rdma_cm_id { channel, context, ps, ..Default::default() }, id, is_synchronous)
}

/// The id of a request. It shares its listener's channel, unless that one is synchronous.
pub(super) unsafe fn create_incoming(listener: *mut rdma_cm_id, id: cm::Id) -> Result<*mut rdma_cm_id, Error> {
    let rdma_cm_id { channel, context, ps, .. } = *input(listener, "listen_id")?;
    let pointer = wrap(rdma_cm_id { channel, context, ps, ..Default::default() }, id, false)?;
    show_addresses(pointer)
        // A lookup comes with no path.
        .and_then(|()| if input(pointer, "id")?.qp_type == Transport::Ud as u32 { Ok(()) } else { show_path(pointer) })
        .map(|()| pointer)
        .inspect_err(|_| drop(destroy(pointer, |_| Ok(()))))
}

/// Copies the id's addresses to where programs read them. One that is not the wildcard ties the id to the device.
pub(super) unsafe fn show_addresses(id: *mut rdma_cm_id) -> Result<(), Error> {
    let (route, shown) = (inner(id)?.id.route()?, output(id, "id")?);
    let ends = match route.ib_addresses {
        Some(ends) => ends.map(|end| end.map(Address::Ib)),
        None => {
            // Until it has a destination, that is the wildcard of its own family.
            let any = |own: SocketAddr| {
                if own.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() }
            };
            [route.source, route.destination.or(route.source.map(any))].map(|end| end.map(Address::Ip))
        }
    };
    [shown.route.addr.src_storage, shown.route.addr.dst_storage] = ends.map(|end| Address::stored(end).0);
    if let Some(source) = route.source.filter(|source| !source.ip().is_unspecified()) {
        let (sgid, dgid) = (Gid::from(source.ip()), route.path.map(|path| path.destination).unwrap_or_default());
        let (sgid, dgid) = match inner(id)?.id.port().status() {
            Some(_) if route.ib_addresses.is_none() => {
                (inner(id)?.id.port().gid(0)?.gid, route.subnet.map(|path| path.to.gid()).unwrap_or_default())
            }
            _ => (sgid, dgid),
        };
        let (sgid, dgid) = (ibv_gid { raw: sgid.0 }, ibv_gid { raw: dgid.0 });
        shown.route.addr.addr = rdma_ib_addr { sgid, dgid, pkey: inner(id)?.id.port().pkey(0)?.to_be() };
        if shown.verbs.is_null() {
            (shown.verbs, shown.port_num) = (device::context(route.device)?, inner(id)?.id.port().number);
        }
        if shown.pd.is_null() {
            shown.pd = device::default_domain(shown.verbs)?;
        }
    }
    Ok(())
}

/// On Linux a loopback address ties an id to no device. Libraries bind a synchronous id to one, with no port, to learn
/// that they must look further for an address to give their peers. So that gives none here either, where other hosts
/// are in reach. Every other bind does give the device, as programs written for one host expect.
fn asks_about_loopback(port: &Port, address: Address) -> Result<bool, Error> {
    let has_other_address =
        port.ips().iter().any(|ip| ip.is_ipv4() && !ip.is_loopback()) || !port.is_local(address.ip().into());
    let is_question = matches!(address, Address::Ip(_)) && address.ip().is_loopback() && address.port() == 0;
    Ok(is_question && has_other_address && !engine::Settings::from_environment()?.local_only)
}

/// libfabric finds the interfaces that have a device by binding to each address of the machine. Beside a fabric with an
/// `--address` the others have none, which is an answer and no mistake.
fn asks_about_another_interface(port: &Port, address: Address) -> bool {
    let Address::Ip(address) = address else { return false };
    // No socket can have a link-local address in the first second of its interface.
    let is_link_local = matches!(address.ip(), std::net::IpAddr::V6(ip) if ip.is_unicast_link_local());
    address.port() == 0
        && !port.is_local(address.ip().into())
        && (is_link_local || std::net::UdpSocket::bind(address).is_ok())
}

pub(super) unsafe fn show_path(id: *mut rdma_cm_id) -> Result<(), Error> {
    let cm::Route { path: Some(path), subnet, .. } = inner(id)?.id.route()? else { return Ok(()) };
    let pkey = inner(id)?.id.port().pkey(0)?.to_be();
    let mut extras = inner(id)?.extras.locked();
    *extras.path = ibv_sa_path_rec {
        dgid: ibv_gid { raw: path.destination.0 },
        sgid: ibv_gid { raw: path.source.0 },
        flow_label: path.flow_label.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: 1,
        numb_path: 1,
        pkey,
        mtu_selector: EXACTLY,
        mtu: path.mtu.code() as u8,
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.ack_timeout.saturating_sub(1),
        ..Default::default()
    };
    let route = &mut output(id, "id")?.route;
    if let Some(cm::SubnetPath { from, to, service_level, rate, lifetime, .. }) = subnet {
        let (sgid, dgid) = (ibv_gid { raw: from.gid().0 }, ibv_gid { raw: to.gid().0 });
        let (slid, dlid, packet_life_time) = (from.lid.to_be(), to.lid.to_be(), lifetime);
        *extras.path = ibv_sa_path_rec {
            sgid,
            dgid,
            slid,
            dlid,
            sl: service_level,
            hop_limit: 0,
            rate_selector: EXACTLY,
            rate,
            packet_life_time,
            ..*extras.path
        };
        route.addr.addr = rdma_ib_addr { sgid, dgid, pkey };
    }
    (route.path_rec, route.num_paths) = (&raw mut *extras.path, 1);
    Ok(())
}

pub(super) unsafe fn bind(id: *mut rdma_cm_id, addr: *const sockaddr) -> Result<(), Error> {
    match Address::read(addr, "addr")? {
        Address::Ip(address) => inner(id)?.id.bind(address)?,
        Address::Ib(address) => inner(id)?.id.bind_ib(address)?,
    }
    show_addresses(id)
}

pub(super) unsafe fn resolve_address(
    id: *mut rdma_cm_id,
    from: *const sockaddr,
    to: *const sockaddr,
    timeout_ms: c_int,
) -> Result<(), Error> {
    // Linux takes the number as unsigned.
    let timeout = std::time::Duration::from_millis(timeout_ms.cast_unsigned().into());
    let (resolver, to) = (&inner(id)?.id, Address::read(to, "dst_addr")?);
    let from = (!from.is_null()).then(|| Address::read(from, "src_addr")).transpose()?;
    // The program may read the destination as soon as the call returns. By then another thread may be handling the event,
    // so it is written first.
    let before = std::mem::replace(&mut output(id, "id")?.route.addr.dst_storage, Address::stored(Some(to)).0);
    let outcome = match (from, to) {
        (None, Address::Ip(to)) => resolver.resolve_address_within(None, to, timeout),
        (Some(Address::Ip(from)), Address::Ip(to)) => resolver.resolve_address_within(Some(from), to, timeout),
        (None, Address::Ib(to)) => resolver.resolve_ib(None, to, timeout),
        (Some(Address::Ib(from)), Address::Ib(to)) => resolver.resolve_ib(Some(from), to, timeout),
        _ => Err(engine::Error::Rule("src_addr and dst_addr must both be AF_IB, or neither").into()),
    };
    if let Err(error) = outcome {
        output(id, "id")?.route.addr.dst_storage = before;
        return Err(error.into());
    }
    complete(id)
}

pub(super) unsafe fn resolve_route(id: *mut rdma_cm_id) -> Result<(), Error> {
    inner(id)?.id.resolve_route()?;
    complete(id)
}

/// With NULL, the id becomes synchronous.
pub(super) unsafe fn migrate(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> Result<(), Error> {
    let (Id { id: moved, extras, .. }, becomes_synchronous) = (inner(id)?, channel.is_null());
    let was_synchronous = extras.locked().is_synchronous;
    if was_synchronous && becomes_synchronous {
        return Err(engine::Error::Rule("the id is synchronous already: give a channel").into());
    }
    let channel = if becomes_synchronous { new_channel()? } else { channel };
    let target = inner(channel)?;
    acknowledge_kept(id)?;
    extras.locked().is_synchronous = becomes_synchronous;
    let old = std::mem::replace(&mut output(id, "id")?.channel, channel);
    moved.migrate(target)?;
    if was_synchronous { destroy(old, |_| Ok(())) } else { Ok(()) }
}

pub(super) unsafe fn end(id: *mut rdma_cm_id) -> Result<(), Error> {
    if let Some(Id { id: ended, extras, .. }) = optional(id).ok().flatten() {
        acknowledge_kept(id)?;
        ended.destroy();
        if extras.locked().is_synchronous {
            destroy(input(id, "id")?.channel, |_| Ok(()))?;
        }
    }
    destroy(id, |_| Ok(()))
}

fn option(level: c_int, name: c_int, value: &[u8]) -> Result<IdOption, Error> {
    let wrong_size = |expected| Error::from(engine::Error::invalid("optlen", value.len() as u64, expected));
    let byte = || value.try_into().map(u8::from_ne_bytes).map_err(|_| wrong_size("sizeof(uint8_t)"));
    let flag = || value.try_into().map(|bytes| c_int::from_ne_bytes(bytes) != 0).map_err(|_| wrong_size("sizeof(int)"));
    match (level, name) {
        (LEVEL_ID, 0) => byte().map(IdOption::TrafficClass),
        (LEVEL_ID, 1) => flag().map(IdOption::ReuseAddress),
        (LEVEL_ID, 2) => flag().map(IdOption::Ipv6Only),
        (LEVEL_ID, 3) => byte().map(IdOption::AckTimeout),
        (LEVEL_IB, 1) => {
            Err(engine::Error::Unsupported("paths that a program chooses: call rdma_resolve_route").into())
        }
        _ => Err(Error::NoOption { level, name }),
    }
}

unsafe fn port_of(storage: &libc::sockaddr_storage) -> Result<u16, Error> {
    Ok(Address::read_optional(ptr::from_ref(storage).cast())?.map_or(0, |address| address.port().to_be()))
}

export! {
    "RDMACM_1.0" fn rdma_create_id(channel: *mut rdma_event_channel, id: *mut *mut rdma_cm_id, context: *mut c_void, ps: u32) -> OrMinusOne {
        let id = output(id, "id")?;
        create(channel, context, ps, Transport::Rc).map(|made| *id = made)
    }

    "RDMACM_1.0" fn rdma_destroy_id(id: *mut rdma_cm_id) -> OrMinusOne {
        end(id)
    }

    "RDMACM_1.0" fn rdma_bind_addr(id: *mut rdma_cm_id, addr: *mut sockaddr) -> OrMinusOne {
        let (address, port) = (Address::read(addr, "addr")?, inner(id)?.id.port());
        if !(inner(id)?.extras.locked().is_synchronous && asks_about_loopback(&port, address)?) {
            let quietly = |error: Error| if asks_about_another_interface(&port, address) { Error::Silent(error.errno()) } else { error };
            return bind(id, addr).map_err(quietly);
        } else if port.is_local(address.ip().into()) {
            bind(id, addr)?;
        }
        // Beside a fabric with a loopback `--address`, the other loopback addresses are not its own, so the id stays unbound.
        let shown = output(id, "id")?;
        (shown.verbs, shown.port_num, shown.pd) = (ptr::null_mut(), 0, ptr::null_mut());
        Ok(())
    }

    "RDMACM_1.0" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> OrMinusOne {
        inner(id)?.id.listen(backlog.try_into().unwrap_or(0))?;
        show_addresses(id)
    }

    "RDMACM_1.0" fn rdma_resolve_addr(id: *mut rdma_cm_id, src_addr: *mut sockaddr, dst_addr: *mut sockaddr, timeout_ms: c_int) -> OrMinusOne {
        resolve_address(id, src_addr, dst_addr, timeout_ms)
    }

    "RDMACM_1.0" fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> OrMinusOne {
        if timeout_ms == 0 {
            return Err(engine::Error::invalid("timeout_ms", 0_u32, "a time above zero").into());
        }
        resolve_route(id)
    }

    "RDMACM_1.0" fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> OrMinusOne {
        migrate(id, channel)
    }

    "RDMACM_1.0" fn rdma_set_option(id: *mut rdma_cm_id, level: c_int, optname: c_int, optval: *mut c_void, optlen: usize) -> OrMinusOne {
        Ok(inner(id)?.id.set_option(option(level, optname, input_list(optval.cast(), optlen, "optval")?)?)?)
    }

    "RDMACM_1.0" fn rdma_get_src_port(id: *mut rdma_cm_id) -> OrZero<u16> {
        port_of(&input(id, "id")?.route.addr.src_storage)
    }

    "RDMACM_1.0" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> OrZero<u16> {
        port_of(&input(id, "id")?.route.addr.dst_storage)
    }
}
