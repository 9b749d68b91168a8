//! What an id asks of subnet administration on InfiniBand: its path, and its multicast groups.
//!
//! The nodes of a host share its IP addresses, so an address stands for the node on which something listens at it.

use std::net::IpAddr;
use std::sync::Arc;

use agent::cm::{CmClient, Family};
use agent::subnet::{PortAddress, SubnetError};
use rustix::io::Errno;
use shm::process_of;
use verbs::AddressAttributes;
use wire::cm::{CmEventType, PortSpace};
use wire::mad::records::{member, path};
use wire::{Gid, Qpn};

use super::entry::{Entry, Phase};
use super::{Detail, Id, Result, UDP_QKEY};
use crate::error::Error as VerbsError;
use crate::port::Port;
use crate::process::Process;
use crate::report::report;

const FULL_MEMBER: u8 = 1;
const SEND_ONLY_FULL_MEMBER: u8 = 1 << 3;

#[derive(Clone, Copy, Debug)]
pub struct SubnetPath {
    pub from: PortAddress,
    pub to: PortAddress,
    /// Zero, for the port's own, on the passive side.
    pub rate: u8,
    pub lifetime: u8,
}

impl SubnetPath {
    pub(super) fn address(&self) -> AddressAttributes {
        AddressAttributes { lid: self.to.lid, static_rate: self.rate, port: Port::FIRST, ..Default::default() }
    }
}

impl Entry {
    /// Points the path at the node of the queue pair that has answered or asked.
    pub(super) fn aim_at(&mut self, agent: &CmClient, qpn: Qpn) {
        let known = self.subnet.map(|path| (path.rate, path.lifetime));
        let (rate, lifetime) = known.unwrap_or((0, self.ack_timeout.saturating_sub(1)));
        self.subnet = agent
            .port_addresses(self.local.process().id.number(), process_of(qpn))
            .map(|(from, to)| SubnetPath { from, to, rate, lifetime });
    }
}

impl Id {
    /// Does nothing on the other links. If there is no path, it raises ROUTE_ERROR and returns false.
    pub(super) fn ask_for_path(&self) -> Result<bool> {
        let local = self.local()?;
        let Some(node) = &local.process().node else { return Ok(true) };
        let (family, space, destination) = self.with_entry(|entry| {
            entry.phase.require(&[Phase::AddressResolved]).map(|()| (entry.family, entry.space, entry.destination))
        })?;
        let Some(destination) = destination else { return Ok(true) };
        let agent = local.process().agent()?;
        let answer = match family {
            Family::Ip => agent.path_to(space, destination),
            Family::Ib => agent.path_to_gid(destination.ip().into()),
        };
        if let Err(error @ SubnetError::Administration(_)) = &answer {
            report("RDMA_CM_EVENT_ROUTE_ERROR", format_args!("no path leads to {}: {error}", destination.ip()));
            let status = -Errno::INVAL.raw_os_error();
            self.manager.with(|table| table.raise(self.handle, CmEventType::RouteError, status, Detail::None));
            return Ok(false);
        }
        let record = answer.map_err(VerbsError::from)?;
        let to = PortAddress { lid: path::DLID.get(&record) as u16, guid: path::DGID.get(&record) as u64 };
        let [rate, lifetime] = [path::RATE, path::LIFETIME].map(|field| field.get(&record) as u8);
        self.with_entry(|entry| {
            entry.subnet = Some(SubnetPath { from: node.address, to, rate, lifetime });
            Ok(true)
        })
    }
}

/// A membership that the SA has granted. Dropping it leaves the group.
pub(super) struct Join {
    process: Arc<Process>,
    state: u8,
    pub address: AddressAttributes,
}

impl Join {
    pub fn new(process: &Arc<Process>, entry: &Entry, group: IpAddr, send_only: bool) -> crate::error::Result<Self> {
        let destination = if entry.family == Family::Ib { group.into() } else { gid_of(entry.space, group) };
        let state = if send_only { SEND_ONLY_FULL_MEMBER } else { FULL_MEMBER };
        let record = process.agent()?.join_group(destination, state, UDP_QKEY)?;
        let [service_level, static_rate] = [member::SL, member::RATE].map(|field| field.get(&record) as u8);
        let base = AddressAttributes { is_global: true, port: Port::FIRST, ..Default::default() };
        let lid = member::MLID.get(&record) as u16;
        Ok(Self {
            process: process.clone(),
            state,
            address: AddressAttributes { destination, lid, service_level, static_rate, ..base },
        })
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        let _ = self.process.agent().map(|agent| agent.leave_group(self.address.destination, self.state));
    }
}

/// The mapping of IP over InfiniBand. RDMA_PS_UDP has a signature of its own, and an MGID from the SA stays as it is.
fn gid_of(space: PortSpace, group: IpAddr) -> Gid {
    let (family, bits) = match group {
        IpAddr::V4(ip) => (0x40, u128::from(ip.to_bits() & 0x0fff_ffff)),
        IpAddr::V6(ip) if ip.segments()[1] == 0xa01b => return Gid(ip.octets()),
        IpAddr::V6(ip) => (0x60, ip.to_bits() & ((1 << 80) - 1)),
    };
    let signature = family << 8 | if space == PortSpace::Udp { 0x01 } else { 0x1b };
    Gid((0xff12 << 112 | signature << 96 | 0xffff << 80 | bits).to_be_bytes())
}
