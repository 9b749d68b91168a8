//! What the hosts of `softfabric cluster` share: a directory, a table of their faults and traffic, and on InfiniBand one agent.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use serde::{Deserialize, Serialize};
use sys::Segment;
use verbs::{Cut, Host, MAX_HOSTS};
use wire::mad::attributes::FIRST_MULTICAST_LID;

use crate::subnet::{Attachment, PortAddress};
use crate::{Fabric, MAX_PROCESSES, server, socket};

/// It exists only in the cluster's mount namespaces, and so ends with them.
pub const DIRECTORY: &str = "/dev/shm/.softfabric";
/// A link to the file of the cluster's `--capture`.
pub const CAPTURE: &str = "capture";
/// The socket of a subnet's agent.
pub(crate) const SUBNET: &str = "subnet";
const TABLE: &str = "table";

pub fn path(name: impl AsRef<Path>) -> PathBuf {
    Path::new(DIRECTORY).join(name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HostState {
    Up,
    Paused,
    Crashed,
}

sys::shared_structs! {
    /// The cluster's first process writes all but `sent`, to which requesters add. Each entry changes in one step.
    pub struct Table {
        hosts: AtomicU8,
        rails: AtomicU8,
        states: [AtomicU8; MAX_HOSTS],
        /// These two are by sender, and then by receiver.
        partitions: [[AtomicU8; MAX_HOSTS]; MAX_HOSTS],
        sent: [Row; MAX_HOSTS],
        /// By LID, one more than the index of the host that has it.
        lids: [AtomicU8; FIRST_MULTICAST_LID as usize],
    }

    #[repr(align(64))]
    struct Row {
        bytes: [AtomicU64; MAX_HOSTS],
    }
}

impl Table {
    pub fn create(hosts: u8, rails: u8) -> io::Result<Segment<Self>> {
        File::create_new(path(TABLE))?.set_len(size_of::<Self>() as u64)?;
        let table = Self::open()?;
        table.hosts.store(hosts, Relaxed);
        table.rails.store(rails, Relaxed);
        Ok(table)
    }

    pub fn open() -> io::Result<Segment<Self>> {
        Segment::open(File::options().read(true).write(true).open(path(TABLE))?.as_fd(), 0)
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host> + Clone + use<> {
        Host::first(self.hosts.load(Relaxed).into())
    }

    pub fn rails(&self) -> u8 {
        self.rails.load(Relaxed)
    }

    pub fn has(&self, host: Host) -> bool {
        host.index() < self.hosts.load(Relaxed).into()
    }

    pub fn host_with_address(&self, ip: IpAddr) -> Option<Host> {
        Host::with_address(ip).filter(|&host| self.has(host))
    }

    pub fn host_with_lid(&self, lid: u16) -> Option<Host> {
        Host::at(self.lids.get(usize::from(lid))?.load(Relaxed).checked_sub(1)?.into())
    }

    pub(crate) fn set_lids(&self, address: PortAddress, host: Host) {
        let places = address.lids().filter_map(|lid| self.lids.get(usize::from(lid)));
        places.for_each(|place| place.store(host.index() as u8 + 1, Relaxed));
    }

    pub fn state(&self, host: Host) -> HostState {
        let bits = self.states[host.index()].load(SeqCst);
        [HostState::Paused, HostState::Crashed].into_iter().find(|&state| state as u8 == bits).unwrap_or(HostState::Up)
    }

    pub fn set_state(&self, host: Host, state: HostState) {
        self.states[host.index()].store(state as u8, SeqCst);
    }

    pub fn is_partitioned(&self, from: Host, to: Host) -> bool {
        self.partitions[from.index()][to.index()].load(SeqCst) != 0
    }

    pub fn set_partitioned(&self, from: Host, to: Host, is_partitioned: bool) {
        self.partitions[from.index()][to.index()].store(is_partitioned.into(), SeqCst);
    }

    /// The fault that loses what one host sends to another.
    pub fn cut(&self, from: Host, to: Host) -> Option<Cut> {
        let absence = |host| match self.state(host) {
            HostState::Up => None,
            HostState::Paused => Some(Cut::Paused(host)),
            HostState::Crashed => Some(Cut::Crashed(host)),
        };
        let partition = self.is_partitioned(from, to).then_some(Cut::Partition(from, to));
        absence(to).or(absence(from)).or(partition).filter(|_| from != to)
    }

    pub fn count(&self, from: Host, to: Host, bytes: u64) {
        self.sent[from.index()].bytes[to.index()].fetch_add(bytes, Relaxed);
    }

    pub fn sent(&self, from: Host, to: Host) -> u64 {
        self.sent[from.index()].bytes[to.index()].load(Relaxed)
    }
}

/// Whom an agent of the cluster's first process serves.
pub enum Serves {
    /// The host in whose network namespace it runs. With RoCE it holds the port from the start, to refuse connections as an
    /// idle host does.
    Host { host: Host, has_roce: bool },
    /// Every host, on a subnet with these adapters.
    Subnet(Vec<HostNode>),
}

/// An adapter, with its host and its device's name.
pub type HostNode = (Host, String, Attachment);

/// An agent that lasts as long as its cluster.
pub struct Resident {
    pub serves: Serves,
    pub table: Arc<Segment<Table>>,
    /// Hears of each process that joins.
    pub on_join: Box<dyn Fn(Host) + Send>,
}

impl Resident {
    /// Starts its thread, in the caller's namespaces.
    pub fn start(self, fabric: &Fabric) -> io::Result<()> {
        let (listener, state) = (socket::new()?, server::new_fabric_state()?);
        let address = match self.serves {
            Serves::Host { .. } => fabric.agent_address()?,
            Serves::Subnet(_) => rustix::net::SocketAddrUnix::new(path(SUBNET))?,
        };
        rustix::net::bind(&listener, &address)?;
        rustix::net::listen(&listener, MAX_PROCESSES as i32)?;
        let user = fabric.user();
        std::thread::Builder::new().spawn(move || server::serve_as(listener, user, state, Some(self))).map(drop)
    }
}
