//! The checks that packets would meet on their way, for a request that the requester executes itself, and what the
//! transport makes of one that does not get through.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use shm::{KeyScope, process_of, slot_of};
use sys::{Direction, Part, Span};
use verbs::limits::MAX_QP;
use verbs::{
    Access, Address, CompletionFlags, Destination, Failure, GRH_LENGTH, NoResponse, Operation, Payload, Reach,
    RemoteQp, SendFlags, SendRequest, Transport,
};
use wire::Qpn;

use super::by_ring::Urge;
use super::direct::Direct;
use super::entry::has_entry;
use super::{ShmLink, addressing, with_bytes};
use crate::link::{Attempt, Blocked, Delivery, Locked, QpInfo, Status, multicast};
use crate::process::{Gather, Mapped, MemoryFault, Peer, Process, Route};
use crate::report::report;
use crate::responder::{Buffers, Fragment, Message, Request, Responder, Unserved, place, srq_index};

/// One try at one request.
#[derive(Clone, Copy)]
struct Transfer<'a> {
    qp: &'a QpInfo,
    request: &'a SendRequest,
    local: &'a Gather<'a>,
    attempt: Attempt,
    /// It is signalled, and no tool will hold its completion back.
    completes_at_once: bool,
}

/// How a request that has taken effect got there.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// To one process, which a ring could have reached sooner.
    Kernel,
    Other,
}

#[inline(always)]
pub(super) fn routing_of(address: &Address) -> CompletionFlags {
    let by_lid = if address.attributes.is_global { CompletionFlags::empty() } else { CompletionFlags::BY_LID };
    CompletionFlags::GRH
        | by_lid
        | CompletionFlags::from_port(if address.lid == 0 { 1 } else { address.attributes.port })
}

/// The process with this number. One that was met and has ended stays, unless `replace_dead`.
#[inline]
fn reach<'a>(
    known: &'a mut Option<Arc<Peer>>,
    process: &Process,
    number: usize,
    replace_dead: bool,
) -> Result<&'a Arc<Peer>, NoResponse> {
    if known.as_ref().is_none_or(|peer| peer.id.number() != number || replace_dead && !peer.is_alive()) {
        *known = process.peer(number);
    }
    match &*known {
        Some(peer) if peer.is_alive() => Ok(peer),
        Some(peer) => Err(NoResponse::Ended(peer.pid)),
        None if process.settings.fabric.is_number_free(number) => Err(NoResponse::NoProcess),
        None => Err(NoResponse::NotMet),
    }
}

