//! The records that describe the subnet's nodes and cables.

use proto::query::Query;
use wire::mad::records::{Record, forwarding_key, guid_key, lid_key, link, pkey_key, port_key};

use super::Records;
use crate::subnet::SM_LID;
use crate::subnet::sma::BLOCK;
use crate::subnet::topology::{End, Topology, home, is_switch};

pub fn find(topology: &Topology, activity: u32, query: Query<'_>) -> Records {
    // Each of these records starts with its node's LID.
    let lids = topology.lids().filter(|&lid| query.get(lid_key::LID).is_none_or(|wanted| wanted == lid.into()));
    lids.flat_map(|lid| of_node(topology, activity, query.kind, lid)).filter(|record| query.matches(record)).collect()
}

fn of_node(topology: &Topology, activity: u32, kind: Record, lid: u16) -> Records {
    let own = (lid_key::LID, lid.into());
    let keyed = |attribute: Vec<u8>| vec![[lid_key::with(&[own]), attribute].concat()];
    let port = |end: End| {
        [port_key::with(&[own, (port_key::PORT, end.port.into())]), topology.port_info(end, end.port)].concat()
    };
    let cable = |end: End| {
        let to = topology.neighbour(end)?;
        Some(link::with(&[
            own,
            (link::FROM_PORT, end.port.into()),
            (link::TO_PORT, to.port.into()),
            (link::TO_LID, to.lid.into()),
        ]))
    };
    let forwarding = |block: usize| {
        [forwarding_key::with(&[own, (forwarding_key::BLOCK, block as u128)]), topology.forwarding_block(lid, block)]
            .concat()
    };
    match kind.id {
        id if id == Record::NODE.id => keyed([topology.node_info(home(lid)), topology.node_description(lid)].concat()),
        id if id == Record::PORT.id => topology.ends(lid).map(port).collect(),
        id if id == Record::LINK.id => topology.ends(lid).filter_map(cable).collect(),
        id if id == Record::GUID.id => vec![[guid_key::with(&[own]), topology.guid_block(lid)].concat()],
        id if id == Record::PKEY.id => {
            vec![[pkey_key::with(&[own, (pkey_key::PORT, home(lid).port.into())]), Topology::pkey_block()].concat()]
        }
        id if id == Record::SM.id && lid == SM_LID => keyed(topology.sm_info(activity)),
        id if id == Record::SWITCH.id && is_switch(lid) => keyed(topology.switch_info()),
        id if id == Record::FORWARDING.id && is_switch(lid) => {
            (0..=usize::from(topology.highest_lid()) / BLOCK).map(forwarding).collect()
        }
        _ => Records::new(),
    }
}
