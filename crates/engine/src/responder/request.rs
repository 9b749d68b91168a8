//! Executes a request of this host, for the target in a turn of its ring or for the requester.
//!
//! The progress lies in the responder's [`Expected`] word, so either of the two can finish what the other began.

use shm::{Claimant, Expected, Held, Place, Receive, Receives, RecvCompletion};
use sys::Direction;
use verbs::{Access, Operation};
use wire::{Psn, Qpn};

use super::Responder;
use super::executor::{Buffers, Fragment, InHand, Memory, Message, Unserved, complete, place, update};
use crate::process::{MemoryFault, Ranges};

/// Who executes a request of this host: the target in a turn of its ring, or the requester.
pub trait Site<'a>: Memory {
    /// Changes a word of the target's arena. False if another has changed it first.
    fn replace(&mut self, word: &std::sync::atomic::AtomicU64, old: u64, new: u64) -> Result<bool, Unserved>;

    /// Comes when a receive has been found and before it is claimed. After it, [`Self::publish`] cannot fail.
    fn prepare_completion(&mut self, responder: &Responder<'_>, is_sequenced: bool) -> Result<(), Unserved>;

    /// Comes before each try to claim a receive that other senders could claim too.
    #[inline(always)]
    fn begin_claim(&mut self, _queue: usize, _: &Receive<'_>) -> Result<Claimant, Unserved> {
        Ok(Claimant::UNNAMED)
    }

    /// Comes once that receive is claimed and, for a connection, recorded in its [`Expected`] word.
    #[inline(always)]
    fn end_claim(&mut self, _is_sequenced: bool) -> Result<(), Unserved> {
        Ok(())
    }

    /// Returns whether that receive is back in its queue, which it cannot be once a later one has been claimed.
    fn unclaim(&self, receives: &Receives<'_>, position: u32) -> bool {
        receives.unclaim(position, Claimant::UNNAMED)
    }

    fn publish(&mut self, responder: &Responder<'_>, claim: &Claim<'_>, completion: &RecvCompletion, solicited: bool);

    fn lock_word(&mut self, address: u64) -> Result<Held<'a>, Unserved>;

    /// The `write` of [`update`]. It also calls `commit`, which makes the request count as executed.
    fn write_word(
        &mut self,
        held: Held<'a>,
        word: &mut Ranges<'_>,
        values: [u64; 2],
        commit: impl FnOnce(&mut Self) -> Result<(), Unserved>,
    ) -> Result<(), Unserved>;
}

/// A request of this host that has been admitted.
pub struct Request<'a> {
    pub operation: &'a Operation,
    /// Its length is that of the whole request, whether or not a receive is involved.
    pub message: Message,
    /// What an atomic write stores.
    pub word: u64,
    /// The PSN that the responder expects after it. Absent for a datagram, and where a network link counts packets.
    pub next_psn: Option<Psn>,
}

/// A receive that is still in its queue's ring.
pub struct Claim<'a> {
    pub receives: Receives<'a>,
    pub receive: Receive<'a>,
    pub epoch: u32,
}

impl Claim<'_> {
    #[inline(always)]
    pub fn place(&self, responder: &Responder<'_>) -> Place {
        Place { queue: responder.queue(), epoch: self.epoch, slot: self.receive.slot }
    }
}

/// The responder's [`Expected`] word, as last seen.
struct Sequence<'a> {
    responder: &'a Responder<'a>,
    seen: Expected,
    next_psn: Option<Psn>,
}

impl Sequence<'_> {
    /// False if the queue pair has been reset or flushed meanwhile.
    #[inline(always)]
    fn set<'a>(&mut self, site: &mut impl Site<'a>, new: Expected) -> Result<bool, Unserved> {
        let old = std::mem::replace(&mut self.seen, new);
        if self.next_psn.is_none() { Ok(true) } else { site.replace(&self.responder.live.expected, old.0, new.0) }
    }

    #[inline(always)]
    fn after_request(&self) -> Expected {
        self.next_psn.map_or(self.seen, |psn| self.seen.with_psn(psn))
    }

    #[inline(always)]
    fn commit<'a>(&mut self, site: &mut impl Site<'a>) -> Result<(), Unserved> {
        self.set(site, self.after_request()).map(drop)
    }
}

