//! The wrapper for `--check`. It holds each request back for a moment, as a card may, and looks for what the program did
//! to it meanwhile. `overlaps` compares it with the others in flight, and `liberties` and `relaxed` run it in an order that
//! cards allow.

mod auditor;
mod liberties;
mod overlaps;
mod relaxed;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub use auditor::Auditor;
use crc_fast::{CrcAlgorithm, Digest};
use liberties::Liberties;
use overlaps::InFlight;
use shm::process_of;
use sys::Unpoisoned;
use verbs::{Failure, KeyFault, NakReason, Payload, Reach, SendFlags, SendRequest, Transport};
use wire::{Lkey, Qpn};

use super::{Attempt, Blocked, Event, Link, Locked, Notice, QpInfo, Queued, Status};
use crate::check::{Kind, Site, find};
use crate::process::Peer;
use crate::responder::Responder;
use crate::settings::LinkKind;

/// The card takes from once to twice this long to come to a request, so queue pairs run in any order.
const DEFERRAL: Duration = Duration::from_micros(500);
const CHUNK: u32 = 64 << 10;
const POSTED: &str = "posted";

pub struct Check {
    pub inner: Link,
    auditor: Arc<Auditor>,
    qpn: Qpn,
    rng: fastrand::Rng,
    /// How many requests have been posted.
    count: u32,
    /// One for each request of the backlog.
    posted: VecDeque<Snapshot>,
    /// How many requests in a row were unsignalled.
    unsignalled: u32,
}

/// What a request was like when it was posted.
struct Snapshot {
    site: Arc<Site>,
    contents: Contents,
    due: Instant,
    /// How much had come over the wire by then.
    received: u64,
    liberties: Liberties,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contents {
    /// Inline, behind a bad key, which fails by itself, or the subject of another finding.
    Exempt,
    Unmapped(Lkey),
    Checksum(u64),
}

fn describe(qp: &QpInfo, queued: &Queued) -> String {
    let (name, id) = (queued.request.operation.name(), queued.request.id);
    format!("the {name} ({} B, wr_id {id}) of QP {}", queued.payload().length(), qp.qpn)
}

/// The process of an RC queue pair's peer, if that is on this host and shows its tables there.
fn neighbour(Locked { qp, attributes, .. }: &Locked<'_>) -> Option<Arc<Peer>> {
    let is_here = attributes.address.reach == Reach::ThisHost && qp.process.settings.link != LinkKind::Iwarp;
    (is_here && qp.transport == Transport::Rc).then(|| qp.process.peer(process_of(attributes.peer))).flatten()
}

/// On one host each read ends before the next begins, so the responder never sees how many a card would have sent it.
fn check_reads_in_flight(queue @ Locked { qp, attributes, backlog }: &Locked<'_>, site: &Site) {
    let mut reads = 0;
    for Queued { request, .. } in (0..backlog.len()).rev().map(|index| &backlog[index]) {
        reads += u8::from(request.operation.fills_local_memory());
        if reads >= attributes.initiator_depth || request.flags.contains(SendFlags::FENCE) {
            break;
        }
    }
    let Some(peer) = (reads > 1).then(|| neighbour(queue)).flatten() else { return };
    let responder = Responder::new(&peer, attributes.peer).filter(|it| it.admit(qp.transport).is_ok());
    if let Some(most) = responder.map(|it| it.record.responder_resources.load(Relaxed)).filter(|&most| reads > most) {
        let what = format!(
            "QP {} has {reads} reads and atomics in flight, but its peer, QP {}, has a max_dest_rd_atomic of {most}: lower \
             max_rd_atomic from {} to that",
            qp.qpn, attributes.peer, attributes.initiator_depth
        );
        find(Kind::TooManyReads, qp.qpn.get().into(), what, &[(POSTED, site)]);
    }
}

/// Reads through the kernel, as the memory may be gone.
fn contents(qp: &QpInfo, queued: &Queued) -> Contents {
    let _hazard = qp.process.own_hazard(0);
    let (list, local) = match (queued.payload(), queued.gather(qp)) {
        (Payload::Gather(list), Ok(local)) => (list, local),
        (_, Err(Failure::Key(lkey, KeyFault::Unmapped))) => return Contents::Unmapped(lkey),
        _ => return Contents::Exempt,
    };
    let (mut digest, mut start) = (Digest::new(CrcAlgorithm::Crc32Iscsi), 0);
    for sge in list {
        for offset in (0..sge.length).step_by(CHUNK as usize) {
            match local.to_vec(&qp.process, start + offset, CHUNK.min(sge.length - offset)) {
                Ok(chunk) => digest.update(&chunk),
                Err(_) if local.lacks_pages(false) => return Contents::Unmapped(sge.lkey),
                // The kernel has refused to look.
                Err(_) => return Contents::Exempt,
            }
        }
        start += sge.length;
    }
    // A fenced request may be there to carry what an earlier read has fetched.
    let may_change = queued.request.operation.fills_local_memory() || queued.request.flags.contains(SendFlags::FENCE);
    Contents::Checksum(if may_change { 0 } else { digest.finalize() })
}

impl Check {
    pub fn new(inner: Link, auditor: &Arc<Auditor>, qp: &QpInfo, rng: fastrand::Rng) -> Self {
        Self { inner, auditor: auditor.clone(), qpn: qp.qpn, rng, count: 0, posted: VecDeque::new(), unsignalled: 0 }
    }

