//! The target's end of a ring: taking a turn at it, and telling the requester.

use std::sync::Arc;
use std::sync::atomic::{Ordering::*, fence};

use arrayvec::ArrayVec;
use shm::{CqLive, CqRecord, Hazard, KeyScope, ProcessId, RingArea};
use sys::Segment;

use super::entry::{Entry, FETCHED_WHILE_IDLE, Flags, ack_of};
use super::pair::Pair;
use super::turn::Serving;
use crate::cq::CqTable;
use crate::process::{Peer, Process};
use crate::responder::Unserved;

/// A turn ends after this many requests or bytes, so that the requester soon hears of room.
const TURN_REQUESTS: usize = 32;
const TURN_BYTES: usize = 128 << 10;
/// How many slots ahead a stream is fetched, and how much payload at the start of a turn.
const SLOTS_AHEAD: u32 = 16;
const FETCHED_IN_TURN: u32 = 4 << 10;
/// A message without a receive holds up the whole ring, so after this many turns it is declined.
const TURNS_WITHOUT_RECEIVE: u32 = 64;

pub struct Inbound {
    pub index: usize,
    area: Segment<RingArea>,
    requester: ProcessId,
    /// Absent unless this process has met the requester, as it has any that it is connected to.
    pair: Option<Arc<Pair>>,
    owes_ack: bool,
    /// The last poll found a request, and the last turn several.
    was_busy: bool,
    is_stream: bool,
    /// How much payload the last lone request had outside its slot.
    last_length: u32,
    fruitless_turns: u32,
}

/// What a round of turns has done.
#[derive(Default)]
pub struct Served {
    pub requests: usize,
    pub bytes: usize,
    pub has_answers: bool,
    /// A request may answer one of ours. As on a card, that one's completion must come first.
    pub has_ack: bool,
}

/// Who takes a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visitor {
    /// A thread of the program's that will be back in a moment.
    Polling,
    Passing,
    /// It holds a queue pair's lock, and so cannot complete requests.
    Locked,
    /// Nobody will be back, so nothing may be left waiting.
    Last,
}

impl Inbound {
    pub fn open(process: &Process, index: usize) -> Option<Self> {
        let area = sys::reserve::draw_for(|| process.arena.map_ring(index)).ok()?;
        let requester = ProcessId::from_bits(Some(area.requester.process.load(Acquire)).filter(|&bits| bits != 0)?);
        let (owes_ack, was_busy, is_stream, last_length, fruitless_turns) = Default::default();
        Some(Self { index, area, requester, pair: None, owes_ack, was_busy, is_stream, last_length, fruitless_turns })
    }

    pub fn meet(&mut self, find: impl FnOnce(ProcessId) -> Option<Arc<Pair>>) {
        self.pair = self.pair.take().or_else(|| find(self.requester));
    }

    pub fn close_if(&self, has_ended: impl Fn(ProcessId) -> bool) {
        if has_ended(self.requester) {
            self.area.requester.closed_by.store(self.requester.bits(), Release);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.area.requester.closed_by.load(Acquire) == self.requester.bits()
    }

    /// Frees a closed ring, after serving what a requester that has ended left in it.
    pub fn retire(mut self, cqs: &CqTable) {
        self.pair = None;
        _ = (0..shm::RING_SLOTS).take_while(|_| self.serve(cqs, Visitor::Last, &mut Served::default())).count();
        sys::release_pages(std::slice::from_ref(&*self.area));
        cqs.process.arena.live.rings_in_use.remove(self.index);
    }

    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.area.ring.is_awaited()
    }

    #[inline(always)]
    pub fn announce(&mut self) {
        if std::mem::take(&mut self.owes_ack) {
            self.area.ring.announce();
        }
    }