impl Transfer<'_> {
    #[inline]
    fn site<'a>(&'a self, responder: &'a Responder<'a>, mapped: &'a mut Option<Arc<Mapped>>) -> Direct<'a> {
        let mut site = Direct::new((self.qp, responder), self.local, self.attempt, mapped);
        site.completes_at_once = self.completes_at_once;
        site
    }

    #[inline]
    fn message(&self) -> Message {
        let (operation, solicited) = (&self.request.operation, self.request.flags.contains(SendFlags::SOLICITED));
        Message { solicited, ..Message::of(operation, self.qp.qpn, operation.length_moved(self.local.length)) }
    }

    /// Says why an unreliable request was lost. Its sender still completes it, as a card's would.
    #[cold]
    fn report_loss(&self, to: Qpn, reason: impl std::fmt::Display) {
        let QpInfo { transport, qpn, .. } = self.qp;
        report("dropped", format_args!("a message from {transport} QP {qpn} was lost: QP {to} {reason}"));
    }

    /// What comes of a request that did not get through. `Ok(None)` if it is simply lost.
    #[cold]
    #[inline(never)]
    fn outcome(
        &self,
        to: Qpn,
        (peer, host): (Option<&Peer>, Option<&Peer>),
        error: Unserved,
    ) -> Result<Option<Blocked>, Failure> {
        let (pid, reliable) = (peer.map_or(0, |peer| peer.pid), self.qp.transport.is_reliable());
        self.count_violation(peer, to, error);
        match error {
            Unserved::Failed(failure) => return Err(failure),
            Unserved::Memory(MemoryFault::Ended) => {
                return self.outcome(to, (peer, host), NoResponse::Ended(pid).into());
            }
            Unserved::Busy | Unserved::LostReceive | Unserved::Memory(_) => return Ok(Some(Blocked::Busy)),
            Unserved::NoResponse(reason) if reliable => return Ok(Some(Blocked::NoAnswer(reason))),
            Unserved::NoResponse(reason) => self.report_loss(to, reason),
            Unserved::NoReceive if reliable => {
                let responder = peer.and_then(|peer| Responder::new(peer, to));
                let timer = responder.map_or(0, |responder| responder.record.min_rnr_timer.load(Relaxed));
                let queue = match self.request.destination {
                    Destination::Xrc(number) => Some(srq_index(number)),
                    _ => responder.map(|responder| responder.queue()),
                };
                let newly_awaited = host.zip(queue).is_some_and(|(host, queue)| self.await_receive(host, queue));
                return Ok(Some(Blocked::NoReceive { timer, pid, newly_awaited }));
            }
            Unserved::NoReceive => {
                self.qp.counters.out_of_buffer.add(1);
                self.report_loss(to, NoResponse::NoReceive);
            }
            Unserved::Refused(reason) if reliable => {
                return Err(Failure::Refused(RemoteQp { qpn: to, pid: peer.map(|peer| peer.pid) }, reason));
            }
            Unserved::Refused(reason) => self.report_loss(to, format_args!("refused it: {reason}")),
        }
        Ok(None)
    }

    /// A request that is tried again counts once.
    #[cold]
    fn count_violation(&self, peer: Option<&Peer>, to: Qpn, error: Unserved) {
        if let (Unserved::NoResponse(NoResponse::Pkey { sent, .. }), true) = (error, self.attempt.waited.is_zero()) {
            peer.and_then(|peer| Responder::new(peer, to))
                .inspect(|responder| addressing::count_violation(self.qp, responder, sent));
        }
    }

    /// Notes that a queue had no receive. Returns whether its next post will wake us, as it would not have before.
    fn await_receive(&self, host: &Peer, queue: usize) -> bool {
        let Some(live) = host.arena.queue_live(queue) else { return false };
        live.note_miss();
        self.attempt.wants_waking.then(|| host.arena.live.waiters.insert(self.qp.process.id.number()));
        self.attempt.wants_waking && live.owner.awaited.swap(1, SeqCst) == 0
    }

    /// Puts some bytes of a send into the receive that it will take, for `--check`. The receive stays unclaimed, so one of a
    /// shared queue, which another sender may take, is left alone. Whatever is wrong with it shows when the whole comes.
    #[cold]
    fn place_part(&self, site: &mut Direct<'_>, offset: u32, length: u32) -> Result<u64, Unserved> {
        let responder = site.responder;
        let receives = responder.host().arena.open_receives(responder.queue()).ok_or(Unserved::Busy)?;
        let (receive, bytes) = (receives.peek().ok_or(Unserved::NoReceive)?, &self.local.part(offset, length as usize));
        if responder.queue() < MAX_QP {
            let _ = place(
                site,
                responder,
                Buffers::Receive(receives.domain(), receive.list()),
                Fragment { bytes, offset, length },
            );
        }
        Err(Unserved::Busy)
    }

    /// Executes a request of a connection from this offset on, once the responder has admitted it.
    #[inline]
    fn execute(
        &self,
        responder: &Responder<'_>,
        (next_psn, offset): (wire::Psn, u32),
        mapped: &mut Option<Arc<Mapped>>,
    ) -> Result<Way, Unserved> {
        let (&Self { qp, request: SendRequest { operation, .. }, local, attempt, .. }, mut word) = (self, [0; 8]);
        if let (&Operation::Read(remote), Some(_)) = (operation, local.sink_fault) {
            return Ok(responder.open(remote, local.length, Access::REMOTE_READ).map(|_| Way::Other)?);
        } else if let Operation::AtomicWrite(_) = operation {
            local.copy_part(&qp.process, 0, Direction::FromPeer, Span::sink(&mut word)).map_err(Unserved::Failed)?;
        }
        let request =
            Request { operation, message: self.message(), word: u64::from_ne_bytes(word), next_psn: Some(next_psn) };
        let mut site = self.site(responder, mapped);
        let old = match attempt.delivery {
            Delivery::Part { offset, length } => self.place_part(&mut site, offset, length.into()),
            _ => site.run(&request, offset),
        }?;
        if let Operation::Atomic(..) = operation {
            local
                .copy_part(&qp.process, 0, Direction::ToPeer, Span::source(&old.to_ne_bytes()))
                .map_err(Unserved::Failed)?;
        }
        Ok(if site.used_kernel { Way::Kernel } else { Way::Other })
    }

    fn deliver_datagram(
        &self,
        peer: &Peer,
        qpn: Qpn,
        (address, qkey, route): (&Address, u32, Option<&Route>),
    ) -> Result<Way, Unserved> {
        let (Self { qp, request, .. }, process) = (*self, &self.qp.process);
        let responder = Responder::new(peer, qpn).ok_or(NoResponse::NoMemory)?;
        let hazard = peer.arena.live.hazards.enter(process.id, slot_of(qpn), KeyScope::ANY_KEY, process.next_serial());
        let _hazard = hazard.ok_or(Unserved::Busy)?;
        addressing::check(qp, &responder, address, route)?;
        responder.admit(Transport::Ud)?;
        responder.check_qkey(qkey)?;
        let message =
            Message { routing: routing_of(address), service_level: address.level_in_completion(), ..self.message() };
        self.site(&responder, &mut None)
            .run(&Request { operation: &request.operation, message, word: 0, next_psn: None }, 0)?;
        Ok(Way::Kernel)
    }
}

