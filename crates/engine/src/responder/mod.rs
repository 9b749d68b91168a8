//! The target of a request, and every reason to refuse one. `executor` has what a request then does there.
//!
//! The checks read only the target's arena. So they are the same whether the target's own process makes them, for a
//! request that came over a network, or the requester's process does, on one host. The caller's hazard must be set.

mod executor;
mod local;
mod request;

use std::sync::atomic::Ordering::*;

pub use executor::{Buffers, Fragment, Memory, Message, Unserved, place, write_word};
pub use local::{Claimed, LocalResponder};
pub use request::{Claim, Request, Site, execute};
use shm::{Claimant, KeyUser, QpLive, QpRecord, QueueRecord, Receive, Receives, Signals, process_of, slot_of};
use verbs::limits::MAX_QP;
use verbs::{Access, NakReason, NoResponse, QpState, Remote, Transport};
use wire::{Gid, Mtu, Psn, Qpn, Rkey};

use crate::process::{Peer, Range};

/// The queue pair that a request is aimed at.
#[derive(Clone, Copy)]
pub struct Responder<'a> {
    pub peer: &'a Peer,
    pub qpn: Qpn,
    pub record: &'a QpRecord,
    pub live: &'a QpLive,
    /// Its record's version from before any check.
    pub version: u32,
    /// On XRC, the process of the shared receive queue that the request names, and that queue's index and record.
    srq: Option<(&'a Peer, usize, &'a QueueRecord)>,
}

/// The index of the shared receive queue that has this number.
pub fn srq_index(number: u32) -> usize {
    MAX_QP + slot_of(Qpn::new(number))
}

impl<'a> Responder<'a> {
    /// `None` if the peer's tables cannot be mapped.
    #[inline(always)]
    pub fn new(peer: &'a Peer, qpn: Qpn) -> Option<Self> {
        Some(Self::of(peer, qpn, peer.arena.qp_record(slot_of(qpn))?, peer.arena.qp_live(slot_of(qpn))?))
    }

    #[inline(always)]
    pub fn of(peer: &'a Peer, qpn: Qpn, record: &'a QpRecord, live: &'a QpLive) -> Self {
        Self { peer, qpn, record, live, version: record.version.load(SeqCst), srq: None }
    }

    /// Whether the checks that it has passed still hold. A requester asks once it has resolved its keys, as a copy that was
    /// resolved after a change is no longer revoked by it.
    #[inline(always)]
    pub fn is_unchanged(&self) -> bool {
        self.record.version.load(SeqCst) == self.version
    }

    /// Aims an XRC request at the shared receive queue with this number, which must be one of `host`'s.
    #[inline(always)]
    pub fn with_srq(self, number: u32, host: Option<&'a Peer>) -> Result<Self, NakReason> {
        let (index, domain) = (srq_index(number), self.record.xrc_domain.load(Relaxed));
        let host = host.filter(|host| host.id.number() == process_of(Qpn::new(number)));
        let found = host.and_then(|host| Some((host, index, host.arena.queue_record(index)?)));
        let srq = found
            .filter(|(.., record)| record.xrc_domain.load(SeqCst) == domain)
            .ok_or(NakReason::NoSuchSrq(number))?;
        Ok(Self { srq: Some(srq), ..self })
    }

