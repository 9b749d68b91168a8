//! Names to addresses, through the C library's resolver.

use std::ffi::{CStr, c_char, c_int};
use std::net::SocketAddr;
use std::{io, ptr};

use ctypes::*;
use engine::Transport;
use engine::cm::IbAddress;
use sys::Unpoisoned;
use wire::cm::{CmEventType, PortSpace};

use super::address::Address;
use super::event::complete;
use super::sockaddr;
use crate::failure::Error;
use crate::guard::{OrMinusOne, Void, export};
use crate::verbs::*;

pub(super) const PASSIVE: c_int = 1;
const NUMERIC_HOST: c_int = 1 << 1;
const FAMILY: c_int = 1 << 3;
const SUBNET_ADMINISTRATOR: c_int = 1 << 4;

#[derive(Clone, Copy)]
pub(super) struct Resolved {
    flags: c_int,
    qp_type: c_int,
    space: c_int,
    source: Option<Address>,
    destination: Option<Address>,
}

/// What `rdma_freeaddrinfo` frees.
#[repr(C)]
struct Answer {
    info: rdma_addrinfo,
    addresses: [libc::sockaddr_storage; 2],
}

/// The first address of a name.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
    is_datagram: bool,
) -> Result<SocketAddr, Error> {
    let has = |flag| hints.ai_flags & flag != 0;
    // SAFETY: zero is a value of `addrinfo`. The strings are the program's, and the list is read before it is freed.
    unsafe {
        let mut wanted: libc::addrinfo = std::mem::zeroed();
        wanted.ai_flags =
            c_int::from(has(PASSIVE)) * libc::AI_PASSIVE + c_int::from(has(NUMERIC_HOST)) * libc::AI_NUMERICHOST;
        let is_ip = matches!(hints.ai_family, libc::AF_INET | libc::AF_INET6);
        wanted.ai_family =
            if is_ip || has(FAMILY) && hints.ai_family != libc::AF_IB { hints.ai_family } else { libc::AF_UNSPEC };
        wanted.ai_socktype = if is_datagram { libc::SOCK_DGRAM } else { libc::SOCK_STREAM };
        let mut list = ptr::null_mut();
        let code = libc::getaddrinfo(node, service, &raw const wanted, &raw mut list);
        let errno = match code {
            0 => {
                let first = sockaddr::read((*list).ai_addr, "ai_addr");
                libc::freeaddrinfo(list);
                return first;
            }
            libc::EAI_SYSTEM => io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO),
            libc::EAI_AGAIN => libc::EAGAIN,
            libc::EAI_MEMORY => libc::ENOMEM,
            libc::EAI_FAMILY => libc::EAFNOSUPPORT,
            libc::EAI_BADFLAGS => libc::EINVAL,
            _ => libc::EADDRNOTAVAIL,
        };
        Err(Error::Name { code, errno, text: CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy().into_owned() })
    }
}

unsafe fn resolve(node: *const c_char, service: *const c_char, hints: *const rdma_addrinfo) -> Result<Resolved, Error> {
    let hints = input(hints, "hints").copied().unwrap_or_default();
    if hints.ai_flags & SUBNET_ADMINISTRATOR != 0 {
        return Err(Error::Needs("an InfiniBand subnet administrator"));
    }
    let datagram_spaces = [PortSpace::Udp as c_int, PortSpace::Ipoib as c_int];
    let is_datagram = hints.ai_qp_type == Transport::Ud as c_int || datagram_spaces.contains(&hints.ai_port_space);
    let (qp_type, space) = if is_datagram { (Transport::Ud, PortSpace::Udp) } else { (Transport::Rc, PortSpace::Tcp) };
    let or = |given, usual| if given == 0 { usual } else { given };
    let (qp_type, space) = (or(hints.ai_qp_type, qp_type as c_int), or(hints.ai_port_space, space as c_int));
    let given = |pointer, length| if length == 0 { Ok(None) } else { Address::read_optional(pointer) };
    let mut source = given(hints.ai_src_addr, hints.ai_src_len)?;
    let mut destination = given(hints.ai_dst_addr, hints.ai_dst_len)?;
    if !node.is_null() || !service.is_null() {
        let side = if hints.ai_flags & PASSIVE != 0 { &mut source } else { &mut destination };
        let mut found = look_up(node, service, &hints, is_datagram)?;
        // Only a GID that is written out becomes AF_IB: turning a host's name into one is the job of ibacm.
        let wants_gid =
            hints.ai_family == libc::AF_IB && [FAMILY, NUMERIC_HOST].iter().all(|flag| hints.ai_flags & flag != 0);
        *side = Some(match PortSpace::from_number(space as u64).filter(|_| wants_gid) {
            Some(space) => {
                if found.ip().is_unspecified() {
                    found.set_ip(std::net::Ipv6Addr::UNSPECIFIED.into());
                }
                Address::Ib(IbAddress::new(space, found))
            }
            None => Address::Ip(found),
        });
    } else if source.or(destination).is_none() {
        return Err(engine::Error::Rule("give a node, a service, or an address in the hints").into());
    }
    Ok(Resolved { flags: hints.ai_flags, qp_type, space, source, destination })
}

