//! Shows the device under `/sys/class/infiniband` and `/dev/infiniband`, where only a kernel driver could put it.
//!
//! The interposed C library calls redirect paths under those two prefixes to a tree of ordinary files. The tree is
//! written when a program first uses such a path, and is brought up to date when it uses one again.

mod contents;
mod open_files;
mod tree;

pub(crate) use contents::PEER_MEMORY;
pub use contents::{Entry, mad_device_number, own_entries};
pub use tree::redirect;
