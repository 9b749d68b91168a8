//! Every node's performance management agent.

use wire::mad::attributes::{class_port_info, extended_counters, port_counters};
use wire::mad::{Field, MadHeader, MadStatus, method};

use super::counters::{COUNTERS, Counter};
use super::graph::Subnet;
use super::port::RESPONSE_TIME;
use super::topology::End;

pub(super) const DATA: usize = 64;
/// All ports at once, 64-bit counters without those for unicast and multicast, and PortXmitWait.
const CAPABILITIES: u128 = 1 << 8 | 1 << 10 | 1 << 12;
const ALL_PORTS: u8 = 0xff;

/// In the order of their bits in CounterSelect.
const WIDE: [(Counter, Field); 4] = [
    (Counter::SentWords, extended_counters::SENT_WORDS),
    (Counter::ReceivedWords, extended_counters::RECEIVED_WORDS),
    (Counter::SentPackets, extended_counters::SENT_PACKETS),
    (Counter::ReceivedPackets, extended_counters::RECEIVED_PACKETS),
];

impl Subnet {
    /// The attribute that a request asks of the node that it has entered.
    pub fn measure(&mut self, entered: End, header: &MadHeader, asked: &[u8]) -> Result<Vec<u8>, MadStatus> {
        use port_counters::{PORT, SELECT, SELECT_2};
        let counters = match (header.method, header.attribute.get()) {
            _ if header.class_version != 1 => return Err(MadStatus::BadVersion),
            (method::GET, class_port_info::ID) => return Ok(class_info(1, CAPABILITIES)),
            (method::GET | method::SET, port_counters::ID) => COUNTERS.iter().map(|row| (row.0, row.3)).collect(),
            (method::GET | method::SET, extended_counters::ID) => WIDE.to_vec(),
            (method::GET | method::SET, _) => return Err(MadStatus::BadAttribute),
            _ => return Err(MadStatus::BadMethod),
        };
        let (asked_port, select) = (PORT.get(asked) as u8, SELECT.get(asked));
        let port = if asked_port == 0 { self.home(entered).port } else { asked_port };
        if port > self.node(entered).last_port() && port != ALL_PORTS {
            return Err(MadStatus::BadValue);
        }
        let resets = if header.method == method::SET { SELECT_2.get(asked) << 16 | select } else { 0 };
        let mut answer = port_counters::with(&[(PORT, asked_port.into()), (SELECT, select)]);
        for (bit, (counter, field)) in counters.into_iter().enumerate() {
            let mut sum = 0;
            for end in self.ends(entered.node).filter(|end| port == ALL_PORTS || end.port == port) {
                if resets >> bit & 1 == 1 {
                    self[end].counters[counter] = 0;
                }
                sum += u128::from(self[end].counters[counter]);
            }
            // Counters stop at their highest value.
            field.set(&mut answer, sum.min((1 << field.bits) - 1));
        }
        Ok(answer)
    }
}

pub(super) fn class_info(version: u8, capabilities: u128) -> Vec<u8> {
    use class_port_info::{BASE_VERSION, CLASS_VERSION, with};
    let offers = [(class_port_info::CAPABILITIES, capabilities), (class_port_info::RESPONSE_TIME, RESPONSE_TIME)];
    with(&[[(BASE_VERSION, 1), (CLASS_VERSION, version.into())], offers].concat())
}
