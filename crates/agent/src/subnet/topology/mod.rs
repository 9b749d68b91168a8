//! A subnet's nodes and cables as `--topology` gives them, and the names by which users pick nodes.

mod file;
mod generated;
mod port_list;

use std::collections::HashMap;
use std::io::Read;

use serde::{Deserialize, Serialize};
use verbs::limits::MAX_DEVICES;
use wire::mad::attributes::FIRST_MULTICAST_LID;

use super::link::Link;

/// A locally administered identifier, which no vendor can hold.
pub const VENDOR_ID: u32 = 0x02_5346;
pub const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_LIDS: usize = FIRST_MULTICAST_LID as usize - 1;
/// Of all nodes together. It bounds the memory that a short file can ask for.
const MAX_PORTS: usize = 1 << 19;
const MAX_NODE_PORTS: u8 = 254;

/// One port of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct End {
    pub node: u32,
    pub port: u8,
}

/// NodeInfo's node types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Adapter = 1,
    Switch = 2,
    Router = 3,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeInfo {
    pub kind: Kind,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor: u32,
    pub device: u16,
    pub description: String,
}

impl NodeInfo {
    pub(super) fn new(kind: Kind, guid: u64, description: String) -> Self {
        Self { kind, guid, system_guid: guid, vendor: VENDOR_ID, device: kind as u16, description }
    }

    /// Linux describes an adapter by its host's name and its device's.
    fn words(&self) -> Option<(&str, Option<&str>)> {
        let mut words = self.description.split_whitespace();
        Some((words.next()?, words.next())).filter(|_| words.next().is_none() && self.kind == Kind::Adapter)
    }

