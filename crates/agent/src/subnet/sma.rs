//! Every node's subnet management agent, which answers Get and Set. `port_info` has the largest attribute.

use std::time::{Duration, Instant};

use wire::AsyncEventType;
use wire::mad::attributes::{self, FIRST_MULTICAST_LID, fdr10_info, node_info, port_info, switch_info};
use wire::mad::{Field, MadHeader, MadStatus, method, smp};

use super::graph::{BLOCK, Block, Subnet};
use super::link::Speed;
use super::port::PKEYS;
use super::topology::End;
use super::traps::Trap;

pub(super) const MULTICAST_CAP: u16 = 4096;
/// The entries of 16 bits that a block holds.
pub(super) const ENTRIES: u16 = BLOCK as u16 / 2;
const NO_PORT: u8 = 0xff;

pub(super) fn block(start: &[u8]) -> Block {
    std::array::from_fn(|index| start.get(index).copied().unwrap_or(0))
}

fn entry(index: u16) -> Field {
    Field::at(2 * usize::from(index), 2)
}

fn block_of(entries: impl Fn(u16) -> u16) -> Block {
    block(&Vec::from_iter((0..ENTRIES).flat_map(|index| entries(index).to_be_bytes())))
}

fn only_if(is_valid: bool) -> Result<(), MadStatus> {
    if is_valid { Ok(()) } else { Err(MadStatus::BadValue) }
}

impl Subnet {
    fn node_info(&self, entered: End) -> Vec<u8> {
        use node_info::*;
        let (node, info) = (self.node(entered), &self.node(entered).info);
        with(&[
            (BASE_VERSION, 1),
            (CLASS_VERSION, 1),
            (NODE_TYPE, info.kind as u128),
            (PORTS, node.last_port().into()),
            (SYSTEM_GUID, info.system_guid.into()),
            (NODE_GUID, info.guid.into()),
            (PORT_GUID, self[entered].address.guid.into()),
            (PARTITION_CAP, PKEYS as u128),
            (DEVICE_ID, info.device.into()),
            (LOCAL_PORT, entered.port.into()),
            (VENDOR_ID, info.vendor.into()),
        ])
    }

    /// The port that a modifier names. On an adapter, zero is the one that the request came in by.
    fn port_named(&self, entered: End, number: u32) -> Result<End, MadStatus> {
        only_if(number <= self.node(entered).last_port().into())?;
        Ok(if number == 0 { self.home(entered) } else { End { port: number as u8, ..entered } })
    }

    /// Checks the modifier of an attribute that is only stored, and returns the one to store it under.
    fn stored_under(&self, entered: End, attribute: u16, modifier: u32) -> Result<u32, MadStatus> {
        let (node, [_, block, input, output]) = (self.node(entered), modifier.to_be_bytes());
        let is_valid = match attribute {
            attributes::VL_ARBITRATION_TABLE => (1..=4).contains(&block),
            attributes::SL_TO_VL_TABLE => !node.is_switch() || input <= node.last_port(),
            _ => return Ok(0),
        };
        only_if(is_valid && (!node.is_switch() || output <= node.last_port()))?;
        let ports = if node.is_switch() { [input, output] } else { [0, entered.port] };
        Ok(u32::from_be_bytes([0, block, ports[0], ports[1]]))
    }

    /// The first LID of a block of the multicast table, and the position of its ports.
    fn multicast_block(&self, switch: End, modifier: u32) -> Result<(u16, usize), MadStatus> {
        let (first, position) = ((modifier as u16 & 0x1ff) * ENTRIES, modifier >> 28);
        only_if(first < MULTICAST_CAP && position * 16 <= self.node(switch).last_port().into())?;
        Ok((FIRST_MULTICAST_LID + first, position as usize))
    }

