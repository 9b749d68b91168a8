//! What differs between processors. Each file defines the same items.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
compile_error!("softfabric runs on x86-64 and aarch64");

/// What [`call_on_stack`] calls.
pub type Entry = extern "C" fn(&mut &mut dyn FnMut());
