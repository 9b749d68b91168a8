//! RoCE v2: the link to other hosts, over UDP port 4791. The protocol's state machines are in `proto`; this joins them to
//! queues, memory and sockets.

mod ack_delay;
mod batch;
mod connection;
mod counts;
mod datagram;
mod endpoint;
mod far_end;
mod outlets;

pub use batch::{PacketSink, Path};
pub use connection::{Connection, service_of};
pub use datagram::{datagram_header, send_datagram};
pub use endpoint::Endpoint;
use endpoint::{Discard, Incoming};
