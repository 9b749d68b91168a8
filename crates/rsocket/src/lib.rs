//! rsockets: stream and datagram sockets over RDMA, which speak librdmacm's protocol.
//!
//! The program's own calls move the data. One thread for the whole process answers the connection manager, so that a
//! connection is made before the server accepts it, and reads the UDP sockets through which datagram peers meet.
//!
//! No function here sleeps on the program's behalf. One that must wait returns [`Step::Sleep`], and is called again
//! with the same [`Call`] afterwards. The caller can therefore sleep where a thread may be cancelled.

#![deny(unsafe_code)]

mod connection;
mod datagram;
mod epoll;
mod error;
mod iomap;
#[allow(unsafe_code)]
mod kernel;
#[allow(unsafe_code)]
mod memory;
mod options;
mod poll;
mod protocol;
mod queues;
mod service;
mod sizes;
mod sleep;
mod socket;
mod stream;
mod table;
mod transfer;

pub use epoll::Epoll;
pub use error::{Error, Result};
pub use poll::{poll, select};
pub use sleep::{Call, Sleep, Step};
pub use socket::Socket;
pub use table::{close, epoll, socket};
pub use transfer::Received;
