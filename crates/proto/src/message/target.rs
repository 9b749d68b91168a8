//! What a responder asks of the memory and the receive queue behind it.

use verbs::{Access, Atomic, ImmOrInvalidate, Remote};
use wire::roce::{Nak, Opcode};

/// Why a [`Target`] refused an operation. The target keeps the details, and itself completes a receive that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NakReason {
    #[error("the queue pair does not allow the operation, or the receive is too short")]
    InvalidRequest,
    #[error("the rkey does not allow the access")]
    Access,
    #[error("the receive's memory could not be written")]
    Operation,
}

/// Why a request cannot be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error(transparent)]
    Refused(#[from] NakReason),
    #[error("a {0:?} packet does not follow from the one before")]
    OpcodeSequence(Opcode),
    #[error("a payload of {0} bytes suits neither the path MTU nor the message's length; do both sides use one MTU?")]
    PayloadLength(usize),
    #[error("more reads and atomics are outstanding than max_dest_rd_atomic, which is {0}")]
    TooManyReads(u8),
}

impl Violation {
    pub fn nak(self) -> Nak {
        match self {
            Self::Refused(NakReason::Access) => Nak::RemoteAccess,
            Self::Refused(NakReason::Operation) => Nak::RemoteOperation,
            _ => Nak::InvalidRequest,
        }
    }
}

/// A message that consumed a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// A write with immediate data, as opposed to a send.
    pub written: bool,
    pub length: u32,
    pub tag: ImmOrInvalidate,
    pub solicited: bool,
}

/// The memory and the receive queue that a responder works on. An empty read or write touches no memory, so a target
/// checks only that it allows such requests. On XRC, the caller picks the target by each packet's `srq`.
pub trait Target {
    /// Checks a whole write before its first byte lands, and a read before each run of its responses.
    fn check(&mut self, access: Access, remote: Remote, length: u32) -> Result<(), NakReason>;

    /// Must check the key again: the region may have gone since the message began.
    fn write(&mut self, remote: Remote, bytes: &[u8]) -> Result<(), NakReason>;

    /// Returns the original value.
    fn atomic(&mut self, remote: Remote, atomic: Atomic) -> Result<u64, NakReason>;

    fn atomic_write(&mut self, remote: Remote, bytes: [u8; 8]) -> Result<(), NakReason>;

    /// No length means the whole region. `placement` is the access that the flush needs.
    fn flush(&mut self, remote: Remote, length: Option<u32>, placement: Access) -> Result<(), NakReason>;

    /// Takes the next receive, or returns `false` if none is posted. It stays claimed until `finish`, or until `place`
    /// refuses. On UC a lost packet abandons a message, and the next one starts over in the same receive.
    fn claim_receive(&mut self) -> Result<bool, NakReason>;

    fn place(&mut self, offset: u32, bytes: &[u8]) -> Result<(), NakReason>;

    fn finish(&mut self, received: Received) -> Result<(), NakReason>;

    /// As `finish`, for a target that shares its receives and takes one only when the message is whole. It returns `false`
    /// if none is left by then, and the last packet comes again.
    #[inline]
    fn try_finish(&mut self, received: Received) -> Result<bool, NakReason> {
        self.finish(received).map(|()| true)
    }
}
