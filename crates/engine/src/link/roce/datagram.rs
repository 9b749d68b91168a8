//! Unreliable datagrams on the wire: one packet each, with no state at either end.

use sys::{Direction, Span};
use wire::roce::{Deth, Header, Opcode, Service, Trailer};
use wire::{Psn, Qpn};

use super::batch::Batch;
use super::{Discard, Endpoint, Incoming, Trouble};
use crate::arena::Arrival;
use crate::link::recipient::Recipient;
use crate::memory::Gather;
use crate::{
    Address, CompletionFlags, Extra, Failure, GRH_LENGTH, Operation, QueuePair, Refusal, SendFlags, SendRequest, report,
};

pub fn datagram_header(qp: &QueuePair, request: &SendRequest, (qpn, qkey): (Qpn, u32), psn: Psn) -> Header {
    let (opcode, immediate) = match request.operation {
        Operation::Send(Extra::Immediate(data)) => (Opcode::SendOnlyImmediate, u32::from_be(data)),
        _ => (Opcode::SendOnly, 0),
    };
    Header {
        solicited: request.flags.contains(SendFlags::SOLICITED),
        deth: Deth { qkey: qkey.into(), source: qp.qpn.get().into() },
        trailer: immediate.into(),
        ..Header::new(Service::Ud, opcode, qpn, psn)
    }
}

pub fn send_datagram(
    endpoint: &Endpoint,
    qp: &QueuePair,
    request: &SendRequest,
    local: &Gather<'_>,
    to: (&Address, Qpn, u32),
    psn: Psn,
) -> Result<(), Failure> {
    let (address, qpn, qkey) = to;
    let Ok(path) = endpoint
        .path(address, qpn, None)
        .inspect_err(|error| report("dropped", format_args!("a datagram of QP {} was lost: {error}", qp.qpn)))
    else {
        return Ok(());
    };
    let header = datagram_header(qp, request, (qpn, qkey), psn);
    Batch::new(&path).push(&header, local.length as usize, |payload| {
        local.copy_part(qp.device, 0, Direction::FromPeer, Span::sink(payload))
    })?;
    qp.count_on_wire(local.length);
    Ok(())
}

pub fn receive_datagram(qp: &QueuePair, qkey: u32, incoming: &Incoming<'_>) -> Result<(), Trouble> {
    let (header, payload) = (&incoming.packet.header, incoming.packet.payload);
    let mut recipient = Recipient { qp, srq: 0, claimed: &mut None };
    if header.service != Service::Ud {
        return Err(Trouble::Dropped(Discard::Service));
    } else if header.deth.qkey.get() != qkey {
        return Err(Trouble::Dropped(Discard::Qkey { sent: header.deth.qkey.get(), expected: qkey }));
    } else if recipient.claim() != Ok(true) {
        return Err(Trouble::Dropped(Discard::NoReceive));
    }
    let address = Address::between(incoming.from.into(), incoming.to.into());
    let grh = address.grh(payload.len());
    let extra = if header.opcode.trailer() == Trailer::Immediate {
        Extra::Immediate(header.trailer.get().to_be())
    } else {
        Extra::None
    };
    let arrival = Arrival {
        flags: CompletionFlags::GRH,
        service_level: address.level_in_completion(),
        ..Arrival::new(qp.qpn, Qpn::new(header.deth.source.get()), (GRH_LENGTH + payload.len()) as u32)
    };
    recipient
        .place(0, &grh)
        .and_then(|()| recipient.place(GRH_LENGTH as u32, payload))
        .and_then(|()| recipient.finish(arrival, extra, header.solicited))
        .map_err(|refusal| match refusal {
            Refusal::TooLong { room, .. } => {
                Trouble::Refused(Refusal::DatagramTooLong { length: arrival.length, room })
            }
            other => Trouble::Refused(other),
        })
}
