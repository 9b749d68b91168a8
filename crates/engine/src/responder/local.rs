//! A responder of this process, which takes a request packet by packet. The caller holds a hazard.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shm::{Claimant, Place, RecvCompletion, slot_of};
use smallvec::SmallVec;
use sys::{Direction, Span};
use verbs::{Access, NakReason, Remote, Sge, Transport};

use super::executor::{self, Buffers, Fragment, InHand, Memory, Message, Unserved};
use super::{Claim, Responder};
use crate::cq::{CompletionQueue, CqTable};
use crate::process::{MemoryFault, Peer, Process, Ranges};

/// How long an atomic waits for a lock that cannot be broken. All of the process's network input waits with it.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// A receive that a message is filling.
pub struct Claimed {
    slot: Slot,
    cq: Arc<CompletionQueue>,
    list: SmallVec<[Sge; 2]>,
    domain: u32,
}

/// What has become of a claimed receive's slot in the shared ring.
enum Slot {
    /// A connection's, so that the ring can change between packets.
    Released { id: u64 },
    /// A datagram's, so that no later one completes before it.
    Kept(Place),
}

/// With what must happen before the program sees a successful completion.
struct Ending<F>(Claimed, Option<F>);

impl<F: FnOnce()> InHand for Ending<F> {
    #[inline(always)]
    fn commit(&mut self, outcome: Result<(), Unserved>) -> Result<(), Unserved> {
        self.1.take().filter(|_| outcome.is_ok()).into_iter().for_each(|on_success| on_success());
        Ok(())
    }

    #[inline(always)]
    fn publish(self, completion: &RecvCompletion, solicited: bool) {
        let mut producer = self.0.cq.producer(true);
        match self.0.slot {
            Slot::Kept(place) => producer.push_in_order(place, completion, solicited),
            Slot::Released { id } => producer.push_receive(id, completion, solicited),
        }
        producer.finish();
    }
}

/// Plain copies for ordinary memory of this process, and the kernel's for any other.
struct AtOnce<'a>(&'a Process);

impl Memory for AtOnce<'_> {
    #[inline(always)]
    fn copy(&mut self, ranges: &mut Ranges<'_>, direction: Direction, bytes: &[Span<'_>]) -> Result<(), Unserved> {
        ranges.transfer(self.0, direction, bytes).map_err(Unserved::Memory)
    }
}

/// A packet cannot be put off, so whatever keeps it from taking effect refuses it.
fn refusal(unserved: Unserved) -> NakReason {
    if let Unserved::Refused(reason) = unserved { reason } else { NakReason::OutOfReach }
}

/// Repeats a step on another process's memory, for as long as that process revokes it.
#[inline(always)]
fn persist<T>(mut step: impl FnMut() -> Result<T, Unserved>) -> Result<T, NakReason> {
    loop {
        match step() {
            Err(Unserved::Memory(MemoryFault::Revoked)) => {}
            outcome => return outcome.map_err(refusal),
        }
    }
}

pub struct LocalResponder<'a> {
    pub responder: Responder<'a>,
    cqs: &'a CqTable,
    /// XRC: the shared receive queue that the request names.
    srq: u32,
    /// The process whose memory the request names. Only on XRC can that be another, and its receives are not for this type.
    host: &'a Peer,
    claimed: &'a mut Option<Claimed>,
}

impl<'a> LocalResponder<'a> {
    #[inline]
    pub fn new(cqs: &'a CqTable, responder: Responder<'a>, srq: u32, claimed: &'a mut Option<Claimed>) -> Self {
        Self { responder, cqs, srq, host: &cqs.process.own, claimed }
    }

    /// For a shared receive queue of another process, on which the caller holds a hazard too.
    pub fn with_host(self, host: &'a Peer) -> Self {
        Self { host, ..self }
    }

