//! What a requester reports.

use wire::WcStatus;
use wire::roce::Opcode;

/// Counts a requester's work requests from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// What a response brought for a request's local buffer. Store it before polling for completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The packet's payload belongs at `offset`.
    Bytes {
        request: RequestId,
        offset: u32,
    },
    Atomic {
        request: RequestId,
        original: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub request: RequestId,
    pub result: Result<(), Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the peer did not answer, with a retry_cnt of {retries}")]
    RetryExceeded { retries: u8 },
    #[error("the peer had no receive posted, with an rnr_retry of {retries}")]
    RnrRetryExceeded { retries: u8 },
    #[error("the peer found the request invalid")]
    InvalidRequest,
    #[error("the peer refused the memory access")]
    RemoteAccess,
    #[error("the peer could not finish the request")]
    RemoteOperation,
    #[error("the peer's {opcode:?} packet with {payload} bytes does not match the request")]
    BadResponse { opcode: Opcode, payload: usize },
    #[error("the request failed on this side with {0}")]
    Local(WcStatus),
    #[error("the queue pair is in the error state")]
    Flushed,
}

impl Failure {
    pub fn status(self) -> WcStatus {
        match self {
            Self::RetryExceeded { .. } => WcStatus::RetryExceeded,
            Self::RnrRetryExceeded { .. } => WcStatus::RnrRetryExceeded,
            Self::InvalidRequest => WcStatus::RemoteInvalidRequest,
            Self::RemoteAccess => WcStatus::RemoteAccess,
            Self::RemoteOperation => WcStatus::RemoteOperation,
            Self::BadResponse { .. } => WcStatus::BadResponse,
            Self::Local(status) => status,
            Self::Flushed => WcStatus::Flushed,
        }
    }
}
