//! What the drop-in library does around a program's calls, apart from the RDMA work itself.
//!
//! The exported symbols are in the `abi` crate, which calls into this one.

mod device;
pub mod hook;
pub mod interpose;
pub mod leak_check;
pub mod netlink;
pub mod pages;
mod port;
pub mod sysfs;
mod trace;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use device::{Describe, Device, Port};
pub use port::{link_of, port_attributes};
pub use trace::Argument;

/// Runs `work` so that the program cannot notice: errno is preserved, cancellation is deferred, and a panic becomes
/// `None`.
fn isolated<T>(work: impl FnOnce() -> T) -> Option<T> {
    let errno = std::io::Error::last_os_error().raw_os_error();
    let outcome = catch_unwind(AssertUnwindSafe(|| sys::uncancellable(work))).ok();
    sys::set_errno(errno.unwrap_or(0));
    outcome
}
