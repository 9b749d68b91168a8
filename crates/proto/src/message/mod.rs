//! What the connected transports share: work requests, how they are cut into packets, and how packets are put back
//! together. Nothing here owns or copies a payload.

mod assembly;
mod run;
mod target;
pub mod transcript;
mod work;

pub(crate) use assembly::{Assembly, NotAccepted};
pub use run::Run;
pub use target::{NakReason, Received, Target, Violation};
pub(crate) use work::flush_of;
pub use work::{Route, Work};
