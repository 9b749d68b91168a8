//! How the RDMA CM maps IP addresses and ports onto service IDs and private data.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{PrivateData, TooLong};

/// `enum rdma_port_space`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PortSpace {
    Ipoib = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl PortSpace {
    pub fn from_number(number: u64) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|&space| space as u64 == number)
    }
}

/// What a request asks to be connected to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServiceId(pub u64);

impl ServiceId {
    pub const fn new(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << 16 | port as u64)
    }

    /// `None` for a service that is not the RDMA CM's.
    pub fn port(self) -> Option<(PortSpace, u16)> {
        Some((PortSpace::from_number(self.0 >> 16)?, self.0 as u16))
    }
}

/// The header at the start of the private data of a REQ or SIDR_REQ. The destination's port is in the service ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    pub destination: IpAddr,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    version: u8,
    ip_version: u8,
    port: U16,
    source: [u8; 16],
    destination: [u8; 16],
}

impl IpHeader {
    pub const BYTES: usize = size_of::<Layout>();

    /// This header, then the program's `data`.
    pub fn encode<const N: usize>(&self, data: &[u8]) -> Result<PrivateData<N>, TooLong> {
        const { assert!(N >= Self::BYTES) };
        let both_v4 = self.source.is_ipv4() && self.destination.is_ipv4();
        let octets = |ip| match ip {
            IpAddr::V4(ip) if both_v4 => ip.to_ipv6_compatible().octets(),
            ip => crate::Gid::from(ip).0,
        };
        let layout = Layout {
            version: 0,
            ip_version: if both_v4 { 4 << 4 } else { 6 << 4 },
            port: self.source.port().into(),
            source: octets(self.source.ip()),
            destination: octets(self.destination),
        };
        PrivateData::with_prefix(layout.as_bytes(), data)
    }

    /// The header and the program's data, or `None` for an unknown version.
    pub fn decode(private: &[u8]) -> Option<(Self, &[u8])> {
        let (layout, data) = Layout::read_from_prefix(private).ok()?;
        let ip = |octets: [u8; 16]| match (layout.version, layout.ip_version >> 4) {
            (0, 4) => Some(IpAddr::V4(Ipv4Addr::from(u128::from_be_bytes(octets) as u32))),
            (0, 6) => Some(IpAddr::from(octets)),
            _ => None,
        };
        let source = SocketAddr::new(ip(layout.source)?, layout.port.get());
        Some((Self { source, destination: ip(layout.destination)? }, data))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cm::limit;

    #[test]
    fn an_ipv4_header_has_its_addresses_last_and_leaves_56_bytes() {
        let header = IpHeader { source: "10.0.0.1:258".parse().unwrap(), destination: [10, 0, 0, 2].into() };
        let field = header.encode::<{ limit::REQ }>(&[7; 56]).unwrap().0;
        assert_eq!(field[..20], [0, 0x40, 1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 10, 0, 0, 1]);
        assert_eq!(IpHeader::decode(&field), Some((header, &[7; 56][..])));
        assert_eq!(header.encode::<{ limit::REQ }>(&[7; 57]), Err(TooLong { length: 57, limit: limit::CONNECT }));
    }

    #[test]
    fn an_ipv6_header_survives_and_a_datagram_request_leaves_180_bytes() {
        let header = IpHeader { source: "[fd00::1]:9".parse().unwrap(), destination: "fd00::2".parse().unwrap() };
        let field = header.encode::<{ limit::SIDR_REQ }>(&[]).unwrap().0;
        assert_eq!(IpHeader::decode(&field), Some((header, &[0; 180][..])));
    }

    #[test]
    fn a_service_id_is_the_port_space_then_the_port() {
        assert_eq!(ServiceId::new(PortSpace::Tcp, 7174), ServiceId(0x0106_1c06));
        assert_eq!(ServiceId(0x0111_0001).port(), Some((PortSpace::Udp, 1)));
        assert_eq!(ServiceId(0x1_0111_0001).port(), None);
    }
}
