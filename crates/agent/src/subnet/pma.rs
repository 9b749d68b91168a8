//! Every node's performance management agent.

use std::collections::HashMap;

use wire::mad::attributes::{class_port_info, extended_counters, port_counters};
use wire::mad::{Field, MadHeader, MadStatus, method};

use super::Traffic;
use super::sma::RESPONSE_TIME;
use super::topology::{End, Topology, home, parent};

pub(super) const DATA: usize = 64;
/// All ports at once, and 64-bit counters without those for unicast and multicast.
const CAPABILITIES: u128 = 1 << 8 | 1 << 10;
const ALL_PORTS: u8 = 0xff;

/// Each counter's field and its bit in CounterSelect, in the order of [`Counters::totals`].
const NARROW: &[(Field, u32)] = {
    use port_counters::*;
    &[(SENT_WORDS, 12), (RECEIVED_WORDS, 13), (SENT_PACKETS, 14), (RECEIVED_PACKETS, 15), (SEND_DISCARDS, 6)]
};
const WIDE: &[(Field, u32)] = {
    use extended_counters::*;
    &[(SENT_WORDS, 0), (RECEIVED_WORDS, 1), (SENT_PACKETS, 2), (RECEIVED_PACKETS, 3)]
};

#[derive(Default)]
pub(super) struct Counters {
    /// The totals at each counter's last reset.
    zeroes: HashMap<End, [u64; 5]>,
    discards: HashMap<End, u64>,
}

impl Counters {
    /// Counts a MAD from this node that went nowhere.
    pub fn discard(&mut self, lid: u16) {
        *self.discards.entry(home(lid)).or_default() += 1;
    }

    fn totals(&self, topology: &Topology, traffic: &Traffic, end: End) -> [u64; 5] {
        let discards = self.discards.get(&end).copied().unwrap_or(0);
        let Some(other) = topology.neighbour(end) else { return [0, 0, 0, 0, discards] };
        let (lower, command) = if parent(end.lid) == Some(other) { (end, [0, 1, 2, 3]) } else { (other, [1, 0, 3, 2]) };
        let cable = traffic.of(lower.lid);
        std::array::from_fn(|index| command.get(index).map_or(discards, |&place| cable[place]))
    }

    pub fn answer(
        &mut self,
        (topology, traffic): (&Topology, &Traffic),
        lid: u16,
        header: &MadHeader,
        asked: &[u8],
    ) -> Result<Vec<u8>, MadStatus> {
        let counters = match (header.method, header.attribute.get()) {
            _ if header.class_version != 1 => return Err(MadStatus::BadVersion),
            (method::GET, class_port_info::ID) => return Ok(class_info(1, CAPABILITIES)),
            (method::GET | method::SET, port_counters::ID) => NARROW,
            (method::GET | method::SET, extended_counters::ID) => WIDE,
            (method::GET | method::SET, _) => return Err(MadStatus::BadAttribute),
            _ => return Err(MadStatus::BadMethod),
        };
        let (port, select) = (port_counters::PORT.get(asked) as u8, port_counters::SELECT.get(asked));
        if port > topology.last_port(lid) && port != ALL_PORTS {
            return Err(MadStatus::BadValue);
        }
        let mut sums = [0; 5];
        for end in topology.ends(lid).filter(|end| port == ALL_PORTS || end.port == port.max(home(lid).port)) {
            let totals = self.totals(topology, traffic, end);
            let zeroes = self.zeroes.entry(end).or_default();
            for (index, &(_, bit)) in counters.iter().enumerate() {
                if header.method == method::SET && select >> bit & 1 == 1 {
                    zeroes[index] = totals[index];
                }
                sums[index] += u128::from(totals[index].wrapping_sub(zeroes[index]));
            }
        }
        let mut answer = port_counters::with(&[(port_counters::PORT, port.into()), (port_counters::SELECT, select)]);
        // Counters stop at their highest value.
        counters.iter().zip(sums).for_each(|((field, _), sum)| field.set(&mut answer, sum.min((1 << field.bits) - 1)));
        Ok(answer)
    }
}

pub(super) fn class_info(version: u8, capabilities: u128) -> Vec<u8> {
    use class_port_info::{BASE_VERSION, CLASS_VERSION, with};
    let offers = [(class_port_info::CAPABILITIES, capabilities), (class_port_info::RESPONSE_TIME, RESPONSE_TIME)];
    with(&[[(BASE_VERSION, 1), (CLASS_VERSION, version.into())], offers].concat())
}
