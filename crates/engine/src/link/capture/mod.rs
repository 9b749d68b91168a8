//! The wrapper for `--capture`, which records a request between queue pairs of one host as the RoCE packets that would
//! have carried it. `packets` records those that RoCE really sends.
//!
//! The target takes no part in a request, so the initiator writes to the target's file as well as to its own.

pub(super) mod packets;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use proto::message::Route;
use proto::message::transcript::{self, PacketInfo};
use shm::process_of;
use verbs::{Attributes, Destination, Failure, Payload, Reach, SendRequest};
use wire::roce::{Opcode, Syndrome};
use wire::{Gid, Psn};

use super::roce::{datagram_header, service_of};
use super::target::work;
use super::{Attempt, Blocked, Event, Link, Locked, QpInfo, Status, multicast};
use crate::capture::report_once;

/// A request is written once, however often it has to be tried.
pub struct Capture {
    pub inner: Link,
    has_request: bool,
    has_rnr_nak: bool,
    answered: u32,
    /// Of the request that is pending. While any process records, there is at most one.
    psn: Psn,
}

pub(super) fn wrap(inner: Link) -> Link {
    Link::Capture(Box::new(Capture { inner, has_request: false, has_rnr_nak: false, answered: 0, psn: Psn::new(0) }))
}

/// A request as it was before the link took it.
struct Exchange<'a> {
    qp: &'a QpInfo,
    attributes: Attributes,
    request: &'a SendRequest,
    payload: Payload<'a>,
    /// A datagram to a group also leaves by RoCE.
    has_wire: bool,
}

struct Files {
    files: Vec<Arc<agent::Capture>>,
    ends: (Gid, Gid),
}

impl Exchange<'_> {
    fn files(&self) -> Option<Files> {
        let (process, (address, qpn)) = (
            &self.qp.process,
            match self.request.destination {
                Destination::Datagram { address, qpn, .. } => (address, qpn),
                _ => (self.attributes.address, self.attributes.peer),
            },
        );
        let mut to = address.attributes.destination;
        let mut parties = match address.reach {
            Reach::ThisHost if !process.settings.always_wire => Vec::from_iter(process.peer(process_of(qpn))),
            Reach::Multicast => multicast::listeners(process),
            _ => return None,
        };
        if address.reach == Reach::Multicast {
            parties.retain(|peer| peer.arena.members(to).next().is_some());
        } else if let Some(port) = (address.lid != 0).then(|| process.address_of_qp(qpn)).flatten() {
            to = port.gid();
        }
        let mut files: Vec<_> = parties.iter().chain([&process.own]).filter_map(|peer| peer.capture.clone()).collect();
        files.sort_by_key(|file| file.identity);
        files.dedup_by_key(|file| file.identity);
        // The wire's copy of a group's datagram is in our own file already.
        let is_own =
            |file: &Arc<agent::Capture>| process.own.capture.as_ref().is_some_and(|own| Arc::ptr_eq(own, file));
        files.retain(|file| !(address.reach == Reach::Multicast && self.has_wire && is_own(file)));
        (!files.is_empty()).then_some(Files { files, ends: (address.source, to) })
    }

    /// Writes the request or, given a syndrome and a count of messages, its answer.
    fn write(&self, answer: Option<(Syndrome, u32)>) -> Option<()> {
        let (Self { qp, attributes, request, payload, .. }, Files { files, ends: (from, to) }) = (self, self.files()?);
        let _hazard = qp.process.own_hazard(0);
        let local = qp.gather(&request.operation, *payload).ok()?;
        let bytes = |offset, length| local.to_vec(&qp.process, offset, length).ok();
        let record = |ends, PacketInfo { mut header, offset, length }| {
            if header.opcode == Opcode::AtomicAck {
                header.original = u64::from_ne_bytes(bytes(0, 8)?.try_into().ok()?).into();
            }
            let payload = bytes(offset, length)?;
            files.iter().for_each(|file| report_once(file.record_as_roce(ends, &header, &payload)));
            Some(())
        };
        let route = Route { service: service_of(qp.transport), peer: attributes.peer, mtu: attributes.mtu };
        let (work, psn) = (work(qp, request, local.length), attributes.send_psn);
        match (request.destination, answer) {
            (Destination::Datagram { qpn, qkey, .. }, _) => {
                let header = datagram_header(qp, request, (qpn, qkey), attributes);
                record((from, to), PacketInfo { header, offset: 0, length: local.length })
            }
            (_, None) => transcript::request(route, work, psn).try_for_each(|packet| record((from, to), packet)),
            (_, Some((syndrome, msn))) => transcript::answer(Route { peer: qp.qpn, ..route }, work, psn, syndrome, msn)
                .try_for_each(|packet| record((to, from), packet)),
        }
    }
}

impl Capture {
    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        if !queue.qp.process.is_recording.load(Relaxed) && self.inner.pending() != 0 {
            return self.inner.submit(queue, request, payload, attempt);
        } else if self.inner.pending() != 0 {
            return Ok(Status::Blocked(Blocked::Fenced));
        }
        self.psn = queue.attributes.send_psn;
        let (qp, has_wire) = (queue.qp, matches!(&self.inner, Link::Datagram(link) if link.endpoint.is_some()));
        let exchange = Exchange { qp, attributes: *queue.attributes, request, payload, has_wire };
        // The request goes first, or the peer's reply could be on record before it.
        self.write_request(&exchange);
        let outcome = self.inner.submit(queue, request, payload, attempt);
        // This request may be what made the process meet one that records.
        self.write_request(&exchange);
        self.write_answer(&exchange, outcome);
        outcome
    }

    pub fn poll(&mut self, queue: &mut Locked<'_>) -> Option<Event> {
        let event = self.inner.poll(queue)?;
        if !queue.qp.process.is_recording.load(Relaxed) {
            return Some(event);
        }
        let (first, attributes) = (&queue.backlog[0], Attributes { send_psn: self.psn, ..*queue.attributes });
        let exchange =
            Exchange { qp: queue.qp, attributes, request: &first.request, payload: first.payload(), has_wire: false };
        self.write_answer(
            &exchange,
            if let Event::Failed(failure) = event { Err(failure) } else { Ok(Status::Done(0)) },
        );
        Some(event)
    }

    fn write_answer(&mut self, exchange: &Exchange<'_>, outcome: Result<Status, Failure>) {
        let syndrome = match outcome {
            Ok(Status::Done(_)) => Some(Syndrome::Ack),
            Ok(Status::Blocked(Blocked::NoReceive { timer, .. })) => {
                (!std::mem::replace(&mut self.has_rnr_nak, true)).then_some(Syndrome::Rnr(timer))
            }
            Err(Failure::Refused(_, reason)) => Some(Syndrome::Nak(reason.nak())),
            _ => None,
        };
        if !matches!(outcome, Ok(Status::Blocked(_) | Status::Pending)) {
            (self.has_request, self.has_rnr_nak) = (false, false);
            self.answered = self.answered.wrapping_add(outcome.is_ok().into());
        }
        if let Some(syndrome) =
            syndrome.filter(|_| exchange.qp.transport.is_reliable() && exchange.qp.process.is_recording.load(Relaxed))
        {
            exchange.write(Some((syndrome, self.answered)));
        }
    }

    #[inline]
    fn write_request(&mut self, exchange: &Exchange<'_>) {
        let process = &exchange.qp.process;
        if process.is_recording.load(Relaxed) && !exchange.qp.is_port_down() && !self.has_request {
            self.has_request = true;
            exchange.write(None);
        }
    }
}
