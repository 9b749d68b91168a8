//! UDP port 4791, which all processes of a host share. The agent binds a group of sockets to it and lends one to each
//! process; the kernel then steers every packet by the process number in its destination queue-pair number.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};
use sys::{ParentOnly, udp};
use wire::roce::UDP_PORT;

use crate::{MAX_PROCESSES, QP_SLOT_BITS, socket};

/// Where the word with the destination queue pair lies in a packet.
const DESTINATION_AT: u32 = 4;

#[derive(Clone, Copy, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum PortError {
    #[error(
        "another fabric has UDP port 4791: use the same --fabric, give each fabric its own --address, or pass --local-only"
    )]
    OtherFabric,
    #[error(
        "UDP port 4791 is in use, perhaps by the kernel's Soft-RoCE or by a fabric with --address: free it, or pass --local-only"
    )]
    InUse,
    #[error("the fabric has opened UDP port 4791 on another address: give all its programs the same --address")]
    OtherAddress,
    #[error("cannot open UDP port 4791: {}", crate::requests::describe(*.0))]
    System(i32),
}

impl PortError {
    pub fn errno(self) -> Errno {
        if let Self::System(errno) = self { Errno::from_raw_os_error(errno) } else { Errno::ADDRINUSE }
    }
}

impl From<io::Error> for PortError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::AddrInUse => Self::InUse,
            _ => Self::System(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error())),
        }
    }
}

pub(crate) struct SharedPort {
    /// Absent if the port is bound on every address of the host.
    pub address: Option<IpAddr>,
    /// An abstract socket name that only one agent can bind. Without it, another agent of the same user would join our
    /// `SO_REUSEPORT` group.
    _claim: ParentOnly,
    /// In the order of binding. Closing one would renumber the rest, so they are reused instead. The first is the agent's.
    sockets: Vec<ParentOnly>,
    lent: HashMap<usize, usize>,
}

/// Whether an agent could open the port now.
pub fn probe_port(address: Option<IpAddr>) -> Result<(), PortError> {
    SharedPort::open(address).map(drop)
}

impl SharedPort {
    pub fn open(address: Option<IpAddr>) -> Result<Self, PortError> {
        let claim = socket::new()?;
        let name = format!("softfabric/roce-port{}", address.map_or(String::new(), |ip| format!("/{ip}")));
        let name = SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(io::Error::from)?;
        rustix::net::bind(&claim, &name).map_err(|_| PortError::OtherFabric)?;
        // This fails while processes of an earlier agent still hold sockets, which would take the first indexes in the
        // group.
        drop(udp::listen(address, UDP_PORT, false)?);
        let port = Self {
            address,
            _claim: claim.into(),
            sockets: vec![udp::listen(address, UDP_PORT, true)?.into()],
            lent: HashMap::new(),
        };
        port.steer()?;
        Ok(port)
    }

    /// Gets the connection manager's packets, and those for no process.
    pub fn own_socket(&self) -> BorrowedFd<'_> {
        self.sockets[0].unverified()
    }

    fn steer(&self) -> io::Result<()> {
        let routes = self.lent.iter().map(|(&process, &place)| (process as u32, place as u32));
        udp::steer(self.own_socket(), DESTINATION_AT, QP_SLOT_BITS, MAX_PROCESSES as u32 - 1, routes)
    }

    pub fn lend(&mut self, process: usize) -> Result<BorrowedFd<'_>, PortError> {
        if !self.lent.contains_key(&process) {
            let place = (1..self.sockets.len())
                .find(|place| self.lent.values().all(|taken| taken != place))
                .unwrap_or(self.sockets.len());
            if place == self.sockets.len() {
                self.sockets.push(udp::listen(self.address, UDP_PORT, true)?.into());
            }
            self.lent.insert(process, place);
            self.steer()?;
        }
        Ok(self.sockets[self.lent[&process]].as_fd())
    }

    pub fn lent_to(&self, process: usize) -> Option<BorrowedFd<'_>> {
        Some(self.sockets[*self.lent.get(&process)?].unverified())
    }

    pub fn take_back(&mut self, process: usize) {
        if self.lent.remove(&process).is_some() {
            // If this fails, its packets just go on to a socket that nobody reads.
            let _ = self.steer();
        }
    }
}
