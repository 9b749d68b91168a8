//! The congestion notification packet, by which a receiver tells a sender that its packets arrive with ECN's mark.

use crate::Qpn;

/// A base transport header, 16 reserved bytes and the ICRC.
const BYTES: usize = 32;
const OPCODE: u8 = 0x81;
const BECN: u8 = 0x40;

/// A packet for the sender's queue pair. [`super::Flow::seal`] comes last.
pub fn emit(destination: Qpn) -> [u8; BYTES] {
    let (mut packet, [_, high, middle, low]) = ([0; BYTES], destination.get().to_be_bytes());
    packet[..8].copy_from_slice(&[OPCODE, 0, 0xff, 0xff, BECN, high, middle, low]);
    packet
}

/// The queue pair that should slow down, if the datagram is such a packet.
pub fn parse(datagram: &[u8]) -> Option<Qpn> {
    match *datagram {
        [OPCODE, _, _, _, _, high, middle, low, ..] if datagram.len() >= BYTES => {
            Some(Qpn::new(u32::from_be_bytes([0, high, middle, low])))
        }
        _ => None,
    }
}
