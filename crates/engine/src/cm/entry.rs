//! What this process knows of one id.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use agent::cm::{Binding, Family, Handle, Record, Service};
use smallvec::SmallVec;
use verbs::Transport;
use wire::cm::{CmEventType, Endpoint, Path, PortSpace};
use wire::{Mtu, Psn};

use super::backend::Backend;
use super::groups::Membership;
use super::ports::{Local, Ports};
use super::{Detail, Error, Result};
use crate::event_fd::EventFd;
use crate::events::UnackedEvents;

/// What Linux derives on RoCE: 0.5 s. No path has less, as a peer here answers only when it is scheduled.
const ACK_TIMEOUT: u8 = 17;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    Bound,
    Listening,
    ResolvingAddress,
    AddressResolved,
    RouteResolved,
    Connecting,
    Replied,
    Requested,
    Accepted,
    Established,
    Disconnecting,
    Timewait,
    Closed,
}

impl Phase {
    fn describe(self) -> &'static str {
        match self {
            Self::Idle => "new",
            Self::Bound => "bound to an address",
            Self::Listening => "listening",
            Self::ResolvingAddress => "waiting for the result of rdma_resolve_addr",
            Self::AddressResolved => "past rdma_resolve_addr",
            Self::RouteResolved => "past rdma_resolve_route",
            Self::Connecting => "waiting for the peer's answer",
            Self::Replied => "accepted by the peer, and not yet established",
            Self::Requested => "an unanswered request",
            Self::Accepted => "an accepted request",
            Self::Established => "connected",
            Self::Disconnecting | Self::Timewait => "disconnected",
            Self::Closed => "finished with its peer",
        }
    }

    /// The error names the first of `allowed`.
    pub fn require(self, allowed: &[Self]) -> Result<()> {
        if allowed.contains(&self) { Ok(()) } else { Err(self.instead_of(allowed[0])) }
    }

    pub fn instead_of(self, needed: Self) -> Error {
        Error::WrongPhase { is: self.describe(), needed: needed.describe() }
    }
}

/// Where the id's own port is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PortOwner {
    None,
    Lease,
    Agent,
    /// The kernel, on iWARP.
    Socket,
}

/// Where the peer's reply stands, which the active side must answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    /// None has come, or it has been answered.
    None,
    Pending,
    /// The handshake failed after it had come, so it must not become ESTABLISHED.
    Aborted,
}

/// What the program has set. As on Linux, an option reaches the path, and so the peer, only if it is set before the route is
/// resolved.
#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub traffic_class: u8,
    /// The id's own queue pair gets it whenever it was set.
    pub ack_timeout: Option<u8>,
}

/// An event that the program has yet to take.
pub(super) struct Pending {
    pub handle: Handle,
    pub kind: CmEventType,
    pub status: i32,
    pub detail: Detail,
}

/// The requests that a listener's program has yet to take.
#[derive(Default)]
pub(super) struct Backlog {
    pub room: usize,
    /// Those that did not fit in the channel.
    pub waiting: VecDeque<Pending>,
}

pub(super) struct Entry {
    pub channel: Arc<EventFd>,
    pub token: usize,
    pub unacked: Arc<UnackedEvents>,
    /// Its events' places in the channel's queue. A listener has those of its requests.
    pub queued: SmallVec<[u64; 2]>,
    /// The events of an incoming id that the program has not heard of yet.
    pub withheld: Option<Vec<Pending>>,
    pub listener: Option<Handle>,
    pub backlog: Option<Box<Backlog>>,

    pub ports: Ports,
    /// The one of those that it uses.
    pub local: Local,
    pub phase: Phase,
    pub family: Family,
    /// For an `AF_IB` id on InfiniBand, the adapter's GID. Its addresses are then the subnet's, and not the host's.
    pub node_gid: Option<IpAddr>,
    pub space: PortSpace,
    /// That of the destination's port. Only with `AF_IB` can it differ from the id's own.
    pub peer_space: PortSpace,
    pub transport: Transport,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub port_owner: PortOwner,
    pub reuse: bool,
    pub ipv6_only: bool,
    pub groups: Vec<Membership>,

    /// Whether the agent holds a connection for it.
    pub has_connection: bool,
    pub reply: Reply,
    pub answers_disconnects: bool,
    pub record: Option<Record>,
    pub options: Options,
    /// This and the next three are the path's.
    pub mtu: Mtu,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub ack_timeout: u8,
    pub subnet: Option<super::SubnetPath>,
    pub retry_count: u8,
    /// The depths are those in force, which the handshake may change.
    pub own: Endpoint,
    pub peer: Option<Endpoint>,
}

