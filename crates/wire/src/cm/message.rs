//! Connection manager messages as values.

use serde::{Deserialize, Serialize};

use super::{PrivateData, ServiceId, limit};
use crate::{Gid, Mtu, Psn, Qpn};

/// One side's name for a connection. Zero stands for "not known yet".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    Rc,
    Uc,
    Xrc,
}

/// Enhanced connection establishment: options whose meaning a vendor defines. A vendor ID of zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ece {
    /// 24 bits.
    pub vendor_id: u32,
    pub options: u32,
}

/// What the sender of a REQ or REP says of its queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The device's node GUID.
    pub guid: u64,
    pub qpn: Qpn,
    /// The sender's `rq_psn`, and so the receiver's `sq_psn`.
    pub receive_psn: Psn,
    /// Reads and atomics that the sender serves at once.
    pub responder_resources: u8,
    /// Reads and atomics that the sender issues at once.
    pub initiator_depth: u8,
    /// The `rnr_retry` that the *receiver* is to use: 3 bits.
    pub rnr_retry: u8,
    pub flow_control: bool,
    pub srq: bool,
    pub ece: Ece,
}

/// The primary path, as the sender of the REQ sees it. GIDs alone route it: its LIDs are permissive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub source: Gid,
    pub destination: Gid,
    pub mtu: Mtu,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// The queue pairs' `timeout`: 5 bits.
    pub ack_timeout: u8,
}

/// A request for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Req {
    pub service: ServiceId,
    pub transport: Transport,
    pub endpoint: Endpoint,
    pub path: Path,
    /// Both queue pairs' `retry_cnt`: 3 bits.
    pub retry_count: u8,
    /// How long either side waits for an answer, coded as an ACK timeout. Linux uses [`Req::RESPONSE_TIMEOUT`].
    pub response_timeout: u8,
    /// How often either side repeats a message: 4 bits.
    pub max_retries: u8,
    pub private: PrivateData<{ limit::REQ }>,
}

impl Req {
    /// 4.3 s.
    pub const RESPONSE_TIMEOUT: u8 = 20;
    pub const MAX_RETRIES: u8 = 15;
}

/// The message that an MRA or REJ answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Req,
    Rep,
    Other,
}

/// Reasons and statuses are numbers, so that unknown ones survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Req(Req),
    /// The message arrived, and its answer may take `service_timeout` more.
    Mra {
        subject: Subject,
        service_timeout: u8,
    },
    /// A REJ for a timeout carries the sender's `guid`, by which Linux finds a request whose ID the sender never learnt.
    Rej {
        subject: Subject,
        reason: u16,
        guid: Option<u64>,
        private: PrivateData<{ limit::REJ }>,
    },
    /// An XRC target's number travels in another field than other queue pairs'.
    Rep {
        endpoint: Endpoint,
        xrc: bool,
        private: PrivateData<{ limit::REP }>,
    },
    Rtu,
    /// `qpn` is the receiver's.
    Dreq {
        qpn: Qpn,
    },
    Drep,
    SidrReq {
        service: ServiceId,
        private: PrivateData<{ limit::SIDR_REQ }>,
    },
    SidrRep {
        service: ServiceId,
        status: u8,
        qpn: Qpn,
        qkey: u32,
        private: PrivateData<{ limit::SIDR_REP }>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub transaction: u64,
    /// Absent from a SIDR_REP.
    pub sender: CommId,
    /// Absent from a REQ and a SIDR_REQ.
    pub receiver: CommId,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("a management datagram of {0} bytes is too short")]
    Truncated(usize),
    #[error("not a message of version 2 of the connection manager")]
    OtherClass,
    #[error("the connection manager's attribute {0:#x} is not supported")]
    Attribute(u16),
    /// The request is invalid, but enough of it was decoded to answer with a REJ.
    #[error("a connection request with an {}", crate::Code::label(*.reason).to_string_lossy())]
    BadRequest { transaction: u64, sender: CommId, reason: super::RejectReason },
}