    /// The process that owns the receive queue and the memory.
    #[inline(always)]
    pub fn host(&self) -> &'a Peer {
        self.srq.map_or(self.peer, |(host, ..)| host)
    }

    /// The index of the receive queue.
    #[inline(always)]
    pub fn queue(&self) -> usize {
        self.srq.map_or_else(|| self.record.queue.load(Relaxed) as usize, |(_, index, _)| index)
    }

    /// The slot of the receive queue's CQ.
    #[inline(always)]
    pub fn cq(&self) -> usize {
        self.srq.map_or(&self.record.cq, |(.., record)| &record.cq).load(Relaxed) as usize
    }

    /// The protection domain whose keys the request may use.
    #[inline(always)]
    pub fn domain(&self) -> u32 {
        self.srq.map_or(&self.record.domain, |(.., record)| &record.domain).load(Relaxed)
    }

    #[inline(always)]
    pub fn check_gid(&self, to: Gid) -> Result<(), NoResponse> {
        if self.peer.arena.is_other_ports_gid(self.record, to) { Err(NoResponse::OtherPort(to)) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn is_port_down(&self) -> bool {
        self.peer.arena.is_port_down(self.record.port())
    }

    /// Checks that it exists and takes requests from this type.
    #[inline(always)]
    pub fn admit(&self, from: Transport) -> Result<QpState, NoResponse> {
        let pid = self.peer.pid;
        if self.is_port_down() {
            return Err(NoResponse::PortDown(pid));
        }
        let state = self.record.state().ok_or(NoResponse::NoQp(pid))?;
        let state = if self.live.signals().contains(Signals::REFUSED) { QpState::Err } else { state };
        if self.record.transport.load(Relaxed) != from.counterpart() as u8 {
            Err(NoResponse::Transport(self.record.transport()))
        } else if !state.receives() {
            Err(NoResponse::NotReady { pid, state })
        } else {
            Ok(state)
        }
    }

    /// A request on a connection has reached it in this state. The first in RTR raises `IBV_EVENT_COMM_EST`.
    #[inline]
    pub fn note_request(&self, state: QpState) {
        if state == QpState::Rtr && !self.live.signals().contains(Signals::ESTABLISHED) {
            self.peer.arena.signal_qp(self.qpn, Signals::ESTABLISHED);
        }
    }

    /// On one host, checks what packets would show: where the ACK goes, and their sequence.
    #[inline(always)]
    pub fn check_sequence(&self, requester: Qpn, sent: Psn) -> Result<(), NoResponse> {
        let (its_peer, expected) = (Qpn::new(self.record.peer.load(Relaxed)), self.live.expected().psn());
        if its_peer != requester {
            Err(NoResponse::OtherPeer(its_peer))
        } else if expected != sent {
            Err(NoResponse::Psn { sent, expected })
        } else {
            Ok(())
        }
    }

    /// On one host, checks that a message's packets would have the length that it expects.
    #[inline(always)]
    pub fn check_mtu(&self, sender: Mtu, length: u32) -> Result<(), NakReason> {
        let receiver = self.record.mtu();
        if receiver != sender && length > receiver.min(sender).bytes() {
            Err(NakReason::Mtu { sender, receiver })
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn check_qkey(&self, sent: u32) -> Result<(), NoResponse> {
        let expected = self.record.qkey.load(Relaxed);
        if expected != sent {
            self.peer.arena.live.counters.bad_qkeys.fetch_add(1, Relaxed);
            return Err(NoResponse::Qkey { sent, expected });
        }
        Ok(())
    }

    /// The range that an rkey opens. A request for no bytes names no memory, so its key is not looked at.
    #[inline(always)]
    pub fn open(&self, remote: Remote, length: u32, needs: Access) -> Result<Option<Range<'a>>, NakReason> {
        let missing = needs - Access::from_bits_retain(self.record.access.load(Relaxed));
        let is_answered = needs.intersects(Access::REMOTE_READ | Access::REMOTE_ATOMIC);
        if !missing.is_empty() {
            return Err(NakReason::NotAllowed(missing));
        } else if is_answered && self.record.responder_resources.load(Relaxed) == 0 {
            return Err(NakReason::NoResponderResources);
        } else if length == 0 {
            return Ok(None);
        }
        let user = KeyUser { domain: self.domain(), responder: Some(self.qpn) };
        let range = self.host().resolve(remote.rkey.0, user, remote.address, length, needs);
        range.map(Some).map_err(|fault| NakReason::Key(remote.rkey, fault))
    }

    /// As [`Self::open`], for the word of an atomic or an atomic write.
    pub fn open_word(&self, remote: Remote, needs: Access) -> Result<Range<'a>, NakReason> {
        if needs == Access::REMOTE_ATOMIC && self.peer.arena.published.lacks_atomics.load(Relaxed) != 0 {
            Err(NakReason::NoAtomics)
        } else if remote.address.is_multiple_of(8) {
            Ok(self.open(remote, 8, needs)?.expect("a word has bytes"))
        } else {
            Err(NakReason::Misaligned(remote.address))
        }
    }

    /// Takes a receive, unless another requester was first.
    #[inline(always)]
    pub fn claim(&self, receives: &Receives<'_>, receive: &Receive<'_>, claimant: Claimant) -> bool {
        let (arena, is_claimed) = (&self.host().arena, receives.claim(receive, claimant));
        if is_claimed && receives.crossed_limit(receive) {
            arena.signal(&arena.live.signalled_srqs, self.queue().wrapping_sub(MAX_QP));
        }
        is_claimed
    }

    /// Checks a datagram before it claims a receive. As on a ConnectX, one that does not fit is dropped and leaves the
    /// receive for the next, so that a stray sender cannot make the queue pair fail. Any other message passes.
    #[inline(always)]
    pub fn check_datagram_fits(&self, receive: &Receive<'_>, length: u32) -> Result<(), NakReason> {
        if self.record.transport.load(Relaxed) != Transport::Ud as u8 {
            return Ok(());
        }
        let room = receive.list().fold(0, |room: u32, sge| room.saturating_add(sge.length));
        if length > room { Err(NakReason::DatagramTooLong { length, room }) } else { Ok(()) }
    }

    /// Whether a write with immediate data that is refused for this reason has used up a receive. The immediate data comes
    /// with the last packet and the key with the first, so only a write of one packet has got that far.
    #[inline(always)]
    pub fn spends_receive(&self, reason: NakReason, length: u32) -> bool {
        let is_one_packet = length <= self.record.mtu().bytes();
        matches!(reason, NakReason::Key(..)) && is_one_packet && self.record.transport().is_reliable()
    }

    /// The key comes with a message's last packet, so a bad one is refused only once the receive has been used.
    #[inline(always)]
    pub fn check_invalidate(&self, rkey: Rkey) -> Result<(), NakReason> {
        self.host().arena.check_invalidate(rkey, self.domain(), self.qpn).map_err(|fault| NakReason::Key(rkey, fault))
    }

    /// Why it has refused a request of this queue pair's, if it has.
    pub fn refusal_of(&self, requester: Qpn) -> Option<NakReason> {
        let (qpn, reason) = self.live.signals().contains(Signals::REFUSED).then(|| self.live.nak_reason())??;
        (qpn == requester).then_some(reason)
    }

    /// Puts it in the error state, and leaves its owner the reason.
    #[inline(always)]
    pub fn refuse(&self, requester: Qpn, reason: NakReason) {
        self.peer.arena.refuse(self.qpn, requester, reason);
    }
}
