//! The host's connection manager: the port spaces, and the InfiniBand CM on behalf of every process.
//!
//! A process sends [`Call`]s through its [`CmClient`] and receives [`CmNotice`] messages, each about one of its ids. Only the
//! calls that take or give up a port are answered, so a connection is made and closed with one-way messages.

mod client;
mod leases;
mod manager;
mod messages;
mod ports;
mod recovery;

pub use client::CmClient;
pub use leases::Leases;
pub use manager::Manager;
pub use messages::{Binding, Call, CmNotice, ConnectRequest, Family, Handle, Handshake, PortError, Service};
pub use proto::cm::{Event, Record};

/// An id among those of all processes: the process's number, and its name for the id.
pub type Owner = (usize, Handle);
