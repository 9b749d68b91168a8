//! The link between queue pairs of one host. The initiator plays the card: it makes the responder's checks against the
//! peer's arena, moves the bytes and writes the peer's completion, all within the posting call.

mod datagram;
mod deliver;
mod express;
mod one_sided;

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use sys::Direction;
use wire::Qpn;

use super::{Attempt, Halt, Stall};
use crate::address::Reach;
use crate::arena::{Arena, EAGER_LIMIT, Mark, QpLive, QpRecord, Signals, Touches, process_of, slot_of};
use crate::device::Device;
use crate::limits::MAX_QP;
use crate::memory::Gather;
use crate::peer::{Mapped, MemoryFault, Peer};
use crate::{
    Address, Attributes, CompletionFlags, Destination, Extra, Failure, KeyFault, Operation, Party, Payload, QpState,
    QueuePair, Refusal, SendFlags, SendRequest, Silence, Transport, report,
};
pub use deliver::claim;
use deliver::{Inbox, Message};
use express::{Express, Opening};

#[derive(Default)]
pub struct LocalLink {
    /// The process of the last destination queue pair.
    target: Option<Arc<Peer>>,
    /// The process of the last XRC shared receive queue.
    host: Option<Arc<Peer>>,
    mapped: Option<Arc<Mapped>>,
    express: Option<Express>,
    /// Holds only as long as `express` does.
    opening: Option<Opening>,
}

/// Why a request did not get through, before the transport decides what comes of that.
enum Obstacle {
    Silence(Silence),
    NoReceive { newly_awaited: bool },
    Busy,
    Refused(Refusal),
    Memory(MemoryFault),
    Failed(Failure),
}

impl From<Refusal> for Obstacle {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Silence> for Obstacle {
    fn from(silence: Silence) -> Self {
        Self::Silence(silence)
    }
}

/// One try at one request.
struct Errand<'a> {
    device: &'a Device,
    qp: &'a QueuePair,
    request: &'a SendRequest,
    local: &'a Gather<'a>,
    attempt: Attempt,
}

/// The queue pair that a request is aimed at.
#[derive(Clone, Copy)]
struct Responder<'a> {
    peer: &'a Peer,
    qpn: Qpn,
    record: &'a QpRecord,
    live: &'a QpLive,
}

/// The process with this number. One that was met and has ended stays, unless `replace_dead`.
#[inline]
fn reach<'a>(
    known: &'a mut Option<Arc<Peer>>,
    device: &Device,
    number: usize,
    replace_dead: bool,
) -> Result<&'a Peer, Silence> {
    if known.as_ref().is_none_or(|peer| peer.id.number() != number || replace_dead && !peer.is_alive()) {
        *known = device.peer(number);
    }
    match known.as_deref() {
        Some(peer) if peer.is_alive() => Ok(peer),
        Some(peer) => Err(Silence::Ended(peer.pid)),
        None => Err(Silence::NoProcess),
    }
}

impl<'a> Responder<'a> {
    #[inline]
    fn new(peer: &'a Peer, qpn: Qpn) -> Self {
        Self { peer, qpn, record: &peer.arena.published.qps[slot_of(qpn)], live: &peer.arena.live.qps[slot_of(qpn)] }
    }

    /// Checks that an address leads to its port. Off a subnet both LIDs are zero.
    #[inline(always)]
    fn is_at(&self, address: &Address) -> Result<(), Silence> {
        let published = &self.peer.arena.published;
        match (address.lid, published.lid.load(Relaxed) as u16) {
            (0, 0) => Ok(()),
            (sent, actual) => crate::node::check_route(address, sent, actual, published.guid.load(Relaxed)),
        }
    }

    /// Checks that it exists and takes requests from this type. The caller's mark must be set.
    #[inline]
    fn admit(&self, from: Transport) -> Result<QpState, Silence> {
        let pid = self.peer.pid;
        if self.peer.arena.is_port_down() {
            return Err(Silence::PortDown(pid));
        }
        let state = self.record.state().ok_or(Silence::NoQp(pid))?;
        let state = if self.live.signals().contains(Signals::REFUSED) { QpState::Err } else { state };
        if self.record.transport.load(Relaxed) != from.counterpart() as u8 {
            Err(Silence::Transport(self.record.transport()))
        } else if !state.receives() {
            Err(Silence::NotReady { pid, state })
        } else {
            Ok(state)
        }
    }

    #[inline]
    fn inbox(self) -> Inbox<'a> {
        let [queue, cq, domain] =
            [&self.record.queue, &self.record.cq, &self.record.domain].map(|field| field.load(Relaxed));
        Inbox { responder: self, host: self.peer, queue: queue as usize, cq: cq as usize, domain }
    }
}

