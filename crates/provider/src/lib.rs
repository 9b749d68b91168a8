//! The libfabric provider, less its C: endpoints, matching, atomics and queues, on the engine's public calls.
//!
//! Two endpoints talk over a reliable connection, which an RDM endpoint makes when it first sends. One lock guards a
//! domain with all its objects, and comes before any of the engine's or an event queue's.

mod addresses;
mod atomic;
mod attendant;
mod completions;
mod connect;
mod connection;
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
mod operation;
mod passive;
mod receive;
mod region;
mod terms;
mod transmit;
mod wake;

pub use addresses::AddressVector;
pub use atomic::{AtomicForm, AtomicOperation};
pub use completions::{CompletionQueue, Entry};
pub use counter::{Counter, Counts};
pub use domain::Domain;
pub use endpoint::{Endpoint, Identity};
pub use error::{Error, Fault, Result};
pub use events::{Event, EventQueue, Refusal};
pub use memory::{Buffer, Buffers};
pub use passive::{PassiveEndpoint, Request};
pub use receive::Wanted;
pub use region::Region;
pub use terms::{EndpointKind, Terms, Version};
pub use transmit::{AtomicBuffers, Place, Style, Transfer};
pub use wake::Waiting;
