//! What an id asks of subnet administration on InfiniBand: its path, and its multicast groups.
//!
//! The nodes of a host share its IP addresses, so an address stands for the node on which something listens at it.

use std::net::IpAddr;
use std::sync::Arc;

use agent::cm::Family;
use agent::subnet::{FULL_MEMBER as FULL_KEY, Membership, PortAddress, SubnetError};
use verbs::AddressAttributes;
use wire::cm::{CmEventType, PortSpace};
use wire::mad::records::{member, path};
use wire::{Gid, Qpn};

use super::entry::{Entry, Phase};
use super::{Detail, Id, Result, UDP_QKEY};
use crate::error::Error as VerbsError;
use crate::process::Process;
use crate::report::report;

const FULL_MEMBER: u8 = 1;
const SEND_ONLY_FULL_MEMBER: u8 = 1 << 3;

#[derive(Clone, Copy, Debug)]
pub struct SubnetPath {
    pub from: PortAddress,
    pub to: PortAddress,
    pub port: u8,
    pub service_level: u8,
    /// Zero, for the port's own, on the passive side.
    pub rate: u8,
    pub lifetime: u8,
}

impl SubnetPath {
    pub(super) fn address(&self) -> AddressAttributes {
        AddressAttributes {
            lid: self.to.lid,
            service_level: self.service_level,
            static_rate: self.rate,
            port: self.port,
            ..Default::default()
        }
    }
}

impl Entry {
    /// Points the path at the node of the queue pair that has answered or asked.
    pub(super) fn aim_at(&mut self, qpn: Qpn) {
        let (process, port) = (self.local.process(), self.local.port.number);
        let Some(from) = process.address_of(process.id.number(), port) else { return };
        let (to, lifetime) = (process.address_of_qp(qpn).unwrap_or(from), self.ack_timeout.saturating_sub(1));
        let unknown = SubnetPath { from, to, port, service_level: 0, rate: 0, lifetime };
        self.subnet = Some(self.subnet.map_or(unknown, |known| SubnetPath { to, ..known }));
    }
}

impl Id {
    /// Does nothing on the other links. If there is no path, it raises ROUTE_ERROR and returns false.
    pub(super) fn ask_for_path(&self) -> Result<bool> {
        let local = self.local()?;
        let (process, port) = (local.process(), local.port.number);
        let Some(from) = process.address_of(process.id.number(), port) else { return Ok(true) };
        let (family, space, destination) = self.with_entry(|entry| {
            entry.phase.require(&[Phase::AddressResolved]).map(|()| (entry.family, entry.space, entry.destination))
        })?;
        let Some(destination) = destination else { return Ok(true) };
        let agent = process.agent()?;
        let answer = match family {
            Family::Ip => agent.path_to(port, space, destination),
            Family::Ib => agent.path_to_gid(port, destination.ip().into()),
        };
        if let Err(
            error @ (SubnetError::Administration(_) | SubnetError::NoPath(_) | SubnetError::NoAdministration(_)),
        ) = &answer
        {
            report("RDMA_CM_EVENT_ROUTE_ERROR", format_args!("no path leads to {}: {error}", destination.ip()));
            let status = -error.errno().raw_os_error();
            self.manager.with(|table| table.raise(self.handle, CmEventType::RouteError, status, Detail::None));
            return Ok(false);
        }
        let record = answer.map_err(VerbsError::from)?;
        let (lid, gid) = (path::DLID.get(&record) as u16, path::DGID.get(&record));
        let to = PortAddress { lid, lmc: 0, prefix: (gid >> 64) as u64, guid: gid as u64 };
        let [service_level, rate, lifetime] =
            [path::SL, path::RATE, path::LIFETIME].map(|field| field.get(&record) as u8);
        self.with_entry(|entry| {
            entry.subnet = Some(SubnetPath { from, to, port, service_level, rate, lifetime });
            Ok(true)
        })
    }
}

/// A membership that the SA has granted. Dropping it leaves the group.
pub(super) struct Join {
    process: Arc<Process>,
    membership: Membership,
    pub address: AddressAttributes,
}

impl Join {
    pub fn new(process: &Arc<Process>, entry: &Entry, group: IpAddr, send_only: bool) -> crate::error::Result<Self> {
        let (port, pkey) = (entry.local.port.number, entry.local.port.pkey(0)? | FULL_KEY);
        let destination = if entry.family == Family::Ib { group.into() } else { gid_of(entry.space, pkey, group) };
        let state = if send_only { SEND_ONLY_FULL_MEMBER } else { FULL_MEMBER };
        let membership = Membership { port, group: destination, state, qkey: UDP_QKEY };
        let record = process.agent()?.join_group(membership)?;
        let [service_level, static_rate] = [member::SL, member::RATE].map(|field| field.get(&record) as u8);
        let base = AddressAttributes { is_global: true, port, ..Default::default() };
        let lid = member::MLID.get(&record) as u16;
        Ok(Self {
            process: process.clone(),
            membership,
            address: AddressAttributes { destination, lid, service_level, static_rate, ..base },
        })
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        let _ = self.process.agent().map(|agent| agent.leave_group(self.membership));
    }
}

/// The mapping of IP over InfiniBand. RDMA_PS_UDP has a signature of its own, and an MGID from the SA stays as it is.
fn gid_of(space: PortSpace, pkey: u16, group: IpAddr) -> Gid {
    let (family, bits) = match group {
        IpAddr::V4(ip) => (0x40, u128::from(ip.to_bits() & 0x0fff_ffff)),
        IpAddr::V6(ip) if ip.segments()[1] == 0xa01b => return Gid(ip.octets()),
        IpAddr::V6(ip) => (0x60, ip.to_bits() & ((1 << 80) - 1)),
    };
    let signature = family << 8 | if space == PortSpace::Udp { 0x01 } else { 0x1b };
    Gid((0xff12 << 112 | signature << 96 | u128::from(pkey) << 80 | bits).to_be_bytes())
}
