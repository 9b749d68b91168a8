//! What `softfabric status` shows. The names of these fields are those of its JSON.

mod observer;

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use agent::SharedCounters;
use agent::cluster::HostState;
pub use agent::{Command, Counters, DeviceStatus};
pub use observer::{Observer, Outcome, Target};
use serde::{Deserialize, Serialize};
use shm::{Arena, ProcessId, number_of};
use verbs::{QpState, Transport};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FabricStatus {
    pub fabric: String,
    /// Of every process since the agent started, the ended ones included.
    pub totals: Counters,
    pub ended_processes: u64,
    pub processes: Vec<ProcessStatus>,
    /// Those of its cluster, if it has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<HostStatus>,
}

impl FabricStatus {
    pub fn merge(&mut self, other: Self) {
        self.totals = self.totals + other.totals;
        self.ended_processes += other.ended_processes;
        self.processes.extend(other.processes);
        self.hosts.extend(other.hosts);
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HostStatus {
    pub name: String,
    pub state: HostState,
    /// Its IPv4 address on each rail.
    pub addresses: Vec<IpAddr>,
    /// The hosts to which a partition has cut its way.
    pub cut_off_from: Vec<String>,
    /// The bytes that have gone from its memory to each host, in the order of the hosts.
    pub bytes_sent: Vec<u64>,
}

/// A process with several devices open has one of these for each.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessStatus {
    /// Present in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub pid: u32,
    pub name: String,
    pub device: String,
    /// A process that is stopped does not answer. Only what it shares with its peers is known then.
    pub answers: bool,
    pub counters: Counters,
    #[serde(flatten)]
    pub resources: Resources,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    /// `roce`, `iwarp` or `ib`.
    pub link: Option<String>,
    /// Whether a fault has taken any port down, and which.
    pub port_is_down: bool,
    pub ports_down: Vec<u8>,
    pub last_error: Option<String>,
    pub queue_pairs: Vec<QpStatus>,
    pub listeners: Vec<ListenerStatus>,
    pub regions: Vec<RegionStatus>,
    pub domains: Vec<DomainStatus>,
    pub completion_queues: Vec<CqStatus>,
    pub cm_ids: Vec<CmIdStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub qpn: u32,
    pub port: u8,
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
    /// How many receives a move to RESET has dropped, if none has been posted since.
    pub receives_dropped: u32,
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

#[derive(Debug, Serialize, Deserialize)]
pub struct DomainStatus {
    pub handle: u32,
    pub users: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CqStatus {
    pub number: u32,
    /// The completions that wait for a poll.
    pub used: u32,
    pub size: u32,
    /// Whether the next completion may raise an event.
    pub is_armed: bool,
    pub users: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CmIdStatus {
    /// Linux's name for the state, such as `LISTEN` or `CONNECT`.
    pub state: String,
    /// `enum rdma_port_space`.
    pub port_space: u32,
    pub port: u8,
    pub transport: String,
    pub qpn: Option<u32>,
    pub source: SocketAddr,
    pub destination: Option<SocketAddr>,
}

impl Resources {
    /// What can be read without the process's help.
    pub(crate) fn published(arena: &Arena, counters: &SharedCounters, ports: u8) -> Self {
        let number = ProcessId::from_bits(arena.published.id.load(Relaxed)).number();
        let describe = |slot: usize| {
            let record = arena.qp_record(slot)?;
            let (state, transport) = (record.state()?, record.transport());
            let has_peer = transport != Transport::Ud && !matches!(state, QpState::Reset | QpState::Init);
            Some(QpStatus {
                qpn: number_of(number, slot).get(),
                port: record.port(),
                transport: transport.to_string(),
                state: state.to_string(),
                peer_qpn: Some(record.peer.load(Relaxed)).filter(|&peer| has_peer && peer != 0),
                peer_address: None,
                peer_pid: None,
                send_queue: None,
                receive_queue: None,
                receives_dropped: 0,
                waiting: None,
                last_error: None,
                counters: counters.per_qp[slot].read() - counters.at_creation[slot].read(),
            })
        };
        let queue_pairs = (0..counters.used_slots()).filter_map(describe).collect();
        let ports_down = Vec::from_iter((1..=ports).filter(|&number| arena.is_port_down(number)));
        Self { port_is_down: !ports_down.is_empty(), ports_down, queue_pairs, ..Self::default() }
    }
}