    #[inline]
    pub fn aimed(&self) -> Result<Responder<'a>, NakReason> {
        let is_xrc = self.responder.record.transport.load(Relaxed) == Transport::XrcReceive as u8;
        if is_xrc { self.responder.with_srq(self.srq, Some(self.host)) } else { Ok(self.responder) }
    }

    #[inline]
    pub fn open(&self, remote: Remote, length: u32, needs: Access) -> Result<(), NakReason> {
        self.aimed()?.open(remote, length, needs).map(drop)
    }

    #[inline]
    fn copy(&self, remote: Remote, direction: Direction, bytes: Span<'_>) -> Result<(), NakReason> {
        let (responder, memory) = (self.aimed()?, &mut AtOnce(&self.cqs.process));
        persist(|| executor::place(memory, &responder, Buffers::at(remote, direction), Fragment::of(&bytes, 0)))
    }

    #[inline]
    pub fn write(&self, remote: Remote, bytes: &[u8]) -> Result<(), NakReason> {
        self.copy(remote, Direction::ToPeer, Span::source(bytes))
    }

    #[inline]
    pub fn read(&self, remote: Remote, bytes: &mut [u8]) -> Result<(), NakReason> {
        self.copy(remote, Direction::FromPeer, Span::sink(bytes))
    }

    /// Replaces a word, atomically among all RDMA requests, and returns what it was.
    pub fn update(&self, remote: Remote, needs: Access, change: impl Fn(u64) -> u64) -> Result<u64, NakReason> {
        let (responder, process) = (self.aimed()?, &*self.cqs.process);
        let lock = |_: &mut AtOnce<'_>, address| {
            let (arena, mut since) = (&responder.host().arena, None);
            loop {
                match arena.atomic_lock(address).lock_briefly(process, process.next_serial()) {
                    Ok(held) => return Ok(held),
                    Err(holder)
                        if since.get_or_insert_with(Instant::now).elapsed() > LOCK_TIMEOUT
                            && process.stopped(holder).is_some() =>
                    {
                        return Err(NakReason::Locked.into());
                    }
                    Err(_) => responder.host().ask_to_break_locks(),
                }
            }
        };
        persist(|| {
            executor::update(
                &mut AtOnce(process),
                &responder,
                (remote, needs),
                &change,
                lock,
                |memory, _held, word, values| executor::write_word(memory, word, values),
            )
        })
    }

    /// Takes the next receive, unless one is in hand. False if none is posted.
    pub fn claim(&mut self) -> Result<bool, NakReason> {
        self.claim_for(0)
    }

    /// As [`Self::claim`], for a datagram of this length.
    pub fn claim_for(&mut self, length: u32) -> Result<bool, NakReason> {
        if self.claimed.is_some() {
            return Ok(true);
        }
        let responder = self.aimed()?;
        let receives = responder.host().arena.open_receives(responder.queue());
        let Some((receives, cq)) = receives.zip(self.cqs.queues.get(responder.cq())) else { return Ok(false) };
        while let Some(receive) = receives.peek() {
            responder.check_datagram_fits(&receive, length)?;
            if responder.claim(&receives, &receive, Claimant::UNNAMED) {
                let (id, list, domain) = (receive.id(), receive.list().collect(), receives.domain());
                let slot = if receives.is_ordered() {
                    Slot::Kept(Claim { receives, receive, epoch: receives.epoch() }.place(&responder))
                } else {
                    receives.release(&receive);
                    Slot::Released { id }
                };
                *self.claimed = Some(Claimed { slot, cq, list, domain });
                return Ok(true);
            }
        }
        responder.record.transport().is_reliable().then(|| receives.live.note_miss());
        self.cqs.process.counters.per_qp[slot_of(responder.qpn)].out_of_buffer.add(1);
        Ok(false)
    }

    /// Puts bytes into the receive in hand. If they cannot go there, that receive completes with an error.
    #[inline]
    pub fn place(&mut self, offset: u32, bytes: Span<'_>) -> Result<(), NakReason> {
        let Some(Claimed { list, domain, .. }) = &self.claimed else { return Ok(()) };
        let (buffers, memory) = (Buffers::Receive(*domain, list.iter().copied()), &mut AtOnce(&self.cqs.process));
        let placed = executor::place(memory, &self.aimed()?, buffers, Fragment::of(&bytes, offset));
        placed.map_err(refusal).inspect_err(|&reason| self.fail_receive(reason.into()))
    }

    /// Checks that a whole message fits the receive in hand, which otherwise completes with an error.
    pub fn check_room(&mut self, length: u32) -> Result<(), NakReason> {
        let Some(Claimed { list, domain, .. }) = &self.claimed else { return Ok(()) };
        let aimed = self.aimed()?;
        let fits = Ranges::new(aimed.host()).scatter(*domain, list.iter().copied(), 0, length).map(drop);
        fits.inspect_err(|&reason| self.fail_receive(reason.into()))
    }

    /// Flushes the receive in hand, if there is one.
    pub fn abandon_receive(&mut self) {
        self.fail_receive(Unserved::LostReceive);
    }

    #[cold]
    fn fail_receive(&mut self, cause: Unserved) {
        if let Some(claimed) = self.claimed.take() {
            let message = Message::new(wire::Qpn::new(0), 0);
            let _ = executor::complete(Ending(claimed, None::<fn()>), &self.responder, &message, Err(cause));
        }
    }

    /// A write with immediate data has been refused. If it has used up a receive, that ends with an error.
    #[cold]
    pub fn refuse_immediate(&mut self, reason: NakReason, length: u32) {
        if self.responder.spends_receive(reason, length) && self.host.is_own() && self.claim() == Ok(true) {
            self.fail_receive(reason.into());
        }
    }

    /// Completes the receive in hand. `on_success` runs before the program can see the completion.
    #[inline]
    pub fn finish(&mut self, message: &Message, on_success: impl FnOnce()) -> Result<(), NakReason> {
        let (responder, Some(claimed)) = (self.aimed()?, self.claimed.take()) else { return Ok(()) };
        executor::complete(Ending(claimed, Some(on_success)), &responder, message, Ok(())).map_err(refusal)
    }
}
