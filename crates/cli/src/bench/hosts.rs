//! `bench` between two hosts. The sides meet over TCP, and measure between the addresses that connection has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use super::Error;

pub const DEFAULT_PORT: u16 = 18516;

/// Waits for one client.
pub fn accept(port: u16) -> Result<(TcpStream, IpAddr), Error> {
    let either = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()].map(|any| (any, port).into());
    let accepted = TcpListener::bind(&either[..]).and_then(|listener| {
        eprintln!("Listening on TCP port {port}. On the other host, run: softfabric bench THIS_HOST");
        with_own_address(listener.accept()?.0)
    });
    accepted.map_err(|cause| Error::Listen { port, cause })
}

pub fn connect(host: &str, port: u16) -> Result<(TcpStream, IpAddr), Error> {
    TcpStream::connect((host, port)).and_then(with_own_address).map_err(|cause| Error::Connect {
        host: host.to_owned(),
        port,
        cause,
    })
}

fn with_own_address(stream: TcpStream) -> std::io::Result<(TcpStream, IpAddr)> {
    stream.set_nodelay(true)?;
    stream.local_addr().map(|address| (stream, address.ip().to_canonical()))
}
