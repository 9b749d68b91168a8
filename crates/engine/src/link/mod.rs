//! Links carry a queue pair's requests to a responder, and the results back.
//!
//! A queue pair holds one [`Link`]. It calls [`Link::submit`] for each request in order, [`Link::flush`] after a run of
//! them, and [`Link::poll`] for what has ended. `check`, `inject` and `capture` each wrap a link and are one.

mod burst;
pub mod capture;
mod check;
mod datagram;
mod inject;
pub mod iwarp;
mod multicast;
mod queue;
pub mod roce;
mod set;
pub mod shm;
mod target;

use std::time::{Duration, Instant};

pub use check::Auditor;
pub use queue::{Locked, Owner, Owners, QpInfo, Queued};
pub use set::Links;
use verbs::{Failure, NakReason, NoResponse, Operation, Payload, SendRequest};
use wire::Psn;

use crate::error::Result;

#[derive(Default)]
#[repr(u8)]
pub enum Link {
    /// Before RTR.
    #[default]
    Unconnected,
    Shm(shm::ShmLink),
    Roce(Box<roce::Connection>),
    /// Empty until the connection manager hands a connection over, and again once that has ended.
    Iwarp(Option<Box<iwarp::Connection>>),
    Datagram(Box<datagram::Datagrams>),
    Capture(Box<capture::Capture>),
    Inject(Box<inject::Inject>),
    Check(Box<check::Check>),
}

/// The circumstances in which a request is submitted.
#[derive(Clone, Copy)]
pub struct Attempt {
    /// If it has to wait, the peer should wake the progress thread.
    pub wants_waking: bool,
    pub waited: Duration,
    pub delivery: Delivery,
}

/// How much of a request a link is to deliver. Only one that [`Link::is_direct`] is asked for other than the whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Whole,
    /// All of it within the call, or else nothing.
    AtOnce,
    /// Only these bytes of a send, into the receive that it will take. It is then blocked.
    Part {
        offset: u32,
        length: u8,
    },
}

impl Attempt {
    /// For a datagram that is not tried again, and so waits for nothing.
    pub const ONLY: Self = Self { waited: Duration::MAX, ..Self::FIRST };
    pub const FIRST: Self = Self { wants_waking: false, waited: Duration::ZERO, delivery: Delivery::Whole };

    /// Whether the queue pair would wait for it.
    #[inline(always)]
    pub fn may_pend(&self) -> bool {
        self.delivery == Delivery::Whole && self.waited != Self::ONLY.waited
    }
}

/// What a link made of a request.
#[derive(Clone, Copy)]
pub enum Status {
    /// It has moved this many bytes. Only a link with nothing pending says so.
    Done(u32),
    /// [`Link::poll`] will say how it ended.
    Pending,
    /// It is to be submitted again.
    Blocked(Blocked),
}

#[derive(Clone, Copy, Debug)]
pub enum Blocked {
    /// As when no acknowledgement comes: the ACK timeout and the retry count apply.
    NoAnswer(NoResponse),
    /// As on an RNR NAK with this timer, from this process.
    NoReceive { timer: u8, pid: u32, newly_awaited: bool },
    /// Something of the peer's is full or locked. A card would feel this as flow control, so no timer applies.
    Busy,
    /// It may not leave before then.
    Until(Instant),
    /// The pending requests must end first.
    Fenced,
}

/// What [`Link::poll`] reports. The first three concern the oldest pending request.
pub enum Event {
    Succeeded,
    Flushed,
    Failed(Failure),
    /// The connection has ended. If that was no orderly close, this has the sentence for it, and what we refused.
    Closed(Option<(String, Option<NakReason>)>),
    /// The peer has closed it with data on the way, as a program that stops on a timer does. Neither side has made a mistake.
    Aborted(String),
}

/// Why a queue pair turns to its link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Post,
    Poll,
    Timer,
    /// It is about to change state, so what can still be finished should be.
    Drain,
    /// After [`Owner::with_link`].
    Link,
}

