//! The subnet as it is now: nodes, ports and cables, with the attributes that managers have set.

use std::collections::{BTreeMap, HashMap};

use wire::AsyncEventType;
use wire::mad::attributes::switch_info;

use super::link::Link;
use super::port::{Port, PortState};
use super::routing::Routing;
use super::topology::{End, Kind, NodeInfo, NodeSpec, Topology};
use super::traps::Trap;

/// The bytes of an attribute.
pub(super) const BLOCK: usize = 64;
pub(super) type Block = [u8; BLOCK];
/// A bit for each port of a switch, in the 16 positions of a multicast forwarding table.
pub(super) type PortMask = [u16; 16];

pub(super) struct Node {
    pub info: NodeInfo,
    /// By number. Only a switch uses port 0.
    pub ports: Vec<Port>,
    pub is_dead: bool,
    pub switch_info: [u8; switch_info::BYTES],
    /// The blocks of the forwarding table that have been set.
    pub unicast: Vec<Option<Block>>,
    pub multicast: BTreeMap<u16, PortMask>,
    /// Attributes that are only stored, by their ID and modifier.
    pub stored: HashMap<(u16, u32), Block>,
}

impl Node {
    pub fn is_switch(&self) -> bool {
        self.info.kind == Kind::Switch
    }

    pub fn last_port(&self) -> u8 {
        (self.ports.len() - 1) as u8
    }
}

#[derive(Default)]
pub(super) struct Subnet {
    pub nodes: Vec<Node>,
    /// The built-in manager's forwarding tables. They apply where no block has been set.
    pub routing: Option<Routing>,
    by_node_guid: HashMap<u64, u32>,
    by_port_guid: HashMap<u64, End>,
    by_lid: BTreeMap<u16, End>,
    /// What has happened since the last look.
    pub events: Vec<(End, AsyncEventType)>,
    pub traps: Vec<(End, Trap)>,
    pub has_changed: bool,
    /// A link or a LID has changed, which is a manager's business.
    pub needs_sweep: bool,
}

impl std::ops::Index<End> for Subnet {
    type Output = Port;

    fn index(&self, end: End) -> &Port {
        &self.node(end).ports[usize::from(end.port)]
    }
}

impl std::ops::IndexMut<End> for Subnet {
    fn index_mut(&mut self, end: End) -> &mut Port {
        &mut self.node_mut(end).ports[usize::from(end.port)]
    }
}

impl Subnet {
    pub fn of(topology: Topology) -> Self {
        let mut subnet = Self::default();
        topology.nodes.into_iter().for_each(|node| _ = subnet.add(node));
        Vec::from_iter(subnet.all_ends()).into_iter().for_each(|end| subnet.train(end));
        subnet
    }

    /// Its links are still down.
    pub fn add(&mut self, NodeSpec { info, has_enhanced_port_0, ports: specs }: NodeSpec) -> u32 {
        let (node, mut switch_info) = (self.nodes.len() as u32, [0; switch_info::BYTES]);
        switch_info::ENHANCED_PORT_0.set(&mut switch_info, has_enhanced_port_0);
        let links = specs.iter().filter_map(|port| port.cable).map(|(_, link)| link);
        let usual = links.max_by_key(|link| link.megabits_per_second()).unwrap_or_default();
        let ports = specs.iter().map(|spec| Port::new(spec, usual)).collect();
        self.by_node_guid.insert(info.guid, node);
        let (unicast, multicast, stored) = Default::default();
        self.nodes.push(Node { info, ports, is_dead: false, switch_info, unicast, multicast, stored });
        for end in Vec::from_iter(self.addressed_ends(node)) {
            let spec = &specs[usize::from(end.port)];
            if spec.cable.is_some() || !self.by_port_guid.contains_key(&spec.guid) {
                self.by_port_guid.insert(spec.guid, end);
            }
            self.set_lid(end, spec.lid, spec.lmc);
        }
        self.start(node);
        node
    }

    /// Puts a switch in the state in which it boots.
    pub fn start(&mut self, node: u32) {
        let Node { info, ports, switch_info, unicast, multicast, stored, .. } = &mut self.nodes[node as usize];
        if info.kind == Kind::Switch {
            let is_enhanced = switch_info::ENHANCED_PORT_0.get(switch_info) != 0;
            ports[0].state = if is_enhanced { PortState::Init } else { PortState::Active };
            ports[0].link = Some(ports[0].best);
            switch_info::LINEAR_TOP.set(switch_info, 0_u8);
            switch_info::STATE_CHANGE.set(switch_info, true);
            (*unicast, *multicast, *stored) = Default::default();
        }
        (self.has_changed, self.needs_sweep) = (true, true);
    }

