//! The requester's end of a ring: filling slots, and learning what has been served. `take_back` deals with the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use shm::{ProcessId, Progress, RING_DATA_BYTES, RING_SLOTS, Ring, RingArea};
use smallvec::SmallVec;
use sys::{Direction, Segment, Span};
use verbs::{Failure, KeyFault, NakReason, Operation, Sge};
use wire::Psn;

use super::entry::{ANSWER, Entry, FETCHED_WHILE_IDLE, FRAGMENT, Flags, room};
use super::pair::Pair;
use super::routing::Routing;
use super::senders::{Senders, Setback};
use crate::fifo::Fifo;
use crate::process::{Peer, Process, Ranges};

/// How far ahead a stream fetches slots and payload: about as much as passes during one trip between distant cores.
const AHEAD: u32 = 8;
const BYTES_AHEAD: usize = 512;
/// Far enough from the data's start that a processor which reads ahead at one place does not reach the other.
const SECOND_PLACE: u32 = 66 << 10;
/// A target's first rings use all of their data, and the others only this much, which bounds the memory of a job that
/// talks all to all.
const LARGE_RINGS: usize = 8;
const SMALL_DATA_BYTES: u32 = 128 << 10;
/// A target with this many rings gets further ones only for requests that cannot go any other way.
const MOST_OPTIONAL_RINGS: usize = 64;
/// A requester that looks for completions this often without a post has run out of things to post.
const LOOKS_BEFORE_WAITING: u32 = 4;

#[derive(Default)]
pub struct Outbound {
    pub ring: Option<OpenRing>,
    pub senders: Senders,
    pub routing: Routing,
    /// Each ring starts well past the last one's end, so that a late ACK of that means nothing for this.
    last_tail: u32,
    pub last_ack: u32,
    last_seen: u32,
    /// The server lists this pair, and its progress thread will look at it within a tick.
    pub is_listed: bool,
    pub is_ticking: bool,
}

pub struct OpenRing {
    requester: ProcessId,
    host: Arc<Peer>,
    pub index: usize,
    pub area: Segment<RingArea>,
    /// One for each slot from `first` on that has not been seen served.
    pub pieces: Fifo<Piece>,
    pub first: u32,
    /// The scatter list of each of those that has an answer.
    pub sinks: Fifo<SmallVec<[Sge; 1]>>,
    /// The part of the data that is in use. Both ends only grow, except that an empty ring starts again.
    data: std::ops::Range<u32>,
    data_bytes: u32,
    /// How many pieces and fenced senders a queue pair waits for.
    pub awaited: u32,
    /// How often those have been looked for since the last piece was added.
    looks: u32,
    /// How many pieces only the target can serve.
    pub forced: u32,
    /// Where the ring stood when it was first seen not to move, and when that was.
    pub stalled: Option<(u32, u64)>,
    /// When the target is next looked at, if the ring still has not moved.
    pub inspect_at: u64,
    pub is_revoked: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Piece {
    pub sender: u32,
    pub psn: Psn,
    pub next_psn: Psn,
    pub offset: u32,
    length: u32,
    start: u32,
    data_end: u32,
    flags: Flags,
    answer: Answer,
    pub ends_request: bool,
    pub is_awaited: bool,
    pub is_forced: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Answer {
    #[default]
    None,
    Payload,
    Word,
}

impl Piece {
    pub fn is_droppable(&self) -> bool {
        self.flags.contains(Flags::DROPPABLE)
    }

    /// Where the data starts again if the ring is empty after this. Long lone messages take turns at two places, so that
    /// we can take back the cache lines of one while the target reads the other.
    #[inline(always)]
    fn next_start(&self) -> u32 {
        if self.length > FETCHED_WHILE_IDLE && self.data_end <= SECOND_PLACE { SECOND_PLACE } else { 0 }
    }
}

/// What the requester keeps of a request that is no part of its entry.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub sender: usize,
    pub next_psn: Psn,
    pub is_signalled: bool,
    pub is_forced: bool,
    /// Where its answer goes, if it has one.
    pub sink: &'a [Sge],
}

impl Outbound {
    /// Whether a ring is open by now. The host may have no room for another, or we no address space.
    #[cold]
    pub fn open(&mut self, process: &Process, host: &Arc<Peer>, is_needed: bool) -> bool {
        if self.ring.is_some() {
            return true;
        }
        let (arena, in_use) = (&host.arena, &host.arena.live.rings_in_use);
        let Some(index) = in_use.insert_lowest() else { return false };
        let mapped = match is_needed {
            true => sys::reserve::draw_for(|| arena.map_ring(index)).ok(),
            false => (index < MOST_OPTIONAL_RINGS).then(|| arena.map_ring(index).ok()).flatten(),
        };
        let Some(area) = mapped else {
            in_use.remove(index);
            return false;
        };
        let first =
            self.last_tail.wrapping_add(2 * Ring::START_ALIGNMENT) / Ring::START_ALIGNMENT * Ring::START_ALIGNMENT;
        area.ring.start_at(first);
        area.requester.closed_by.store(0, Relaxed);
        area.requester.process.store(process.id.bits(), Release);
        arena.signal_ring(index);
        self.ring = Some(OpenRing {
            requester: process.id,
            host: host.clone(),
            index,
            area,
            pieces: Fifo::with_capacity(RING_SLOTS),
            first,
            sinks: Fifo::default(),
            data: 0..0,
            data_bytes: if index < LARGE_RINGS { RING_DATA_BYTES as u32 } else { SMALL_DATA_BYTES },
            awaited: 0,
            looks: 0,
            forced: 0,
            stalled: None,
            inspect_at: 0,
            is_revoked: false,
        });
        true
    }

