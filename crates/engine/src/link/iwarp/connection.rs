//! A queue pair's TCP connection. Its requests stay in the send queue's backlog until they complete.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use proto::iwarp::{Deframer, Fault, Negotiated, Outgoing, Source, Stream};
use proto::message::Violation;
use rustix::io::Errno;
use shm::rkey_of;
use sys::tcp::Socket;
use sys::{Direction, Span};
use verbs::{Access, Failure, NakReason, Operation, Payload, Remote, SendRequest, Sge};
use wire::Qpn;
use wire::iwarp::{Cause, Header, Message, Terminate};

use super::Endpoint;
use super::host::{Host, cause_of};
use super::outbox::{Batch, Outbox};
use crate::fifo::Fifo;
use crate::link::burst::Burst;
use crate::link::target::{self, Target};
use crate::link::{Event, Locked, Owner, QpInfo, Queued, Status, Trigger};
use crate::report::report;
use crate::responder::Claimed;

/// A shorter payload costs less to copy than to list.
const BORROWED_BYTES: u32 = 2048;
/// After this many, other connections and this one's input get a turn.
const BATCHES_PER_TURN: usize = 16;

/// A connection whose handshake is done.
#[derive(Clone)]
pub struct Handover {
    /// Names it to the endpoint.
    pub token: u64,
    /// Tells the id that made it.
    pub on_close: Arc<dyn Fn() + Send + Sync>,
    pub socket: Arc<Socket>,
    pub peer: SocketAddr,
    pub negotiated: Negotiated,
}

/// What ends a connection, other than its own program.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum CloseReason {
    #[error("the peer closed it")]
    Closed,
    #[error("the peer closed it in the middle of an FPDU")]
    Truncated,
    #[error("TCP lost it: {}", io::Error::from(*.0))]
    Lost(Errno),
    #[error("the peer broke the protocol: {0}")]
    Protocol(Cause),
    #[error("the peer terminated it: {0}")]
    Terminated(Cause),
    #[error("it refused a request: {0}")]
    Refused(NakReason),
    /// Of the oldest read or atomic.
    #[error("{0}")]
    Failed(Failure),
}

struct Ending {
    reason: CloseReason,
    /// The segment at fault, and its payload's length.
    segment_at_fault: Option<Box<(Header, usize)>>,
}

impl From<CloseReason> for Ending {
    fn from(reason: CloseReason) -> Self {
        Self { reason, segment_at_fault: None }
    }
}

impl From<Cause> for Ending {
    fn from(cause: Cause) -> Self {
        CloseReason::Protocol(cause).into()
    }
}

pub struct Connection {
    burst: Burst,
    endpoint: Arc<Endpoint>,
    pub made: Handover,
    stream: Stream,
    deframer: Deframer,
    outbox: Outbox,
    claimed: Option<Claimed>,
    /// Of the request after those that the stream has, whose payload could not be fetched.
    failure: Option<Failure>,
    /// Why it has ended. The queue pair hears of that after the requests that succeeded.
    ended: Option<CloseReason>,
    is_started: bool,
    awaits_room: bool,
    /// The socket takes no more. Reading it tells why, after whatever the peer had sent.
    is_broken: bool,
    has_explained_wait: bool,
}

/// Where a read's response is to go. The peer writes it there, so the region must allow that.
fn sink_of(qp: &QpInfo, operation: Operation, payload: Payload<'_>) -> Result<Remote, Failure> {
    match (operation, payload) {
        (Operation::Read(_), Payload::Gather([sge])) if sge.length != 0 => {
            let opened = qp.process.span(&Sge { length: 0, ..*sge }, qp.domain, Access::REMOTE_WRITE);
            opened
                .map(|_| Remote { rkey: rkey_of(sge.lkey), address: sge.address })
                .map_err(|_| Failure::ReadSink(sge.lkey))
        }
        _ => Ok(Remote::default()),
    }
}

fn gather<'a>(
    qp: &QpInfo,
    batch: &mut Batch<'a>,
    queued: &'a Queued,
    Outgoing { header, length, .. }: &Outgoing,
    offset: u32,
) -> Result<(), Failure> {
    let local = queued.gather(qp)?;
    if *length >= BORROWED_BYTES && local.on_demand.is_none() {
        batch.push_borrowed(header, &local.part(offset, *length as usize));
        return Ok(());
    }
    batch.push_copied(header, *length as usize, |payload| {
        local.copy_part(&qp.process, offset, Direction::FromPeer, Span::sink(payload))
    })
}

impl Connection {
    pub fn new(endpoint: Arc<Endpoint>, made: Handover) -> Self {
        Self {
            burst: Burst::default(),
            endpoint,
            stream: Stream::new(made.negotiated),
            made,
            deframer: Deframer::default(),
            outbox: Outbox::default(),
            claimed: None,
            failure: None,
            ended: None,
            is_started: false,
            awaits_room: false,
            is_broken: false,
            has_explained_wait: false,
        }
    }

