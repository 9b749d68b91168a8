//! Formats and numbers that the specifications fix. No I/O and no `unsafe`.
#![forbid(unsafe_code)]

pub mod cm;
mod code;
pub mod iwarp;
pub mod mad;
mod numbers;
pub mod pcapng;
pub mod roce;
mod status;

pub use code::Code;
pub use numbers::{Gid, Lkey, Mtu, Psn, Qpn, Remote, Rkey, ack_timeout, rnr_delay};
pub use status::{AsyncEventType, WcStatus};