    pub fn close(&mut self) {
        self.last_tail = self.ring.take().map_or(self.last_tail, |ring| ring.tail());
    }

    #[inline(always)]
    pub fn publish_hints(&self, pair: &Pair) {
        let (is_busy, awaited) = self.ring.as_ref().map_or((false, 0), |ring| (!ring.pieces.is_empty(), ring.awaited));
        pair.is_busy.store(is_busy, Relaxed);
        pair.is_awaited.store(awaited != 0 || self.senders.have_news(), Relaxed);
    }

    /// Whether no slot has been freed since the last call.
    #[inline]
    pub fn stands_still(&mut self) -> bool {
        self.ring.as_ref().is_some_and(|ring| std::mem::replace(&mut self.last_seen, ring.first) == ring.first)
    }

    /// Frees the slots that the peer's last request has acknowledged. Returns whether that was news.
    #[inline(always)]
    pub fn take_ack(&mut self, process: &Process, pair: &Pair) -> bool {
        let ack = pair.ack_received.load(Acquire);
        std::mem::replace(&mut self.last_ack, ack) != ack && self.settle(process, ack)
    }

    /// Frees the slots that the target has acknowledged, or has served by what `ask` says.
    #[inline]
    pub fn listen(&mut self, process: &Process, pair: &Pair, ask: impl FnOnce(&Ring) -> Progress) {
        let is_news = self.take_ack(process, pair);
        if let Some(ring) = self.ring.as_mut().filter(|ring| !is_news || ring.awaited != 0) {
            ring.looks = ring.looks.saturating_add(1);
            if ring.looks == LOOKS_BEFORE_WAITING {
                ring.area.ring.await_up_to(ring.tail());
            }
            if ring.pieces.front().is_some_and(|oldest| oldest.answer != Answer::None) {
                sys::prefetch(ring.area.ring.slot(ring.first));
            }
            let announced = ask(&ring.area.ring);
            if !self.settle(process, announced.next) && announced.has_declined {
                self.attend(process, pair, super::take_back::Patience::Polling);
            }
        }
        self.publish_hints(pair);
    }