struct Delivery<'d, 'r, S> {
    site: &'d mut S,
    sequence: &'d mut Sequence<'r>,
    claim: &'d Claim<'r>,
    source: Qpn,
}

impl<'a, S: Site<'a>> InHand for Delivery<'_, '_, S> {
    #[inline(always)]
    fn commit(&mut self, outcome: Result<(), Unserved>) -> Result<(), Unserved> {
        let expected = if outcome.is_ok() { self.sequence.after_request() } else { self.sequence.seen };
        if !self.sequence.set(self.site, expected.without_receive())? {
            return Err(Unserved::Busy);
        } else if let Err(Unserved::Refused(reason)) = outcome {
            // Before the completion, so that the program finds the queue pair failed when it sees that.
            self.sequence.responder.refuse(self.source, reason);
        }
        Ok(())
    }

    #[inline(always)]
    fn publish(self, completion: &RecvCompletion, solicited: bool) {
        self.site.publish(self.sequence.responder, self.claim, completion, solicited);
    }
}

/// Takes the next receive, or the one that this connection's message has begun to fill.
#[inline(always)]
fn claim<'a, 'r>(
    site: &mut impl Site<'a>,
    sequence: &mut Sequence<'r>,
    is_first: bool,
    length: u32,
) -> Result<Claim<'r>, Unserved> {
    let (responder, is_sequenced) = (sequence.responder, sequence.next_psn.is_some());
    let receives = responder.host().arena.open_receives(responder.queue()).ok_or(Unserved::Busy)?;
    let epoch = receives.epoch();
    let held = sequence.seen.receive(epoch).filter(|_| is_sequenced).map(|position| receives.at(position));
    let mut receive = match held {
        Some(receive) => receive,
        None if is_sequenced && !is_first => return Err(Unserved::LostReceive),
        None => receives.peek().ok_or(Unserved::NoReceive)?,
    };
    if !is_sequenced {
        responder.check_datagram_fits(&receive, length)?;
    }
    site.prepare_completion(responder, is_sequenced)?;
    if is_sequenced && receives.is_exclusive() {
        // The word comes first, so whoever goes on after a stop between the two stores finds the same receive.
        let (head, position) = (&receives.live.claims.head, u64::from(receive.position));
        if held.is_none() && !sequence.set(site, sequence.seen.with_receive(epoch, receive.position))? {
            return Err(Unserved::Busy);
        }
        site.replace(head, position, u64::from(receive.position.wrapping_add(1)))?;
    } else if held.is_none() {
        while !responder.claim(&receives, &receive, site.begin_claim(responder.queue(), &receive)?) {
            receive = receives.peek().ok_or(Unserved::NoReceive)?;
            responder.check_datagram_fits(&receive, length)?;
        }
        sequence
            .set(site, sequence.seen.with_receive(epoch, receive.position))
            .and_then(|is_set| if is_set { site.end_claim(is_sequenced) } else { Err(Unserved::Busy) })
            .inspect_err(|_| give_back(site, *responder, Claim { receives, receive, epoch }))?;
    }
    Ok(Claim { receives, receive, epoch })
}

#[cold]
fn give_back<'a>(site: &impl Site<'a>, responder: Responder<'_>, Claim { receives, receive, epoch }: Claim<'_>) {
    let arena = &responder.host().arena;
    if receives.epoch() == epoch && !site.unclaim(&receives, receive.position) {
        arena.signal(&arena.live.queues_to_rebuild, responder.queue());
    }
}

