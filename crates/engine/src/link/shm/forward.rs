//! Delivers XRC messages that came over the wire to a shared receive queue of another process.
//!
//! The packets reach the process of the receiving queue pair, which then does what a requester on this host would. A message is
//! collected first and delivered whole, so that no receive of the other process stays claimed while packets are awaited.
//! No more is collected than the next receive has room for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shm::{Hazard, KeyScope, process_of};
use sys::Backoff;
use verbs::limits::MAX_MESSAGE;
use verbs::{ImmOrInvalidate, NakReason, Operation, Remote};
use wire::{Qpn, Rkey};

use super::direct::Direct;
use crate::link::{Attempt, QpInfo};
use crate::process::{Gather, MemoryFault, Peer};
use crate::responder::{Message, Request, Responder, Unserved, srq_index};

/// How long a message waits for the other process to make room for its completion, before the sender gets an RNR NAK.
const PATIENCE: Duration = Duration::from_millis(200);

/// What a connection keeps from one packet to the next.
#[derive(Default)]
pub struct Forwarding {
    host: Option<Arc<Peer>>,
    collected: Collected,
}

#[derive(Default)]
struct Collected {
    bytes: Vec<u8>,
    /// Of the receive that the message is likely to get.
    room: u32,
}

/// Keeps the queue and the regions of the other process from being freed while it lives.
pub struct Forwarder<'a> {
    qp: &'a QpInfo,
    pub host: &'a Peer,
    srq: u32,
    collected: &'a mut Collected,
    hazard: Option<Hazard<'a>>,
}

impl Forwarding {
    /// `None` unless the number is of another process that lives.
    #[inline(never)]
    pub fn to<'a>(&'a mut self, qp: &'a QpInfo, srq: u32) -> Option<Forwarder<'a>> {
        let number = Some(process_of(Qpn::new(srq))).filter(|&number| number != qp.process.id.number())?;
        if self.host.as_ref().is_none_or(|host| host.id.number() != number || !host.is_alive()) {
            self.host = qp.process.peer(number);
        }
        let host = self.host.as_deref()?;
        let mut forwarder = Forwarder { qp, host, srq, collected: &mut self.collected, hazard: None };
        forwarder.renew_hazard();
        if qp.responder().with_srq(srq, Some(host)).is_ok() {
            host.shares_xrc_domain.store(true, Relaxed);
        }
        Some(forwarder)
    }
}

impl Forwarder<'_> {
    fn renew_hazard(&mut self) {
        let (hazards, mut backoff) = (&self.host.arena.live.hazards, Backoff::default());
        self.hazard = None;
        while self.hazard.is_none() && self.host.is_alive() {
            self.hazard = hazards.enter(
                self.qp.process.id,
                srq_index(self.srq),
                KeyScope::ANY_KEY,
                self.qp.process.next_serial(),
            );
            self.hazard.is_none().then(|| backoff.wait());
        }
    }

    /// Of the queue's next receive. One of any size is taken to be there while the queue is rebuilt.
    fn room(&self, responder: &Responder<'_>) -> Option<u32> {
        self.host.arena.open_receives(responder.queue()).map_or(Some(MAX_MESSAGE), |receives| {
            Some(receives.peek()?.list().map(|sge| sge.length).fold(0, u32::saturating_add).min(MAX_MESSAGE))
        })
    }

    /// Returns whether a message that begins now may expect a receive.
    pub fn begin(&mut self, responder: &Responder<'_>) -> bool {
        self.room(responder).map(|room| self.collected.room = room).is_some()
    }

    pub fn collect(&mut self, source: Qpn, offset: u32, bytes: &[u8]) -> Result<(), NakReason> {
        let length = offset.saturating_add(bytes.len() as u32);
        if length > self.collected.room {
            // Another sender may have taken that receive, and the next may be longer.
            let responder = self.qp.responder().with_srq(self.srq, Some(self.host))?;
            let room = self.room(&responder).unwrap_or(0).max(self.collected.room);
            if length > room {
                let refusal = NakReason::TooLong { length, room };
                return self.execute(Message::new(source, length), Some(refusal)).and(Err(refusal));
            }
            self.collected.room = room;
        }
        self.collected.bytes.truncate(offset as usize);
        if self.collected.bytes.try_reserve(bytes.len()).is_err() {
            return Err(NakReason::PacketLength { length: bytes.len() as u32, mtu: self.qp.responder().record.mtu() });
        }
        self.collected.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// Completes a receive with what was collected or, for a write, with its length. False if there is none to be had.
    pub fn deliver(&mut self, message: Message) -> Result<bool, NakReason> {
        let delivered = self.execute(message, None);
        if delivered != Ok(false) {
            // One long message must not keep its memory for the life of the connection.
            self.collected.bytes.clear();
            self.collected.bytes.shrink_to(64 << 10);
        }
        delivered
    }

    fn execute(&mut self, message: Message, refusal: Option<NakReason>) -> Result<bool, NakReason> {
        let (qp, since, mut backoff) = (self.qp, Instant::now(), Backoff::default());
        // A write's bytes are in place, so what is left of it is its end.
        let (operation, offset) = match message.extra {
            ImmOrInvalidate::Immediate(data) if message.is_write => {
                (Operation::Write(Remote { address: 0, rkey: Rkey(0) }, Some(data)), message.length)
            }
            extra => (Operation::Send(extra), 0),
        };
        let request = Request { operation: &operation, message, word: 0, next_psn: None };
        loop {
            let responder = qp.responder().with_srq(self.srq, Some(self.host).filter(|host| host.is_alive()))?;
            let bytes = self.collected.bytes.get(..(message.length - offset) as usize).unwrap_or_default();
            let local = Gather::inline(bytes);
            let unmapped = &mut None;
            let mut direct = Direct::new((qp, &responder), &local, Attempt::ONLY, unmapped);
            direct.refusal = refusal;
            let outcome = direct.run(&request, offset);
            drop(local);
            match outcome {
                Ok(_) => break,
                Err(Unserved::Refused(reason)) => return Err(reason),
                Err(Unserved::Memory(MemoryFault::Denied)) => return Err(NakReason::OutOfReach),
                Err(Unserved::Busy | Unserved::Memory(_)) if since.elapsed() < PATIENCE => {}
                Err(_) => return Ok(false),
            }
            // The other process may be waiting for the hazard.
            self.hazard = None;
            backoff.wait();
            self.renew_hazard();
        }
        self.host.arena.live.poller.ring_if_asleep();
        Ok(true)
    }
}
