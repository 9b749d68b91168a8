//! Runs a queue pair whose peer is across a network: requests overlap, and end when packets say so.

use std::sync::Arc;
use std::time::Instant;

use wire::{Psn, WcStatus};

use super::send::Sender;
use super::{QpState, QueuePair, Transport};
use crate::arena::{Mark, Signals};
use crate::link::roce::{Discard, Endpoint, Incoming, Trouble, receive_datagram};
use crate::link::{Halt, Wire};
use crate::memory::Gather;
use crate::{Operation, Refusal};

impl QueuePair {
    /// Keeps this process's regions and receive queues in being while packets are read or written.
    pub(super) fn mark_own(&self) -> Mark<'_> {
        self.device.mark_own(0)
    }

    /// Hands new requests to the connection, sends what may go, and completes what has ended.
    pub(super) fn drive(self: &Arc<Self>, sender: &mut Sender, may_keep_ack: bool, now: Instant) {
        loop {
            self.take_completions(sender);
            self.submit(sender);
            let Some(connection) = sender.link.roce() else { return };
            let mark = self.mark_own();
            let outcome = connection.transmit(self, &sender.backlog, may_keep_ack, now);
            drop(mark);
            if outcome == Ok(true) && !std::mem::replace(&mut connection.owes_ack, true) {
                connection.endpoint.remember_ack(self);
            }
            if let Some(deadline) = connection.deadline() {
                connection
                    .endpoint
                    .call_at(deadline, (!std::mem::replace(&mut connection.is_timed, true)).then_some(self));
            }
            if let Err(refusal) = outcome {
                self.refuse(sender, refusal);
            }
            // Sending can fail a request.
            if !self.take_completions(sender) {
                break;
            }
        }
        self.note_if_drained(sender);
    }

    pub(super) fn drive_after_post(self: &Arc<Self>, sender: &mut Sender) {
        if let Some(Wire::Iwarp(connection)) = &sender.link.wire {
            let watch = connection.as_ref().map(|connection| &connection.endpoint.watch);
            self.drive_stream(sender);
            return watch.into_iter().for_each(|watch| watch.note_activity());
        }
        let (now, Some(connection)) = (Instant::now(), sender.link.roce()) else { return };
        let watch = &connection.endpoint.watch;
        connection.note_post(now);
        self.drive(sender, false, now);
        watch.note_activity();
    }

    /// A request that fails here, or that works on this side alone, waits until all before it have ended.
    /// Returns whether any request was handed over.
    pub(super) fn submit(self: &Arc<Self>, sender: &mut Sender) -> bool {
        let mut any = false;
        loop {
            let released = sender.released();
            let next = sender.link.wire.as_ref().map(Wire::submitted).filter(|&next| next < released);
            let planned = next.filter(|&next| sender.backlog[next].plan.is_some());
            let Some(clearance) = planned.map_or(Some(Ok(())), |next| self.clearance(sender, next)) else { return any };
            let Some(wire) = sender.link.wire.as_mut().filter(|wire| wire.submitted() < released) else {
                return any;
            };
            let (ahead, attributes) = (wire.submitted(), &mut sender.attributes);
            let queued = &sender.backlog[ahead];
            let outcome = if let Err(failure) = clearance {
                Err(failure)
            } else if matches!(queued.request.operation, Operation::Bind(_) | Operation::Invalidate(_)) {
                if ahead != 0 {
                    return any;
                }
                self.execute_here(&queued.request.operation).map(|()| Some(0))
            } else {
                let (_mark, mut local) = (self.mark_own(), Gather::default());
                local
                    .of_request(self, &queued.request.operation, queued.payload())
                    .and_then(|()| Ok(wire.submit(self, attributes, queued, local.length)?.then_some(local.length)))
            };
            match outcome {
                Ok(None) => any = true,
                Ok(Some(length)) => self.end_first(sender, WcStatus::Success, length),
                Err(_) if ahead != 0 => return any,
                Err(failure) => {
                    self.halt(sender, Halt::Fail(failure), super::waiting::Occasion::Post);
                    return any;
                }
            }
        }
    }

    /// Returns whether any request ended.
    pub(super) fn take_completions(self: &Arc<Self>, sender: &mut Sender) -> bool {
        let mut any = false;
        while let Some(wire) = &mut sender.link.wire {
            let (mtu, submitted) = (sender.attributes.mtu, sender.backlog.iter().take(wire.submitted()));
            let first_psn = || {
                Psn::new(submitted.fold(sender.attributes.send_psn.get(), |psn, queued| {
                    psn.wrapping_sub(mtu.packets(queued.length() as u32))
                }))
            };
            match wire.poll_completion(first_psn) {
                None => break,
                Some(Ok(())) => {
                    if sender.backlog[0].plan.is_some() {
                        self.audit_ended(&sender.backlog[0]);
                    }
                    self.end_first(sender, WcStatus::Success, sender.backlog[0].length() as u32);
                }
                Some(Err(None)) => self.end_first(sender, WcStatus::Flushed, 0),
                Some(Err(Some(failure))) => self.fail_first(sender, failure),
            }
            any = true;
        }
        any
    }

    fn refuse(self: &Arc<Self>, sender: &mut Sender, refusal: Refusal) {
        self.device.arena().refuse(self.qpn, sender.attributes.peer, refusal);
        self.heed(sender);
    }

    /// Takes packets that are all for this queue pair, and answers them together.
    pub(crate) fn handle_packets<'a>(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        first: &Incoming<'a>,
        rest: impl Iterator<Item = Incoming<'a>>,
    ) {
        let (sender, now) = (&mut *self.sender.lock(), Instant::now());
        let mut mark = None;
        let mut handle = |incoming: &Incoming<'_>| {
            let state = sender.attributes.state;
            self.meter.wire_bytes_received.add(incoming.packet.payload.len() as u64);
            mark.get_or_insert_with(|| self.mark_own());
            let outcome = match sender.link.roce() {
                Some(connection) => connection.handle(self, &sender.backlog, incoming, state == QpState::Err, now),
                None if !state.receives() => Err(Trouble::Dropped(Discard::NotReady(state))),
                None if self.transport == Transport::Ud => receive_datagram(self, sender.attributes.qkey, incoming),
                None => Err(Trouble::Dropped(Discard::NotOnTheWire)),
            };
            match outcome {
                Ok(()) if state == QpState::Rtr && self.transport != Transport::Ud && !sender.is_established => {
                    self.device.arena().signal_qp(self.qpn, Signals::ESTABLISHED);
                }
                Ok(()) => {}
                Err(Trouble::Dropped(reason)) => endpoint.discard(incoming.from, Some(self.qpn), reason),
                Err(Trouble::Refused(refusal)) => {
                    mark = None;
                    // A requester on this host reads the reason when the NAK comes. Answers to earlier requests go
                    // before that, and before the queue pair's failure.
                    self.device.arena().refuse(self.qpn, sender.attributes.peer, refusal);
                    self.drive(sender, false, now);
                    self.heed(sender);
                }
            }
        };
        handle(first);
        rest.for_each(|incoming| handle(&incoming));
        drop(mark);
        self.drive(sender, endpoint.watch.program_polls(), now);
    }

    /// Returns whether it has a timer running still.
    pub(crate) fn handle_wire_timer(self: &Arc<Self>, now: Instant) -> bool {
        let sender = &mut *self.sender.lock();
        let Some(connection) = sender.link.roce().filter(|connection| connection.is_timed) else {
            return false;
        };
        match connection.deadline() {
            None => connection.is_timed = false,
            Some(deadline) if deadline > now => connection.endpoint.call_at(deadline, None),
            Some(_) => {
                connection.handle_timeout(now);
                self.drive(sender, false, now);
            }
        }
        let Some(connection) = sender.link.roce() else { return false };
        connection.is_timed &= connection.deadline().is_some();
        connection.is_timed
    }

    pub(crate) fn send_kept_ack(self: &Arc<Self>) {
        let sender = &mut *self.sender.lock();
        if let Some(connection) = sender.link.roce() {
            connection.owes_ack = false;
            self.drive(sender, false, Instant::now());
        }
    }
}
