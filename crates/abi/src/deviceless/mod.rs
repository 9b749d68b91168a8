//! The calls of libibverbs that need no device.

mod fork;
mod kernel_structs;
mod names;
mod rates;
mod sysfs;
