//! librdmacm: one file for each family of calls. Verbs objects are made through the exported verbs, as a program would.

mod address;
mod addrinfo;
mod channel;
mod connection;
pub(crate) mod device;
mod endpoint;
mod event;
mod id;
mod queues;
pub(crate) mod sockaddr;
