//! An InfiniBand subnet: its nodes, the agents that manage them, and the routing of MADs between programs.
//!
//! The agent emulates the switches, the subnet manager and every node's MAD layer. Data traffic does not pass through
//! it.

mod calls;
mod client;
mod mad_router;
mod mailbox;
mod manager;
mod pma;
mod sa;
mod sma;
mod topology;
mod traffic;

pub(crate) use calls::{Answer, Call};
pub use calls::{BadNodeName, Envelope, MAX_MESSAGE, NodeName, Peer, PortAddress, Registration, SubnetError};
pub use client::MadPort;
pub(crate) use client::Resources;
pub(crate) use manager::Manager;
pub use sma::{ADAPTER_CAPABILITIES, VENDOR_ID};
pub(crate) use topology::FIRST_ADAPTER;
pub use topology::SM_LID;
pub use traffic::Traffic;
