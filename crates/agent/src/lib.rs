//! The agent does the kernel's work for the programs of one user on one fabric. It passes descriptors between them,
//! tells them when one has ended, manages their connections and shares the RoCE port among them. It is never on the
//! data path. This crate holds both ends of its protocol.
#![forbid(unsafe_code)]

mod capture;
mod client;
pub mod cm;
mod counters;
mod identity;
mod monitor;
mod port;
mod protocol;
mod qp1;
mod server;
mod socket;
pub mod subnet;

pub use capture::Capture;
pub use client::{Client, Credentials, Introduction, JoinError, Launch, Notices};
pub use counters::{Counters, Meter, Tally};
pub use identity::{BadFabricName, Fabric, MAX_PROCESSES, ProcessId, QP_SLOT_BITS};
pub use monitor::{Identity, Order, Profile, Summary, Visitor};
pub use port::{PortError, probe_port};
pub use protocol::{Board, Notice};
pub use server::serve_standard_input;