impl ShmLink {
    #[inline(never)]
    pub(super) fn submit_by_kernel(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        if let Some(blocked) = self.clear_ring(queue)? {
            return Ok(Status::Blocked(blocked));
        }
        let (qp, psn) = (queue.qp, queue.attributes.send_psn);
        let _hazard = qp.process.hazard_for(payload, psn.get());
        with_bytes(qp, request, payload, |local| {
            let completes_at_once = self.may_prefer_ring && qp.is_signalled(request.flags);
            let transfer = Transfer { qp, request, local, attempt, completes_at_once };
            let (length, packets, to) = match request.destination {
                Destination::Datagram { qpn, .. } => (local.length - GRH_LENGTH as u32, 1, qpn),
                _ => {
                    let length = request.operation.length_moved(local.length);
                    (length, queue.attributes.mtu.packets(length), queue.attributes.peer)
                }
            };
            let sent = match &request.destination {
                _ if qp.is_port_down() => Err(NoResponse::PortDown(qp.process.own.pid).into()),
                Destination::Datagram { address, qkey, .. } => {
                    self.send_datagram(queue, (&transfer, payload), to, (address, *qkey))
                }
                _ => self.send_connected(queue, &transfer, packets),
            };
            let host = if qp.transport == Transport::XrcSend { &self.host } else { &self.target };
            match (sent, host.as_ref().filter(|host| !host.is_own())) {
                (Ok(Way::Kernel), Some(host)) => {
                    host.arena.live.poller.ring_if_asleep();
                    self.may_prefer_ring.then(|| host.clone()).inspect(|host| self.consider_ring(queue, host, length));
                }
                (Ok(_), _) => {}
                (Err(error), _) => {
                    if let Some(status) = self.recover(queue, (&transfer, payload), to, error)? {
                        return Ok(status);
                    }
                }
            }
            (self.offset, self.was_returned, queue.attributes.send_psn) = (0, false, psn.plus(packets));
            local.sink_fault.map_or(Ok(Status::Done(length)), |(lkey, fault)| Err(Failure::Key(lkey, fault)))
        })
    }

