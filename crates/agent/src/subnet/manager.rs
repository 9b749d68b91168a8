//! The built-in subnet manager. It sees the whole graph at once, and sets what it decides as an outside one would.

use wire::mad::attributes::{DEFAULT_PKEY, FIRST_MULTICAST_LID, PKEY_TABLE, port_info, switch_info};

use super::forwarding::Lane;
use super::graph::Subnet;
use super::port::{PortState, RESPONSE_TIME};
use super::routing::Routing;
use super::sma::block;
use super::topology::End;

#[derive(Default)]
pub(super) struct Manager {
    /// The port on which it runs. Absent before its first sweep, and while an outside manager has the subnet.
    pub home: Option<End>,
}

impl Manager {
    pub fn step_down(&mut self, subnet: &mut Subnet) {
        self.home.take().inspect(|&home| subnet[home].is_sm = false);
    }

    pub fn sweep(&mut self, subnet: &mut Subnet) {
        let addressed = Vec::from_iter((0..subnet.nodes.len() as u32).flat_map(|node| subnet.addressed_ends(node)));
        let is_up = |subnet: &Subnet, end: End| subnet[end].link.is_some() && !subnet.node(end).is_dead;
        let is_connected = |end: &End| subnet.ends(end.node).any(|its| its.port != 0 && is_up(subnet, its));
        let mut candidates = addressed.iter().copied().filter(|&end| is_up(subnet, end));
        let switch = self.home.into_iter().chain(candidates.clone()).find(|end| end.port == 0 && is_connected(end));
        let Some(home) = switch.or_else(|| candidates.next()) else { return self.step_down(subnet) };
        let is_new = self.home != Some(home);
        self.step_down(subnet);
        (self.home, subnet[home].is_sm) = (Some(home), true);

        let mut free = 1..FIRST_MULTICAST_LID;
        for &end in &addressed {
            let lid = subnet[end].address.lid;
            if is_up(subnet, end) && subnet.port_with_lid(lid) != Some(end) {
                let lid =
                    [lid].into_iter().chain(&mut free).find(|&lid| lid != 0 && subnet.port_with_lid(lid).is_none());
                subnet.set_lid(end, lid.unwrap_or(0), 0);
            }
        }
        let sm_lid = subnet[home].address.lid;
        let is_stale = |&end: &End| {
            let has_other_manager = end == subnet.home(end) && (is_new || subnet[end].sm_lid() != sm_lid);
            is_up(subnet, end) && (subnet[end].state != PortState::Active || has_other_manager)
        };
        Vec::from_iter(subnet.all_ends().filter(is_stale))
            .into_iter()
            .for_each(|end| activate(subnet, end, (sm_lid, is_new)));

        let top = subnet.with_lids().next_back().map_or(0, |end| *subnet[end].address.lids().end());
        for &switch in addressed.iter().filter(|end| end.port == 0) {
            let mut info = block(&subnet.node(switch).switch_info);
            switch_info::LINEAR_TOP.set(&mut info, top);
            let _ = subnet.set(switch, switch_info::ID, 0, &info);
            subnet.node_mut(switch).unicast.clear();
            if is_new {
                subnet.node_mut(switch).multicast.clear();
            }
        }
        subnet.routing = Some(routing(subnet, top));
        (subnet.needs_sweep, subnet.has_changed) = (false, true);
    }
}

/// `is_new` asks the port's programs to register with this manager.
fn activate(subnet: &mut Subnet, end: End, (sm_lid, is_new): (u16, bool)) {
    let mut info = subnet.port_info(end, 0);
    let settings = [
        (port_info::SM_LID, sm_lid.into()),
        (port_info::SUBNET_TIMEOUT, RESPONSE_TIME),
        (port_info::PHYSICAL_STATE, 0),
    ];
    settings.into_iter().for_each(|(field, value)| field.set(&mut info, value));
    for state in [PortState::Armed, PortState::Active].into_iter().skip((subnet[end].state == PortState::Active).into())
    {
        port_info::STATE.set(&mut info, state as u8);
        port_info::REREGISTER.set(&mut info, is_new && state == PortState::Active);
        // Each value is the port's own or is in range.
        let _ = subnet.set_port_info(end, &info);
    }
}

