//! Which device and port an id uses. One device's table holds the ids of all, and each id's address chooses among them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::backend::Backend;
use super::route::{find_route, or_loopback};
use crate::link::Links;
use crate::port::Port;
use crate::process::Process;

/// A port of one of this process's devices.
#[derive(Clone)]
pub(super) struct Local {
    pub links: Arc<Links>,
    pub port: Arc<Port>,
}

impl Local {
    pub fn process(&self) -> &Arc<Process> {
        &self.links.process
    }

    pub fn backend(&self) -> Backend {
        Backend::of(self.port.link)
    }

    /// Whether a fault has taken it down.
    pub fn is_down(&self) -> bool {
        self.process().arena.is_port_down(self.port.number)
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.port.has(ip.into()) || self.port.index_of(ip.into()).is_some()
    }
}

/// The ports that the ids of one channel can use. There is at least one.
#[derive(Clone)]
pub(super) struct Ports(Arc<[Local]>);

impl Ports {
    pub fn of(devices: &[Arc<Links>]) -> Self {
        let of_device = |links: &Arc<Links>| {
            Vec::from_iter(links.process.ports.iter().map(|port| Local { links: links.clone(), port: port.clone() }))
        };
        Self(devices.iter().flat_map(of_device).collect())
    }

    pub fn on(&self, backend: Backend) -> impl Iterator<Item = &Local> {
        self.0.iter().filter(move |local| local.backend() == backend)
    }

    /// For an id that has no address yet. It is not on iWARP unless all are.
    pub fn first(&self) -> &Local {
        self.0.iter().min_by_key(|local| local.backend()).unwrap_or(&self.0[0])
    }

    /// The port with this address, or else the first that is present. `backend` narrows the choice.
    pub fn with_address(&self, ip: IpAddr, backend: Option<Backend>) -> &Local {
        let suited = self.0.iter().filter(|local| backend.is_none_or(|backend| backend == local.backend()));
        let rank =
            |local: &&Local| (self.0.len() > 1 && !local.has(ip.to_canonical()), local.process().arena.is_removed());
        suited.min_by_key(rank).unwrap_or(&self.0[0])
    }

    /// The port through which the routing table reaches this address.
    pub fn towards(&self, destination: SocketAddr) -> &Local {
        match &*self.0 {
            [only] => only,
            _ if or_loopback(destination.ip()).is_multicast() => self.first(),
            _ => find_route(&self.0[0].port, None, destination)
                .map_or(self.first(), |(from, _)| self.with_address(from, None)),
        }
    }
}
