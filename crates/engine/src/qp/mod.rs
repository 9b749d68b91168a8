//! Queue pairs: their states, the send queue, retries and flushing. Each holds one [`Link`], which moves its requests.

mod create;
mod errors;
mod handles;
mod migration;
mod post;
mod retry;
mod send;
mod state;

use std::sync::{Arc, Mutex, Weak};

pub use create::Queues;
pub use post::Poster;
use send::SendQueue;
use shm::slot_of;
use sys::Lock;
use verbs::{Capacity, QpOptions, QpState, Transport};
use wire::{Gid, Qpn};

use crate::context_state::ContextState;
use crate::cq::{CompletionQueue, Producers};
use crate::error::{Error, Result};
use crate::events::EventSource;
use crate::link::{Link, Links, Locked, Owner, Owners, QpInfo, Trigger};
use crate::mr::AddressHandle;
use crate::registry::{Quota, Registry};
use crate::rq::{ReceivePoster, ReceiveQueue};
use crate::status::{Depth, QpStatus};

/// The queue pairs of one device.
pub struct QpTable {
    pub pairs: Arc<Registry<QueuePair>>,
    pub links: Arc<Links>,
    /// Those with work that the progress thread must see through.
    timed: Lock<Vec<Arc<QueuePair>>>,
    responder_resources: Quota,
}

pub struct QueuePair {
    pub qpn: Qpn,
    pub transport: Transport,
    pub capacity: Capacity,
    pub options: QpOptions,
    asked_for_inline: bool,
    operations: verbs::opcodes::SendOps,
    pub events: EventSource,
    pub(crate) context: Arc<ContextState>,
    info: QpInfo,
    table: Arc<QpTable>,
    this: Weak<Self>,
    queues: Queues,
    /// Absent if it uses a shared queue, or takes no receives.
    own_receives: Option<Arc<ReceiveQueue>>,
    send_queue: Lock<SendQueue>,
    handles: Mutex<handles::Handles>,
}

impl QpTable {
    pub fn new(pairs: Arc<Registry<QueuePair>>, links: Arc<Links>) -> Self {
        let most = links.process.settings.limits.all_responder_resources as usize;
        let responder_resources =
            Quota::new("responder resources (max_res_rd_atom), which max_dest_rd_atomic takes", most);
        Self { pairs, links, timed: Lock::default(), responder_resources }
    }
}

impl Registry<QueuePair> {
    pub fn by_number(&self, qpn: Qpn) -> Option<Arc<QueuePair>> {
        self.get(slot_of(qpn)).filter(|qp| qp.qpn == qpn)
    }
}

impl Owners for Registry<QueuePair> {
    fn find(&self, qpn: Qpn) -> Option<Arc<dyn Owner>> {
        Some(self.by_number(qpn)?)
    }

    fn list(&self) -> Vec<Arc<dyn Owner>> {
        self.all().into_iter().map(|qp| qp as _).collect()
    }
}

impl Producers for Registry<QueuePair> {
    fn handle_signals(&self, qpn: Qpn) {
        self.by_number(qpn).inspect(|qp| qp.handle_signals());
    }
}

impl Owner for QueuePair {
    fn info(&self) -> &QpInfo {
        &self.info
    }

    fn with_link(&self, action: &mut dyn FnMut(&mut Link, &mut Locked<'_>)) {
        let sq = &mut *self.send_queue.lock();
        let (link, mut locked) = sq.split(&self.info);
        action(link, &mut locked);
        self.advance(sq, Trigger::Link);
    }

    fn try_advance(&self, is_idle: bool) -> bool {
        let Some(mut sq) = self.send_queue.try_lock() else { return false };
        self.advance(&mut sq, Trigger::Link);
        if is_idle {
            sq.backlog.shrink();
        }
        true
    }
}

impl QueuePair {
    /// Adds what only this process knows.
    pub(crate) fn describe(&self, status: &mut QpStatus) {
        status.receive_queue = self.info.receives.as_ref().and_then(|receives| receives.depth());
        status.receives_dropped = self.own_receives.as_ref().map_or(0, |receives| receives.dropped_by_reset());
        let Some(mut sq) = self.send_queue.lock_briefly() else { return };
        let depth = Depth { used: self.slots_used(&sq), size: self.capacity.send_wr };
        status.send_queue = self.info.send_cq.is_some().then_some(depth);
        let blocked = sq.waiting.as_ref().and_then(|waiting| waiting.describe(sq.attributes.peer));
        let held = (sq.held != 0).then(|| "it was posted in SQD, and the queue pair is not back in RTS".to_owned());
        let (link, locked) = sq.split(&self.info);
        status.waiting = link.describe_wait(&locked).or(blocked).or(held);
        (status.last_error, status.peer_address) = (sq.last_error(), sq.link.peer_address());
    }

    #[inline(always)]
    pub fn receive_poster(&self) -> Result<ReceivePoster<'_>> {
        match (&self.own_receives, self.info.record.state()) {
            (None, _) if self.has_srq() => Err(Error::Rule("the queue pair uses a shared receive queue: post there")),
            (None, _) => Err(Error::WrongTransport { transport: self.transport, action: "take receives" }),
            // The specification and rdma-core's tests refuse a receive in RESET, but the driver of a ConnectX does not look.
            (_, state @ (None | Some(QpState::Reset))) if state.is_none() || !self.limits().is_mlx5 => {
                Err(Error::NotReady { state: QpState::Reset, needed: QpState::Init })
            }
            (Some(receives), _) => Ok(receives.poster(Some((&self.info.record, self)))),
        }
    }

    /// Takes back any receive that an initiator had claimed when it died. A connection's own are flushed in time.
    pub(crate) fn recover_receives(&self) {
        if self.transport == Transport::Ud || self.has_srq() {
            self.info.receives.iter().for_each(|queue| queue.rebuild_in_place());
        }
    }

    pub(crate) fn uses(&self, cq: &CompletionQueue) -> bool {
        self.queues.cqs().any(|its| std::ptr::eq(&**its, cq))
    }

    pub(crate) fn port(&self) -> u8 {
        self.info.record.port()
    }

    /// Lets requests reach it at the address of another of the host's ports.
    pub(crate) fn take_any_gid(&self) {
        self.info.record.takes_any_gid.store(1, std::sync::atomic::Ordering::SeqCst);
    }

    /// Refuses an address handle of another device.
    #[inline]
    pub fn check_owns(&self, handle: &AddressHandle) -> Result<()> {
        self.context.check_same_device(&handle.domain.context, "address handle")
    }

    pub fn limits(&self) -> &verbs::limits::Limits {
        &self.info.process.settings.limits
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.queues.srq.is_some()
    }

    pub fn attach(&self, group: Gid) -> Result<()> {
        if self.transport != Transport::Ud {
            return Err(Error::WrongTransport { transport: self.transport, action: "join a multicast group" });
        } else if !group.is_multicast() {
            return Err(Error::NotMulticast(group));
        }
        self.table.links.attach(group, self.qpn)
    }

    pub fn detach(&self, group: Gid) -> Result<()> {
        self.table.links.detach(group, self.qpn)
    }
}
