//! Builds the packets that a request and its response would be on the wire, so that same-host traffic can be captured.

use verbs::Operation;
use wire::Psn;
use wire::roce::{Aeth, Header, Kind, Opcode, Service, Syndrome, Trailer};

use super::{Route, Run, Work};

/// A packet's header, and which bytes of its message it carries.
pub struct PacketInfo {
    pub header: Header,
    pub offset: u32,
    pub length: u32,
}

fn packet_info(run: Run) -> PacketInfo {
    PacketInfo { header: run.header(0), offset: run.offset, length: run.payload }
}

pub fn request(route: Route, work: Work, psn: Psn) -> impl Iterator<Item = PacketInfo> {
    let is_read = matches!(work.operation, Operation::Read(_));
    let (packets, limit) = if is_read { (1, work.packets(route.mtu)) } else { (work.packets(route.mtu), 1) };
    (0..packets).filter_map(move |index| {
        let mut run = Run::of_work(route, &work, index, psn.plus(index).get().into(), limit)?;
        run.ack_request_last = route.service != Service::Uc && index + 1 == packets;
        Some(packet_info(run))
    })
}

/// `route` leads back to the requester. An atomic's answer lacks its original value.
pub fn answer(route: Route, work: Work, psn: Psn, syndrome: Syndrome, msn: u32) -> impl Iterator<Item = PacketInfo> {
    let (aeth, packets, is_served) = (Aeth::new(syndrome, msn), work.packets(route.mtu), syndrome == Syndrome::Ack);
    let is_read = is_served && matches!(work.operation, Operation::Read(_));
    (0..if is_read { packets } else { 1 }).map(move |index| {
        let bare = |opcode, psn| PacketInfo {
            header: Header::new(route.service, opcode, route.peer, psn),
            offset: 0,
            length: 0,
        };
        let sequence = psn.plus(index).get().into();
        let mut packet_info = match work.operation {
            _ if !is_served => bare(Opcode::Ack, psn),
            Operation::Read(_) => {
                packet_info(Run::cut(route, Kind::ReadResponse, Trailer::None, work.length, index, sequence, 1))
            }
            Operation::Atomic(..) => bare(Opcode::AtomicAck, psn),
            Operation::Flush { .. } | Operation::AtomicWrite(_) => bare(Opcode::ReadResponseOnly, psn),
            _ => bare(Opcode::Ack, psn.plus(packets - 1)),
        };
        packet_info.header.aeth = aeth;
        packet_info
    })
}
