//! Serves the requests in one ring, with the responder's own checks and plain copies.
//!
//! A request that would get no response is declined. The requester then takes it back, and finds the reason itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use arrayvec::ArrayVec;
use shm::{Receives, RecvCompletion, RingArea, Slot, process_of};
use sys::{Direction, Part, Span};
use verbs::limits::MAX_QP;
use verbs::{Access, Atomic, Completion, ImmOrInvalidate, NakReason, Remote, Transport};
use wire::{Mtu, Qpn, WcStatus};

use super::entry::{Entry, Kind, payload};
use crate::cq::{CompletionQueue, CqTable};
use crate::process::Process;
use crate::report::report;
use crate::responder::{Claimed, LocalResponder, Responder};

/// A turn ends after this many requests or bytes, so that the requester soon hears of room.
const TURN_REQUESTS: usize = 32;
const TURN_BYTES: usize = 32 << 10;
const AHEAD: u32 = 4;

pub struct Inbound {
    pub index: usize,
    area: Part<RingArea>,
    pub idle_polls: u32,
    owes_ack: bool,
    from: Qpn,
    transport: Transport,
    mtu: Mtu,
    peer: Qpn,
    /// The receive that a message in fragments is filling.
    claimed: Option<Claimed>,
    /// The responder's receive CQ, as of this version of its record.
    cq: Option<(u32, Arc<CompletionQueue>)>,
}

#[derive(Default)]
pub struct Served {
    pub requests: usize,
    pub bytes: usize,
    pub has_answers: bool,
}

enum Unserved {
    /// It may be served later, as when a receive has been posted.
    NotYet,
    Declined,
    Refused(NakReason),
}

impl From<NakReason> for Unserved {
    fn from(reason: NakReason) -> Self {
        Self::Refused(reason)
    }
}

/// The lookups that hold for one turn on an RC connection, and the completions that it has made.
struct Batch<'a> {
    responder: Responder<'a>,
    receives: Option<Receives<'a>>,
    completions: ArrayVec<Completion, TURN_REQUESTS>,
    solicited: bool,
}

impl Inbound {
    pub fn open(process: &Process, index: usize) -> Option<Self> {
        let area = Part::find(&process.arena, |arena| arena.ring(index))?;
        let requester = Some(&area.requester).filter(|requester| requester.process.load(Acquire) != 0)?;
        let (transport, mtu) =
            (Transport::from_number(requester.transport.load(Relaxed))?, Mtu::from_code(requester.mtu.load(Relaxed))?);
        let [from, peer] = [&requester.qpn, &requester.peer].map(|qpn| Qpn::new(qpn.load(Relaxed)));
        Some(Self { index, area, idle_polls: 0, owes_ack: false, from, transport, mtu, peer, claimed: None, cq: None })
    }

    pub fn is_closed(&self) -> bool {
        self.area.requester.is_closed.load(Acquire) != 0
    }

    /// Stops looking at an idle ring, or frees a closed one after serving what is left in it. Returns whether it did.
    pub fn retire(&mut self, cqs: &CqTable) -> bool {
        self.idle_polls = 0;
        if !self.is_closed() {
            let is_idle = self.claimed.is_none() && !self.area.ring.has_request();
            self.area.requester.is_active.store((!is_idle).into(), Relaxed);
            return is_idle;
        }
        _ = (0..shm::RING_SLOTS).take_while(|_| self.serve(cqs, false, &mut Served::default())).count();
        self.end_claim(cqs, WcStatus::RemoteAbort);
        sys::release_pages(std::slice::from_ref(&*self.area));
        cqs.process.arena.live.rings_in_use.remove(self.index);
        true
    }

    pub fn abandon(&mut self, cqs: &CqTable, qpn: Qpn) {
        if self.peer == qpn {
            self.cq = None;
            self.end_claim(cqs, WcStatus::Flushed);
        }
    }

    fn end_claim(&mut self, cqs: &CqTable, status: WcStatus) {
        LocalResponder::new(cqs, Responder::new(&cqs.process.own, self.peer), 0, &mut self.claimed)
            .fail_receive(status);
    }

    #[inline(always)]
    pub fn announce(&mut self) {
        if std::mem::take(&mut self.owes_ack) {
            self.area.ring.announce();
        }
    }

    /// Takes one turn. Returns whether it served anything.
    ///
    /// The ACK for a lone message waits for the next poll if it `may_delay_ack`, as the program's reply would otherwise wait
    /// for that cache line.
    #[inline(always)]
    pub fn serve(&mut self, cqs: &CqTable, may_delay_ack: bool, served: &mut Served) -> bool {
        if self.area.ring.has_request() {
            self.idle_polls = 0;
            self.take_turn(cqs, may_delay_ack, served)
        } else {
            self.idle_polls += 1;
            false
        }
    }

