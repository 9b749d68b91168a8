//! The plain types of verbs, and the tables that the specification gives for them. Nothing here has state or does I/O.

mod address;
mod attributes;
pub mod card;
mod failure;
mod flags;
mod gid_layout;
mod hosts;
pub mod limits;
pub mod mlx5;
pub mod opcodes;
mod request;
pub mod transitions;

pub use address::{Address, AddressAttributes, GRH_LENGTH, Reach};
pub use attributes::{AlternatePath, Attributes, Capacity, Modification, QpOptions};
pub use failure::{BindFault, Failure, FlushCause, KeyFault, NakReason, NoResponse, RemoteQp};
pub use flags::{Access, CompletionFlags, Mask, SendFlags};
pub use gid_layout::GidLayout;
pub use hosts::{BadHostName, Cut, Host, MAX_HOSTS};
pub use request::*;
pub use transitions::{QpState, Transport};

/// An argument that one of the tables rules out. Its errno is EINVAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("{what} has the unknown bits {bits:#x}")]
    UnknownFlags { what: &'static str, bits: u32 },
    #[error("a queue pair cannot go from {from} to {to}: the way up is RESET, INIT, RTR, RTS")]
    NoTransition { from: QpState, to: QpState },
    #[error("{from} to {to} needs {missing}")]
    MissingAttributes { from: QpState, to: QpState, missing: Mask },
    #[error("{from} to {to} does not take {extra} on a queue pair of type {transport}")]
    ExtraAttributes { from: QpState, to: QpState, extra: Mask, transport: Transport },
}
