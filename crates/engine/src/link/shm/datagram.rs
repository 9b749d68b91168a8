//! Unreliable datagrams, to one queue pair or to a multicast group.

use shm::{KeyScope, process_of, slot_of};
use sys::Direction;
use verbs::{
    Address, Attributes, CompletionFlags, Destination, GRH_LENGTH, ImmOrInvalidate, NoResponse, Operation, Reach,
    SendRequest, Transport,
};
use wire::Qpn;

use super::deliver::Message;
use super::entry::{Data, Entry};
use super::{ShmLink, Transfer, Undelivered, reach};
use crate::link::{Attempt, Locked, multicast};
use crate::process::MemoryFault;
use crate::responder::Responder;

fn routing(address: &Address) -> CompletionFlags {
    if address.attributes.is_global { CompletionFlags::GRH } else { CompletionFlags::GRH | CompletionFlags::BY_LID }
}

/// Adds a datagram's destination to its entry. Other requests have theirs already.
#[inline(always)]
pub(super) fn aimed(entry: Entry, request: &SendRequest, attributes: &Attributes) -> Entry {
    let Destination::Datagram { address, qpn, qkey } = &request.destination else { return entry };
    let (routing, service_level) = (routing(address), address.level_in_completion());
    let data = Data { total: entry.length, qpn: *qpn, routing, service_level, ..Data::default() };
    Entry { selector: attributes.qkey_for(*qkey), data: Some(data), ..entry }
}

impl ShmLink {
    /// The transfer's bytes start with the GRH. Returns whether the kernel has carried it to one process.
    #[inline(never)]
    pub(super) fn send_datagram(
        &mut self,
        queue: &Locked<'_>,
        transfer: &Transfer<'_>,
        address: &Address,
        (qpn, qkey): (Qpn, u32),
        entry: Option<Entry>,
    ) -> Result<bool, Undelivered> {
        let Transfer { process, qp, request, local, .. } = *transfer;
        let extra = if let Operation::Send(extra) = request.operation { extra } else { ImmOrInvalidate::None };
        let message = Message {
            source: transfer.qp.qpn,
            routing: routing(address),
            service_level: address.level_in_completion(),
            ..transfer.message(extra, false)
        };
        let deliver = |transfer: &Transfer<'_>, responder: Responder<'_>| {
            let (arena, serial) = (&responder.peer.arena, queue.attributes.send_psn.get());
            let _hazard = transfer.hazard(arena, slot_of(responder.qpn), KeyScope::ANY_KEY, serial)?;
            responder.check_address(address)?;
            responder.admit(Transport::Ud)?;
            responder.check_qkey(queue.attributes.qkey_for(qkey))?;
            transfer.send(&responder, &message)?;
            process.count(responder.peer, Direction::ToPeer, local.length - GRH_LENGTH as u32, qp.port().mtu());
            Ok(true)
        };
        match address.reach {
            Reach::ThisHost => {
                if self.target.as_ref().is_some_and(|last| last.id.number() != process_of(qpn)) {
                    self.routing.reset();
                }
                deliver(transfer, Responder::new(reach(&mut self.target, process, process_of(qpn), true)?, qpn))
            }
            Reach::OtherHost => Err(NoResponse::OtherHost(address.attributes.destination).into()),
            Reach::Multicast if qpn != Qpn::MULTICAST => Err(NoResponse::NotMulticastQpn.into()),
            Reach::Multicast => {
                // Trying again would double it for the others, so it waits for no member.
                let transfer = Transfer { attempt: Attempt::ONLY, ..*transfer };
                for peer in multicast::listeners(process) {
                    let members = peer.arena.members(address.attributes.destination);
                    for member in members.filter(|&member| member != qp.qpn || !qp.options.block_own_multicast) {
                        match (deliver(&transfer, Responder::new(&peer, member)), entry) {
                            (Err(Undelivered::NoResponse(reason @ NoResponse::Qkey { .. })), _) => {
                                transfer.report_loss(member, reason)
                            }
                            (Err(Undelivered::Memory(MemoryFault::Denied)), Some(entry)) => {
                                let copy = Entry {
                                    is_droppable: true,
                                    data: entry.data.map(|data| Data { qpn: member, ..data }),
                                    ..entry
                                };
                                self.force(queue, &peer, copy, (&request.operation, local))
                                    .map_err(Undelivered::Failed)?;
                            }
                            _ => {}
                        }
                    }
                    peer.arena.live.poller.ring_if_asleep();
                }
                Ok(false)
            }
        }
    }
}
