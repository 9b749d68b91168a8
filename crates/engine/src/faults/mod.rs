//! The faults that a user can ask for.

mod schedule;
mod spec;

pub use schedule::Period;
pub use spec::{BadFault, Faults, errno_name};
pub(crate) use spec::{Rule, call_named};
