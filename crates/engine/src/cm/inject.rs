//! Connection requests that an injected fault turns down.

use agent::cm::{Event, Handle};
use wire::cm::RejectReason;

use super::table::Table;
use crate::error::Error;
use crate::report::report;

impl Table {
    /// Counts a request that this process makes or gets, and says why it is to be rejected if it is.
    pub(super) fn injected_reject(&self) -> Option<RejectReason> {
        let (turn, reason) = self.injector.next_connect()?;
        report("connect", format_args!("request {turn} is rejected as --fault asked"));
        Some(reason)
    }

    /// Ends a request before it leaves, if a fault calls for that. Returns whether it did.
    pub(super) fn fail_if_injected(&mut self, handle: Handle) -> bool {
        let Some(entry) = self.entries.get(&handle) else { return false };
        let event = if entry.local.is_down() {
            report("rdma_connect", Error::PortDown);
            Event::Unreachable
        } else if let Some(reason) = self.injected_reject() {
            entry.backend().rejection(entry.transport, reason)
        } else {
            return false;
        };
        self.apply(handle, event);
        true
    }
}
