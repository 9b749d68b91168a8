//! Registered memory: regions and windows, the keys that name them, and this process's own access through those keys.

mod device_memory;
mod gather;
mod keys;
mod region;
mod settle;
mod window;

pub use device_memory::DeviceMemory;
pub use gather::{Gather, own_span, own_spans};
pub use keys::{Keys, random};
pub use region::{Advice, Memory, OwnedRegion, Region};
pub use window::{Window, WindowType};
