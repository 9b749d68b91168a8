//! What `softfabric status` shows. The names of these fields are those of its JSON.

mod describe;
mod observer;

use std::net::SocketAddr;

pub use agent::{Counters, Order};
pub use observer::{Observer, Outcome};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize)]
pub struct FabricStatus {
    pub fabric: String,
    /// Of every process since the agent started, the ended ones included.
    pub totals: Counters,
    pub ended_processes: u64,
    pub processes: Vec<ProcessStatus>,
}

#[derive(Debug, Serialize)]
pub struct ProcessStatus {
    pub pid: u32,
    pub name: String,
    /// A process that is stopped does not answer. Only what it shares with its peers is known then.
    pub answers: bool,
    pub counters: Counters,
    #[serde(flatten)]
    pub holdings: Holdings,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Holdings {
    /// `roce`, `iwarp` or `ib`.
    pub link: Option<String>,
    pub port_is_down: bool,
    pub last_error: Option<String>,
    pub queue_pairs: Vec<QpStatus>,
    pub listeners: Vec<ListenerStatus>,
    pub regions: Vec<RegionStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub qpn: u32,
    pub transport: String,
    pub state: String,
    pub peer_qpn: Option<u32>,
    /// Present if the peer is reached over RoCE or iWARP.
    pub peer_address: Option<String>,
    /// Present if the peer is a living process of this fabric.
    pub peer_pid: Option<u32>,
    pub send_queue: Option<Depth>,
    /// Its own, or the shared one that it uses.
    pub receive_queue: Option<Depth>,
    /// Why its oldest request has not gone.
    pub waiting: Option<String>,
    pub last_error: Option<String>,
    pub counters: Counters,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Depth {
    pub used: u32,
    pub size: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListenerStatus {
    pub address: SocketAddr,
    pub port_space: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RegionStatus {
    pub address: u64,
    pub length: u64,
    pub lkey: u32,
    pub rkey: u32,
    pub domain: u32,
    pub access: Vec<String>,
}

/// Takes a lock unless its holder is slow, as one is that waits for a stopped peer.
pub(crate) fn briefly<T>(lock: &sys::Lock<T>) -> Option<sys::LockGuard<'_, T>> {
    let mut backoff = sys::Backoff::default();
    loop {
        match lock.try_lock() {
            None if !backoff.is_long() => backoff.wait(),
            outcome => return outcome,
        }
    }
}
