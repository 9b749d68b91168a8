//! What a process and its agent say to each other. Requests and replies alternate on one socket; notices come on a second.

use serde::{Deserialize, Serialize};
use sys::SharedSet;

use crate::{MAX_PROCESSES, ProcessId};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Comes with the socket for notices, the process's arena and, if it could open it, its `/proc/self/mem`.
    Join(ProcessId),
    /// Asks for the process that has this number.
    Introduce(usize),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Comes with the [`Board`].
    Welcome,
    /// Comes with the arena and memory file that the process joined with.
    Peer,
    Nobody,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Every thread of this process has ended, or it called `exec`.
    Left(ProcessId),
    /// The agent ended and another took its place. Notices may have been lost, and the board is new.
    Rejoined,
}

sys::shared_structs! {
    /// One page for the whole fabric. Each process sets its own bits; the agent clears those of the dead.
    pub struct Board {
        /// Processes that have ever attached a queue pair to a multicast group.
        pub multicast: SharedSet<{ MAX_PROCESSES / 64 }>,
    }
}
