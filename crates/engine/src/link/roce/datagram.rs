//! Unreliable datagrams on the wire: one packet each, with no state at either end.

use std::sync::Arc;

use sys::{Direction, Span};
use verbs::{
    Address, Attributes, CompletionFlags, Failure, GRH_LENGTH, ImmOrInvalidate, Operation, SendFlags, SendRequest,
    Transport,
};
use wire::Qpn;
use wire::roce::{Deth, Header, Opcode, Service, Trailer};

use super::batch::Batch;
use super::{Discard, Endpoint, Incoming};
use crate::link::QpInfo;
use crate::process::Gather;
use crate::report::report;
use crate::responder::Message;

pub fn datagram_header(qp: &QpInfo, request: &SendRequest, (qpn, qkey): (Qpn, u32), attributes: &Attributes) -> Header {
    let (opcode, immediate) = match request.operation {
        Operation::Send(ImmOrInvalidate::Immediate(data)) => (Opcode::SendOnlyImmediate, u32::from_be(data)),
        _ => (Opcode::SendOnly, 0),
    };
    Header {
        solicited: request.flags.contains(SendFlags::SOLICITED),
        deth: Deth { qkey: attributes.qkey_for(qkey).into(), source: qp.qpn.get().into() },
        trailer: immediate.into(),
        ..Header::new(Service::Ud, opcode, qpn, attributes.send_psn)
    }
}

pub fn send_datagram(
    endpoint: &Arc<Endpoint>,
    qp: &QpInfo,
    address: &Address,
    header: &Header,
    local: &Gather<'_>,
) -> Result<(), Failure> {
    let report_loss = |error: &_| report("dropped", format_args!("a datagram of QP {} was lost: {error}", qp.qpn));
    let Ok(path) = endpoint.path(address, header.destination, Service::Ud).inspect_err(report_loss) else {
        return Ok(());
    };
    Batch::new(&path).push(header, local.length as usize, |payload| {
        local.copy_part(&qp.process, 0, Direction::FromPeer, Span::sink(payload))
    })?;
    qp.count_on_wire(local.length.into());
    Ok(())
}

pub(super) fn receive_datagram(qp: &QpInfo, incoming: &Incoming<'_>) -> Result<(), Discard> {
    let (header, payload, claimed) = (&incoming.packet.header, incoming.packet.payload, &mut None);
    let mut local = qp.local_responder(0, claimed);
    local.responder.admit(Transport::Ud)?;
    if header.service != Service::Ud {
        return Err(Discard::Service);
    }
    local.responder.check_qkey(header.deth.qkey.get())?;
    let length = (GRH_LENGTH + payload.len()) as u32;
    if !local.claim_for(length).map_err(Discard::Refused)? {
        return Err(Discard::NoReceive);
    }
    let mut address = Address::between(incoming.from.into(), incoming.to.into());
    address.attributes.traffic_class = incoming.fields.traffic_class;
    address.attributes.flow_label = incoming.fields.flow_label;
    address.attributes.hop_limit = incoming.fields.hop_limit.unwrap_or(address.attributes.hop_limit);
    let grh = address.grh(payload.len());
    let extra = if header.opcode.trailer() == Trailer::Immediate {
        ImmOrInvalidate::Immediate(header.trailer.get().to_be())
    } else {
        ImmOrInvalidate::None
    };
    let message = Message {
        extra,
        solicited: header.solicited,
        routing: CompletionFlags::GRH,
        service_level: address.level_in_completion(),
        ..Message::new(Qpn::new(header.deth.source.get()), length)
    };
    let placed = local.check_room(length).and_then(|()| {
        local.place(0, Span::source(&grh)).and_then(|()| local.place(GRH_LENGTH as u32, Span::source(payload)))
    });
    if let Err(reason) = placed.and_then(|()| local.finish(&message, || ())) {
        local.responder.refuse(message.source, reason);
    }
    Ok(())
}
