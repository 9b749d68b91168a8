//! What `--check` looks for in queues and their requests.

use std::sync::atomic::Ordering::Relaxed;

use crc_fast::{CrcAlgorithm, Digest};
use sys::{Direction, Span};
use wire::Lkey;

use super::QueuePair;
use super::send::{Queued, Sender};
use crate::check::{Kind, Site, find};
use crate::device::Device;
use crate::memory::Gather;
use crate::receive_queue::ReceiveQueue;
use crate::{CompletionQueue, Failure, KeyFault, Payload, Refusal, SendFlags};

const CHUNK: usize = 64 << 10;
const POSTED: &str = "posted";

/// What a request was like when it was posted.
pub struct Witness {
    site: Site,
    contents: Contents,
    /// How much had come over the wire by then.
    received: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contents {
    /// Inline, or behind a bad key, which fails by itself.
    Exempt,
    Unmapped(Lkey),
    Checksum(u64),
}

impl Queued {
    fn witness(&self) -> Option<&Witness> {
        self.plan.as_ref()?.witness.as_ref()
    }

    fn words(&self, qp: &QueuePair) -> String {
        let (name, id) = (self.request.operation.name(), self.request.id);
        format!("the {name} ({} B, wr_id {id}) of QP {}", self.length(), qp.qpn)
    }
}

impl QueuePair {
    fn is_signalled(&self, queued: &Queued) -> bool {
        self.options.signal_all || queued.request.flags.contains(SendFlags::SIGNALED)
    }

    /// Reads through the kernel, as the memory may be gone.
    fn contents(&self, queued: &Queued) -> Contents {
        let (_mark, mut local) = (self.mark_own(), Gather::default());
        let Payload::Gather(list) = queued.payload() else { return Contents::Exempt };
        if local.of_request(self, &queued.request.operation, queued.payload()).is_err() {
            return Contents::Exempt;
        }
        let (mut digest, mut chunk) =
            (Digest::new(CrcAlgorithm::Crc32Iscsi), vec![0; CHUNK.min(local.length as usize)]);
        for (sge, &whole) in list.iter().filter(|sge| sge.length != 0).zip(&local.spans) {
            for offset in (0..whole.len()).step_by(CHUNK) {
                let part = whole.split(offset).1.split(CHUNK).0;
                let chunk = &mut chunk[..part.len()];
                if self.device.copy_own(Direction::FromPeer, Span::sink(chunk), &[part.into()], true).is_err() {
                    // The kernel may also have refused to look.
                    let is_gone = local.lacks_pages(false);
                    return if is_gone { Contents::Unmapped(sge.lkey) } else { Contents::Exempt };
                }
                digest.update(chunk);
            }
        }
        // A fenced request may be there to carry what an earlier read has fetched.
        let may_change =
            queued.request.operation.fills_local_memory() || queued.request.flags.contains(SendFlags::FENCE);
        Contents::Checksum(if may_change { 0 } else { digest.finalize() })
    }

    pub(super) fn witness(&self, sender: &mut Sender, queued: &Queued) -> Witness {
        let site = Site::here();
        let run = sender.unsignalled.saturating_add(1);
        sender.unsignalled = if self.is_signalled(queued) { 0 } else { run };
        // The first signalled request shows how many the program lets pass between two.
        if sender.unsignalled == 0 && self.signalled_depth.load(Relaxed) == 0 {
            self.signalled_depth.store(self.capacity.send_wr.div_ceil(run), Relaxed);
            self.queues.send_cq.iter().for_each(|cq| self.device.audit_size(cq, &site));
        }
        Witness { site, contents: self.contents(queued), received: self.meter.wire_bytes_received.get() }
    }

    /// Looks at a request's buffers just before they are used.
    pub(super) fn audit(&self, queued: &Queued) -> Result<(), Failure> {
        let Some(Witness { site, contents, .. }) = queued.witness() else { return Ok(()) };
        match (*contents, self.contents(queued)) {
            (_, Contents::Unmapped(lkey)) => {
                let what =
                    format!("memory behind lkey {lkey} was unmapped before {} had completed", queued.words(self));
                find(Kind::RegionUnmapped, self.qpn.get().into(), what, (POSTED, site));
                return Err(Failure::Key(lkey, KeyFault::Unmapped));
            }
            (Contents::Checksum(then), Contents::Checksum(now)) if then != now => {
                let what = format!(
                    "the buffer of {} was changed before its completion: poll for that first, or use IBV_SEND_INLINE",
                    queued.words(self)
                );
                find(Kind::BufferChanged, self.qpn.get().into(), what, (POSTED, site));
            }
            _ => {}
        }
        Ok(())
    }