impl Errand<'_> {
    #[inline]
    fn mark<'a>(&self, arena: &'a Arena, queue: usize, touches: Touches, serial: u32) -> Result<Mark<'a>, Obstacle> {
        arena.live.marks.enter(self.device.id, queue, touches, serial).ok_or(Obstacle::Busy)
    }

    #[inline]
    fn message(&self, extra: Extra, is_write: bool) -> Message<'_> {
        let solicited = self.request.flags.contains(SendFlags::SOLICITED);
        Message { payload: self.local, extra, is_write, routing: CompletionFlags::empty(), solicited, service_level: 0 }
    }

    /// Says why an unreliable request was lost. Its sender still completes it, as a card's would.
    #[cold]
    fn report_loss(&self, to: Qpn, reason: impl std::fmt::Display) {
        report(
            "dropped",
            format_args!("a message from {} QP {} was lost: QP {to} {reason}", self.qp.transport, self.qp.qpn),
        );
    }

    /// What an obstacle means for the request. `Ok` if it is simply lost.
    #[cold]
    #[inline(never)]
    fn outcome(&self, to: Qpn, peer: Option<&Peer>, obstacle: Obstacle) -> Result<(), Halt> {
        let responder = peer.map(|peer| Responder::new(peer, to));
        let pid = peer.map_or(0, |peer| peer.pid);
        let reliable = self.qp.transport.is_reliable();
        let obstacle = match obstacle {
            Obstacle::Memory(MemoryFault::Ended) => Obstacle::Silence(Silence::Ended(pid)),
            Obstacle::Memory(MemoryFault::Denied) => Obstacle::Failed(Failure::NoAccess(pid)),
            Obstacle::Memory(MemoryFault::Unmapped) => self.blame_missing_page(),
            other => other,
        };
        match obstacle {
            Obstacle::Failed(failure) => return Err(failure.into()),
            Obstacle::Busy | Obstacle::Memory(_) => return Err(Halt::Stall(Stall::Busy)),
            Obstacle::Silence(silence @ Silence::Ended(_)) if reliable => {
                return Err(Failure::NoAnswer(to, silence).into());
            }
            Obstacle::Silence(silence) if reliable => return Err(Halt::Stall(Stall::NoAnswer(silence))),
            Obstacle::Silence(silence) => self.report_loss(to, silence),
            Obstacle::NoReceive { newly_awaited } if reliable => {
                let timer = responder.map_or(0, |responder| responder.record.min_rnr_timer.load(Relaxed));
                return Err(Halt::Stall(Stall::NoReceive { timer, newly_awaited }));
            }
            Obstacle::NoReceive { .. } => self.report_loss(to, Silence::NoReceive),
            Obstacle::Refused(refusal) if reliable => {
                return Err(Failure::Refused(Party { qpn: to, pid: peer.map(|peer| peer.pid) }, refusal).into());
            }
            Obstacle::Refused(refusal) => self.report_loss(to, format_args!("refused it: {refusal}")),
        }
        Ok(())
    }

    fn blame_missing_page(&self) -> Obstacle {
        match self.request.operation.remote() {
            _ if self.local.lacks_pages(self.request.operation.fills_local_memory()) => {
                Obstacle::Failed(Failure::Key(self.local.on_demand.unwrap_or_default(), KeyFault::Unmapped))
            }
            Some((remote, _)) => Refusal::Key(remote.rkey, KeyFault::Unmapped).into(),
            None => Refusal::ReceiveKey(wire::Lkey::default(), KeyFault::Unmapped).into(),
        }
    }
}

impl LocalLink {
    /// Meets the peer now, so that the data path need not ask the agent.
    pub fn open(qp: &QueuePair, attributes: &Attributes) -> Self {
        let is_here = qp.transport != Transport::Ud && attributes.address.reach == Reach::ThisHost;
        let target = is_here.then(|| qp.device.peer(process_of(attributes.peer))).flatten();
        Self { target, ..Self::default() }
    }

    pub fn peer_pid(&self) -> Option<u32> {
        self.target.as_ref().map(|peer| peer.pid)
    }

    /// Whether the request may go to another process than the last one did.
    #[inline]
    pub fn is_stranger_to(&self, request: &SendRequest) -> bool {
        let Some(peer) = &self.target else { return true };
        matches!(request.destination, Destination::Datagram { qpn, .. } if process_of(qpn) != peer.id.number())
    }

    pub fn forget_the_short_way(&mut self) {
        (self.express, self.opening) = (None, None);
    }