/// What a queue pair tells its link of.
#[derive(Clone, Copy)]
pub enum Notice {
    /// A request has joined the backlog.
    Queued,
    /// The backlog's first request has left it.
    Dequeued,
    /// The whole backlog has.
    Flushed,
    /// A post has found the send queue full.
    Full,
    /// The innermost link is new.
    Connected,
    Modified,
    Refused(NakReason),
    PortDown,
    /// It fails or is reset, so whatever is under way is given up.
    Abandoned,
}

impl Link {
    /// The link inside all wrappers.
    #[inline(always)]
    pub fn innermost(&mut self) -> &mut Self {
        if matches!(self, Self::Capture(_) | Self::Inject(_) | Self::Check(_)) { self.unwrapped() } else { self }
    }

    #[inline(never)]
    fn unwrapped(&mut self) -> &mut Self {
        match self {
            Self::Capture(wrapper) => wrapper.inner.innermost(),
            Self::Inject(wrapper) => wrapper.inner.innermost(),
            Self::Check(wrapper) => wrapper.inner.innermost(),
            _ => self,
        }
    }

    /// Whether a request may be submitted without joining the backlog.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        matches!(self, Self::Shm(_) | Self::Datagram(_) | Self::Capture(_))
    }

    /// Refuses at posting time what it has no message for.
    #[inline(always)]
    pub fn check_request(&mut self, operation: &Operation, payload: Payload<'_>) -> Result<()> {
        if let Self::Iwarp(_) = self.innermost() { iwarp::check_request(operation, payload.copied()) } else { Ok(()) }
    }

    /// How many of the backlog's requests it has.
    #[inline(always)]
    pub fn pending(&mut self) -> usize {
        match self.innermost() {
            Self::Shm(link) => link.pending(),
            Self::Datagram(link) => link.shm.pending(),
            Self::Roce(connection) => connection.pending,
            Self::Iwarp(Some(connection)) => connection.pending(),
            _ => 0,
        }
    }

    /// Whether [`Self::poll`] should follow a submission at once, as a request has come back from the peer.
    #[inline(always)]
    pub fn has_news(&mut self) -> bool {
        match self.innermost() {
            Self::Shm(link) => link.has_news(),
            Self::Datagram(link) => link.shm.has_news(),
            _ => false,
        }
    }

    /// Takes the request that follows the pending ones. If it fails behind any, it is submitted again after them.
    #[inline(always)]
    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        match self {
            Self::Shm(link) if request.operation.opcode().is_message() => link.submit(queue, request, payload, attempt),
            _ => self.submit_elsewhere(queue, request, payload.copied(), attempt),
        }
    }

    /// The other links are out of line, so that a post on one host keeps its values in registers.
    #[inline(never)]
    fn submit_elsewhere(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        match self {
            // Each wrapper adds its frames to those of the link in it.
            Self::Check(link) => sys::with_enough_stack(|| link.submit(queue, request, payload, attempt)),
            Self::Inject(link) => sys::with_enough_stack(|| link.submit(queue, request, payload, attempt)),
            _ if !request.operation.opcode().is_message() => self.run_locally(queue.qp, &request.operation),
            Self::Capture(link) => sys::with_enough_stack(|| link.submit(queue, request, payload, attempt)),
            Self::Datagram(link) => link.submit(queue, request, payload, attempt),
            Self::Roce(connection) => connection.submit(queue, request, payload),
            Self::Iwarp(Some(connection)) => connection.submit(queue.qp, request, payload),
            Self::Shm(_) | Self::Iwarp(None) | Self::Unconnected => Err(Failure::NotConnected),
        }
    }

    /// Runs a request that involves no peer.
    #[inline(never)]
    fn run_locally(&mut self, qp: &QpInfo, operation: &Operation) -> Result<Status, Failure> {
        match operation {
            _ if self.pending() != 0 => return Ok(Status::Blocked(Blocked::Fenced)),
            Operation::Bind(binding) => qp.keys.bind_window(qp.domain, qp.qpn, binding).map_err(Failure::Bind)?,
            Operation::Invalidate(rkey) => qp.keys.invalidate_window(qp.domain, qp.qpn, *rkey)?,
            _ => {}
        }
        Ok(Status::Done(0))
    }

    /// Sends what may go now. Returns how soon it wants to be called again, if no packet or timer of its own will see to that.
    #[inline]
    pub fn flush(&mut self, queue: &mut Locked<'_>, trigger: Trigger) -> Option<Duration> {
        match self {
            Self::Check(link) => link.inner.flush(queue, trigger),
            Self::Inject(link) => link.flush(queue, trigger),
            Self::Capture(link) => link.inner.flush(queue, trigger),
            Self::Shm(link) => link.flush(queue, trigger),
            Self::Datagram(link) => link.shm.flush(queue, trigger),
            Self::Roce(connection) => connection.flush(queue, trigger),
            Self::Iwarp(Some(connection)) => connection.flush(queue, trigger),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn poll(&mut self, queue: &mut Locked<'_>) -> Option<Event> {
        if let Self::Shm(link) = self { link.poll(queue) } else { self.poll_elsewhere(queue) }
    }

    #[inline(never)]
    fn poll_elsewhere(&mut self, queue: &mut Locked<'_>) -> Option<Event> {
        match self {
            Self::Check(link) => link.poll(queue),
            Self::Inject(link) => link.inner.poll(queue),
            Self::Capture(link) => link.poll(queue),
            Self::Datagram(link) => link.shm.poll(queue),
            Self::Roce(connection) => connection.poll(queue),
            Self::Iwarp(Some(connection)) => connection.poll(queue),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn notify(&mut self, queue: &mut Locked<'_>, notice: Notice) {
        if let Self::Shm(link) = self { link.notify(queue.qp, notice) } else { self.notify_elsewhere(queue, notice) }
    }

    #[inline(never)]
    fn notify_elsewhere(&mut self, queue: &mut Locked<'_>, notice: Notice) {
        match (self, notice) {
            (Self::Check(link), _) => link.notify(queue, notice),
            (Self::Inject(link), _) => link.notify(queue, notice),
            (Self::Capture(link), _) => link.inner.notify(queue, notice),
            (Self::Datagram(link), _) => link.shm.notify(queue.qp, notice),
            (Self::Roce(connection), Notice::Modified) => connection.follow(queue.attributes),
            (Self::Roce(connection), Notice::Abandoned) => connection.abandon(queue.qp),
            (Self::Iwarp(Some(connection)), Notice::PortDown) => connection.lose_port(),
            (Self::Iwarp(slot), Notice::Abandoned) => slot.take().into_iter().for_each(|open| open.close(queue.qp)),
            _ => {}
        }
    }

    /// The PSN that its responder expects, where the link keeps that itself.
    pub fn expected_psn(&mut self) -> Option<Psn> {
        if let Self::Roce(connection) = self.innermost() { connection.expected_psn() } else { None }
    }

    /// Why the oldest of its pending requests makes no progress, if it makes none.
    pub fn describe_wait(&mut self, queue: &Locked<'_>) -> Option<String> {
        match self.innermost() {
            Self::Shm(link) => link.describe_wait(queue),
            Self::Roce(connection) => connection.describe_wait(queue),
            Self::Iwarp(Some(connection)) => connection.describe_wait(),
            _ => None,
        }
    }

    /// Present if the peer is reached over a network.
    pub fn peer_address(&mut self) -> Option<String> {
        match self.innermost() {
            Self::Roce(connection) => Some(connection.path.to.ip().to_string()),
            Self::Iwarp(Some(connection)) => Some(connection.made.peer.to_string()),
            _ => None,
        }
    }

    pub fn peer_ip(&mut self) -> Option<std::net::IpAddr> {
        match self.innermost() {
            Self::Roce(connection) => Some(connection.path.to.ip()),
            Self::Iwarp(Some(connection)) => Some(connection.made.peer.ip()),
            _ => None,
        }
    }
}
