//! What a requester does about a ring that is not being served: it takes its requests back, and executes them itself.
//!
//! Between turns that is one compare-and-swap on the gate. A target that is stopped in the middle of a turn has that turn
//! revoked, and the ring is given up.

use std::sync::atomic::{Ordering::*, fence};
use std::time::Duration;

use shm::{Claimant, Expected, Progress, Server};
use sys::clock;

use super::outbound::{OpenRing, Outbound};
use super::pair::Pair;
use super::senders::Setback;
use crate::process::{Peer, Process};
use crate::responder::Responder;

/// How long requests lie unserved before they are taken back, in nanoseconds.
pub const TIMEOUT: u64 = 20_000;
/// How often `/proc` is asked whether a target that holds up its ring is stopped.
const INSPECTION_PAUSE: u64 = 2_000_000;

/// How long the caller is willing to wait for the target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// It will look again in a moment.
    Polling,
    /// It will not, so it waits only for a target that has polled just now.
    Ticking,
    None,
}

impl Outbound {
    /// Frees what has been served, and takes back what has waited too long. Returns for how many nanoseconds the ring has
    /// not moved.
    #[inline(never)]
    pub fn attend(&mut self, process: &Process, pair: &Pair, patience: Patience) -> u64 {
        let waited = self.look(process, pair, patience).unwrap_or(0);
        self.publish_hints(pair);
        waited
    }

    fn look(&mut self, process: &Process, pair: &Pair, patience: Patience) -> Option<u64> {
        self.take_ack(process, pair);
        let (peer, announced) = (&pair.peer, self.ring.as_ref()?.area.ring.announced());
        self.settle(process, announced.next);
        let (ring, now) = (self.ring.as_mut().filter(|ring| !ring.pieces.is_empty())?, clock());
        let since = match ring.stalled {
            Some((position, since)) if position == ring.first => since,
            _ => {
                (ring.stalled, ring.inspect_at) = (Some((ring.first, now)), now + INSPECTION_PAUSE);
                now
            }
        };
        let (waited, presence) = (now - since, &peer.arena.live.presence);
        let has_left = patience == Patience::None || presence.server() == Server::Nobody;
        let is_late = waited >= TIMEOUT || patience == Patience::Ticking && presence.server_at(now) == Server::Nobody;
        if !(has_left || is_late || announced.has_declined && announced.next == ring.first) {
            return Some(waited);
        }
        // The target may not have announced its last turn.
        let (gate, is_alive) = (ring.area.ring.progress(), peer.is_alive());
        let mut is_stopped = || {
            let is_time = now >= ring.inspect_at;
            ring.inspect_at = if is_time { now + INSPECTION_PAUSE } else { ring.inspect_at };
            is_time && sys::is_stopped(peer.pid)
        };
        if gate.is_in_turn {
            match is_alive {
                true if is_stopped() => self.revoke(process, pair, waited),
                true => {}
                false => self.give_up(process, pair),
            }
            return Some(waited);
        }
        // Executing a request that only the target can serve tells at most why it waits.
        let needs_target = is_alive && !gate.has_declined && ring.forced != 0 && !is_stopped();
        if ring.is_revoked {
            self.give_up(process, pair);
        } else if self.settle(process, gate.next) && !has_left && !gate.has_declined {
            return Some(0);
        } else if needs_target {
            (!peer.is_present(now)).then(|| peer.ask_to_serve());
            return Some(waited);
        } else if self.take_back(gate) && !has_left {
            (!gate.has_declined && !peer.is_present(now)).then(|| presence.clear());
            // A tick finds a ring that has waited for half of one, on average.
            self.routing.note_miss(now, if patience == Patience::Ticking { 25 * TIMEOUT } else { waited });
        }
        Some(0)
    }

    /// False if there was nothing to take, or the target was quicker.
    fn take_back(&mut self, gate: Progress) -> bool {
        let Some(ring) = self.ring.as_ref().filter(|ring| ring.first == gate.next) else { return false };
        let is_taken = (gate.has_declined || !ring.pieces.is_empty()) && ring.area.ring.take_back(gate, ring.tail());
        if is_taken {
            self.return_all();
        }
        is_taken
    }

