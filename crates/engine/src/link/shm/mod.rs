//! The link between queue pairs of one host. A request completes only once its bytes are in place, and whoever is there
//! puts them there.
//!
//! A target that polls serves a ring of requests with plain copies (`outbound`, `inbound`). Otherwise the requester does the
//! card's work within the posting call: it makes the responder's checks against the peer's arena, has the kernel move the
//! bytes, and writes the peer's completion (`deliver`, `one_sided`). `routing` chooses.

mod datagram;
mod deliver;
mod entry;
mod fast_path;
mod forward;
mod inbound;
mod one_sided;
mod outbound;
mod routing;
mod server;

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use deliver::Message;
pub use fast_path::Prefetch;
use fast_path::{FastPath, plain_span};
pub use forward::{Forwarder, Forwarding};
use outbound::{Outbound, entry_of};
use routing::Routing;
pub use routing::TICK;
pub use server::Server;
use shm::{Arena, Hazard, KeyScope, process_of, slot_of};
use sys::{Direction, Span};
use verbs::{
    Attributes, CompletionFlags, Destination, Failure, ImmOrInvalidate, KeyFault, NakReason, NoResponse, Operation,
    Payload, Reach, RemoteQp, SendFlags, SendRequest, Transport,
};
use wire::Qpn;

