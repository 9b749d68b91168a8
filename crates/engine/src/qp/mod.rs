//! Queue pairs: how one is made, moved between states and destroyed. `send` runs its requests; `fault` fails it.

mod at_once;
mod attributes;
mod audit;
mod deferred;
mod fault;
mod send;
mod streamed;
mod transitions;
mod waiting;
mod wired;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::*};

use agent::Meter;
use sys::Lock;
use wire::{Gid, Psn, Qpn};

pub use attributes::{Attributes, Modification};
pub use send::{Poster, Queued};
pub use transitions::{QpState, Transport};

use crate::arena::{QpLive, QpRecord, number_of, process_of, slot_of};
use crate::device::Device;
use crate::limits::{MAX_INLINE, MAX_SGE, MAX_WR};
use crate::link::{Link, NOT_ON_IWARP, Wire};
use crate::receive_queue::ReceiveQueue;
use crate::status::{self, QpStatus};
use crate::{
    CompletionQueue, Context, Domain, Error, EventSource, FlushCause, LinkKind, Mask, ReceivePoster, Result,
    SharedReceiveQueue, XrcDomain,
};
use send::Sender;

/// Cards give about this much inline room to a queue pair that asks for none, and programs have come to count on it.
const LEAST_INLINE: u32 = 64;

/// `struct ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub send_wr: u32,
    pub receive_wr: u32,
    pub send_sge: u32,
    pub receive_sge: u32,
    pub inline: u32,
}

/// What a queue pair is attached to. Its type says which it needs; the rest are ignored.
#[derive(Clone, Default)]
pub struct Queues {
    pub domain: Option<Arc<Domain>>,
    pub send_cq: Option<Arc<CompletionQueue>>,
    pub receive_cq: Option<Arc<CompletionQueue>>,
    pub srq: Option<Arc<SharedReceiveQueue>>,
    pub xrc_domain: Option<Arc<XrcDomain>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct QpOptions {
    pub signal_all: bool,
    pub block_own_multicast: bool,
}

pub struct QueuePair {
    pub(crate) context: Arc<Context>,
    pub(crate) device: &'static Device,
    pub qpn: Qpn,
    pub transport: Transport,
    pub capacity: Capacity,
    pub options: QpOptions,
    pub events: EventSource,
    /// The protection domain's handle.
    pub(crate) domain: u32,
    queues: Queues,
    receives: Option<ReceiveQueue>,
    pub(crate) record: &'static QpRecord,
    live: &'static QpLive,
    /// Written under `sender`'s lock.
    pub(crate) meter: &'static Meter,
    /// Under `--check`, how many signalled requests its send queue can hold, once it has had one.
    signalled_depth: AtomicU32,
    /// Where the shortest way expects the next send to land, and how far it expects a write to land from its address.
    /// Fetching that line begins before any check, which then takes no time of its own.
    next_slot: AtomicUsize,
    write_distance: AtomicUsize,
    sender: Lock<Sender>,
    further_handles: Lock<Vec<usize>>,
}

impl Queues {
    /// Keeps what the type uses, and checks that it is there.
    fn for_transport(self, transport: Transport, context: &Context) -> Result<Self> {
        let (sends, receives) =
            (transport != Transport::XrcReceive, !matches!(transport, Transport::XrcSend | Transport::XrcReceive));
        fn keep<T>(needed: bool, given: Option<T>, name: &'static str) -> Result<Option<T>> {
            needed.then(|| given.ok_or(Error::Null(name))).transpose()
        }
        let queues = Self {
            domain: keep(sends, self.domain, "pd")?,
            send_cq: keep(sends, self.send_cq, "send_cq")?,
            receive_cq: keep(receives, self.receive_cq, "recv_cq")?,
            srq: self.srq.filter(|_| receives),
            xrc_domain: keep(!sends, self.xrc_domain, "xrcd")?,
        };
        queues.domain.iter().try_for_each(|domain| context.check_owns(&domain.context, "protection domain"))?;
        queues.cqs().try_for_each(|cq| context.check_owns(&cq.context, "completion queue"))?;
        queues.xrc_domain.iter().try_for_each(|domain| context.check_owns(&domain.context, "XRC domain"))?;
        queues.srq.iter().try_for_each(|srq| context.check_owns(&srq.domain.context, "shared receive queue"))?;
        if queues.srq.as_ref().is_some_and(|srq| srq.xrc.is_some()) {
            return Err(Error::Rule(
                "a shared receive queue of type XRC is reached by its number, not attached to a queue pair",
            ));
        }
        Ok(queues)
    }

    fn cqs(&self) -> impl Iterator<Item = &Arc<CompletionQueue>> {
        self.send_cq.iter().chain(&self.receive_cq)
    }

