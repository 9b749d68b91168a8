//! What a process asks of the subnet, and the values that pass between them.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use wire::cm::PortSpace;
use wire::mad::attributes::SUBNET_PREFIX;
use wire::mad::{SaStatus, class};
use wire::{Code, Gid};

use super::VENDOR_ID;
use super::topology::MAX_ADAPTERS;

/// The longest message that RMPP carries.
pub const MAX_MESSAGE: usize = 16 << 20;
pub(super) const MAX_AGENTS: u32 = 32;

const FIRST_DEVICE: &str = "soft0";

/// Names one adapter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeName(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no node name: use 1 to 48 letters, digits, dots, dashes and underscores")]
pub struct BadNodeName(String);

impl FromStr for NodeName {
    type Err = BadNodeName;

    fn from_str(name: &str) -> Result<Self, BadNodeName> {
        name.parse::<crate::Fabric>().map(|_| Self(name.to_owned())).map_err(|_| BadNodeName(name.to_owned()))
    }
}

impl Default for NodeName {
    fn default() -> Self {
        Self("host".to_owned())
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl NodeName {
    /// The adapter that this device is, on the host of this name.
    pub fn with_device(self, device: &str) -> Self {
        if device == FIRST_DEVICE { self } else { Self(format!("{self} {device}")) }
    }

    /// The host's name and the device's.
    pub fn description(&self) -> String {
        if self.0.contains(' ') { self.0.clone() } else { format!("{self} {FIRST_DEVICE}") }
    }

    /// The same in every run: an FNV-1a hash of the name. Bit 39, which marks a switch, is clear.
    pub fn guid(&self) -> u64 {
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = self.0.bytes().fold(0xcbf2_9ce4_8422_2325, step);
        u64::from(VENDOR_ID) << 40 | (hash ^ hash >> 39) & ((1 << 39) - 1)
    }
}

/// The two addresses of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAddress {
    pub lid: u16,
    pub guid: u64,
}

impl PortAddress {
    pub fn gid(self) -> Gid {
        Gid((u128::from(SUBNET_PREFIX) << 64 | u128::from(self.guid)).to_be_bytes())
    }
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// A process that rejoins gives the LID that it had.
    Attach(NodeName, Option<u16>),
    /// Comes with the socket that the port's MADs are delivered to.
    Open(u32),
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
    Send {
        port: u32,
        envelope: Envelope,
        body: super::mailbox::Body,
    },
    /// Asks the SA for the path to the node where this address is bound.
    Path(PortSpace, SocketAddr),
    PathToGid(Gid),
    Join {
        group: Gid,
        state: u8,
        qkey: u32,
    },
    Leave {
        group: Gid,
        state: u8,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    Lid(u16),
    /// The processes of an earlier agent have yet to restore their LIDs, so the caller must try again.
    NotYet,
    Record(Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum SubnetError {
    #[error("the subnet has its limit of {MAX_ADAPTERS} nodes: put some on another with --fabric")]
    Full,
    #[error("another node has the GUID that this name gives, or its LID: choose another name with --node")]
    DuplicateAddress,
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
            Self::System(errno) => Errno::from_raw_os_error(*errno),
            _ => Errno::INVAL,
        }
    }
}