    pub fn node(&self, end: End) -> &Node {
        &self.nodes[end.node as usize]
    }

    pub fn node_mut(&mut self, end: End) -> &mut Node {
        &mut self.nodes[end.node as usize]
    }

    pub fn ends(&self, node: u32) -> impl Iterator<Item = End> + Clone + use<> {
        let found = &self.nodes[node as usize];
        (u8::from(!found.is_switch())..=found.last_port()).map(move |port| End { node, port })
    }

    pub fn all_ends(&self) -> impl Iterator<Item = End> {
        (0..self.nodes.len() as u32).flat_map(|node| self.ends(node))
    }

    /// The ports of a node that have LIDs: all of an adapter's, and port 0 of a switch.
    pub fn addressed_ends(&self, node: u32) -> impl Iterator<Item = End> + use<> {
        self.ends(node).take(if self.nodes[node as usize].is_switch() { 1 } else { usize::MAX })
    }

    /// The port whose LID and GUID stand for this one.
    pub fn home(&self, end: End) -> End {
        if self.node(end).is_switch() { End { port: 0, ..end } } else { end }
    }

    pub fn node_with_guid(&self, guid: u64) -> Option<u32> {
        self.by_node_guid.get(&guid).copied()
    }

    pub fn port_with_guid(&self, guid: u64) -> Option<End> {
        self.by_port_guid.get(&guid).copied()
    }

    pub fn port_with_lid(&self, lid: u16) -> Option<End> {
        self.by_lid
            .range(..=lid)
            .next_back()
            .map(|(_, &end)| end)
            .filter(|&end| self[end].address.lids().contains(&lid))
    }

    /// The ports that have a LID, in its order. Of two with one LID, only the first to get it is there.
    pub fn with_lids(&self) -> impl DoubleEndedIterator<Item = End> {
        self.by_lid.values().copied()
    }

    pub fn set_lid(&mut self, end: End, lid: u16, lmc: u8) {
        let old = self[end].address;
        if self.by_lid.get(&old.lid) == Some(&end) {
            self.by_lid.remove(&old.lid);
        }
        if lid != 0 {
            self.by_lid.entry(lid).or_insert(end);
        }
        if (old.lid, old.lmc) != (lid, lmc) {
            (self[end].address.lid, self[end].address.lmc) = (lid, lmc);
            self.events.push((end, AsyncEventType::LidChange));
            (self.has_changed, self.needs_sweep) = (true, true);
        }
    }

    pub fn connect(&mut self, one: End, other: End) {
        (self[one].cable, self[other].cable) = (Some(other), Some(one));
        self.train(one);
    }

    /// The link that the two ends of this port's cable would agree on now.
    fn possible_link(&self, end: End) -> Option<Link> {
        let ends = [end, self[end].cable?];
        let is_working = |end: End| !self.node(end).is_dead && self[end].is_enabled();
        ends.into_iter().all(is_working).then(|| self[end].agree_with(&self[ends[1]]))?
    }

    /// Brings a link up or down, as the state of its cable and its two ends asks.
    pub fn train(&mut self, end: End) {
        let link = self.possible_link(end);
        if end.port != 0 && link.is_some() != self[end].link.is_some() {
            self.set_link(end, link);
        }
    }

    /// Takes a link down first, so that it agrees on its width and speed anew.
    pub fn retrain(&mut self, end: End) {
        if end.port != 0 && self[end].link.is_some() {
            self.set_link(end, None);
        }
        self.train(end);
    }

    fn set_link(&mut self, end: End, link: Option<Link>) {
        for end in [end].into_iter().chain(self[end].cable) {
            if self[end].state == PortState::Active {
                self.events.push((end, AsyncEventType::PortError));
            }
            self[end].set_link(link);
            let node = self.node_mut(end);
            if node.is_switch() && !node.is_dead {
                switch_info::STATE_CHANGE.set(&mut node.switch_info, true);
                self.traps.push((self.home(end), Trap::LinkChange));
            }
        }
        (self.has_changed, self.needs_sweep) = (true, true);
    }

    /// Whether a port that has a LID can be reached by it.
    pub fn is_in_service(&self, end: End) -> bool {
        self[end].state == PortState::Active && !self.node(end).is_dead
    }

    pub fn name(&self, end: End) -> String {
        format!("port {} of {}", end.port, self.node_name(end))
    }

    pub fn node_name(&self, end: End) -> String {
        let NodeInfo { kind, description, .. } = &self.node(end).info;
        format!("{}\"{description}\"", if *kind == Kind::Switch { "switch " } else { "" })
    }
}
