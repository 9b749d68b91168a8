//! RC and UC between a requester and a responder, over a simulated network, and iWARP over a byte stream.

mod host;
mod iwarp;
mod rc;
mod simulation;
mod uc;
