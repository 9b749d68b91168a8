//! Capture files: IP packets in pcapng blocks. Each block stands alone, so that several processes can append to one file.

use std::net::IpAddr;
use std::time::Duration;

use crate::Gid;
use crate::roce::Flow;

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const PACKET: u32 = 6;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
/// Packets start with their IP header, of either version.
const RAW_IP: u32 = 101;
const HOP_LIMIT: u8 = 64;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// The most that one IP packet is given to carry.
pub const MAX_PAYLOAD: usize = 65_000;

#[derive(Clone, Copy)]
pub enum Carrier {
    /// `identification` is that of the IPv4 header, which the ICRC covers.
    Udp {
        identification: u16,
    },
    Tcp {
        sequence: u32,
        acknowledged: u32,
        flags: u8,
    },
}

fn block(kind: u32, words: &[u32], parts: &[&[u8]], out: &mut Vec<u8>) {
    let bytes: usize = parts.iter().map(|part| part.len()).sum();
    let length = (12 + 4 * words.len() + bytes.next_multiple_of(4)) as u32;
    out.extend([kind, length].iter().chain(words).flat_map(|word| word.to_le_bytes()));
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.extend_from_slice(&[0; 3][..bytes.next_multiple_of(4) - bytes]);
    out.extend(length.to_le_bytes());
}

/// What a file starts with.
pub fn file_header() -> Vec<u8> {
    let mut out = Vec::new();
    block(SECTION, &[BYTE_ORDER, 1, u32::MAX, u32::MAX], &[], &mut out);
    block(INTERFACE, &[RAW_IP, 0], &[], &mut out);
    out
}

/// Over an even number of bytes. It is zero for a header that holds its checksum.
pub fn ipv4_checksum(header: &[u8]) -> u16 {
    let sum: u32 = header.chunks_exact(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

/// Adds one packet's block to `out`. `time` counts from 1970. UDP and TCP get no checksum, as with offload.
pub fn packet(time: Duration, flow: Flow, carrier: Carrier, payload: &[u8], out: &mut Vec<u8>) {
    let mut transport = [flow.source.port(), flow.destination.port()].map(u16::to_be_bytes).concat();
    let (protocol, identification) = match carrier {
        Carrier::Udp { identification } => {
            transport.extend([8 + payload.len() as u16, 0].map(u16::to_be_bytes).concat());
            (UDP, identification)
        }
        Carrier::Tcp { sequence, acknowledged, flags } => {
            transport.extend([sequence, acknowledged].map(u32::to_be_bytes).concat());
            transport.extend([0x50, flags, 0xff, 0xff, 0, 0, 0, 0]);
            (TCP, 0)
        }
    };
    let length = (transport.len() + payload.len()) as u16;
    let ip = match (flow.source.ip().to_canonical(), flow.destination.ip().to_canonical()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let fixed = [0x4500, length + 20, identification, 0x4000, u16::from_be_bytes([HOP_LIMIT, protocol]), 0];
            let mut ip = [fixed.map(u16::to_be_bytes).as_flattened(), &from.octets(), &to.octets()].concat();
            let checksum = ipv4_checksum(&ip);
            ip[10..12].copy_from_slice(&checksum.to_be_bytes());
            ip
        }
        (from, to) => {
            let [high, low] = length.to_be_bytes();
            [&[0x60, 0, 0, 0, high, low, protocol, HOP_LIMIT][..], &Gid::from(from).0, &Gid::from(to).0].concat()
        }
    };
    let (micros, size) = (time.as_micros() as u64, ip.len() as u32 + u32::from(length));
    block(PACKET, &[0, (micros >> 32) as u32, micros as u32, size, size], &[&ip, &transport, payload], out);
}
