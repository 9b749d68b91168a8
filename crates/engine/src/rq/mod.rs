//! The owner's side of a receive queue, a queue pair's own or a shared one.

mod shared;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex};

pub use shared::{SharedReceiveQueue, SrqAttributes};
use shm::{Block, QpLive, QpRecord, QueueLive, QueueRecord, Receives};
use sys::{Lock, LockGuard, Part, Unpoisoned};
use verbs::limits::MAX_QP;
use verbs::{Completion, FlushCause, Opcode, QpState, Sge};
use wire::{Lkey, Qpn, WcStatus};

use crate::check::{Auditor, Kind, Site, find};
use crate::cq::{CompletionQueue, CqTable};
use crate::error::{Error, Result};
use crate::mr::Domain;
use crate::process::Process;
use crate::report::report;
use crate::status::Depth;

pub struct ReceiveQueue {
    cqs: Arc<CqTable>,
    pub index: usize,
    pub max_sge: u32,
    record: Part<QueueRecord>,
    live: Part<QueueLive>,
    /// Present under `--check`.
    audit: Option<Box<Audit>>,
    ring: Lock<Ring>,
}

struct Audit {
    auditor: Arc<dyn Auditor>,
    /// Where the latest receive into each region was posted.
    sites: Mutex<HashMap<Lkey, Arc<Site>>>,
    /// The queue's depth, once it has been posted to.
    depth: AtomicU32,
    /// The latest queue pair to take completions of this shared queue's receives with it, how many, and where.
    discarded: Mutex<Option<(Qpn, usize, Site)>>,
}

self_cell::self_cell! {
    struct View {
        owner: Arc<Process>,
        #[covariant]
        dependent: Receives,
    }
}

struct Ring {
    /// `None` once destroyed.
    block: Option<Block>,
    view: View,
    max_wr: u32,
    tail: u32,
    posted: u32,
    /// How many receives a reset last dropped, and how many had been posted by then.
    dropped: (u32, u32),
}

/// The queue pair whose own queue this is.
pub trait AfterPost {
    /// Flushes the receives. It is called if the queue pair's record shows the error state.
    fn after_post(&self);
}

impl ReceiveQueue {
    /// An exclusive one is a connection's own.
    pub fn new(
        cqs: &Arc<CqTable>,
        (index, is_exclusive): (usize, bool),
        domain: &Domain,
        max_wr: u32,
        max_sge: u32,
    ) -> Result<Self> {
        let record = Part::find(&cqs.process.arena, |arena| arena.queue_record(index)).ok_or(Error::NoMemory)?;
        let live = Part::find(&cqs.process.arena, |arena| arena.queue_live(index)).ok_or(Error::NoMemory)?;
        record.is_exclusive.store(is_exclusive.into(), Relaxed);
        record.is_ordered.store((!is_exclusive && index < MAX_QP).into(), Relaxed);
        record.domain.store(domain.handle, Relaxed);
        record.max_sge.store(max_sge as u8, Relaxed);
        record.xrc_domain.store(0, Relaxed);
        live.claims.limit.store(0, Relaxed);
        live.owner.missed.store(0, Relaxed);
        let ring = Lock::new(Ring::new(&cqs.process, (index, &record, &live), max_wr, max_sge)?);
        let audit = |auditor| {
            Box::new(Audit { auditor, sites: Mutex::default(), depth: AtomicU32::new(0), discarded: Mutex::default() })
        };
        Ok(Self {
            cqs: cqs.clone(),
            index,
            max_sge,
            record,
            live,
            audit: domain.table.auditor.clone().map(audit),
            ring,
        })
    }

    /// `None` if the queue is busy.
    pub fn depth(&self) -> Option<Depth> {
        let ring = self.ring.lock_briefly()?;
        Some(Depth {
            used: ring.posted.wrapping_sub(ring.view().live.owner.completed.load(Acquire)),
            size: ring.max_wr,
        })
    }

    #[cold]
    fn record_site(&self, audit: &Audit, list: &[Sge], depth: u32) {
        let site = Arc::new(Site::here());
        // No region has the default key, which stands for any.
        let keys = list.iter().map(|sge| sge.lkey).chain([Lkey::default()]);
        audit.sites.locked().extend(keys.map(|lkey| (lkey, site.clone())));
        if audit.depth.swap(depth, Relaxed) != depth {
            audit.auditor.after_first_receive(self.index, &site);
        }
        if self.live.owner.missed.swap(0, Relaxed) != 0 {
            audit.auditor.before_late_receive(self.index, &site);
        }
        if let Some((qpn, count, ended)) = audit.discarded.locked().take() {
            let what = format!(
                "the destroy or reset of QP {qpn} discarded {count} completion(s) of a shared receive queue that is still in \
                 use, so their buffers never come back: move the queue pair to ERR, wait for IBV_EVENT_QP_LAST_WQE_REACHED \
                 and poll first"
            );
            find(Kind::ReceivesLost, self.index as u64, what, &[("discarded", &ended), ("posted to again", &site)]);
        }
    }