    #[inline(never)]
    pub fn execute(
        &mut self,
        qp: &QueuePair,
        attributes: &mut Attributes,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<u32, Halt> {
        let (device, fills) = (qp.device, request.operation.fills_local_memory());
        // Deregistration must wait for anything that writes our memory, and for what the program cannot know is running.
        let _own_mark = (fills || attempt.is_queued).then(|| device.mark_own(attributes.send_psn.get()));
        let mut local = Gather::default();
        local.of_request(qp, &request.operation, payload)?;
        let errand = Errand { device, qp, request, local: &local, attempt };
        let is_down = || Err(Silence::PortDown(device.own.pid).into());
        let (to, sent) = match &request.destination {
            Destination::Datagram { qpn, .. } if device.is_port_down() => (*qpn, is_down()),
            _ if device.is_port_down() => (attributes.peer, is_down()),
            Destination::Datagram { address, qpn, qkey } => {
                (*qpn, self.send_datagram(&errand, attributes, address, *qpn, *qkey))
            }
            _ => (attributes.peer, self.send_connected(&errand, attributes)),
        };
        if let Err(obstacle) = sent {
            errand.outcome(to, self.target.as_deref(), obstacle)?;
        }
        attributes.send_psn = attributes.send_psn.plus(attributes.mtu.packets(local.length));
        Ok(if matches!(request.operation, Operation::Atomic(..)) { 8 } else { local.length })
    }

    #[inline]
    fn send_connected(&mut self, errand: &Errand<'_>, attributes: &Attributes) -> Result<(), Obstacle> {
        let Errand { device, qp, request, local, attempt } = *errand;
        if attributes.address.reach != Reach::ThisHost {
            return Err(Silence::OtherHost(attributes.address.attributes.destination).into());
        }
        Failure::check_port_mtu(local.length, attributes.mtu, qp.device.port_mtu).map_err(Obstacle::Failed)?;
        let responder =
            Responder::new(reach(&mut self.target, device, process_of(attributes.peer), false)?, attributes.peer);
        responder.is_at(&attributes.address)?;
        if attempt.wants_waking {
            responder.peer.arena.live.waiters.insert(device.id.number());
        }
        let touches = match (request.operation.remote(), local.length <= EAGER_LIMIT) {
            (Some((remote, _)), _) => Touches::key(remote.rkey.0),
            (None, true) => Touches::NOTHING,
            (None, false) => Touches::ANY_KEY,
        };
        // An XRC request is served by the process of the shared receive queue that it names.
        let srq = match request.destination {
            Destination::Xrc(number) => {
                Some((number, reach(&mut self.host, device, process_of(Qpn::new(number)), true).ok()))
            }
            _ => None,
        };
        let (host, queue) = match srq {
            Some((number, Some(host))) => (host, MAX_QP + slot_of(Qpn::new(number))),
            _ => (responder.peer, slot_of(responder.qpn)),
        };
        let mark = errand.mark(&host.arena, queue, touches, attributes.send_psn.get())?;

        let version = responder.record.version.load(SeqCst);
        let (state, reliable) = (responder.admit(qp.transport)?, qp.transport.is_reliable());
        let (its_peer, expected) = (Qpn::new(responder.record.peer.load(Relaxed)), responder.live.expected_psn());
        if reliable && its_peer != qp.qpn {
            return Err(Silence::OtherPeer(its_peer).into());
        }
        if reliable && expected != attributes.send_psn {
            return Err(Silence::Psn { sent: attributes.send_psn, expected }.into());
        }
        if state == QpState::Rtr && !responder.live.signals().contains(Signals::ESTABLISHED) {
            responder.peer.arena.signal_qp(responder.qpn, Signals::ESTABLISHED);
        }

        let its_mtu = responder.record.mtu();
        let inbox = match srq {
            _ if its_mtu != attributes.mtu && local.length > its_mtu.min(attributes.mtu).bytes() => {
                Err(Refusal::Mtu { sender: attributes.mtu, receiver: its_mtu })
            }
            Some((number, found)) => {
                found.and_then(|host| Inbox::xrc(responder, host, queue)).ok_or(Refusal::NoSuchSrq(number))
            }
            None => Ok(responder.inbox()),
        };
        let served = match (inbox, request.operation) {
            (Err(refusal), _) => Err(refusal.into()),
            (Ok(inbox), Operation::Send(extra)) => inbox.send(errand, &errand.message(extra, false), &mark),
            (Ok(inbox), _) => inbox.access(errand, &mut self.mapped),
        };
        match served {
            Ok(()) => responder.live.expect(attributes.send_psn.plus(attributes.mtu.packets(local.length))),
            Err(obstacle) => return Err(errand.tell_responder(responder, obstacle)),
        }
        drop(mark);
        let direction = if request.operation.fills_local_memory() { Direction::FromPeer } else { Direction::ToPeer };
        device.count(responder.peer, direction, local.length, attributes.mtu);
        if device.is_unwatched()
            && self
                .express
                .as_ref()
                .is_none_or(|known| !known.is_current(version, matches!(request.operation, Operation::Send(_))))
        {
            self.opening = None;
            self.express = self.target.as_ref().and_then(|peer| Express::remember(qp, attributes, peer, version));
        }
        Ok(())
    }
}

impl Errand<'_> {
    /// A reliable responder that refuses a request fails with it. The caller's mark must still be set.
    #[cold]
    #[inline(never)]
    fn tell_responder(&self, responder: Responder<'_>, obstacle: Obstacle) -> Obstacle {
        let obstacle = if matches!(obstacle, Obstacle::Memory(MemoryFault::Unmapped)) {
            self.blame_missing_page()
        } else {
            obstacle
        };
        if let Obstacle::Refused(refusal) = obstacle
            && self.qp.transport.is_reliable()
        {
            responder.peer.arena.refuse(responder.qpn, self.qp.qpn, refusal);
        }
        obstacle
    }
}
