//! The requester's end of a ring: filling slots, learning what has been served, and taking the rest back.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use shm::{Progress, RING_DATA_BYTES, RING_SLOTS, RingArea};
use sys::{Direction, Part, Span};
use verbs::{Atomic, Attributes, Destination, Failure, ImmOrInvalidate, Operation, Remote, SendFlags, SendRequest};
use wire::{Psn, Rkey};

use super::entry::{Data, Entry, FETCHED_WHILE_IDLE, IN_SLOT, Kind, payload};
use crate::fifo::Fifo;
use crate::link::{QpInfo, Queued};
use crate::process::{Gather, Peer};

/// Longer requests are cut into fragments. They come here only if the kernel keeps us out of the target.
pub const FRAGMENT: u32 = 16 << 10;
/// How far ahead a stream fetches slots and payload: about as much as passes during one trip between distant cores.
const AHEAD: u32 = 8;
const BYTES_AHEAD: usize = 512;
/// Far enough from the data's start that a processor which reads ahead at one place does not reach the other.
const SECOND_PLACE: u32 = 66 << 10;

pub struct Outbound {
    pub host: Arc<Peer>,
    index: usize,
    area: Part<RingArea>,
    /// One for each slot from `first` on that has not been seen served.
    pieces: Fifo<Piece>,
    first: u32,
    /// How many requests those are of, not counting droppable ones.
    pub requests: usize,
    /// The newest request, if not all its fragments have found room, and how far it has got.
    pub unfinished: Option<(Entry, u32)>,
    /// The part of the data that is in use. Both only grow, except that an empty ring starts again.
    data: std::ops::Range<u32>,
    pub known: Progress,
}

#[derive(Clone, Copy, Default)]
struct Piece {
    kind: Kind,
    psn: Psn,
    start: Option<u32>,
    offset: u32,
    length: u32,
    data_end: u32,
    ends_request: bool,
}

impl Piece {
    /// Where the data starts again if the ring is empty after this. Long lone messages take turns at two places, so that
    /// we can take back the cache lines of one while the target reads the other.
    #[inline(always)]
    fn next_start(&self) -> u32 {
        if self.length > FETCHED_WHILE_IDLE && self.data_end <= SECOND_PLACE { SECOND_PLACE } else { 0 }
    }
}

/// The entry of a whole request of this length. `None` for one that moves no bytes through a ring.
#[inline(always)]
pub fn entry_of(request: &SendRequest, psn: Psn, length: u32) -> Option<Entry> {
    let (none, nowhere) = (ImmOrInvalidate::None, Remote { address: 0, rkey: Rkey(0) });
    let (kind, remote, extra, length) = match request.operation {
        Operation::Send(extra) => (Kind::Send, nowhere, extra, length),
        Operation::Write(remote, data) => (Kind::Write, remote, data.map_or(none, ImmOrInvalidate::Immediate), length),
        Operation::Read(remote) => (Kind::Read, remote, none, length),
        Operation::Atomic(remote, Atomic::FetchAdd(_)) => (Kind::FetchAdd, remote, none, 8),
        Operation::Atomic(remote, Atomic::CompareSwap { .. }) => (Kind::CompareSwap, remote, none, 8),
        Operation::AtomicWrite(remote) => (Kind::AtomicWrite, remote, none, 8),
        Operation::Flush { .. } | Operation::Bind(_) | Operation::Invalidate(_) => return None,
    };
    let selector = if let Destination::Xrc(number) = request.destination { number } else { 0 };
    let (solicited, data) = (request.flags.contains(SendFlags::SOLICITED), Data { total: length, ..Data::default() });
    Some(Entry {
        kind,
        length,
        psn,
        extra,
        solicited,
        is_droppable: false,
        remote,
        selector,
        data: (length > IN_SLOT).then_some(data),
    })
}

impl Outbound {
    /// `None` if the host has no room for another ring.
    pub fn open(qp: &QpInfo, attributes: &Attributes, host: &Arc<Peer>) -> Option<Self> {
        let in_use = &host.arena.live.rings_in_use;
        let index = in_use.insert_lowest()?;
        let Some(area) = Part::find(&host.arena, |arena| arena.ring(index)) else {
            in_use.remove(index);
            return None;
        };
        let requester = &area.requester;
        requester.qpn.store(qp.qpn.get(), Relaxed);
        requester.transport.store(qp.transport as u32, Relaxed);
        requester.mtu.store(attributes.mtu.code(), Relaxed);
        requester.peer.store(attributes.peer.get(), Relaxed);
        requester.process.store(qp.process.id.bits(), Release);
        let (pieces, known) = (Fifo::with_capacity(RING_SLOTS), Progress::from(0));
        Some(Self {
            host: host.clone(),
            index,
            area,
            pieces,
            first: 0,
            requests: 0,
            unfinished: None,
            data: 0..0,
            known,
        })
    }

