//! The faults that a user can ask for, and who gets one.

mod injector;
mod schedule;
mod spec;

pub use injector::{Injected, Injector};
pub use schedule::Period;
pub use spec::{BadFault, Faults, errno_name};
pub(crate) use spec::{Rule, call_named};
