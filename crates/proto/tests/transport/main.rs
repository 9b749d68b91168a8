//! RC and UC between a requester and a responder, over a simulated network.

mod host;
mod rc;
mod simulation;
mod uc;
