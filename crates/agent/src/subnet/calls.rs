//! What a process asks of the subnet, and the values that pass between them.

use std::net::SocketAddr;

use proto::rmpp;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use wire::cm::PortSpace;
use wire::mad::{MAD_BYTES, MadHeader, SaStatus, class};
use wire::{Code, Gid, Mtu};

use super::counters::PortCounters;
use super::faults::Fault;
use super::mailbox::Body;
use super::picture::Picture;
use super::port::{PortAddress, PortStatus};
use super::topology::NodeInfo;
use super::tree::MAX_ADAPTERS;

/// The longest message that RMPP carries.
pub const MAX_MESSAGE: usize = 16 << 20;
pub(super) const MAX_AGENTS: u32 = 32;
/// The requests of one agent that may await their responses.
pub(super) const MAX_AWAITED: usize = 4096;

/// What a fabric's subnet is made from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// As [`super::Topology::load`] takes it. Without one, the subnet is a tree that grows.
    pub topology: Option<String>,
    /// The built-in manager does not run.
    pub is_unmanaged: bool,
}

/// The adapter that a device is, and the subnet that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub plan: Plan,
    pub info: NodeInfo,
    pub port_guids: Vec<u64>,
    /// For the built-in manager to give its ports. Empty to leave their tables alone.
    pub pkeys: Vec<u16>,
}

/// Where a LID leads from a port.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Route {
    pub to: PortAddress,
    /// For a multicast LID, the GUIDs of the ports that get a copy, in order.
    pub members: Vec<u64>,
    /// The smallest on the way.
    pub mtu: Option<Mtu>,
    /// Which of the process's flows counts it.
    pub flow: Option<u16>,
    /// Where and why a packet gets no further.
    pub stop: Option<String>,
    pub stop_on_way_back: Option<String>,
}

/// A port's place in a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub port: u8,
    pub group: Gid,
    pub state: u8,
    pub qkey: u32,
}

/// What a program's MAD agent sends and wants to receive.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Registration {
    /// Zero for an agent that only sends.
    pub class: u8,
    pub version: u8,
    pub oui: u32,
    /// The methods of the requests that it serves.
    pub methods: u128,
    /// It sends and receives whole messages, not RMPP segments.
    pub whole_messages: bool,
}

impl Registration {
    /// The header of a message that its agent may send, and whether that is a whole one for RMPP.
    pub(super) fn check(&self, mad: &[u8]) -> Result<(MadHeader, bool), SubnetError> {
        let is_whole = self.whole_messages && rmpp::is_active(mad);
        let header = MadHeader::of(mad).filter(|_| mad.len() <= if is_whole { MAX_MESSAGE } else { MAD_BYTES });
        Ok((header.ok_or(SubnetError::Length(mad.len()))?, is_whole))
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        (self.class, self.version) == (other.class, other.version)
            && (self.oui == other.oui || !class::WITH_OUI.contains(&self.class))
            && self.methods & other.methods != 0
    }
}

/// The other end of a MAD.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Peer {
    pub lid: u16,
    pub qpn: u32,
    pub qkey: u32,
    pub service_level: u8,
    /// These two are of the program's own port.
    pub path_bits: u8,
    pub pkey_index: u16,
}

/// Goes with a MAD between a program and the subnet.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Envelope {
    pub agent: u32,
    pub peer: Peer,
    /// How long to wait for a response, in milliseconds. Zero if none is expected.
    pub timeout: u32,
    pub retries: u32,
    /// This is the program's own request, returned because nothing answered it.
    pub timed_out: bool,
}

