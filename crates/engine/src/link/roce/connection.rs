//! A connected queue pair's half of the wire. Its requests stay in the send queue's backlog until they are acknowledged.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent::OwedAck;
use proto::message::{Route, Run};
use proto::rc::{self, AckNeed, Delivery, RequestId, Requester, RequesterConfig, Responder, ResponderConfig, Share};
use proto::uc;
use shm::slot_of;
use sys::udp::MAX_RUN_DATAGRAMS;
use sys::{Direction, Span};
use verbs::{Attributes, Failure, NakReason, NoResponse, Payload, QpState, SendRequest, Transport};
use wire::roce::{Kind, Nak, Opcode, Packet, Service, Syndrome};
use wire::{Psn, Qpn};

use super::ack_delay::{AckDelay, Hold};
use super::batch::{Batch, Path};
use super::counts::{count_recoveries, count_unexpected};
use super::far_end::FarEnd;
use super::{Discard, Endpoint, Incoming};
use crate::error::Result;
use crate::link::burst::Burst;
use crate::link::shm::Forwarding;
use crate::link::target::{self, Target};
use crate::link::{Blocked, Event, Locked, QpInfo, Queued, Status, Trigger};
use crate::process::Gather;
use crate::responder::Claimed;

const RUN: u32 = MAX_RUN_DATAGRAMS as u32;
/// A connection sends no more than one CNP in this time.
const CNP_INTERVAL: Duration = Duration::from_micros(50);

pub struct Connection {
    burst: Burst,
    pub path: Path,
    route: Route,
    machines: Machines,
    share: Share,
    receiving: Receiving,
    /// The backlog's first request, and how many from there the requester has.
    front: RequestId,
    pub pending: usize,
    /// The detail of a failure that the requester knows only by its status.
    local_failure: Option<Failure>,
    /// The PSN that the peer last said it expects, since the last completion.
    peer_expects: Option<Psn>,
    /// The responder has refused a request, and repeats its NAK though the queue pair is in the error state.
    has_refused: bool,
    ack_delay: AckDelay,
    cnp_sent_at: Option<Instant>,
    /// The endpoint has it on its list of timers, or of ACKs that wait.
    is_timed: bool,
    owes_ack: bool,
}

/// The message that is arriving.
#[derive(Default)]
struct Receiving {
    claimed: Option<Claimed>,
    forwarding: Forwarding,
}

#[expect(clippy::large_enum_variant, reason = "the connection is boxed, and nearly always reliable")]
enum Machines {
    Reliable { requester: Option<Requester>, responder: Responder },
    Unreliable { sender: Option<uc::Sender>, receiver: uc::Receiver },
}

/// Adds a run of a request's packets, with its bytes.
fn push_run(qp: &QpInfo, batch: &mut Batch<'_>, local: &Gather<'_>, run: &Run) -> Result<(), Failure> {
    (0..run.packets).try_for_each(|packet| {
        let offset = run.offset + packet * run.payload;
        batch.push(&run.header(packet), run.payload as usize, |payload| {
            local.copy_part(&qp.process, offset, Direction::FromPeer, Span::sink(payload))
        })
    })
}

#[inline]
fn owed_ack(qp: &QpInfo) -> &OwedAck {
    &qp.process.counters.owed_acks[slot_of(qp.qpn)]
}

pub fn service_of(transport: Transport) -> Service {
    match transport {
        Transport::Rc => Service::Rc,
        Transport::Uc => Service::Uc,
        Transport::Ud => Service::Ud,
        Transport::XrcSend | Transport::XrcReceive => Service::Xrc,
    }
}

impl Connection {
    pub fn open(endpoint: Arc<Endpoint>, qp: &QpInfo, attributes: &Attributes) -> Result<Self> {
        let service = service_of(qp.transport);
        let route = Route { service, peer: attributes.peer, mtu: attributes.mtu };
        let Attributes { receive_psn: rq_psn, min_rnr_timer, responder_resources: max_dest_rd_atomic, .. } =
            *attributes;
        let machines = match service {
            Service::Uc => Machines::Unreliable { sender: None, receiver: uc::Receiver::new(route.mtu) },
            _ => Machines::Reliable {
                requester: None,
                responder: Responder::new(ResponderConfig { route, rq_psn, min_rnr_timer, max_dest_rd_atomic }),
            },
        };
        let path = endpoint.path(&attributes.address, attributes.peer, service)?;
        owed_ack(qp).connect((path.outlet.socket.address.ip(), path.to.ip()), &route, rq_psn);
        Ok(Self {
            burst: Burst::default(),
            path,
            route,
            machines,
            share: Share::default(),
            receiving: Receiving::default(),
            front: RequestId(0),
            pending: 0,
            local_failure: None,
            peer_expects: None,
            has_refused: false,
            ack_delay: AckDelay::default(),
            cnp_sent_at: None,
            is_timed: false,
            owes_ack: false,
        })
    }

