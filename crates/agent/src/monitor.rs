//! Inspects a fabric and sends commands to its processes, without joining it or starting an agent.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::{Deserialize, Serialize};
use sys::Segment;
use wire::Qpn;

use crate::protocol::{Reply, Request};
use crate::{Counters, Devices, Fabric, JoinError, SharedCounters, socket, subnet};

/// An agent that runs as a thread stops when its process is stopped, so requests to it need a timeout.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Describe,
    /// With no number, these are for every port.
    PortDown(Option<u8>),
    PortUp(Option<u8>),
    FailQp(Qpn),
    FailDevice,
    /// A call on an XRC receiver by a process that has opened it. The call comes on the stream.
    SharedQp,
    RemoveDevice,
    ReturnDevice,
    /// A fault has changed which ports of a subnet reach each other.
    CheckPaths,
}

impl Command {
    /// The command that ends a fault which lasts.
    pub fn undoing(self) -> Option<Self> {
        match self {
            Self::PortDown(port) => Some(Self::PortUp(port)),
            Self::RemoveDevice => Some(Self::ReturnDevice),
            _ => None,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// The numbers of the living processes.
    pub members: Vec<u16>,
    pub ended: u64,
    /// The sum over the processes that have ended.
    pub past: Counters,
    /// The sum over all processes, running or ended.
    pub totals: Counters,
    /// Whether this agent holds the RoCE port.
    pub has_port: bool,
    pub devices: Devices,
}

/// What a process reported when it joined. One with several devices open has joined once for each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    pub name: String,
    pub device: String,
    /// Each of its devices, open or not, with the number of its ports.
    pub devices: Vec<(String, u8)>,
}

pub struct ProcessInfo {
    pub identity: Identity,
    pub counters: Segment<SharedCounters>,
    pub arena: OwnedFd,
}

pub struct Monitor(OwnedFd, Fabric);

impl Monitor {
    /// `None` if the fabric has no agent.
    pub fn connect(fabric: &Fabric) -> Result<Option<Self>, JoinError> {
        let (agent, address) = (socket::new()?, fabric.agent_address()?);
        for timeout in [Timeout::Send, Timeout::Recv] {
            set_socket_timeout(&agent, timeout, Some(TIMEOUT)).map_err(io::Error::from)?;
        }
        match retry_on_intr(|| rustix::net::connect(&agent, &address)) {
            Err(Errno::CONNREFUSED) => Ok(None),
            Err(errno) => Err(JoinError::Io(errno.into())),
            Ok(()) if socket::is_from(&agent, fabric.user())? => Ok(Some(Self(agent, fabric.clone()))),
            Ok(()) => Err(JoinError::Squatted(fabric.clone())),
        }
    }

    fn ask(&self, request: &Request) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let answer = socket::send(&self.0, request, &[]).and_then(|()| socket::receive(&self.0));
        answer.map_err(|error| if error.kind() == io::ErrorKind::WouldBlock { Errno::TIMEDOUT.into() } else { error })
    }

    pub fn subnet(&self) -> subnet::Calls<'_> {
        subnet::Calls(Box::new(|call| match self.ask(&Request::Subnet(call)) {
            // The agent was exiting.
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::CONNRESET | Errno::PIPE)) => {
                Err(subnet::SubnetError::NoSubnet)
            }
            reply => subnet::answer_in(reply?),
        }))
    }

    pub fn summary(&self) -> io::Result<Summary> {
        match self.ask(&Request::Summary(self.1.host())) {
            Ok((Reply::Summary(summary), _)) => Ok(*summary),
            // The agent was exiting, so the fabric has no processes.
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::CONNRESET | Errno::PIPE)) => {
                Ok(Summary::default())
            }
            other => other.and(Err(Errno::PROTO.into())),
        }
    }

    /// `None` if the process has ended.
    pub fn process_info(&self, number: usize) -> io::Result<Option<ProcessInfo>> {
        let (Reply::ProcessInfo(identity), descriptors) = self.ask(&Request::ProcessInfo(number))? else {
            return Ok(None);
        };
        let [counters, arena] = descriptors.try_into().map_err(|_| Errno::PROTO)?;
        Ok(Some(ProcessInfo {
            identity,
            counters: Segment::open(counters.as_fd(), size_of::<SharedCounters>())?,
            arena,
        }))
    }

    /// Returns the stream on which the process will answer. It ends without an answer if the command could not be
    /// forwarded.
    pub fn command(&self, number: usize, command: Command) -> io::Result<UnixStream> {
        self.command_with(number, command, &[])
    }

    /// The process reads `argument` from the stream. It must be short, as it is written before anybody reads.
    pub fn command_with(&self, number: usize, command: Command, argument: &[u8]) -> io::Result<UnixStream> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.write_all(argument)?;
        ours.shutdown(Shutdown::Write)?;
        socket::send(&self.0, &Request::Command(number, command), &[theirs.as_fd()]).map(|()| ours)
    }

    /// Changes the state in which processes that join from now on find this device, or else all devices.
    pub fn record_fault(&self, device: Option<&str>, command: Command) -> io::Result<()> {
        socket::send(
            &self.0,
            &Request::RecordFault(self.1.to_string(), self.1.host(), device.map(Into::into), command),
            &[],
        )
    }
}
