//! Explains a request that failed on the wire. Packets say little, but a peer on this host shares the rest.

use std::sync::Arc;

use proto::rc::Requester;
use shm::{Signals, process_of, slot_of};
use verbs::{Failure, NoResponse, RemoteQp};
use wire::{Psn, Qpn, WcStatus};

use super::batch::Path;
use crate::link::{Locked, Queued};
use crate::process::Peer;
use crate::responder::Responder;

pub struct FarEnd<'a> {
    path: &'a Path,
    qpn: Qpn,
    neighbour: Option<Arc<Peer>>,
}

impl<'a> FarEnd<'a> {
    #[cold]
    pub fn of(path: &'a Path, qpn: Qpn) -> Self {
        let is_here = path.port.is_local(path.to.ip().into());
        Self { path, qpn, neighbour: is_here.then(|| path.endpoint.process.peer(process_of(qpn))).flatten() }
    }

    pub fn party(&self) -> RemoteQp {
        RemoteQp { qpn: self.qpn, pid: self.neighbour.as_ref().map(|peer| peer.pid) }
    }

    /// Why it does not answer the backlog's first `pending` requests. `expected` is the PSN that it has last asked for.
    pub fn silence(
        &self,
        queue: &Locked<'_>,
        pending: usize,
        requester: &Requester,
        expected: Option<Psn>,
    ) -> NoResponse {
        let packets = |queued: &Queued| queue.attributes.mtu.packets(queued.payload().length() as u32);
        let since = queue.backlog.iter().take(pending).map(packets).fold(0, u32::wrapping_add);
        let sent = Psn::new(queue.attributes.send_psn.get().wrapping_sub(since));
        let never_sent = expected.filter(|&expected| !requester.has_sent(expected));
        never_sent.map_or_else(|| self.no_response(), |expected| NoResponse::Psn { sent, expected })
    }

    fn no_response(&self) -> NoResponse {
        let own = &self.path.endpoint.process.own;
        let is_down =
            |peer: &&Arc<Peer>| Responder::new(peer, self.qpn).is_some_and(|responder| responder.is_port_down());
        let down = own.arena.is_port_down(self.path.port.number).then_some(own).or(self.neighbour.iter().find(is_down));
        let down = down.map(|peer| NoResponse::PortDown(peer.pid));
        let unready = |peer: &Arc<Peer>| match peer.arena.qp_record(slot_of(self.qpn))?.state() {
            None => Some(NoResponse::NoQp(peer.pid)),
            Some(state) => (!state.receives()).then_some(NoResponse::NotReady { pid: peer.pid, state }),
        };
        down.or(self.neighbour.as_ref().and_then(unready)).unwrap_or(NoResponse::NoPackets(self.path.to.ip().into()))
    }

    /// `status` is what its NAK comes to.
    pub fn refusal(&self, status: WcStatus) -> Failure {
        let live = self.neighbour.as_ref().and_then(|peer| peer.arena.qp_live(slot_of(self.qpn)));
        match live.filter(|live| live.signals().contains(Signals::REFUSED)).and_then(|live| live.nak_reason()) {
            Some((_, refusal)) if refusal.requester_status() == status => Failure::Refused(self.party(), refusal),
            _ => Failure::Answered(self.qpn, status),
        }
    }
}
