//! A process's connection to one agent's connection manager.

use std::sync::Arc;

use sys::Segment;
use wire::cm::PortSpace;

use super::{Call, Handle};
use crate::FabricState;
use crate::protocol::Request;
use crate::requests::Requests;

/// It is tied to one agent, so that no call can reach a replacement agent before the process has restored its state
/// there.
pub struct CmClient {
    pub(crate) number: usize,
    pub(crate) requests: Arc<Requests>,
    pub(crate) fabric_state: Arc<Segment<FabricState>>,
}

impl CmClient {
    /// A call to an agent that has ended is lost. [`crate::Notice::Rejoined`] follows. Calls to a stopped agent are kept
    /// for it, and the first of those returns false.
    pub fn call(&self, handle: Handle, call: Call) -> bool {
        self.requests.tell(Request::Cm(handle, call))
    }

    /// Takes an ephemeral port through shared memory. If this returns `None`, ask the agent with [`Call::Bind`].
    pub fn lease(&self, space: PortSpace) -> Option<u16> {
        self.fabric_state.leases.is_open().then(|| self.fabric_state.leases.take_any(space, self.number))?
    }

    /// Keeps a port that was leased under an earlier agent.
    pub fn renew(&self, space: PortSpace, port: u16) {
        self.fabric_state.leases.take(space, port, self.number);
    }

    pub fn end_lease(&self, space: PortSpace, port: u16) {
        self.fabric_state.leases.free(space, port, self.number);
    }
}
