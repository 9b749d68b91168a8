//! The card, in software: domains, regions, queues and completions, and the links that carry requests between them.
//!
//! Objects follow verbs: each is made by a call that checks its arguments, and ended by a `destroy` that may refuse.
//! Locks are taken in the order queue pair, receive queue, completion queue, lane.

mod address;
mod arena;
mod bell;
mod capture;
mod channel;
pub mod check;
pub mod cm;
mod context;
mod cq;
mod device;
mod domain;
mod error;
mod events;
mod failure;
mod faults;
mod flags;
pub mod limits;
mod link;
mod memory;
mod multicast;
mod node;
mod pacing;
mod peer;
mod port;
mod progress;
mod qp;
mod receive_queue;
mod registry;
mod report;
mod request;
mod settings;
mod srq;
pub mod status;
mod teamwork;

pub use address::{Address, AddressAttributes, GRH_LENGTH};
pub use agent::{Fabric, Launch, subnet};
pub use arena::Arming;
pub use bell::Bell;
pub use capture::create_capture;
pub use channel::Channel;
pub use context::Context;
pub use cq::{CompletionQueue, CqOptions, clock};
pub use domain::{AddressHandle, Domain, Users, XrcDomain};
pub use error::{Error, Result};
pub use events::{AsyncEvent, EventSource};
pub use failure::{BindFault, Failure, FlushCause, KeyFault, Party, Refusal, Silence};
pub use faults::{BadFault, Faults, Injector, errno_name};
pub use flags::{Access, CompletionFlags, Mask, SendFlags};
pub use memory::{Advice, DeviceMemory, Memory, OwnedRegion, Region, Window, WindowType};
pub use node::Node;
pub use port::{GidEntry, Port};
pub use qp::{Attributes, Capacity, Modification, Poster, QpOptions, QpState, QueuePair, Queues, Transport};
pub use receive_queue::ReceivePoster;
pub use report::report;
pub use request::{
    Atomic, Binding, Completion, Destination, Extra, Opcode, Operation, Payload, PlainWrite, Remote, SendRequest, Sge,
};
pub use settings::{LinkKind, Settings, is_set};
pub use srq::{SharedReceiveQueue, SrqAttributes};
