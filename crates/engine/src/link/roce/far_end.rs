//! Explains a request that failed on the wire. Packets say little, but a peer on this host shares the rest.

use std::sync::Arc;

use wire::{Qpn, WcStatus};

use super::batch::Path;
use crate::arena::{Signals, process_of, slot_of};
use crate::peer::Peer;
use crate::{Failure, Party, Port, Silence};

pub struct FarEnd<'a> {
    path: &'a Path,
    qpn: Qpn,
    neighbour: Option<Arc<Peer>>,
}

impl<'a> FarEnd<'a> {
    #[cold]
    pub fn of(path: &'a Path, qpn: Qpn) -> Self {
        let is_here = Port::get().is_local(path.to.ip().into());
        Self { path, qpn, neighbour: is_here.then(|| path.device.peer(process_of(qpn))).flatten() }
    }

    pub fn party(&self) -> Party {
        Party { qpn: self.qpn, pid: self.neighbour.as_ref().map(|peer| peer.pid) }
    }

    pub fn silence(&self) -> Silence {
        let mut ports = [&self.path.device.own].into_iter().chain(&self.neighbour);
        let down = ports.find(|peer| peer.arena.is_port_down()).map(|peer| Silence::PortDown(peer.pid));
        let unready = |peer: &Arc<Peer>| match peer.arena.published.qps[slot_of(self.qpn)].state() {
            None => Some(Silence::NoQp(peer.pid)),
            Some(state) => (!state.receives()).then_some(Silence::NotReady { pid: peer.pid, state }),
        };
        down.or(self.neighbour.as_ref().and_then(unready)).unwrap_or(Silence::NoPackets(self.path.to.ip().into()))
    }

    /// `status` is what its NAK comes to.
    pub fn refusal(&self, status: WcStatus) -> Failure {
        let live = self.neighbour.as_ref().map(|peer| &peer.arena.live.qps[slot_of(self.qpn)]);
        match live.filter(|live| live.signals().contains(Signals::REFUSED)).and_then(|live| live.refusal()) {
            Some((_, refusal)) if refusal.requester_status() == status => Failure::Refused(self.party(), refusal),
            _ => Failure::Answered(self.qpn, status),
        }
    }
}
