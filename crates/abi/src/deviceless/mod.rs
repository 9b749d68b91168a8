//! The calls of libibverbs that need no device.

mod fork;
mod kernel_forms;
mod names;
mod rates;
mod sysfs;
