//! What `softfabric fault` does to a running process, with the events that a card would raise.

use std::sync::Weak;
use std::sync::atomic::Ordering::*;

use wire::{AsyncEventType, Code, Qpn};

use crate::arena::slot_of;
use crate::device::Device;
use crate::report;

impl Device {
    #[inline(always)]
    pub fn is_port_down(&self) -> bool {
        self.arena().is_port_down()
    }

    fn announce(&self, event: AsyncEventType, what: &str) {
        report(event.name(), format_args!("`softfabric fault` has {what}"));
        self.contexts.lock().iter().filter_map(Weak::upgrade).for_each(|context| context.raise(event));
    }

    pub fn set_port_down(&self, is_down: bool) {
        if self.arena().published.port_is_down.swap(is_down.into(), SeqCst) == u32::from(is_down) {
            return;
        }
        if is_down {
            self.qps.all().iter().for_each(|qp| qp.lose_port());
            self.announce(AsyncEventType::PortError, "taken the port down");
        } else {
            self.wake_waiters();
            self.arena().live.doorbell.ring();
            self.announce(AsyncEventType::PortActive, "brought the port up");
        }
    }

    /// Returns whether there is such a queue pair.
    pub fn fail_qp(&self, qpn: Qpn) -> bool {
        let found = self.qps.get(slot_of(qpn)).filter(|qp| qp.qpn == qpn);
        found.is_some_and(|qp| qp.fail_on_order(Some(AsyncEventType::QpFatal)))
    }

    /// The contexts that are open now stay broken. One that is opened later works, as after a card's recovery.
    pub fn fail(&self) {
        self.contexts
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|context| context.has_failed.store(true, SeqCst));
        self.qps.all().iter().for_each(|qp| _ = qp.fail_on_order(None));
        self.announce(AsyncEventType::DeviceFatal, "made the device fail");
        self.cm.announce_removal();
    }
}
