//! A process's connection to one agent's connection manager.

use std::sync::Arc;

use sys::{ParentOnly, Segment};
use wire::cm::PortSpace;

use super::{Call, Handle};
use crate::protocol::Request;
use crate::subnet::Station;
use crate::{Board, socket};

/// It is tied to one agent, so that no call can reach a replacement agent before the process has restored its state
/// there.
pub struct Line {
    pub(crate) number: usize,
    pub(crate) socket: Arc<ParentOnly>,
    pub(crate) board: Arc<Segment<Board>>,
}

impl Line {
    /// A call to an agent that has ended is lost. [`crate::Notice::Rejoined`] follows.
    pub fn call(&self, handle: Handle, call: Call) {
        let _ = socket::send(&self.socket, &Request::Cm(handle, call), &[]);
    }

    /// The port addresses of this process and of process `other`, or `None` if this one is not on the subnet. If
    /// `other` is not on it, our own address is used for both.
    pub fn stations(&self, other: usize) -> Option<(Station, Station)> {
        let own = self.board.traffic.station_of(self.number)?;
        Some((own, self.board.traffic.station_of(other).unwrap_or(own)))
    }

    /// Takes an ephemeral port through shared memory. If this returns `None`, ask the agent with [`Call::Bind`].
    pub fn lease(&self, space: PortSpace) -> Option<u16> {
        self.board.leases.is_open().then(|| self.board.leases.take_any(space, self.number))?
    }

    /// Keeps a port that was leased under an earlier agent.
    pub fn renew(&self, space: PortSpace, port: u16) {
        self.board.leases.take(space, port, self.number);
    }

    pub fn end_lease(&self, space: PortSpace, port: u16) {
        self.board.leases.free(space, port, self.number);
    }
}