impl Entry {
    pub fn new(ports: &Ports, channel: Arc<EventFd>, space: PortSpace, transport: Transport) -> Self {
        let port = &ports.first().port;
        let (guid, receive_psn) = (u64::from_be_bytes(port.guid), Psn::new(fastrand::u32(..)));
        Self {
            channel,
            token: 0,
            unacked: Arc::default(),
            queued: SmallVec::new(),
            withheld: None,
            listener: None,
            backlog: None,
            ports: ports.clone(),
            local: ports.first().clone(),
            phase: Phase::Idle,
            family: Family::Ip,
            node_gid: None,
            space,
            peer_space: space,
            transport,
            source: None,
            destination: None,
            port_owner: PortOwner::None,
            reuse: false,
            ipv6_only: false,
            groups: Vec::new(),
            has_connection: false,
            reply: Reply::None,
            answers_disconnects: false,
            record: None,
            options: Options::default(),
            mtu: port.mtu(),
            traffic_class: 0,
            flow_label: 0,
            ack_timeout: ACK_TIMEOUT,
            subnet: None,
            retry_count: 0,
            own: Endpoint { guid, receive_psn, ..Endpoint::default() },
            peer: None,
        }
    }

    pub fn use_port(&mut self, local: Local) {
        (self.own.guid, self.mtu) = (u64::from_be_bytes(local.process().ports[0].guid), local.port.mtu());
        self.local = local;
    }

    pub fn backend(&self) -> Backend {
        self.local.backend()
    }

    /// Gives the path that has just been resolved its traffic class and timeout.
    pub fn fix_path(&mut self) {
        // A path record's lifetime is for one way, and one more doubles it.
        let wanted = self.subnet.map(|path| path.lifetime + 1).or(self.options.ack_timeout);
        self.ack_timeout = wanted.unwrap_or_default().clamp(ACK_TIMEOUT, 31);
        self.traffic_class = self.options.traffic_class;
    }

    /// Why a call that needs the id in another phase fails.
    pub fn instead_of(&self, needed: Phase) -> Error {
        let is_request_over = self.phase == Phase::Closed && self.listener.is_some();
        if is_request_over { Error::Withdrawn } else { self.phase.instead_of(needed) }
    }

    pub fn require_unanswered(&self) -> Result<()> {
        if self.phase == Phase::Requested { Ok(()) } else { Err(self.instead_of(Phase::Requested)) }
    }

    pub fn require_family(&self, family: Family) -> Result<()> {
        let rule = "an id cannot have one address of AF_IB and one of another family";
        if self.family == family { Ok(()) } else { Err(crate::error::Error::Rule(rule).into()) }
    }

    pub fn binding(&self, mut address: SocketAddr) -> Binding {
        // The nodes of a subnet share the agent's port spaces, and a node's wildcard covers only its own GID.
        address.set_ip(self.node_gid.unwrap_or(address.ip()));
        Binding { family: self.family, space: self.space, address, reuse: self.reuse, ipv6_only: self.ipv6_only }
    }

    pub fn service(&self) -> Service {
        if self.transport == Transport::Ud { Service::Datagrams } else { Service::Connections }
    }

    /// Its address, unless that is the wildcard.
    pub fn source_ip(&self) -> Option<IpAddr> {
        self.source.map(|source| source.ip().to_canonical()).filter(|ip| !ip.is_unspecified())
    }

    /// As seen from this side.
    pub fn path(&self) -> Option<Path> {
        Some(self.path_between(self.source_ip()?, self.destination?.ip()))
    }

    pub fn path_between(&self, source: IpAddr, destination: IpAddr) -> Path {
        let Self { mtu, flow_label, traffic_class, ack_timeout, .. } = *self;
        let (source, destination) = (source.into(), destination.into());
        Path { source, destination, mtu, flow_label, traffic_class, hop_limit: HOP_LIMIT, ack_timeout }
    }

    pub fn group_path(&self, group: IpAddr) -> Option<Path> {
        let Self { mtu, options: Options { traffic_class, .. }, ack_timeout, .. } = *self;
        let (source, destination) = (self.source_ip()?.into(), group.into());
        Some(Path { source, destination, mtu, flow_label: 0, traffic_class, hop_limit: HOP_LIMIT, ack_timeout })
    }
}