    /// Looks again when the wire has finished with a request. A program may take its peer's reply for proof of that, so
    /// it is blamed only if it asked for a completion and has heard nothing.
    #[inline(never)]
    pub(super) fn audit_ended(&self, queued: &Queued) {
        let has_heard_nothing = |witness: &Witness| witness.received == self.meter.wire_bytes_received.get();
        if self.is_signalled(queued) && queued.witness().is_some_and(has_heard_nothing) {
            let _ = self.audit(queued);
        }
    }

    /// A message has been refused, perhaps as the memory of its receive is gone.
    pub(super) fn audit_refusal(&self, refusal: Refusal) {
        if let Refusal::ReceiveKey(lkey, KeyFault::Unmapped) = refusal
            && let Some(site) = self.receive_queue().and_then(|queue| queue.site_of(lkey))
        {
            let what = format!("the buffer of a receive of QP {} was unmapped before its message came", self.qpn);
            find(Kind::RegionUnmapped, self.qpn.get().into(), what, (POSTED, &site));
        }
    }

    /// A post has found the send queue full.
    #[cold]
    pub(super) fn audit_full(&self, sender: &Sender) {
        if self.device.is_checked && sender.unsignalled >= self.capacity.send_wr.max(1) {
            let what = format!(
                "all {} slots of QP {} hold unsignalled requests, so none will ever be free: signal at least one in that many",
                self.capacity.send_wr, self.qpn
            );
            find(Kind::SendQueueStuck, self.qpn.get().into(), what, (POSTED, &Site::here()));
        }
    }

    fn audit_key(&self, lkey: Lkey) {
        let sender = self.sender.lock();
        let report = |request: String, site: &Site| {
            let what = format!("the region of lkey {lkey} was deregistered before {request} had completed");
            find(Kind::RegionDeregistered, lkey.0.into(), what, (POSTED, site));
        };
        for queued in &sender.backlog {
            if let (Payload::Gather(list), Some(witness)) = (queued.payload(), queued.witness())
                && list.iter().any(|sge| sge.lkey == lkey && sge.length != 0)
            {
                report(queued.words(self), &witness.site);
            }
        }
        // A receive that no message can reach any more is harmless.
        if let Some(queue) = self.receive_queue().filter(|_| sender.attributes.state.receives()) {
            self.queues.receive_cq.iter().for_each(|cq| _ = cq.drain_lanes(false));
            if let Some((id, site)) = queue.user_of(lkey) {
                report(format!("the receive (wr_id {id}) of QP {}", self.qpn), &site);
            }
        }
    }
}

impl Device {
    pub fn audit_deregistration(&self, lkey: Lkey) {
        self.qps.all().iter().for_each(|qp| qp.audit_key(lkey));
    }

    /// Only queues that have been posted to count: many programs ask for one that they never use.
    fn audit_size(&self, cq: &CompletionQueue, site: &Site) {
        let (qps, is_it) = (self.qps.all(), |its: &Option<std::sync::Arc<CompletionQueue>>| {
            its.as_deref().is_some_and(|its| std::ptr::eq(its, cq))
        });
        let senders = qps.iter().filter(|qp| is_it(&qp.queues.send_cq));
        let mut receivers: Vec<_> =
            qps.iter().filter(|qp| is_it(&qp.queues.receive_cq)).filter_map(|qp| qp.receive_queue()).collect();
        receivers.sort_by_key(|queue| queue.index);
        receivers.dedup_by_key(|queue| queue.index);
        let sends: u64 = senders.map(|qp| u64::from(qp.signalled_depth.load(Relaxed))).sum();
        let receives: u64 = receivers.iter().map(|queue| u64::from(queue.depth_in_use.load(Relaxed))).sum();
        if let Some(size) = cq.limit().filter(|&size| sends + receives > size.into()) {
            let what = format!(
                "a CQ of {size} entries serves queues that hold {sends} signalled sends and {receives} receives, \
                 so a late poll overflows it: give it {} entries",
                sends + receives
            );
            find(Kind::CqTooSmall, cq.slot as u64, what, (POSTED, site));
        }
    }

    /// A receive queue has had its first post.
    pub fn audit_receivers(&self, queue: &ReceiveQueue, site: &Site) {
        for qp in self.qps.all().iter().filter(|qp| qp.receive_queue().is_some_and(|its| std::ptr::eq(its, queue))) {
            qp.queues.receive_cq.iter().for_each(|cq| self.audit_size(cq, site));
        }
    }
}
