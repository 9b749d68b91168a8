//! The InfiniBand connection manager: every connection of one host, on both the active and the passive side.
//!
//! It knows nothing of ports or queue pairs' states. After any call, drain [`Cm::poll_request`], [`Cm::poll_event`]
//! and [`Cm::poll_transmit`], and call [`Cm::handle_timeout`] at [`Cm::poll_timeout`]. A MAD for this host goes straight
//! back into [`Cm::handle_mad`]. Every id, whether a call returned it or a request brought it, lives until [`Cm::release`].

mod calls;
mod incoming;
mod record;
mod table;

use std::time::Duration;

pub use record::Record;
use serde::{Deserialize, Serialize};
pub use table::Cm;
use wire::cm::{CommId, Endpoint, PrivateData, Req, ServiceId, TooLong, limit};
use wire::mad::Mad;
use wire::{Gid, Qpn};

/// How long a closed connection stays in the timewait state.
pub const TIMEWAIT: Duration = Duration::from_millis(500);
/// How many released ids are kept to repeat their final answer. Beyond that the oldest is forgotten, so that requests which
/// are refused cost no more memory however fast they come. If its answer was lost, its request counts as a new one.
pub const MAX_LINGERING: usize = 32_768;

/// A MAD for the caller to carry.
#[derive(Clone, Debug)]
pub struct Transmit {
    pub source: Gid,
    pub destination: Gid,
    pub mad: Mad,
}

/// What a new id asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Answer with [`Cm::accept`] or [`Cm::reject`].
    Connection(Req),
    /// A datagram service's address. Answer with [`Cm::accept_lookup`] or [`Cm::reject`].
    Lookup { source: Gid, destination: Gid, service: ServiceId, private: PrivateData<{ limit::SIDR_REQ }> },
}

/// What happens to a connection or a lookup. It reaches the id's process as it is, and iWARP's handshakes raise it too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The peer accepted. Ready the queue pair, then [`Cm::establish`]; or [`Cm::reject`].
    Reply {
        endpoint: Endpoint,
        private: Vec<u8>,
    },
    /// On the passive side only: the active side is established by its own call.
    Established,
    Rejected {
        reason: u16,
        private: Vec<u8>,
    },
    /// On iWARP, which has no reject reasons, every handshake that fails ends in this.
    Failed {
        errno: i32,
        private: Vec<u8>,
    },
    /// The handshake ran out of retries.
    Unreachable,
    /// Comes once, whichever side began. If the peer did, it waits for [`Cm::disconnect`] or [`Cm::release`].
    Disconnected,
    /// The first DREQ has had no answer, and is being repeated.
    DisconnectUnanswered,
    /// Comes in place of [`Event::Disconnected`] when the DREQ has run out of retries.
    DisconnectTimedOut,
    /// Comes [`TIMEWAIT`] after this side has finished disconnecting.
    TimewaitExit,
    /// `status` is the number of a [`wire::cm::SidrStatus`].
    LookupReply {
        status: u8,
        qpn: Qpn,
        qkey: u32,
        private: Vec<u8>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    Timewait,
    SidrSent,
    SidrReceived,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no connection has the ID {:#x}", .0.0)]
    UnknownId(CommId),
    #[error("the call does not suit a connection in the state {0:?}")]
    WrongState(State),
    #[error(transparent)]
    PrivateData(#[from] TooLong),
}