    /// A queue pair has gone with completions of this shared queue's receives. That does no harm if the queue goes next, so
    /// under `--check` it is a later post that makes it a finding.
    pub fn note_discarded(&self, qpn: Qpn, count: usize) {
        if let Some(audit) = self.audit.as_ref().filter(|_| count != 0) {
            *audit.discarded.locked() = Some((qpn, count, Site::here()));
        }
    }

    /// Under `--check`, its depth once it has been posted to.
    pub fn depth_in_use(&self) -> u32 {
        self.audit.as_ref().map_or(0, |audit| audit.depth.load(Relaxed))
    }

    pub fn site_of(&self, lkey: Lkey) -> Option<Arc<Site>> {
        self.audit.as_ref()?.sites.locked().get(&lkey).cloned()
    }

    /// For a region that is being deregistered: the id of the newest receive that still names it, and where that was posted.
    pub fn user_of(&self, lkey: Lkey) -> Option<(u64, Arc<Site>)> {
        let (ring, site) = (self.ring.lock(), self.audit.as_ref()?.sites.locked().remove(&lkey)?);
        ring.block.as_ref()?;
        let outstanding = ring.view().outstanding(ring.tail, ring.posted);
        let user = outstanding.iter().rfind(|receive| receive.list().any(|sge| sge.lkey == lkey && sge.length != 0));
        user.map(|receive| (receive.id(), site))
    }

    pub fn max_wr(&self) -> u32 {
        self.ring.lock().max_wr
    }

    #[inline(always)]
    pub fn poster<'a>(&'a self, qp: Option<(&'a QpRecord, &'a dyn AfterPost)>) -> ReceivePoster<'a> {
        ReceivePoster { queue: self, ring: Some(self.ring.lock()), qp }
    }

    /// No fence orders this after the post, so a sender looks once more soon after it has asked to be woken.
    #[inline(always)]
    fn wake_senders(&self) {
        let awaited = &self.live.owner.awaited;
        if awaited.load(Relaxed) != 0 && awaited.swap(0, SeqCst) != 0 {
            self.cqs.process.wake_waiters();
        }
    }

    /// Gives up every outstanding receive. No initiator may be claiming, and the lanes must have been drained.
    pub fn flush(&self, to: Option<(&CompletionQueue, Qpn, FlushCause)>) {
        let mut ring = self.ring.lock();
        if ring.block.is_none() {
            return;
        }
        ring.view().record.epoch.fetch_add(1, SeqCst);
        ring.view().live.claims.head.store(ring.tail.into(), Release);
        ring.view().live.owner.due.store(ring.tail, Relaxed);
        ring.view().live.owner.missed.store(0, Relaxed);
        let outstanding = ring.view().outstanding(ring.tail, ring.posted);
        let count = outstanding.len() as u32;
        for (index, receive) in outstanding.into_iter().enumerate() {
            let id = receive.id();
            ring.view().release(&receive);
            if let Some((cq, qpn, cause)) = to {
                let flush_cause = (index == 0).then_some(cause);
                cq.push(
                    Completion { flush_cause, ..Completion::new(id, qpn, Opcode::Receive, WcStatus::Flushed) },
                    false,
                );
            }
        }
        if to.is_none() && count != 0 {
            ring.dropped = (count, ring.posted);
        }
    }

    /// How many receives a reset has dropped, if none has been posted since.
    pub fn dropped_by_reset(&self) -> u32 {
        self.ring.lock_briefly().filter(|ring| ring.dropped.1 == ring.posted).map_or(0, |ring| ring.dropped.0)
    }

    /// Flushes the receive of this shared queue that a message for a failed queue pair had begun to fill.
    pub fn flush_held(&self, qp: &QpLive, (cq, qpn): (&CompletionQueue, Qpn)) {
        let (ring, expected) = (self.ring.lock(), qp.expected());
        if let Some(position) = expected.receive(ring.view().epoch())
            && qp.expected.compare_exchange(expected.0, expected.without_receive().0, AcqRel, Relaxed).is_ok()
        {
            let (receive, id) = (ring.view().at(position), ring.view().at(position).id());
            ring.view().release(&receive);
            cq.push(Completion::new(id, qpn, Opcode::Receive, WcStatus::Flushed), false);
        }
    }

    /// Moves the outstanding receives to a new ring, those included that a dead initiator had claimed.
    pub fn rebuild(&self, max_wr: Option<u32>) -> Result<()> {
        let mut ring = self.ring.lock();
        if ring.block.is_none() {
            return Ok(());
        }
        let process = &self.cqs.process;
        let record = &*self.record;
        record.paused.store(1, SeqCst);
        process.wait_for_requests(|_| true, drop);
        self.cqs.queues.all().iter().for_each(|cq| cq.drain_lanes());
        let outcome = (|| {
            let outstanding = ring.view().outstanding(ring.tail, ring.posted);
            let (held, size) = (outstanding.len(), max_wr.unwrap_or(ring.max_wr));
            if held > size as usize {
                return Err(Error::TooSmall { held, size });
            }
            let mut fresh = Ring::new(process, (self.index, record, &self.live), size, self.max_sge)?;
            outstanding.iter().for_each(|receive| fresh.post(receive.id(), &receive.list().collect::<Vec<_>>()));
            std::mem::replace(&mut *ring, fresh).block.into_iter().for_each(|old| process.free(old));
            Ok(())
        })();
        record.epoch.fetch_add(1, SeqCst);
        record.paused.store(0, SeqCst);
        process.wake_waiters();
        outcome
    }

    pub fn rebuild_in_place(&self) {
        if let Err(error) = self.rebuild(None) {
            report("receive queue", format_args!("cannot recover a receive from a peer that died: {error}"));
        }
    }

    /// No initiator may be claiming, and the lanes must have been drained.
    pub fn release(&self) {
        let mut ring = self.ring.lock();
        if let Some(block) = ring.block.take() {
            ring.view().record.epoch.fetch_add(1, SeqCst);
            ring.view().record.ring.store(0, SeqCst);
            ring.max_wr = 0;
            self.cqs.process.free(block);
        }
    }
}

