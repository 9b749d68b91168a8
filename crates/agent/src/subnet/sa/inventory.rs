//! The records that describe the subnet's nodes and cables. Most are a key and what a Get of the node would answer.

use proto::query::Query;
use wire::mad::attributes::{self, FIRST_MULTICAST_LID, node_info, port_info, switch_info};
use wire::mad::records::*;
use wire::mad::{Field, SaStatus};

use super::{MAX_RECORDS, Records, ports_in_service};
use crate::subnet::graph::{BLOCK, Subnet};
use crate::subnet::sma::ENTRIES;
use crate::subnet::topology::End;

pub fn find(subnet: &Subnet, (manager, sm_info): (End, &[u8]), query: Query<'_>) -> Result<Records, SaStatus> {
    let mut records = Records::new();
    // Each of these records starts with its port's first LID, and any of its LIDs finds it.
    for home in ports_in_service(subnet, query.get(lid_key::LID)) {
        let mut found = of_port(subnet, home, query);
        if query.kind.id == Record::SM.id && home == manager {
            found.push([&lid_key::with(&[(lid_key::LID, subnet[home].address.lid.into())]), sm_info].concat());
        }
        records.extend(found.into_iter().filter(|record| query.without(&[lid_key::LID]).matches(record)));
        if records.len() > MAX_RECORDS {
            return Err(SaStatus::NoResources);
        }
    }
    Ok(records)
}

fn of_port(subnet: &Subnet, home: End, query: Query<'_>) -> Records {
    let (kind, node, lid) = (query.kind, subnet.node(home), subnet[home].address.lid);
    let ends = subnet.ends(home.node).filter(|&end| subnet.home(end) == home);
    // The key's length is what the attribute leaves of the record.
    let record = |key: &[(Field, u32)], attribute: &[u8]| {
        let mut record = vec![0; kind.bytes() - attribute.len()];
        [(lid_key::LID, lid.into())].iter().chain(key).for_each(|&(field, value)| field.set(&mut record, value));
        [&record, attribute].concat()
    };
    let read = |key: &[(Field, u32)], (attribute, modifier), length| {
        Some(record(key, &subnet.get(home, attribute, modifier).ok()?[..length]))
    };
    let is = |other: Record| kind.id == other.id;
    let numbers = ends.clone().map(|end| u32::from(end.port));
    if is(Record::NODE) {
        let [info, description] =
            [node_info::ID, attributes::NODE_DESCRIPTION].map(|id| subnet.get(home, id, 0).unwrap_or([0; BLOCK]));
        vec![record(&[], &[&info[..node_info::BYTES], &description].concat())]
    } else if is(Record::PORT) {
        let of_end = |end: End| {
            let mut info = subnet.port_info(end, end.port);
            port_info::M_KEY.set(&mut info, 0_u8);
            record(&[(port_key::PORT, end.port.into())], &info)
        };
        ends.map(of_end).collect()
    } else if is(Record::LINK) {
        let of_end = |end: End| {
            let far = subnet[end].cable.filter(|_| subnet[end].link.is_some())?;
            let far_lid = subnet[subnet.home(far)].address.lid;
            Some(record(
                &[(link::FROM_PORT, end.port.into()), (link::TO_PORT, far.port.into()), (link::TO_LID, far_lid.into())],
                &[],
            ))
        };
        ends.filter_map(of_end).collect()
    } else if is(Record::GUID) {
        Vec::from_iter(read(&[], (attributes::GUID_INFO, 0), BLOCK))
    } else if is(Record::PKEY) {
        Vec::from_iter(read(&[(pkey_key::PORT, home.port.into())], (attributes::PKEY_TABLE, 0), BLOCK))
    } else if is(Record::MAPPING) {
        let inputs = 0..=if node.is_switch() { node.last_port().into() } else { 0 };
        let pairs = inputs.flat_map(|input| numbers.clone().map(move |output| (input, output)));
        let key = |input, output| [(mapping_key::IN_PORT, input), (mapping_key::OUT_PORT, output)];
        pairs
            .filter_map(|(input, output)| {
                read(&key(input, output), (attributes::SL_TO_VL_TABLE, input << 8 | output), 8)
            })
            .collect()
    } else if is(Record::ARBITRATION) {
        // The tables of low and of high priority each fit in their first block.
        let pairs = numbers.flat_map(|port| [1, 3].map(|block| (port, block)));
        let key = |port, block| [(arbitration_key::PORT, port), (arbitration_key::BLOCK, block)];
        pairs
            .filter_map(|(port, block)| {
                read(&key(port, block), (attributes::VL_ARBITRATION_TABLE, block << 16 | port), BLOCK)
            })
            .collect()
    } else if is(Record::SWITCH) {
        Vec::from_iter(read(&[], (switch_info::ID, 0), switch_info::BYTES))
    } else if is(Record::FORWARDING) {
        let blocks = 0..=switch_info::LINEAR_TOP.get(&node.switch_info) as u32 / BLOCK as u32;
        let blocks =
            blocks.filter(|&block| query.get(forwarding_key::BLOCK).is_none_or(|wanted| wanted == block.into()));
        blocks
            .filter_map(|block| read(&[(forwarding_key::BLOCK, block)], (attributes::FORWARDING_TABLE, block), BLOCK))
            .collect()
    } else if is(Record::MULTICAST) {
        let last = node.multicast.keys().next_back().map_or(0, |lid| (lid - FIRST_MULTICAST_LID) / ENTRIES);
        let pairs = (0..=last.into()).flat_map(|block| (0..16).map(move |position| (position, block)));
        let key = |position, block| [(multicast_key::POSITION, position), (multicast_key::BLOCK, block)];
        pairs
            .filter_map(|(position, block)| {
                read(&key(position, block), (attributes::MULTICAST_TABLE, position << 28 | block), BLOCK)
            })
            .collect()
    } else {
        Records::new()
    }
}
