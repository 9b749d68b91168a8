use softfabric_proto::message::Work;
use softfabric_proto::uc::{Receiver, Sender};
use verbs::{ImmOrInvalidate, Operation};
use wire::roce::Packet;
use wire::{Mtu, Psn, Qpn};

use crate::host::{Host, datagrams};

#[test]
fn exactly_the_messages_that_lose_no_packet_arrive_and_the_rest_use_no_receive() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut sender, mut receiver) =
        (Sender::new(Qpn::new(7), Mtu::Bytes256, Psn::new(0xff_ff00)), Receiver::new(Mtu::Bytes256));
    let (mut host, mut whole) = (Host { receives: 1000, ..Host::default() }, Vec::new());
    for _ in 0..1000 {
        let message: Vec<u8> = (0..rng.usize(..1500)).map(|_| rng.u8(..)).collect();
        let work = Work::new(Operation::Send(ImmOrInvalidate::None), message.len() as u32);
        let mut intact = true;
        loop {
            let run = sender.next_run(&work, rng.u32(1..4)).unwrap();
            for datagram in datagrams(run, &message[run.offset as usize..]) {
                if rng.u8(..10) == 0 {
                    intact = false;
                } else {
                    assert_eq!(receiver.handle_packet(&Packet::parse(&datagram).unwrap(), &mut host).is_ok(), intact);
                }
            }
            if run.ends_message() {
                break;
            }
        }
        whole.extend(intact.then_some(message));
    }
    assert!(host.received.iter().map(|(_, bytes)| bytes).eq(&whole));
    assert_eq!(host.receives + usize::from(host.claimed.is_some()), 1000 - whole.len());
}

#[test]
fn immediate_data_crosses_the_wire_as_it_lies_in_memory() {
    let tag = ImmOrInvalidate::Immediate(u32::from_ne_bytes([1, 2, 3, 4]));
    let mut sender = Sender::new(Qpn::new(7), Mtu::Bytes256, Psn::new(0));
    let run = sender.next_run(&Work::new(Operation::Send(tag), 0), 1).unwrap();
    let datagram = datagrams(run, &[]).next().unwrap();
    let packet = Packet::parse(&datagram).unwrap();
    assert_eq!(packet.header.trailer.to_bytes(), [1, 2, 3, 4]);
    let mut host = Host { receives: 1, ..Host::default() };
    assert!(Receiver::new(Mtu::Bytes256).handle_packet(&packet, &mut host).is_ok());
    assert_eq!(host.received[0].0.tag, tag);
}
