//! Which of the host's addresses reaches a destination, and with what MTU.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use wire::Mtu;

use super::{Error, Result};
use crate::port::Port;

/// The source address for an id that has none of its own.
pub fn source_for(port: &Port, destination: IpAddr) -> Result<IpAddr> {
    find_route(port, None, SocketAddr::new(destination, 0)).map(|(source, _)| source)
}

/// The source address and the path MTU. `source` is the address that the id is bound to.
pub(super) fn find_route(port: &Port, source: Option<IpAddr>, destination: SocketAddr) -> Result<(IpAddr, Mtu)> {
    let to = or_loopback(destination.ip());
    if port.is_local(to.into()) {
        Ok((source.unwrap_or(to), port.mtu()))
    } else if to.is_multicast() {
        Ok((source.unwrap_or_else(|| port.first_like(to).0), port.mtu()))
    } else {
        port.route(source, to, scope_of(destination).unwrap_or(0)).map_err(|error| Error::NoRoute(to, error))
    }
}

/// The interface that a link-local address names.
pub(super) fn scope_of(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(address) if address.ip().is_unicast_link_local() => {
            Some(address.scope_id()).filter(|&id| id != 0)
        }
        _ => None,
    }
}

/// Gives the link-local ends of a connection that lack a scope the interface of its own end.
pub(super) fn with_scopes(port: &Port, own: SocketAddr, peer: SocketAddr) -> (Option<SocketAddr>, Option<SocketAddr>) {
    let scoped = |mut address: SocketAddr| {
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
            && address.scope_id() == 0
        {
            address.set_scope_id(scope_of(own).or(scope_of(peer)).unwrap_or_else(|| port.scope_of(own.ip())));
        }
        Some(address)
    };
    (scoped(own), scoped(peer))
}

/// As a destination, the wildcard means this host.
pub(super) fn or_loopback(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}
