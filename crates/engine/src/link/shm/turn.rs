//! The target executes a request of a ring, with plain copies. Every store that another could see is revocable, so that the
//! requester can take over if this thread is stopped.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::*};

use shm::{Claimant, Held, ProcessId, Receive, Receives, RecvCompletion, RingArea, Slot, number_of, process_of};
use sys::{Direction, Revocable, Span};
use verbs::{Access, Operation, Transport};
use wire::Qpn;

use super::entry::{ANSWER, Entry, Flags, operand};
use super::take_back::pending_mark;
use crate::cq::{CompletionQueue, Producer};
use crate::process::{MemoryFault, Peer, Process, Ranges};
use crate::registry::Slots;
use crate::report::report;
use crate::responder::{Claim, Fragment, Memory, Message, Request, Responder, Site, Unserved, execute};

pub struct Serving<'a> {
    process: &'a Process,
    cqs: &'a Slots<CompletionQueue>,
    area: &'a RingArea,
    index: usize,
    requester: ProcessId,
    stores: Revocable<'a>,
    /// Its queue is locked from before a request takes effect, so no later completion can pass that request's.
    producer: Option<(usize, Producer<'a>)>,
    /// The arena's file, once it has been needed.
    file: Option<BorrowedFd<'a>>,
    /// The present request: its position, and the store that counts it as served.
    position: u32,
    placed: (&'a AtomicU64, u64),
    /// It counts as served already, and the requester will not touch it again.
    is_committed: bool,
}

impl<'a> Serving<'a> {
    #[inline(always)]
    pub fn new(
        (process, cqs): (&'a Process, &'a Slots<CompletionQueue>),
        (area, index, requester): (&'a RingArea, usize, ProcessId),
        turn: &shm::Turn<'a>,
    ) -> Self {
        let (stores, position, placed) = (Revocable::new(&area.requester.is_revoked), turn.position(), turn.placed());
        Self {
            process,
            cqs,
            area,
            index,
            requester,
            stores,
            producer: None,
            file: None,
            position,
            placed,
            is_committed: false,
        }
    }

    /// Shows the program the completions so far.
    #[inline(always)]
    pub fn finish(&mut self) {
        if let Some((_, producer)) = self.producer.take() {
            producer.finish();
        }
    }

    /// Serves the turn's next request. One that would get no response is left to the requester, which finds the reason.
    #[inline(never)]
    pub fn serve(&mut self, turn: &shm::Turn<'a>, slot: &'a Slot) -> Result<(), Unserved> {
        let (entry, bytes) = Entry::read(self.area, slot).ok_or(Unserved::Busy)?;
        let (process, from, data) = (self.process, number_of(self.requester.number(), entry.from), &entry.data);
        (self.position, self.placed) = (turn.position(), turn.placed());
        let other;
        let (is_xrc, is_datagram) = (entry.transport == Transport::XrcSend, entry.transport == Transport::Ud);
        let (owner, qpn) = if is_xrc {
            other = process.peer(process_of(data.responder)).ok_or(Unserved::Busy)?;
            (&other, data.responder)
        } else {
            (&process.own, number_of(process.id.number(), entry.to))
        };
        let mut responder = Responder::new(owner, qpn).ok_or(Unserved::Busy)?;
        let state = responder.admit(entry.transport)?;
        if entry.transport.is_reliable() {
            responder.check_sequence(from, entry.psn)?;
        } else if is_datagram && responder.record.qkey.load(Relaxed) != data.selector {
            return Err(Unserved::Busy);
        }
        if !is_datagram {
            responder.note_request(state);
        }
        if is_xrc {
            responder = responder.with_srq(data.selector, Some(&process.own)).map_err(|_| Unserved::Busy)?;
        }
        let message = Message {
            solicited: entry.flags.contains(Flags::SOLICITED),
            routing: data.routing,
            service_level: data.service_level,
            ..Message::of(&entry.operation, from, data.total)
        };
        let word = if let Operation::AtomicWrite(_) = entry.operation { operand(bytes, 0) } else { 0 };
        let next_psn = (!is_datagram).then(|| entry.psn.plus(responder.record.mtu().packets(data.total)));
        let request = Request { operation: &entry.operation, message, word, next_psn };
        match execute(self, &responder, &request, Fragment::of(&bytes, data.offset)) {
            Ok(_) => {
                self.is_committed = false;
                Ok(())
            }
            Err(unserved) => self.fail(entry.transport, (from, qpn), owner, unserved),
        }
    }

    #[cold]
    fn fail(
        &mut self,
        transport: Transport,
        (from, qpn): (Qpn, Qpn),
        owner: &Peer,
        unserved: Unserved,
    ) -> Result<(), Unserved> {
        let was_committed = std::mem::take(&mut self.is_committed);
        match unserved {
            Unserved::Refused(reason) if transport.is_reliable() => owner.arena.refuse(qpn, from, reason),
            Unserved::Refused(reason) => {
                report(
                    "dropped",
                    format_args!("a message from {transport} QP {from} was lost: QP {qpn} refused it: {reason}"),
                );
                return Ok(());
            }
            _ if was_committed => return Ok(()),
            _ => {}
        }
        Err(unserved)
    }

    fn slot(&self) -> &'a Slot {
        self.area.ring.slot(self.position)
    }

    /// Memory that may fault is filled by reading the ring's file into it, which pins no page.
    #[inline(never)]
    fn fill_by_kernel(&mut self, ranges: &Ranges<'_>, bytes: Span<'_>) -> Result<(), Unserved> {
        let arena = &self.process.arena;
        self.file = self.file.or_else(|| Some(arena.file()?.as_fd()));
        let mut offset =
            arena.ring_offset(self.index) + bytes.address().wrapping_sub(std::ptr::from_ref(self.area).addr());
        for span in ranges.own_spans() {
            match self.stores().read_file(self.file.ok_or(Unserved::Busy)?, offset as u64, span)? {
                Ok(()) => offset += span.len(),
                Err(rustix::io::Errno::FAULT) => return Err(Unserved::Memory(MemoryFault::Unmapped)),
                Err(_) => return Err(Unserved::Busy),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn stores(&self) -> Revocable<'a> {
        if self.is_committed { self.stores.irrevocably() } else { self.stores }
    }
}

impl Memory for Serving<'_> {
    #[inline(always)]
    fn copy(&mut self, ranges: &mut Ranges<'_>, direction: Direction, bytes: &[Span<'_>]) -> Result<(), Unserved> {
        match (direction, bytes) {
            // A ring that has been revoked is never used again, so a late answer does no harm.
            (Direction::FromPeer, _) => ranges.transfer(self.process, direction, bytes).map_err(Unserved::Memory),
            // Nobody else can reach such memory, so nobody could have finished this request or passed it meanwhile.
            _ if ranges.kind.intersects(Access::STAGED) => {
                ranges.transfer(self.process, direction, bytes).map_err(Unserved::Memory)
            }
            (_, &[bytes]) if ranges.kind.contains(Access::MAY_FAULT) => match self.fill_by_kernel(ranges, bytes) {
                Err(Unserved::Memory(MemoryFault::Unmapped)) if ranges.kind.contains(Access::UNWATCHED) => {
                    ranges.transfer(self.process, direction, &[bytes]).map_err(Unserved::Memory)
                }
                outcome => outcome,
            },
            _ => Ok(ranges.fill_own(self.stores(), bytes)?),
        }
    }
}

impl<'a> Site<'a> for Serving<'a> {
    /// The requester keeps off the connection while it has requests in the ring, and the owner waits for the turn.
    #[inline(always)]
    fn replace(&mut self, word: &AtomicU64, _: u64, new: u64) -> Result<bool, Unserved> {
        Ok(self.stores.store(word, new).map(|()| true)?)
    }

    #[inline(always)]
    fn prepare_completion(&mut self, responder: &Responder<'_>, _: bool) -> Result<(), Unserved> {
        let slot = responder.cq();
        match &mut self.producer {
            Some((open, producer)) if *open == slot => producer.expect_receive(),
            _ => {
                self.finish();
                self.producer = Some((slot, self.cqs.get(slot).ok_or(Unserved::Busy)?.producer(true)));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn begin_claim(&mut self, queue: usize, receive: &Receive<'_>) -> Result<Claimant, Unserved> {
        let pending = &self.area.claim;
        pending.queue.store(queue as u32, Relaxed);
        pending.receive.store(receive.position, Relaxed);
        self.stores.store(&pending.position, pending_mark(self.position))?;
        Ok(Claimant::turn_of_ring(self.index))
    }

    #[inline(always)]
    fn end_claim(&mut self, is_sequenced: bool) -> Result<(), Unserved> {
        if !is_sequenced {
            // Nobody could go on with a datagram's receive, so from here on it is ours to finish, however late.
            self.stores.store(self.placed.0, self.placed.1)?;
            self.is_committed = true;
        }
        self.area.claim.position.store(0, Release);
        Ok(())
    }

    fn unclaim(&self, receives: &Receives<'_>, position: u32) -> bool {
        receives.unclaim(position, Claimant::turn_of_ring(self.index))
            || !self.is_committed && self.area.claim.position.load(Acquire) == 0
    }

    #[inline(always)]
    fn publish(&mut self, responder: &Responder<'_>, claim: &Claim<'_>, completion: &RecvCompletion, solicited: bool) {
        let Some((_, producer)) = &mut self.producer else { return };
        if claim.receives.is_ordered() {
            producer.push_in_order(claim.place(responder), completion, solicited);
        } else {
            producer.push_receive(claim.receive.id(), completion, solicited);
            claim.receives.release(&claim.receive);
        }
    }

    fn lock_word(&mut self, address: u64) -> Result<Held<'a>, Unserved> {
        self.process.arena.atomic_lock(address).lock_in_turn(self.process, self.requester).map_err(|_| {
            self.process.own.ask_to_break_locks();
            Unserved::Busy
        })
    }

    /// The request counts as executed before its store, which a requester that revokes the turn can then make itself.
    fn write_word(
        &mut self,
        held: Held<'a>,
        word: &mut Ranges<'_>,
        [old, new]: [u64; 2],
        commit: impl FnOnce(&mut Self) -> Result<(), Unserved>,
    ) -> Result<(), Unserved> {
        let pending = &self.area.atomic;
        // Nobody else could make the store.
        let is_ours_to_finish = word.kind.contains(Access::OWNER_ONLY);
        self.slot().payload[ANSWER].store(old, Relaxed);
        pending.address.store(word.extents().next().unwrap_or_default().address, Relaxed);
        pending.value.store(new, Relaxed);
        pending.position.store(pending_mark(self.position), Release);
        commit(self)?;
        self.is_committed |= is_ours_to_finish;
        let written =
            if old == new { Ok(()) } else { self.copy(word, Direction::ToPeer, &[Span::of_word(&pending.value)]) };
        if let Err(Unserved::Memory(MemoryFault::Revoked)) = written {
            std::mem::forget(held);
        } else {
            pending.position.store(0, Release);
        }
        written
    }
}