    /// Follows a change of attributes. With no request under way, the requester starts afresh from them.
    pub fn follow(&mut self, attributes: &Attributes) {
        let Attributes {
            send_psn: sq_psn,
            timeout,
            retry_count: retry_cnt,
            rnr_retry,
            initiator_depth: max_rd_atomic,
            ..
        } = *attributes;
        let (route, restarts) = (self.route, attributes.state == QpState::Rts && self.pending == 0);
        match &mut self.machines {
            Machines::Reliable { requester, responder } => {
                responder.set_min_rnr_timer(attributes.min_rnr_timer);
                if restarts {
                    *requester = Some(Requester::new(RequesterConfig {
                        route,
                        sq_psn,
                        timeout,
                        retry_cnt,
                        rnr_retry,
                        max_rd_atomic,
                    }));
                    self.front = RequestId(0);
                }
            }
            Machines::Unreliable { sender, .. } if restarts => {
                *sender = Some(uc::Sender::new(route.peer, route.mtu, sq_psn))
            }
            Machines::Unreliable { .. } => {}
        }
    }

    pub fn expected_psn(&self) -> Option<Psn> {
        match &self.machines {
            Machines::Reliable { responder, .. } => Some(responder.expected_psn()),
            Machines::Unreliable { .. } => None,
        }
    }

