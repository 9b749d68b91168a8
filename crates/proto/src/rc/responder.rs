//! The responder: executes each request once and in order, and says what to answer.

use std::collections::VecDeque;

use verbs::{Access, Atomic, Remote};
use wire::Psn;
use wire::roce::{Aeth, Header, Kind, Nak, Opcode, Packet, Syndrome, Trailer};

use super::{first_sequence, unwrap_psn};
use crate::message::{Assembly, NakReason, NotAccepted, Route, Run, Target, Violation, flush_of};

const MAX_MESSAGE_BYTES: u32 = 1 << 31;

/// The queue pair's attributes, under their names in verbs.
#[derive(Clone, Copy, Debug)]
pub struct ResponderConfig {
    pub route: Route,
    pub rq_psn: Psn,
    pub min_rnr_timer: u8,
    pub max_dest_rd_atomic: u8,
}

/// How much the peer needs what [`Responder::poll_ack`] would give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AckNeed {
    None,
    /// The peer has not set AckReq. An ACK that is sent along with other packets saves it a probe.
    Optional,
    /// The peer has set AckReq. The ACK may wait some microseconds, to share a system call with the program's reply.
    Asked,
    /// A NAK is due, and the peer can make no progress until it arrives.
    Urgent,
}

/// Packets that answer a read, an atomic or a flush.
#[derive(Clone, Copy, Debug)]
pub struct Response {
    pub run: Run,
    /// Where the run's first payload byte is, and the rest follow. The target has just checked that range.
    pub source: Remote,
    /// The request had been answered in full before.
    is_repeat: bool,
}

/// A request that is remembered, so that a duplicate is answered without being executed.
#[derive(Debug)]
struct Resource {
    first: u64,
    end: u64,
    /// The request being answered, the original or a duplicate, covers `start..stop`; `next` is yet to go.
    start: u64,
    next: u64,
    stop: u64,
    answered: bool,
    msn: u32,
    srq: u32,
    /// Anything but a read has no length.
    remote: Remote,
    length: u32,
    original: Option<u64>,
}

/// After a batch of packets, drain [`Self::poll_response`], then call [`Self::poll_ack`] as [`Self::ack_need`] suggests.
#[derive(Debug)]
pub struct Responder {
    config: ResponderConfig,
    expected: u64,
    msn: u32,
    assembly: Assembly,
    resources: VecDeque<Resource>,
    need: AckNeed,
    syndrome: Syndrome,
    /// The packet that caused the last NAK, since the last progress. Packets after it are dropped without another NAK.
    nak_trigger: Option<u64>,
    failure: Option<Violation>,
}

impl Responder {
    pub fn new(config: ResponderConfig) -> Self {
        Self {
            config,
            expected: first_sequence(config.rq_psn),
            msn: 0,
            assembly: Assembly::default(),
            resources: VecDeque::new(),
            need: AckNeed::None,
            syndrome: Syndrome::Ack,
            nak_trigger: None,
            failure: None,
        }
    }

    pub fn set_min_rnr_timer(&mut self, code: u8) {
        self.config.min_rnr_timer = code;
    }

    /// Takes a packet from the peer's requester.
    ///
    /// An error comes once, and puts the queue pair in the error state. Nothing more is executed, but keep passing
    /// packets and sending answers: the peer learns the cause from a NAK, which may have to be repeated.
    pub fn handle_request(&mut self, packet: &Packet, target: &mut impl Target) -> Result<(), Violation> {
        let header = &packet.header;
        if header.service != self.config.route.service || header.opcode.kind().is_response() {
            return Ok(());
        }
        let sequence = unwrap_psn(header.psn, self.expected);
        if sequence < self.expected {
            self.handle_duplicate(sequence, header);
        } else if let Some(violation) = self.failure {
            self.refuse(violation);
        } else if sequence > self.expected {
            // Requests arrive in PSN order. If the PSN steps back, the peer has retransmitted and the first packet was
            // lost again, so send another NAK.
            if self.nak_trigger.is_none_or(|earlier| sequence <= earlier) {
                self.nak(sequence, Syndrome::Nak(Nak::Sequence));
            }
        } else {
            match self.execute(packet, target) {
                Ok(()) => {}
                Err(NotAccepted::NoReceive) => self.nak(sequence, Syndrome::Rnr(self.config.min_rnr_timer)),
                Err(NotAccepted::Violation(violation)) => return Err(self.refuse(violation)),
            }
        }
        Ok(())
    }

