//! The messages between a process and its agent. Requests and replies share one socket, and notices come on a second.

use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};
use shm::SharedSet;
use verbs::Host;

use crate::{Command, Identity, MAX_PROCESSES, PortError, ProcessId, Summary, cm, subnet};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Comes with these descriptors: the socket for notices, the process's counters, and then its
    /// [`crate::Credentials`].
    Join {
        id: ProcessId,
        fabric: String,
        host: Host,
        /// The process was a member under an earlier agent, and will now restore its ports and connections.
        is_rejoining: bool,
        identity: Identity,
        captures: bool,
    },
    /// Asks for the credentials of the process that has this number.
    GetPeer(usize),
    /// Asks for a socket on the RoCE port, and so agrees to be reached from other hosts.
    BorrowPort(Option<std::net::IpAddr>),
    /// Has no reply.
    Cm(cm::Handle, cm::Call),
    Subnet(subnet::Call),
    OpenXrcDomain(u64, crate::XrcOpening),
    CloseXrcDomain(u64),

    /// This and the following requests come from a [`crate::Monitor`]. They name a process by its number.
    Summary(Host),
    ProcessInfo(usize),
    /// Comes with the socket for the process's answer. The agent does not reply to this or to [`Request::RecordFault`].
    Command(usize, Command),
    /// Names the fabric, the host and perhaps a device.
    RecordFault(String, Host, Option<String>, Command),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Comes with the [`FabricState`].
    Joined(crate::Outage),
    /// The agent has too few descriptors left for another process. This is its limit.
    NoRoom(u64),
    Done(bool),
    /// Comes with the credentials that the process joined with.
    Peer {
        captures: bool,
    },
    NoSuchProcess,
    /// Comes with the socket.
    Port(Result<(), PortError>),
    /// Holds a result of a `subnet::Answer`, which may be long.
    Subnet(subnet::Body),
    Summary(Box<Summary>),
    /// Comes with the descriptors of the process's counters and arena.
    ProcessInfo(Identity),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Every thread of this process has ended, or it called `exec`.
    Left(ProcessId),
    /// The agent ended and another took its place. Notices may have been lost, and the [`FabricState`] is a new one.
    Rejoined,
    Cm(cm::Handle, cm::CmNotice),
    /// Something has happened to the port with this number, on a subnet.
    Port(u8, wire::AsyncEventType),
    /// The subnet's routes may have changed.
    Routes,
    /// Comes with the socket to answer on.
    Command(Command),
}

sys::shared_structs! {
    /// The shared memory that all processes of a fabric map. Each sets its own entries, and the agent clears those of
    /// processes that have ended.
    pub struct FabricState {
        /// Processes that have ever attached a queue pair to a multicast group.
        pub multicast: SharedSet<{ MAX_PROCESSES / 64 }>,
        pub leases: cm::Leases,
        /// Packets from other hosts that were for no process, or were no valid management datagram.
        pub discarded: AtomicU64,
        pub subnet: subnet::SharedSubnet,
    }
}
