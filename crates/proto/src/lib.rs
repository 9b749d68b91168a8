//! Protocol state machines. Inputs are `handle_*`, outputs `poll_*`, and time is an argument.
#![forbid(unsafe_code)]

pub mod cm;
pub mod iwarp;
pub mod message;
pub mod query;
pub mod rc;
pub mod rmpp;
pub mod uc;
