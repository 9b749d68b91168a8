//! Serves the requests in one ring, with the responder's own checks and plain copies.
//!
//! A request that would get no response is declined. The requester then takes it back, and finds the reason itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use shm::{Receives, RecvCompletion, RingArea, Slot, Turn, process_of, slot_of};
use sys::{Direction, Part, Span};
use verbs::limits::MAX_QP;
use verbs::{Access, Atomic, ImmOrInvalidate, NakReason, Remote, Transport};
use wire::{Mtu, Qpn, WcStatus};

use super::entry::{Entry, FETCHED_WHILE_IDLE, Kind, payload};
use crate::cq::{CompletionQueue, CqTable, Producer};
use crate::process::Process;
use crate::report::report;
use crate::responder::{Claimed, LocalResponder, Responder};

/// A turn ends after this many requests or bytes, so that the requester soon hears of room.
const TURN_REQUESTS: usize = 32;
const TURN_BYTES: usize = 32 << 10;
/// How much payload is fetched at the start of a turn.
const FETCHED_IN_TURN: u32 = 4 << 10;

pub struct Inbound {
    pub index: usize,
    area: Part<RingArea>,
    pub idle_polls: u32,
    owes_ack: bool,
    /// The last turn found several requests.
    is_stream: bool,
    /// How much payload the last lone request had outside its slot.
    last_length: u32,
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

/// The lookups that hold for one turn on an RC connection.
struct Batch<'a> {
    responder: Responder<'a>,
    receives: Option<Receives<'a>>,
    cq: &'a CompletionQueue,
    /// Present from the first send on, with a count of the receives that have been filled.
    completing: Option<(Producer<'a>, u32)>,
}

impl Inbound {
    pub fn open(process: &Process, index: usize) -> Option<Self> {
        let area = Part::find(&process.arena, |arena| arena.ring(index))?;
        let requester = Some(&area.requester).filter(|requester| requester.process.load(Acquire) != 0)?;
        let (transport, mtu) =
            (Transport::from_number(requester.transport.load(Relaxed))?, Mtu::from_code(requester.mtu.load(Relaxed))?);
        let [from, peer] = [&requester.qpn, &requester.peer].map(|qpn| Qpn::new(qpn.load(Relaxed)));
        Some(Self {
            index,
            area,
            idle_polls: 0,
            owes_ack: false,
            is_stream: false,
            last_length: 0,
            from,
            transport,
            mtu,
            peer,
            claimed: None,
            cq: None,
        })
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
        self.area.data.prefetch(0, self.last_length as usize, false);
        if self.area.ring.has_request() {
            self.is_stream |= std::mem::take(&mut self.idle_polls) == 0;
            self.prepare_reply(&cqs.process);
            self.take_turn(cqs, may_delay_ack, served)
        } else {
            self.idle_polls += 1;
            false
        }
    }

    /// The peer spins on the slot that a reply would fill. Taking its cache line away lasts about as long as the turn and
    /// the program's own work, so it begins now.
    #[inline(always)]
    fn prepare_reply(&self, process: &Process) {
        let slot = &process.arena.live.qps[slot_of(self.peer)].own.reply_slot;
        if let address @ 1.. = slot.load(Relaxed) {
            sys::prefetch_address_for_write(address as usize);
            slot.store(0, Relaxed);
        }
    }

