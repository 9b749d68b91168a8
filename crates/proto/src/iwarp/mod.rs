//! iWARP over a byte stream. [`negotiate`] settles a connection's [`Terms`]; a [`Deframer`] cuts what arrives into
//! segments; a [`Stream`] acts on them, and says what to send. TCP is reliable, so there are no timers.

mod deframer;
pub mod negotiate;
mod requester;
mod responder;
mod stream;

pub use deframer::Deframer;
pub use negotiate::{Depths, Greeting, Terms};
pub use stream::{Fault, Host, Outgoing, Source, Stream};