    pub fn notify(&mut self, queue: &mut Locked<'_>, notice: Notice) {
        let qp = queue.qp;
        match notice {
            Notice::Queued => queue.backlog.back().into_iter().for_each(|queued| self.take_snapshot(queue, queued)),
            Notice::Dequeued => {
                self.posted.pop_front();
                self.auditor.in_flight.locked().end(qp.qpn, self.count.wrapping_sub(self.posted.len() as u32));
            }
            Notice::Flushed => {
                self.posted.clear();
                self.auditor.in_flight.locked().forget(qp.qpn);
            }
            Notice::Full if self.unsignalled >= qp.capacity.send_wr.max(1) => {
                let what = format!(
                    "all {} slots of QP {} hold unsignalled requests, so none will ever be free: signal at least one in that many",
                    qp.capacity.send_wr, qp.qpn
                );
                find(Kind::SendQueueStuck, qp.qpn.get().into(), what, &[(POSTED, &Site::here())]);
            }
            Notice::Refused(NakReason::ReceiveKey(lkey, KeyFault::Unmapped)) => {
                let what = format!("the buffer of a receive of QP {} was unmapped before its message came", qp.qpn);
                let site = qp.receives.as_ref().and_then(|receives| receives.site_of(lkey));
                site.inspect(|site| find(Kind::RegionUnmapped, qp.qpn.get().into(), what, &[(POSTED, site)]));
            }
            Notice::Refused(NakReason::Key(rkey, KeyFault::Unmapped)) => {
                let what = format!(
                    "a peer of QP {} named pages behind rkey {rkey} that went after they were registered",
                    qp.qpn
                );
                qp.keys
                    .site_of(rkey.0)
                    .inspect(|site| find(Kind::RegionUnmapped, rkey.0.into(), what, &[("registered", site)]));
            }
            _ => {}
        }
        self.inner.notify(queue, notice);
    }

    fn take_snapshot(&mut self, queue: &Locked<'_>, queued: &Queued) {
        let (qp, site, run) = (queue.qp, Arc::new(Site::here()), self.unsignalled.saturating_add(1));
        self.unsignalled = if qp.is_signalled(queued.request.flags) { 0 } else { run };
        // The first signalled request shows how many the program lets pass between two.
        if self.unsignalled == 0 && !self.auditor.signalled_depths.locked().contains_key(&qp.qpn) {
            self.auditor.signalled_depths.locked().insert(qp.qpn, qp.capacity.send_wr.div_ceil(run));
            qp.send_cq.iter().for_each(|cq| self.auditor.check_size(cq, &site));
        }
        if queued.request.operation.fills_local_memory() {
            check_reads_in_flight(queue, &site);
        }
        self.count = self.count.wrapping_add(1);
        let request = InFlight::new(queue, queued, self.count, &site);
        let overlaps = request.map(|request| self.auditor.in_flight.locked().add(qp, request)).unwrap_or_default();
        self.posted.push_back(Snapshot {
            site,
            contents: if overlaps.in_payload { Contents::Exempt } else { contents(qp, queued) },
            due: Instant::now() + DEFERRAL.mul_f32(1.0 + self.rng.f32()),
            received: qp.counters.wire_bytes_received.get(),
            liberties: Liberties::draw(&mut self.rng, queued, overlaps),
        });
    }

