//! No datagram makes a parser panic, and what parses survives a round trip.
#![no_main]

use wire::cm::Message;
use wire::roce::{Flow, Packet, UDP_PORT};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let flow = Flow { source: ([10, 0, 0, 1], 49152).into(), destination: ([10, 0, 0, 2], UDP_PORT).into() };
    let _ = flow.verify(bytes);
    if let Ok(packet) = Packet::parse(bytes) {
        let mut rebuilt = vec![0; packet.header.packet_bytes(packet.payload.len())];
        packet.header.emit(packet.payload.len(), &mut rebuilt).copy_from_slice(packet.payload);
        assert_eq!(Packet::parse(&rebuilt), Ok(packet));
    }
    if let Ok(message) = Message::decode(bytes) {
        assert_eq!(Message::decode(&message.encode()), Ok(message));
    }
});