    /// Takes one turn. Returns whether it served anything.
    #[inline(always)]
    pub fn serve(&mut self, cqs: &CqTable, visitor: Visitor, served: &mut Served) -> bool {
        self.area.data.prefetch(0, self.last_length as usize, false);
        let Some(slot) = self.area.ring.first_waiting() else {
            self.was_busy = false;
            return false;
        };
        if self.pair.as_ref().is_some_and(|pair| passes_on(cqs, pair, ack_of(slot), visitor)) {
            served.has_ack = true;
            return false;
        }
        self.is_stream |= std::mem::replace(&mut self.was_busy, true);
        self.take_turn(cqs, visitor, served)
    }

    #[inline(never)]
    fn take_turn(&mut self, cqs: &CqTable, visitor: Visitor, served: &mut Served) -> bool {
        let (process, area) = (&*cqs.process, &*self.area);
        let Some(mut turn) = area.ring.try_serve().filter(|_| area.requester.is_revoked.load(SeqCst) == 0) else {
            return false;
        };
        // Touching a slot that is not filled yet takes it away from the requester, so only those known to wait are fetched.
        let waiting = if self.is_stream { turn.waiting() } else { 1 };
        let mut most = (waiting as usize).min(TURN_REQUESTS);
        (1..waiting.min(SLOTS_AHEAD))
            .for_each(|step| sys::prefetch(area.ring.slot(turn.position().wrapping_add(step))));
        self.is_stream = waiting > 1;
        let (hazard, queues) = (process.own_hazard(turn.position()), cqs.queues.slots());
        let mut serving = Serving::new((process, &queues), (area, self.index, self.requester), &turn);
        let (mut requests, mut bytes, mut is_awaited, mut is_declined) = (0, 0, false, false);
        let mut sleepers = ArrayVec::<u16, TURN_REQUESTS>::new();
        while requests < most
            && bytes < TURN_BYTES
            && let Some(slot) = turn.next()
        {
            let Some((entry, _)) = Entry::read(area, slot) else {
                is_declined = true;
                break;
            };
            if self.pair.as_ref().is_some_and(|pair| passes_on(cqs, pair, entry.ack, visitor)) {
                served.has_ack = true;
                break;
            } else if requests as u32 + SLOTS_AHEAD < waiting {
                sys::prefetch(area.ring.slot(turn.position().wrapping_add(SLOTS_AHEAD)));
            }
            let (has_data, is_answered) = (entry.flags.contains(Flags::HAS_DATA), entry.operation.fills_local_memory());
            if requests == 0 {
                let is_short = has_data && most == 1 && entry.length <= FETCHED_WHILE_IDLE && !is_answered;
                self.last_length = if is_short { entry.length } else { 0 };
                if has_data && !is_answered {
                    let ahead = entry.length.next_multiple_of(64).saturating_mul(most as u32).min(FETCHED_IN_TURN);
                    area.data.prefetch(entry.data.start as usize, ahead as usize, false);
                }
            }
            let is_last = entry.data.offset.wrapping_add(entry.length) == entry.data.total;
            most = (most + usize::from(!is_last)).min(TURN_REQUESTS);
            match serving.serve(&turn, slot) {
                Ok(()) => {}
                Err(_) if entry.flags.contains(Flags::DROPPABLE) => {}
                Err(unserved) => {
                    self.fruitless_turns = if requests == 0 { self.fruitless_turns + 1 } else { 0 };
                    let may_wait = visitor != Visitor::Last && self.fruitless_turns < TURNS_WITHOUT_RECEIVE;
                    is_declined = !(matches!(unserved, Unserved::NoReceive) && may_wait);
                    break;
                }
            }
            turn.advance();
            if entry.flags.contains(Flags::RAISES) && is_last && sleepers.last() != Some(&(entry.from as u16)) {
                sleepers.push(entry.from as u16);
            }
            (requests, bytes) = (requests + 1, bytes + entry.length as usize);
            is_awaited |= !entry.operation.takes_receive() || !is_last;
            served.has_answers |= is_answered;
        }
        let (position, peer) = (turn.position(), self.pair.as_ref().map(|pair| &*pair.peer));
        // Once the turn is over, the requester may raise the event itself, and arm the queue for a later one. If it arms
        // the queue during the turn, it waits for the end.
        let mut owed = Vec::new();
        if let Some(peer) = peer.filter(|_| !sleepers.is_empty()) {
            owed.extend(sleepers.iter().filter_map(|&queue_pair| Disarmed::of(process, peer, queue_pair)));
        }
        if is_declined {
            turn.decline()
        } else {
            drop(turn)
        }
        if let Some(pair) = &self.pair {
            // The program may answer as soon as it sees a completion.
            pair.ack_to_send.store(position, Release);
            // The peer spins on the slot that a reply would fill. Taking its cache line away lasts about as long as the
            // program needs to reply. Any sooner, and the peer would have it back by then.
            if let address @ 1.. = pair.reply_slot.load(Relaxed) {
                sys::prefetch_address_for_write(address);
                pair.reply_slot.store(0, Relaxed);
            }
        }
        serving.finish();
        drop(serving);
        drop((hazard, queues));
        (served.requests, served.bytes) = (served.requests + requests, served.bytes + bytes);
        if requests != 0 || is_declined {
            (self.owes_ack, self.fruitless_turns) = (true, 0);
        }
        // The ACK for a lone message waits for the next poll, as the program's reply would otherwise wait for its cache line.
        let is_urgent =
            visitor != Visitor::Polling || requests != 1 || is_awaited || !sleepers.is_empty() || is_declined;
        if is_urgent && std::mem::take(&mut self.owes_ack) {
            area.ring.announce();
        }
        if let Some(peer) = peer.filter(|_| !owed.is_empty() || is_declined) {
            owed.into_iter().for_each(|disarmed| disarmed.raise(process, peer));
            fence(SeqCst);
            if is_declined && peer.arena.live.presence.server() == shm::Server::Nobody {
                peer.arena.live.doorbell.ring();
            }
        }
        requests != 0
    }
}

