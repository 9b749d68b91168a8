//! What a link over a network does with a request that has arrived: the responder's side of memory and receive queue.
//!
//! The checks are the arena's, the same that a peer on this host makes. The caller holds the queue pair's lock and a mark.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use arrayvec::ArrayVec;
use smallvec::SmallVec;
use sys::{Backoff, Direction, Extent, MAX_PIECES, Span};
use wire::{Qpn, WcStatus};

use super::local::claim;
use crate::arena::{Arrival, Claimant, process_of, slot_of};
use crate::limits::MAX_QP;
use crate::{Access, CompletionFlags, CompletionQueue, Extra, KeyFault, QueuePair, Refusal, Remote, Sge, Transport};

/// A receive that a message is filling. It has left the shared ring, so that the ring can change meanwhile.
pub struct Claimed {
    pub id: u64,
    pub cq: Arc<CompletionQueue>,
    list: SmallVec<[Sge; 2]>,
    domain: u32,
}

pub struct Recipient<'a> {
    pub qp: &'a QueuePair,
    /// XRC: the shared receive queue that the request names.
    pub srq: u32,
    pub claimed: &'a mut Option<Claimed>,
}

impl Recipient<'_> {
    /// The receive queue's index, and the domain whose keys the request may use.
    #[inline]
    fn inbox(&self) -> Result<(usize, u32), Refusal> {
        let (device, record) = (self.qp.device, self.qp.record);
        if self.qp.transport != Transport::XrcReceive {
            return Ok((record.queue.load(Relaxed) as usize, self.qp.domain));
        }
        let (number, index) = (Qpn::new(self.srq), MAX_QP + slot_of(Qpn::new(self.srq)));
        let queue = &device.arena().published.queues[index];
        let is_ours = process_of(number) == device.id.number()
            && queue.xrc_domain.load(SeqCst) == record.xrc_domain.load(Relaxed);
        is_ours.then(|| (index, queue.domain.load(Relaxed))).ok_or(Refusal::NoSuchSrq(self.srq))
    }

    /// The range that an rkey opens, and whether it is paged on demand.
    #[inline]
    pub fn open(&self, remote: Remote, length: u32, needs: Access) -> Result<(Extent, bool), Refusal> {
        self.qp.record.allows(needs)?;
        // A request for no bytes names no memory, so its key is not looked at.
        if length == 0 {
            return Ok((Extent::default(), false));
        }
        let claimant = Claimant { domain: self.inbox()?.1, responder: Some(self.qp.qpn) };
        let resolved = self.qp.device.arena().resolve(remote.rkey.0, claimant, remote.address, length.into(), needs);
        resolved
            .map(|resolved| (resolved.extent, resolved.is_on_demand()))
            .map_err(|fault| Refusal::Key(remote.rkey, fault))
    }

    #[inline]
    fn copy(&self, remote: Remote, needs: Access, direction: Direction, bytes: Span<'_>) -> Result<(), Refusal> {
        let (extent, on_demand) = self.open(remote, bytes.len() as u32, needs)?;
        self.qp
            .device
            .copy_own(direction, bytes, &[extent], on_demand)
            .map_err(|fault| Refusal::Key(remote.rkey, fault))
    }

    #[inline]
    pub fn write(&self, remote: Remote, bytes: &[u8]) -> Result<(), Refusal> {
        self.copy(remote, Access::REMOTE_WRITE, Direction::ToPeer, Span::source(bytes))
    }

    #[inline]
    pub fn read(&self, remote: Remote, bytes: &mut [u8]) -> Result<(), Refusal> {
        self.copy(remote, Access::REMOTE_READ, Direction::FromPeer, Span::sink(bytes))
    }

    /// Replaces an aligned word, atomically among all RDMA requests, and returns what it was.
    pub fn update(&self, remote: Remote, needs: Access, change: impl Fn(u64) -> u64) -> Result<u64, Refusal> {
        let (device, address) = (self.qp.device, self.open(remote, 8, needs)?.0.address);
        let mut backoff = Backoff::default();
        let _held = loop {
            match device.arena().atomic_lock(address).lock_briefly(device) {
                Some(held) => break held,
                None => backoff.wait(),
            }
        };
        let mut old = [0; 8];
        self.copy(remote, needs, Direction::FromPeer, Span::sink(&mut old))?;
        let new = change(u64::from_ne_bytes(old)).to_ne_bytes();
        if new != old {
            self.copy(remote, needs, Direction::ToPeer, Span::source(&new))?;
        }
        Ok(u64::from_ne_bytes(old))
    }

    /// Takes the next receive, unless one is in hand. False if none is posted.
    pub fn claim(&mut self) -> Result<bool, Refusal> {
        if self.claimed.is_some() {
            return Ok(true);
        }
        let (device, (queue, _)) = (self.qp.device, self.inbox()?);
        let arena = device.arena();
        let cq = match self.qp.receive_cq() {
            Some(cq) => Some(cq.clone()),
            None => device.srqs.get(queue - MAX_QP).and_then(|srq| srq.xrc.as_ref().map(|(_, cq)| cq.clone())),
        };
        let (Some(cq), Some(receives)) = (cq, arena.open_receives(queue)) else { return Ok(false) };
        let Some(receive) =
            std::iter::from_fn(|| receives.peek()).find(|receive| claim(arena, queue, &receives, receive))
        else {
            return Ok(false);
        };
        *self.claimed = Some(Claimed {
            id: receive.id(),
            cq,
            list: receive.list().collect(),
            domain: receives.record.domain.load(Relaxed),
        });
        receives.release(&receive, true);
        Ok(true)
    }

    /// Puts bytes into the receive in hand. If they cannot go there, that receive completes with an error.
    #[inline]
    pub fn place(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Refusal> {
        let (device, Some(claimed)) = (self.qp.device, self.claimed.as_ref()) else { return Ok(()) };
        let (mut extents, mut on_demand) = (ArrayVec::<Extent, MAX_PIECES>::new(), false);
        let fits = device.arena().scatter(
            claimed.domain,
            claimed.list.iter().copied(),
            offset,
            bytes.len() as u32,
            |extent, paged| {
                extents.push(extent);
                on_demand |= paged;
            },
        );
        let blame = |fault: KeyFault| Refusal::ReceiveKey(claimed.list[0].lkey, fault);
        let placed = fits
            .and_then(|()| device.copy_own(Direction::ToPeer, Span::source(bytes), &extents, on_demand).map_err(blame));
        placed.inspect_err(|refusal| self.spoil(refusal.receive_status().unwrap_or(WcStatus::LocalAccess)))
    }

    /// Ends the receive in hand, if there is one, with an error.
    pub fn spoil(&mut self, status: WcStatus) {
        if let Some(claimed) = self.claimed.take() {
            claimed.cq.push(crate::Completion::new(claimed.id, self.qp.qpn, crate::Opcode::Receive, status), true);
        }
    }

    /// Completes the receive in hand. `arrival` need not say what `extra` does.
    pub fn finish(&mut self, arrival: Arrival, extra: Extra, solicited: bool) -> Result<(), Refusal> {
        if let Extra::Invalidate(rkey) = extra {
            let arena = self.qp.device.arena();
            if let Err(fault) = arena.check_invalidate(rkey, self.inbox()?.1, self.qp.qpn) {
                self.spoil(WcStatus::LocalAccess);
                return Err(Refusal::Key(rkey, fault));
            }
            arena.invalidate(rkey);
        }
        let (extra, flags): (u32, CompletionFlags) = extra.in_completion();
        if let Some(claimed) = self.claimed.take() {
            let arrival = Arrival { extra, flags: arrival.flags | flags, ..arrival };
            claimed.cq.push(arrival.completion(claimed.id, WcStatus::Success), solicited);
        }
        Ok(())
    }
}