    fn users(&self) -> impl Iterator<Item = &crate::Users> {
        let domains =
            self.domain.iter().map(|domain| &domain.users).chain(self.xrc_domain.iter().map(|domain| &domain.users));
        domains.chain(self.cqs().map(|cq| &cq.users)).chain(self.srq.iter().map(|srq| &srq.users))
    }
}

impl Capacity {
    /// What a queue pair gets that asks for this.
    fn granted(self, sends: bool, receives: bool) -> Result<Self> {
        let mut granted = Self::default();
        if sends {
            Error::at_most("max_send_wr", self.send_wr, MAX_WR, "max_qp_wr")?;
            Error::at_most("max_send_sge", self.send_sge, MAX_SGE, "max_sge")?;
            Error::at_most("max_inline_data", self.inline, MAX_INLINE, "this device's")?;
            granted = Self {
                send_wr: self.send_wr,
                send_sge: self.send_sge.max(1),
                inline: self.inline.max(LEAST_INLINE),
                ..granted
            };
        }
        if receives {
            Error::at_most("max_recv_wr", self.receive_wr, MAX_WR, "max_qp_wr")?;
            Error::at_most("max_recv_sge", self.receive_sge, MAX_SGE, "max_sge")?;
            granted = Self { receive_wr: self.receive_wr, receive_sge: self.receive_sge.max(1), ..granted };
        }
        Ok(granted)
    }
}

impl QueuePair {
    pub fn new(
        context: &Arc<Context>,
        transport: Transport,
        queues: Queues,
        capacity: Capacity,
        options: QpOptions,
    ) -> Result<Arc<Self>> {
        if context.device.settings.link == LinkKind::Iwarp && transport != Transport::Rc {
            return Err(Error::Unsupported(NOT_ON_IWARP));
        }
        let queues = queues.for_transport(transport, context)?;
        let has_receives = queues.receive_cq.is_some() && queues.srq.is_none();
        let capacity = capacity.granted(queues.send_cq.is_some(), has_receives)?;
        let (device, domain) = (context.device, queues.domain.as_ref().map_or(0, |domain| domain.handle));
        device.qps.add(|slot| {
            let make_receives = || ReceiveQueue::new(device, slot, domain, capacity.receive_wr, capacity.receive_sge);
            let receives = has_receives.then(make_receives).transpose()?;
            let (record, live) = (&device.arena().published.qps[slot], &device.arena().live.qps[slot]);
            record.transport.store(transport as u8, Relaxed);
            record.domain.store(domain, Relaxed);
            record.queue.store(queues.srq.as_ref().map_or(slot, |srq| srq.queue.index) as u32, Relaxed);
            record.cq.store(queues.receive_cq.as_ref().map_or(0, |cq| cq.slot as u32), Relaxed);
            record.xrc_domain.store(queues.xrc_domain.as_ref().map_or(0, |domain| domain.identity), Relaxed);
            live.retired.value.store(0, Relaxed);
            live.clear_signals();
            let meter = &device.tally.meters[slot];
            device.tally.starts[slot].set(meter.read());
            device.tally.slots.fetch_max(slot as u32 + 1, Relaxed);
            record.set_state(Some(QpState::Reset));
            queues.users().for_each(crate::Users::enter);
            let (qpn, events) = (number_of(device.id.number(), slot), EventSource::new(&context.events));
            let sender = Lock::default();
            Ok(Self {
                context: context.clone(),
                device,
                qpn,
                transport,
                capacity,
                options,
                events,
                domain,
                queues,
                receives,
                record,
                live,
                meter,
                signalled_depth: AtomicU32::new(0),
                next_slot: AtomicUsize::new(0),
                write_distance: AtomicUsize::new(0),
                sender,
                further_handles: Lock::default(),
            })
        })
    }

    /// Finds an XRC receiver by its number, for a further handle on it.
    pub fn open(domain: &XrcDomain, qpn: Qpn) -> Result<Arc<Self>> {
        let device = domain.context.device;
        if process_of(qpn) != device.id.number() && device.peer(process_of(qpn)).is_some() {
            return Err(Error::Unsupported(
                "handles on another process's queue pair; its XRC domain's queues need none",
            ));
        }
        let is_it = |qp: &Arc<Self>| {
            qp.qpn == qpn && qp.queues.xrc_domain.as_ref().is_some_and(|its| its.identity == domain.identity)
        };
        device.qps.get(slot_of(qpn)).filter(is_it).ok_or(Error::invalid(
            "qp_num",
            qpn.get(),
            "an XRC receiver of that domain",
        ))
    }

    /// The queue pair then lasts until every handle is closed. Events name the oldest.
    pub fn add_handle(&self, token: usize) {
        self.further_handles.lock().push(token);
    }

