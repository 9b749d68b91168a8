//! Where a queue pair or a datagram is aimed, and the 40 bytes that tell a datagram's receiver where it came from.

use std::net::IpAddr;

use wire::Gid;
use wire::pcapng::ipv4_checksum;

pub const GRH_LENGTH: usize = 40;
/// Around a datagram's payload: UDP, BTH, DETH and ICRC.
const DATAGRAM_HEADERS: usize = 8 + 12 + 8 + 4;
const UDP: u8 = 17;
const UDP_HEADER: u16 = 8;
/// The next header in an InfiniBand GRH.
const TRANSPORT: u8 = 0x1b;

/// `struct ibv_ah_attr`, not yet checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct AddressAttributes {
    pub destination: Gid,
    pub flow_label: u32,
    pub source_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub lid: u16,
    pub service_level: u8,
    pub path_bits: u8,
    pub static_rate: u8,
    pub is_global: bool,
    pub port: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Reach {
    #[default]
    ThisHost,
    OtherHost,
    Multicast,
}

/// An address that a port has checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Address {
    pub attributes: AddressAttributes,
    pub source: Gid,
    pub reach: Reach,
    /// The destination on a subnet. Zero on the other links, which ignore the attribute.
    pub lid: u16,
}

impl Address {
    /// The `sl` of a datagram's completion. A RoCE packet has no service level, so cards put its kind there, and programs
    /// read it to know which form the GRH has: bit 3 for UDP, above 2 for IPv4 or 1 for IPv6.
    pub fn level_in_completion(&self) -> u8 {
        match self.lid {
            0 if self.source.ip().is_ipv4() && self.attributes.destination.ip().is_ipv4() => 8 | 2,
            0 => 8 | 1,
            _ => self.attributes.service_level,
        }
    }

    /// As an arriving packet shows it.
    pub fn between(source: Gid, destination: Gid) -> Self {
        Self {
            attributes: AddressAttributes { destination, hop_limit: 64, ..Default::default() },
            source,
            reach: Reach::OtherHost,
            lid: 0,
        }
    }

    /// The IP header that a datagram to this address would arrive with. An IPv4 header fills the last 20 bytes.
    pub fn grh(&self, payload: usize) -> [u8; GRH_LENGTH] {
        let AddressAttributes { destination, flow_label, hop_limit, traffic_class, .. } = self.attributes;
        let length = (payload.next_multiple_of(4) + DATAGRAM_HEADERS) as u16;
        let mut grh = [0; GRH_LENGTH];
        if let (IpAddr::V4(from), IpAddr::V4(to)) = (self.source.ip(), destination.ip()) {
            let [high, low] = (length + 20).to_be_bytes();
            grh[20..30].copy_from_slice(&[0x45, traffic_class, high, low, 0, 0, 0x40, 0, hop_limit, UDP]);
            grh[32..36].copy_from_slice(&from.octets());
            grh[36..].copy_from_slice(&to.octets());
            let checksum = ipv4_checksum(&grh[20..]);
            grh[30..32].copy_from_slice(&checksum.to_be_bytes());
        } else {
            grh[..4].copy_from_slice(&(6 << 28 | u32::from(traffic_class) << 20 | flow_label & 0xf_ffff).to_be_bytes());
            let (length, next) = if self.lid == 0 { (length, UDP) } else { (length - UDP_HEADER, TRANSPORT) };
            grh[4..6].copy_from_slice(&length.to_be_bytes());
            grh[6..8].copy_from_slice(&[next, hop_limit]);
            grh[8..24].copy_from_slice(&self.source.0);
            grh[24..].copy_from_slice(&destination.0);
        }
        grh
    }
}

impl AddressAttributes {
    /// The way back to the sender of a datagram that arrived with this header, and the address that it was sent
    /// to, which decides the source index. `None` if the bytes are no IP header.
    pub fn reply_to(grh: &[u8; GRH_LENGTH]) -> Option<(Self, Gid)> {
        let gid = |at: usize| Gid(std::array::from_fn(|index| grh[at + index]));
        let ipv4 = |at: usize| Gid::from(IpAddr::from([grh[at], grh[at + 1], grh[at + 2], grh[at + 3]]));
        let first = u32::from_be_bytes([grh[0], grh[1], grh[2], grh[3]]);
        let (from, to, traffic_class, flow_label) = if grh[20] == 0x45 && ipv4_checksum(&grh[20..]) == 0 {
            (ipv4(32), ipv4(36), grh[21], 0)
        } else if first >> 28 == 6 {
            (gid(8), gid(24), (first >> 20) as u8, first & 0xf_ffff)
        } else {
            return None;
        };
        let base = Self { is_global: true, hop_limit: u8::MAX, ..Self::default() };
        Some((Self { destination: from, traffic_class, flow_label, ..base }, to))
    }
}
