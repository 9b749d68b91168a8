//! iWARP: each queue pair has a TCP connection of its own, which the connection manager makes and hands over.

mod connection;
mod endpoint;
mod host;
mod outbox;

pub use connection::{Connection, Ending, Handover, Trouble};
pub use endpoint::Endpoint;
