//! Socket addresses to and from C.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::failure::Error;

/// `None` for NULL, and for a structure that the program left zeroed.
pub(crate) fn read_optional(address: *const sockaddr) -> Result<Option<SocketAddr>, Error> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: by the crate's pointer rules it is as long as its family says. A `sockaddr` need not be aligned for that.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_UNSPEC => Ok(None),
            libc::AF_INET => {
                let sockaddr_in { sin_addr, sin_port, .. } = address.cast::<sockaddr_in>().read_unaligned();
                Ok(Some((Ipv4Addr::from(u32::from_be(sin_addr.s_addr)), u16::from_be(sin_port)).into()))
            }
            libc::AF_INET6 => {
                let address = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (address.sin6_addr.s6_addr.into(), u16::from_be(address.sin6_port));
                Ok(Some(SocketAddrV6::new(ip, port, address.sin6_flowinfo, address.sin6_scope_id).into()))
            }
            family => Err(Error::Family(family)),
        }
    }
}

pub(crate) fn read(address: *const sockaddr, name: &'static str) -> Result<SocketAddr, Error> {
    read_optional(address)?.ok_or(if address.is_null() { Error::Null(name) } else { Error::Family(libc::AF_UNSPEC) })
}

/// The address, and how many of the bytes it takes.
pub(crate) fn stored(address: Option<SocketAddr>) -> (sockaddr_storage, libc::socklen_t) {
    // SAFETY: zero is a value of the storage, which is large enough and aligned for either family.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        let length = match address {
            None => 0,
            Some(SocketAddr::V4(address)) => {
                let to = &mut *(&raw mut storage).cast::<sockaddr_in>();
                (to.sin_family, to.sin_port) = (libc::AF_INET as _, address.port().to_be());
                to.sin_addr.s_addr = address.ip().to_bits().to_be();
                size_of::<sockaddr_in>()
            }
            Some(SocketAddr::V6(address)) => {
                let to = &mut *(&raw mut storage).cast::<sockaddr_in6>();
                (to.sin6_family, to.sin6_port) = (libc::AF_INET6 as _, address.port().to_be());
                (to.sin6_flowinfo, to.sin6_scope_id) = (address.flowinfo(), address.scope_id());
                to.sin6_addr.s6_addr = address.ip().octets();
                size_of::<sockaddr_in6>()
            }
        };
        (storage, length as _)
    }
}
