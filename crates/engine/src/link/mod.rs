//! Links carry a queue pair's requests to its peer. Validation comes before them, and completion after.

mod local;

use std::time::Duration;

use crate::{Attributes, Failure, Payload, QueuePair, Result, SendRequest, Silence};
use local::LocalLink;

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
    local: LocalLink,
}

impl Link {
    /// The link to the address in `attributes`.
    pub fn open(qp: &QueuePair, attributes: &Attributes) -> Result<Self> {
        Ok(Self { local: LocalLink::open(qp, attributes) })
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