    fn return_all(&mut self) {
        let Some(ring) = &mut self.ring else { return };
        ring.sinks.truncate(0);
        while !ring.pieces.is_empty() {
            let piece = ring.remove_piece(&mut self.senders);
            let sender = &mut self.senders[piece.sender as usize];
            if !piece.is_droppable() && matches!(sender.setback, None | Some(Setback::Stuck(_))) {
                sender.setback = Some(Setback::Returned { psn: piece.psn, offset: piece.offset });
                self.senders.give_news(piece.sender as usize);
            }
        }
    }

    /// The target has just been seen stopped in a turn.
    #[cold]
    fn revoke(&mut self, process: &Process, pair: &Pair, waited: u64) {
        let (peer, Some(ring)) = (&pair.peer, &mut self.ring) else { return };
        self.routing.stop();
        if peer.arena.published.has_revocable_turns.load(Relaxed) == 0 || !peer.is_reachable(process) {
            for piece in ring.pieces.iter() {
                let setback = &mut self.senders[piece.sender as usize].setback;
                if matches!(setback, None | Some(Setback::Stuck(_))) {
                    *setback = Some(Setback::Stuck(Duration::from_nanos(waited)));
                    self.senders.give_news(piece.sender as usize);
                }
            }
            return;
        }
        ring.is_revoked = true;
        ring.area.requester.is_revoked.store(1, SeqCst);
        fence(SeqCst);
        // It may have been resumed before the flag was set. The next look then finds its turn over, or it stopped again.
        if sys::is_stopped(peer.pid) {
            self.give_up(process, pair);
        }
    }

    /// Finds out how far a target got that will change nothing more, and takes the rest back.
    #[cold]
    fn give_up(&mut self, process: &Process, pair: &Pair) {
        let (peer, Some(ring)) = (&*pair.peer, &self.ring) else { return };
        let mut served = ring.area.ring.progress().next;
        let next = Some(served.wrapping_sub(ring.first) as usize).filter(|&index| index < ring.pieces.len());
        let piece = next.map(|index| ring.pieces[index]);
        let expected = piece.and_then(|piece| {
            let qpn = self.senders[piece.sender as usize].responder?;
            let number = shm::process_of(qpn);
            let owner = if number == peer.id.number() { pair.peer.clone() } else { process.peer(number)? };
            Some(Responder::new(&owner, qpn)?.live.expected())
        });
        // A connection's request takes effect just before the gate counts it.
        if piece.zip(expected).is_some_and(|(piece, expected)| piece.ends_request && expected.psn() == piece.next_psn) {
            served = served.wrapping_add(1);
        }
        ring.undo_claim(peer, served, expected);
        if let Some(_held) = peer.arena.atomic_locks().find_map(|lock| lock.take_from_turn(process.id)) {
            let atomic = &ring.area.atomic;
            if atomic.position.load(Acquire) == pending_mark(served.wrapping_sub(1)) {
                peer.finish_atomic(process, atomic.address.load(Relaxed), atomic.value.load(Relaxed));
            }
        }
        self.settle(process, served);
        self.return_all();
        self.routing.stop();
        self.close();
    }
}

impl OpenRing {
    /// Gives back a receive that the target has claimed for the request at this position, and not recorded as that request's.
    fn undo_claim(&self, target: &Peer, position: u32, expected: Option<Expected>) {
        let pending = &self.area.claim;
        if pending.position.load(Acquire) == pending_mark(position)
            && let Some(receives) = target.arena.open_receives(pending.queue.load(Relaxed) as usize)
            && expected.is_none_or(|expected| expected.receive(receives.epoch()).is_none())
            && receives.unclaim(pending.receive.load(Relaxed), Claimant::turn_of_ring(self.index))
        {
            pending.position.store(0, Release);
        }
    }
}

/// What [`shm::RingArea::atomic`] and [`shm::RingArea::claim`] hold for the request at this position.
#[inline(always)]
pub fn pending_mark(position: u32) -> u64 {
    1 << 32 | u64::from(position)
}