fn routing(subnet: &Subnet, top: u16) -> Routing {
    let (mut routing, mut count) = (Routing::default(), 0..);
    routing.switches =
        subnet.nodes.iter().map(|node| (node.is_switch() && !node.is_dead).then(|| count.next())?).collect();
    let far_switch = |end: End| {
        let far = subnet[end].cable.filter(|_| subnet[end].link.is_some())?;
        Some((routing.switches[far.node as usize]?, far.port))
    };
    let links_of = |node| subnet.ends(node).filter_map(|end| Some((end.port, far_switch(end)?.0))).collect();
    let links = (0..subnet.nodes.len() as u32)
        .filter(|&node| routing.switches[node as usize].is_some())
        .map(links_of)
        .collect();
    let mut targets = vec![None; usize::from(top) + 1];
    for end in subnet.with_lids() {
        let target =
            if end.port == 0 { routing.switches[end.node as usize].map(|switch| (switch, 0)) } else { far_switch(end) };
        subnet[end].address.lids().for_each(|lid| _ = targets.get_mut(usize::from(lid)).map(|place| *place = target));
    }
    (routing.links, routing.targets) = (links, targets);
    routing
}

/// Gives a port these P_Keys. It stays a limited member of the default partition if they leave that out, so that it reaches the SA.
pub(super) fn set_pkeys(subnet: &mut Subnet, end: End, pkeys: &[u16]) {
    let limited = DEFAULT_PKEY >> 1;
    let default = pkeys.iter().all(|key| key & limited != limited).then_some(&limited);
    let table = block(&Vec::from_iter(pkeys.iter().chain(default).flat_map(|key| key.to_be_bytes())));
    let _ = subnet.set(end, PKEY_TABLE, 0, &table);
}

/// Writes a group into the multicast tables. Each member comes with whether it receives. The tree is the members' routes to the
/// first of them.
pub(super) fn route_group(subnet: &mut Subnet, lid: u16, members: &[(End, bool)]) {
    subnet.nodes.iter_mut().for_each(|node| _ = node.multicast.remove(&lid));
    let (mut ports, members) =
        (Vec::new(), Vec::from_iter(members.iter().filter(|(end, _)| subnet.is_in_service(*end))));
    // Each part of a split subnet gets a tree of its own.
    let mut roots = Vec::new();
    for &&(member, receives) in &members {
        let Some(switch) = subnet[member].cable.filter(|&far| subnet.node(far).is_switch()) else { continue };
        ports.extend(receives.then_some(switch));
        let home = subnet.home(switch);
        match roots.iter().find_map(|&root| subnet.walk(home, root, Lane::Data).ok()) {
            Some(path) => {
                ports.extend(path.hops.into_iter().flat_map(|exit| [Some(exit), subnet[exit].cable]).flatten())
            }
            None => roots.push(subnet[home].address.lid),
        }
    }
    for end in ports {
        subnet.node_mut(end).multicast.entry(lid).or_default()[usize::from(end.port / 16)] |= 1 << (end.port % 16);
    }
    subnet.has_changed = true;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::subnet::topology::Topology;

    #[test]
    fn every_port_reaches_every_other_by_a_shortest_path() {
        for (shape, longest) in [("fat-tree:7", 4), ("fat-tree:600", 6), ("torus:4x3x2", 6), ("torus:1", 1)] {
            let mut subnet = Subnet::of(Topology::load(shape).unwrap());
            Manager::default().sweep(&mut subnet);
            let ends = Vec::from_iter(subnet.with_lids());
            assert_eq!(ends.len(), subnet.nodes.len());
            let pairs = ends.iter().step_by(3).flat_map(|&from| ends.iter().map(move |&to| (from, to)));
            let length = |(from, to): (End, End)| {
                let path = subnet.walk(from, subnet[to].address.lid, Lane::Data).unwrap();
                assert_eq!(subnet.home(path.arrival), to);
                path.hops.len()
            };
            assert_eq!(pairs.map(length).max(), Some(longest), "{shape}");
        }
    }
}
