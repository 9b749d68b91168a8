//! This process on a host of `softfabric cluster`: the faults between it and other hosts, and the count of its traffic.

use std::net::IpAddr;

use agent::cluster::Table;
use sys::{Direction, Segment};
use verbs::{Address, Cut, Host, NoResponse, Transport};

use super::Process;

pub struct Cluster {
    host: Host,
    table: Segment<Table>,
}

impl Cluster {
    /// `None` for a process that can no longer open the cluster's table, as after `setuid`.
    pub(super) fn open(host: Host) -> Option<Self> {
        Some(Self { host, table: Table::open().ok()? })
    }

    /// What is no other host's stays on this one, and so does a group's address.
    pub fn host_with_address(&self, ip: IpAddr) -> Host {
        self.table.host_with_address(ip).unwrap_or(self.host)
    }

    pub fn host_at(&self, address: &Address) -> Host {
        match address.lid {
            0 => self.host_with_address(address.attributes.destination.ip()),
            lid => self.table.host_with_lid(lid).unwrap_or(self.host),
        }
    }

    /// The fault that keeps this process from an answer of that host's.
    pub fn cut_with(&self, other: Host) -> Option<Cut> {
        self.table.cut(self.host, other).or_else(|| self.table.cut(other, self.host))
    }

    pub fn hears(&self, from: IpAddr) -> bool {
        self.table.cut(self.host_with_address(from), self.host).is_none()
    }

    pub fn count(&self, other: Host, direction: Direction, bytes: u32) {
        let (from, to) = if direction == Direction::ToPeer { (self.host, other) } else { (other, self.host) };
        self.table.count(from, to, bytes.into());
    }
}

impl Process {
    /// A subnet's hosts share memory, so only this check keeps them apart.
    #[inline(always)]
    pub fn check_path(&self, lid: u16, transport: Transport) -> Result<(), NoResponse> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        let Some(to) = cluster.table.host_with_lid(lid).filter(|_| self.settings.fabric.spans_hosts()) else {
            return Ok(());
        };
        let cut = if transport.is_reliable() { cluster.cut_with(to) } else { cluster.table.cut(cluster.host, to) };
        cut.map_or(Ok(()), |cut| Err(NoResponse::Cut(cut)))
    }
}