    pub fn close_handle(&self, token: usize) -> Result<()> {
        let mut further = self.further_handles.lock();
        match further.iter().position(|&known| known == token) {
            Some(index) => _ = further.remove(index),
            None if further.is_empty() => {
                drop(further);
                return self.destroy();
            }
            None => {
                self.events.set_token(further.remove(0));
                drop(further);
                self.events.retire("ibv_destroy_qp");
            }
        }
        Ok(())
    }

    pub fn query(self: &Arc<Self>) -> Attributes {
        let mut sender = self.sender.lock();
        self.heed(&mut sender);
        let draining = sender.attributes.state == QpState::Sqd && sender.has_released_requests();
        Attributes { draining, receive_psn: self.expected_psn(&sender), ..sender.attributes }
    }

    /// Adds what only this process knows.
    pub(crate) fn describe(&self, status: &mut QpStatus) {
        status.receive_queue = self.receive_queue().and_then(ReceiveQueue::depth);
        let Some(mut sender) = status::briefly(&self.sender) else { return };
        status.send_queue = self
            .queues
            .send_cq
            .as_ref()
            .map(|_| status::Depth { used: self.slots_used(&sender), size: self.capacity.send_wr });
        status.waiting = sender.waiting.as_ref().map(|waiting| waiting.words(sender.attributes.peer));
        status.last_error = sender.last_error();
        let far_end =
            sender.link.roce().is_some().then(|| sender.attributes.address.attributes.destination.ip().to_string());
        status.peer_address = far_end.or(sender.link.iwarp().map(|connection| connection.made.peer.to_string()));
    }

    /// The last line that it wrote of a failure, or else why it flushes.
    pub fn last_error(self: &Arc<Self>) -> Option<String> {
        let mut sender = self.sender.lock();
        self.heed(&mut sender);
        sender.last_error()
    }

    fn receive_queue(&self) -> Option<&ReceiveQueue> {
        self.receives.as_ref().or(self.queues.srq.as_ref().map(|srq| &srq.queue))
    }

    fn expected_psn(&self, sender: &Sender) -> Psn {
        let on_the_wire =
            if let Some(Wire::Roce(connection)) = &sender.link.wire { connection.expected_psn() } else { None };
        on_the_wire.unwrap_or_else(|| self.live.expected_psn())
    }

    pub(crate) fn receive_cq(&self) -> Option<&Arc<CompletionQueue>> {
        self.queues.receive_cq.as_ref()
    }

    pub fn modify(self: &Arc<Self>, change: &Modification) -> Result<QpState> {
        let mut sender = self.sender.lock();
        self.heed(&mut sender);
        let from = sender.attributes.state;
        let to = change.target(from)?;
        if !matches!(to, QpState::Reset | QpState::Err) {
            self.context.check_works()?;
        }
        let mask = transitions::check(self.transport, from, to, change.mask)?;
        let current = Attributes { state: to, receive_psn: self.expected_psn(&sender), ..sender.attributes };
        let attributes = change.applied(mask, current)?;
        if mask.contains(Mask::AV) && sender.has_released_requests() {
            return Err(Error::Rule(
                "the path cannot change until the send queue has drained: wait for IBV_EVENT_SQ_DRAINED",
            ));
        }
        match to {
            QpState::Reset => self.reset(&mut sender, Some(QpState::Reset)),
            QpState::Err => self.enter_error(&mut sender, FlushCause::Modified),
            _ => {
                if mask.contains(Mask::AV) && sender.link.iwarp().is_none()
                    || (from, to) == (QpState::Init, QpState::Rtr)
                {
                    sender.link = Link::open(self, &attributes)?;
                }
                if mask.contains(Mask::RQ_PSN) {
                    self.live.expect(attributes.receive_psn);
                }
                sender.link.roce().into_iter().for_each(|connection| connection.follow(&attributes));
                sender.attributes = attributes;
                self.publish(&attributes);
                if from == QpState::Rts && to == QpState::Sqd {
                    sender.owes_drained_event = mask.contains(Mask::EN_SQD_ASYNC_NOTIFY) && change.notify_drained;
                }
                if to == QpState::Rts {
                    sender.release_held();
                }
                self.advance(&mut sender, waiting::Occasion::Post);
            }
        }
        drop(sender);
        if to == QpState::Rtr {
            self.device.wake_waiters();
        }
        Ok(to)
    }

    fn publish(&self, attributes: &Attributes) {
        let record = self.record;
        record.mtu.store(attributes.mtu.code() as u8, Relaxed);
        record.min_rnr_timer.store(attributes.min_rnr_timer, Relaxed);
        record.responder_resources.store(attributes.responder_resources, Relaxed);
        record.access.store(attributes.access.bits(), Relaxed);
        record.peer.store(attributes.peer.get(), Relaxed);
        record.qkey.store(attributes.qkey, Relaxed);
        record.set_state(Some(attributes.state));
    }

