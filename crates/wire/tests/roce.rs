//! RoCEv2 packets against fixtures from scapy, and against seeded random input.

use softfabric_wire::roce::*;
use softfabric_wire::{Psn, Qpn};

fn flows() -> [Flow; 2] {
    [["10.0.0.1:49152", "10.0.0.2:4791"], ["[fd00::1]:49152", "[fd00::2]:4791"]].map(|[source, destination]| Flow {
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
    })
}

fn unhex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}

fn build(flow: Flow, identification: u16, Packet { header, payload }: Packet) -> Vec<u8> {
    let mut bytes = vec![0xee; header.packet_bytes(payload.len())];
    header.emit(payload.len(), &mut bytes).copy_from_slice(payload);
    flow.seal(identification, &mut bytes);
    bytes
}

#[test]
fn a_write_with_immediate_data_matches_scapy_under_each_identification() {
    let header = Header {
        solicited: true,
        ack_request: true,
        reth: Reth { address: 0x0102_0304_0506_0708.into(), rkey: 0x1112_1314.into(), length: 5.into() },
        trailer: 0xcafe_f00d.into(),
        ..Header::new(Service::Rc, Opcode::WriteOnlyImmediate, Qpn::new(0x123456), Psn::new(0xabcdef))
    };
    let packet = Packet { header, payload: b"hello" };
    for (identification, icrc) in [(0, "12e096a4"), (5, "ff27996d"), (0xbeef, "94edf423")] {
        let fixture =
            unhex(&format!("0bb0ffff0012345680abcdef01020304050607081112131400000005cafef00d68656c6c6f000000{icrc}"));
        assert_eq!(build(flows()[0], identification, packet), fixture);
        assert_eq!(Packet::parse(&fixture), Ok(packet));
        assert_eq!(flows()[0].verify(&fixture), Some(identification));
    }
}

/// scapy's RoCE layer has no IPv6: that ICRC is zlib's CRC of scapy's IPv6 and UDP headers, masked.
#[test]
fn a_nak_matches_its_fixtures_on_both_ip_versions() {
    let aeth = Aeth::new(Syndrome::Nak(Nak::Sequence), 9);
    let header = Header { aeth, ..Header::new(Service::Rc, Opcode::Ack, Qpn::new(0x11), Psn::new(7)) };
    let fixtures = ["1100ffff0000001100000007600000097fe8f9bf", "1100ffff000000110000000760000009482d9218"];
    for (flow, fixture) in flows().into_iter().zip(fixtures) {
        assert_eq!(build(flow, 0, Packet { header, payload: &[] }), unhex(fixture));
    }
}

#[test]
fn random_bytes_either_fail_to_parse_or_survive_a_round_trip() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut seen = std::collections::HashSet::new();
    for _ in 0..400_000 {
        let mut bytes = vec![0; rng.usize(..64)];
        rng.fill(&mut bytes);
        if let Some(flags) = bytes.get_mut(1) {
            *flags &= 0xf1;
        }
        if let Ok(packet) = Packet::parse(&bytes) {
            let rebuilt = build(flows()[0], 0, packet);
            assert_eq!((Packet::parse(&rebuilt), rebuilt.len()), (Ok(packet), bytes.len()));
            seen.insert(bytes[0]);
        }
    }
    assert_eq!(seen.len(), 25 + 14 + 2 + 25, "the opcodes of RC, UC, UD and XRC");
}

#[test]
fn any_identification_is_recovered_and_a_damaged_payload_is_not_accepted() {
    let mut rng = fastrand::Rng::with_seed(2);
    for round in 0..2000 {
        let (flow, identification) = [(flows()[0], rng.u16(..)), (flows()[1], 0)][round % 2];
        let mut bytes = vec![0; rng.usize(20..4200)];
        rng.fill(&mut bytes);
        flow.seal(identification, &mut bytes);
        bytes[4] ^= 0xc0;
        assert_eq!(flow.verify(&bytes), Some(identification), "congestion marks are not covered");
        let at = rng.usize(12..bytes.len());
        bytes[at] ^= 1 << rng.u8(..8);
        assert_eq!(flow.verify(&bytes), None);
    }
}
