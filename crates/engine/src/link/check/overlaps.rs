//! Finds two requests in flight that touch the same bytes in no promised order.
//!
//! A queue pair's requests start in order, but only a fence makes one wait for an earlier read or atomic. Between queue pairs
//! there is no order at all.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use shm::slot_of;
use sys::Extent;
use verbs::{Operation, Payload, SendFlags};
use wire::{Gid, Qpn, Rkey};

use super::{POSTED, describe};
use crate::check::{Kind, Site, find};
use crate::link::{Locked, QpInfo, Queued};

/// A request is compared with at most this many before it.
const REMEMBERED: usize = 256;

/// A request on a reliable connection.
pub struct InFlight {
    qpn: Qpn,
    /// Its place among its queue pair's requests.
    number: u32,
    operation: Operation,
    description: String,
    site: Arc<Site>,
    /// In this process's address space. Empty for inline data.
    local: Vec<Range<u64>>,
    remote: Option<(Target, Range<u64>)>,
    has_fence: bool,
    /// Whether a fence has been posted behind it.
    is_fenced_off: bool,
    /// A signalled read or atomic is in flight until the program has polled for it. Of any other it may learn from its peer.
    awaits_poll: bool,
    has_ended: bool,
}

/// A peer's port and a key of that peer's.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Target(Gid, u16, Rkey);

/// How a request depends on a read or atomic of its queue pair.
#[derive(Clone, Copy, Default)]
pub struct Overlaps {
    /// Another request fills a part of its payload.
    pub in_payload: bool,
    pub at_target: bool,
}

fn intersect(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

impl InFlight {
    pub fn new(queue: &Locked<'_>, queued: &Queued, number: u32, site: &Arc<Site>) -> Option<Self> {
        let (qp, request, address) = (queue.qp, &queued.request, &queue.attributes.address);
        let (operation, _hazard) = (request.operation, qp.process.own_hazard(0));
        let gather = queued.gather(qp).ok().filter(|_| qp.transport.is_reliable())?;
        let length = operation.length_moved(gather.length);
        let is_real = matches!(queued.payload(), Payload::Gather(list) if !list.iter().any(|sge| qp.process.arena.is_null(sge.lkey)));
        let spans = gather.part(0, if is_real { length as usize } else { 0 });
        let remote = operation.remote().map(|(remote, _)| {
            let target = Target(address.attributes.destination, address.lid, remote.rkey);
            (target, remote.address..remote.address.saturating_add(length.into()))
        });
        Some(Self {
            qpn: qp.qpn,
            number,
            operation,
            description: describe(qp, queued),
            site: site.clone(),
            local: spans.iter().map(|&span| Extent::from(span)).map(|it| it.address..it.address + it.length).collect(),
            remote,
            has_fence: request.flags.contains(SendFlags::FENCE),
            is_fenced_off: false,
            awaits_poll: operation.fills_local_memory() && qp.is_signalled(request.flags),
            has_ended: false,
        })
    }

    fn fetches(&self) -> bool {
        self.operation.fills_local_memory()
    }

    fn writes(&self) -> bool {
        matches!(self.operation, Operation::Write(..) | Operation::AtomicWrite(_))
    }

    fn shares_local_bytes(&self, other: &Self) -> bool {
        self.local.iter().any(|own| other.local.iter().any(|its| intersect(own, its)))
    }

    fn shares_remote_bytes(&self, other: &Self) -> bool {
        let both = self.remote.as_ref().zip(other.remote.as_ref());
        both.is_some_and(|(own, its)| own.0 == its.0 && intersect(&own.1, &its.1))
    }

    /// Whether both copy the same bytes to the same place, as a benchmark does, so that their order cannot matter.
    fn repeats(&self, other: &Self) -> bool {
        let distance = |request: &Self| match (&request.local[..], &request.remote) {
            ([local], Some((target, remote))) => Some((*target, remote.start.wrapping_sub(local.start))),
            _ => None,
        };
        self.fetches() == other.fetches() && distance(self).is_some_and(|own| distance(other) == Some(own))
    }

    /// What is wrong with posting it while `earlier` is in flight, and the remedy.
    fn conflict(&self, earlier: &Self) -> Option<(Kind, &'static str, &'static str)> {
        const FENCE: &str = "set IBV_SEND_FENCE on it, or poll for the other first";
        const POLL: &str = "poll for the first before posting the second";
        let (is_same_qp, is_local, is_remote) =
            (self.qpn == earlier.qpn, self.shares_local_bytes(earlier), self.shares_remote_bytes(earlier));
        // Verbs has no atomic without a result, so programs send those that they do not want to one buffer.
        let is_discarded = matches!(earlier.operation, Operation::Atomic(..)) && !earlier.awaits_poll;
        match (earlier.fetches(), self.fetches()) {
            _ if is_same_qp && (earlier.is_fenced_off || !earlier.fetches()) || self.repeats(earlier) => None,
            (true, true) if is_local && !is_discarded => {
                Some((Kind::BuffersOverlap, "fills the same local bytes as", "give each a buffer of its own"))
            }
            (true, false) if is_same_qp && is_local => {
                Some((Kind::FenceMissing, "may take its bytes before they come from", FENCE))
            }
            (true, false) if is_same_qp && is_remote && self.writes() => {
                Some((Kind::FenceMissing, "may overtake, and change the remote bytes of,", FENCE))
            }
            _ if is_same_qp => None,
            (true, false) | (false, true) if is_local => {
                Some((Kind::QueuePairsUnordered, "shares local bytes with", POLL))
            }
            _ if is_remote && (self.writes() || earlier.writes()) => {
                Some((Kind::QueuePairsUnordered, "shares remote bytes with", POLL))
            }
            _ => None,
        }
    }
}

/// The latest requests of a device, oldest first.
#[derive(Default)]
pub struct Flights(VecDeque<InFlight>);

impl Flights {
    pub fn add(&mut self, qp: &QpInfo, request: InFlight) -> Overlaps {
        let is_polled = |earlier: &InFlight| {
            let retired = qp.process.arena.qp_live(slot_of(earlier.qpn)).map_or(0, |live| live.retired.load(Acquire));
            retired.wrapping_sub(earlier.number) as i32 >= 0
        };
        for earlier in self.0.iter_mut().filter(|earlier| request.has_fence && earlier.qpn == request.qpn) {
            (earlier.is_fenced_off, earlier.awaits_poll) = (true, false);
        }
        self.0.retain(|earlier| !earlier.has_ended || earlier.awaits_poll && !is_polled(earlier));
        let mut overlaps = Overlaps::default();
        for earlier in &self.0 {
            let Some((kind, relation, remedy)) = request.conflict(earlier) else { continue };
            overlaps.in_payload |= !request.fetches() && request.shares_local_bytes(earlier);
            overlaps.at_target |= request.shares_remote_bytes(earlier);
            let what =
                format!("{} {relation} {}, which is in flight: {remedy}", request.description, earlier.description);
            find(
                kind,
                request.qpn.get().into(),
                what,
                &[(POSTED, &request.site), ("the other was posted", &earlier.site)],
            );
        }
        self.0.drain(..(self.0.len() + 1).saturating_sub(REMEMBERED));
        self.0.push_back(request);
        overlaps
    }

    pub fn end(&mut self, qpn: Qpn, number: u32) {
        if let Some(request) = self.0.iter_mut().find(|request| (request.qpn, request.number) == (qpn, number)) {
            request.has_ended = true;
        }
    }

    pub fn forget(&mut self, qpn: Qpn) {
        self.0.retain(|request| request.qpn != qpn);
    }
}