use super::{Attempt, Blocked, Locked, Notice, QpInfo, Status};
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
    fast_path: Option<FastPath>,
    ring: Option<Outbound>,
    parked: Vec<Outbound>,
    routing: Routing,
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
        None if process.settings.fabric.is_number_free(number) => Err(NoResponse::NoProcess),
        None => Err(NoResponse::NotMet),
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
        Message {
            source: self.qp.qpn,
            payload: self.local,
            extra,
            is_write,
            routing: CompletionFlags::empty(),
            solicited,
            service_level: 0,
        }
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
            Undelivered::Busy | Undelivered::Memory(_) => return Ok(Some(Blocked::Busy)),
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
    pub fn open(qp: &QpInfo, attributes: &Attributes, may_prefer_ring: bool) -> Self {
        let mut link = Self::default();
        if qp.transport != Transport::Ud && attributes.address.reach == Reach::ThisHost {
            link.target = qp.process.peer(process_of(attributes.peer));
            link.target
                .iter()
                .for_each(|peer| qp.process.arena.published.connected[peer.id.number()].store(peer.id.bits(), SeqCst));
        }
        link.routing.is_allowed = may_prefer_ring;
        link
    }

    pub fn notify(&mut self, notice: Notice) {
        match notice {
            Notice::PortDown => {
                self.fast_path = None;
                self.routing.reset();
            }
            Notice::Abandoned | Notice::Flushed => self.close_ring(),
            _ => {}
        }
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
        let (qp, process, psn) = (queue.qp, &*queue.qp.process, queue.attributes.send_psn);
        // Deregistration must wait for anything that writes our memory, and for what the program cannot know is running.
        let needs_hazard = attempt.is_queued || request.operation.fills_local_memory();
        let _hazard = needs_hazard.then(|| process.own_hazard(psn.get()));
        let local = qp.gather(&request.operation, payload)?;
        let length = request.operation.length_moved(local.length);
        let packets = queue.attributes.mtu.packets(length);
        let grh;
        let (to, carried) = match &request.destination {
            Destination::Datagram { address, qpn, .. } => {
                grh = address.grh(local.length as usize);
                (*qpn, Some(local.behind(Span::source(&grh))))
            }
            _ => (queue.attributes.peer, None),
        };
        let carried = carried.as_ref().unwrap_or(&local);
        let entry =
            entry_of(request, psn, carried.length).map(|entry| datagram::aimed(entry, request, queue.attributes));
        let is_for_ring = self.uses_ring()
            && self.is_for_present_ring(request)
            && attempt.may_pend()
            && attempt.waited != Attempt::ONLY.waited;
        let pushed = match entry
            .filter(|_| is_for_ring)
            .and_then(|entry| Some((entry, self.preferred_ring(qp, &entry, request.flags)?)))
        {
            Some((entry, ring)) => ring.push(qp, entry, 0, (&request.operation, carried))?,
            None => false,
        };
        let status = if pushed {
            Status::Pending
        } else if self.pending() != 0 {
            return Ok(Status::Blocked(Blocked::Fenced));
        } else {
            let transfer = Transfer { process, qp, request, local: carried, attempt };
            let sent = match &request.destination {
                _ if qp.is_port_down() => Err(NoResponse::PortDown(process.own.pid).into()),
                Destination::Datagram { address, qkey, .. } => {
                    self.send_datagram(queue, &transfer, address, (to, *qkey), entry)
                }
                _ => self.send_connected(&transfer, queue.attributes),
            };
            let host = if qp.transport == Transport::XrcSend { &self.host } else { &self.target };
            match (sent, entry.zip(host.as_ref())) {
                (Ok(is_by_kernel), _) => {
                    is_by_kernel.then(|| self.note_kernel_copy(queue, length));
                    Status::Done(length)
                }
                (Err(Undelivered::Memory(MemoryFault::Denied)), Some((entry, host))) if attempt.may_pend() => {
                    let is_droppable = attempt.waited == Attempt::ONLY.waited;
                    match self.force(
                        queue,
                        &host.clone(),
                        entry::Entry { is_droppable, ..entry },
                        (&request.operation, carried),
                    )? {
                        _ if is_droppable => Status::Done(length),
                        true => Status::Pending,
                        false => return Ok(Status::Blocked(Blocked::Busy)),
                    }
                }
                (Err(error), _) => match transfer.outcome(to, self.target.as_deref(), error)? {
                    Some(blocked) => return Ok(Status::Blocked(blocked)),
                    None => Status::Done(length),
                },
            }
        };
        queue.attributes.send_psn = psn.plus(if qp.transport == Transport::Ud { 1 } else { packets });
        Ok(status)
    }

    /// Whether the request goes to the process that the present ring leads to, and to a port that has been checked.
    fn is_for_present_ring(&self, request: &SendRequest) -> bool {
        let Some(Outbound { host, .. }) = &self.ring else { return false };
        match &request.destination {
            Destination::Connected => true,
            Destination::Xrc(number) => process_of(Qpn::new(*number)) == host.id.number(),
            Destination::Datagram { address, qpn, .. } => {
                address.reach == Reach::ThisHost
                    && process_of(*qpn) == host.id.number()
                    && Responder::new(host, *qpn).check_address(address).is_ok()
            }
        }
    }

    /// Returns whether the kernel was needed.
    #[inline]
    fn send_connected(&mut self, transfer: &Transfer<'_>, attributes: &Attributes) -> Result<bool, Undelivered> {
        let Transfer { process, qp, request, local, attempt } = *transfer;
        if attributes.address.reach != Reach::ThisHost {
            return Err(NoResponse::OtherHost(attributes.address.attributes.destination).into());
        }
        Failure::check_port_mtu(local.length, attributes.mtu, qp.port().mtu()).map_err(Undelivered::Failed)?;
        let responder =
            Responder::new(reach(&mut self.target, process, process_of(attributes.peer), false)?, attributes.peer);
        responder.check_address(&attributes.address)?;
        if attempt.wants_waking {
            responder.peer.arena.live.waiters.insert(process.id.number());
        }
        let keys = request.operation.remote().map_or(KeyScope::ANY_KEY, |(remote, _)| KeyScope::key(remote.rkey.0));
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

        let state = responder.admit(qp.transport)?;
        if qp.transport.is_reliable() {
            responder.check_sequence(qp.qpn, attributes.send_psn)?;
        }
        responder.note_request(state);
        let length = request.operation.length_moved(local.length);
        let aimed = responder
            .check_mtu(attributes.mtu, length)
            .and_then(|()| srq.map_or(Ok(responder), |(number, host)| responder.with_srq(number, host)));
        let served = match (aimed, request.operation) {
            (Err(reason), _) => Err(reason.into()),
            (Ok(aimed), Operation::Send(extra)) => {
                transfer.send(&aimed, &transfer.message(extra, false)).map(|()| true)
            }
            (Ok(aimed), _) => transfer.access(&aimed, &mut self.mapped),
        };
        let is_by_kernel = served.map_err(|error| transfer.tell_responder(responder, error))?;
        responder.live.expect(attributes.send_psn.plus(attributes.mtu.packets(length)));
        drop(hazard);
        let direction = if request.operation.fills_local_memory() { Direction::FromPeer } else { Direction::ToPeer };
        process.count(responder.peer, direction, length, attributes.mtu);
        let version = responder.version;
        if self.fast_path.as_ref().is_none_or(|known| known.version() != version) {
            self.fast_path = self.target.as_ref().and_then(|peer| FastPath::new(qp, attributes, peer, version));
        }
        Ok(is_by_kernel)
    }
}
