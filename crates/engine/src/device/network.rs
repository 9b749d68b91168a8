//! Turns changes to the host's network into the events of a port and of its connection manager.

use std::io;
use std::time::Duration;

use agent::Notices;
use sys::network::Watcher;
use wire::AsyncEventType;

use super::Tables;
use crate::port::Port;

/// How soon the network is read again after a failure, such as a lack of descriptors.
const RETRY_TIME: Duration = Duration::from_millis(100);

impl Tables {
    /// Returns when the agent has a notice. Fails once the program has closed the watcher's descriptor.
    /// `is_stale` is set while a change has yet to be read.
    pub(super) fn follow_network(&self, watcher: &Watcher, notices: &Notices, is_stale: &mut bool) -> io::Result<()> {
        loop {
            let timeout = self.cm.advance_waits().into_iter().chain(is_stale.then_some(RETRY_TIME)).min();
            let [has_notice, is_woken] = notices.wait(watcher.descriptor(), timeout);
            if is_woken && watcher.take_changes()? || *is_stale {
                *is_stale = self.process.ports.iter().try_for_each(|port| self.refresh(port)).is_err();
            }
            if has_notice {
                return Ok(());
            }
        }
    }

    fn refresh(&self, port: &Port) -> io::Result<()> {
        let changes = port.refresh()?;
        self.process.arena.publish_other_gids(port.number, &port.other_gids());
        // A port that a fault has taken down stays down whatever its interfaces do.
        if let Some(is_down) = changes.is_down.filter(|_| !self.process.arena.is_port_down(port.number)) {
            self.raise(if is_down { AsyncEventType::PortError } else { AsyncEventType::PortActive }, port.number);
        }
        if changes.gids {
            self.raise(AsyncEventType::GidChange, port.number);
        }
        self.cm.announce_address_change(&changes.new_hardware);
        Ok(())
    }
}
