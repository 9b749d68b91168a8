//! The link between queue pairs of one host. The requester does the card's work: it makes the responder's checks against
//! the peer's arena, moves the bytes and writes the peer's completion, all within the posting call.

mod datagram;
mod deliver;
mod fast_path;
mod one_sided;

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use deliver::Message;
pub use fast_path::{FastPath, Prefetch};
use shm::{Arena, EAGER_LIMIT, Hazard, KeyScope, process_of, slot_of};
use sys::Direction;
use verbs::{
    Attributes, CompletionFlags, Destination, Failure, ImmOrInvalidate, KeyFault, NakReason, NoResponse, Operation,
    Payload, Reach, RemoteQp, SendFlags, SendRequest,
};
use wire::Qpn;

use super::{Attempt, Blocked, Locked, QpInfo, Status};
use crate::process::{Gather, Mapped, MemoryFault, Peer, Process};
use crate::report::report;
use crate::responder::{Responder, srq_index};

#[derive(Default)]
pub struct ShmLink {
    /// The process of the last destination queue pair.
    target: Option<Arc<Peer>>,
    /// The process of the last XRC shared receive queue.
    host: Option<Arc<Peer>>,
    mapped: Option<Arc<Mapped>>,
    pub fast_path: Option<FastPath>,
}

/// Why a request did not get through, before the transport decides what comes of that.
enum Undelivered {
    NoResponse(NoResponse),
    NoReceive { newly_awaited: bool },
    Busy,
    Refused(NakReason),
    Memory(MemoryFault),
    Failed(Failure),
}

impl From<NakReason> for Undelivered {
    fn from(reason: NakReason) -> Self {
        Self::Refused(reason)
    }
}

impl From<NoResponse> for Undelivered {
    fn from(reason: NoResponse) -> Self {
        Self::NoResponse(reason)
    }
}

/// One try at one request.
struct Transfer<'a> {
    process: &'a Process,
    qp: &'a QpInfo,
    request: &'a SendRequest,
    local: &'a Gather<'a>,
    attempt: Attempt,
}

/// The process with this number. One that was met and has ended stays, unless `replace_dead`.
#[inline]
fn reach<'a>(
    known: &'a mut Option<Arc<Peer>>,
    process: &Process,
    number: usize,
    replace_dead: bool,
) -> Result<&'a Peer, NoResponse> {
    if known.as_ref().is_none_or(|peer| peer.id.number() != number || replace_dead && !peer.is_alive()) {
        *known = process.peer(number);
    }
    match known.as_deref() {
        Some(peer) if peer.is_alive() => Ok(peer),
        Some(peer) => Err(NoResponse::Ended(peer.pid)),
        None => Err(NoResponse::NoProcess),
    }
}

