//! A queue pair's TCP connection. Its requests stay in the send queue's backlog until they complete.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use agent::cm::Handle;
use proto::iwarp::{Deframer, Fault, Outgoing, Source, Stream, Terms};
use proto::message::{Remote, Violation};
use rustix::io::Errno;
use sys::tcp::Socket;
use sys::{Direction, Span};
use wire::iwarp::{Cause, Header, Message, Terminate};
use wire::{Qpn, WcStatus};

use super::Endpoint;
use super::host::{Host, cause_of};
use super::outbox::{Batch, Outbox};
use crate::arena::{Claimant, rkey_of};
use crate::link::recipient::{Claimed, Recipient};
use crate::link::target::{self, Target};
use crate::memory::Gather;
use crate::qp::Queued;
use crate::{Access, Failure, Operation, Payload, QueuePair, Refusal, report};

/// A shorter payload costs less to copy than to list.
const BORROWED_BYTES: u32 = 2048;
/// After this many, other connections and this one's input get a turn.
const BATCHES_PER_TURN: usize = 16;

/// A connection whose handshake is done.
#[derive(Clone)]
pub struct Handover {
    /// The id that made it, whose number also names it to the endpoint.
    pub handle: Handle,
    pub socket: Arc<Socket>,
    pub peer: SocketAddr,
    pub terms: Terms,
}

/// What ends a connection, other than its own program.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Trouble {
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
    Refused(Refusal),
    /// Of the oldest read or atomic.
    #[error("{0}")]
    Failed(Failure),
}

pub struct Ending {
    pub trouble: Trouble,
    /// The segment at fault, and its payload's length.
    culprit: Option<Box<(Header, usize)>>,
}

impl From<Trouble> for Ending {
    fn from(trouble: Trouble) -> Self {
        Self { trouble, culprit: None }
    }
}

impl From<Cause> for Ending {
    fn from(cause: Cause) -> Self {
        Trouble::Protocol(cause).into()
    }
}

pub struct Connection {
    pub endpoint: &'static Endpoint,
    pub made: Handover,
    stream: Stream,
    deframer: Deframer,
    outbox: Outbox,
    claimed: Option<Claimed>,
    /// Of the request after those that the stream has, whose payload could not be fetched.
    failure: Option<Failure>,
    awaits_room: bool,
    /// The socket takes no more. Reading it tells why, after whatever the peer had sent.
    is_broken: bool,
    has_explained_wait: bool,
}

/// Where a read's response is to go. The peer writes it there, so the region must allow that.
fn sink_of(qp: &QueuePair, queued: &Queued) -> Result<Remote, Failure> {
    match (queued.request.operation, queued.payload()) {
        (Operation::Read(_), Payload::Gather([sge])) if sge.length != 0 => {
            let claimant = Claimant { domain: qp.domain, responder: None };
            let opened = qp.device.arena().resolve(sge.lkey.0, claimant, sge.address, 0, Access::REMOTE_WRITE);
            opened
                .map(|_| Remote { rkey: rkey_of(sge.lkey), address: sge.address })
                .map_err(|_| Failure::ReadSink(sge.lkey))
        }
        _ => Ok(Remote::default()),
    }
}

fn gather<'a>(
    qp: &QueuePair,
    batch: &mut Batch<'a>,
    queued: &'a Queued,
    Outgoing { header, length, .. }: &Outgoing,
    offset: u32,
) -> Result<(), Failure> {
    let mut local = Gather::default();
    local.of_request(qp, &queued.request.operation, queued.payload())?;
    if *length >= BORROWED_BYTES && local.on_demand.is_none() {
        batch.push_borrowed(header, &local.part(offset, *length as usize));
        return Ok(());
    }
    batch.push_copied(header, *length as usize, |payload| {
        local.copy_part(qp.device, offset, Direction::FromPeer, Span::sink(payload))
    })
}

impl Connection {
    pub fn new(endpoint: &'static Endpoint, made: Handover) -> Self {
        Self {
            endpoint,
            stream: Stream::new(made.terms),
            made,
            deframer: Deframer::default(),
            outbox: Outbox::default(),
            claimed: None,
            failure: None,
            awaits_room: false,
            is_broken: false,
            has_explained_wait: false,
        }
    }

    pub fn submitted(&self) -> usize {
        self.stream.requests()
    }

    pub fn submit(&mut self, qp: &QueuePair, queued: &Queued, length: u32) -> Result<(), Failure> {
        self.failure.map_or(Ok(()), Err)?;
        self.stream.post(target::work(&queued.request, length, qp.options.signal_all), sink_of(qp, queued)?);
        let is_held = !self.stream.may_send() && self.made.terms.greeting.is_none();
        if is_held && !std::mem::replace(&mut self.has_explained_wait, true) {
            report(
                "iWARP",
                format_args!(
                    "QP {} waits to {}: on iWARP the active side sends first, unless ready-to-receive was negotiated, \
                     and {} did not ask for that",
                    qp.qpn,
                    queued.request.operation.name(),
                    self.made.peer
                ),
            );
        }
        Ok(())
    }

