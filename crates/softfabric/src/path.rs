//! The path to a peer.

use std::net::Ipv6Addr;

use engine::cm::Id;

use crate::{Error, Result};

/// How requests reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// This side's GID. On RoCE and iWARP it is an IP address.
    pub source_gid: Ipv6Addr,
    /// The peer's GID.
    pub destination_gid: Ipv6Addr,
    /// The most payload in one packet, in bytes.
    pub mtu: u32,
    /// On InfiniBand, this side's LID and the peer's.
    pub lids: Option<(u16, u16)>,
}

impl Path {
    pub(crate) fn of(id: &Id) -> Result<Self> {
        let route = id.route()?;
        let path = route.path.ok_or_else(|| Error::invalid("the connection has no path"))?;
        let (from, to) = route.subnet.map_or((path.source, path.destination), |ib| (ib.from.gid(), ib.to.gid()));
        Ok(Self {
            source_gid: from.0.into(),
            destination_gid: to.0.into(),
            mtu: path.mtu.bytes(),
            lids: route.subnet.map(|ib| (ib.from.lid, ib.to.lid)),
        })
    }
}
