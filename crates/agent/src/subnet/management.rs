//! The agents that are built into the nodes, with the built-in manager and its SA: what answers a MAD that no program claims.

use std::time::Instant;

use proto::rmpp;
use wire::AsyncEventType;
use wire::mad::attributes::{self, notice, sm_info};
use wire::mad::{GSI_QKEY, GSI_QPN, MAD_BYTES, MadHeader, MadStatus, class, method, sa, smp};

use super::calls::Peer;
use super::graph::{BLOCK, Subnet};
use super::manager::Manager;
use super::pma;
use super::sa::{Administrator, Request};
use super::sma::block;
use super::topology::End;
use super::traffic::Traffic;
use super::traps::Trap;

/// A MAD that a node sends unasked, and repeats until it is answered.
pub(super) struct Unasked {
    pub from: End,
    pub to: Peer,
    pub mad: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Management {
    pub subnet: Subnet,
    pub manager: Manager,
    /// The built-in manager is in charge.
    pub is_managed: bool,
    pub traffic: Traffic,
    /// For the programs of the adapters' ports.
    pub events: Vec<(End, AsyncEventType)>,
    administrator: Administrator,
}

impl Management {
    /// The way from a port to a LID's queue pair 1, in the default partition.
    pub fn general_services(&self, from: End, lid: u16) -> Peer {
        let pkey_index = self.subnet[from].index_of(attributes::DEFAULT_PKEY).unwrap_or(0) as u16;
        Peer { lid, qpn: GSI_QPN.get(), qkey: GSI_QKEY, pkey_index, ..Peer::default() }
    }

    /// Lets the built-in manager act on what has changed, and returns the traps and reports that are due.
    pub fn settle(&mut self) -> Vec<Unasked> {
        let Self { subnet, manager, administrator, .. } = self;
        if self.is_managed && subnet.needs_sweep {
            manager.sweep(subnet);
            administrator.groups.reroute_all();
        }
        let mut traps = std::mem::take(&mut subnet.traps);
        traps.sort_unstable();
        traps.dedup();
        let mut events = std::mem::take(&mut subnet.events);
        events.retain(|&(end, _)| end == subnet.home(end));
        self.events.extend(&events);
        let Some(home) = manager.home else {
            return traps.into_iter().filter_map(|(from, trap)| self.trap(from, trap)).collect();
        };
        let of_event = |(end, event): (End, _)| match event {
            AsyncEventType::PortActive => Some(Trap::InService(subnet[end].address.gid_bits())),
            AsyncEventType::PortError => Some(Trap::OutOfService(subnet[end].address.gid_bits())),
            _ => None,
        };
        traps.extend(events.into_iter().filter_map(of_event).map(|trap| (home, trap)));
        traps.extend(administrator.groups.settle(subnet).into_iter().map(|trap| (home, trap)));
        let reports = Vec::from_iter(
            traps.into_iter().flat_map(|(issuer, trap)| administrator.subscriptions.reports(subnet, issuer, trap)),
        );
        let report = |(lid, notice): (u16, Vec<u8>)| {
            let mut mad = MadHeader::request(class::ADMINISTRATION, method::REPORT, notice::ID);
            mad[sa::DATA..][..notice.len()].copy_from_slice(&notice);
            Unasked { from: home, to: self.general_services(home, lid), mad }
        };
        reports.into_iter().map(report).collect()
    }

    /// `None` for a port that knows no manager.
    fn trap(&self, from: End, trap: Trap) -> Option<Unasked> {
        let to = Peer { lid: Some(self.subnet[from].sm_lid()).filter(|&lid| lid != 0)?, ..Peer::default() };
        let mut mad = MadHeader::request(class::SUBNET, method::TRAP, notice::ID);
        smp::M_KEY.set(&mut mad, self.subnet[from].get(attributes::port_info::M_KEY));
        mad[smp::DATA..][..BLOCK].copy_from_slice(&self.subnet.notice(from, trap)[..BLOCK]);
        Some(Unasked { from, to, mad })
    }

    /// The answer to a request from the port `from` that has come in by `at`. A table is a whole RMPP message.
    pub fn answer(&mut self, now: Instant, (from, at): (End, End), header: MadHeader, mad: &[u8]) -> Option<Vec<u8>> {
        let is_at_manager = self.manager.home == Some(self.subnet.home(at));
        let (place, outcome) = match (header.class, header.method) {
            (class::ADMINISTRATION, _) if is_at_manager => {
                return Some(self.administrator.answer(
                    &self.subnet,
                    Request { now, from, manager: self.subnet.home(at), header },
                    mad,
                ));
            }
            (class::SUBNET | class::DIRECTED, method::TRAP) => return None,
            (class::SUBNET | class::DIRECTED, method::GET)
                if is_at_manager && header.attribute.get() == sm_info::ID =>
            {
                (smp::DATA..smp::INITIAL_PATH, Ok(block(&self.administrator.sm_info(&self.subnet, at)).to_vec()))
            }
            (class::SUBNET | class::DIRECTED, _) => {
                (smp::DATA..smp::INITIAL_PATH, self.subnet.manage(at, &header, mad).map(Vec::from))
            }
            (class::PERFORMANCE, _) => {
                self.traffic.collect(&mut self.subnet);
                (pma::DATA..MAD_BYTES, self.subnet.measure(at, &header, &mad[pma::DATA..]))
            }
            (_, method::GET | method::SET) => (0..0, Err(MadStatus::BadAttribute)),
            _ => return None,
        };
        let mut answer = mad.to_vec();
        answer.resize(MAD_BYTES, 0);
        header.answer(outcome.as_ref().err().map_or(0, |&status| status as u16)).write(&mut answer);
        if let Ok(attribute) = outcome {
            answer[place.clone()].fill(0);
            answer[place][..attribute.len()].copy_from_slice(&attribute);
        } else if rmpp::is_active(&answer) {
            attributes::rmpp::ACTIVE.set(&mut answer, false);
        }
        Some(answer)
    }
}
