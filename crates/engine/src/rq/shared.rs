//! Shared receive queues, for queue pairs of one process or, with XRC, for any sender to a domain.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::*};

use shm::{Hazard, number_of};
use verbs::limits::{Capabilities, MAX_QP};
use wire::AsyncEventType;

use super::{ReceivePoster, ReceiveQueue};
use crate::cq::{CompletionQueue, CqTable};
use crate::error::{Error, Result};
use crate::events::EventSource;
use crate::mr::{Domain, XrcDomain};
use crate::registry::{Registry, UseCount};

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
    pub(crate) queue: Arc<ReceiveQueue>,
    pub(crate) users: UseCount,
    pub events: EventSource,
    registry: Arc<Registry<Self>>,
}

fn check_depth(domain: &Domain, max_wr: u32) -> Result<()> {
    if max_wr == 0 {
        Err(Error::invalid("max_wr", 0, "at least 1"))
    } else {
        Error::at_most("max_wr", max_wr, domain.table.process.settings.limits.srq_wr, "max_srq_wr")
    }
}

impl SharedReceiveQueue {
    pub(crate) fn new(
        registry: &Arc<Registry<Self>>,
        cqs: &Arc<CqTable>,
        domain: &Arc<Domain>,
        max_wr: u32,
        max_sge: u32,
        xrc: Option<(Arc<XrcDomain>, Arc<CompletionQueue>)>,
    ) -> Result<Arc<Self>> {
        cqs.process.settings.require(cqs.process.settings.limits.srq != 0, "shared receive queues")?;
        check_depth(domain, max_wr)?;
        Error::at_most("max_sge", max_sge, domain.table.process.settings.limits.srq_sge, "max_srq_sge")?;
        let context = &domain.context;
        if let Some((xrc_domain, cq)) = &xrc {
            context.check_owns(&xrc_domain.context, "XRC domain")?;
            context.check_owns(&cq.context, "completion queue")?;
        }
        registry.add(|slot| {
            let queue = Arc::new(ReceiveQueue::new(cqs, (MAX_QP + slot, false), domain, max_wr, max_sge.max(1))?);
            domain.users.enter();
            if let Some((xrc_domain, cq)) = &xrc {
                xrc_domain.users.enter();
                cq.users.enter();
                let record = &queue.record;
                record.cq.store(cq.slot as u32, Relaxed);
                record.xrc_domain.store(xrc_domain.identity, SeqCst);
            }
            Ok(Arc::new(Self {
                domain: domain.clone(),
                xrc,
                queue,
                users: UseCount::default(),
                events: EventSource::new(&context.events),
                registry: registry.clone(),
            }))
        })
    }

    /// The number by which XRC senders name it.
    pub fn number(&self) -> Result<u32> {
        let number = number_of(self.domain.table.process.id.number(), self.queue.index - MAX_QP);
        self.xrc
            .as_ref()
            .map(|_| number.get())
            .ok_or(Error::Rule("only a shared receive queue of type XRC has a number"))
    }

    #[inline]
    pub fn poster(&self) -> ReceivePoster<'_> {
        self.queue.poster(None)
    }

    fn limit(&self) -> &AtomicU32 {
        &self.queue.live.claims.limit
    }

    pub fn query(&self) -> SrqAttributes {
        SrqAttributes { max_wr: self.queue.max_wr(), max_sge: self.queue.max_sge, limit: self.limit().load(Relaxed) }
    }

    /// A limit raises one event, when a message leaves fewer receives than that.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        let settings = &self.domain.table.process.settings;
        if max_wr.is_some() && !settings.limits.capabilities.contains(Capabilities::SRQ_RESIZE) {
            return Err(settings.blame_card(Error::LacksOperation("resize a shared receive queue")));
        }
        max_wr.map_or(Ok(()), |max_wr| check_depth(&self.domain, max_wr))?;
        let depth = max_wr.unwrap_or_else(|| self.queue.max_wr());
        Error::at_most("srq_limit", limit.unwrap_or_else(|| self.limit().load(Relaxed)), depth, "the queue's max_wr")?;
        if max_wr.is_some() {
            self.queue.rebuild(max_wr)?;
        }
        limit.into_iter().for_each(|limit| self.limit().store(limit, SeqCst));
        Ok(())
    }

    pub(crate) fn handle_signals(&self) {
        self.events.raise(AsyncEventType::SrqLimitReached);
    }

    pub fn destroy(&self) -> Result<()> {
        self.users.check_none("shared receive queue", "queue pairs")?;
        self.release();
        self.events.retire("ibv_destroy_srq");
        Ok(())
    }

    pub(crate) fn release(&self) {
        let (process, index) = (&*self.domain.table.process, self.queue.index);
        if let Some((xrc_domain, cq)) = &self.xrc {
            self.queue.record.xrc_domain.store(0, SeqCst);
            process.stop_requests(true, |hazard| [index, Hazard::NO_QUEUE].contains(&hazard.queue()));
            cq.drain_lanes();
            xrc_domain.users.leave();
            cq.users.leave();
        }
        self.queue.release();
        self.domain.users.leave();
        process.arena.live.signalled_srqs.remove(index - MAX_QP);
        self.registry.remove(index - MAX_QP);
    }
}
