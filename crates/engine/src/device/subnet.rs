//! Turns what happens on a subnet into the events of a device's ports.

use agent::subnet::PortState;
use sys::Unpoisoned;
use wire::AsyncEventType;

use super::Tables;
use crate::port::Port;

pub(super) fn is_inactive(port: &Port) -> bool {
    port.status().is_some_and(|status| status.state != PortState::Active)
}

impl Tables {
    pub(super) fn handle_port_event(&self, number: u8, event: AsyncEventType) {
        if Port::among(&self.process.ports, number.into()).is_err() {
            return;
        }
        let _ = self.process.follow_subnet();
        self.check_paths();
        match event {
            AsyncEventType::PortError => self.set_inactive(number, true),
            AsyncEventType::PortActive => self.set_inactive(number, false),
            _ => self.raise(event, number),
        }
    }

    /// A new agent's subnet starts afresh.
    pub(super) fn follow_new_subnet(&self) {
        if self.process.node.is_some() {
            let _ = self.process.follow_subnet();
            self.check_paths();
            self.process.ports.iter().for_each(|port| self.set_inactive(port.number, is_inactive(port)));
        }
    }

    /// A port that a fault has taken down stays down whatever its link does.
    fn set_inactive(&self, number: u8, is_inactive: bool) {
        let (outage, mut inactive) = (self.injected.outage.locked(), self.injected.inactive.locked());
        let has_changed = std::mem::replace(&mut inactive[usize::from(number - 1)], is_inactive) != is_inactive;
        if has_changed && !outage.is_port_down(number) && !outage.is_removed {
            self.raise(if is_inactive { AsyncEventType::PortError } else { AsyncEventType::PortActive }, number);
        }
    }

    /// Has each queue pair look at its route again, also one whose request waits.
    pub(super) fn check_paths(&self) {
        self.qps.pairs.all().iter().for_each(|qp| qp.lose_port());
        self.process.arena.live.doorbell.ring();
    }
}
