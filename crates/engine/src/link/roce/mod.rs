//! RoCE v2: the link to other hosts, over UDP port 4791. The protocol's state machines are in `proto`; this joins them to
//! queues, memory and sockets.

mod batch;
mod connection;
mod datagram;
mod endpoint;
mod far_end;
mod tap;

pub use connection::{Connection, Trouble, service_of};
pub use datagram::{datagram_header, receive_datagram, send_datagram};
pub use endpoint::{Discard, Endpoint, Incoming};
