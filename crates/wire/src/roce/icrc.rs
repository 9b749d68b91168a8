//! The invariant CRC: a CRC-32 of the IP, UDP and transport headers and the payload, with the fields that routers
//! change taken as all ones.

use std::net::{IpAddr, SocketAddr};

use super::packet::Bth;
use crate::Gid;

pub const ICRC_BYTES: usize = 4;

const BTH: usize = size_of::<Bth>();
/// Stands in for InfiniBand's local route header.
const LRH: usize = 8;
const IPV4: usize = 20;
const IPV6: usize = 40;
const UDP: usize = 8;
const IDENTIFICATION_AT: usize = 4;

/// The addresses that a datagram travels between. IPv4 packets are taken to have don't-fragment set and no options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl Flow {
    /// Fills in the last four bytes of `packet`. `identification` is the IPv4 header's; IPv6 has none.
    ///
    /// # Panics
    /// If `packet` has no room for a base transport header and an ICRC.
    pub fn seal(&self, identification: u16, packet: &mut [u8]) {
        let (covered, icrc) = packet.split_last_chunk_mut().expect("a packet ends with its ICRC");
        *icrc = self.icrc(identification, covered).expect("a packet has a base transport header").to_le_bytes();
    }

    /// The IPv4 identification under which the packet's ICRC is right (zero for IPv6), if there is one.
    ///
    /// A UDP socket does not show that field, so on IPv4 one damaged packet in 65,536 passes.
    pub fn verify(&self, packet: &[u8]) -> Option<u16> {
        let (covered, &icrc) = packet.split_last_chunk()?;
        let difference = self.icrc(0, covered)? ^ u32::from_le_bytes(icrc);
        if difference == 0 {
            return Some(0);
        }
        self.ipv4()?;
        // The CRC is linear: the difference is the identification, shifted through every byte from it to the end.
        let [low, high] = u16::try_from(IPV4 - IDENTIFICATION_AT + UDP + covered.len()).ok()?.to_le_bytes();
        let unshifted = multiply(multiply(difference, BACK_BYTES[usize::from(low)]), BACK_BLOCKS[usize::from(high)]);
        u16::try_from(unshifted).ok().map(u16::swap_bytes)
    }

    fn ipv4(&self) -> Option<[[u8; 4]; 2]> {
        match (self.source.ip().to_canonical(), self.destination.ip().to_canonical()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => Some([source.octets(), destination.octets()]),
            _ => None,
        }
    }

    fn icrc(&self, identification: u16, covered: &[u8]) -> Option<u32> {
        const PROTOCOL_UDP: u8 = 17;
        let (bth, rest) = covered.split_first_chunk::<BTH>()?;
        let udp_length = u16::try_from(UDP + covered.len() + ICRC_BYTES).ok()?;
        let mut masked = [0xff; LRH + IPV6 + UDP + BTH];
        let ip = &mut masked[LRH..];
        let ip_length = if let Some(addresses) = self.ipv4() {
            ip[0] = 0x45;
            ip[2..4].copy_from_slice(&udp_length.checked_add(IPV4 as u16)?.to_be_bytes());
            ip[IDENTIFICATION_AT..6].copy_from_slice(&identification.to_be_bytes());
            ip[6..8].copy_from_slice(&[0x40, 0]);
            ip[9] = PROTOCOL_UDP;
            ip[12..20].copy_from_slice(addresses.as_flattened());
            IPV4
        } else {
            ip[0] = 0x6f;
            ip[4..6].copy_from_slice(&udp_length.to_be_bytes());
            ip[6] = PROTOCOL_UDP;
            ip[8..24].copy_from_slice(&Gid::from(self.source.ip()).0);
            ip[24..40].copy_from_slice(&Gid::from(self.destination.ip()).0);
            IPV6
        };
        let udp = &mut ip[ip_length..];
        udp[..6].copy_from_slice(
            [self.source.port(), self.destination.port(), udp_length].map(u16::to_be_bytes).as_flattened(),
        );
        udp[UDP..][..BTH].copy_from_slice(bth);
        udp[UDP + 4] = 0xff;

        let mut digest = crc32fast::Hasher::new();
        digest.update(&masked[..LRH + ip_length + UDP + BTH]);
        digest.update(rest);
        Some(digest.finalize())
    }
}

// Polynomials modulo CRC-32's, with the constant term in the top bit, as its register holds them.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
const INVERSE_OF_X: u32 = POLYNOMIAL << 1 | 1;

/// The factors that undo a shift through n bytes, and through 256 n bytes.
static BACK_BYTES: [u32; 256] = powers(powers(INVERSE_OF_X)[8]);
static BACK_BLOCKS: [u32; 256] = powers(multiply(BACK_BYTES[255], BACK_BYTES[1]));

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
        left <<= 1;
    }
    product
}

const fn powers(base: u32) -> [u32; 256] {
    let mut table = [ONE; 256];
    let mut index = 1;
    while index < table.len() {
        table[index] = multiply(table[index - 1], base);
        index += 1;
    }
    table
}