    /// Frees the slots before this position, and puts their answers in place. Returns whether there were any.
    #[inline(always)]
    pub fn settle(&mut self, process: &Process, served: u32) -> bool {
        let Some(ring) = &mut self.ring else { return false };
        let count = served.wrapping_sub(ring.first);
        if count == 0 || count as usize > ring.pieces.len() {
            return false;
        }
        for _ in 0..count {
            let piece = ring.remove_piece(&mut self.senders);
            let (index, position) = (piece.sender as usize, ring.first.wrapping_sub(1));
            if piece.answer != Answer::None {
                ring.place_answer(process, &mut self.senders, &piece, position);
            }
            let sender = &mut self.senders[index];
            sender.setback.take_if(|setback| matches!(setback, Setback::Stuck(_)));
            sender.served += u32::from(piece.ends_request && sender.setback.is_none());
        }
        self.routing.note_served(count);
        true
    }

    /// Has the sender told when all that it has in the ring has been served.
    pub fn fence(&mut self, pair: &Pair, sender: usize) {
        match &mut self.ring {
            Some(ring) if self.senders[sender].slots != 0 => {
                ring.awaited += u32::from(!std::mem::replace(&mut self.senders[sender].is_fenced, true));
            }
            _ => self.senders.give_news(sender),
        }
        self.publish_hints(pair);
    }
}

impl OpenRing {
    #[inline(always)]
    pub fn tail(&self) -> u32 {
        self.first.wrapping_add(self.pieces.len() as u32)
    }

    /// Each copy by a GPU has a high fixed cost, so those are as long as lets both processes work at once.
    #[inline(always)]
    pub fn longest_fragment(&self, is_from_gpu: bool) -> u32 {
        let is_for_gpu = is_from_gpu || self.host.arena.published.has_gpu_memory.load(Relaxed) != 0;
        if is_for_gpu { self.data_bytes / 2 } else { FRAGMENT }
    }