impl Transfer<'_> {
    #[inline]
    fn hazard<'a>(
        &self,
        arena: &'a Arena,
        queue: usize,
        keys: KeyScope,
        serial: u32,
    ) -> Result<Hazard<'a>, Undelivered> {
        arena.live.hazards.enter(self.process.id, queue, keys, serial).ok_or(Undelivered::Busy)
    }

    #[inline]
    fn message(&self, extra: ImmOrInvalidate, is_write: bool) -> Message<'_> {
        let solicited = self.request.flags.contains(SendFlags::SOLICITED);
        Message { payload: self.local, extra, is_write, routing: CompletionFlags::empty(), solicited, service_level: 0 }
    }

    /// Says why an unreliable request was lost. Its sender still completes it, as a card's would.
    #[cold]
    fn report_loss(&self, to: Qpn, reason: impl std::fmt::Display) {
        let QpInfo { transport, qpn, .. } = self.qp;
        report("dropped", format_args!("a message from {transport} QP {qpn} was lost: QP {to} {reason}"));
    }

    /// What comes of a request that did not get through. `Ok(None)` if it is simply lost.
    #[cold]
    #[inline(never)]
    fn outcome(&self, to: Qpn, peer: Option<&Peer>, error: Undelivered) -> Result<Option<Blocked>, Failure> {
        let (pid, reliable) = (peer.map_or(0, |peer| peer.pid), self.qp.transport.is_reliable());
        match self.blame(error) {
            Undelivered::Failed(failure) => return Err(failure),
            Undelivered::Memory(MemoryFault::Ended) => return self.outcome(to, peer, NoResponse::Ended(pid).into()),
            Undelivered::Memory(_) => return Err(Failure::NoAccess(pid)),
            Undelivered::Busy => return Ok(Some(Blocked::Busy)),
            Undelivered::NoResponse(reason @ NoResponse::Ended(_)) if reliable => {
                return Err(Failure::NoAnswer(to, reason));
            }
            Undelivered::NoResponse(reason) if reliable => return Ok(Some(Blocked::NoAnswer(reason))),
            Undelivered::NoResponse(reason) => self.report_loss(to, reason),
            Undelivered::NoReceive { newly_awaited } if reliable => {
                let timer = peer.map_or(0, |peer| Responder::new(peer, to).record.min_rnr_timer.load(Relaxed));
                return Ok(Some(Blocked::NoReceive { timer, pid, newly_awaited }));
            }
            Undelivered::NoReceive { .. } => self.report_loss(to, NoResponse::NoReceive),
            Undelivered::Refused(reason) if reliable => {
                return Err(Failure::Refused(RemoteQp { qpn: to, pid: peer.map(|peer| peer.pid) }, reason));
            }
            Undelivered::Refused(reason) => self.report_loss(to, format_args!("refused it: {reason}")),
        }
        Ok(None)
    }

    /// The kernel does not say on which side a page was missing, so this finds out.
    fn blame(&self, error: Undelivered) -> Undelivered {
        match self.request.operation.remote() {
            _ if !matches!(error, Undelivered::Memory(MemoryFault::Unmapped)) => error,
            _ if self.local.lacks_pages(self.request.operation.fills_local_memory()) => {
                Undelivered::Failed(Failure::Key(self.local.on_demand.unwrap_or_default(), KeyFault::Unmapped))
            }
            Some((remote, _)) => NakReason::Key(remote.rkey, KeyFault::Unmapped).into(),
            None => NakReason::ReceiveKey(wire::Lkey::default(), KeyFault::Unmapped).into(),
        }
    }

    /// A reliable responder that refuses a request fails with it. The caller's hazard must still be set.
    #[cold]
    #[inline(never)]
    fn tell_responder(&self, responder: Responder<'_>, error: Undelivered) -> Undelivered {
        let error = self.blame(error);
        if let (Undelivered::Refused(reason), true) = (&error, self.qp.transport.is_reliable()) {
            responder.refuse(self.qp.qpn, *reason);
        }
        error
    }
}

impl ShmLink {
    /// Meets the peer now, so that the data path need not ask the agent.
    pub fn open(qp: &QpInfo, attributes: &Attributes) -> Self {
        let is_here = attributes.address.reach == Reach::ThisHost;
        Self { target: is_here.then(|| qp.process.peer(process_of(attributes.peer))).flatten(), ..Self::default() }
    }

    /// Whether either end has a capture file, or the peer is not known yet.
    pub fn may_be_recorded(&self, process: &Process) -> bool {
        process.own.capture.is_some() || self.target.as_ref().is_none_or(|peer| peer.capture.is_some())
    }