/// A `u8` in these is the number of one of the caller's ports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// A process that rejoins gives the place that it had on the tree.
    Attach(Box<Attachment>, Option<u16>),
    Route(u8, u16),
    /// The port with this GUID has dropped a packet with this P_Key.
    Violation {
        from: u8,
        to: u64,
        pkey: u16,
    },
    /// Comes with the socket that the port's MADs are delivered to.
    Open(u32, u8),
    Close(u32),
    Register {
        port: u32,
        agent: u32,
        registration: Registration,
    },
    Unregister {
        port: u32,
        agent: u32,
    },
    /// It has no answer unless it `may_fail`.
    Send {
        port: u32,
        envelope: Envelope,
        body: Body,
        may_fail: bool,
    },
    /// Comes with a pipe. The port is a subnet manager's until that has no reader.
    OpenIssm(u8),
    /// Asks the SA for the path to the node where this address is bound.
    Path(u8, PortSpace, SocketAddr),
    PathToGid(u8, Gid),
    Join(Membership),
    Leave(Membership),

    /// This and the following calls need no attachment.
    Plan,
    /// Comes with a process's pidfd. The subnet lasts at least until that has ended.
    Keep(Plan),
    /// These two name a node by its GUID.
    Ports(u64),
    Counters(u64),
    Inject(Fault),
    Draw(Picture),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    /// With its place, if it is on the tree.
    Attached(Option<u16>),
    /// The caller must try again: the processes of an earlier agent have yet to take their places, or a manager to activate it.
    NotYet,
    Route(Route),
    Record(Vec<u8>),
    /// `None` while nothing uses the subnet.
    Plan(Option<Plan>),
    Ports(Vec<PortStatus>),
    Counters(Vec<PortCounters>),
    Text(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum SubnetError {
    #[error("the subnet has its limit of {MAX_ADAPTERS} nodes: put some on another with --fabric")]
    Full,
    #[error("another node has the GUID that this name gives, or its LID: choose another name with --node")]
    DuplicateAddress,
    #[error("the fabric runs on another topology: leave out --topology to join that one, or use another --fabric")]
    OtherTopology,
    #[error("the fabric's agent cannot load the topology: {0}")]
    Topology(String),
    #[error("no program has a subnet on this fabric: start one with `softfabric run --link ib`")]
    NoSubnet,
    #[error("another subnet manager has this port's issm device open: run this one on another --node")]
    HasManager,
    #[error("the SA does not answer: {0}")]
    NoAdministration(String),
    #[error("the SA has no path: {0}")]
    NoPath(String),
    /// The words for a fault or a picture that names something wrongly.
    #[error("{0}")]
    Refused(String),
    #[error("the device is no InfiniBand adapter, so it carries no MADs: run the program with --link ib")]
    NotAttached,
    #[error("the port is not open")]
    NoPort,
    #[error("agent {0} is not registered on this port")]
    NoAgent(u32),
    #[error("the port has its limit of {MAX_AGENTS} agents")]
    TooManyAgents,
    #[error("another agent on this node serves one of these methods of class {0:#04x}")]
    MethodsTaken(u8),
    #[error("class {0:#04x} has no RMPP: pass 0 as its version")]
    NoRmpp(u8),
    #[error(
        "a MAD of {0} B cannot be sent: it needs its 24 B header, and beyond 256 B an RMPP agent and the Active flag"
    )]
    Length(usize),
    #[error("a request with this class and transaction ID still awaits its response")]
    Duplicate,
    #[error("the port has too many requests that await responses")]
    TooManyRequests,
    #[error("the SA answered {0}: {meaning}", meaning = .0.meaning())]
    Administration(SaStatus),
    #[error("cannot reach the agent: {}", crate::requests::describe(*.0))]
    System(i32),
}

impl From<std::io::Error> for SubnetError {
    fn from(error: std::io::Error) -> Self {
        Self::System(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))
    }
}

impl SubnetError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Full | Self::TooManyAgents | Self::TooManyRequests | Self::Administration(SaStatus::NoResources) => {
                Errno::NOMEM
            }
            Self::DuplicateAddress | Self::MethodsTaken(_) => Errno::ADDRINUSE,
            Self::NotAttached => Errno::OPNOTSUPP,
            Self::HasManager => Errno::AGAIN,
            Self::NoAdministration(_) => Errno::TIMEDOUT,
            Self::System(errno) => Errno::from_raw_os_error(*errno),
            _ => Errno::INVAL,
        }
    }
}
