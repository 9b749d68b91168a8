//! Writes, reads, atomics and flushes: requests that name the peer's memory by an rkey.

use std::sync::Arc;

use sys::{Direction, Extent, Span};

use super::deliver::Inbox;
use super::{Errand, Obstacle};
use crate::arena::{Claimant, Resolved};
use crate::peer::Mapped;
use crate::{Extra, Operation, Refusal};

/// A checked range of the peer's memory.
struct Target<'a> {
    inbox: &'a Inbox<'a>,
    errand: &'a Errand<'a>,
    extent: Extent,
    /// The same bytes in our own address space, if they are shared memory.
    mapped: Option<Span<'a>>,
    on_demand: bool,
}

impl Target<'_> {
    #[inline]
    fn transfer(&self, direction: Direction, local: &[Span<'_>]) -> Result<(), Obstacle> {
        match (self.mapped, direction) {
            (Some(span), Direction::ToPeer) => sys::copy(local, &[span]),
            (Some(span), Direction::FromPeer) => sys::copy(&[span], local),
            (None, _) => {
                return self
                    .inbox
                    .host
                    .transfer(self.errand.device, direction, local, &[self.extent], self.on_demand)
                    .map_err(Obstacle::Memory);
            }
        }
        Ok(())
    }

    /// Replaces the word, and returns what it was. The lock is what makes it atomic among all RDMA requests.
    fn update(&self, change: impl Fn(u64) -> u64) -> Result<[u8; 8], Obstacle> {
        let _held = self
            .inbox
            .host
            .arena
            .atomic_lock(self.extent.address)
            .lock_briefly(self.errand.device)
            .ok_or(Obstacle::Busy)?;
        if let Some(old) = self.mapped.and_then(|span| span.update_word(&change)) {
            return Ok(old.to_ne_bytes());
        }
        let mut old = [0; 8];
        self.transfer(Direction::FromPeer, &[Span::sink(&mut old)])?;
        let new = change(u64::from_ne_bytes(old)).to_ne_bytes();
        if new != old {
            self.transfer(Direction::ToPeer, &[Span::source(&new)])?;
        }
        Ok(old)
    }
}

impl Inbox<'_> {
    #[inline]
    pub(super) fn access(&self, errand: &Errand<'_>, mapped: &mut Option<Arc<Mapped>>) -> Result<(), Obstacle> {
        let Errand { device, request, local, .. } = *errand;
        let Some((remote, needs)) = request.operation.remote() else { return Ok(()) };
        let length = match request.operation {
            Operation::Atomic(..) | Operation::AtomicWrite(_) if remote.address % 8 != 0 => {
                return Err(Refusal::Misaligned(remote.address).into());
            }
            Operation::Atomic(..) => 8,
            Operation::Flush { length, .. } => length.unwrap_or(1),
            _ => local.length,
        };
        self.responder.record.allows(needs)?;
        let mut target = Target {
            inbox: self,
            errand,
            extent: Extent::default(),
            mapped: None,
            on_demand: local.on_demand.is_some(),
        };
        // A request for no bytes names no memory, so its key is not looked at.
        if length != 0 {
            let claimant = Claimant { domain: self.domain, responder: Some(self.responder.qpn) };
            let resolved = self.host.arena.resolve(remote.rkey.0, claimant, remote.address, length.into(), needs);
            let resolved = resolved.map_err(|fault| Refusal::Key(remote.rkey, fault))?;
            (target.extent, target.on_demand) = (resolved.extent, target.on_demand || resolved.is_on_demand());
            if resolved.grant.backing != 0 && !target.on_demand && !self.host.is_own() {
                target.mapped = self.mapping(&resolved, mapped);
            }
            let own_side = local.spans.iter().map(|&span| Extent::from(span));
            if !self.host.settle(device, [resolved.extent].into_iter()) || !device.own.settle(device, own_side) {
                return Err(Obstacle::Busy);
            }
        }
        match request.operation {
            Operation::Write(_, None) => target.transfer(Direction::ToPeer, &local.spans),
            Operation::Read(_) => target.transfer(Direction::FromPeer, &local.spans),
            _ => self.access_with_more(&target),
        }
    }

    #[inline(never)]
    fn access_with_more(&self, target: &Target<'_>) -> Result<(), Obstacle> {
        let Errand { device, request, local, .. } = *target.errand;
        match request.operation {
            Operation::Write(_, Some(data)) => {
                let message = target.errand.message(Extra::Immediate(data), true);
                self.delivery(target.errand, &message)?.write(|| target.transfer(Direction::ToPeer, &local.spans))
            }
            Operation::Atomic(_, atomic) => {
                let old = target.update(|old| atomic.apply(old))?;
                local.copy_part(device, 0, Direction::ToPeer, Span::source(&old)).map_err(Obstacle::Failed)
            }
            Operation::AtomicWrite(_) => {
                let mut word = [0; 8];
                local.copy_part(device, 0, Direction::FromPeer, Span::sink(&mut word)).map_err(Obstacle::Failed)?;
                target.update(|_| u64::from_ne_bytes(word)).map(drop)
            }
            // Every earlier write is in the peer's memory already, which is all that a flush asks.
            _ => Ok(()),
        }
    }

    #[inline]
    fn mapping<'m>(&self, resolved: &Resolved, last: &'m mut Option<Arc<Mapped>>) -> Option<Span<'m>> {
        if last.as_ref().is_none_or(|last| !last.is_for(self.host, resolved)) {
            *last = Some(self.host.map(resolved));
        }
        last.as_ref()?.span(resolved)
    }
}
