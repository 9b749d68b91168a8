//! Which of the host's addresses reaches a destination.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use wire::roce::UDP_PORT;

use super::{Error, Result};
use crate::port::Port;

/// The source address for an id that has none of its own.
pub fn source_for(port: &Port, destination: IpAddr) -> Result<IpAddr> {
    let destination = or_loopback(destination);
    if port.is_local(destination.into()) {
        Ok(destination)
    } else if destination.is_multicast() {
        Ok(port.gids[usize::from(port.source_index(destination.into()))].gid.ip())
    } else {
        // Connecting a UDP socket asks the routing table, and sends nothing.
        let mut to = SocketAddr::new(destination, UDP_PORT);
        if let SocketAddr::V6(to) = &mut to {
            to.set_scope_id(port.gids[0].interface_index);
        }
        routed_source(to).map(|source| source.ip()).map_err(|errno| Error::NoRoute(destination, errno.into()))
    }
}

/// It goes round the C library, whose `socket` makes an rsocket under librspreload.
fn routed_source(to: SocketAddr) -> rustix::io::Result<SocketAddr> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        sys::avoiding_standard_streams(|| net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None))?;
    net::connect(&socket, &to)?;
    net::getsockname(&socket)?.try_into()
}

/// As a destination, the wildcard means this host.
pub(super) fn or_loopback(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}