    /// Compares the buffers of the backlog's request at `index` with its snapshot.
    fn compare(&self, &Locked { qp, backlog, .. }: &Locked<'_>, index: usize) -> Result<(), Failure> {
        let (Snapshot { site, contents: then, .. }, queued) = (&self.posted[index], &backlog[index]);
        match (*then, contents(qp, queued)) {
            (_, Contents::Unmapped(lkey)) => {
                let what =
                    format!("memory behind lkey {lkey} was unmapped before {} had completed", describe(qp, queued));
                find(Kind::RegionUnmapped, qp.qpn.get().into(), what, &[(POSTED, site)]);
                return Err(Failure::Key(lkey, KeyFault::Unmapped));
            }
            (Contents::Checksum(then), Contents::Checksum(now)) if then != now => {
                let what = format!(
                    "the buffer of {} was changed before its completion: poll for that first, or use IBV_SEND_INLINE",
                    describe(qp, queued)
                );
                find(Kind::BufferChanged, qp.qpn.get().into(), what, &[(POSTED, site)]);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        let index = self.inner.pending();
        if Instant::now() < self.posted[index].due {
            return Ok(Status::Blocked(Blocked::Until(self.posted[index].due)));
        }
        if let Some(outcome) = self.posted[index].liberties.outcome {
            return outcome.map(Status::Done);
        }
        self.compare(queue, index)?;
        let outcome = if index == 0 && self.inner.is_direct() {
            self.submit_with_liberties(queue, request, payload, attempt)
        } else {
            self.inner.submit(queue, request, payload, attempt)
        };
        outcome.inspect_err(|_| _ = self.compare(queue, index))
    }

    /// Looks again when the wire has finished with a request. A program may take its peer's reply for proof of that, so
    /// it is blamed only if it asked for a completion and has heard nothing.
    pub fn poll(&mut self, queue: &mut Locked<'_>) -> Option<Event> {
        let (qp, event) = (queue.qp, self.inner.poll(queue)?);
        let has_heard_nothing = || self.posted[0].received == qp.counters.wire_bytes_received.get();
        match event {
            Event::Succeeded if qp.is_signalled(queue.backlog[0].request.flags) && has_heard_nothing() => {}
            Event::Failed(Failure::Key(_, KeyFault::Unmapped)) => {}
            _ => return Some(event),
        }
        let _ = self.compare(queue, 0);
        Some(event)
    }

    fn check_key_unused(&self, Locked { qp, attributes, backlog }: &Locked<'_>, lkey: Lkey) {
        let report = |request: String, site: &Site| {
            let what = format!("the region of lkey {lkey} was deregistered before {request} had completed");
            find(Kind::RegionDeregistered, lkey.0.into(), what, &[(POSTED, site)]);
        };
        for (queued, snapshot) in backlog.iter().zip(&self.posted) {
            if matches!(queued.payload(), Payload::Gather(list) if list.iter().any(|sge| sge.lkey == lkey && sge.length != 0))
            {
                report(describe(qp, queued), &snapshot.site);
            }
        }
        // A receive that no message can reach any more is harmless.
        if let Some(receives) = qp.receives.as_ref().filter(|_| attributes.state.receives()) {
            qp.receive_cq.iter().for_each(|cq| cq.drain_lanes());
            if let Some((id, site)) = receives.user_of(lkey) {
                report(format!("the receive (wr_id {id}) of QP {}", qp.qpn), &site);
            }
        }
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        self.auditor.signalled_depths.locked().remove(&self.qpn);
        self.auditor.in_flight.locked().forget(self.qpn);
    }
}