    /// `Ok(None)` if the request counts as done all the same.
    #[cold]
    fn recover(
        &mut self,
        queue: &mut Locked<'_>,
        (transfer, payload): (&Transfer<'_>, Payload<'_>),
        to: Qpn,
        mut error: Unserved,
    ) -> Result<Option<Status>, Failure> {
        let (&Transfer { qp, request, local, attempt, .. }, target) = (transfer, self.target.clone());
        let host = if qp.transport == Transport::XrcSend { self.host.clone() } else { target.clone() };
        match (error, &host) {
            (Unserved::LostReceive, _) => self.offset = 0,
            (Unserved::Memory(MemoryFault::Denied), Some(host)) if self.was_returned && sys::is_stopped(host.pid) => {
                error = NoResponse::Stopped(host.pid).into();
            }
            (Unserved::Memory(MemoryFault::Denied), Some(host))
                if attempt.delivery == Delivery::Whole && has_entry(&request.operation) =>
            {
                let urge = if attempt.may_pend() { Urge::Forced } else { Urge::Droppable(to) };
                match self.force(queue, host, (request, (payload, local)), urge)? {
                    Some(Status::Done(_)) => return Ok(None),
                    Some(status) => return Ok(Some(status)),
                    None => error = NoResponse::NoMemory.into(),
                }
            }
            // The target has refused it in a turn, and so counts as failed by now.
            (Unserved::NoResponse(NoResponse::NotReady { .. }), _) if self.was_returned => {
                let refusal = target.as_ref().and_then(|peer| Responder::new(peer, to)?.refusal_of(qp.qpn));
                error = refusal.map_or(error, Unserved::Refused);
            }
            _ => {}
        }
        // What waits for a receive or an answer is tried here again, where the reason shows.
        self.checked.take_if(|_| !matches!(error, Unserved::Busy));
        Ok(transfer.outcome(to, (target.as_deref(), host.as_deref()), error)?.map(Status::Blocked))
    }

    /// Lets later requests go to the ring, for as long as the responder does not change.
    fn note_checked(checked: &mut Option<(Part<shm::QpRecord>, u32)>, peer: &Peer, responder: &Responder<'_>) {
        if checked
            .as_ref()
            .is_none_or(|(record, version)| !std::ptr::eq(&**record, responder.record) || *version != responder.version)
        {
            *checked =
                Part::find(&peer.arena, |arena| arena.qp_record(slot_of(responder.qpn))).zip(Some(responder.version));
        }
    }

    #[inline]
    fn send_connected(&mut self, queue: &Locked<'_>, transfer: &Transfer<'_>, packets: u32) -> Result<Way, Unserved> {
        let (&Transfer { qp, request, local, attempt, .. }, attributes) = (transfer, &*queue.attributes);
        let (process, route) = (&*qp.process, addressing::follow(&mut self.route, qp, &attributes.address));
        let port_mtu = route.map_or(qp.port().mtu(), |route| route.mtu.min(qp.port().mtu()));
        if attributes.address.reach != Reach::ThisHost {
            return Err(NoResponse::OtherHost(attributes.address.attributes.destination).into());
        }
        Failure::check_port_mtu(local.length, attributes.mtu, port_mtu).map_err(Unserved::Failed)?;
        process.check_path(attributes.address.lid, qp.transport)?;
        let peer = reach(&mut self.target, process, process_of(attributes.peer), false)?;
        let responder = Responder::new(peer, attributes.peer).ok_or(NoResponse::NoMemory)?;
        addressing::check(qp, &responder, &attributes.address, route)?;
        if attempt.wants_waking {
            peer.arena.live.waiters.insert(process.id.number());
        }
        let keys = request.operation.remote().map_or(KeyScope::ANY_KEY, |(remote, _)| KeyScope::key(remote.rkey.0));
        // An XRC request is served by the process of the shared receive queue that it names.
        let srq = match request.destination {
            Destination::Xrc(number) => Some((
                number,
                reach(&mut self.host, process, process_of(Qpn::new(number)), true).ok().map(|host| &**host),
            )),
            _ => None,
        };
        let (host, slot) = match srq {
            Some((number, Some(host))) => (host, srq_index(number)),
            _ => (responder.peer, slot_of(responder.qpn)),
        };
        let _hazard =
            host.arena.live.hazards.enter(process.id, slot, keys, attributes.send_psn.get()).ok_or(Unserved::Busy)?;
        let state = responder.admit(qp.transport)?;
        if qp.transport.is_reliable() {
            responder.check_sequence(qp.qpn, attributes.send_psn)?;
        }
        responder.note_request(state);
        if self.may_prefer_ring && attributes.mtu <= port_mtu && attributes.mtu == responder.record.mtu() {
            Self::note_checked(&mut self.checked, peer, &responder);
        }
        let length = request.operation.length_moved(local.length);
        let aimed = responder
            .check_mtu(attributes.mtu, length)
            .and_then(|()| srq.map_or(Ok(responder), |(number, host)| responder.with_srq(number, host)));
        let progress = (attributes.send_psn.plus(packets), self.offset);
        let executed =
            aimed.map_err(Unserved::from).and_then(|aimed| transfer.execute(&aimed, progress, &mut self.mapped));
        match executed {
            Ok(_) => {
                let direction =
                    if request.operation.fills_local_memory() { Direction::FromPeer } else { Direction::ToPeer };
                process.count(route, direction, length.into(), packets);
            }
            // A reliable responder that refuses a request fails with it, while our hazard keeps it the same.
            Err(Unserved::Refused(reason)) if qp.transport.is_reliable() => responder.refuse(qp.qpn, reason),
            Err(_) => {}
        }
        executed
    }

