//! Topologies that need no file. Their adapters come first and are named host1 and up, so that hostN gets the LID N.

use super::{End, Kind, Link, NodeInfo, NodeSpec, Topology, VENDOR_ID};

/// With their switches, these need nearly all LIDs.
pub const MAX_ADAPTERS: usize = 40_000;
pub const MAX_TORUS: usize = 20_000;
/// Two levels of switches with 32 ports hold so many adapters.
const MAX_IN_TWO_LEVELS: usize = 512;

type Generator = fn(&str) -> Option<Topology>;

/// The generator that a text asks for, and the text of its size.
pub fn shape(source: &str) -> Option<(Generator, &str)> {
    match source.split_once(':')? {
        ("fat-tree", size) => Some((fat_tree, size)),
        ("torus", size) => Some((torus, size)),
        _ => None,
    }
}

impl Topology {
    fn of_hosts(count: usize) -> Self {
        let adapter = |number: usize| {
            let guid = u64::from(VENDOR_ID) << 40 | (number as u64) << 8;
            NodeSpec::new(NodeInfo::new(Kind::Adapter, guid, format!("host{number} soft0")), 1)
        };
        Self { nodes: (1..=count).map(adapter).collect(), origin: None }
    }

    /// Returns the index of the first.
    fn add_switches(&mut self, names: impl Iterator<Item = String>, ports: usize) -> usize {
        let first = self.nodes.len();
        names.for_each(|name| _ = self.add(NodeSpec::switch(self.nodes.len() as u64, name, ports as u8)));
        first
    }

    /// Each side is a node's index and a port, counted from zero.
    fn cable(&mut self, one: (usize, usize), other: (usize, usize)) {
        let [one, other] = [one, other].map(|(node, port)| End { node: node as u32, port: port as u8 + 1 });
        self.connect(one, other, Link::default());
    }
}

/// Each switch has `half` ports down and as many up, and is as small as holds the adapters. The top level's all lead down.
fn fat_tree(size: &str) -> Option<Topology> {
    let hosts = size.parse().ok().filter(|hosts| (1..=MAX_ADAPTERS).contains(hosts))?;
    let has_core = hosts > MAX_IN_TWO_LEVELS;
    let half = (2..).find(|half: &usize| 2 * half.pow(2 + u32::from(has_core)) >= hosts)?;
    let (leaves, leaves_in_pod) = (hosts.div_ceil(half), if has_core { half } else { 2 * half });
    let (spines, cores) = (leaves.div_ceil(leaves_in_pod) * half, if has_core { half * half } else { 0 });

    let mut tree = Topology::of_hosts(hosts);
    let [leaf, spine, core] = [("leaf", leaves), ("spine", spines), ("core", cores)]
        .map(|(level, count)| tree.add_switches((1..=count).map(|number| format!("{level}{number}")), 2 * half));
    (0..hosts).for_each(|host| tree.cable((host, 0), (leaf + host / half, host % half)));
    for up in 0..half {
        for index in 0..leaves {
            tree.cable((leaf + index, half + up), (spine + index / leaves_in_pod * half + up, index % leaves_in_pod));
        }
        for index in (0..spines).filter(|_| has_core) {
            tree.cable((spine + index, half + up), (core + index % half * half + up, index / half));
        }
    }
    Some(tree)
}

/// Each switch has an adapter on port 1, and two ports for each dimension.
fn torus(size: &str) -> Option<Topology> {
    let sides = size.split(['x', 'X']).map(|side| side.parse().ok().filter(|side| (1..=MAX_TORUS).contains(side)));
    let sides = sides.collect::<Option<Vec<usize>>>().filter(|sides| sides.len() <= 3)?;
    let count = Some(sides.iter().product()).filter(|&count| count <= MAX_TORUS)?;
    let stride = |axis: usize| sides[..axis].iter().product::<usize>();
    let coordinate = |index: usize, axis: usize| index / stride(axis) % sides[axis];
    let name =
        |index| (0..sides.len()).fold("switch".to_owned(), |name, axis| format!("{name}-{}", coordinate(index, axis)));

    let mut torus = Topology::of_hosts(count);
    let first = torus.add_switches((0..count).map(name), 1 + 2 * sides.len());
    for index in 0..count {
        torus.cable((index, 0), (first + index, 0));
        for axis in (0..sides.len()).filter(|&axis| sides[axis] > 1) {
            let place = coordinate(index, axis);
            let next = index - place * stride(axis) + (place + 1) % sides[axis] * stride(axis);
            torus.cable((first + index, 1 + 2 * axis), (first + next, 2 + 2 * axis));
        }
    }
    Some(torus)
}
