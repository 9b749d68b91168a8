//! Capture files: IP packets in pcapng blocks. Each block stands alone, so that several processes can append to one file.

use std::net::IpAddr;
use std::time::Duration;

use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use pcap_file::{DataLink, Endianness};

use crate::Gid;
use crate::roce::Flow;

const HOP_LIMIT: u8 = 64;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// The largest payload that one captured packet may have.
pub const MAX_PAYLOAD: usize = 65_000;

/// The UDP or TCP header to put before a payload.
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

/// A writer that has written the section header and described the one interface, whose packets start at their IP header.
fn writer() -> PcapNgWriter<Vec<u8>> {
    let mut writer = PcapNgWriter::with_endianness(Vec::new(), Endianness::Little).expect("a vector takes any write");
    writer.write_pcapng_block(InterfaceDescriptionBlock::new(DataLink::RAW, 0)).expect("the link type is valid");
    writer
}

/// The blocks that a capture file starts with.
pub fn file_header() -> Vec<u8> {
    writer().into_inner()
}

/// The Internet checksum of an even number of bytes. It is zero for a header that holds its checksum.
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
    let data = [&ip, &transport, payload].concat();
    let block = EnhancedPacketBlock {
        interface_id: 0,
        timestamp: time,
        original_len: data.len() as u32,
        data: data.into(),
        options: Vec::new(),
    };
    // The file has its header already, so the writer's own copy is set aside.
    let mut writer = writer();
    *writer.get_mut() = std::mem::take(out);
    writer.write_pcapng_block(block).expect("the interface exists, and the time fits in 64 bits of microseconds");
    *out = writer.into_inner();
}

#[cfg(test)]
mod tests {
    use pcap_file::pcapng::PcapNgReader;

    use super::*;

    #[test]
    fn packets_appended_to_the_header_read_back_as_one_file() {
        let flow = Flow { source: "192.0.2.1:5".parse().unwrap(), destination: "192.0.2.2:6".parse().unwrap() };
        let (mut file, time) = (file_header(), Duration::from_micros(1_700_000_000_123_456));
        let payloads = [&b"odd"[..], b"four"];
        for payload in payloads {
            packet(time, flow, Carrier::Udp { identification: 7 }, payload, &mut file);
        }
        let mut reader = PcapNgReader::new(&file[..]).unwrap();
        let mut seen = Vec::new();
        while let Some(block) = reader.next_block() {
            if let Some(block) = block.unwrap().0.into_enhanced_packet() {
                assert_eq!((block.timestamp, ipv4_checksum(&block.data[..20])), (time, 0));
                seen.push(block.data[28..].to_vec());
            }
        }
        assert_eq!(seen, payloads);
    }
}
