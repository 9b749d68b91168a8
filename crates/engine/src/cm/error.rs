//! Why the connection manager refused a call.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;

use crate::error::Error as VerbsError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Verbs(#[from] VerbsError),
    /// From a [`super::Connectable`] that has written its own line.
    #[error("a call on the queue pair failed with errno {0}")]
    Reported(i32),
    #[error("the id has been destroyed")]
    Destroyed,
    #[error("the id is {is}, but must be {needed}")]
    WrongPhase { is: &'static str, needed: &'static str },
    #[error("the request has been withdrawn or rejected already")]
    NothingToReject,
    #[error("the request is over: its sender has given up or ended, or it has been answered already")]
    Withdrawn,
    #[error("{length} bytes of private data exceed the limit of {limit} for this call and port space")]
    PrivateData { length: usize, limit: usize },
    #[error("{0} is not an address of this host")]
    NotLocal(IpAddr),
    #[error("{0} is in use by another id on this fabric: choose another port, or 0 for any")]
    InUse(SocketAddr),
    #[error(
        "the port of {0} is in use by another id on this fabric, and a wildcard shares it with none: choose another port, or 0 for any"
    )]
    WildcardInUse(SocketAddr),
    #[error("{0} did not answer ARP or neighbour discovery in time: check the address and the link")]
    NoNeighbour(IpAddr),
    #[error("port {0} is below 1024, which on a real machine needs CAP_NET_BIND_SERVICE: choose a higher one")]
    PrivilegedPort(u16),
    #[error("every ephemeral port of this port space is in use: destroy some ids")]
    NoPortFree,
    #[error("the source {from} and the destination {to} are not both IPv4 or both IPv6")]
    MixedFamilies { from: IpAddr, to: IpAddr },
    #[error("the service ID {0:#x} is in no port space that this id may use: build it from RDMA_IB_PS_IB and a port")]
    ServiceId(u64),
    #[error("there is no route to {0}: {1}")]
    NoRoute(IpAddr, std::io::Error),
    #[error("{0} is reached over the wire, but {1}")]
    NoWire(IpAddr, VerbsError),
    #[error("on iWARP an id's port is a TCP port, and {0} cannot be had: {1}")]
    Tcp(SocketAddr, std::io::Error),
    #[error("{}", agent::NO_ANSWER)]
    NoAnswer,
    #[error("the connection failed before it was established: the id's next event says why")]
    Aborted,
    #[error("the connection is established already")]
    Established,
    #[error("the id has joined {0} already")]
    Joined(IpAddr),
    #[error("the id has not joined {0}")]
    NotJoined(IpAddr),
}

impl Error {
    /// For an interface that follows sockets, where a port that is taken is always EADDRINUSE.
    #[must_use]
    pub fn for_sockets(self) -> Self {
        if let Self::WildcardInUse(address) = self { Self::InUse(address) } else { self }
    }

    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Verbs(error) => return error.errno(),
            Self::Reported(errno) => return *errno,
            Self::NotLocal(_) | Self::WildcardInUse(_) | Self::NoPortFree | Self::NotJoined(_) => Errno::ADDRNOTAVAIL,
            Self::InUse(_) | Self::Joined(_) => Errno::ADDRINUSE,
            Self::NoRoute(_, error) | Self::Tcp(_, error) => Errno::from_io_error(error).unwrap_or(Errno::HOSTUNREACH),
            Self::NoWire(..) => Errno::HOSTUNREACH,
            Self::NoAnswer | Self::NoNeighbour(_) => Errno::TIMEDOUT,
            Self::ServiceId(_) => Errno::PROTONOSUPPORT,
            Self::PrivilegedPort(_) => Errno::ACCESS,
            Self::Aborted => Errno::CONNABORTED,
            Self::Established => Errno::ISCONN,
            Self::Destroyed
            | Self::NothingToReject
            | Self::Withdrawn
            | Self::WrongPhase { .. }
            | Self::PrivateData { .. }
            | Self::MixedFamilies { .. } => Errno::INVAL,
        };
        errno.raw_os_error()
    }
}
