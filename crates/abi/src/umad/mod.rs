//! libibumad: one file for each family of calls.

pub(crate) mod adapter;
mod buffer;
pub(crate) mod issm;
mod port;
mod text;
