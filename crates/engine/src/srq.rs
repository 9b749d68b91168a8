//! Shared receive queues, for queue pairs of one process or, with XRC, for any sender to a domain.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use wire::AsyncEventType;

use crate::arena::{Mark, number_of};
use crate::limits::{MAX_QP, MAX_SGE, MAX_WR};
use crate::receive_queue::ReceiveQueue;
use crate::{CompletionQueue, Domain, Error, EventSource, ReceivePoster, Result, Users, XrcDomain};

/// `struct ibv_srq_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqAttributes {
    pub max_wr: u32,
    pub max_sge: u32,
    pub limit: u32,
}

pub struct SharedReceiveQueue {
    pub(crate) domain: Arc<Domain>,
    pub(crate) xrc: Option<(Arc<XrcDomain>, Arc<CompletionQueue>)>,
    pub(crate) queue: ReceiveQueue,
    pub(crate) users: Users,
    pub events: EventSource,
}

fn check_depth(max_wr: u32) -> Result<()> {
    if max_wr == 0 {
        Err(Error::invalid("max_wr", 0, "at least 1"))
    } else {
        Error::at_most("max_wr", max_wr, MAX_WR, "max_srq_wr")
    }
}

impl SharedReceiveQueue {
    pub fn new(
        domain: &Arc<Domain>,
        max_wr: u32,
        max_sge: u32,
        xrc: Option<(Arc<XrcDomain>, Arc<CompletionQueue>)>,
    ) -> Result<Arc<Self>> {
        check_depth(max_wr)?;
        Error::at_most("max_sge", max_sge, MAX_SGE, "max_srq_sge")?;
        let (context, device) = (&domain.context, domain.context.device);
        if let Some((xrc_domain, cq)) = &xrc {
            context.check_owns(&xrc_domain.context, "XRC domain")?;
            context.check_owns(&cq.context, "completion queue")?;
        }
        device.srqs.add(|slot| {
            let queue = ReceiveQueue::new(device, MAX_QP + slot, domain.handle, max_wr, max_sge.max(1))?;
            domain.users.enter();
            if let Some((xrc_domain, cq)) = &xrc {
                xrc_domain.users.enter();
                cq.users.enter();
                let record = &device.arena().published.queues[queue.index];
                record.cq.store(cq.slot as u32, Relaxed);
                record.xrc_domain.store(xrc_domain.identity, SeqCst);
            }
            Ok(Self {
                domain: domain.clone(),
                xrc,
                queue,
                users: Users::default(),
                events: EventSource::new(&context.events),
            })
        })
    }

    /// The number by which XRC senders name it.
    pub fn number(&self) -> Result<u32> {
        let number = number_of(self.domain.context.device.id.number(), self.queue.index - MAX_QP);
        self.xrc
            .as_ref()
            .map(|_| number.get())
            .ok_or(Error::Rule("only a shared receive queue of type XRC has a number"))
    }

    #[inline]
    pub fn poster(&self) -> ReceivePoster<'_> {
        self.queue.poster(None)
    }

    fn limit(&self) -> &std::sync::atomic::AtomicU32 {
        &self.domain.context.device.arena().live.queues[self.queue.index].claims.limit
    }

    pub fn query(&self) -> SrqAttributes {
        SrqAttributes { max_wr: self.queue.max_wr(), max_sge: self.queue.max_sge, limit: self.limit().load(Relaxed) }
    }

    /// A limit raises one event, when a message leaves fewer receives than that.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        max_wr.map_or(Ok(()), check_depth)?;
        let depth = max_wr.unwrap_or_else(|| self.queue.max_wr());
        Error::at_most("srq_limit", limit.unwrap_or_else(|| self.limit().load(Relaxed)), depth, "the queue's max_wr")?;
        if max_wr.is_some() {
            self.queue.rebuild(max_wr)?;
        }
        limit.into_iter().for_each(|limit| self.limit().store(limit, SeqCst));
        Ok(())
    }

    pub(crate) fn heed_signals(&self) {
        self.events.raise(AsyncEventType::SrqLimitReached);
    }

    pub fn destroy(&self) -> Result<()> {
        self.users.check_none("shared receive queue", "queue pairs")?;
        self.dismantle();
        self.events.retire("ibv_destroy_srq");
        Ok(())
    }

    pub(crate) fn dismantle(&self) {
        let (device, index) = (self.domain.context.device, self.queue.index);
        if let Some((xrc_domain, cq)) = &self.xrc {
            device.arena().published.queues[index].xrc_domain.store(0, SeqCst);
            device.arena().live.marks.wait(device, true, |mark| [index, Mark::NO_QUEUE].contains(&mark.queue()));
            cq.drain_lanes(true);
            xrc_domain.users.leave();
            cq.users.leave();
        }
        self.queue.dismantle();
        self.domain.users.leave();
        device.arena().live.signalled_srqs.remove(index - MAX_QP);
        device.srqs.remove(index - MAX_QP);
    }
}
