//! Follows a packet through the switches' forwarding tables, and says where and why it stops.

use std::collections::HashSet;

use wire::mad::attributes::switch_info;
use wire::mad::smp;

use super::counters::Counter;
use super::graph::{BLOCK, Subnet};
use super::port::PortState;
use super::topology::End;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Data,
    /// Subnet management passes links that no manager has activated.
    Management,
}

pub(super) struct Path {
    /// The port by which it leaves each node.
    pub hops: Vec<End>,
    /// The port by which it enters the last.
    pub arrival: End,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Stop {
    /// It should leave by this port.
    Link(End),
    /// It came into a switch by this port.
    NoEntry(End),
    Loop(End),
    /// It reached a port that has another LID.
    Stranger(End),
}

impl Subnet {
    /// The port that a switch's table gives for a LID.
    pub fn exit(&self, switch: End, lid: u16) -> Option<u8> {
        let node = self.node(switch);
        let port = match node.unicast.get(usize::from(lid) / BLOCK) {
            Some(Some(block)) => Some(block[usize::from(lid) % BLOCK]),
            _ => self.routing.as_ref()?.exit(switch.node, lid),
        };
        port.filter(|&port| port <= node.last_port())
    }

    /// The port at which a packet arrives that leaves by this one.
    fn cross(&self, exit: End, lane: Lane) -> Result<End, Stop> {
        let (least_out, least_in) =
            if lane == Lane::Data { (PortState::Active, PortState::Armed) } else { (PortState::Init, PortState::Init) };
        let far = self[exit].cable.filter(|_| self[exit].state >= least_out).ok_or(Stop::Link(exit))?;
        if self[far].state >= least_in { Ok(far) } else { Err(Stop::Link(far)) }
    }

    pub fn walk(&self, from: End, lid: u16, lane: Lane) -> Result<Path, Stop> {
        let (mut at, mut hops) = (from, Vec::new());
        loop {
            let (node, is_there) = (self.node(at), self[self.home(at)].address.lids().contains(&lid));
            let exit = match (node.is_switch(), hops.is_empty()) {
                (false, true) if lane == Lane::Data && self[at].state != PortState::Active => {
                    return Err(Stop::Link(at));
                }
                (false, _) | (_, true) if is_there => return Ok(Path { hops, arrival: at }),
                (false, true) => at.port,
                (false, false) => return Err(Stop::Stranger(at)),
                (true, _) => {
                    let is_listed = u128::from(lid) <= switch_info::LINEAR_TOP.get(&node.switch_info);
                    self.exit(at, lid).filter(|_| is_listed).ok_or(Stop::NoEntry(at))?
                }
            };
            if exit == 0 {
                return if is_there { Ok(Path { hops, arrival: at }) } else { Err(Stop::NoEntry(at)) };
            } else if hops.len() > self.nodes.len() {
                return Err(Stop::Loop(at));
            }
            hops.push(End { port: exit, ..at });
            at = self.cross(End { port: exit, ..at }, lane)?;
        }
    }

    /// The ports by which the copies of a multicast packet leave their nodes, and the adapters' ports that get one. The sender's
    /// own is among those, as an adapter loops its packets back.
    pub fn spread(&self, from: End, lid: u16) -> Result<(Vec<End>, Vec<End>), Stop> {
        let (mut hops, mut members, mut seen) = (vec![from], vec![from], HashSet::new());
        let mut arrivals = vec![self.cross(from, Lane::Data)?];
        while let Some(at) = arrivals.pop() {
            if !self.node(at).is_switch() {
                members.push(at);
            } else if let Some(mask) = self.node(at).multicast.get(&lid).filter(|_| seen.insert(at.node)) {
                let is_listed =
                    |exit: &End| *exit != at && mask[usize::from(exit.port / 16)] >> (exit.port % 16) & 1 != 0;
                for exit in self.ends(at.node).filter(is_listed) {
                    arrivals.extend(self.cross(exit, Lane::Data).inspect(|_| hops.push(exit)));
                }
            }
        }
        Ok((hops, members))
    }

    /// Follows a directed route and fills in its return path. It may begin and end with a part routed by LID.
    pub fn follow(&self, from: End, lid: u16, mad: &mut [u8]) -> Option<End> {
        let by_lid = |from, lid| self.walk(from, lid, Lane::Management).ok().map(|path| path.arrival);
        let [source, destination] = [smp::SOURCE_LID, smp::DESTINATION_LID].map(|field| field.get(mad) as u16);
        let hops = Some(usize::from(mad[smp::HOP_COUNT])).filter(|&hops| hops <= smp::MAX_HOPS)?;
        let mut at = if source == smp::PERMISSIVE_LID { from } else { by_lid(from, lid)? };
        for hop in 1..=hops {
            let (node, exit) = (self.node(at), End { port: mad[smp::INITIAL_PATH + hop], ..at });
            let may_leave = if node.is_switch() { exit.port <= node.last_port() } else { hop == 1 && exit == from };
            at = may_leave.then(|| self.cross(exit, Lane::Management).ok())??;
            mad[smp::RETURN_PATH + hop] = at.port;
        }
        let is_there = destination == smp::PERMISSIVE_LID || self[self.home(at)].address.lid == destination;
        if is_there { Some(at) } else { by_lid(self.home(at), destination) }
    }

    /// Counts a packet at the port where it was dropped.
    pub fn count_stop(&mut self, stop: Stop) {
        match stop {
            Stop::Link(end) => self[end].counters[Counter::SendDiscards] += 1,
            Stop::NoEntry(end) | Stop::Loop(end) => self[end].counters[Counter::RelayErrors] += 1,
            Stop::Stranger(end) => self[end].counters[Counter::ReceiveErrors] += 1,
        }
    }

    /// The end of a sentence that starts with a port which passes no data.
    pub fn why_inactive(&self, end: End) -> String {
        let Some(far) = self[end].cable else { return "has no cable".into() };
        let cause = |end: End| match &self[end] {
            port if port.is_pulled => Some("`fault cable-pull` has pulled its cable".into()),
            _ if self.node(end).is_dead => Some(format!("`fault switch-kill` has killed {}", self.node_name(end))),
            port if port.is_held_down => Some(format!("`fault port-down` has taken {} down", self.name(end))),
            port if port.is_disabled => Some(format!("{} is disabled", self.name(end))),
            _ => None,
        };
        match cause(end).or_else(|| cause(far)) {
            Some(cause) => format!("is down, as {cause}"),
            None if self[end].link.is_none() => "is down, as the two ends have no width and speed in common".into(),
            None => "waits for a subnet manager to activate it".into(),
        }
    }

    /// The end of a sentence that starts with the packet.
    pub fn explain(&self, stop: Stop, lid: u16) -> String {
        match stop {
            Stop::Link(end) => format!("stops at {}, which {}", self.name(end), self.why_inactive(end)),
            Stop::NoEntry(end) => {
                let owner = self.port_with_lid(lid).filter(|&owner| owner.port != 0 && !self.is_in_service(owner));
                let hint =
                    owner.map_or(String::new(), |owner| format!(": {} {}", self.name(owner), self.why_inactive(owner)));
                format!("stops at {}, whose forwarding table has no route to LID {lid}{hint}", self.name(end))
            }
            Stop::Loop(end) => format!("goes round in a loop of forwarding tables, through {}", self.name(end)),
            Stop::Stranger(end) => format!("ends at {}, which has LID {}", self.name(end), self[end].address.lid),
        }
    }
}
