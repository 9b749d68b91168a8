//! Unreliable datagrams, to one queue pair or to a multicast group.

use std::time::Duration;

use shm::{KeyScope, process_of, slot_of};
use sys::{Direction, Span};
use verbs::{Address, Attributes, CompletionFlags, ImmOrInvalidate, NoResponse, Operation, Reach, Transport};
use wire::Qpn;

use super::deliver::Message;
use super::{ShmLink, Transfer, Undelivered, reach};
use crate::link::{Attempt, multicast};
use crate::process::Gather;
use crate::responder::Responder;

impl ShmLink {
    #[inline(never)]
    pub(super) fn send_datagram(
        &mut self,
        transfer: &Transfer<'_>,
        attributes: &Attributes,
        address: &Address,
        qpn: Qpn,
        qkey: u32,
    ) -> Result<(), Undelivered> {
        let Transfer { process, qp, request, local, .. } = *transfer;
        let grh = address.grh(local.length as usize);
        let mut payload = Gather { on_demand: local.on_demand, ..Gather::default() };
        payload.push(Span::source(&grh));
        local.spans.iter().for_each(|&span| payload.push(span));
        let extra = if let Operation::Send(extra) = request.operation { extra } else { ImmOrInvalidate::None };
        let mut routing = CompletionFlags::GRH;
        routing.set(CompletionFlags::BY_LID, !address.attributes.is_global);
        let service_level = address.level_in_completion();
        let message = Message { payload: &payload, routing, service_level, ..transfer.message(extra, false) };
        let deliver = |transfer: &Transfer<'_>, responder: Responder<'_>| {
            let (arena, serial) = (&responder.peer.arena, attributes.send_psn.get());
            let hazard = transfer.hazard(arena, slot_of(responder.qpn), KeyScope::NOTHING, serial)?;
            responder.check_address(address)?;
            responder.admit(Transport::Ud)?;
            responder.check_qkey(attributes.qkey_for(qkey))?;
            transfer.send(&responder, &message, &hazard)?;
            process.count(responder.peer, Direction::ToPeer, local.length, process.port.mtu);
            Ok(())
        };
        match address.reach {
            Reach::ThisHost => {
                deliver(transfer, Responder::new(reach(&mut self.target, process, process_of(qpn), true)?, qpn))
            }
            Reach::OtherHost => Err(NoResponse::OtherHost(address.attributes.destination).into()),
            Reach::Multicast if qpn != Qpn::MULTICAST => Err(NoResponse::NotMulticastQpn.into()),
            Reach::Multicast => {
                // Trying again would double it for the others, so it waits for no member.
                let transfer = Transfer { attempt: Attempt { waited: Duration::MAX, ..transfer.attempt }, ..*transfer };
                for peer in multicast::listeners(process) {
                    let members = peer.arena.members(address.attributes.destination);
                    for member in members.filter(|&member| member != qp.qpn || !qp.options.block_own_multicast) {
                        if let Err(Undelivered::NoResponse(reason @ NoResponse::Qkey { .. })) =
                            deliver(&transfer, Responder::new(&peer, member))
                        {
                            transfer.report_loss(member, reason);
                        }
                    }
                }
                Ok(())
            }
        }
    }
}