    /// XRC: the shared receive queue whose target the next [`Self::poll_response`] needs.
    pub fn response_srq(&self) -> Option<u32> {
        self.resources.iter().find(|resource| resource.next < resource.stop).map(|resource| resource.srq)
    }

    /// The next responses, `limit` packets at most but one at least. An error is as in [`Self::handle_request`].
    pub fn poll_response(&mut self, limit: u32, target: &mut impl Target) -> Result<Option<Response>, Violation> {
        let Some(at) = self.resources.iter().position(|resource| resource.next < resource.stop) else {
            return Ok(None);
        };
        let (resource, route) = (&mut self.resources[at], self.config.route);
        let mtu = route.mtu.bytes();
        let skipped = (resource.start - resource.first) as u32 * mtu;
        let length = (resource.length - skipped).min((resource.stop - resource.start) as u32 * mtu);
        let kind = if resource.original.is_some() { Kind::AtomicAck } else { Kind::ReadResponse };
        let index = (resource.next - resource.start) as u32;
        let mut run = Run::cut(route, kind, Trailer::None, length, index, resource.next, limit);
        let header = run.first_header_mut();
        (header.aeth, header.original) =
            (Aeth::new(Syndrome::Ack, resource.msn), resource.original.unwrap_or(0).into());

        let source = resource.remote.plus(skipped + run.offset);
        if run.payload > 0
            && let Err(reason) = target.check(Access::REMOTE_READ, source, run.packets * run.payload)
        {
            // A late duplicate may name memory that the program has rightly deregistered since.
            if resource.answered {
                resource.next = resource.stop;
                return self.poll_response(limit, target);
            }
            self.expected = resource.next;
            self.resources.truncate(at);
            return Err(self.refuse(reason.into()));
        }
        let is_repeat = resource.answered;
        resource.next += u64::from(run.packets);
        resource.answered |= resource.next == resource.end;
        Ok(Some(Response { run, source, is_repeat }))
    }

    /// Call this if the payload of the latest response could not be read. The request is then answered with a NAK from
    /// that response on, and the error is as in [`Self::handle_request`]. The response to a late duplicate is only
    /// dropped, because the program may have deregistered that memory since.
    pub fn withdraw_response(&mut self, response: &Response) -> Result<(), Violation> {
        let first = unwrap_psn(response.run.psn(), self.expected);
        if response.is_repeat {
            let repeated = self.resources.iter_mut().find(|resource| (resource.first..resource.end).contains(&first));
            repeated.into_iter().for_each(|resource| resource.next = resource.stop);
            return Ok(());
        }
        self.expected = first;
        self.resources.retain(|resource| resource.end <= first);
        Err(self.refuse(NakReason::Access.into()))
    }

    pub fn expected_psn(&self) -> Psn {
        Psn::new(self.expected as u32)
    }

    /// How many messages it has executed.
    pub fn msn(&self) -> u32 {
        self.msn
    }

    pub fn ack_need(&self) -> AckNeed {
        self.need
    }

    /// One ACK or NAK for everything so far. `None` also while responses wait, which it must not overtake.
    pub fn poll_ack(&mut self) -> Option<Header> {
        if self.need == AckNeed::None || self.response_srq().is_some() {
            return None;
        }
        self.need = AckNeed::None;
        let syndrome = std::mem::replace(&mut self.syndrome, Syndrome::Ack);
        let sequence = self.expected - u64::from(syndrome == Syndrome::Ack);
        Some(Header { aeth: Aeth::new(syndrome, self.msn), ..self.config.route.header(Opcode::Ack, sequence) })
    }