/// Executes a fragment of a request. The last one makes the request take effect. Returns what an atomic has found.
#[inline(always)]
pub fn execute<'a>(
    site: &mut impl Site<'a>,
    responder: &Responder<'_>,
    Request { operation, message, word, next_psn }: &Request<'_>,
    fragment: Fragment<'_>,
) -> Result<u64, Unserved> {
    let sequence = &mut Sequence { responder, seen: responder.live.expected(), next_psn: *next_psn };
    let (is_first, is_last) = (fragment.offset == 0, fragment.offset.wrapping_add(fragment.length) == message.length);
    // A fragment is checked for the whole, so that a request which is refused moves nothing.
    let checks_whole = !(is_first && is_last);
    let (written, refusal) = match **operation {
        Operation::Send(_) => (None, None),
        Operation::Write(remote, Some(_)) if !is_first && fragment.length == 0 => (Some(remote), None),
        Operation::Write(remote, Some(_)) => match responder.open(remote, message.length, Access::REMOTE_WRITE) {
            Err(reason) if !responder.spends_receive(reason, message.length) => return Err(reason.into()),
            opened => (Some(remote), opened.err()),
        },
        Operation::Write(remote, None) | Operation::Read(remote) => {
            let is_read = operation.fills_local_memory();
            if checks_whole {
                responder.open(
                    remote,
                    message.length,
                    if is_read { Access::REMOTE_READ } else { Access::REMOTE_WRITE },
                )?;
            }
            place(
                site,
                responder,
                Buffers::at(remote, if is_read { Direction::FromPeer } else { Direction::ToPeer }),
                fragment,
            )?;
            return if is_last { sequence.commit(site).map(|()| 0) } else { Ok(0) };
        }
        _ => return execute_rare(site, *responder, *next_psn, **operation, *word),
    };
    let claim = match (claim(site, sequence, is_first, message.length), refusal) {
        (Err(Unserved::NoReceive | Unserved::Memory(MemoryFault::Denied)), Some(reason)) => return Err(reason.into()),
        (claimed, _) => claimed?,
    };
    let (domain, receive) = (claim.receives.domain(), claim.receive);
    let is_unfit = || Ranges::new(responder.host()).scatter(domain, receive.list(), 0, message.length).err();
    let placed = match if checks_whole && written.is_none() { is_unfit() } else { refusal } {
        Some(reason) => Err(reason.into()),
        None => match written {
            Some(remote) => place(site, responder, Buffers::at(remote, Direction::ToPeer), fragment),
            None => place(site, responder, Buffers::Receive(domain, receive.list()), fragment),
        },
    };
    match placed {
        Ok(()) if !is_last => Ok(0),
        Ok(()) | Err(Unserved::Refused(_) | Unserved::Failed(_)) => {
            complete(Delivery { site, sequence, claim: &claim, source: message.source }, responder, message, placed)
                .map(|()| 0)
        }
        Err(unserved) => {
            // A connection keeps its receive for the next try.
            next_psn.is_none().then(|| give_back(site, *responder, Claim { ..claim }));
            Err(unserved)
        }
    }
}

/// Atomics, atomic writes and flushes.
#[inline(never)]
fn execute_rare<'a, S: Site<'a>>(
    site: &mut S,
    responder: Responder<'_>,
    next_psn: Option<Psn>,
    operation: Operation,
    word: u64,
) -> Result<u64, Unserved> {
    let (responder, Some((remote, needs))) = (&responder, operation.remote()) else { return Ok(0) };
    let sequence = &mut Sequence { responder, seen: responder.live.expected(), next_psn };
    if let Operation::Flush { length, .. } = operation {
        // Every earlier write is in the target's memory already, which is all that a flush asks.
        responder.open(remote, length.unwrap_or(1), needs)?;
        return sequence.commit(site).map(|()| 0);
    }
    let change = |old| if let Operation::Atomic(_, atomic) = operation { atomic.apply(old) } else { word };
    let mut is_committed = false;
    let old = update(site, responder, (remote, needs), change, S::lock_word, |site, held, word, values| {
        is_committed = true;
        site.write_word(held, word, values, |site| sequence.commit(site))
    })?;
    if is_committed { Ok(old) } else { sequence.commit(site).map(|()| old) }
}
