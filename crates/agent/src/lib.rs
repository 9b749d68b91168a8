//! The agent does the kernel's work for the programs of one user on one fabric. It passes descriptors between them,
//! tells them when one has ended, manages their connections and shares the RoCE port among them. It is never on the
//! data path. This crate holds both ends of its protocol.
#![forbid(unsafe_code)]

mod capture;
mod client;
pub mod cluster;
pub mod cm;
mod counters;
mod hosts;
mod identity;
mod launch;
mod member;
mod monitor;
mod outage;
mod owed_ack;
mod port;
mod protocol;
mod qp1;
mod requests;
mod server;
mod socket;
mod stopped;
pub mod subnet;
mod xrc;

pub use capture::Capture;
pub use client::{Client, Credentials, Launch, Notices, Reservation, runs_in_this_process};
pub use counters::{Counters, QpCounters, SharedCounters};
pub use identity::{BadFabricName, Fabric};
pub use launch::{JoinError, keep_subnet};
pub use monitor::{Command, Identity, Monitor, ProcessInfo, Summary};
pub use outage::{DeviceStatus, Devices, Outage};
pub use owed_ack::OwedAck;
pub use port::{PortError, probe_port};
pub use protocol::{FabricState, Notice};
pub use requests::{NO_ANSWER, Wait};
pub use server::{raise_descriptor_limit, serve_standard_input};
use shm::{MAX_PROCESSES, ProcessId, QP_SLOT_BITS};
pub use xrc::XrcOpening;
