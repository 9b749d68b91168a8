//! Socket addresses to and from C.

use std::net::SocketAddr;

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::failure::Error;

/// `None` for NULL, and for a structure that the program left zeroed.
pub(crate) unsafe fn read_optional(address: *const sockaddr) -> Result<Option<SocketAddr>, Error> {
    // SAFETY: by the crate's pointer rules it is null, or as long as its family says.
    unsafe { ctypes::sockaddr::read(address) }.map_err(Error::Family)
}

pub(crate) unsafe fn read(address: *const sockaddr, name: &'static str) -> Result<SocketAddr, Error> {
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
