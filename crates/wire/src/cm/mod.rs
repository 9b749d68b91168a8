//! The InfiniBand connection manager's messages, and what the RDMA CM adds to them.

mod codes;
mod ip;
mod layout;
mod message;
mod private;

pub use codes::{CmEventType, CmTransport, RejectReason, SidrStatus, reject_text};
pub use ip::{IpHeader, PortSpace, ServiceId};
pub use message::{Body, CommId, DecodeError, Ece, Endpoint, Message, Path, Req, Subject, Transport};
pub use private::{PrivateData, TooLong, limit};
