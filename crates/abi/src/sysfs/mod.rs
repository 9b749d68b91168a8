//! Shows the device under `/sys/class/infiniband` and `/dev/infiniband`, where only a kernel driver could put it.
//!
//! The C library's calls that take a path are replaced by ones that pass everything on, and lead those two prefixes into
//! a tree of ordinary files. The tree is made when a program first looks.

mod calls;
mod contents;
mod tree;