    #[inline(never)]
    fn take_turn(&mut self, cqs: &CqTable, may_delay_ack: bool, served: &mut Served) -> bool {
        let (process, Self { area, claimed, cq, from, transport, mtu, peer, .. }) = (&*cqs.process, &mut *self);
        let Some(mut turn) = area.ring.try_serve() else { return false };
        let (hazard, link) = (
            process.own_hazard(turn.position()),
            Connection { cqs, from: *from, transport: *transport, mtu: *mtu, peer: *peer },
        );
        let (mut batch, mut requests, mut bytes, mut is_awaited, mut is_declined) =
            (link.batch(cq), 0, 0, false, false);
        let flush = |batch: &mut Option<Batch<'_>>| {
            if let (Some(batch), Some((_, cq))) = (batch, &*cq) {
                cq.push_all(&batch.completions, std::mem::take(&mut batch.solicited));
                batch.completions.clear();
            }
        };
        while requests < TURN_REQUESTS
            && bytes < TURN_BYTES
            && let Some(slot) = turn.next()
        {
            if requests != 0 {
                sys::prefetch(area.ring.slot(turn.position().wrapping_add(AHEAD)));
            }
            let entry = Entry::read(slot);
            let bytes_in_ring = payload(area, slot, entry.data.map(|data| data.start), entry.length);
            let is_quick = batch
                .as_mut()
                .zip(bytes_in_ring)
                .and_then(|(batch, bytes)| batch.try_serve(&link, &entry, bytes))
                .is_some();
            if !is_quick {
                flush(&mut batch);
                match bytes_in_ring.map_or(Err(Unserved::Declined), |bytes| link.serve(&entry, (slot, bytes), claimed))
                {
                    Ok(()) => {}
                    Err(_) if entry.is_droppable => {}
                    Err(unserved) => {
                        is_declined = !matches!(unserved, Unserved::NotYet);
                        break;
                    }
                }
            }
            turn.advance();
            (requests, bytes, is_awaited) =
                (requests + 1, bytes + entry.length as usize, is_awaited || entry.kind != Kind::Send);
            served.has_answers |= entry.kind.is_answered();
        }
        flush(&mut batch);
        drop((batch, hazard));
        if is_declined {
            turn.decline()
        } else {
            drop(turn)
        }
        (served.requests, served.bytes, self.owes_ack) =
            (served.requests + requests, served.bytes + bytes, requests != 0 || is_declined);
        if !may_delay_ack || requests != 1 || bytes >= TURN_BYTES / 2 || is_awaited || is_declined {
            self.announce();
        }
        let wants_waking = &self.area.requester.wants_waking;
        if (requests != 0 || is_declined) && wants_waking.load(Relaxed) != 0 && wants_waking.swap(0, SeqCst) != 0 {
            self.announce();
            process.wake_waiters();
        }
        requests != 0
    }
}

/// Who a ring's requests are from and for.
struct Connection<'a> {
    cqs: &'a CqTable,
    from: Qpn,
    transport: Transport,
    mtu: Mtu,
    peer: Qpn,
}