    #[inline(never)]
    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        let (qp, process, attributes) = (queue.qp, &*queue.qp.process, &mut *queue.attributes);
        // Deregistration must wait for anything that writes our memory, and for what the program cannot know is running.
        let needs_hazard = attempt.is_queued || request.operation.fills_local_memory();
        let _hazard = needs_hazard.then(|| process.own_hazard(attributes.send_psn.get()));
        if let Some(fast_path) = self.fast_path.as_mut().filter(|_| attempt.is_queued)
            && let Some(length) =
                fast_path.try_request(qp, &mut attributes.send_psn, request.flags, request.operation, payload)
        {
            return Ok(Status::Done(length));
        }
        let local = qp.gather(&request.operation, payload)?;
        let transfer = Transfer { process, qp, request, local: &local, attempt };
        let to = if let Destination::Datagram { qpn, .. } = request.destination { qpn } else { attributes.peer };
        let sent = match &request.destination {
            _ if process.arena.is_port_down() => Err(NoResponse::PortDown(process.own.pid).into()),
            Destination::Datagram { address, qkey, .. } => {
                self.send_datagram(&transfer, attributes, address, to, *qkey)
            }
            _ => self.send_connected(&transfer, attributes),
        };
        if let Err(error) = sent
            && let Some(blocked) = transfer.outcome(to, self.target.as_deref(), error)?
        {
            return Ok(Status::Blocked(blocked));
        }
        attributes.send_psn = attributes.send_psn.plus(attributes.mtu.packets(local.length));
        Ok(Status::Done(if matches!(request.operation, Operation::Atomic(..)) { 8 } else { local.length }))
    }

    #[inline]
    fn send_connected(&mut self, transfer: &Transfer<'_>, attributes: &Attributes) -> Result<(), Undelivered> {
        let Transfer { process, qp, request, local, attempt } = *transfer;
        if attributes.address.reach != Reach::ThisHost {
            return Err(NoResponse::OtherHost(attributes.address.attributes.destination).into());
        }
        Failure::check_port_mtu(local.length, attributes.mtu, process.port.mtu).map_err(Undelivered::Failed)?;
        let responder =
            Responder::new(reach(&mut self.target, process, process_of(attributes.peer), false)?, attributes.peer);
        responder.check_address(&attributes.address)?;
        if attempt.wants_waking {
            responder.peer.arena.live.waiters.insert(process.id.number());
        }
        let keys = match (request.operation.remote(), local.length <= EAGER_LIMIT) {
            (Some((remote, _)), _) => KeyScope::key(remote.rkey.0),
            (None, true) => KeyScope::NOTHING,
            (None, false) => KeyScope::ANY_KEY,
        };
        // An XRC request is served by the process of the shared receive queue that it names.
        let srq = match request.destination {
            Destination::Xrc(number) => {
                Some((number, reach(&mut self.host, process, process_of(Qpn::new(number)), true).ok()))
            }
            _ => None,
        };
        let (host, queue) = match srq {
            Some((number, Some(host))) => (host, srq_index(number)),
            _ => (responder.peer, slot_of(responder.qpn)),
        };
        let hazard = transfer.hazard(&host.arena, queue, keys, attributes.send_psn.get())?;

        let version = responder.record.version.load(SeqCst);
        let (state, reliable) = (responder.admit(qp.transport)?, qp.transport.is_reliable());
        // These stand for what packets would show: where the ACK goes, their sequence, and their length.
        let (its_peer, expected) = (Qpn::new(responder.record.peer.load(Relaxed)), responder.live.expected_psn());
        if reliable && its_peer != qp.qpn {
            return Err(NoResponse::OtherPeer(its_peer).into());
        } else if reliable && expected != attributes.send_psn {
            return Err(NoResponse::Psn { sent: attributes.send_psn, expected }.into());
        }
        responder.note_request(state);
        let its_mtu = responder.record.mtu();
        let aimed = match srq {
            _ if its_mtu != attributes.mtu && local.length > its_mtu.min(attributes.mtu).bytes() => {
                Err(NakReason::Mtu { sender: attributes.mtu, receiver: its_mtu })
            }
            Some((number, host)) => responder.with_srq(number, host),
            None => Ok(responder),
        };
        let served = match (aimed, request.operation) {
            (Err(reason), _) => Err(reason.into()),
            (Ok(aimed), Operation::Send(extra)) => transfer.send(&aimed, &transfer.message(extra, false), &hazard),
            (Ok(aimed), _) => transfer.access(&aimed, &mut self.mapped),
        };
        served.map_err(|error| transfer.tell_responder(responder, error))?;
        responder.live.expect(attributes.send_psn.plus(attributes.mtu.packets(local.length)));
        drop(hazard);
        let direction = if request.operation.fills_local_memory() { Direction::FromPeer } else { Direction::ToPeer };
        process.count(responder.peer, direction, local.length, attributes.mtu);
        let is_send = matches!(request.operation, Operation::Send(_));
        if self.fast_path.as_ref().is_none_or(|known| !known.is_current(version, is_send)) {
            self.fast_path = self.target.as_ref().and_then(|peer| FastPath::new(qp, attributes, peer, version));
        }
        Ok(())
    }
}
