//! A responder of this process, which takes a request packet by packet. The caller holds a hazard.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shm::RecvCompletion;
use smallvec::SmallVec;
use sys::{Backoff, Direction, Span};
use verbs::{Access, Completion, ImmOrInvalidate, KeyFault, NakReason, Opcode, Remote, Sge, Transport};
use wire::WcStatus;

use super::Responder;
use crate::cq::{CompletionQueue, CqTable};
use crate::process::{MemoryFault, Peer, Ranges};

/// A receive that a message is filling. It has left the shared ring, so that the ring can change meanwhile.
pub struct Claimed {
    id: u64,
    cq: Arc<CompletionQueue>,
    list: SmallVec<[Sge; 2]>,
    domain: u32,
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
    pub fn open(&self, remote: Remote, length: u32, needs: Access) -> Result<Ranges<'a>, NakReason> {
        Ok(Ranges::new(self.host, self.aimed()?.open(remote, length, needs)?))
    }

    #[inline]
    pub fn copy(&self, remote: Remote, needs: Access, direction: Direction, bytes: Span<'_>) -> Result<(), NakReason> {
        loop {
            match self.open(remote, bytes.len() as u32, needs)?.transfer(&self.cqs.process, direction, &[bytes]) {
                Err(MemoryFault::Revoked) => {}
                copied => return copied.map_err(|fault| Self::refusal(remote, fault)),
            }
        }
    }

    fn refusal(remote: Remote, fault: MemoryFault) -> NakReason {
        if fault == MemoryFault::Denied {
            NakReason::OutOfReach
        } else {
            NakReason::Key(remote.rkey, KeyFault::Unmapped)
        }
    }

    #[inline]
    pub fn write(&self, remote: Remote, bytes: &[u8]) -> Result<(), NakReason> {
        self.copy(remote, Access::REMOTE_WRITE, Direction::ToPeer, Span::source(bytes))
    }

    #[inline]
    pub fn read(&self, remote: Remote, bytes: &mut [u8]) -> Result<(), NakReason> {
        self.copy(remote, Access::REMOTE_READ, Direction::FromPeer, Span::sink(bytes))
    }

    /// Replaces a word, atomically among all RDMA requests, and returns what it was. `None` if a stopped peer is in the way.
    pub fn try_update(
        &self,
        remote: Remote,
        needs: Access,
        change: impl Fn(u64) -> u64,
    ) -> Result<Option<u64>, NakReason> {
        let responder = self.aimed()?;
        let word = Ranges::new(responder.host(), responder.open_word(remote, needs)?);
        match responder.update(&self.cqs.process, (&word, None), change) {
            Err(MemoryFault::Revoked) => Ok(None),
            updated => updated.map_err(|fault| Self::refusal(remote, fault)),
        }
    }

    /// As [`Self::try_update`], for a request that cannot be put off.
    pub fn update(&self, remote: Remote, needs: Access, change: impl Fn(u64) -> u64) -> Result<u64, NakReason> {
        let mut backoff = Backoff::default();
        loop {
            match self.try_update(remote, needs, &change)? {
                Some(old) => return Ok(old),
                None => backoff.wait(),
            }
        }
    }

    /// Takes the next receive, unless one is in hand. False if none is posted.
    pub fn claim(&mut self) -> Result<bool, NakReason> {
        if self.claimed.is_none() {
            let responder = self.aimed()?;
            let receives = responder.host().arena.open_receives(responder.queue());
            *self.claimed = receives.zip(self.cqs.queues.get(responder.cq())).and_then(|(receives, cq)| {
                let Some(receive) =
                    std::iter::from_fn(|| receives.peek()).find(|next| responder.claim(&receives, next))
                else {
                    responder.record.transport().is_reliable().then(|| receives.note_miss());
                    return None;
                };
                let claimed = Claimed { id: receive.id(), cq, list: receive.list().collect(), domain: receives.domain };
                receives.release(&receive);
                Some(claimed)
            });
        }
        Ok(self.claimed.is_some())
    }

    /// Puts bytes into the receive in hand. If they cannot go there, that receive completes with an error.
    #[inline]
    pub fn place(&mut self, offset: u32, bytes: Span<'_>) -> Result<(), NakReason> {
        let Some(Claimed { list, domain, .. }) = &self.claimed else { return Ok(()) };
        let buffers = self.aimed()?.scatter(*domain, list.iter().copied(), offset, bytes.len() as u32);
        let placed = buffers.and_then(|buffers| {
            let copied = buffers.copy_own(&self.cqs.process, Direction::ToPeer, bytes);
            copied.map_err(|fault| NakReason::ReceiveKey(list[0].lkey, fault))
        });
        placed.inspect_err(|reason| self.fail_receive(reason.receive_status().unwrap_or(WcStatus::LocalAccess)))
    }

    /// Checks that a whole message fits the receive in hand, which otherwise completes with an error.
    pub fn check_room(&mut self, length: u32) -> Result<(), NakReason> {
        let Some(Claimed { list, domain, .. }) = &self.claimed else { return Ok(()) };
        let fits = self.aimed()?.scatter(*domain, list.iter().copied(), 0, length).map(drop);
        fits.inspect_err(|reason| self.fail_receive(reason.receive_status().unwrap_or(WcStatus::LocalAccess)))
    }

    /// Ends the receive in hand, if there is one, with an error.
    pub fn fail_receive(&mut self, status: WcStatus) {
        if let Some(claimed) = self.claimed.take() {
            claimed.cq.push(Completion::new(claimed.id, self.responder.qpn, Opcode::Receive, status), true);
        }
    }

    /// A write with immediate data has been refused. If it has used up a receive, that ends with an error.
    #[cold]
    pub fn refuse_immediate(&mut self, reason: NakReason, length: u32) {
        if self.responder.spends_receive(reason, length) && self.host.is_own() && self.claim() == Ok(true) {
            self.fail_receive(WcStatus::LocalAccess);
        }
    }

    /// Completes the receive in hand. `received` need not say what `extra` does. `on_success` runs before the program can
    /// see the completion.
    pub fn finish(
        &mut self,
        received: RecvCompletion,
        extra: ImmOrInvalidate,
        solicited: bool,
        on_success: impl FnOnce(),
    ) -> Result<(), NakReason> {
        if let ImmOrInvalidate::Invalidate(rkey) = extra {
            self.aimed()?.check_invalidate(rkey).inspect_err(|_| self.fail_receive(WcStatus::LocalAccess))?;
            self.cqs.process.arena.invalidate(rkey);
        }
        on_success();
        let (extra, flags) = extra.in_completion();
        if let Some(claimed) = self.claimed.take() {
            let received = RecvCompletion { extra, flags: received.flags | flags, ..received };
            let mut completion = received.completion(claimed.id);
            self.cqs.process.set_origin(&mut completion);
            claimed.cq.push(completion, solicited);
        }
        Ok(())
    }
}
