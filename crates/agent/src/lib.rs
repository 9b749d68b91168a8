//! The agent plays the kernel's part: it introduces the programs of one user on one fabric to each other, and tells
//! them when one has ended, and manages their connections. It is never on the data path. This crate holds both ends of its protocol.
#![forbid(unsafe_code)]

mod client;
pub mod cm;
mod identity;
mod protocol;
mod server;
mod socket;

pub use client::{Client, Credentials, Introduction, JoinError, Launch, Notices};
pub use identity::{BadFabricName, Fabric, MAX_PROCESSES, ProcessId};
pub use protocol::{Board, Notice};
pub use server::serve_standard_input;