    pub fn pending(&self) -> usize {
        self.stream.requests()
    }

    pub(super) fn start(&mut self, owner: &Arc<dyn Owner>) {
        self.is_started = true;
        if let Err(errno) = self.endpoint.add(&self.made, owner) {
            self.end(CloseReason::Lost(errno).into());
        }
    }

    /// A fault has taken the port down. TCP does not notice that, so the connection is ended here.
    pub fn lose_port(&mut self) {
        self.end(CloseReason::Lost(Errno::NETDOWN).into());
    }

    pub fn submit(&mut self, qp: &QpInfo, request: &SendRequest, payload: Payload<'_>) -> Result<Status, Failure> {
        let length = qp.gather(&request.operation, payload)?.length;
        self.failure.map_or(Ok(()), Err)?;
        self.stream.post(target::work(qp, request, length), sink_of(qp, request.operation, payload)?);
        if let Some(reason) = self.hold().filter(|_| !std::mem::replace(&mut self.has_explained_wait, true)) {
            report("iWARP", format_args!("QP {} waits to {}: {reason}", qp.qpn, request.operation.name()));
        }
        Ok(Status::Pending)
    }

    /// Why it may not send yet, if only the peer's program can change that.
    fn hold(&self) -> Option<String> {
        (!self.stream.may_send() && self.made.negotiated.ready_to_receive.is_none()).then(|| {
            format!(
                "on iWARP the active side sends first, unless ready-to-receive was negotiated, and {} did not ask for that",
                self.made.peer
            )
        })
    }

    pub fn describe_wait(&self) -> Option<String> {
        let is_full = || self.awaits_room.then(|| format!("{} reads no faster, so the socket is full", self.made.peer));
        self.hold().or_else(is_full).filter(|_| self.pending() != 0)
    }

    #[inline]
    pub fn poll(&mut self, &Locked { qp, backlog, .. }: &Locked<'_>) -> Option<Event> {
        if !self.stream.poll_completion() {
            let is_answered = |queued: &Queued| queued.request.operation.fills_local_memory();
            let reason = self.ended?;
            let text = || format!("the connection of QP {} with {} has ended, as {reason}", qp.qpn, self.made.peer);
            match reason {
                CloseReason::Closed => return Some(Event::Closed(None)),
                CloseReason::Truncated | CloseReason::Lost(Errno::CONNRESET | Errno::PIPE) => {
                    return Some(Event::Aborted(text()));
                }
                CloseReason::Failed(failure) if backlog.front().is_some_and(is_answered) => {
                    return Some(Event::Failed(failure));
                }
                // The peer has seen the read that failed, and so all before it.
                CloseReason::Failed(_) if backlog.iter().take(self.pending()).any(is_answered) => {}
                CloseReason::Refused(nak) => return Some(Event::Closed(Some((text(), Some(nak))))),
                _ => return Some(Event::Closed(Some((text(), None)))),
            }
        }
        qp.count_on_wire(backlog[0].payload().length());
        Some(Event::Succeeded)
    }

    /// Acts on what a read of the socket gave. If `has_more`, the endpoint is asked for another turn.
    #[inline]
    pub(super) fn handle_input(&mut self, queue: &Locked<'_>, input: Result<&[u8], Errno>, has_more: bool) {
        queue.qp.counters.wire_bytes_received.add(input.map_or(0, <[u8]>::len) as u64);
        let _hazard = queue.qp.process.own_hazard(0);
        match self.receive(queue, input) {
            Ok(()) if has_more => self.endpoint.watch(&self.made, self.awaits_room),
            Ok(()) => {}
            Err(ending) => {
                // Responses to earlier requests go before the Terminate.
                if matches!(ending.reason, CloseReason::Refused(_)) {
                    let _ = self.transmit(queue.qp, queue.backlog);
                }
                self.end(ending);
            }
        }
    }

    #[inline]
    fn receive(&mut self, queue: &Locked<'_>, input: Result<&[u8], Errno>) -> Result<(), Ending> {
        let bytes = match input.map_err(CloseReason::Lost)? {
            [] if self.deframer.is_between_fpdus() => return Err(CloseReason::Closed.into()),
            [] => return Err(CloseReason::Truncated.into()),
            bytes => bytes,
        };
        let local = queue.qp.local_responder(0, &mut self.claimed);
        let mut host = Host {
            target: Target { local, peer: Qpn::new(0), refusal: None, owed_ack: None, forwarder: None },
            queue,
            failure: None,
        };
        self.deframer.feed(bytes, |segment| {
            if matches!(segment.header.message, Message::Write(_)) && !segment.payload.is_empty() {
                self.endpoint.poll_owner.note_write();
            }
            self.stream.handle_segment(segment, &mut host).map_err(|fault| {
                let reason = match fault {
                    Fault::Protocol(cause) => CloseReason::Protocol(cause),
                    Fault::Violation(violation) => CloseReason::Refused(host.target.explain(violation)),
                    Fault::NoReceive => CloseReason::Refused(NakReason::NoReceive),
                    Fault::Undeliverable(refusal) => host.failure.map_or(
                        CloseReason::Refused(host.target.explain(Violation::Refused(refusal))),
                        CloseReason::Failed,
                    ),
                    Fault::Terminated { cause, blames_request: true } => {
                        CloseReason::Failed(Failure::Terminated(cause))
                    }
                    Fault::Terminated { cause, blames_request: false } => CloseReason::Terminated(cause),
                };
                Ending { reason, segment_at_fault: Some(Box::new((segment.header, segment.payload.len()))) }
            })
        })
    }

