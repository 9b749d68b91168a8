//! Links carry a queue pair's requests to its peer. Validation comes before them, and completion after.

mod local;
mod recipient;
pub mod roce;
pub mod watch;

use std::time::Duration;

use crate::address::Reach;
use crate::{Attributes, Error, Failure, Payload, QueuePair, Result, SendRequest, Silence, Transport, report};
use local::LocalLink;
use roce::Connection;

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
    pub roce: Option<Box<Connection>>,
}

impl Link {
    /// The link to the address in `attributes`.
    pub fn open(qp: &QueuePair, attributes: &Attributes) -> Result<Self> {
        let (device, is_datagram) = (qp.device, qp.transport == Transport::Ud);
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
                Ok(Self { roce: Some(Box::new(Connection::open(endpoint, qp, attributes)?)), ..Self::default() })
            }
            None => Ok(Self { local: LocalLink::open(qp, attributes), roce: None }),
        }
    }

    #[inline(always)]
    pub fn execute(
        &mut self,
        qp: &QueuePair,
        attributes: &mut Attributes,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<u32, Halt> {
        self.local.execute(qp, attributes, request, payload, attempt)
    }
}
