//! A queue pair as its link sees it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use agent::QpCounters;
use shm::{QpLive, QpRecord};
use smallvec::SmallVec;
use sys::{Part, Span};
use verbs::{
    Attributes, Capacity, Destination, Failure, ImmOrInvalidate, Operation, Payload, QpOptions, SendFlags, SendRequest,
    Sge, Transport,
};
use wire::Qpn;

use super::Link;
use crate::cq::{CompletionQueue, CqTable};
use crate::fifo::Fifo;
use crate::mr::MrTable;
use crate::port::Port;
use crate::process::{Gather, Process};
use crate::responder::{Claimed, LocalResponder, Responder};
use crate::rq::ReceiveQueue;

/// Inline data up to this long waits in the backlog without an allocation.
const SHORT_INLINE: usize = 78;

/// What never changes about a queue pair.
pub struct QpInfo {
    pub process: Arc<Process>,
    pub qpn: Qpn,
    pub transport: Transport,
    pub capacity: Capacity,
    pub options: QpOptions,
    /// The protection domain's handle.
    pub domain: u32,
    pub owner: Weak<dyn Owner>,
    pub record: Part<QpRecord>,
    pub live: Part<QpLive>,
    /// Written under the queue pair's lock.
    pub counters: Part<QpCounters>,
    pub send_cq: Option<Arc<CompletionQueue>>,
    pub receive_cq: Option<Arc<CompletionQueue>>,
    /// Its own, or the shared one that it uses.
    pub receives: Option<Arc<ReceiveQueue>>,
    pub cqs: Arc<CqTable>,
    pub keys: Arc<MrTable>,
    /// It counts among the [`CqTable::deliveries`]. Written under the queue pair's lock.
    pub is_delivering: AtomicBool,
}

impl QpInfo {
    /// The target is about to see a signalled request. Replies wait from now until its completion has been made.
    pub fn begin_delivery(&self) {
        if !self.is_delivering.load(Relaxed) {
            self.is_delivering.store(true, Relaxed);
            self.cqs.deliveries.begin();
        }
    }

    #[inline(always)]
    pub fn end_delivery(&self) {
        if self.is_delivering.load(Relaxed) {
            self.is_delivering.store(false, Relaxed);
            self.cqs.deliveries.end();
        }
    }

    /// Checks a request's own side. Unless the posting call is still running, the caller holds a hazard.
    #[inline(always)]
    pub fn gather<'a>(&self, operation: &Operation, payload: Payload<'a>) -> Result<Gather<'a>, Failure> {
        let mut local = Gather::default();
        self.gather_into(&mut local, operation, payload).map(|()| local)
    }

    /// The same, behind the header that `local` may hold.
    #[inline(always)]
    pub fn gather_into<'a>(
        &self,
        local: &mut Gather<'a>,
        operation: &Operation,
        payload: Payload<'a>,
    ) -> Result<(), Failure> {
        local.add(&self.process, self.domain, operation, payload)?;
        if self.transport == Transport::Ud && payload.length() > self.port().mtu().bytes().into() {
            let (most, limit) = (self.port().mtu().bytes(), "a datagram is one packet of the port's active_mtu");
            return Err(Failure::TooLong { length: payload.length(), most, limit });
        }
        Ok(())
    }

    /// As [`Self::gather_into`], for a request that is about to go out: see [`Gather::defer`].
    #[inline(always)]
    pub fn gather_to_send<'a>(
        &self,
        local: &mut Gather<'a>,
        operation: &Operation,
        payload: Payload<'a>,
    ) -> Result<(), Failure> {
        match self.gather_into(local, operation, payload) {
            Ok(()) => Ok(()),
            Err(failure) => local.defer(&self.process, operation, payload.length(), failure),
        }
    }

    #[inline(always)]
    pub fn port(&self) -> &Port {
        self.process.port(self.record.port())
    }

    /// Whether a fault has taken its port down.
    #[inline(always)]
    pub fn is_port_down(&self) -> bool {
        self.responder().is_port_down()
    }

    #[inline]
    pub fn responder(&self) -> Responder<'_> {
        Responder::of(&self.process.own, self.qpn, &self.record, &self.live)
    }

    #[inline]
    pub fn local_responder<'a>(&'a self, srq: u32, claimed: &'a mut Option<Claimed>) -> LocalResponder<'a> {
        LocalResponder::new(&self.cqs, self.responder(), srq, claimed)
    }

    #[inline(always)]
    pub fn is_signalled(&self, flags: SendFlags) -> bool {
        flags.contains(SendFlags::SIGNALED) || self.options.signal_all
    }

    #[inline]
    pub fn count_on_wire(&self, length: u64) {
        self.counters.wire_messages.add(1);
        self.counters.wire_bytes.add(length);
    }
}