/// Gives our end of the other ring an ACK. Returns whether the visitor should tell our queue pairs before it goes on.
#[inline(always)]
fn passes_on(cqs: &CqTable, pair: &Pair, ack: u32, visitor: Visitor) -> bool {
    if pair.ack_received.load(Relaxed) != ack {
        pair.ack_received.store(ack, Release);
    }
    let is_untold = pair.is_awaited.load(Relaxed) && pair.ack_told.load(Acquire) != ack;
    (is_untold || cqs.deliveries.are_under_way()) && visitor != Visitor::Locked
}

/// The completion queue of a requester's sends, whose event we owe.
struct Disarmed<'a> {
    _hazard: Hazard<'a>,
    slot: usize,
    queue: (&'a CqRecord, &'a CqLive),
}

impl<'a> Disarmed<'a> {
    #[inline(never)]
    fn of(process: &Process, peer: &'a Peer, queue_pair: u16) -> Option<Self> {
        let (arena, queue_pair) = (&peer.arena, usize::from(queue_pair));
        let armed = || {
            let record = arena.qp_record(queue_pair).filter(|record| record.state().is_some())?;
            let slot = record.send_cq.load(Relaxed) as usize;
            arena.cq(slot).filter(|(_, live)| live.events.is_armed_for_any()).map(|queue| (slot, queue))
        };
        let _hazard = armed().and_then(|_| arena.live.hazards.enter(process.id, queue_pair, KeyScope::NO_KEY, 0))?;
        let (slot, queue) = armed().filter(|(_, (_, live))| live.events.disarm(false))?;
        Some(Self { _hazard, slot, queue })
    }

    /// The requester makes the completions themselves when it takes the event.
    fn raise(self, process: &Process, peer: &Peer) {
        process.channels.raise(peer, self.slot, self.queue.0, self.queue.1);
    }
}
