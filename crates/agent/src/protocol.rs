//! What a process and its agent say to each other. Requests and replies share one socket; notices come on a second.

use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use sys::SharedSet;

use crate::{Census, Identity, MAX_PROCESSES, Order, PortError, ProcessId, cm, subnet};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Comes with the socket for notices, the process's tally, and then its [`crate::Credentials`].
    Join {
        id: ProcessId,
        fabric: String,
        /// It was a member under an earlier agent, and will say what it held.
        survivor: bool,
        identity: Identity,
        captures: bool,
    },
    /// Asks for the process that has this number.
    Introduce(usize),
    /// Asks for a socket on the RoCE port, and so agrees to be reached from other hosts.
    BorrowPort,
    /// Has no reply.
    Cm(cm::Handle, cm::Call),
    Subnet(subnet::Call),

    /// The rest are a [`crate::Visitor`]'s, and name a process by its number.
    Census,
    Profile(usize),
    /// Comes with the socket for the process's answer. It has no reply, nor has the next.
    Order(usize, Order),
    SetPortDown(bool),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Comes with the [`Board`].
    Welcome,
    /// Comes with the credentials that the process joined with.
    Peer {
        captures: bool,
    },
    Nobody,
    /// Comes with the socket.
    Port(Result<(), PortError>),
    Subnet(Result<subnet::Answer, subnet::Refusal>),
    Census(Census),
    /// Comes with the process's tally and arena.
    Profile(Identity),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Every thread of this process has ended, or it called `exec`.
    Left(ProcessId),
    /// The agent ended and another took its place. Notices may have been lost, and the board is new.
    Rejoined,
    Cm(cm::Handle, cm::News),
    /// Comes with the socket to answer on.
    Order(Order),
}

sys::shared_structs! {
    /// One for the whole fabric. Each process sets its own entries; the agent clears those of the dead.
    pub struct Board {
        /// Processes that have ever attached a queue pair to a multicast group.
        pub multicast: SharedSet<{ MAX_PROCESSES / 64 }>,
        pub leases: cm::Leases,
        /// Packets from other hosts that were for no process, or were no valid management datagram.
        pub discarded: AtomicU64,
        /// `softfabric fault` has taken the port down for every process, those to come included.
        pub port_is_down: AtomicU32,
        pub traffic: subnet::Traffic,
    }
}