    /// Present if the description gives one in the kernel's style, such as mlx5_0.
    pub fn device_name(&self) -> Option<&str> {
        self.words()?.1.filter(|name| name.starts_with(|first: char| first.is_ascii_lowercase()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortSpec {
    pub guid: u64,
    pub lid: u16,
    pub lmc: u8,
    pub cable: Option<(End, Link)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeSpec {
    pub info: NodeInfo,
    pub has_enhanced_port_0: bool,
    /// By number. Only a switch uses port 0.
    pub ports: Vec<PortSpec>,
}

impl NodeSpec {
    /// Its ports have the node's GUID.
    pub(super) fn new(info: NodeInfo, ports: u8) -> Self {
        let ports = vec![PortSpec { guid: info.guid, ..PortSpec::default() }; usize::from(ports) + 1];
        Self { info, has_enhanced_port_0: true, ports }
    }

    /// The one of this number among the switches that the project makes up. Bit 39 sets their GUIDs apart from adapters'.
    pub(super) fn switch(number: u64, description: String, ports: u8) -> Self {
        Self::new(NodeInfo::new(Kind::Switch, u64::from(VENDOR_ID) << 40 | 1 << 39 | number, description), ports)
    }
}

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Topology {
    pub nodes: Vec<NodeSpec>,
    /// The GUID of the node on which `ibnetdiscover` ran.
    origin: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadTopology {
    #[error("line {0}: {1}")]
    Line(usize, String),
    #[error("it has no adapter: give the output of ibnetdiscover, or a file for ibsim")]
    NoAdapter,
    #[error("it is above the limit of {MAX_LIDS} switches and adapter ports, or of {MAX_PORTS} ports in all")]
    TooLarge,
    #[error("the file is above the limit of {} MiB", MAX_FILE_BYTES >> 20)]
    TooLong,
    #[error(
        "write fat-tree:N with 1 to {0} adapters, or torus:XxYxZ with up to {1} switches",
        generated::MAX_ADAPTERS,
        generated::MAX_TORUS
    )]
    Size,
    #[error("it has no adapter or host {0:?}: `softfabric topology` lists them, and the first is {1:?}")]
    NoNode(String, String),
    #[error("{0:?} names {1} of its adapters: pick one by its GUID, such as {2:#018x}")]
    Ambiguous(String, usize, u64),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// A GUID in any of the ways in which the tools print one.
pub(super) fn parse_guid(text: &str) -> Option<u64> {
    let digits = ["0x", "0X", "H-", "S-", "R-"].into_iter().find_map(|prefix| text.strip_prefix(prefix));
    let digits = digits.map(str::to_owned).or(Some(text.replace(':', "")).filter(|digits| digits.len() == 16))?;
    u64::from_str_radix(&digits, 16).ok()
}

/// The indexes of the nodes that have this description, or else this GUID, or else this host.
pub(super) fn named<'a>(nodes: impl Iterator<Item = &'a NodeInfo> + Clone, name: &str) -> Vec<usize> {
    let guid = parse_guid(name);
    let rules: [&dyn Fn(&NodeInfo) -> bool; 3] =
        [&|node| node.description == name, &|node| Some(node.guid) == guid, &|node| {
            node.words().is_some_and(|(host, _)| host == name)
        }];
    let select = |rule: &dyn Fn(&NodeInfo) -> bool| {
        Vec::from_iter(nodes.clone().enumerate().filter(|(_, node)| rule(node)).map(|(index, _)| index))
    };
    rules.into_iter().map(select).find(|found| !found.is_empty()).unwrap_or_default()
}

impl Topology {
    /// Whether it asks for a fat tree or a torus, and so is no path.
    pub fn is_generated(source: &str) -> bool {
        generated::shape(source).is_some()
    }

    /// `source` asks for a generated one, or is the path of a file in UTF-8.
    pub fn load(source: &str) -> Result<Self, BadTopology> {
        if let Some((generate, size)) = generated::shape(source) {
            return generate(size).ok_or(BadTopology::Size);
        }
        let mut text = String::new();
        std::fs::File::open(source)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
        if text.len() as u64 > MAX_FILE_BYTES { Err(BadTopology::TooLong) } else { text.parse() }
    }

    fn add(&mut self, node: NodeSpec) -> u32 {
        self.nodes.push(node);
        self.nodes.len() as u32 - 1
    }

    fn port(&mut self, end: End) -> &mut PortSpec {
        &mut self.nodes[end.node as usize].ports[usize::from(end.port)]
    }

    fn connect(&mut self, one: End, other: End, link: Link) {
        (self.port(one).cable, self.port(other).cable) = (Some((other, link)), Some((one, link)));
    }

    fn adapters(&self) -> impl Iterator<Item = &NodeSpec> + Clone {
        self.nodes.iter().filter(|node| node.info.kind == Kind::Adapter)
    }

    /// A name for `--node` for each host, in the file's order. An adapter whose description names no one host stands alone.
    pub fn hosts(&self) -> Vec<String> {
        let (mut descriptions, mut adapters) = (HashMap::<_, usize>::new(), HashMap::<_, usize>::new());
        for NodeSpec { info, .. } in self.adapters() {
            *descriptions.entry(&info.description).or_default() += 1;
            info.words().inspect(|(host, _)| *adapters.entry(*host).or_default() += 1);
        }
        let mut seen = std::collections::HashSet::new();
        let name = |NodeSpec { info, .. }: &NodeSpec| match info.words() {
            Some((host, _)) if descriptions[&info.description] == 1 && adapters[host] <= MAX_DEVICES => host.to_owned(),
            _ => format!("{:#018x}", info.guid),
        };
        // An adapter on a switch's last port, with the switch's own system GUID, is that switch's aggregation node.
        let is_in_switch = |node: &NodeSpec| {
            let mut far =
                node.ports.iter().filter_map(|port| port.cable).map(|(end, _)| &self.nodes[end.node as usize].info);
            far.any(|far| far.kind == Kind::Switch && far.system_guid == node.info.system_guid)
        };
        self.adapters().filter(|node| !is_in_switch(node)).map(name).filter(|name| seen.insert(name.clone())).collect()
    }

    /// The adapters that `--node` picks, in the order of their descriptions. Without a name, that is the one on which the file
    /// was made, or else the first.
    pub fn pick(&self, name: Option<&str>) -> Result<Vec<&NodeSpec>, BadTopology> {
        let adapters = Vec::from_iter(self.adapters());
        let first = *adapters.first().ok_or(BadTopology::NoAdapter)?;
        let Some(name) = name else {
            return Ok(vec![adapters.into_iter().find(|node| Some(node.info.guid) == self.origin).unwrap_or(first)]);
        };
        let mut picked =
            Vec::from_iter(named(adapters.iter().map(|node| &node.info), name).into_iter().map(|at| adapters[at]));
        if picked.is_empty() {
            let has_port = |node: &&NodeSpec| node.ports.iter().any(|port| Some(port.guid) == parse_guid(name));
            picked.extend(adapters.into_iter().find(has_port));
        }
        picked.sort_by_key(|node| (node.info.description.len(), &node.info.description));
        let has_twins = picked.windows(2).any(|pair| pair[0].info.description == pair[1].info.description);
        match picked.first() {
            None => Err(BadTopology::NoNode(name.into(), first.info.description.clone())),
            Some(one) if has_twins || picked.len() > MAX_DEVICES => {
                Err(BadTopology::Ambiguous(name.into(), picked.len(), one.info.guid))
            }
            Some(_) => Ok(picked),
        }
    }
}
