//! Which nodes exist and how they are cabled. An adapter's LID decides its place.
//!
//! The root switch holds the first 200 adapters on its ports 1 to 200. Each further 200 get a leaf switch, whose
//! port 1 leads to one of the root's ports from 201 on.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{NodeName, PortAddress, SubnetError, VENDOR_ID};

/// The root switch, whose port 0 runs the subnet manager.
pub const SM_LID: u16 = 1;
pub(crate) const FIRST_ADAPTER: u16 = 2;
const PER_SWITCH: u16 = 200;
pub(super) const MAX_ADAPTERS: u16 = 4000;
/// Leaf `n`, counted from 1, has this LID plus `n`.
const LEAVES: u16 = 4096;
pub(super) const LID_LIMIT: usize = (LEAVES + MAX_ADAPTERS / PER_SWITCH) as usize;
const UPLINK: u8 = 1;

/// One port of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub lid: u16,
    pub port: u8,
}

pub(super) fn is_switch(lid: u16) -> bool {
    lid == SM_LID || lid > LEAVES
}

/// The switch port that a node is cabled to. `None` for the root.
pub(super) fn parent(lid: u16) -> Option<End> {
    if lid > LEAVES {
        return Some(End { lid: SM_LID, port: (PER_SWITCH + (lid - LEAVES)) as u8 });
    }
    let index = lid.checked_sub(FIRST_ADAPTER)?;
    Some(match (index / PER_SWITCH, (index % PER_SWITCH) as u8) {
        (0, place) => End { lid: SM_LID, port: place + 1 },
        (leaf, place) => End { lid: LEAVES + leaf, port: place + 2 },
    })
}

/// The port that has a node's LID and GUID.
pub(super) fn home(lid: u16) -> End {
    End { lid, port: (!is_switch(lid)).into() }
}

fn adapters_on(switch: u16) -> Range<u16> {
    let first = FIRST_ADAPTER + switch.saturating_sub(LEAVES) * PER_SWITCH;
    first..first + PER_SWITCH
}

#[derive(Default)]
pub(super) struct Topology {
    adapters: BTreeMap<u16, (NodeName, u64)>,
}

impl Topology {
    /// The LID of the adapter with this name, which is plugged in if it is new.
    pub fn attach(&mut self, name: NodeName, had: Option<u16>) -> Result<u16, SubnetError> {
        let (guid, mut lids) = (name.guid(), FIRST_ADAPTER..FIRST_ADAPTER + MAX_ADAPTERS);
        if let Some((&lid, (known, _))) = self.adapters.iter().find(|(_, (_, other))| *other == guid) {
            return if *known == name && had.is_none_or(|had| had == lid) {
                Ok(lid)
            } else {
                Err(SubnetError::DuplicateAddress)
            };
        }
        let lid = lids.find(|lid| had.is_none_or(|had| had == *lid) && !self.adapters.contains_key(lid));
        let lid = lid.ok_or(if had.is_some() { SubnetError::DuplicateAddress } else { SubnetError::Full })?;
        self.adapters.insert(lid, (name, guid));
        Ok(lid)
    }

    pub fn has(&self, lid: u16) -> bool {
        match lid {
            SM_LID => true,
            _ if usize::from(lid) >= LID_LIMIT => false,
            _ if is_switch(lid) => self.adapters.range(adapters_on(lid)).next().is_some(),
            _ => self.adapters.contains_key(&lid),
        }
    }

    /// Every node, in order.
    pub fn lids(&self) -> impl Iterator<Item = u16> {
        let leaves = (LEAVES + 1..LID_LIMIT as u16).filter(|&lid| self.has(lid));
        [SM_LID].into_iter().chain(self.adapters.keys().copied()).chain(leaves)
    }

    pub fn port_address(&self, lid: u16) -> PortAddress {
        let of_switch = u64::from(VENDOR_ID) << 40 | 1 << 39 | u64::from(lid);
        PortAddress { lid, guid: self.adapters.get(&lid).map_or(of_switch, |(_, guid)| *guid) }
    }

    pub fn gid(&self, lid: u16) -> u128 {
        u128::from_be_bytes(self.port_address(lid).gid().0)
    }

    pub fn lid_of(&self, gid: u128) -> Option<u16> {
        self.lids().find(|&lid| self.gid(lid) == gid)
    }

    pub fn description(&self, lid: u16) -> String {
        match self.adapters.get(&lid) {
            Some((name, _)) => name.description(),
            None => format!("softfabric switch {}", lid.saturating_sub(LEAVES)),
        }
    }

    /// A switch grows by eight ports at a time, so that listings stay short.
    pub fn last_port(&self, lid: u16) -> u8 {
        if !is_switch(lid) {
            return 1;
        }
        let leaf = (LEAVES + 1..LID_LIMIT as u16).rfind(|&leaf| lid == SM_LID && self.has(leaf));
        let last = leaf.or_else(|| self.adapters.range(adapters_on(lid)).next_back().map(|(&lid, _)| lid));
        last.and_then(parent).map_or(1, |end| end.port).next_multiple_of(8)
    }

    pub fn ends(&self, lid: u16) -> impl Iterator<Item = End> + use<> {
        (home(lid).port..=self.last_port(lid)).map(move |port| End { lid, port })
    }

    /// The other end of the cable.
    pub fn neighbour(&self, end: End) -> Option<End> {
        let (port, first) = (u16::from(end.port), adapters_on(end.lid).start);
        let child = match end.lid {
            lid if lid != SM_LID && end.port == UPLINK => return parent(lid),
            lid if !is_switch(lid) || port == 0 => return None,
            SM_LID if port > PER_SWITCH => LEAVES + port - PER_SWITCH,
            SM_LID => first + port - 1,
            _ => first + port - 2,
        };
        (self.has(child) && parent(child) == Some(end)).then_some(End { lid: child, port: UPLINK })
    }

    /// The port by which a packet for `to` leaves `from`.
    pub fn exit(&self, from: u16, to: u16) -> Option<u8> {
        let down = std::iter::successors(parent(to), |end| parent(end.lid)).find(|end| end.lid == from);
        self.has(to).then(|| if from == to { home(from).port } else { down.map_or(UPLINK, |end| end.port) })
    }

    /// Each node on the way, with the port by which a packet enters it.
    pub fn route(&self, from: u16, to: u16) -> impl Iterator<Item = End> {
        std::iter::successors(Some(home(from)), move |at| {
            self.neighbour(End { lid: at.lid, port: self.exit(at.lid, to).filter(|_| at.lid != to)? })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_subnet_has_two_ends_to_each_cable_and_a_route_to_each_node() {
        let mut topology = Topology::default();
        let mut attach = |number: u16| topology.attach(format!("n{number}").parse().unwrap(), None);
        assert!((0..MAX_ADAPTERS).all(|number| attach(number) == Ok(FIRST_ADAPTER + number)));
        assert_eq!((attach(7), attach(MAX_ADAPTERS)), (Ok(9), Err(SubnetError::Full)));
        for lid in topology.lids() {
            for (end, other) in topology.ends(lid).filter_map(|end| Some((end, topology.neighbour(end)?))) {
                assert_eq!(topology.neighbour(other), Some(end));
            }
            assert_eq!(topology.route(700, lid).last().map(|end| end.lid), Some(lid));
        }
    }
}
