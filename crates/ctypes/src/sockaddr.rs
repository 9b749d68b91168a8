//! Reads a C socket address.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6};

/// Returns `None` for NULL and for `AF_UNSPEC`. Fails with the address family if that is neither IPv4 nor IPv6.
///
/// # Safety
///
/// `address` must be null, or point at a structure as long as its family says. It need not be aligned.
pub unsafe fn read(address: *const sockaddr) -> Result<Option<SocketAddr>, c_int> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller promises the length, and every read is unaligned.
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
            family => Err(family),
        }
    }
}
