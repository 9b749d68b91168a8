//! The drop-in C libraries, as one shared object. This crate only translates between C and the engine.
//!
//! # Pointers
//!
//! Every entry point trusts its caller as far as the call's manual page does: a pointer is null or points at a live
//! value of its type, and a handle came from this library and has not been destroyed. The same holds for the
//! pointers inside those values, and a borrow made from one ends before the program may free or change its target.
//!
//! A function that relies on these rules is an `unsafe fn`. Unless it says more, they are its whole precondition.

#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "the unsafe functions share one precondition, so a block around each call between them would only repeat it"
)]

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

/// Connecting and sending allocate, and must not fail where the address space is full.
#[global_allocator]
static ALLOCATOR: sys::reserve::Allocator = sys::reserve::Allocator;