    /// Adds one slot, whose payload `fill` writes. `Ok(false)` if there is no room.
    #[inline(always)]
    pub fn push(
        &mut self,
        (pair, senders): (&Pair, &mut Senders),
        entry: &mut Entry,
        terms: Terms<'_>,
        fill: impl FnOnce(Span<'_>) -> Result<(), Failure>,
    ) -> Result<bool, Failure> {
        let (tail, mut data_end, flags, length) = (self.tail(), self.data.end, entry.flags, entry.length);
        if flags.contains(Flags::HAS_DATA) {
            let (size, within) = (length.max(1).next_multiple_of(64), data_end & (self.data_bytes - 1));
            let start =
                data_end.wrapping_add(if within + size > self.data_bytes { self.data_bytes - within } else { 0 });
            (entry.data.start, data_end) = (start & (self.data_bytes - 1), start.wrapping_add(size));
        }
        if self.pieces.len() == RING_SLOTS || data_end.wrapping_sub(self.data.start) > self.data_bytes {
            return Ok(false);
        }
        let (ring, start, is_lone) = (&self.area.ring, entry.data.start, self.pieces.is_empty());
        let Some(room) = room(&self.area, ring.slot(tail), flags, start, length) else { return Ok(false) };
        let answer = match entry.operation {
            Operation::Read(_) => Answer::Payload,
            Operation::Atomic(..) => Answer::Word,
            _ => Answer::None,
        };
        // The target's processor reads ahead, and takes lines that were ready. They are asked for again.
        if !is_lone {
            for step in 1..AHEAD + 1 {
                sys::prefetch_for_write(ring.slot(tail.wrapping_add(step)));
            }
            if flags.contains(Flags::HAS_DATA) && answer == Answer::None && length as usize <= 4 * BYTES_AHEAD {
                self.area.data.prefetch(start as usize, BYTES_AHEAD, true);
            }
        }
        if answer == Answer::None {
            fill(room.split(length as usize).0)?;
        } else {
            *self.sinks.add() = SmallVec::from_slice(terms.sink);
        }
        let (offset, Terms { sender, next_psn, is_forced, .. }) = (entry.data.offset, terms);
        let ends_request = offset + length == entry.data.total && !flags.contains(Flags::DROPPABLE);
        let is_awaited = ends_request && terms.is_signalled || answer != Answer::None;
        let (sender, psn) = (sender as u32, entry.psn);
        let piece = Piece {
            sender,
            psn,
            next_psn,
            offset,
            length,
            start,
            data_end,
            flags,
            answer,
            ends_request,
            is_awaited,
            is_forced,
        };
        *self.pieces.add() = piece;
        senders.add_slot(terms.sender);
        self.looks = 0;
        (self.data.end, self.awaited, self.forced) =
            (data_end, self.awaited + u32::from(is_awaited), self.forced + u32::from(is_forced));
        pair.is_busy.store(true, Relaxed);
        if is_awaited {
            pair.is_awaited.store(true, Relaxed);
        }
        pair.reply_slot.store(std::ptr::from_ref(ring.slot(tail.wrapping_add(1))).addr(), Relaxed);
        entry.ack = pair.ack_to_send.load(Acquire);
        ring.publish(tail, entry.write(ring.slot(tail), room));
        if is_lone && length > FETCHED_WHILE_IDLE && ends_request && offset == 0 && answer == Answer::None {
            self.area.data.prefetch(piece.next_start() as usize, length.min(FRAGMENT) as usize, true);
        }
        Ok(true)
    }

    /// Frees the oldest slot, and gives its queue pair news if that waits for it.
    #[inline(always)]
    pub fn remove_piece(&mut self, senders: &mut Senders) -> Piece {
        let piece = *self.pieces.remove_front().expect("the caller has counted them");
        let (index, restart) = (piece.sender as usize, piece.next_start());
        self.data = if self.pieces.is_empty() { restart..restart } else { piece.data_end..self.data.end };
        let sender = &mut senders[index];
        sender.slots -= 1;
        let is_unfenced = sender.slots == 0 && std::mem::take(&mut sender.is_fenced);
        self.first = self.first.wrapping_add(1);
        self.awaited -= u32::from(piece.is_awaited) + u32::from(is_unfenced);
        self.forced -= u32::from(piece.is_forced);
        if piece.is_awaited && piece.ends_request || is_unfenced {
            senders.give_news(index);
        }
        senders.free_if_unused(index);
        piece
    }

    #[inline(never)]
    fn place_answer(&mut self, process: &Process, senders: &mut Senders, piece: &Piece, position: u32) {
        let (slot, sender) = (self.area.ring.slot(position), &mut senders[piece.sender as usize]);
        let word = slot.payload[ANSWER].load(Relaxed).to_ne_bytes();
        let bytes = match piece.answer {
            Answer::Word => Some(Span::source(&word)),
            _ => room(&self.area, slot, piece.flags, piece.start, piece.length)
                .map(|room| room.split(piece.length as usize).0),
        };
        let (Some(list), true, Some(bytes)) = (self.sinks.remove_front(), sender.takes_answers(), bytes) else {
            return;
        };
        let _hazard = process.own_hazard(position);
        let mut sink = Ranges::new(&process.own);
        let failure = match sink.scatter(sender.domain, list.iter().copied(), piece.offset, piece.length) {
            Ok(lkey) => sink.copy_own(process, Direction::ToPeer, bytes).err().map(|fault| Failure::Key(lkey, fault)),
            Err(NakReason::ReceiveKey(lkey, fault)) => Some(Failure::Key(lkey, fault)),
            Err(_) => Some(Failure::Key(Default::default(), KeyFault::Unknown)),
        };
        if let Some(failure) = failure {
            sender.setback = Some(Setback::Failed(failure));
            senders.give_news(piece.sender as usize);
        }
    }
}

impl Drop for OpenRing {
    fn drop(&mut self) {
        self.area.requester.closed_by.store(self.requester.bits(), Release);
        self.host.arena.signal_ring(self.index);
        self.host.arena.live.doorbell.ring();
    }
}
