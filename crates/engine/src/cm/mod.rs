//! The RDMA connection manager as a program sees it: ids, event channels, and queue pairs' attributes.
//!
//! The ids of a process are entries of one table under one lock, which is never held across a call to a queue pair.
//! The protocol runs in the id's `backend`, which is the agent or `iwarp`. Events from both come back through `notices`.

mod af_ib;
mod attributes;
mod backend;
mod by_agent;
mod channel;
mod connection;
mod entry;
mod error;
mod groups;
mod id;
mod inject;
mod iwarp;
mod manager;
mod notices;
mod ports;
mod resolve;
mod route;
mod subnet;
mod table;

pub use af_ib::IbAddress;
pub use attributes::{Connectable, UDP_QKEY};
pub use channel::{Channel, Detail, Event};
pub use connection::Parameters;
pub use error::{Error, Result};
pub use id::{Id, IdOption, Route};
pub(crate) use manager::Manager;
pub use route::source_for;
pub use subnet::SubnetPath;