    fn nak(&mut self, trigger: u64, syndrome: Syndrome) {
        (self.need, self.syndrome, self.nak_trigger) = (AckNeed::Urgent, syndrome, Some(trigger));
    }

    fn refuse(&mut self, violation: Violation) -> Violation {
        self.failure = Some(violation);
        self.nak(self.expected, Syndrome::Nak(violation.nak()));
        violation
    }

    fn execute(&mut self, packet: &Packet, target: &mut impl Target) -> Result<(), NotAccepted> {
        let header = &packet.header;
        if matches!(header.opcode.kind(), Kind::Send | Kind::Write) {
            self.assembly.take(self.config.route.mtu, packet, target)?;
            self.expected += 1;
            self.msn = self.msn.wrapping_add(header.opcode.position().is_last().into());
            let need = if header.ack_request { AckNeed::Asked } else { AckNeed::Optional };
            self.need = self.need.max(need).min(AckNeed::Asked);
        } else {
            self.execute_remembered(packet, target)?;
            // The response acknowledges everything before it.
            self.need = AckNeed::None;
        }
        (self.syndrome, self.nak_trigger) = (Syndrome::Ack, None);
        Ok(())
    }

    fn execute_remembered(&mut self, packet: &Packet, target: &mut impl Target) -> Result<(), Violation> {
        let Packet { header, payload } = packet;
        if self.assembly.is_midway() {
            return Err(Violation::OpcodeSequence(header.opcode));
        }
        let most = self.config.max_dest_rd_atomic;
        if self.resources.len() >= most.into() {
            self.resources.front().filter(|oldest| oldest.answered).ok_or(Violation::TooManyReads(most))?;
            self.resources.pop_front();
        }
        let (remote, mut length, mut original) = (header.reth.remote(), 0, None);
        match header.opcode.kind() {
            Kind::Read => {
                length = header.reth.length.get();
                if length > MAX_MESSAGE_BYTES {
                    return Err(Violation::PayloadLength(length as usize));
                }
                target.check(Access::REMOTE_READ, remote, length)?;
            }
            Kind::Flush => {
                let (length, placement) = flush_of(header);
                target.flush(remote, length, placement)?;
            }
            Kind::AtomicWrite => {
                let bytes = (*payload).try_into().map_err(|_| Violation::PayloadLength(payload.len()))?;
                target.atomic_write(remote, bytes)?;
            }
            kind => {
                let (eth, operand) = (header.atomic, header.atomic.swap_or_add.get());
                let atomic = match kind {
                    Kind::FetchAdd => Atomic::FetchAdd(operand),
                    _ => Atomic::CompareSwap { compare: eth.compare.get(), swap: operand },
                };
                let remote = Remote { rkey: wire::Rkey(eth.rkey.get()), address: eth.address.get() };
                original = Some(target.atomic(remote, atomic)?);
            }
        }
        let (first, end) = (self.expected, self.expected + u64::from(self.config.route.mtu.packets(length)));
        (self.expected, self.msn) = (end, self.msn.wrapping_add(1));
        self.resources.push_back(Resource {
            first,
            end,
            start: first,
            next: first,
            stop: end,
            answered: false,
            msn: self.msn,
            srq: header.srq.get(),
            remote,
            length,
            original,
        });
        Ok(())
    }

    fn handle_duplicate(&mut self, sequence: u64, header: &Header) {
        if matches!(header.opcode.kind(), Kind::Send | Kind::Write) {
            self.need = self.need.max(AckNeed::Asked);
        } else if let Some(resource) =
            self.resources.iter_mut().find(|known| (known.first..known.end).contains(&sequence))
        {
            // The bytes come from the remembered range, whatever address the duplicate names.
            let packets = self.config.route.mtu.packets(header.reth.length.get());
            (resource.start, resource.next) = (sequence, sequence);
            resource.stop =
                if resource.answered { resource.end.min(sequence + u64::from(packets)) } else { resource.end };
        }
    }
}