    pub fn get(&self, entered: End, attribute: u16, modifier: u32) -> Result<Block, MadStatus> {
        let (node, home) = (self.node(entered), self.home(entered));
        Ok(match attribute {
            attributes::NODE_DESCRIPTION => block(node.info.description.as_bytes()),
            node_info::ID => block(&self.node_info(entered)),
            // The top bit says that the asker knows of extended speeds.
            port_info::ID => self.port_info(self.port_named(entered, modifier & !(1 << 31))?, entered.port),
            attributes::GUID_INFO => only_if(modifier == 0).map(|()| block(&self[home].address.guid.to_be_bytes()))?,
            // A switch enforces no partitions, so only its port 0 has a table.
            attributes::PKEY_TABLE => {
                only_if(modifier as u16 == 0 && (modifier == 0 || !node.is_switch()))?;
                block_of(|index| self[home].pkeys[usize::from(index)])
            }
            attributes::SL_TO_VL_TABLE | attributes::VL_ARBITRATION_TABLE | attributes::LED_INFO => {
                let key = (attribute, self.stored_under(entered, attribute, modifier)?);
                node.stored.get(&key).copied().unwrap_or([0; BLOCK])
            }
            fdr10_info::ID => {
                let port = &self[self.port_named(entered, modifier & 0xff)?];
                let (is_supported, is_active) =
                    (port.best.speed >= Speed::Fdr10, port.link.is_some_and(|link| link.speed == Speed::Fdr10));
                let states = [is_supported, is_supported && port.allows_fdr10, is_active].map(u128::from);
                block(&fdr10_info::with(&Vec::from_iter(
                    [fdr10_info::SUPPORTED, fdr10_info::ENABLED, fdr10_info::ACTIVE].into_iter().zip(states),
                )))
            }
            switch_info::ID if node.is_switch() => {
                let mut info = block(&node.switch_info);
                switch_info::LINEAR_CAP.set(&mut info, FIRST_MULTICAST_LID);
                switch_info::MULTICAST_CAP.set(&mut info, MULTICAST_CAP);
                info
            }
            attributes::FORWARDING_TABLE if node.is_switch() => {
                only_if((modifier as usize) < usize::from(FIRST_MULTICAST_LID) / BLOCK)?;
                std::array::from_fn(|index| {
                    self.exit(entered, (modifier as usize * BLOCK + index) as u16).unwrap_or(NO_PORT)
                })
            }
            attributes::MULTICAST_TABLE if node.is_switch() => {
                let (first, position) = self.multicast_block(entered, modifier)?;
                block_of(|index| node.multicast.get(&(first + index)).map_or(0, |mask| mask[position]))
            }
            _ => return Err(MadStatus::BadAttribute),
        })
    }

    /// `data` has a block's length.
    pub fn set(&mut self, entered: End, attribute: u16, modifier: u32, data: &[u8]) -> Result<(), MadStatus> {
        // A Get refuses the same attributes and modifiers.
        let (old, home) = (self.get(entered, attribute, modifier)?, self.home(entered));
        match attribute {
            port_info::ID => self.set_port_info(self.port_named(entered, modifier & !(1 << 31))?, data)?,
            // The one GUID is the maker's.
            attributes::GUID_INFO => {}
            attributes::PKEY_TABLE if old == data => {}
            attributes::PKEY_TABLE => {
                self[home].pkeys = std::array::from_fn(|index| entry(index as u16).get(data) as u16);
                self.events.push((home, AsyncEventType::PkeyChange));
            }
            attributes::SL_TO_VL_TABLE | attributes::VL_ARBITRATION_TABLE | attributes::LED_INFO => {
                let key = (attribute, self.stored_under(entered, attribute, modifier)?);
                self.node_mut(entered).stored.insert(key, block(data));
            }
            fdr10_info::ID => {
                let end = self.port_named(entered, modifier & 0xff)?;
                self[end].allows_fdr10 = fdr10_info::ENABLED.get(data) & 1 != 0;
            }
            switch_info::ID => {
                use switch_info::*;
                only_if(LINEAR_TOP.get(data) < FIRST_MULTICAST_LID.into())?;
                let info = &mut self.node_mut(entered).switch_info;
                for field in [LINEAR_TOP, DEFAULT_PORT, MULTICAST_PRIMARY, MULTICAST_OTHER, LIFETIME] {
                    field.set(info, field.get(data));
                }
                // Writing a one clears it.
                STATE_CHANGE.set(info, STATE_CHANGE.get(&old) & !STATE_CHANGE.get(data));
            }
            attributes::FORWARDING_TABLE => {
                let table = &mut self.node_mut(entered).unicast;
                table.resize(table.len().max(modifier as usize + 1), None);
                table[modifier as usize] = Some(block(data));
            }
            attributes::MULTICAST_TABLE => {
                let ((first, position), table) =
                    (self.multicast_block(entered, modifier)?, &mut self.node_mut(entered).multicast);
                for (index, ports) in (0..ENTRIES).map(|index| (index, entry(index).get(data) as u16)) {
                    if ports != 0 || table.contains_key(&(first + index)) {
                        table.entry(first + index).or_default()[position] = ports;
                    }
                }
            }
            _ => return Err(MadStatus::BadAttribute),
        }
        self.has_changed |= old != data;
        Ok(())
    }

