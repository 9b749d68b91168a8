//! libibumad: one file for each family of calls.

mod adapter;
mod buffer;
mod port;
mod text;