    #[inline(always)]
    fn tail(&self) -> u32 {
        self.first.wrapping_add(self.pieces.len() as u32)
    }

    /// The address of the slot that the next request will fill.
    #[inline(always)]
    pub fn next_slot(&self) -> usize {
        std::ptr::from_ref(self.area.ring.slot(self.tail())).addr()
    }

    /// Whether a request may follow. One that could depend on an answer waits for that to have landed.
    #[inline(always)]
    pub fn admits(&self, kind: Kind, flags: SendFlags) -> bool {
        let is_behind_answer = self.pieces.back().is_some_and(|last| last.kind.is_answered());
        self.unfinished.is_none() && (!is_behind_answer || kind.is_answered() && !flags.contains(SendFlags::FENCE))
    }

    /// Adds one slot, whose payload `fill` writes. `Ok(false)` if there is no room.
    #[inline(always)]
    pub fn push_slot<E>(
        &mut self,
        mut entry: Entry,
        fill: impl FnOnce(&shm::Slot, Span<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        let (tail, mut data_end) = (self.tail(), self.data.end);
        if let Some(data) = &mut entry.data {
            let (size, whole) = (entry.length.next_multiple_of(64), RING_DATA_BYTES as u32);
            let start = if data_end % whole + size > whole {
                data_end.wrapping_add(whole - data_end % whole)
            } else {
                data_end
            };
            (data.start, data_end) = (start % whole, start.wrapping_add(size));
        }
        if self.pieces.len() == RING_SLOTS || data_end.wrapping_sub(self.data.start) as usize > RING_DATA_BYTES {
            return Ok(false);
        }
        let (ring, start, (offset, total)) = (&self.area.ring, entry.data.map(|data| data.start), entry.place());
        let Some(room) = payload(&self.area, ring.slot(tail), start, entry.length) else { return Ok(false) };
        // The target's processor reads ahead, and takes lines that were ready. They are all asked for again, and at once.
        let is_lone = self.pieces.is_empty();
        if !is_lone {
            for step in 0..AHEAD {
                sys::prefetch_for_write(ring.slot(tail.wrapping_add(step + 1)));
            }
            if let Some(start) = start {
                self.area.data.prefetch(start as usize, BYTES_AHEAD, true);
            }
        }
        let ends_request = offset + entry.length == total && !entry.is_droppable;
        let (kind, psn, length) = (entry.kind, entry.psn, entry.length);
        fill(ring.slot(tail), room)?;
        let piece = Piece { kind, psn, start, offset, length, data_end, ends_request };
        *self.pieces.add() = piece;
        entry.write(ring.slot(tail));
        ring.publish(tail);
        (self.data.end, self.requests) = (data_end, self.requests + usize::from(offset == 0 && !entry.is_droppable));
        // No fence orders this after the slot. If the target has just stopped looking, the request is taken back in time.
        if self.area.requester.is_active.load(Relaxed) == 0 || entry.is_droppable {
            self.signal();
        }
        if is_lone && length > FETCHED_WHILE_IDLE && !kind.is_answered() {
            self.area.data.prefetch(piece.next_start() as usize, length as usize, true);
        }
        Ok(true)
    }

    #[cold]
    pub fn signal(&self) {
        self.area.requester.is_active.store(1, Relaxed);
        self.host.arena.signal_ring(self.index);
    }

    /// Adds a request from `offset` on, as far as there is room. Returns whether any of it is in the ring. A call
    /// that fails has added nothing, so a fragment that cannot be read fails the next call if others came before it.
    pub fn push(
        &mut self,
        qp: &QpInfo,
        whole: Entry,
        mut offset: u32,
        (operation, local): (&Operation, &Gather<'_>),
    ) -> Result<bool, Failure> {
        let start = offset;
        self.unfinished = None;
        loop {
            let length = (whole.length - offset).min(FRAGMENT);
            let fill = |slot: &shm::Slot, room: Span<'_>| {
                let operands = match *operation {
                    Operation::Read(_) => return Ok(()),
                    Operation::Atomic(_, Atomic::FetchAdd(add)) => [add, 0],
                    Operation::Atomic(_, Atomic::CompareSwap { compare, swap }) => [compare, swap],
                    _ => return local.copy_part(&qp.process, offset, Direction::FromPeer, room),
                };
                slot.payload.iter().zip(operands).for_each(|(to, from)| to.store(from, Relaxed));
                Ok(())
            };
            let pushed =
                self.push_slot(Entry { length, data: whole.data.map(|data| Data { offset, ..data }), ..whole }, fill);
            if !matches!(pushed, Ok(true)) {
                self.unfinished = (offset != 0).then_some((whole, offset));
                return if offset == start { pushed.map(|_| offset != 0) } else { Ok(true) };
            }
            offset += length;
            if offset == whole.length {
                return Ok(true);
            }
        }
    }

    #[inline(always)]
    pub fn has_served(&self) -> bool {
        self.known.next.wrapping_sub(self.first) as i32 > 0 && !self.pieces.is_empty()
    }

    /// Whether the target has declined the oldest slot.
    #[inline(always)]
    pub fn is_declined(&self) -> bool {
        self.known == Progress { next: self.first, has_declined: true }
    }

    /// Learns how far the target has got. An ACK that came with its own request spares a look at the ring. `unused` is the
    /// first PSN that no request has had.
    #[inline(always)]
    pub fn look(&mut self, qp: &QpInfo, unused: Psn) {
        let Some(front) = self.pieces.front().filter(|_| !self.has_served() && !self.is_declined()) else { return };
        let received = &qp.live.own.ack_received;
        let (ack, distance) = (received.load(Acquire), |psn: Psn| psn.get().wrapping_sub(front.psn.get()) & 0xff_ffff);
        if ack != 0 {
            received.store(0, Relaxed);
            let acknowledged = distance(Psn::new(ack));
            if (1..=distance(unused)).contains(&acknowledged) {
                let served = self.pieces.iter().take_while(|piece| distance(piece.psn) < acknowledged).count();
                self.known = u64::from(self.first.wrapping_add(served as u32)).into();
                return;
            }
        }
        if front.kind.is_answered() {
            sys::prefetch(self.area.ring.slot(self.first));
        }
        self.known = self.area.ring.announced();
    }

    /// Frees the oldest slot, if it has been seen served and `is_wanted`.
    #[inline(always)]
    fn take_piece(&mut self, is_wanted: impl Fn(&Piece) -> bool) -> Option<Piece> {
        self.pieces.front().filter(|piece| self.has_served() && is_wanted(piece))?;
        let piece = *self.pieces.remove_front()?;
        self.first = self.first.wrapping_add(1);
        self.data =
            if self.pieces.is_empty() { piece.next_start()..piece.next_start() } else { piece.data_end..self.data.end };
        Some(piece)
    }

    /// Frees served slots for as long as each ends a request that has no answer. Returns how many.
    #[inline(always)]
    pub fn take_plain(&mut self) -> usize {
        let mut count = 0;
        while self.take_piece(|piece| piece.ends_request && !piece.kind.is_answered()).is_some() {
            count += 1;
        }
        self.requests -= count;
        count
    }

    /// Frees served slots up to the end of the oldest request, which is `oldest`, and puts their answers in place. Returns
    /// whether it got there.
    #[inline(always)]
    pub fn take_served(&mut self, qp: &QpInfo, unused: Psn, oldest: Option<&Queued>) -> Result<bool, Failure> {
        self.look(qp, unused);
        while let Some(piece) = self.take_piece(|_| true) {
            let slot = self.area.ring.slot(self.first.wrapping_sub(1));
            if piece.kind.is_answered()
                && let (Some(oldest), Some(answer)) = (oldest, payload(&self.area, slot, piece.start, piece.length))
            {
                let _hazard = qp.process.own_hazard(self.first);
                oldest.gather(qp)?.copy_part(&qp.process, piece.offset, Direction::ToPeer, answer)?;
            }
            if piece.ends_request {
                self.requests -= 1;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Changes whenever a slot is seen served.
    pub fn position(&self) -> u32 {
        self.first
    }

    /// Asks the gate, as the target may not have announced its last turn. Returns whether it has served more.
    pub fn look_at_gate(&mut self, is_alive: bool) -> bool {
        self.known = if is_alive { self.area.ring.progress() } else { self.area.ring.last_progress() };
        self.has_served()
    }

    /// Whether the target has the first part of a message, so that nobody else can deliver the rest.
    pub fn is_midway(&self) -> bool {
        self.pieces.front().map_or(self.unfinished.is_some(), |piece| piece.offset != 0)
    }

    pub fn ask_for_waking(&self, qp: &QpInfo) {
        self.host.arena.live.waiters.insert(qp.process.id.number());
        self.area.requester.wants_waking.store(1, SeqCst);
    }

    /// Takes back all that has not been served. Returns the first PSN of that, or `None` if the target was quicker.
    pub fn take_back(&mut self) -> Option<Option<Psn>> {
        let (tail, psn) =
            (self.tail(), self.pieces.front().map(|piece| piece.psn).or(self.unfinished.map(|(whole, _)| whole.psn)));
        (self.known.next == self.first && self.area.ring.take_back(self.known, tail)).then(|| {
            self.pieces.truncate(0);
            (self.first, self.known, self.requests, self.unfinished, self.data) =
                (tail, u64::from(tail).into(), 0, None, 0..0);
            psn
        })
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        if self.requests != 0 {
            self.area.ring.take_back(self.area.ring.progress(), self.tail());
        }
        self.area.requester.is_closed.store(1, Release);
        self.host.arena.signal_ring(self.index);
        self.host.arena.live.doorbell.ring();
    }
}