    /// Sends to one queue pair or to a multicast group.
    #[inline(never)]
    fn send_datagram(
        &mut self,
        queue: &mut Locked<'_>,
        (transfer, payload): (&Transfer<'_>, Payload<'_>),
        qpn: Qpn,
        (address, qkey): (&Address, u32),
    ) -> Result<Way, Unserved> {
        let (qp, length) = (transfer.qp, transfer.local.length - GRH_LENGTH as u32);
        let route = addressing::follow(&mut self.route, qp, address);
        let qkey = queue.attributes.qkey_for(qkey);
        let count = |route: Option<&Route>| qp.process.count(route, Direction::ToPeer, length.into(), 1);
        match address.reach {
            Reach::ThisHost => {
                qp.process.check_path(address.lid, Transport::Ud)?;
                let peer = reach(&mut self.target, &qp.process, process_of(qpn), true)?;
                if let Some(responder) = Responder::new(peer, qpn).filter(|_| self.may_prefer_ring) {
                    Self::note_checked(&mut self.checked, peer, &responder);
                }
                transfer.deliver_datagram(peer, qpn, (address, qkey, route)).inspect(|_| count(route))
            }
            Reach::OtherHost => Err(NoResponse::OtherHost(address.attributes.destination).into()),
            Reach::Multicast if qpn != Qpn::MULTICAST => Err(NoResponse::NotMulticastQpn.into()),
            Reach::Multicast => {
                // Trying again would double it for the others, so it waits for no member.
                let transfer = Transfer { attempt: Attempt::ONLY, ..*transfer };
                let route = self.route.clone();
                let route = route.as_deref();
                route.and_then(|route| route.stop).map_or(Ok(()), |stop| Err(NoResponse::NoRoute(stop)))?;
                count(route);
                let lid_of = |peer: &Peer| qp.process.address_of(peer.id.number(), 1).map_or(0, |address| address.lid);
                let is_in_reach = |peer: &Arc<Peer>| qp.process.check_path(lid_of(peer), Transport::Ud).is_ok();
                // A port may attach just before it joins, so that gets a line only while no other port is a member.
                let is_empty = route.is_some_and(|route| route.members.len() == 1);
                for peer in multicast::listeners(&qp.process).into_iter().filter(is_in_reach) {
                    let members = peer.arena.members(address.attributes.destination);
                    for member in members.filter(|&member| member != qp.qpn || !qp.options.block_own_multicast) {
                        match transfer.deliver_datagram(&peer, member, (address, qkey, route)) {
                            Err(Unserved::NoResponse(NoResponse::NotJoined)) if is_empty => {
                                transfer.report_loss(member, NoResponse::NotJoined)
                            }
                            Err(
                                error @ Unserved::NoResponse(
                                    reason @ (NoResponse::Qkey { .. } | NoResponse::Pkey { .. }),
                                ),
                            ) => {
                                transfer.count_violation(Some(&peer), member, error);
                                transfer.report_loss(member, reason)
                            }
                            Err(Unserved::Memory(MemoryFault::Denied)) => {
                                let copy = (transfer.request, (payload, transfer.local));
                                self.force(queue, &peer, copy, Urge::Droppable(member)).map_err(Unserved::Failed)?;
                            }
                            _ => {}
                        }
                    }
                    peer.arena.live.poller.ring_if_asleep();
                }
                Ok(Way::Other)
            }
        }
    }
}
