use softfabric_proto::message::{ImmOrInvalidate, Operation, Work};
use softfabric_proto::uc::{Receiver, Sender};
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
