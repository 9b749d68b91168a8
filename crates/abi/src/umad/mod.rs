//! libibumad: one file for each family of calls.

pub(crate) mod adapter;
mod buffer;
mod port;
mod text;