    /// An unreliable request is sent at once, and is then done.
    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
    ) -> Result<Status, Failure> {
        let (qp, _hazard) = (queue.qp, queue.qp.process.own_hazard(0));
        // What follows a request that is bound to fail must not run.
        if self.local_failure.is_some() && self.pending != 0 {
            return Ok(Status::Blocked(Blocked::Fenced));
        }
        let mut local = Gather::default();
        qp.gather_to_send(&mut local, &request.operation, payload)?;
        if let Some((lkey, fault)) = local.sink_fault {
            self.local_failure = Some(Failure::Key(lkey, fault));
        }
        Failure::check_port_mtu(local.length, self.route.mtu, self.path.port.mtu())?;
        let work = target::work(qp, request, local.length);
        let status = match &mut self.machines {
            Machines::Reliable { requester: Some(requester), .. } => {
                requester.post(work);
                self.pending += 1;
                Status::Pending
            }
            Machines::Unreliable { sender: Some(sender), .. } => {
                let mut batch = Batch::new(&self.path);
                loop {
                    let run = sender.next_run(&work, RUN).ok_or(Failure::NotOnTheWire)?;
                    push_run(qp, &mut batch, &local, &run)?;
                    if run.ends_message() {
                        break;
                    }
                }
                qp.count_on_wire(local.length.into());
                Status::Done(local.length)
            }
            _ => return Err(Failure::NotOnTheWire),
        };
        queue.attributes.send_psn = queue.attributes.send_psn.plus(work.packets(self.route.mtu));
        Ok(status)
    }

    #[inline]
    fn target<'a>(qp: &'a QpInfo, receiving: &'a mut Receiving, peer: Qpn, srq: u32) -> Target<'a> {
        let mut local = qp.local_responder(srq, &mut receiving.claimed);
        let forwarder = if qp.transport == Transport::XrcReceive { receiving.forwarding.to(qp, srq) } else { None };
        if let Some(forwarder) = &forwarder {
            local = local.with_host(forwarder.host);
        }
        Target { local, peer, refusal: None, owed_ack: None, forwarder }
    }

    #[inline]
    pub(super) fn handle(&mut self, queue: &Locked<'_>, incoming: &Incoming<'_>, now: Instant) -> Result<(), Discard> {
        let (qp, packet) = (queue.qp, &incoming.packet);
        if !self.is_peer(incoming.from) {
            return Err(Discard::OtherSource(self.path.to.ip()));
        } else if packet.header.service != self.route.service {
            return Err(Discard::Service);
        }
        if incoming.fields.met_congestion() {
            self.handle_congestion_mark(qp, packet.header.opcode.kind(), now);
        }
        if packet.header.opcode.kind().is_response() {
            self.handle_response(queue, packet, now);
            return Ok(());
        }
        // An agent that is our thread ends with us, and could not send what we owe.
        if !self.has_refused && !agent::runs_in_this_process() {
            self.ack_delay.note_request(packet.header.opcode, self.path.endpoint.poll_owner.program_polls(), now);
        }
        let mut target = Self::target(qp, &mut self.receiving, self.route.peer, packet.header.srq.get());
        match target.local.responder.admit(if self.route.service == Service::Xrc {
            Transport::XrcSend
        } else {
            qp.transport
        }) {
            Ok(state) => target.local.responder.note_request(state),
            Err(_) if self.has_refused => {}
            Err(reason) => return Err(reason.into()),
        }
        let reason = match &mut self.machines {
            Machines::Reliable { responder, .. } => {
                if packet.header.psn != responder.expected_psn() {
                    count_unexpected(qp, packet.header.psn, responder.expected_psn());
                }
                target.owed_ack = Some((owed_ack(qp), packet.header.psn, responder.msn().wrapping_add(1)));
                let outcome = responder.handle_request(packet, &mut target);
                owed_ack(qp).set(Psn::new(responder.expected_psn().get().wrapping_sub(1)), responder.msn());
                let Err(violation) = outcome else { return Ok(()) };
                self.has_refused = true;
                self.ack_delay.forbid();
                let reason = target.explain(violation);
                if packet.header.opcode == Opcode::WriteOnlyImmediate {
                    target.local.refuse_immediate(reason, packet.payload.len() as u32);
                }
                reason
            }
            Machines::Unreliable { receiver, .. } => match receiver.handle_packet(packet, &mut target) {
                Err(uc::Dropped::Violation(violation)) => match target.explain(violation) {
                    reason if reason.receive_status().is_some() => reason,
                    reason => return Err(Discard::Refused(reason)),
                },
                Err(uc::Dropped::NoReceive) => return Err(Discard::NoReceive),
                _ => return Ok(()),
            },
        };
        // A requester on this host reads the reason when the NAK comes, so it is left first.
        qp.responder().refuse(self.route.peer, reason);
        Ok(())
    }

    #[inline]
    fn is_peer(&self, from: IpAddr) -> bool {
        let (to, port) = (self.path.to.ip(), &self.path.port);
        // Loopback may have no GID, and then the two ends need not agree on which of the host's addresses a packet is from.
        from == to || (from.is_loopback() || to.is_loopback()) && port.is_local(from.into()) && port.is_local(to.into())
    }

    #[cold]
    fn handle_congestion_mark(&mut self, qp: &QpInfo, kind: Kind, now: Instant) {
        qp.counters.np_ecn_marked_roce_packets.add(1);
        if kind == Kind::ReadResponse {
            // Our own window paces these.
            self.requester().into_iter().for_each(Requester::handle_congestion);
        }
        if kind != Kind::Ack && self.cnp_sent_at.is_none_or(|then| now - then >= CNP_INTERVAL) {
            self.cnp_sent_at = Some(now);
            self.path.send_cnp(self.route.peer);
            qp.counters.np_cnp_sent.add(1);
        }
    }

    fn requester(&mut self) -> Option<&mut Requester> {
        if let Machines::Reliable { requester, .. } = &mut self.machines { requester.as_mut() } else { None }
    }

    pub(super) fn handle_cnp(&mut self, qp: &QpInfo, from: IpAddr) {
        let is_from_peer = self.is_peer(from);
        let handled = self.requester().filter(|_| is_from_peer).map(Requester::handle_congestion);
        if handled.is_some() { &qp.counters.rp_cnp_handled } else { &qp.counters.rp_cnp_ignored }.add(1);
    }

    #[inline]
    fn handle_response(&mut self, &Locked { qp, backlog, .. }: &Locked<'_>, packet: &Packet<'_>, now: Instant) {
        let Machines::Reliable { requester: Some(requester), .. } = &mut self.machines else { return };
        match (packet.header.opcode.kind(), packet.header.aeth.syndrome()) {
            (Kind::Ack, Syndrome::Ack) => self.peer_expects = Some(packet.header.psn.plus(1)),
            (Kind::Ack, Syndrome::Nak(Nak::Sequence)) => {
                self.peer_expects = Some(packet.header.psn);
                qp.counters.packet_seq_err.add(1);
            }
            (Kind::Ack, Syndrome::Rnr(_)) => qp.counters.rnr_nak_retry_err.add(1),
            _ => {}
        }
        let original;
        let (request, offset, bytes) = match requester.handle_response(now, packet) {
            None => return,
            Some(Delivery::Bytes { request, offset }) => (request, offset, packet.payload),
            Some(Delivery::Atomic { request, original: value }) => {
                original = value.to_ne_bytes();
                (request, 0, &original[..])
            }
        };
        let local = backlog[(request.0 - self.front.0) as usize].gather(qp);
        let placed =
            local.and_then(|local| local.copy_part(&qp.process, offset, Direction::ToPeer, Span::source(bytes)));
        if let Err(failure) = placed {
            requester.fail(request, rc::Failure::Local(self.local_failure.insert(failure).status()));
        }
    }

    /// The endpoint has taken it off its list of timers. The flush that follows puts it back if need be.
    pub(super) fn handle_timer(&mut self, now: Instant) {
        self.is_timed = false;
        if let Machines::Reliable { requester: Some(requester), .. } = &mut self.machines
            && requester.poll_timeout().is_some_and(|deadline| deadline <= now)
        {
            requester.handle_timeout(now);
        }
    }

    pub(super) fn release_ack(&mut self) {
        self.owes_ack = false;
    }

    pub(super) fn take_turn(&mut self) {
        self.share.take_turn();
    }

    pub fn flush(&mut self, queue: &Locked<'_>, trigger: Trigger) -> Option<Duration> {
        let pause = self.burst.hold(queue, trigger);
        if pause.is_none() {
            self.send_now(queue, trigger);
            self.burst.note_sent(trigger);
        }
        pause
    }

    fn send_now(&mut self, queue: &Locked<'_>, trigger: Trigger) {
        let (qp, now) = (queue.qp, Instant::now());
        if trigger != Trigger::Link {
            self.ack_delay.note_post(now);
        }
        let hazard = qp.process.own_hazard(0);
        let (outcome, endpoint) = (self.transmit(queue, now), &self.path.endpoint);
        drop(hazard);
        if matches!(&self.machines, Machines::Reliable { responder, .. } if responder.ack_need() == AckNeed::None) {
            owed_ack(qp).clear();
        }
        let mut deadline = match &self.machines {
            Machines::Reliable { requester: Some(requester), .. } => requester.poll_timeout(),
            _ => None,
        };
        match outcome {
            Ok(Some(Hold::UntilPoll)) if !std::mem::replace(&mut self.owes_ack, true) => endpoint.delay_ack(qp.qpn),
            Ok(Some(Hold::Until(due))) => deadline = Some(due.min(deadline.unwrap_or(due))),
            Ok(_) => {}
            Err(reason) => qp.responder().refuse(self.route.peer, reason),
        }
        if let Some(deadline) = deadline {
            endpoint.call_at(deadline, (!std::mem::replace(&mut self.is_timed, true)).then_some(qp.qpn));
        }
        if trigger != Trigger::Link {
            endpoint.poll_owner.note_activity();
        }
    }

    /// Sends all that may go now. Returns how long an ACK waits for a reply to carry it, if one does.
    fn transmit(&mut self, &Locked { qp, backlog, .. }: &Locked<'_>, now: Instant) -> Result<Option<Hold>, NakReason> {
        let Machines::Reliable { requester, responder } = &mut self.machines else { return Ok(None) };
        count_recoveries(qp, requester);
        let mut batch = Batch::new(&self.path);
        let mut refused = None;
        while let Some(srq) = responder.response_srq() {
            let mut target = Self::target(qp, &mut self.receiving, self.route.peer, srq);
            match responder.poll_response(RUN, &mut target) {
                Ok(None) => break,
                Ok(Some(response @ rc::Response { run, source, .. })) => {
                    let fill = |packet: u32, payload: &mut [u8]| match payload {
                        [] => Ok(()),
                        _ => target.local.read(source.plus(packet * run.payload), payload),
                    };
                    let pushed = (0..run.packets).try_for_each(|packet| {
                        batch.push(&run.header(packet), run.payload as usize, |payload| fill(packet, payload))
                    });
                    if let Err(refusal) = pushed
                        && responder.withdraw_response(&response).is_err()
                    {
                        (refused, self.has_refused) = (Some(refusal), true);
                    }
                }
                Err(violation) => (refused, self.has_refused) = (Some(target.explain(violation)), true),
            }
        }
        let outlet = &self.path.outlet;
        requester.iter_mut().for_each(|requester| outlet.budget.lock().allow(now, &mut self.share, requester));
        while let Some(requester) = requester.as_mut()
            && let Some((request, run)) = requester.poll_run(now, RUN)
        {
            let queued: &Queued = &backlog[(request.0 - self.front.0) as usize];
            let local = if run.payload == 0 { Ok(Gather::default()) } else { queued.gather(qp) };
            match local.and_then(|local| push_run(qp, &mut batch, &local, &run)) {
                Ok(()) => {}
                Err(failure) if request == self.front => {
                    requester.fail(request, rc::Failure::Local(self.local_failure.insert(failure).status()))
                }
                // Its packets count as lost. It fails when they are due again, after those before it have had their turn.
                Err(_) => break,
            }
        }
        if requester
            .as_ref()
            .is_some_and(|requester| outlet.budget.lock().settle(now, &mut self.share, requester, qp.qpn))
        {
            self.path.endpoint.note_crowded(outlet);
        }
        let alone = batch.is_empty();
        let hold = self.ack_delay.decide(alone && responder.ack_need() == AckNeed::Asked, now);
        let sends_ack = match responder.ack_need() {
            AckNeed::None => false,
            AckNeed::Optional => !alone,
            AckNeed::Asked | AckNeed::Urgent => hold.is_none(),
        };
        if let Some(ack) = sends_ack.then(|| responder.poll_ack()).flatten() {
            let Ok(()) = batch.push::<Infallible>(&ack, 0, |_| Ok(()));
            if alone {
                self.ack_delay.note_sent_alone(now);
            }
        }
        refused.map_or(Ok(hold), Err)
    }

    #[inline]
    pub fn poll(&mut self, queue: &Locked<'_>) -> Option<Event> {
        let Machines::Reliable { requester: Some(requester), .. } = &mut self.machines else { return None };
        let completion = requester.poll_completion()?;
        (self.front.0, self.pending) = (self.front.0 + 1, self.pending - 1);
        let (peer, peer_expects) = (self.route.peer, self.peer_expects.take());
        let Err(failure) = completion.result else {
            queue.qp.count_on_wire(queue.backlog[0].payload().length());
            return Some(Event::Succeeded);
        };
        let far_end = FarEnd::of(&self.path, peer);
        Some(Event::Failed(match (failure, self.local_failure) {
            (rc::Failure::Flushed, _) | (rc::Failure::Local(_), None) => return Some(Event::Flushed),
            (rc::Failure::Local(_), Some(failure)) => failure,
            (rc::Failure::RnrRetryExceeded { retries }, _) => Failure::NoReceive(far_end.party(), retries),
            (rc::Failure::RetryExceeded { .. }, _) => {
                Failure::NoAnswer(peer, far_end.silence(queue, self.pending + 1, requester, peer_expects))
            }
            (other, _) => far_end.refusal(other.status()),
        }))
    }

    /// Why its oldest request makes no progress, if it makes none.
    pub fn describe_wait(&self, queue: &Locked<'_>) -> Option<String> {
        let Machines::Reliable { requester: Some(requester), .. } = &self.machines else { return None };
        let reason = match requester.stall(Instant::now())? {
            rc::Stall::NoReceive => NoResponse::NoReceive,
            rc::Stall::Stopped => NoResponse::StoppedOnItsHost,
            rc::Stall::NoAnswer => {
                FarEnd::of(&self.path, self.route.peer).silence(queue, self.pending, requester, self.peer_expects)
            }
        };
        Some(format!("QP {} {reason}", self.route.peer))
    }

    /// For a queue pair that fails or is reset: acknowledges what it has taken, and gives up what is under way.
    pub fn abandon(&mut self, qp: &QpInfo) {
        if let Machines::Reliable { requester, responder } = &mut self.machines {
            count_recoveries(qp, requester);
            (*requester, self.pending) = (None, 0);
            if let Some(ack) = responder.poll_ack() {
                let Ok(()) = Batch::new(&self.path).push::<Infallible>(&ack, 0, |_| Ok(()));
            }
        }
        owed_ack(qp).disconnect();
        self.path.outlet.budget.lock().leave(&mut self.share);
        self.path.endpoint.poll_owner.note_activity();
        qp.local_responder(0, &mut self.receiving.claimed).abandon_receive();
    }
}
