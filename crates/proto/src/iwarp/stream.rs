//! One side of an RDMAP stream: numbers its messages, and shares the connection between requests and responses.

use verbs::Remote;
use wire::iwarp::{AtomicOperation, Cause, Header, Message, Segment};

use super::Negotiated;
use super::requester::Requester;
use super::responder::Responder;
use crate::message::{NakReason, Target, Violation, Work};

/// The memory and the queues behind a stream.
pub trait Host {
    fn target(&mut self) -> &mut impl Target;

    /// Returns the original value. The address is aligned.
    fn update(&mut self, word: Remote, operation: AtomicOperation) -> Result<u64, NakReason>;

    /// Puts a response's bytes into the scatter list of the request at this place in the send queue.
    fn deliver(&mut self, index: usize, offset: u32, bytes: &[u8]) -> Result<(), NakReason>;
}

/// What ends a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The peer broke the protocol.
    Protocol(Cause),
    Violation(Violation),
    /// The host would not take a response. It keeps the details.
    Undeliverable(NakReason),
    NoReceive,
    /// The peer sent a Terminate. `blames_request` says that it quotes a read or an atomic request of ours.
    Terminated {
        cause: Cause,
        blames_request: bool,
    },
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self::Protocol(cause)
    }
}

impl From<NakReason> for Fault {
    fn from(reason: NakReason) -> Self {
        Self::Violation(reason.into())
    }
}

/// Where a segment's payload lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    None,
    /// In the request at this place in the send queue.
    Request {
        index: usize,
        offset: u32,
    },
    /// In the memory that the peer is reading. The key must be checked again.
    Memory(Remote),
}

/// A segment for the caller to fill and send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    pub header: Header,
    pub length: u32,
    pub source: Source,
}

/// A segment that has no sequence number yet.
pub(super) struct UnnumberedSegment {
    pub message: Message,
    pub is_last: bool,
    pub offset: u32,
    pub length: u32,
    pub source: Source,
}

impl UnnumberedSegment {
    pub fn whole(message: Message) -> Self {
        Self { message, is_last: true, offset: 0, length: 0, source: Source::None }
    }
}

pub struct Stream {
    requester: Requester,
    responder: Responder,
    /// The next number on each untagged queue.
    outbound: [u32; 4],
    inbound: [u32; 4],
    /// The passive side may send nothing until the active side has.
    may_send: bool,
    answered_last: bool,
}

impl Stream {
    pub fn new(terms: Negotiated) -> Self {
        let (requester, responder) = (Requester::new(terms), Responder::new(terms));
        Self {
            requester,
            responder,
            outbound: [1; 4],
            inbound: [1; 4],
            may_send: terms.is_active,
            answered_last: false,
        }
    }

    /// Takes a send without immediate data, a write, a read or an atomic. `sink` is where a read's response is to go.
    pub fn post(&mut self, work: Work, sink: Remote) {
        self.requester.post(work, sink);
    }

    /// How many requests have been posted and have not completed.
    pub fn requests(&self) -> usize {
        self.requester.len()
    }

    pub fn may_send(&self) -> bool {
        self.may_send
    }

    /// For a request whose payload could not be fetched: gives up that one and all after it.
    pub fn withdraw_from(&mut self, index: usize) {
        self.requester.withdraw_from(index);
    }

    #[inline]
    pub fn handle_segment(&mut self, segment: Segment<'_>, host: &mut impl Host) -> Result<(), Fault> {
        let Header { message, is_last, sequence, .. } = segment.header;
        self.may_send = true;
        if let Message::Terminate(terminate) = message {
            return Err(Fault::Terminated { cause: terminate.cause, blames_request: segment.quotes_request() });
        }
        if let Some(queue) = message.queue() {
            let expected = &mut self.inbound[queue as usize];
            if sequence != *expected {
                return Err(Cause::SEQUENCE.into());
            }
            *expected = expected.wrapping_add(is_last.into());
        }
        match message {
            Message::ReadResponse(sink) => self.requester.handle_read_response(sink, segment.payload, is_last, host),
            Message::AtomicResponse { id, original } => self.requester.handle_atomic_response(id, original, host),
            _ => self.responder.handle(segment, host),
        }
    }

    /// Requests and responses take turns by whole messages, as receivers keep one tagged message's state at a time.
    #[inline]
    pub fn poll_segment(&mut self) -> Option<Outgoing> {
        if !self.may_send {
            return None;
        }
        let answers_first =
            self.responder.is_within_message() || !self.requester.is_within_message() && !self.answered_last;
        let UnnumberedSegment { message, is_last, offset, length, source } =
            [answers_first, !answers_first].into_iter().find_map(|answers| {
                let piece = if answers { self.responder.poll_unnumbered() } else { self.requester.poll_unnumbered() };
                piece.inspect(|_| self.answered_last = answers)
            })?;
        let (sequence, offset) = message.queue().map_or((0, 0), |queue| {
            let next = &mut self.outbound[queue as usize];
            (std::mem::replace(next, next.wrapping_add(is_last.into())), offset)
        });
        Some(Outgoing { header: Header { message, is_last, sequence, offset }, length, source })
    }

    /// TCP has taken every segment polled so far.
    pub fn handle_sent(&mut self) {
        self.requester.handle_sent();
    }

    /// Whether the oldest request has succeeded. It then leaves the queue.
    #[inline]
    pub fn poll_completion(&mut self) -> bool {
        self.requester.poll_completion()
    }
}
