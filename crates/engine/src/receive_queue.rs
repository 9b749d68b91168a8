//! The owner's side of a receive queue, a queue pair's own or a shared one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::*};

use sys::{Lock, LockGuard};
use wire::{Lkey, Qpn, WcStatus};

use crate::arena::{Block, Receives};
use crate::check::Site;
use crate::device::Device;
use crate::status::Depth;
use crate::{Completion, CompletionQueue, Error, FlushCause, Opcode, QueuePair, Result, Sge};

type Sites = Lock<HashMap<Lkey, Arc<Site>>>;

pub struct ReceiveQueue {
    device: &'static Device,
    pub index: usize,
    pub max_sge: u32,
    /// Under `--check`, where the latest receive into each region was posted.
    sites: Option<Box<Sites>>,
    /// Under `--check`, its depth once it has been posted to.
    pub depth_in_use: AtomicU32,
    ring: Lock<Ring>,
}

struct Ring {
    /// `None` once destroyed.
    block: Option<Block>,
    view: Receives<'static>,
    max_wr: u32,
    tail: u32,
    posted: u32,
}

impl ReceiveQueue {
    pub fn new(device: &'static Device, index: usize, domain: u32, max_wr: u32, max_sge: u32) -> Result<Self> {
        let (record, live) = (&device.arena().published.queues[index], &device.arena().live.queues[index]);
        record.domain.store(domain, Relaxed);
        record.max_sge.store(max_sge as u8, Relaxed);
        record.xrc_domain.store(0, Relaxed);
        live.claims.limit.store(0, Relaxed);
        let ring = Ring::new(device, index, max_wr, max_sge)?;
        let (sites, depth_in_use) = (device.is_checked.then(Box::default), AtomicU32::new(0));
        Ok(Self { device, index, max_sge, sites, depth_in_use, ring: Lock::new(ring) })
    }

    /// `None` if the queue is busy.
    pub fn depth(&self) -> Option<Depth> {
        let ring = crate::status::briefly(&self.ring)?;
        Some(Depth { used: ring.posted.wrapping_sub(ring.view.live.owner.completed.load(Acquire)), size: ring.max_wr })
    }

    #[cold]
    fn witness(&self, list: &[Sge], depth: u32) {
        let site = Arc::new(Site::here());
        // No region has the default key, which stands for any.
        let keys = || list.iter().map(|sge| sge.lkey).chain([Lkey::default()]);
        self.sites.iter().for_each(|sites| sites.lock().extend(keys().map(|lkey| (lkey, site.clone()))));
        if self.depth_in_use.swap(depth, Relaxed) != depth {
            self.device.audit_receivers(self, &site);
        }
    }

    pub fn site_of(&self, lkey: Lkey) -> Option<Arc<Site>> {
        self.sites.as_ref()?.lock().get(&lkey).cloned()
    }

    /// For a region that is being deregistered: the id of the newest receive that still names it, and where that was posted.
    pub fn user_of(&self, lkey: Lkey) -> Option<(u64, Arc<Site>)> {
        let (ring, site) = (self.ring.lock(), self.sites.as_ref()?.lock().remove(&lkey)?);
        ring.block.as_ref()?;
        let outstanding = ring.view.outstanding(ring.tail, ring.posted);
        let user = outstanding.iter().rfind(|receive| receive.list().any(|sge| sge.lkey == lkey && sge.length != 0));
        user.map(|receive| (receive.id(), site))
    }

    pub fn max_wr(&self) -> u32 {
        self.ring.lock().max_wr
    }

    /// `qp` is the queue pair whose own queue this is.
    #[inline(always)]
    pub fn poster<'a>(&'a self, qp: Option<&'a QueuePair>) -> ReceivePoster<'a> {
        ReceivePoster { queue: self, ring: Some(self.ring.lock()), qp }
    }

    /// Posts a receive of one buffer if nothing is in the way, and otherwise does nothing.
    #[inline(always)]
    pub fn try_post(&self, id: u64, buffer: &Sge, is_open: impl FnOnce() -> bool) -> bool {
        let Some(mut ring) = self.ring.try_lock() else { return false };
        let owner = &ring.view.live.owner;
        if ring.is_full() || ring.view.is_busy(ring.tail) || !is_open() || self.sites.is_some() {
            return false;
        }
        ring.tail = ring.view.post_in_free_slot(ring.tail, id, std::slice::from_ref(buffer));
        ring.posted = ring.posted.wrapping_add(1);
        drop(ring);
        self.wake_senders(&owner.awaited);
        true
    }

    /// No fence orders this after the post, so a sender looks once more soon after it has asked to be woken.
    #[inline(always)]
    fn wake_senders(&self, awaited: &AtomicU32) {
        if awaited.load(Relaxed) != 0 && awaited.swap(0, SeqCst) != 0 {
            self.device.wake_waiters();
        }
    }

