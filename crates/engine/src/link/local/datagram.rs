//! Unreliable datagrams, to one queue pair or to a multicast group.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sys::{Direction, Span};
use wire::Qpn;

use super::deliver::Message;
use super::{Errand, LocalLink, Obstacle, Responder, reach};
use crate::address::Reach;
use crate::arena::{Touches, process_of, slot_of};
use crate::link::Attempt;
use crate::link::roce::send_datagram;
use crate::memory::Gather;
use crate::{Address, Attributes, CompletionFlags, Extra, Failure, Operation, Silence, Transport};

impl LocalLink {
    #[inline(never)]
    pub(super) fn send_datagram(
        &mut self,
        errand: &Errand<'_>,
        attributes: &Attributes,
        address: &Address,
        qpn: Qpn,
        qkey: u32,
    ) -> Result<(), Obstacle> {
        let Errand { device, qp, request, local, .. } = *errand;
        if local.length > device.port_mtu.bytes() {
            let limit = "a datagram is one packet of the port's active_mtu";
            return Err(Obstacle::Failed(Failure::TooLong {
                length: local.length.into(),
                most: device.port_mtu.bytes(),
                limit,
            }));
        }
        let grh = address.grh(local.length as usize);
        let mut payload = Gather { on_demand: local.on_demand, ..Gather::default() };
        payload.push(Span::source(&grh));
        local.spans.iter().for_each(|&span| payload.push(span));
        let extra = if let Operation::Send(extra) = request.operation { extra } else { Extra::None };
        let message = Message {
            payload: &payload,
            routing: if address.attributes.is_global {
                CompletionFlags::GRH
            } else {
                CompletionFlags::GRH | CompletionFlags::BY_LID
            },
            service_level: address.level_in_completion(),
            ..errand.message(extra, false)
        };
        let sent = attributes.qkey_for(qkey);

        let stays_here = address.reach == Reach::ThisHost && !device.settings.always_wire;
        if let Some(endpoint) = device.wire.get().filter(|_| !stays_here) {
            send_datagram(endpoint, qp, request, local, (address, qpn, sent), attributes.send_psn)
                .map_err(Obstacle::Failed)?;
            // A group's members on this host get their copies directly.
            if address.reach != Reach::Multicast {
                return Ok(());
            }
        }

        let deliver = |errand: &Errand<'_>, responder: Responder<'_>| {
            let mark = errand.mark(
                &responder.peer.arena,
                slot_of(responder.qpn),
                Touches::NOTHING,
                attributes.send_psn.get(),
            )?;
            responder.is_at(address)?;
            responder.admit(Transport::Ud)?;
            match responder.record.qkey.load(Relaxed) {
                expected if expected != sent => {
                    responder.peer.arena.live.counters.bad_qkeys.fetch_add(1, Relaxed);
                    Err(Silence::Qkey { sent, expected }.into())
                }
                _ => responder.inbox().send(errand, &message, &mark).map(|()| {
                    device.count(responder.peer, Direction::ToPeer, local.length, device.port_mtu);
                }),
            }
        };
        match address.reach {
            Reach::ThisHost => {
                deliver(errand, Responder::new(reach(&mut self.target, device, process_of(qpn), true)?, qpn))
            }
            Reach::OtherHost => Err(Silence::OtherHost(address.attributes.destination).into()),
            Reach::Multicast if qpn != Qpn::MULTICAST => Err(Silence::NotMulticastQpn.into()),
            Reach::Multicast => {
                // Trying again would double it for the others, so it waits for no member.
                let errand = Errand { attempt: Attempt { waited: Duration::MAX, ..errand.attempt }, ..*errand };
                for peer in device.groups.listeners(device) {
                    let members = peer.arena.members(address.attributes.destination);
                    for member in members.filter(|&member| member != qp.qpn || !qp.options.block_own_multicast) {
                        if let Err(Obstacle::Silence(silence @ Silence::Qkey { .. })) =
                            deliver(&errand, Responder::new(&peer, member))
                        {
                            errand.report_loss(member, silence);
                        }
                    }
                }
                Ok(())
            }
        }
    }
}
