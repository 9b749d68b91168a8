//! The link between queue pairs of one host. A request completes only once its bytes are in place, and whoever is there
//! puts them there.
//!
//! A target that is present serves a ring, which all queue pairs of the two processes share (`by_ring`, then `outbound`,
//! `inbound` and `turn`). Otherwise the requester does the card's work within the posting call (`by_kernel`, `direct`).
//! `routing` chooses, and `take_back` corrects a wrong choice.

mod addressing;
mod by_kernel;
mod by_ring;
mod direct;
mod entry;
mod forward;
mod inbound;
mod outbound;
mod pair;
mod routing;
mod senders;
mod server;
mod take_back;
mod turn;

use std::sync::Arc;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use by_ring::{Member, Urge};
pub use forward::{Forwarder, Forwarding};
pub use server::Server;
use shm::{QpRecord, process_of};
use sys::{Direction, Part, Span};
use verbs::{Attributes, Destination, Failure, Payload, Reach, SendRequest, Transport};
use wire::Mtu;

use super::{Attempt, Event, Locked, Notice, QpInfo, Status, Trigger};
use crate::process::{Gather, Mapped, Peer, Process, Route};

pub struct ShmLink {
    server: Arc<Server>,
    /// The process of the last destination queue pair.
    target: Option<Arc<Peer>>,
    /// The process of the last XRC shared receive queue.
    host: Option<Arc<Peer>>,
    mapped: Option<Arc<Mapped>>,
    /// On a subnet, the route of the last request.
    route: Option<Arc<Route>>,
    /// Its place among the senders to the process that the last request went to.
    member: Option<Member>,
    /// The tools see each request from start to end, so under them one goes through a ring only if it must.
    may_prefer_ring: bool,
    /// The responder's record, as of a version at which a request passed the checks that a ring's target does not repeat.
    checked: Option<(Part<QpRecord>, u32)>,
    /// How many whole requests are in the ring or have not been reported, and how many of those are known to have succeeded.
    pending: usize,
    served: u32,
    /// How much of the request after them has been handed to the ring, or served before the rest was taken back.
    offset: u32,
    /// That request has been taken back, so the ring would not do for it.
    was_returned: bool,
    /// The newest request in the ring has an answer.
    is_behind_answer: bool,
    /// The queue pair should poll now.
    has_news: bool,
    /// Bytes and packets for the subnet's counters, towards the peer and from it, that have yet to be added to them.
    uncounted: [(u64, u32); 2],
}