impl Ring {
    fn new(
        process: &Arc<Process>,
        (index, record, live): (usize, &QueueRecord, &QueueLive),
        max_wr: u32,
        max_sge: u32,
    ) -> Result<Self> {
        // Twice the depth leaves room for skipped positions, and keeps the slots being posted apart from those being claimed.
        let slots = (2 * max_wr).next_power_of_two();
        let block = process.allocate(Receives::bytes(slots, max_sge))?;
        live.claims.head.store(0, Relaxed);
        live.owner.completed.store(0, Relaxed);
        live.owner.due.store(0, Relaxed);
        record.mask.store(slots - 1, Relaxed);
        record.ring.store(block.offset, SeqCst);
        let view = View::new(process.clone(), |process| process.arena.receives(index).expect("allocated to fit"));
        Ok(Self { block: Some(block), view, max_wr, tail: 0, posted: 0, dropped: (0, 0) })
    }

    #[inline(always)]
    fn view(&self) -> &Receives<'_> {
        self.view.borrow_dependent()
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.posted.wrapping_sub(self.view().live.owner.completed.load(Acquire)) >= self.max_wr
    }

    #[inline(always)]
    fn post(&mut self, id: u64, list: &[Sge]) {
        self.tail = self.view().post(self.tail, id, list);
        self.posted = self.posted.wrapping_add(1);
    }
}

/// Posts a run of receives. Dropping it wakes the senders that wait for one.
pub struct ReceivePoster<'a> {
    queue: &'a ReceiveQueue,
    ring: Option<LockGuard<'a, Ring>>,
    qp: Option<(&'a QpRecord, &'a dyn AfterPost)>,
}

impl ReceivePoster<'_> {
    #[inline(always)]
    pub fn post(&mut self, id: u64, list: &[Sge]) -> Result<()> {
        Error::at_most("num_sge", list.len() as u64, self.queue.max_sge.into(), "the queue's max_recv_sge")?;
        let ring = self.ring.as_mut().expect("held until dropped");
        if ring.is_full() {
            return Err(Error::ReceiveQueueFull(ring.max_wr));
        }
        if let Some(audit) = &self.queue.audit {
            self.queue.record_site(audit, list, ring.max_wr);
        }
        ring.post(id, list);
        Ok(())
    }
}

impl Drop for ReceivePoster<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring = None;
        self.queue.wake_senders();
        self.qp.filter(|(record, _)| record.state() == Some(QpState::Err)).inspect(|(_, qp)| qp.after_post());
    }
}
