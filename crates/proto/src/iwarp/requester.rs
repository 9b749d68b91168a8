//! Cuts a send queue's requests into segments, and matches responses with them.
//!
//! RDMAP acknowledges nothing: a send or a write is complete once TCP has all of it.

use std::collections::VecDeque;

use verbs::{Atomic, ImmOrInvalidate, Operation, Remote};
use wire::Rkey;
use wire::iwarp::{AtomicOperation, Cause, MAX_PAYLOAD, Message};

use super::stream::{Fault, Host, Source, UnnumberedSegment};
use super::{Negotiated, ReadyToReceive};
use crate::message::Work;

/// An empty message's key is never checked, but some cards refuse zero all the same.
const EMPTY_BUFFER: Remote = Remote { rkey: Rkey(1), address: 0 };

struct Request {
    work: Work,
    sink: Remote,
}

/// Requests are counted from the start of the connection.
pub(super) struct Requester {
    requests: VecDeque<Request>,
    /// The numbers of the oldest request, of the first that TCP has not taken in full, and of the first not yet fully
    /// segmented.
    front: u64,
    sent: u64,
    next: u64,
    /// How many bytes of request `next` have been segmented, and whether only its immediate data is left.
    offset: u32,
    is_immediate_pending: bool,
    /// The reads and atomics that await responses, and how much of the first one's has come.
    awaited: VecDeque<u64>,
    received: u32,
    ord: usize,
    ready_to_receive: Option<ReadyToReceive>,
    awaits_ready_response: bool,
}

impl Requester {
    pub fn new(terms: Negotiated) -> Self {
        Self {
            requests: VecDeque::new(),
            front: 0,
            sent: 0,
            next: 0,
            offset: 0,
            is_immediate_pending: false,
            awaited: VecDeque::new(),
            received: 0,
            // With an ORD of zero one request is still sent, so that the peer's Terminate tells the program why it
            // fails.
            ord: terms.depths.ord.max(1).into(),
            ready_to_receive: terms.ready_to_receive.filter(|_| terms.is_active),
            awaits_ready_response: false,
        }
    }

