//! The card, in software: domains, regions, queues and completions, and the links that carry requests between them.
//!
//! Objects follow verbs: each is made by a call that checks its arguments, and ended by a `destroy` that may refuse.
//! Locks are taken in this order: the list of outgoing rings, queue pair, incoming rings, one outgoing ring, receive
//! queue, completion queue.
//!
//! No two modules depend on each other. `docs/architecture.md` has the layers.

mod capture;
pub mod check;
pub mod cm;
mod context_state;
mod cq;
mod device;
mod error;
mod event_fd;
mod events;
mod faults;
mod fifo;
mod link;
mod mr;
mod poll_owner;
mod port;
mod process;
mod qp;
mod registry;
mod report;
mod responder;
mod rq;
mod settings;
pub mod status;
pub mod tally;

pub use agent::{Fabric, Launch, XrcOpening, subnet};
pub use cq::{Channel, CompletionQueue, CqOptions};
pub use device::{Adapter, Context, cm_channel, cm_channel_on, device_status, is_present};
pub use error::{Error, Result};
pub use event_fd::EventFd;
pub use events::{AsyncEvent, EventSource};
pub use faults::{BadFault, Faults, Injected, Injector, Period, errno_name};
pub use mr::{
    AddressHandle, Advice, DeviceMemory, Domain, Exportable, Memory, OwnedRegion, Region, Window, WindowType, XrcDomain,
};
pub use port::{GidEntry, Port};
pub use qp::{Poster, QueuePair, Queues};
pub use registry::UseCount;
pub use report::{note, report};
pub use rq::{ReceivePoster, SharedReceiveQueue, SrqAttributes};
pub use settings::{BadDevice, DeviceSpec, LinkKind, PKEY_LIST, Settings, is_set, own_host, parse_pkeys};
pub use shm::{Arming, LEAST_FILE_BYTES as SHARED_FILE_BYTES};
pub use sys::clock;
pub use verbs::*;