    #[inline(never)]
    fn take_turn(&mut self, cqs: &CqTable, may_delay_ack: bool, served: &mut Served) -> bool {
        let (process, Self { area, claimed, cq, from, transport, mtu, peer, is_stream, last_length, .. }) =
            (&*cqs.process, &mut *self);
        let Some(mut turn) = area.ring.try_serve() else { return false };
        // Touching a slot that is not filled yet takes it away from the requester, so only those known to wait are fetched.
        let waiting = if *is_stream { turn.waiting() } else { 1 };
        let mut most = (waiting as usize).min(TURN_REQUESTS);
        (1..most as u32).for_each(|step| sys::prefetch(area.ring.slot(turn.position().wrapping_add(step))));
        *is_stream = waiting > 1;
        let (hazard, link) = (
            process.own_hazard(turn.position()),
            Connection { cqs, from: *from, transport: *transport, mtu: *mtu, peer: *peer },
        );
        let (mut batch, mut requests, mut bytes, mut is_awaited, mut is_declined) =
            (link.batch(cq), 0, 0, false, false);
        while requests < most
            && bytes < TURN_BYTES
            && let Some(slot) = turn.next()
        {
            let entry = Entry::read(slot);
            if requests == 0 {
                *last_length = entry
                    .data
                    .filter(|_| most == 1 && entry.length <= FETCHED_WHILE_IDLE && !entry.kind.is_answered())
                    .map_or(0, |_| entry.length);
                let ahead = entry.length.next_multiple_of(64).saturating_mul(most as u32).min(FETCHED_IN_TURN);
                entry.data.inspect(|data| area.data.prefetch(data.start as usize, ahead as usize, false));
            }
            let (offset, total) = entry.place();
            most = (most + usize::from(offset.wrapping_add(entry.length) != total)).min(TURN_REQUESTS);
            let bytes_in_ring = payload(area, slot, entry.data.map(|data| data.start), entry.length);
            let is_quick = batch
                .as_mut()
                .zip(bytes_in_ring)
                .and_then(|(batch, bytes)| batch.try_serve(&link, &entry, bytes))
                .is_some();
            if !is_quick {
                batch.iter_mut().for_each(Batch::flush);
                match bytes_in_ring
                    .map_or(Err(Unserved::Declined), |bytes| link.serve(&entry, (&turn, slot, bytes), claimed))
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
        batch.iter_mut().for_each(Batch::flush);
        let live = batch.map(|batch| batch.responder.live);
        drop(hazard);
        if is_declined {
            turn.decline()
        } else {
            drop(turn)
        }
        live.inspect(|live| live.own.ack_to_send.store(live.ack(), Release));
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
    fn batch(&self, cq: &'a mut Option<(u32, Arc<CompletionQueue>)>) -> Option<Batch<'a>> {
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
        Some(Batch { responder, receives, cq: &cq.as_ref()?.1, completing: None })
    }

    #[inline(never)]
    fn serve(
        &self,
        entry: &Entry,
        (turn, slot, bytes): (&Turn<'_>, &Slot, Span<'_>),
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
        match checked.and_then(|()| self.execute(entry, (turn, slot, bytes), &mut local)) {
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
        (turn, slot, bytes): (&Turn<'_>, &Slot, Span<'_>),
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
            let opened = local.open(part, total, needs).map(drop);
            if let (Err(reason), ImmOrInvalidate::Immediate(_)) = (opened, entry.extra) {
                // Before the completion, so that the program finds the queue pair failed when it sees that.
                if self.transport.is_reliable() {
                    local.responder.refuse(self.from, reason);
                }
                local.refuse_immediate(reason, total);
            }
            opened?;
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
            local.finish(received, entry.extra, entry.solicited, || turn.note_placed())?;
        }
        Ok(())
    }
}

impl Batch<'_> {
    /// Shows the program the completions so far.
    #[inline(always)]
    fn flush(&mut self) {
        if let (Some((producer, count)), Some(receives)) = (self.completing.take(), &self.receives) {
            receives.count_released(count);
            producer.finish();
        }
    }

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
                let (producer, count) = match &mut self.completing {
                    Some(begun) => begun,
                    none => none.insert((self.cq.producer(true), 0)),
                };
                producer.push(received.completion(receive.id()), entry.solicited);
                receives.release_uncounted(&receive);
                *count += 1;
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
        if entry.selector != 0 {
            responder.live.own.ack_received.store(entry.selector, Release);
        }
        Some(())
    }
}