    pub fn post(&mut self, work: Work, sink: Remote) {
        self.requests.push_back(Request { work, sink });
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_within_message(&self) -> bool {
        self.offset != 0
    }

    /// Abandons the request at this index and all after it. It must be the one that was segmented last.
    pub fn withdraw_from(&mut self, index: usize) {
        self.requests.truncate(index);
        (self.next, self.offset, self.is_immediate_pending) = (self.front + index as u64, 0, false);
    }

    #[inline]
    pub fn poll_unnumbered(&mut self) -> Option<UnnumberedSegment> {
        if let Some(ready_to_receive) = self.ready_to_receive.take() {
            self.awaits_ready_response = ready_to_receive == ReadyToReceive::Read;
            return Some(UnnumberedSegment::whole(match ready_to_receive {
                ReadyToReceive::Write => Message::Write(EMPTY_BUFFER),
                ReadyToReceive::Read => Message::ReadRequest { sink: EMPTY_BUFFER, length: 0, source: EMPTY_BUFFER },
                ReadyToReceive::Send => Message::Send { solicited: false, invalidate: None },
            }));
        }
        let index = (self.next - self.front) as usize;
        let Request { work, sink } = *self.requests.get(index)?;
        let outstanding = self.awaited.len() + usize::from(self.awaits_ready_response);
        if work.fence && outstanding != 0 || work.expects_response() && outstanding >= self.ord {
            return None;
        }
        let Work { solicited, length, .. } = work;
        let message = match work.operation {
            Operation::Write(_, Some(data)) if self.is_immediate_pending => {
                Message::Immediate { solicited, data: u64::from(u32::from_be(data)) << 32 }
            }
            Operation::Write(remote, data) => {
                return Some(self.cut(index, Message::Write(remote.plus(self.offset)), length, data.is_some()));
            }
            Operation::Send(tag) => {
                let invalidate = if let ImmOrInvalidate::Invalidate(rkey) = tag { Some(rkey) } else { None };
                return Some(self.cut(index, Message::Send { solicited, invalidate }, length, false));
            }
            Operation::Read(source) => Message::ReadRequest { sink, length, source },
            Operation::Atomic(word, atomic) => {
                let operation = match atomic {
                    Atomic::FetchAdd(add) => AtomicOperation::FetchAdd { add, boundaries: 0 },
                    Atomic::CompareSwap { compare, swap } => {
                        AtomicOperation::CompareSwap { compare, compare_mask: u64::MAX, swap, swap_mask: u64::MAX }
                    }
                };
                Message::AtomicRequest { id: self.next as u32, word, operation }
            }
            Operation::Flush { .. } | Operation::AtomicWrite(_) | Operation::Bind(_) | Operation::Invalidate(_) => {
                return None;
            }
        };
        if !std::mem::take(&mut self.is_immediate_pending) {
            self.awaited.push_back(self.next);
        }
        self.next += 1;
        Some(UnnumberedSegment::whole(message))
    }

    #[inline]
    fn cut(&mut self, index: usize, message: Message, total: u32, has_immediate: bool) -> UnnumberedSegment {
        let (offset, length) = (self.offset, (total - self.offset).min(MAX_PAYLOAD));
        let is_last = offset + length == total;
        self.offset = if is_last { 0 } else { offset + length };
        self.is_immediate_pending = is_last && has_immediate;
        self.next += u64::from(is_last && !has_immediate);
        UnnumberedSegment { message, is_last, offset, length, source: Source::Request { index, offset } }
    }

    pub fn handle_sent(&mut self) {
        self.sent = self.next;
    }

    /// The oldest request that awaits a response, and its place in the queue.
    fn oldest_awaited(&self) -> Result<(usize, &Request), Cause> {
        let index = (self.awaited.front().ok_or(Cause::OPCODE)? - self.front) as usize;
        Ok((index, self.requests.get(index).ok_or(Cause::OPCODE)?))
    }

    pub fn handle_read_response(
        &mut self,
        place: Remote,
        bytes: &[u8],
        is_last: bool,
        host: &mut impl Host,
    ) -> Result<(), Fault> {
        if std::mem::take(&mut self.awaits_ready_response) {
            return if is_last && bytes.is_empty() { Ok(()) } else { Err(Cause::SINK_BOUNDS.into()) };
        }
        let (index, &Request { work, sink }) = self.oldest_awaited()?;
        let (left, expected) = ((work.length - self.received) as usize, sink.plus(self.received));
        if !matches!(work.operation, Operation::Read(_)) {
            return Err(Cause::OPCODE.into());
        } else if bytes.len() > left || is_last && bytes.len() != left {
            return Err(Cause::SINK_BOUNDS.into());
        } else if !bytes.is_empty() {
            if place != expected {
                return Err(if place.rkey == expected.rkey { Cause::SINK_BOUNDS } else { Cause::SINK_KEY }.into());
            }
            host.deliver(index, self.received, bytes).map_err(Fault::Undeliverable)?;
        }
        self.received += bytes.len() as u32;
        if is_last {
            self.received = 0;
            self.awaited.pop_front();
        }
        Ok(())
    }

    pub fn handle_atomic_response(&mut self, id: u32, original: u64, host: &mut impl Host) -> Result<(), Fault> {
        let (index, request) = self.oldest_awaited()?;
        if !matches!(request.work.operation, Operation::Atomic(..)) || id != (self.front + index as u64) as u32 {
            return Err(Cause::OPCODE.into());
        }
        host.deliver(index, 0, &original.to_ne_bytes()).map_err(Fault::Undeliverable)?;
        self.awaited.pop_front();
        Ok(())
    }

    #[inline]
    pub fn poll_completion(&mut self) -> bool {
        let has_ended = self.front < self.sent && self.awaited.front() != Some(&self.front);
        if has_ended {
            self.requests.pop_front();
            self.front += 1;
        }
        has_ended
    }
}
