//! A connected queue pair's half of the wire. Its requests stay in the send queue's backlog until they are acknowledged.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use proto::message::{Route, Run};
use proto::rc::{self, AckNeed, Delivery, RequestId, Requester, RequesterConfig, Responder, ResponderConfig};
use proto::uc;
use sys::udp::MAX_RUN_DATAGRAMS;
use sys::{Direction, Span};
use wire::roce::{Kind, Nak, Packet, Service, Syndrome};
use wire::{Psn, Qpn, WcStatus};

use super::batch::{Batch, Path};
use super::far_end::FarEnd;
use super::{Discard, Endpoint, Incoming};
use crate::link::recipient::{Claimed, Recipient};
use crate::link::target::{self, Target};
use crate::memory::Gather;
use crate::qp::Queued;
use crate::{Attributes, Failure, QpState, QueuePair, Refusal, Result, Silence, Transport};

const RUN: u32 = MAX_RUN_DATAGRAMS as u32;
/// A program that posts this soon after a message has arrived is taken to be answering it.
const PROMPT_REPLY: Duration = Duration::from_micros(50);

/// What ends a connection from this side.
pub enum Trouble {
    Refused(Refusal),
    Dropped(Discard),
}

pub struct Connection {
    pub endpoint: &'static Endpoint,
    path: Path,
    route: Route,
    machines: Machines,
    claimed: Option<Claimed>,
    /// The backlog's first request, and how many from there the requester has.
    front: RequestId,
    pub submitted: usize,
    /// The detail of a failure that the requester knows only by its status.
    local_failure: Option<Failure>,
    /// The PSN that the peer last said it expects, since the last completion.
    peer_expects: Option<Psn>,
    /// The responder has refused a request, and repeats its NAK though the queue pair is in the error state.
    has_refused: bool,
    /// The program answers messages at once, so their ACKs wait to share its system call.
    answers_promptly: bool,
    acknowledged_at: Option<Instant>,
    /// The endpoint has it on its list of timers, or of ACKs that wait.
    pub is_timed: bool,
    pub owes_ack: bool,
}

#[expect(clippy::large_enum_variant, reason = "the connection is boxed, and nearly always reliable")]
enum Machines {
    Reliable { requester: Option<Requester>, responder: Responder },
    Unreliable { sender: Option<uc::Sender>, receiver: uc::Receiver },
}

