//! Breaks and mends cables and switches.

use serde::{Deserialize, Serialize};

use super::counters::Counter;
use super::graph::Subnet;
use super::link::Link;
use super::topology::{self, End};

/// Ports, as a user names them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    /// `NODE` or `NODE:PORT`. Without it, every port.
    pub near: Option<String>,
    /// Only those whose cables lead to this node.
    pub far: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fault {
    Pull(Place),
    Degrade(Place, Link),
    /// Ends both of those.
    Restore(Place),
    KillSwitch(String),
    RestoreSwitch(String),
    Errors(Place, Counter, u64),
}

impl Fault {
    pub fn undoing(&self) -> Option<Self> {
        match self.clone() {
            Self::Pull(place) | Self::Degrade(place, _) => Some(Self::Restore(place)),
            Self::KillSwitch(name) => Some(Self::RestoreSwitch(name)),
            _ => None,
        }
    }
}

impl Subnet {
    /// Beside the names of `--node`, it takes a port's LID or GUID, and a part of a description that only one node has.
    pub fn nodes_named(&self, name: &str) -> Result<Vec<u32>, String> {
        let exact = Vec::from_iter(
            topology::named(self.nodes.iter().map(|node| &node.info), name).into_iter().map(|index| index as u32),
        );
        let by_lid = name.parse().ok().and_then(|lid| self.port_with_lid(lid));
        let port = by_lid.or(topology::parse_guid(name).and_then(|guid| self.port_with_guid(guid)));
        let is_part =
            |&node: &u32| self.nodes[node as usize].info.description.contains(name) && name.parse::<u16>().is_err();
        let description = |node: u32| &self.nodes[node as usize].info.description;
        let (found, is_one) = match (&exact[..], port) {
            ([], Some(end)) => (vec![end.node], true),
            ([], None) => (Vec::from_iter((0..self.nodes.len() as u32).filter(is_part)), false),
            ([first, rest @ ..], _) => {
                (exact.clone(), rest.iter().all(|&other| description(other) != description(*first)))
            }
        };
        match found[..] {
            [] => Err(format!("the subnet has no node {name:?}: `softfabric topology` lists them")),
            [first, _, ..] if !is_one => {
                let guid = self.nodes[first as usize].info.guid;
                Err(format!("{name:?} fits {} nodes: give a LID or a GUID, such as {guid:#018x}", found.len()))
            }
            _ => Ok(found),
        }
    }

    /// The ports that `NODE` or `NODE:PORT` stands for, and whether it has a port.
    pub fn ports_named(&self, name: &str) -> Result<(Vec<End>, bool), String> {
        let with_port = name.rsplit_once(':').and_then(|(node, port)| Some((node, port.parse::<u8>().ok()?)));
        let is_whole = !topology::named(self.nodes.iter().map(|node| &node.info), name).is_empty();
        let (node, port) = with_port.filter(|_| !is_whole).map_or((name, None), |(node, port)| (node, Some(port)));
        let ends = self.nodes_named(node)?.into_iter().flat_map(|node| self.ends(node));
        let ends = Vec::from_iter(ends.filter(|end| port.is_none_or(|port| port == end.port)));
        if ends.is_empty() {
            Err(format!("{node:?} has no port {}", port.unwrap_or(0)))
        } else {
            Ok((ends, port.is_some()))
        }
    }

    /// Only ports with cables. A switch needs a port or a far node, unless `takes_all`.
    fn ports_at(&self, Place { near, far }: &Place, takes_all: bool) -> Result<Vec<End>, String> {
        let Some(name) = near else { return Ok(self.all_ends().filter(|&end| self[end].cable.is_some()).collect()) };
        let ((mut ends, has_port), far_nodes) =
            (self.ports_named(name)?, far.as_ref().map(|far| self.nodes_named(far)).transpose()?);
        if self.node(ends[0]).is_switch() && !has_port && far.is_none() && !takes_all {
            return Err(format!("{name:?} is a switch: name its port, as in \"{name}:1\""));
        }
        ends.retain(|&end| {
            self[end].cable.is_some_and(|to| far_nodes.as_ref().is_none_or(|nodes| nodes.contains(&to.node)))
        });
        let to = far.as_ref().map_or(String::new(), |far| format!(" to {far:?}"));
        if ends.is_empty() { Err(format!("{name:?} has no cable{to}")) } else { Ok(ends) }
    }

    fn change_cable(&mut self, end: End, is_pulled: bool, degraded_to: Option<Link>) -> String {
        let (far, old) = (self[end].cable.unwrap_or(end), (self[end].is_pulled, self[end].degraded_to));
        [end, far].into_iter().for_each(|end| (self[end].is_pulled, self[end].degraded_to) = (is_pulled, degraded_to));
        if old != (is_pulled, degraded_to) {
            self.retrain(end);
        }
        let state =
            self[end].link.map_or(if is_pulled { "pulled" } else { "down" }.into(), |link| format!("up at {link}"));
        format!("the cable from {} to {} is {state}\n", self.name(end), self.name(far))
    }

    fn change_switch(&mut self, name: &str, is_dead: bool) -> Result<String, String> {
        let switch = End { node: self.nodes_named(name)?[0], port: 0 };
        if !self.node(switch).is_switch() {
            return Err(format!("{name:?} is no switch: pull an adapter's cable with `fault cable-pull`"));
        } else if std::mem::replace(&mut self.node_mut(switch).is_dead, is_dead) != is_dead {
            self.start(switch.node);
            self.ends(switch.node).for_each(|end| self.train(end));
        }
        Ok(format!("{} is {}\n", self.node_name(switch), if is_dead { "dead" } else { "up" }))
    }

    /// Returns a line for each thing that it has done.
    pub fn inject(&mut self, fault: &Fault) -> Result<String, String> {
        let mut each = |place, takes_all, change: &dyn Fn(&mut Self, End) -> String| {
            Ok(self.ports_at(place, takes_all)?.into_iter().map(|end| change(self, end)).collect::<String>())
        };
        match fault {
            Fault::Pull(place) => {
                each(place, false, &|subnet, end| subnet.change_cable(end, true, subnet[end].degraded_to))
            }
            Fault::Degrade(place, link) => {
                each(place, false, &|subnet, end| subnet.change_cable(end, subnet[end].is_pulled, Some(*link)))
            }
            Fault::Restore(place) => {
                let restore =
                    |subnet: &mut Self, end: End| match subnet[end].is_pulled || subnet[end].degraded_to.is_some() {
                        true => subnet.change_cable(end, false, None),
                        false => String::new(),
                    };
                each(place, true, &restore)
                    .map(|lines| if lines.is_empty() { "no such cable is pulled or degraded\n".into() } else { lines })
            }
            Fault::Errors(place, counter, amount) => each(place, false, &|subnet, end| {
                let count = subnet[end].counters[*counter].saturating_add(*amount);
                subnet[end].counters[*counter] = count;
                format!("{} has {} {count}\n", subnet.name(end), counter.file_name())
            }),
            Fault::KillSwitch(name) => self.change_switch(name, true),
            Fault::RestoreSwitch(name) => self.change_switch(name, false),
        }
    }
}