    #[inline]
    pub fn flush(&mut self, queue: &Locked<'_>, trigger: Trigger) -> Option<Duration> {
        let pause = self.burst.hold(queue, trigger);
        if pause.is_none() {
            self.send_now(queue, trigger);
            self.burst.note_sent(trigger);
        }
        pause
    }

    fn send_now(&mut self, queue: &Locked<'_>, trigger: Trigger) {
        if self.is_started && self.ended.is_none() {
            let _hazard = queue.qp.process.own_hazard(0);
            self.transmit(queue.qp, queue.backlog).unwrap_or_else(|ending| self.end(ending));
        }
        if trigger != Trigger::Link {
            self.endpoint.poll_owner.note_activity();
        }
    }

    /// Sends what may go, and asks the endpoint for another turn if there is more.
    #[inline]
    fn transmit(&mut self, qp: &QpInfo, backlog: &Fifo<Queued>) -> Result<(), Ending> {
        let mut refused = Ok(());
        let outcome = if self.is_broken { Ok(true) } else { self.send_batches(qp, backlog, &mut refused) };
        self.is_broken |= outcome.is_err();
        let awaits_room = outcome == Ok(false);
        if std::mem::replace(&mut self.awaits_room, awaits_room) || awaits_room {
            self.endpoint.watch(&self.made, awaits_room);
            if !awaits_room {
                self.outbox.release_memory();
            }
        }
        refused.map_err(|refusal| CloseReason::Refused(refusal).into())
    }

    /// Returns whether everything went.
    #[inline]
    fn send_batches(
        &mut self,
        qp: &QpInfo,
        backlog: &Fifo<Queued>,
        refused: &mut Result<(), NakReason>,
    ) -> Result<bool, Errno> {
        if !self.outbox.flush(&self.made.socket)? {
            return Ok(false);
        }
        self.stream.handle_sent();
        for _ in 0..BATCHES_PER_TURN {
            let mut batch = Batch::new();
            *refused = self.fill(qp, backlog, &mut batch);
            let is_last = !batch.is_full();
            if !batch.send(&self.made.socket, &mut self.outbox)? {
                return Ok(false);
            }
            self.stream.handle_sent();
            if is_last {
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline]
    fn fill<'a>(&mut self, qp: &QpInfo, backlog: &'a Fifo<Queued>, batch: &mut Batch<'a>) -> Result<(), NakReason> {
        while !batch.is_full()
            && let Some(segment) = self.stream.poll_segment()
        {
            match segment.source {
                Source::None => batch.push_copied(&segment.header, 0, |_| Ok(()))?,
                // A program may change what its peer is reading, so the CRC must be that of a copy.
                Source::Memory(place) => batch.push_copied(&segment.header, segment.length as usize, |payload| {
                    qp.local_responder(0, &mut self.claimed).read(place, payload)
                })?,
                Source::Request { index, offset } => {
                    if let Err(failure) = gather(qp, batch, &backlog[index], &segment, offset) {
                        self.failure = Some(failure);
                        self.stream.withdraw_from(index);
                    }
                }
            }
        }
        Ok(())
    }

    /// Also queues the Terminate that tells the peer, if it has yet to learn.
    #[cold]
    fn end(&mut self, ending: Ending) {
        self.ended = Some(ending.reason);
        let (reason, segment_at_fault) = (ending.reason, ending.segment_at_fault.as_deref().copied());
        let cause = match reason {
            CloseReason::Protocol(cause) => cause,
            CloseReason::Refused(refusal) => cause_of(refusal, segment_at_fault.map(|(header, _)| header.message)),
            CloseReason::Failed(Failure::Terminated(_)) => return,
            CloseReason::Failed(_) => Cause::LOCAL,
            CloseReason::Closed | CloseReason::Truncated | CloseReason::Lost(_) | CloseReason::Terminated(_) => return,
        };
        Terminate::emit(cause, segment_at_fault, &mut self.outbox.bytes);
    }

    /// For a queue pair that fails or is reset.
    pub fn close(mut self, qp: &QpInfo) {
        qp.local_responder(0, &mut self.claimed).abandon_receive();
        self.endpoint.close(&self.made, self.outbox);
        (self.made.on_close)();
    }
}
