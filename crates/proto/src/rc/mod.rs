//! The reliable connected transport, and XRC, which is RC with a shared receive queue's number in each request.
//!
//! A queue pair has a [`Requester`] and a [`Responder`]. Give a packet to the first if its opcode's kind
//! `is_response`, else to the second. Both count packets in 64 bits, so that only [`unwrap_psn`] knows that PSNs wrap.

mod budget;
mod outcome;
mod requester;
mod responder;
mod responses;
mod timers;
mod window;

pub use budget::{Budget, Share};
pub use outcome::{Completion, Delivery, Failure, RequestId};
pub use requester::{Recoveries, Requester, RequesterConfig, Stall};
pub use responder::{AckNeed, Responder, ResponderConfig, Response};
pub use responses::stopped_nak;
pub use timers::ACK_TIMEOUT_FLOOR;
use wire::Psn;

/// Sequence numbers start at 2^24, so that a duplicate from before the first PSN does not make them underflow.
fn first_sequence(psn: Psn) -> u64 {
    1 << 24 | u64::from(psn.get())
}

/// The sequence number nearest to `near` that has this PSN.
fn unwrap_psn(psn: Psn, near: u64) -> u64 {
    let distance = (psn.get().wrapping_sub(near as u32) << 8) as i32 >> 8;
    near.wrapping_add_signed(distance.into())
}
