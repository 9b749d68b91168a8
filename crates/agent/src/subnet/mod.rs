//! An InfiniBand subnet: a graph of nodes and cables, the agents that manage it, and the routing of MADs between programs.
//!
//! The agent emulates the switches, a subnet manager and every node's MAD layer. Data does not pass through it: a process asks
//! where a LID leads, and asks again only when the subnet's generation has moved.

mod calls;
mod client;
mod counters;
mod faults;
mod forwarding;
mod graph;
mod inquiries;
mod link;
mod mad_router;
mod mailbox;
mod management;
mod manager;
mod picture;
mod pma;
mod port;
mod port_info;
mod routing;
mod sa;
mod service;
mod shared;
mod sma;
mod topology;
mod traffic;
mod traps;
mod tree;

pub(crate) use calls::{Answer, Call};
pub use calls::{Attachment, Envelope, MAX_MESSAGE, Membership, Peer, Plan, Registration, Route, SubnetError};
pub use client::{Calls, MadPort};
pub(crate) use client::{Resources, answer_in};
pub use counters::{BadCounter, Counter, PortCounters};
pub use faults::{Fault, Place};
pub use link::{BadLink, Link, Speed};
pub(crate) use mailbox::Body;
pub use picture::Picture;
pub use port::{
    CAPABILITIES_2, FULL_MEMBER, PKEYS, PhysicalState, PortAddress, PortState, PortStatus, VL_CAP, pkeys_match,
};
pub(crate) use service::{Caller, Output, Service};
pub use shared::{Flow, MAX_FLOWS, SharedSubnet};
pub use topology::{BadTopology, MAX_FILE_BYTES, NodeInfo, NodeSpec, Topology, VENDOR_ID};
pub use tree::{BadNodeName, NodeName};
