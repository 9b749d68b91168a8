//! The messages between a process and the connection manager. Each concerns one id.

use std::net::SocketAddr;

use proto::cm::{Event, Record};
use serde::{Deserialize, Serialize};
use wire::Qpn;
use wire::cm::{Endpoint, Path, PortSpace, RejectReason, Transport};

/// A process's name for an id. It counts its own up from one; those of incoming requests have the top bit set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Handle(pub u64);

/// The kind of address that an id uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Family {
    /// `AF_INET` or `AF_INET6`. A request's private data begins with the IP header of the RDMA CM.
    #[default]
    Ip,
    /// `AF_IB`. A GID takes the place of the IP address, and all the private data is the program's.
    Ib,
}

/// A claim to a port. Port 0 asks for any free one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub family: Family,
    pub space: PortSpace,
    pub address: SocketAddr,
    /// Shares the address with other such ids, until one of them listens.
    pub reuse: bool,
    /// The IPv6 wildcard leaves IPv4 out.
    pub ipv6_only: bool,
}

/// What a listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    Connections,
    Datagrams,
}

/// What a REQ says beyond a SIDR_REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handshake {
    pub transport: Transport,
    pub endpoint: Endpoint,
    pub path: Path,
    pub retry_count: u8,
}

/// A request for a connection or, with no handshake, for a datagram service's address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectRequest {
    pub family: Family,
    pub space: PortSpace,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub handshake: Option<Handshake>,
    pub private: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// The agent answers this, [`Call::Listen`], [`Call::Unbind`] and [`Call::Ping`] with [`CmNotice::Answer`].
    Bind(Binding),
    Listen(Service),
    Unbind,
    Ping,

    Connect {
        connect_request: Box<ConnectRequest>,
        is_local: bool,
    },
    Accept {
        endpoint: Endpoint,
        private: Vec<u8>,
    },
    AcceptLookup {
        qpn: Qpn,
        qkey: u32,
        private: Vec<u8>,
    },
    Reject {
        reason: RejectReason,
        private: Vec<u8>,
    },
    Establish,
    /// Data has arrived, so the passive side need not wait for the RTU.
    Notify,
    Disconnect,
    Release,

    /// After the agent is replaced, a process restores its ports and connections, and then sends [`Call::Restored`].
    RestorePort(Binding, Option<Service>),
    RestoreConnection {
        record: Record,
        is_local: bool,
    },
    Restored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortError {
    InUse,
    /// The port is taken, and one of the two addresses is the wildcard.
    WildcardInUse,
    NoneFree,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CmNotice {
    /// The port that the call concerned.
    Answer(Result<u16, PortError>),
    /// Comes under the handle of a new id.
    Request { listener: Handle, connect_request: Box<ConnectRequest> },
    /// A reply and the establishment come with what a new agent would need to take the connection over.
    Event(Event, Option<Record>),
}
