//! `AF_IB`: ids that are addressed by a GID and a service ID.
//!
//! The rest of the connection manager sees the GID as an IP address, and the service ID as a port space and a port.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use agent::cm::Family;
use wire::Gid;
use wire::cm::{PortSpace, ServiceId};

use super::backend::Backend;
use super::entry::{Entry, Phase};
use super::{Error, Id, Result};

const PORT_BITS: u64 = 0xffff;

/// `struct sockaddr_ib`, in the partition of the port's first key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IbAddress {
    pub gid: Gid,
    pub service_id: u64,
    /// The bits of the service ID that the program cares about. Binding chooses the rest.
    pub mask: u64,
}

impl IbAddress {
    /// A port of zero stands for any.
    pub fn new(space: PortSpace, address: SocketAddr) -> Self {
        let mask = if address.port() == 0 { !PORT_BITS } else { u64::MAX };
        Self { gid: address.ip().into(), service_id: ServiceId::new(space, address.port()).0, mask }
    }

    pub fn port(&self) -> u16 {
        (self.service_id & self.mask) as u16
    }

    /// An id of `RDMA_PS_IB` may take its port from the TCP and UDP spaces too.
    fn space(&self, own: PortSpace) -> Result<PortSpace> {
        let matches = |space| (ServiceId::new(space, 0).0 ^ self.service_id) & self.mask & !PORT_BITS == 0;
        [PortSpace::Ib, PortSpace::Tcp, PortSpace::Udp]
            .into_iter()
            .find(|&space| (own == space || own == PortSpace::Ib) && matches(space))
            .ok_or(Error::ServiceId(self.service_id))
    }
}

impl Entry {
    /// Its source and its destination, if it uses `AF_IB`.
    pub(super) fn ib_addresses(&self) -> Option<[Option<IbAddress>; 2]> {
        let ends = [(self.space, self.source), (self.peer_space, self.destination)];
        (self.family == Family::Ib).then(|| ends.map(|(space, address)| Some(IbAddress::new(space, address?))))
    }
}

impl Id {
    pub fn bind_ib(&self, address: IbAddress) -> Result<()> {
        self.with_ib_source(address, |source| self.bind_to(source))
    }

    /// As [`Self::resolve_address_within`].
    pub fn resolve_ib(&self, source: Option<IbAddress>, destination: IbAddress, timeout: Duration) -> Result<()> {
        let (space, port) = ServiceId(destination.service_id).port().ok_or(Error::ServiceId(destination.service_id))?;
        let gid = if destination.gid == Gid::default() { Ipv6Addr::LOCALHOST.into() } else { destination.gid.ip() };
        self.with_ib_source(source.unwrap_or_default(), |source| {
            self.resolve(Some(source), SocketAddr::new(self.or_node(gid), port), Some(timeout))?;
            self.with_entry(|entry| {
                entry.peer_space = space;
                Ok(())
            })
        })
    }

    /// On InfiniBand, loopback stands for the adapter's GID.
    fn or_node(&self, ip: IpAddr) -> IpAddr {
        self.node_gid().filter(|_| ip.is_loopback()).unwrap_or(ip)
    }

    fn node_gid(&self) -> Option<IpAddr> {
        Some(self.local().ok()?.port.status()?.address.gid().ip())
    }

    /// Runs a call that binds the id if it is new. A new id that stays unbound may still take either family.
    fn with_ib_source(&self, source: IbAddress, call: impl FnOnce(SocketAddr) -> Result<()>) -> Result<()> {
        self.backend().check_af_ib()?;
        let space_before = self.with_entry(|entry| {
            let before = entry.space;
            if entry.phase == Phase::Idle {
                entry.use_port(entry.ports.with_address(source.gid.ip(), Some(Backend::Agent)).clone());
                let node_gid = entry.local.port.status().map(|status| status.address.gid().ip());
                (entry.space, entry.family, entry.node_gid) = (source.space(before)?, Family::Ib, node_gid);
            }
            entry.require_family(Family::Ib).map(|()| before)
        })?;
        call(SocketAddr::new(self.or_node(source.gid.ip()), source.port())).or_else(|error| {
            self.with_entry(|entry| {
                if entry.phase == Phase::Idle {
                    (entry.space, entry.family, entry.node_gid) = (space_before, Family::Ip, None);
                }
                Err(error)
            })
        })
    }
}