    /// Gives up every outstanding receive. No initiator may be claiming, and the lanes must have been drained.
    pub fn flush(&self, to: Option<(&CompletionQueue, Qpn, FlushCause)>) {
        let ring = self.ring.lock();
        if ring.block.is_none() {
            return;
        }
        ring.view.live.claims.head.store(ring.tail, Release);
        for (index, receive) in ring.view.outstanding(ring.tail, ring.posted).iter().enumerate() {
            let id = receive.id();
            ring.view.release(receive, true);
            if let Some((cq, qpn, cause)) = to {
                let flush_cause = (index == 0).then_some(cause);
                cq.push(
                    Completion { flush_cause, ..Completion::new(id, qpn, Opcode::Receive, WcStatus::Flushed) },
                    false,
                );
            }
        }
    }

    /// Moves the outstanding receives to a new ring, those included that a dead initiator had claimed.
    pub fn rebuild(&self, max_wr: Option<u32>) -> Result<()> {
        let mut ring = self.ring.lock();
        if ring.block.is_none() {
            return Ok(());
        }
        let (device, record) = (self.device, ring.view.record);
        record.paused.store(1, SeqCst);
        record.version.fetch_add(1, SeqCst);
        device.arena().live.marks.wait(device, true, |_| true);
        device.cqs.all().iter().for_each(|cq| _ = cq.drain_lanes(true));
        let outcome = (|| {
            let outstanding = ring.view.outstanding(ring.tail, ring.posted);
            let (held, size) = (outstanding.len(), max_wr.unwrap_or(ring.max_wr));
            if held > size as usize {
                return Err(Error::TooSmall { held, size });
            }
            let mut fresh = Ring::new(device, self.index, size, self.max_sge)?;
            outstanding.iter().for_each(|receive| fresh.post(receive.id(), &receive.list().collect::<Vec<_>>()));
            std::mem::replace(&mut *ring, fresh).block.into_iter().for_each(|old| device.free(old));
            Ok(())
        })();
        record.version.fetch_add(1, SeqCst);
        record.paused.store(0, SeqCst);
        device.wake_waiters();
        outcome
    }

    pub fn rebuild_in_place(&self) {
        if let Err(error) = self.rebuild(None) {
            crate::report("receive queue", format_args!("cannot recover a receive from a peer that died: {error}"));
        }
    }

    /// No initiator may be claiming, and the lanes must have been drained.
    pub fn dismantle(&self) {
        let mut ring = self.ring.lock();
        if let Some(block) = ring.block.take() {
            ring.view.record.ring.store(0, SeqCst);
            ring.max_wr = 0;
            self.device.free(block);
        }
    }
}

impl Ring {
    fn new(device: &'static Device, index: usize, max_wr: u32, max_sge: u32) -> Result<Self> {
        // Twice the depth leaves room for skipped positions, and keeps the slots being posted apart from those being claimed.
        let slots = (2 * max_wr).next_power_of_two();
        let block = device.allocate(Receives::bytes(slots, max_sge))?;
        let (record, live) = (&device.arena().published.queues[index], &device.arena().live.queues[index]);
        live.claims.head.store(0, Relaxed);
        live.owner.completed.store(0, Relaxed);
        record.mask.store(slots - 1, Relaxed);
        record.ring.store(block.offset, SeqCst);
        let view = device.arena().receives(index).expect("allocated to fit");
        Ok(Self { block: Some(block), view, max_wr, tail: 0, posted: 0 })
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.posted.wrapping_sub(self.view.live.owner.completed.load(Acquire)) >= self.max_wr
    }

    #[inline(always)]
    fn post(&mut self, id: u64, list: &[Sge]) {
        self.tail = self.view.post(self.tail, id, list);
        self.posted = self.posted.wrapping_add(1);
    }
}

/// Posts a run of receives. Dropping it wakes the senders that wait for one.
pub struct ReceivePoster<'a> {
    queue: &'a ReceiveQueue,
    ring: Option<LockGuard<'a, Ring>>,
    qp: Option<&'a QueuePair>,
}

impl ReceivePoster<'_> {
    #[inline(always)]
    pub fn post(&mut self, id: u64, list: &[Sge]) -> Result<()> {
        Error::at_most("num_sge", list.len() as u64, self.queue.max_sge.into(), "the queue's max_recv_sge")?;
        let ring = self.ring.as_mut().expect("held until dropped");
        if ring.is_full() {
            return Err(Error::ReceiveQueueFull(ring.max_wr));
        }
        if self.queue.sites.is_some() {
            self.queue.witness(list, ring.max_wr);
        }
        ring.post(id, list);
        Ok(())
    }
}

impl Drop for ReceivePoster<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(ring) = self.ring.take() else { return };
        let awaited = &ring.view.live.owner.awaited;
        let must_flush = self.qp.filter(|qp| qp.is_failed());
        drop(ring);
        self.queue.wake_senders(awaited);
        if let Some(qp) = must_flush {
            qp.flush_late_receives();
        }
    }
}