/// Gives `action` a request's bytes. A datagram's begin with its GRH.
#[inline(always)]
fn with_bytes<T>(
    qp: &QpInfo,
    request: &SendRequest,
    payload: Payload<'_>,
    action: impl FnOnce(&Gather<'_>) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let grh;
    let mut local = Gather::default();
    if let Destination::Datagram { address, .. } = &request.destination {
        grh = address.grh(payload.length().min(Mtu::Bytes4096.bytes().into()) as usize);
        local.push(Span::source(&grh));
    }
    qp.gather_to_send(&mut local, &request.operation, payload)?;
    action(&local)
}

impl ShmLink {
    /// Meets the peer now, so that the data path need not ask the agent.
    pub fn open(server: &Arc<Server>, qp: &QpInfo, attributes: &Attributes, may_prefer_ring: bool) -> Self {
        let is_connected = qp.transport != Transport::Ud && attributes.address.reach == Reach::ThisHost;
        let (target, arena) =
            (is_connected.then(|| qp.process.peer(process_of(attributes.peer))).flatten(), &qp.process.arena);
        if let Some(peer) = &target
            && arena.published.connected[peer.id.number()].swap(peer.id.bits(), SeqCst) != peer.id.bits()
        {
            // A ring that it has opened already can now be acknowledged.
            arena.live.presence.needs_scan.store(1, SeqCst);
        }
        Self {
            server: server.clone(),
            target,
            host: None,
            mapped: None,
            route: is_connected.then(|| qp.process.route(attributes.port, attributes.address.lid)).flatten(),
            member: None,
            may_prefer_ring,
            checked: None,
            pending: 0,
            served: 0,
            offset: 0,
            was_returned: false,
            is_behind_answer: false,
            has_news: false,
            uncounted: Default::default(),
        }
    }

    #[inline(always)]
    pub fn notify(&mut self, qp: &QpInfo, notice: Notice) {
        match notice {
            Notice::PortDown | Notice::Modified => self.checked = None,
            Notice::Abandoned | Notice::Flushed => self.leave_ring(&qp.process),
            _ => {}
        }
    }

    /// Whether either end has a capture file, or the peer is not known yet.
    pub fn may_be_recorded(&self, process: &Process) -> bool {
        process.own.capture.is_some() || self.target.as_ref().is_none_or(|peer| peer.capture.is_some())
    }

    #[inline(always)]
    pub fn pending(&self) -> usize {
        self.pending
    }

    /// A request stays in the ring for long only if the one process that can serve it is stopped.
    pub fn describe_wait(&self, queue: &Locked<'_>) -> Option<String> {
        let pid = self.member.as_ref().filter(|_| self.pending != 0)?.pair.peer.pid;
        sys::is_stopped(pid).then(|| format!("QP {} {}", queue.attributes.peer, verbs::NoResponse::Stopped(pid)))
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    #[inline(always)]
    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        let qp = queue.qp;
        if self.suits_ring(qp, request, attempt) {
            let _hazard = qp.process.hazard_for(payload, queue.attributes.send_psn.get());
            let pushed = with_bytes(
                qp,
                request,
                payload,
                #[inline(always)]
                |local| self.push(queue, request, (payload, local), Urge::Preferred),
            );
            // Whatever has gone wrong does so again below, where it is explained.
            if let Ok(Some(Status::Pending)) = pushed {
                return Ok(Status::Pending);
            }
        }
        self.submit_by_kernel(queue, request, payload.copied(), attempt)
    }

    #[inline(always)]
    pub fn poll(&mut self, queue: &mut Locked<'_>) -> Option<Event> {
        if self.served == 0
            && let Err(failure) = self.hear(queue)
        {
            return Some(Event::Failed(failure));
        }
        self.served = self.served.checked_sub(1)?;
        self.pending -= 1;
        if self.route.is_some() {
            self.count(queue);
        }
        Some(Event::Succeeded)
    }

    /// The server looks after the ring, so there is something to do only for a queue pair that is about to change state, or
    /// whose next request waits for all before it.
    #[inline(always)]
    pub fn flush(&mut self, queue: &Locked<'_>, trigger: Trigger) -> Option<Duration> {
        if self.pending != 0 && queue.backlog.len() > self.pending {
            self.fence();
        }
        (trigger == Trigger::Drain && self.pending != 0).then(|| self.hurry(&queue.qp.process))
    }

    /// Adds the oldest request to the subnet's counters, together with those that were served with it.
    #[inline(never)]
    fn count(&mut self, queue: &Locked<'_>) {
        let (oldest, mtu) = (
            &queue.backlog[0],
            if queue.qp.transport == Transport::Ud { queue.qp.port().mtu() } else { queue.attributes.mtu },
        );
        let (bytes, packets) = &mut self.uncounted[usize::from(oldest.request.operation.fills_local_memory())];
        *bytes += u64::from(oldest.length_moved().next_multiple_of(4));
        *packets += mtu.packets(oldest.length_moved());
        if self.served == 0 {
            for (direction, (bytes, packets)) in
                [Direction::ToPeer, Direction::FromPeer].into_iter().zip(std::mem::take(&mut self.uncounted))
            {
                (packets != 0).then(|| queue.qp.process.count(self.route.as_deref(), direction, bytes, packets));
            }
        }
    }
}
