//! What a process and its agent say to each other. Requests and replies share one socket; notices come on a second.

use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};
use sys::SharedSet;

use crate::{MAX_PROCESSES, PortError, ProcessId, cm, subnet};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Comes with the socket for notices, the process's arena and, if it could open it, its `/proc/self/mem`.
    Join {
        id: ProcessId,
        fabric: String,
        /// It was a member under an earlier agent, and will say what it held.
        survivor: bool,
    },
    /// Asks for the process that has this number.
    Introduce(usize),
    /// Asks for a socket on the RoCE port, and so agrees to be reached from other hosts.
    BorrowPort,
    /// Has no reply.
    Cm(cm::Handle, cm::Call),
    Subnet(subnet::Call),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Comes with the [`Board`].
    Welcome,
    /// Comes with the arena and memory file that the process joined with.
    Peer,
    Nobody,
    /// Comes with the socket.
    Port(Result<(), PortError>),
    Subnet(Result<subnet::Answer, subnet::Refusal>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Every thread of this process has ended, or it called `exec`.
    Left(ProcessId),
    /// The agent ended and another took its place. Notices may have been lost, and the board is new.
    Rejoined,
    Cm(cm::Handle, cm::News),
}

sys::shared_structs! {
    /// One for the whole fabric. Each process sets its own entries; the agent clears those of the dead.
    pub struct Board {
        /// Processes that have ever attached a queue pair to a multicast group.
        pub multicast: SharedSet<{ MAX_PROCESSES / 64 }>,
        pub leases: cm::Leases,
        /// Packets from other hosts that were for no process, or were no valid management datagram.
        pub discarded: AtomicU64,
        pub traffic: subnet::Traffic,
    }
}