impl Resolved {
    fn hand_out(self) -> *mut rdma_addrinfo {
        let [(source, ai_src_len), (destination, ai_dst_len)] = [self.source, self.destination].map(Address::stored);
        let answer = Box::leak(Box::new(Answer { info: rdma_addrinfo::default(), addresses: [source, destination] }));
        let mut pointer = |index: usize, length| match length {
            0 => ptr::null_mut(),
            _ => (&raw mut answer.addresses[index]).cast(),
        };
        answer.info = rdma_addrinfo {
            ai_flags: self.flags,
            ai_family: if ai_dst_len == 0 { source.ss_family } else { destination.ss_family }.into(),
            ai_qp_type: self.qp_type,
            ai_port_space: self.space,
            ai_src_len,
            ai_dst_len,
            ai_src_addr: pointer(0, ai_src_len),
            ai_dst_addr: pointer(1, ai_dst_len),
            ..Default::default()
        };
        ptr::from_mut(answer).cast()
    }
}

export! {
    "RDMACM_1.0" fn rdma_getaddrinfo(node: *const c_char, service: *const c_char, hints: *const rdma_addrinfo, res: *mut *mut rdma_addrinfo) -> OrMinusOne<c_int> {
        let res = output(res, "res")?;
        match resolve(node, service, hints) {
            Ok(resolved) => *res = resolved.hand_out(),
            // The resolver's code is the result, and `gai_strerror` has the words for it.
            Err(Error::Name { code, errno, .. }) => {
                sys::set_errno(errno);
                return Ok(code);
            }
            Err(error) => return Err(error),
        }
        Ok(0)
    }

    "RDMACM_1.0" fn rdma_freeaddrinfo(res: *mut rdma_addrinfo) -> Void {
        if !res.is_null() {
            // SAFETY: it came from `Resolved::hand_out`.
            drop(unsafe { Box::from_raw(res.cast::<Answer>()) });
        }
        Ok(())
    }

    /// The resolver runs within the call, and only the outcome comes as an event.
    "RDMACM_1.4" fn rdma_resolve_addrinfo(id: *mut rdma_cm_id, node: *const c_char, service: *const c_char, hints: *const rdma_addrinfo) -> OrMinusOne {
        let asker = inner(id)?;
        let (resolved, kind, status) = match resolve(node, service, hints) {
            Ok(resolved) => (Some(Box::new(resolved)), CmEventType::AddrinfoResolved, 0),
            Err(error @ Error::Name { errno, .. }) => {
                engine::report("RDMA_CM_EVENT_ADDRINFO_ERROR", error);
                (None, CmEventType::AddrinfoError, -errno)
            }
            Err(error) => return Err(error),
        };
        asker.extras.locked().resolved = resolved;
        asker.id.write_event(kind, status, 0)?;
        complete(id)
    }

    "RDMACM_1.4" fn rdma_query_addrinfo(id: *mut rdma_cm_id, info: *mut *mut rdma_addrinfo) -> OrMinusOne {
        let (info, resolved) = (output(info, "info")?, inner(id)?.extras.locked().resolved.as_deref().copied());
        *info = resolved.ok_or(Error::OutsideSection("RDMA_CM_EVENT_ADDRINFO_RESOLVED"))?.hand_out();
        Ok(())
    }
}
