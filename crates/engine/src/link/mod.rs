//! Links carry a queue pair's requests to its peer. Validation comes before them, and completion after.

pub mod iwarp;
mod local;
mod recipient;
pub mod roce;
mod target;
pub mod watch;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use wire::Psn;

use crate::address::Reach;
use crate::capture::local::{Recorder, Scene};
use crate::qp::Queued;
use crate::{
    Attributes, Error, Failure, LinkKind, Payload, QueuePair, Result, SendRequest, Silence, Transport, report,
};
use local::LocalLink;
pub use target::work;

/// What a program is told that iWARP lacks.
pub const NOT_ON_IWARP: &str = "UD, UC, XRC or multicast on iWARP, which has only RC connections: use --link roce";

/// The circumstances in which a request is tried.
#[derive(Clone, Copy)]
pub struct Attempt {
    /// The call that posted it has returned, so the program may be deregistering its memory.
    pub is_queued: bool,
    /// If it has to wait, the peer should wake the progress thread.
    pub wants_waking: bool,
    pub waited: Duration,
}

impl Attempt {
    pub const FIRST: Self = Self { is_queued: false, wants_waking: false, waited: Duration::ZERO };
}

/// Why a request has to wait.
#[derive(Clone, Copy, Debug)]
pub enum Stall {
    /// As when no acknowledgement comes: the ACK timeout and the retry count apply.
    NoAnswer(Silence),
    /// As on an RNR NAK with this timer.
    NoReceive { timer: u8, newly_awaited: bool },
    /// Something of the peer's is full or locked. A card would feel this as flow control, so no timer applies.
    Busy,
}

pub enum Halt {
    Stall(Stall),
    Fail(Failure),
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Fail(failure)
    }
}

#[derive(Default)]
pub struct Link {
    pub local: LocalLink,
    /// Present if the peer is reached over the wire. Its requests then overlap, and do not go through `execute`.
    pub wire: Option<Wire>,
    recorder: Recorder,
}

pub enum Wire {
    Roce(Box<roce::Connection>),
    /// Empty until the connection manager hands a connection over, and again once that has ended.
    Iwarp(Option<Box<iwarp::Connection>>),
}

impl Wire {
    /// How many of the backlog's requests it has.
    #[inline]
    pub fn submitted(&self) -> usize {
        match self {
            Self::Roce(connection) => connection.submitted,
            Self::Iwarp(connection) => connection.as_ref().map_or(0, |connection| connection.submitted()),
        }
    }

    /// Hands over the next request. Returns whether it is already complete.
    #[inline]
    pub fn submit(
        &mut self,
        qp: &QueuePair,
        attributes: &mut Attributes,
        queued: &Queued,
        length: u32,
    ) -> Result<bool, Failure> {
        match self {
            Self::Roce(connection) => {
                Failure::check_port_mtu(length, attributes.mtu, qp.device.port_mtu)?;
                let (packets, is_complete) = connection.submit(qp, queued, length)?;
                attributes.send_psn = attributes.send_psn.plus(packets);
                Ok(is_complete)
            }
            Self::Iwarp(Some(connection)) => connection.submit(qp, queued, length).map(|()| false),
            Self::Iwarp(None) => Err(Failure::NotConnected),
        }
    }

    /// How the backlog's first request ended, if it has. `Err(None)` is a flush.
    #[inline]
    pub fn poll_completion(&mut self, first_psn: impl FnOnce() -> Psn) -> Option<Result<(), Option<Failure>>> {
        match self {
            Self::Roce(connection) => connection.poll_completion(first_psn),
            Self::Iwarp(connection) => connection.as_mut()?.poll_completion().then_some(Ok(())),
        }
    }
}

impl Link {
    #[inline]
    pub fn roce(&mut self) -> Option<&mut roce::Connection> {
        if let Some(Wire::Roce(connection)) = &mut self.wire { Some(connection) } else { None }
    }

    #[inline]
    pub fn iwarp(&mut self) -> Option<&mut iwarp::Connection> {
        if let Some(Wire::Iwarp(connection)) = &mut self.wire { connection.as_deref_mut() } else { None }
    }

    /// For a queue pair that fails or is reset: gives up what is under way.
    pub fn abandon(&mut self, qp: &QueuePair) {
        match &mut self.wire {
            Some(Wire::Roce(connection)) => connection.abandon(qp),
            Some(Wire::Iwarp(connection)) => connection.take().into_iter().for_each(|connection| connection.close(qp)),
            None => {}
        }
    }

    /// The link to the address in `attributes`.
    pub fn open(qp: &QueuePair, attributes: &Attributes) -> Result<Self> {
        let (device, is_datagram) = (qp.device, qp.transport == Transport::Ud);
        if device.settings.link == LinkKind::Iwarp {
            return Ok(Self { wire: Some(Wire::Iwarp(None)), ..Self::default() });
        }
        let is_far = device.settings.always_wire || attributes.address.reach == Reach::OtherHost;
        // Without the wire, the local link fails requests to other hosts as an unplugged card would.
        let endpoint = match (is_far || is_datagram).then(|| device.open_wire()) {
            Some(Err(error)) if device.settings.always_wire => return Err(error),
            Some(Err(Error::LocalOnly)) if is_datagram => None,
            Some(Err(error)) => {
                report("wire", format_args!("QP {} reaches this host only: {error}", qp.qpn));
                None
            }
            opened => opened.transpose()?,
        };
        match endpoint.filter(|_| !is_datagram) {
            Some(endpoint) => {
                let connection = roce::Connection::open(endpoint, qp, attributes)?;
                Ok(Self { wire: Some(Wire::Roce(Box::new(connection))), ..Self::default() })
            }
            None => Ok(Self { local: LocalLink::open(qp, attributes), ..Self::default() }),
        }
    }

    #[inline]
    pub fn execute(
        &mut self,
        qp: &QueuePair,
        attributes: &mut Attributes,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<u32, Halt> {
        // A first datagram may be what makes this process meet one that records.
        if qp.device.is_recording.load(Relaxed) || self.local.is_stranger_to(request) {
            return self.execute_on_record(
                Scene { qp, attributes: *attributes, request, payload },
                attributes,
                attempt,
            );
        }
        self.local.execute(qp, attributes, request, payload, attempt)
    }

    #[inline(never)]
    fn execute_on_record(
        &mut self,
        scene: Scene<'_>,
        attributes: &mut Attributes,
        attempt: Attempt,
    ) -> Result<u32, Halt> {
        let Scene { qp, request, payload, .. } = scene;
        let is_recording = || qp.device.is_recording.load(Relaxed);
        if is_recording() {
            self.recorder.before(&scene);
        }
        let outcome = self.local.execute(qp, attributes, request, payload, attempt);
        if is_recording() {
            self.recorder.after(&scene, &outcome);
        }
        outcome
    }
}