    /// Whether the backlog's first request has succeeded.
    #[inline]
    pub fn poll_completion(&mut self) -> bool {
        self.stream.poll_completion()
    }

    /// Acts on what a read of the socket gave.
    #[inline]
    pub fn receive(
        &mut self,
        qp: &QueuePair,
        backlog: &VecDeque<Queued>,
        input: Result<&[u8], Errno>,
    ) -> Result<(), Ending> {
        let bytes = match input.map_err(Trouble::Lost)? {
            [] if self.deframer.is_between_fpdus() => return Err(Trouble::Closed.into()),
            [] => return Err(Trouble::Truncated.into()),
            bytes => bytes,
        };
        let recipient = Recipient { qp, srq: 0, claimed: &mut self.claimed };
        let mut host = Host { target: Target { recipient, peer: Qpn::new(0), refusal: None }, backlog, failure: None };
        self.deframer.feed(bytes, |segment| {
            let is_one_sided = match segment.header.message {
                Message::Write(_) => !segment.payload.is_empty(),
                message => matches!(message, Message::ReadRequest { .. } | Message::AtomicRequest { .. }),
            };
            if is_one_sided {
                self.endpoint.watch.note_one_sided();
            }
            self.stream.handle_segment(segment, &mut host).map_err(|fault| {
                let trouble = match fault {
                    Fault::Protocol(cause) => Trouble::Protocol(cause),
                    Fault::Violation(violation) => Trouble::Refused(host.target.explain(violation)),
                    Fault::NoReceive => Trouble::Refused(Refusal::NoReceive),
                    Fault::Undeliverable(refusal) => host
                        .failure
                        .map_or(Trouble::Refused(host.target.explain(Violation::Refused(refusal))), Trouble::Failed),
                    Fault::Terminated { cause, blames_request: true } => Trouble::Failed(Failure::Terminated(cause)),
                    Fault::Terminated { cause, blames_request: false } => Trouble::Terminated(cause),
                };
                Ending { trouble, culprit: Some(Box::new((segment.header, segment.payload.len()))) }
            })
        })
    }

    /// Sends what may go, and asks the endpoint for another turn if there is more.
    #[inline]
    pub fn transmit(&mut self, qp: &QueuePair, backlog: &VecDeque<Queued>) -> Result<(), Ending> {
        let mut refused = Ok(());
        let outcome = if self.is_broken { Ok(true) } else { self.send_batches(qp, backlog, &mut refused) };
        self.is_broken |= outcome.is_err();
        let awaits_room = outcome == Ok(false);
        if std::mem::replace(&mut self.awaits_room, awaits_room) != awaits_room {
            self.endpoint.await_room(&self.made, awaits_room);
            if !awaits_room {
                self.outbox.release_memory();
            }
        }
        refused.map_err(|refusal| Trouble::Refused(refusal).into())
    }

    /// Returns whether everything went.
    #[inline]
    fn send_batches(
        &mut self,
        qp: &QueuePair,
        backlog: &VecDeque<Queued>,
        refused: &mut Result<(), Refusal>,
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
    fn fill<'a>(
        &mut self,
        qp: &QueuePair,
        backlog: &'a VecDeque<Queued>,
        batch: &mut Batch<'a>,
    ) -> Result<(), Refusal> {
        while !batch.is_full()
            && let Some(segment) = self.stream.poll_segment()
        {
            match segment.source {
                Source::None => batch.push_copied(&segment.header, 0, |_| Ok(()))?,
                // A program may change what its peer is reading, so the CRC must be that of a copy.
                Source::Memory(place) => batch.push_copied(&segment.header, segment.length as usize, |payload| {
                    Recipient { qp, srq: 0, claimed: &mut self.claimed }.read(target::remote(place), payload)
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

    /// Queues the Terminate that tells the peer, if it has yet to learn.
    #[cold]
    pub fn terminate(&mut self, ending: &Ending) {
        let (trouble, culprit) = (ending.trouble, ending.culprit.as_deref().copied());
        let cause = match trouble {
            Trouble::Protocol(cause) => cause,
            Trouble::Refused(refusal) => cause_of(refusal, culprit.map(|(header, _)| header.message)),
            Trouble::Failed(Failure::Terminated(_)) => return,
            Trouble::Failed(_) => Cause::LOCAL,
            Trouble::Closed | Trouble::Truncated | Trouble::Lost(_) | Trouble::Terminated(_) => return,
        };
        Terminate::emit(cause, culprit, &mut self.outbox.bytes);
    }

    /// For a queue pair that fails or is reset.
    pub fn close(mut self, qp: &QueuePair) {
        Recipient { qp, srq: 0, claimed: &mut self.claimed }.spoil(WcStatus::Flushed);
        self.endpoint.close(&self.made, self.outbox);
        qp.device.cm.hear_closed(self.made.handle);
    }
}
