//! What an agent keeps for each host. It serves one, unless it is that of a cluster's subnet. There it also carries the
//! connection managers' MADs from host to host.

use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use proto::cm::Transmit;
use sys::Segment;
use verbs::Host;
use wire::Gid;

use crate::cluster::{HostNode, Resident, Serves};
use crate::subnet::PortAddress;
use crate::{Counters, Devices, FabricState, cm};

pub(crate) struct HostTables {
    pub cm: cm::Manager,
    pub xrc_domains: crate::xrc::Domains,
    /// How many members have left, and the sum of their counters.
    pub ended: (u64, Counters),
    /// Its totals are of the members that have left.
    pub devices: Devices,
}

pub(crate) struct Hosts {
    all: Vec<HostTables>,
    pub resident: Option<Resident>,
}

impl Hosts {
    pub fn new(fabric_state: &Arc<Segment<FabricState>>, resident: Option<Resident>) -> Self {
        let mut hosts = Self { all: Vec::new(), resident };
        for _ in 0..hosts.subnet().map_or(1, |(resident, _)| resident.table.hosts().count()) {
            let mut cm = cm::Manager::new(fabric_state.clone());
            hosts.resident.iter().for_each(|_| cm.settle_in_cluster());
            let (xrc_domains, ended, devices) = Default::default();
            hosts.all.push(HostTables { cm, xrc_domains, ended, devices });
        }
        hosts
    }

    pub fn subnet(&self) -> Option<(&Resident, &[HostNode])> {
        let resident = self.resident.as_ref()?;
        if let Serves::Subnet(nodes) = &resident.serves { Some((resident, nodes)) } else { None }
    }

    pub fn has(&self, host: Host) -> bool {
        host.index() < self.all.len()
    }

    pub fn managers(&mut self) -> impl Iterator<Item = &mut cm::Manager> {
        self.all.iter_mut().map(|host| &mut host.cm)
    }

    /// On a subnet, the host that has this IP address or port GID.
    pub fn with_address(&self, ip: IpAddr) -> Option<Host> {
        let guid = u128::from_be_bytes(Gid::from(ip).0) as u64;
        self.subnet()?.0.table.host_with_address(ip).or_else(|| self.with_port(guid))
    }

    fn with_port(&self, guid: u64) -> Option<Host> {
        self.subnet()?.1.iter().find(|(.., node)| node.port_guids.contains(&guid)).map(|&(host, ..)| host)
    }

    pub fn note_lids(&self, address: PortAddress) {
        self.subnet()
            .zip(self.with_port(address.guid))
            .inspect(|((resident, _), host)| resident.table.set_lids(address, *host));
    }

    pub fn handle_join(&mut self, host: Host, process: usize) {
        if self.subnet().is_some() {
            self[host].cm.admit_other_hosts(process);
        }
        if let Some(Resident { serves, on_join, .. }) = &self.resident {
            on_join(if let Serves::Host { host, .. } = serves { *host } else { host });
        }
    }

    pub fn handle_call(&mut self, now: Instant, host: Host, owner: cm::Owner, mut call: cm::Call) {
        if let cm::Call::Connect { connect_request, is_local } = &mut call {
            *is_local &= self.with_address(connect_request.destination.ip()).is_none_or(|to| to == host);
        }
        self[host].cm.handle_call(now, owner, call);
    }

    /// The next MAD for the wire. Those between the hosts of a subnet are delivered or lost on the way to it.
    pub fn poll_outbound(&mut self, now: Instant) -> Option<Transmit> {
        loop {
            let mut hosts = Host::first(self.all.len()).zip(&mut self.all);
            let (from, transmit) = hosts.find_map(|(host, tables)| Some((host, tables.cm.poll_outbound()?)))?;
            let Some((Resident { table, .. }, _)) = self.subnet() else { return Some(transmit) };
            let Transmit { source, destination, mad } = transmit;
            if let Some(to) = self.with_address(destination.ip()).filter(|&to| table.cut(from, to).is_none()) {
                let _ = self[to].cm.handle_inbound(now, source, destination, &mad);
            }
        }
    }
}

impl Index<Host> for Hosts {
    type Output = HostTables;

    fn index(&self, host: Host) -> &HostTables {
        &self.all[host.index()]
    }
}

impl IndexMut<Host> for Hosts {
    fn index_mut(&mut self, host: Host) -> &mut HostTables {
        &mut self.all[host.index()]
    }
}
