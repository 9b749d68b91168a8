//! How a queue pair is made and destroyed.

use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Mutex, Weak};

use shm::{number_of, slot_of};
use sys::{Lock, Part};
use verbs::limits::{Capabilities, Limits};
use verbs::opcodes::SendOps;
use verbs::{Capacity, QpOptions, QpState, Transport};
use wire::Gid;

use super::send::SendQueue;
use super::{QpTable, QueuePair};
use crate::context_state::ContextState;
use crate::cq::{CompletionQueue, CqTable};
use crate::error::{Error, NOT_ON_IWARP, Result};
use crate::events::EventSource;
use crate::link::QpInfo;
use crate::mr::{Domain, MrTable, XrcDomain};
use crate::port::Port;
use crate::registry::UseCount;
use crate::rq::{ReceiveQueue, SharedReceiveQueue};
use crate::settings::LinkKind;

/// Cards give about this much inline room to a queue pair that asks for none, and programs have come to count on it.
const LEAST_INLINE: u32 = 64;

/// What a queue pair is attached to. Its type says which it needs; the rest are ignored.
#[derive(Clone, Default)]
pub struct Queues {
    pub domain: Option<Arc<Domain>>,
    pub send_cq: Option<Arc<CompletionQueue>>,
    pub receive_cq: Option<Arc<CompletionQueue>>,
    pub srq: Option<Arc<SharedReceiveQueue>>,
    pub xrc_domain: Option<Arc<XrcDomain>>,
}

impl Queues {
    /// Keeps what the type uses, and checks that it is there.
    fn for_transport(self, transport: Transport, context: &ContextState) -> Result<Self> {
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

    pub(super) fn cqs(&self) -> impl Iterator<Item = &Arc<CompletionQueue>> {
        self.send_cq.iter().chain(&self.receive_cq)
    }

    pub(super) fn users(&self) -> impl Iterator<Item = &UseCount> {
        let domains =
            self.domain.iter().map(|domain| &domain.users).chain(self.xrc_domain.iter().map(|domain| &domain.users));
        domains.chain(self.cqs().map(|cq| &cq.users)).chain(self.srq.iter().map(|srq| &srq.users))
    }
}

/// What a queue pair gets that asks for this.
fn grant(asked: Capacity, limits: &Limits, sends: bool, receives: bool) -> Result<Capacity> {
    let mut granted = Capacity::default();
    if sends {
        Error::at_most("max_send_wr", asked.send_wr, limits.wr, "max_qp_wr")?;
        Error::at_most("max_send_sge", asked.send_sge, limits.sge, "max_sge")?;
        Error::at_most("max_inline_data", asked.inline, limits.inline, "this device's")?;
        granted = Capacity {
            send_wr: asked.send_wr,
            send_sge: asked.send_sge.max(1),
            inline: asked.inline.max(LEAST_INLINE.min(limits.inline)),
            ..granted
        };
    }
    if receives {
        Error::at_most("max_recv_wr", asked.receive_wr, limits.wr, "max_qp_wr")?;
        Error::at_most("max_recv_sge", asked.receive_sge, limits.sge, "max_sge")?;
        granted = Capacity { receive_wr: asked.receive_wr, receive_sge: asked.receive_sge.max(1), ..granted };
    }
    Ok(granted)
}

impl QpTable {
    pub fn create(
        self: &Arc<Self>,
        (context, cqs, keys): (&Arc<ContextState>, &Arc<CqTable>, &Arc<MrTable>),
        transport: Transport,
        queues: Queues,
        capacity: Capacity,
        options: QpOptions,
    ) -> Result<Arc<QueuePair>> {
        let process = &self.links.process;
        if process.settings.link == LinkKind::Iwarp && transport != Transport::Rc {
            return Err(Error::Unsupported(NOT_ON_IWARP));
        }
        let has_xrc = process.settings.limits.capabilities.contains(Capabilities::XRC);
        process.settings.require(has_xrc || transport != Transport::XrcSend, "XRC")?;
        let queues = queues.for_transport(transport, context)?;
        let receives_in = queues.domain.clone().filter(|_| queues.receive_cq.is_some() && queues.srq.is_none());
        let asked_for_inline = capacity.inline != 0;
        let (asked, limits) = (capacity, &process.settings.limits);
        let capacity = grant(asked, limits, queues.send_cq.is_some(), receives_in.is_some())?;
        if limits.is_mlx5 && queues.send_cq.is_some() {
            let most = limits.wr / verbs::mlx5::blocks_per_request(transport, options.operations, asked);
            let limit = "max_qp_wr counts blocks of 64 B, and each of these requests takes several";
            Error::at_most("max_send_wr", asked.send_wr, most, limit)?;
        }
        process.reserve_for(self.pairs.len() + 1)?;
        self.pairs.add(|slot| {
            let record = Part::find(&process.arena, |arena| arena.qp_record(slot)).ok_or(Error::NoMemory)?;
            let live = Part::find(&process.arena, |arena| arena.qp_live(slot)).ok_or(Error::NoMemory)?;
            let make = |domain: Arc<Domain>| {
                ReceiveQueue::new(
                    cqs,
                    (slot, transport != Transport::Ud),
                    &domain,
                    capacity.receive_wr,
                    capacity.receive_sge,
                )
            };
            let own_receives = receives_in.map(make).transpose()?.map(Arc::new);
            let info = |owner: Weak<QueuePair>| QpInfo {
                owner,
                process: process.clone(),
                is_delivering: false.into(),
                qpn: number_of(process.id.number(), slot),
                transport,
                capacity,
                options,
                domain: queues.domain.as_ref().map_or(0, |domain| domain.handle),
                record,
                live,
                counters: Part::new(&process.counters, |counters| &counters.per_qp[slot]),
                send_cq: queues.send_cq.clone(),
                receive_cq: queues.receive_cq.clone(),
                receives: own_receives.clone().or(queues.srq.as_ref().map(|srq| srq.queue.clone())),
                cqs: cqs.clone(),
                keys: keys.clone(),
            };
            let qp = Arc::new_cyclic(|this| {
                let info = info(this.clone());
                QueuePair {
                    qpn: info.qpn,
                    transport,
                    capacity,
                    options,
                    asked_for_inline,
                    operations: SendOps::of(transport) & process.settings.limits.operations(),
                    events: EventSource::new(&context.events),
                    context: context.clone(),
                    table: self.clone(),
                    this: this.clone(),
                    queues: queues.clone(),
                    own_receives: own_receives.clone(),
                    send_queue: Lock::new(SendQueue::new(self.links.unconnected(&info), process.ports[0].mtu())),
                    handles: Mutex::default(),
                    info,
                }
            });
            qp.register(slot);
            Ok(qp)
        })
    }
}

impl QueuePair {
    /// Makes it known to peers, to `status`, and to the objects that it uses.
    fn register(&self, slot: usize) {
        let (Self { info, queues, .. }, record, counters) = (self, &self.info.record, &self.info.process.counters);
        record.transport.store(self.transport as u8, Relaxed);
        record.set_port(Port::FIRST);
        record.takes_any_gid.store(0, Relaxed);
        record.domain.store(info.domain, Relaxed);
        record.queue.store(info.receives.as_ref().map_or(slot, |receives| receives.index) as u32, Relaxed);
        record.cq.store(info.receive_cq.as_ref().map_or(0, |cq| cq.slot as u32), Relaxed);
        record.send_cq.store(info.send_cq.as_ref().map_or(0, |cq| cq.slot as u32), Relaxed);
        record.xrc_domain.store(queues.xrc_domain.as_ref().map_or(0, |domain| domain.identity), Relaxed);
        self.info.live.retired.store(0, Relaxed);
        self.info.live.clear_signals();
        counters.at_creation[slot].set(info.counters.read());
        counters.slots.fetch_max(slot as u32 + 1, Relaxed);
        record.set_state(Some(QpState::Reset));
        queues.users().for_each(UseCount::enter);
        self.context.objects.enter();
        self.depths().for_each(|(cq, depth)| _ = cq.fed_depth.fetch_add(depth, Relaxed));
    }

