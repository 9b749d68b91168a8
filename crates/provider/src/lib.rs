//! The libfabric provider without its C interface: endpoints, matching, atomics and queues, built on the engine's
//! public API.
//!
//! Two endpoints talk over a reliable connection, which an RDM endpoint makes when it first sends. One lock guards a
//! domain and all its objects. Take it before any lock of the engine or of an event queue.

mod addresses;
mod atomic;
mod completions;
mod connect;
mod connection;
mod contexts;
mod counter;
mod domain;
mod endpoint;
mod error;
mod events;
pub mod flags;
mod frame;
pub mod limits;
mod matching;
mod memory;
mod one_sided;
mod operation;
mod passive;
mod progress;
mod pull;
mod receive;
mod region;
mod region_cache;
mod terms;
mod transmit;
mod wait_object;

pub use addresses::AddressVector;
pub use atomic::{AtomicForm, AtomicOperation};
pub use completions::{CompletionQueue, Entry};
pub use contexts::Role;
pub use counter::{Counter, Counts};
pub use domain::Domain;
pub use endpoint::{Endpoint, EndpointHandle};
pub use error::{Error, Fault, Result};
pub use events::{Event, EventFailure, EventQueue};
pub use memory::{Buffer, Buffers};
pub use passive::{PassiveEndpoint, Request};
pub use receive::ReceiveArgs;
pub use region::Region;
pub use terms::{Declined, EndpointKind, Terms, Version};
pub use transmit::{AtomicBuffers, FlagSource, RemoteRange, TransmitArgs};
pub use wait_object::WaitObject;
