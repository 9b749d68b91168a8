//! The subnet without `--topology`: a tree that grows as programs name new nodes.
//!
//! The root switch holds the first 200 adapters on its ports 1 to 200. Each further 200 get a leaf switch, whose port 1 leads to one
//! of the root's ports from 201 on.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::graph::Subnet;
use super::link::Link;
use super::port::Port;
use super::topology::{End, Kind, NodeInfo, NodeSpec, PortSpec, VENDOR_ID};

pub(super) const MAX_ADAPTERS: u16 = 4000;
const PER_SWITCH: u16 = 200;
const ALL_PORTS: u8 = (PER_SWITCH + MAX_ADAPTERS / PER_SWITCH) as u8;
const ROOT_LID: u16 = 1;
const FIRST_ADAPTER_LID: u16 = 2;
/// Leaf `n`, counted from 1, has this LID plus `n`.
const LEAF_LIDS: u16 = 4096;

/// Names a host on the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeName(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no node name: use 1 to 48 letters, digits, dots, dashes and underscores")]
pub struct BadNodeName(String);

impl FromStr for NodeName {
    type Err = BadNodeName;

    fn from_str(name: &str) -> Result<Self, BadNodeName> {
        name.parse::<crate::Fabric>().map(|_| Self(name.to_owned())).map_err(|_| BadNodeName(name.to_owned()))
    }
}

impl Default for NodeName {
    fn default() -> Self {
        Self("host".to_owned())
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl NodeName {
    /// The adapter that this device is on the host. Its GUID is the same in every run: an FNV-1a hash of the names.
    pub fn adapter(&self, device: &str) -> NodeSpec {
        let description = format!("{self} {device}");
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = description.strip_suffix(" soft0").unwrap_or(&description).bytes().fold(0xcbf2_9ce4_8422_2325, step);
        let guid = u64::from(VENDOR_ID) << 40 | (hash ^ hash >> 39) & ((1 << 39) - 1);
        NodeSpec::new(NodeInfo::new(Kind::Adapter, guid, description), 1)
    }
}

#[derive(Default)]
pub(super) struct Tree {
    /// The nodes of the switches, by their numbers. The root's is zero.
    switches: BTreeMap<u16, u32>,
    /// The adapters' nodes, by their places.
    adapters: BTreeMap<u16, u32>,
}

impl Tree {
    pub fn place_of(&self, node: u32) -> Option<u16> {
        self.adapters.iter().find(|&(_, &its)| its == node).map(|(&place, _)| place)
    }

    /// `wanted` is the place that the adapter had under an earlier agent. `None` if that is taken, or the tree is full.
    pub fn free_place(&self, wanted: Option<u16>) -> Option<u16> {
        (0..MAX_ADAPTERS)
            .find(|place| wanted.is_none_or(|wanted| wanted == *place) && !self.adapters.contains_key(place))
    }

    /// Under the built-in manager, a node's place gives its LID.
    pub fn plug(&mut self, subnet: &mut Subnet, info: NodeInfo, place: u16, has_builtin_manager: bool) -> u32 {
        let (number, index) = (place / PER_SWITCH, (place % PER_SWITCH) as u8);
        let switch = End {
            node: self.switch(subnet, number, has_builtin_manager),
            port: index + if number == 0 { 1 } else { 2 },
        };
        let node =
            attach(subnet, NodeSpec::new(info, 1), (FIRST_ADAPTER_LID + place, has_builtin_manager), Some(switch));
        self.adapters.insert(place, node);
        node
    }

    fn switch(&mut self, subnet: &mut Subnet, number: u16, has_builtin_manager: bool) -> u32 {
        if let Some(&known) = self.switches.get(&number) {
            return known;
        }
        let above = (number != 0)
            .then(|| End { node: self.switch(subnet, 0, has_builtin_manager), port: (PER_SWITCH + number) as u8 });
        let lid = if number == 0 { ROOT_LID } else { LEAF_LIDS + number };
        let spec = NodeSpec::switch(
            lid.into(),
            format!("softfabric switch {number}"),
            if has_builtin_manager { 8 } else { ALL_PORTS },
        );
        *self.switches.entry(number).or_insert(attach(subnet, spec, (lid, has_builtin_manager), above))
    }

    /// An outside manager takes a switch's number of ports to be fixed.
    pub fn grow_fully(&self, subnet: &mut Subnet) {
        self.switches.values().for_each(|&node| grow(subnet, End { node, port: ALL_PORTS }));
    }
}

/// Adds a node, with a cable from its port 1 to `above`.
fn attach(subnet: &mut Subnet, mut spec: NodeSpec, (lid, is_given): (u16, bool), above: Option<End>) -> u32 {
    if is_given && subnet.port_with_lid(lid).is_none() {
        spec.ports.iter_mut().for_each(|port| port.lid = lid);
    }
    let node = subnet.add(spec);
    if let Some(above) = above {
        grow(subnet, above);
        subnet.connect(End { node, port: 1 }, above);
    }
    node
}

/// A switch grows by eight ports at a time, so that listings stay short.
fn grow(subnet: &mut Subnet, last: End) {
    let node = subnet.node_mut(last);
    let spec = PortSpec { guid: node.info.guid, ..PortSpec::default() };
    let count = node.ports.len().max(usize::from(last.port.next_multiple_of(8)) + 1);
    node.ports.resize_with(count, || Port::new(&spec, Link::default()));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::subnet::forwarding::Lane;
    use crate::subnet::manager::Manager;

    #[test]
    fn a_full_tree_has_a_route_to_each_node() {
        let (mut tree, mut subnet) = (Tree::default(), Subnet::default());
        for place in (0..MAX_ADAPTERS).rev() {
            assert_eq!(tree.free_place(Some(place)), Some(place));
            tree.plug(&mut subnet, NodeName(format!("n{place}")).adapter("soft0").info, place, true);
        }
        assert_eq!(tree.free_place(None), None);
        Manager::default().sweep(&mut subnet);
        let from = subnet.port_with_lid(700).unwrap();
        assert_eq!(subnet.node(from).info.description, "n698 soft0");
        for to in subnet.with_lids() {
            assert_eq!(subnet.walk(from, subnet[to].address.lid, Lane::Data).unwrap().arrival.node, to.node);
        }
    }
}
