//! Connection requests that an injected fault turns down.

use agent::cm::Handle;
use rustix::io::Errno;
use verbs::Transport;
use wire::cm::{CmEventType, RejectReason, SidrStatus};

use super::entry::Phase;
use super::table::Table;
use super::{Detail, Parameters};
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
    pub(super) fn fail_if_injected(&mut self, handle: Handle, transport: Transport) -> bool {
        let Ok(local) = self.entry(handle).map(|entry| entry.local.clone()) else { return false };
        let refusal = Detail::Connection(Parameters::default());
        let (kind, status, detail) = if local.is_down() {
            report("rdma_connect", Error::PortDown);
            (CmEventType::Unreachable, -Errno::TIMEDOUT.raw_os_error(), Detail::None)
        } else {
            match self.injected_reject() {
                None => return false,
                Some(_) if transport == Transport::Ud => {
                    (CmEventType::Unreachable, SidrStatus::Rejected as i32, Detail::None)
                }
                Some(_) if local.is_iwarp() => (CmEventType::Rejected, -Errno::CONNREFUSED.raw_os_error(), refusal),
                Some(reason) => (CmEventType::Rejected, reason as i32, refusal),
            }
        };
        self.announce(handle, Phase::Closed, kind, status, detail);
        true
    }
}
