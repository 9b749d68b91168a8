//! iWARP over a byte stream. [`negotiate`] agrees on a connection's [`Negotiated`]. A [`Deframer`] splits the incoming bytes
//! into segments. A [`Stream`] handles them, and says what to send. TCP is reliable, so there are no timers.

mod deframer;
pub mod negotiate;
mod requester;
mod responder;
mod stream;

pub use deframer::Deframer;
pub use negotiate::{Depths, Negotiated, ReadyToReceive};
pub use stream::{Fault, Host, Outgoing, Source, Stream};