    /// Waits until no initiator is at work on it, and has its CQ take in what they left. Its record must turn them away.
    fn quiesce(&self, patient: bool) -> bool {
        let peer = process_of(Qpn::new(self.record.peer.load(Relaxed)));
        self.device.arena().live.marks.wait(self.device, patient, |mark| mark.queue() == slot_of(self.qpn))
            && self
                .queues
                .receive_cq
                .as_ref()
                .is_none_or(|cq| cq.wait_for_writer(peer, patient) && cq.drain_lanes(patient))
    }

    /// Forgets all requests and completions. With no state, it also ceases to exist.
    fn reset(&self, sender: &mut Sender, state: Option<QpState>) {
        self.record.set_state(state);
        sender.link.abandon(self);
        sender.reset();
        self.quiesce(true);
        self.receives.iter().for_each(|receives| receives.flush(None));
        self.queues.cqs().for_each(|cq| cq.purge(self.qpn));
        self.live.retired.value.store(0, Relaxed);
        self.live.clear_signals();
    }

    #[inline(always)]
    pub fn receive_poster(&self) -> Result<ReceivePoster<'_>> {
        match (&self.receives, self.record.state()) {
            (None, _) if self.queues.srq.is_some() => {
                Err(Error::Rule("the queue pair uses a shared receive queue: post there"))
            }
            (None, _) => Err(Error::WrongTransport { transport: self.transport, action: "take receives" }),
            (_, None | Some(QpState::Reset)) => Err(Error::NotReady { state: QpState::Reset, needed: QpState::Init }),
            (Some(receives), _) => Ok(receives.poster(Some(self))),
        }
    }

    /// Posts a receive of one buffer, if that needs no more than its slot. Otherwise nothing happens.
    #[inline(always)]
    pub fn try_receive(&self, id: u64, buffer: &crate::Sge) -> bool {
        let is_open = || !matches!(self.record.state(), None | Some(QpState::Reset | QpState::Err));
        self.receives.as_ref().is_some_and(|receives| receives.try_post(id, buffer, is_open))
    }

    /// Takes back any receive that an initiator had claimed when it died. A connection's own are flushed in time.
    pub(crate) fn recover_receives(&self) {
        let own = self.receives.as_ref().filter(|_| self.transport == Transport::Ud);
        own.or(self.queues.srq.as_ref().map(|srq| &srq.queue)).iter().for_each(|queue| queue.rebuild_in_place());
    }

    pub(crate) fn uses(&self, cq: &CompletionQueue) -> bool {
        self.queues.cqs().any(|its| std::ptr::eq(&**its, cq))
    }

    /// How many completions its own queues can leave in this CQ.
    pub(crate) fn depth_on(&self, cq: &CompletionQueue) -> u64 {
        let depths =
            [(&self.queues.send_cq, self.capacity.send_wr), (&self.queues.receive_cq, self.capacity.receive_wr)];
        depths
            .iter()
            .filter(|(its, _)| its.as_deref().is_some_and(|its| std::ptr::eq(its, cq)))
            .map(|(_, depth)| u64::from(*depth))
            .sum()
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.queues.srq.is_some()
    }

    pub fn attach(&self, group: Gid) -> Result<()> {
        if self.transport != Transport::Ud {
            return Err(Error::WrongTransport { transport: self.transport, action: "join a multicast group" });
        }
        if !group.is_multicast() {
            return Err(Error::NotMulticast(group));
        }
        self.device.groups.attach(self.device, group, self.qpn)
    }

    pub fn detach(&self, group: Gid) -> Result<()> {
        self.device.groups.detach(self.device, group, self.qpn)
    }

    pub fn destroy(&self) -> Result<()> {
        match self.device.groups.attachments_of(self.device, self.qpn).count() {
            0 => {}
            count => {
                return Err(Error::InUse {
                    what: "queue pair",
                    count,
                    users: "multicast attachments (ibv_detach_mcast)",
                });
            }
        }
        self.dismantle();
        self.events.retire("ibv_destroy_qp");
        Ok(())
    }

    pub(crate) fn dismantle(&self) {
        let mut sender = self.sender.lock();
        if std::mem::replace(&mut sender.is_destroyed, true) {
            return;
        }
        self.device
            .groups
            .attachments_of(self.device, self.qpn)
            .for_each(|attachment| attachment.qpn.store(0, Release));
        self.reset(&mut sender, None);
        drop(sender);
        self.receives.iter().for_each(ReceiveQueue::dismantle);
        self.queues.users().for_each(crate::Users::leave);
        self.device.qps.remove(slot_of(self.qpn));
    }
}
