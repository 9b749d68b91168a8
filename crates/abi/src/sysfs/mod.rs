//! Shows the device under `/sys/class/infiniband` and `/dev/infiniband`, where only a kernel driver could put it.
//!
//! `interposed` leads those two prefixes into a tree of ordinary files, which is made when a program first looks.

mod contents;
mod tree;

pub use tree::{PREFIXES, redirect};