impl<'a> Connection<'a> {
    /// `None` unless this is an RC connection that is in order.
    #[inline(always)]
    fn batch(&self, cq: &mut Option<(u32, Arc<CompletionQueue>)>) -> Option<Batch<'a>> {
        let process = &self.cqs.process;
        let responder = Responder::new(&process.own, self.peer);
        if self.transport != Transport::Rc || process.node.is_some() || responder.record.mtu() != self.mtu {
            return None;
        }
        responder.note_request(responder.admit(Transport::Rc).ok()?);
        if cq.as_ref().is_none_or(|&(version, _)| version != responder.version) {
            *cq = Some((responder.version, self.cqs.queues.get(responder.cq())?));
        }
        let receives = process.arena.open_receives(responder.queue());
        Some(Batch { responder, receives, completions: ArrayVec::new(), solicited: false })
    }

    #[inline(never)]
    fn serve(
        &self,
        entry: &Entry,
        (slot, bytes): (&Slot, Span<'_>),
        claimed: &mut Option<Claimed>,
    ) -> Result<(), Unserved> {
        let (process, is_datagram, (offset, total)) =
            (&self.cqs.process, self.transport == Transport::Ud, entry.place());
        let qpn = entry.data.filter(|_| is_datagram).map_or(self.peer, |data| data.qpn);
        // Only on XRC can the queue pair be another process's.
        let is_own = process_of(qpn) == process.id.number();
        let other = (!is_own && self.transport == Transport::XrcSend).then(|| process.peer(process_of(qpn))).flatten();
        let responder =
            Responder::new(if is_own { &process.own } else { other.as_ref().ok_or(Unserved::Declined)? }, qpn);
        let state = responder.admit(self.transport).map_err(|_| Unserved::Declined)?;
        if self.transport.is_reliable() && responder.check_sequence(self.from, entry.psn).is_err()
            || is_datagram && responder.record.qkey.load(Relaxed) != entry.selector
        {
            return Err(Unserved::Declined);
        } else if !is_datagram {
            responder.note_request(state);
        }
        let mut local = LocalResponder::new(self.cqs, responder, entry.selector, claimed);
        let checked = if is_datagram { Ok(()) } else { responder.check_mtu(self.mtu, total).map_err(Unserved::from) };
        match checked.and_then(|()| self.execute(entry, (slot, bytes), &mut local)) {
            Ok(()) if offset.wrapping_add(entry.length) == total && !is_datagram => {
                responder.live.expect(entry.psn.plus(self.mtu.packets(total)))
            }
            Err(Unserved::Refused(reason)) => {
                local.fail_receive(WcStatus::LocalAccess);
                if self.transport.is_reliable() || reason.receive_status().is_some() {
                    responder.refuse(self.from, reason);
                }
                if self.transport.is_reliable() {
                    return Err(Unserved::Declined);
                }
                let Self { transport, from, .. } = self;
                report(
                    "dropped",
                    format_args!("a message from {transport} QP {from} was lost: QP {qpn} refused it: {reason}"),
                );
            }
            outcome => return outcome,
        }
        Ok(())
    }

    fn execute(
        &self,
        entry: &Entry,
        (slot, bytes): (&Slot, Span<'_>),
        local: &mut LocalResponder<'_>,
    ) -> Result<(), Unserved> {
        let (offset, total) = entry.place();
        let part = Remote { address: entry.remote.address.wrapping_add(offset.into()), ..entry.remote };
        let [first, second] = [0, 1].map(|index| slot.payload[index].load(Relaxed));
        let (needs, atomic) = match entry.kind {
            Kind::Send => (Access::empty(), None),
            Kind::Write | Kind::AtomicWrite => (Access::REMOTE_WRITE, None),
            Kind::Read => (Access::REMOTE_READ, None),
            Kind::FetchAdd => (Access::REMOTE_ATOMIC, Some(Atomic::FetchAdd(first))),
            Kind::CompareSwap => (Access::REMOTE_ATOMIC, Some(Atomic::CompareSwap { compare: first, swap: second })),
        };
        if atomic.is_some() || entry.kind == Kind::AtomicWrite {
            let old = local.try_update(part, needs, |old| atomic.map_or(first, |atomic| atomic.apply(old)))?;
            slot.payload[0].store(old.ok_or(Unserved::NotYet)?, Relaxed);
            return Ok(());
        } else if entry.kind != Kind::Send && offset == 0 {
            local.open(part, total, needs)?;
        }
        let takes_receive = entry.kind == Kind::Send || entry.extra != ImmOrInvalidate::None;
        if takes_receive && offset == 0 {
            local.claim()?.then_some(()).ok_or(Unserved::NotYet)?;
            if entry.kind == Kind::Send && entry.length != total {
                local.check_room(total)?;
            }
        }
        match entry.kind {
            Kind::Send => local.place(offset, bytes)?,
            Kind::Write => local.copy(part, needs, Direction::ToPeer, bytes)?,
            _ => local.copy(part, needs, Direction::FromPeer, bytes)?,
        }
        if takes_receive && offset.wrapping_add(entry.length) == total {
            let (data, plain) =
                (entry.data.unwrap_or_default(), RecvCompletion::new(local.responder.qpn, self.from, total));
            let received = RecvCompletion {
                flags: data.routing,
                service_level: data.service_level,
                is_write: entry.kind == Kind::Write,
                ..plain
            };
            local.finish(received, entry.extra, entry.solicited)?;
        }
        Ok(())
    }
}

impl Batch<'_> {
    /// Serves a whole send, write or read of ordinary memory. At anything else it changes nothing.
    #[inline(always)]
    fn try_serve(&mut self, link: &Connection<'_>, entry: &Entry, bytes: Span<'_>) -> Option<()> {
        let (process, responder, length) = (&*link.cqs.process, &self.responder, entry.length);
        if entry.place() != (0, length) || responder.check_sequence(link.from, entry.psn).is_err() {
            return None;
        }
        match (entry.kind, entry.extra) {
            (Kind::Send, ImmOrInvalidate::None | ImmOrInvalidate::Immediate(_)) => {
                let receives = self.receives.as_ref()?;
                let receive = receives.peek_once()?;
                let buffer = process.plain_buffer(receives, &receive, length)?;
                if responder.queue() < MAX_QP {
                    receives.claim_alone(&receive);
                } else if !responder.claim(receives, &receive) {
                    return None;
                }
                buffer.fill(bytes);
                let (extra, flags) = entry.extra.in_completion();
                let received = RecvCompletion { extra, flags, ..RecvCompletion::new(responder.qpn, link.from, length) };
                self.completions.push(received.completion(receive.id()));
                self.solicited |= entry.solicited;
                receives.release(&receive, true);
            }
            (Kind::Write | Kind::Read, ImmOrInvalidate::None) => {
                let is_write = entry.kind == Kind::Write;
                let range = responder
                    .open(entry.remote, length, if is_write { Access::REMOTE_WRITE } else { Access::REMOTE_READ })
                    .ok()??;
                let memory = range.own_span()?;
                if is_write { sys::copy(&[bytes], &[memory]) } else { bytes.fill(memory) }
            }
            _ => return None,
        }
        responder.live.expect(entry.psn.plus(link.mtu.packets(length)));
        Some(())
    }
}
