//! RDMA in safe Rust, with no card, kernel module or root, and nothing to install.
//!
//! A program that uses this crate is on the same fabric as one under `softfabric run`, and can connect to it.
//!
//! ```
//! use softfabric::{Device, Setup};
//!
//! let device = Device::private()?;
//! let listener = device.listen(([127, 0, 0, 1], 0))?;
//! let mut client = device.start_connect(listener.address(), Setup::new())?;
//! let server = std::thread::spawn({
//!     let inbox = device.buffer(64)?;
//!     move || listener.next_request()?.accept(Setup::new().receive(inbox))?.next_message()
//! });
//!
//! client.wait_until_ready()?;
//! client.send(device.buffer_from(b"hello")?)?.wait()?;
//! assert_eq!(&server.join().unwrap()?[..], b"hello");
//! # Ok::<(), softfabric::Error>(())
//! ```
//!
//! # Memory
//!
//! A request takes its [`Buffer`], and gives it back in its [`Completion`] or its [`Error`]. Memory that peers may read
//! or write is [`Exposed`], and is reached only by copies.
//!
//! # Async
//!
//! With the `tokio` feature a request can be awaited, and each blocking call has a twin whose name ends in `_async`.
//!
//! For another runtime, a [`Listener`], a [`Connection`] and a [`DatagramSocket`] each have one descriptor for life. After a
//! `try_` method has found nothing, that descriptor turns readable when it is worth calling again.

#![deny(missing_docs)]

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;

#[cfg(feature = "tokio")]
mod asynchronous;
mod atomic_copy;
mod buffer;
mod completion;
mod connection;
mod datagram;
mod deadline;
mod device;
mod error;
mod exposed;
mod handshake;
mod listener;
mod path;
mod queues;
mod shared_receives;

pub use buffer::Buffer;
pub use completion::{Completion, Done, Pending, RequestId};
pub use connection::Connection;
pub use datagram::{DatagramSocket, Peer};
pub use device::{Device, Link, Options};
pub use error::{Error, ErrorKind, RejectReason, Result};
pub use exposed::{Access, Exposed, Remote};
pub use handshake::Setup;
pub use listener::{Listener, Request};
pub use path::Path;
pub use shared_receives::SharedReceiveQueue;
