//! The reliable connected transport, and XRC, which is RC with a shared receive queue's number in each request.
//!
//! A queue pair has a [`Requester`] and a [`Responder`]. Give a packet to the first if its opcode's kind
//! `is_response`, else to the second. Both count packets in 64 bits, so that only [`unwrap_psn`] knows that PSNs wrap.

mod answers;
mod outcome;
mod requester;
mod responder;
mod timers;
mod window;

pub use outcome::{Completion, Delivery, Failure, RequestId};
pub use requester::{Requester, RequesterConfig};
pub use responder::{AckNeed, Responder, ResponderConfig, Response};
pub use timers::ACK_TIMEOUT_FLOOR;
use wire::Psn;

/// Counts start one lap in, which leaves room below the first for duplicates.
fn first_sequence(psn: Psn) -> u64 {
    1 << 24 | u64::from(psn.get())
}

/// The count nearest to `near` that has this PSN.
fn unwrap_psn(psn: Psn, near: u64) -> u64 {
    let distance = (psn.get().wrapping_sub(near as u32) << 8) as i32 >> 8;
    near.wrapping_add_signed(distance.into())
}
