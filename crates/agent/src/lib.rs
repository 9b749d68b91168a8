//! The agent plays the kernel's part: it introduces the programs of one user on one fabric to each other, tells
//! them when one has ended, manages their connections and shares out the RoCE port. It is never on the data path.
//! This crate holds both ends of its protocol.
#![forbid(unsafe_code)]

mod capture;
mod client;
pub mod cm;
mod identity;
mod port;
mod protocol;
mod qp1;
mod server;
mod socket;
pub mod subnet;
mod tally;
mod visitor;

pub use capture::Capture;
pub use client::{Client, Credentials, Introduction, JoinError, Launch, Notices};
pub use identity::{BadFabricName, Fabric, MAX_PROCESSES, ProcessId, QP_SLOT_BITS};
pub use port::{PortError, probe_port};
pub use protocol::{Board, Notice};
pub use server::serve_standard_input;
pub use tally::{Counters, Meter, Tally};
pub use visitor::{Census, Identity, Order, Profile, Visitor};
