//! What injected faults have done to devices. The agent keeps this, so that a process which opens one later finds it so.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Command, Counters};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outage {
    /// A bit for each port, the lowest for port 1.
    pub ports_down: u8,
    pub is_removed: bool,
    /// How often each port has gone down.
    pub times_down: [u16; u8::BITS as usize],
}

impl Outage {
    pub fn apply(&mut self, command: Command) {
        let bits = |port: Option<u8>| port.map_or(u8::MAX, |number| 1_u8.unbounded_shl(number.wrapping_sub(1).into()));
        match command {
            Command::PortDown(port) => {
                let newly = bits(port) & !self.ports_down;
                for (place, times) in self.times_down.iter_mut().enumerate() {
                    *times = times.saturating_add((newly >> place & 1).into());
                }
                self.ports_down |= newly;
            }
            Command::PortUp(port) => self.ports_down &= !bits(port),
            Command::RemoveDevice | Command::ReturnDevice => self.is_removed = command == Command::RemoveDevice,
            Command::Describe | Command::SharedQp | Command::FailQp(_) | Command::FailDevice | Command::CheckPaths => {}
        }
    }

    pub fn is_port_down(self, number: u8) -> bool {
        self.ports_down >> (number - 1) & 1 != 0
    }
}

/// A device as all the fabric's processes share it. They know it by its name.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub outage: Outage,
    pub totals: Counters,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Devices {
    /// Those that have been opened, or been named by a fault.
    pub known: BTreeMap<String, DeviceStatus>,
    others: Outage,
}

impl Devices {
    pub fn get(&self, name: &str) -> DeviceStatus {
        self.known.get(name).copied().unwrap_or(DeviceStatus { outage: self.others, totals: Counters::default() })
    }

    pub(crate) fn entry(&mut self, name: &str) -> &mut DeviceStatus {
        let fresh = self.get(name);
        self.known.entry(name.into()).or_insert(fresh)
    }

    pub(crate) fn count(&mut self, name: &str, counters: Counters) {
        let device = self.entry(name);
        device.totals = device.totals + counters;
    }

    /// With no name it is for every device.
    pub(crate) fn apply(&mut self, name: Option<&str>, command: Command) {
        match name {
            Some(name) => self.entry(name).outage.apply(command),
            None => self.outages().for_each(|outage| outage.apply(command)),
        }
    }

    pub(crate) fn outages(&mut self) -> impl Iterator<Item = &mut Outage> {
        self.known.values_mut().map(|device| &mut device.outage).chain([&mut self.others])
    }
}