/// Adds a run of a request's packets, with its bytes.
fn gather(qp: &QueuePair, batch: &mut Batch<'_>, queued: &Queued, run: &Run) -> Result<(), Failure> {
    let mut local = Gather::default();
    if run.payload != 0 {
        local.of_request(qp, &queued.request.operation, queued.payload())?;
    }
    (0..run.packets).try_for_each(|packet| {
        let offset = run.offset + packet * run.payload;
        batch.push(&run.header(packet), run.payload as usize, |payload| {
            local.copy_part(qp.device, offset, Direction::FromPeer, Span::sink(payload))
        })
    })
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
    pub fn open(endpoint: &'static Endpoint, qp: &QueuePair, attributes: &Attributes) -> Result<Self> {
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
        Ok(Self {
            endpoint,
            path: endpoint.path(&attributes.address, attributes.peer, Some(qp.qpn))?,
            route,
            machines,
            claimed: None,
            front: RequestId(0),
            submitted: 0,
            local_failure: None,
            peer_expects: None,
            has_refused: false,
            answers_promptly: false,
            acknowledged_at: None,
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
        let (route, restarts) = (self.route, attributes.state == QpState::Rts && self.submitted == 0);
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

    /// Hands over the next request. Returns its PSNs, and whether it is already complete, as an unreliable one is.
    pub fn submit(&mut self, qp: &QueuePair, queued: &Queued, length: u32) -> Result<(u32, bool), Failure> {
        let work = target::work(&queued.request, length, qp.options.signal_all);
        match &mut self.machines {
            Machines::Reliable { requester: Some(requester), .. } => {
                requester.post(work);
                self.submitted += 1;
            }
            Machines::Unreliable { sender: Some(sender), .. } => {
                let mut batch = Batch::new(&self.path);
                loop {
                    let run = sender.next_run(&work, RUN).ok_or(Failure::NotOnTheWire)?;
                    gather(qp, &mut batch, queued, &run)?;
                    if run.ends_message() {
                        break;
                    }
                }
            }
            _ => return Err(Failure::NotOnTheWire),
        }
        Ok((work.packets(self.route.mtu), self.route.service == Service::Uc))
    }

    fn target<'a>(qp: &'a QueuePair, claimed: &'a mut Option<Claimed>, peer: Qpn, srq: u32) -> Target<'a> {
        Target { recipient: Recipient { qp, srq, claimed }, peer, refusal: None }
    }

    #[inline]
    pub fn handle(
        &mut self,
        qp: &QueuePair,
        backlog: &VecDeque<Queued>,
        incoming: &Incoming<'_>,
        failed: bool,
        now: Instant,
    ) -> Result<(), Trouble> {
        let packet = &incoming.packet;
        if incoming.from != self.path.to.ip() {
            return Err(Trouble::Dropped(Discard::Stranger(self.path.to.ip())));
        } else if packet.header.service != self.route.service {
            return Err(Trouble::Dropped(Discard::Service));
        } else if packet.header.opcode.kind().is_response() {
            self.handle_response(qp, backlog, packet, now);
            return Ok(());
        } else if failed && !self.has_refused || qp.transport == Transport::XrcSend {
            return Ok(());
        }
        let mut target = Self::target(qp, &mut self.claimed, self.route.peer, packet.header.srq.get());
        match &mut self.machines {
            Machines::Reliable { responder, .. } => {
                responder.handle_request(packet, &mut target).map_err(|violation| {
                    self.has_refused = true;
                    Trouble::Refused(target.explain(violation))
                })
            }
            Machines::Unreliable { receiver, .. } => match receiver.handle_packet(packet, &mut target) {
                Err(uc::Dropped::Violation(violation)) => Err(match target.explain(violation) {
                    refusal if refusal.receive_status().is_some() => Trouble::Refused(refusal),
                    refusal => Trouble::Dropped(Discard::Refused(refusal)),
                }),
                Err(uc::Dropped::NoReceive) => Err(Trouble::Dropped(Discard::NoReceive)),
                _ => Ok(()),
            },
        }
    }

    #[inline]
    fn handle_response(&mut self, qp: &QueuePair, backlog: &VecDeque<Queued>, packet: &Packet<'_>, now: Instant) {
        let Machines::Reliable { requester: Some(requester), .. } = &mut self.machines else { return };
        match (packet.header.opcode.kind(), packet.header.aeth.syndrome()) {
            (Kind::Ack, Syndrome::Ack) => self.peer_expects = Some(packet.header.psn.plus(1)),
            (Kind::Ack, Syndrome::Nak(Nak::Sequence)) => self.peer_expects = Some(packet.header.psn),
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
        let (queued, mut local) = (&backlog[(request.0 - self.front.0) as usize], Gather::default());
        let placed = local
            .of_request(qp, &queued.request.operation, queued.payload())
            .and_then(|()| local.copy_part(qp.device, offset, Direction::ToPeer, Span::source(bytes)));
        if let Err(failure) = placed {
            requester.fail(request, rc::Failure::Local(self.local_failure.insert(failure).status()));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.machines {
            Machines::Reliable { requester, .. } => requester.as_ref()?.poll_timeout(),
            Machines::Unreliable { .. } => None,
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if let Machines::Reliable { requester: Some(requester), .. } = &mut self.machines {
            requester.handle_timeout(now);
        }
    }

    pub fn note_post(&mut self, now: Instant) {
        self.answers_promptly |= self.acknowledged_at.take().is_some_and(|then| now - then < PROMPT_REPLY);
    }

    /// Sends all that may go now. Returns whether an ACK was kept back for a reply to carry, which needs `may_keep_ack`.
    pub fn transmit(
        &mut self,
        qp: &QueuePair,
        backlog: &VecDeque<Queued>,
        may_keep_ack: bool,
        now: Instant,
    ) -> Result<bool, Refusal> {
        let Machines::Reliable { requester, responder } = &mut self.machines else { return Ok(false) };
        let mut batch = Batch::new(&self.path);
        let mut refused = None;
        while let Some(srq) = responder.response_srq() {
            let mut target = Self::target(qp, &mut self.claimed, self.route.peer, srq);
            match responder.poll_response(RUN, &mut target) {
                Ok(None) => break,
                Ok(Some(response @ rc::Response { run, source, .. })) => {
                    let fill = |packet: u32, payload: &mut [u8]| match payload {
                        [] => Ok(()),
                        _ => target.recipient.read(target::remote(source.plus(packet * run.payload)), payload),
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
        while let Some(requester) = requester.as_mut()
            && let Some((request, run)) = requester.poll_run(now, RUN)
        {
            match gather(qp, &mut batch, &backlog[(request.0 - self.front.0) as usize], &run) {
                Ok(()) => {}
                Err(failure) if request == self.front => {
                    requester.fail(request, rc::Failure::Local(self.local_failure.insert(failure).status()))
                }
                // Its packets count as lost. It fails when they are due again, after those before it have had their turn.
                Err(_) => break,
            }
        }
        let alone = batch.is_empty();
        let sends_ack = match responder.ack_need() {
            AckNeed::None => false,
            AckNeed::Optional => !alone,
            AckNeed::Asked if alone && may_keep_ack && self.answers_promptly => return refused.map_or(Ok(true), Err),
            AckNeed::Asked | AckNeed::Urgent => true,
        };
        if let Some(ack) = sends_ack.then(|| responder.poll_ack()).flatten() {
            let Ok(()) = batch.push::<Infallible>(&ack, 0, |_| Ok(()));
            if alone {
                (self.answers_promptly, self.acknowledged_at) = (false, Some(now));
            }
        }
        refused.map_or(Ok(false), Err)
    }

    /// How the backlog's first request ended, if it has. `Err(None)` is a flush.
    pub fn poll_completion(&mut self, first_psn: impl FnOnce() -> Psn) -> Option<Result<(), Option<Failure>>> {
        let Machines::Reliable { requester: Some(requester), .. } = &mut self.machines else { return None };
        let completion = requester.poll_completion()?;
        (self.front.0, self.submitted) = (self.front.0 + 1, self.submitted - 1);
        let (peer, peer_expects) = (self.route.peer, self.peer_expects.take());
        Some(completion.result.map_err(|failure| match failure {
            rc::Failure::Flushed => None,
            rc::Failure::Local(_) => self.local_failure,
            rc::Failure::RnrRetryExceeded { retries } => {
                Some(Failure::NoReceive(FarEnd::of(&self.path, peer).party(), retries))
            }
            rc::Failure::RetryExceeded { .. } => {
                let never_met = peer_expects.filter(|&expected| !requester.has_sent(expected));
                let silence = never_met.map(|expected| Silence::Psn { sent: first_psn(), expected });
                Some(Failure::NoAnswer(peer, silence.unwrap_or_else(|| FarEnd::of(&self.path, peer).silence())))
            }
            other => Some(FarEnd::of(&self.path, peer).refusal(other.status())),
        }))
    }

    /// For a queue pair that fails or is reset: acknowledges what it has taken, and gives up what is under way.
    pub fn abandon(&mut self, qp: &QueuePair) {
        if let Machines::Reliable { requester, responder } = &mut self.machines {
            (*requester, self.submitted) = (None, 0);
            if let Some(ack) = responder.poll_ack() {
                let Ok(()) = Batch::new(&self.path).push::<Infallible>(&ack, 0, |_| Ok(()));
            }
        }
        Recipient { qp, srq: 0, claimed: &mut self.claimed }.spoil(WcStatus::Flushed);
    }
}
