//! The connection manager on iWARP. An id's port is a TCP port, so the kernel keeps the ports and no agent takes part.
//!
//! Its state is part of the table of ids, and no system call on it blocks. `calls` does what the program asks; a thread
//! runs `handshakes`; a connection whose handshake is done goes to its queue pair.

mod calls;
mod handshakes;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use agent::cm::{Event, Handle};
use proto::iwarp::{Depths, Negotiated};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sys::epoll::Epoll;
use sys::tcp::Socket;
use wire::cm::CmEventType;
use wire::iwarp::Frame;

use super::ports::Local;
use super::{Error, Result};
use crate::error::{Error as VerbsError, NOT_ON_IWARP};

/// The sockets of a process's ids.
pub(super) struct Sockets {
    epoll: Arc<Epoll>,
    /// Tells the thread of a deadline that is sooner than those it knows.
    waker: crate::event_fd::EventFd,
    thread: sys::JoinHandle,
    stages: HashMap<Handle, Stage>,
    /// Entries outlast their reasons, so each is checked against its stage when it is due.
    deadlines: BTreeSet<(Instant, u64)>,
    /// Connections that had yet to send their request when last seen, oldest first.
    incoming: VecDeque<Handle>,
    newest_revision: u8,
    timeout: Duration,
}

enum Stage {
    /// There are further sockets where a wildcard stands for several loopback addresses.
    Bound(Socket, Vec<Socket>),
    Dialling(Dial),
    /// A connection that has come in and is no id yet.
    Incoming {
        socket: Socket,
        listener: Handle,
        peer: SocketAddr,
        input: Vec<u8>,
        deadline: Instant,
    },
    Requested(Arc<Socket>, Frame),
    Replied(Arc<Socket>, Negotiated),
    /// The queue pair owns it.
    Open(Weak<Socket>),
}

/// The active side's handshake.
struct Dial {
    /// Absent during the pause before another attempt.
    socket: Option<Socket>,
    source: SocketAddr,
    destination: SocketAddr,
    revision: u8,
    depths: Depths,
    private: Vec<u8>,
    has_asked: bool,
    input: Vec<u8>,
    began: Instant,
}

pub(super) fn unsupported() -> Error {
    VerbsError::Unsupported(NOT_ON_IWARP).into()
}

pub(super) fn check_destination(local: &Local, to: IpAddr) -> Result<()> {
    if to.is_multicast() {
        Err(unsupported())
    } else if local.process().settings.local_only && !to.is_loopback() {
        Err(Error::NoWire(to, VerbsError::LocalOnly))
    } else {
        Ok(())
    }
}

/// Each request that waits holds a descriptor, and peers must not be able to take all of the program's.
pub(super) fn descriptors_for_requests() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| (limit / 2) as usize)
}

pub(super) fn rejection() -> Event {
    Event::Failed { errno: Errno::CONNREFUSED.raw_os_error(), private: Vec::new() }
}

/// The event that Linux raises for a handshake that ends with this errno.
pub(super) fn kind_of_failure(errno: i32) -> CmEventType {
    match Errno::from_raw_os_error(errno) {
        Errno::CONNREFUSED | Errno::CONNRESET => CmEventType::Rejected,
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => CmEventType::Unreachable,
        _ => CmEventType::ConnectError,
    }
}
