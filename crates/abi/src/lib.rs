//! The drop-in C libraries, as one shared object. This crate only translates between C and the engine.
//!
//! # Pointers
//!
//! Every entry point trusts its caller as far as the call's manual page does: a pointer is null or points at a live
//! value of its type, and a handle came from this library and has not been destroyed.

mod deviceless;
mod failure;
pub mod guard;
#[cfg(not(test))]
mod interposed;
mod libfabric;
mod rdmacm;
mod rsocket;
mod umad;
mod unsupported;
mod verbs;