    /// Whether the request's M_Key lets it in. A port that refuses one counts that, and tells its manager.
    pub fn authenticate(&mut self, now: Instant, (from, entered): (u16, End), header: &MadHeader, mad: &[u8]) -> bool {
        use port_info::{M_KEY, M_KEY_LEASE, M_KEY_PROTECTION, M_KEY_VIOLATIONS};
        let (home, key) = (self.home(entered), smp::M_KEY.get(mad));
        let port = &mut self[home];
        if port.lease_end.take_if(|end| *end <= now).is_some() {
            M_KEY_PROTECTION.set(&mut port.info, 0_u8);
        }
        if [0, key].contains(&port.get(M_KEY)) {
            port.lease_end = None;
            return true;
        } else if header.method == method::GET && port.get(M_KEY_PROTECTION) < 2 {
            return true;
        }
        port.count(M_KEY_VIOLATIONS);
        let lease = Some(Duration::from_secs(port.get(M_KEY_LEASE) as u64)).filter(|lease| !lease.is_zero());
        port.lease_end = port.lease_end.or(lease.map(|lease| now + lease));
        let (method, attribute) = (header.method, header.attribute.get());
        self.traps.push((home, Trap::BadManagementKey { from, method, attribute, key: key as u64 }));
        false
    }

    /// Carries out a request at the node that it has entered, and returns the attribute.
    pub fn manage(&mut self, entered: End, header: &MadHeader, mad: &[u8]) -> Result<Block, MadStatus> {
        let (attribute, modifier) = (header.attribute.get(), header.modifier.get());
        match header.method {
            _ if header.class_version != 1 => return Err(MadStatus::BadVersion),
            method::GET => {}
            method::SET => self.set(entered, attribute, modifier, &mad[smp::DATA..][..BLOCK])?,
            _ => return Err(MadStatus::BadMethod),
        }
        let (mut answer, home) = (self.get(entered, attribute, modifier)?, &self[self.home(entered)]);
        let is_stranger = header.method == method::GET && home.get(port_info::M_KEY) != smp::M_KEY.get(mad);
        if attribute == port_info::ID && is_stranger && home.get(port_info::M_KEY_PROTECTION) != 0 {
            port_info::M_KEY.set(&mut answer, 0_u8);
        }
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::subnet::forwarding::Lane;
    use crate::subnet::manager::Manager;
    use crate::subnet::topology::Topology;

    #[test]
    fn a_set_takes_effect_or_changes_nothing_and_no_table_traps_a_packet() {
        let (mut rng, mut subnet) = (fastrand::Rng::with_seed(3), Subnet::of(Topology::load("torus:3x2").unwrap()));
        let (mut manager, ends, mut accepted) = (Manager::default(), Vec::from_iter(subnet.all_ends()), 0);
        for round in 0..20_000 {
            (round % 200 == 0).then(|| manager.sweep(&mut subnet));
            let (end, attribute) = (
                ends[rng.usize(..ends.len())],
                *rng.choice(&[0x12, 0x15, 0x16, 0x17, 0x18, 0x19, 0x1b, 0x31, 0xff90]).unwrap(),
            );
            let modifier = if rng.bool() { rng.u32(..3) } else { rng.u32(..) };
            let data: Block = std::array::from_fn(|_| if rng.u8(..4) == 0 { rng.u8(..) >> rng.u8(..8) } else { 0 });
            let before = subnet.get(end, attribute, modifier);
            match subnet.set(end, attribute, modifier, &data) {
                Ok(()) => accepted += 1,
                Err(_) => assert_eq!(subnet.get(end, attribute, modifier), before),
            }
            let (from, lid) = (subnet.home(end), rng.u16(..14));
            if let Ok(path) = subnet.walk(from, lid, Lane::Data) {
                assert!(subnet[subnet.home(path.arrival)].address.lids().contains(&lid));
            }
            assert!(subnet.spread(end, FIRST_MULTICAST_LID).map_or(0, |(hops, _)| hops.len()) <= ends.len());
        }
        assert!(accepted > 2000, "{accepted}");
    }
}