    /// How many completions its own queues can leave in each of its CQs.
    fn depths(&self) -> impl Iterator<Item = (&Arc<CompletionQueue>, u64)> {
        self.queues.cqs().zip([self.capacity.send_wr, self.capacity.receive_wr].map(u64::from))
    }

    fn groups(&self) -> impl Iterator<Item = Gid> {
        self.info.process.arena.attachments().filter(|&(_, qpn)| qpn == self.qpn).map(|(group, _)| group)
    }

    pub fn destroy(&self) -> Result<()> {
        if let count @ 1.. = self.groups().count() {
            return Err(Error::InUse { what: "queue pair", count, users: "multicast attachments (ibv_detach_mcast)" });
        }
        self.context
            .is_probing
            .store(self.asked_for_inline && self.info.record.state() == Some(QpState::Reset), Relaxed);
        self.release();
        self.events.retire("ibv_destroy_qp");
        Ok(())
    }

    /// Ends it, whatever still uses it.
    pub(crate) fn release(&self) {
        self.groups().for_each(|group| _ = self.detach(group));
        let mut sq = self.send_queue.lock();
        if std::mem::replace(&mut sq.is_destroyed, true) {
            return;
        }
        self.drain(&mut sq);
        self.table.links.server.catch_up(&self.info.cqs);
        self.reset(&mut sq, None);
        drop(sq);
        self.own_receives.iter().for_each(|receives| receives.release());
        self.release_handles();
        self.depths().for_each(|(cq, depth)| _ = cq.fed_depth.fetch_sub(depth, Relaxed));
        self.table.pairs.remove(slot_of(self.qpn));
        self.context.objects.leave();
    }
}