/// A queue pair whose lock is held.
pub struct Locked<'a> {
    pub qp: &'a QpInfo,
    pub attributes: &'a mut Attributes,
    /// The requests that have not ended, oldest first. The link has the first [`Link::pending`] of them.
    pub backlog: &'a Fifo<Queued>,
}

/// A request in the backlog.
pub struct Queued {
    pub request: SendRequest,
    payload: Stored,
    length_moved: u32,
}

enum Stored {
    One(Sge),
    Gather(SmallVec<[Sge; 4]>),
    ShortInline([u8; SHORT_INLINE], u8),
    LongInline(Box<[u8]>),
}

impl Default for Queued {
    fn default() -> Self {
        let (flags, operation) = (SendFlags::empty(), Operation::Send(ImmOrInvalidate::None));
        let request = SendRequest { id: 0, flags, operation, destination: Destination::Connected };
        Self { request, payload: Stored::One(Sge::default()), length_moved: 0 }
    }
}

impl Queued {
    #[inline(always)]
    pub fn set(&mut self, request: &SendRequest, payload: Payload<'_>) {
        let SendRequest { id, flags, operation, destination } = &mut self.request;
        (*id, *flags, *operation) = (request.id, request.flags, request.operation);
        // Only a datagram's is large.
        match request.destination {
            Destination::Connected => *destination = Destination::Connected,
            other => *destination = other,
        }
        self.length_moved = request.operation.length_moved(payload.length() as u32);
        match payload {
            // Assigning the whole would copy it from the stack, which waits for the store to the peer's cache line.
            Payload::Gather(&[only]) => match &mut self.payload {
                Stored::One(entry) => *entry = only,
                other => *other = Stored::One(only),
            },
            Payload::Gather(list) => self.payload = Stored::Gather(SmallVec::from_slice(list)),
            Payload::Inline(bytes) if bytes.len() > SHORT_INLINE => self.payload = Stored::LongInline(bytes.into()),
            Payload::Inline(bytes) => {
                if !matches!(self.payload, Stored::ShortInline(..)) {
                    self.payload = Stored::ShortInline([0; SHORT_INLINE], 0);
                }
                if let Stored::ShortInline(room, length) = &mut self.payload {
                    *length = bytes.len() as u8;
                    Span::sink(room).fill(Span::source(bytes));
                }
            }
        }
    }

    #[inline(always)]
    pub fn payload(&self) -> Payload<'_> {
        match &self.payload {
            Stored::One(only) => Payload::Gather(std::slice::from_ref(only)),
            Stored::Gather(list) => Payload::Gather(list),
            Stored::ShortInline(room, length) => Payload::Inline(&room[..usize::from(*length)]),
            Stored::LongInline(bytes) => Payload::Inline(bytes),
        }
    }

    /// What its completion says, if it succeeds.
    #[inline]
    pub fn length_moved(&self) -> u32 {
        self.length_moved
    }

    #[inline]
    pub fn gather(&self, qp: &QpInfo) -> Result<Gather<'_>, Failure> {
        qp.gather(&self.request.operation, self.payload())
    }
}

/// A queue pair, for whatever has work for its link: a packet, a timer, or a connection.
pub trait Owner: Send + Sync {
    fn info(&self) -> &QpInfo;

    /// Locks it and runs `action`. It then completes what has ended, and submits what may follow.
    fn with_link(&self, action: &mut dyn FnMut(&mut Link, &mut Locked<'_>));

    /// Completes what has ended and submits what may follow, unless another thread has it locked. One that `is_idle` also
    /// gives back the memory that a burst took.
    fn try_advance(&self, is_idle: bool) -> bool;
}

/// The queue pairs of a device.
pub trait Owners: Send + Sync {
    fn find(&self, qpn: Qpn) -> Option<Arc<dyn Owner>>;

    fn list(&self) -> Vec<Arc<dyn Owner>>;
}
