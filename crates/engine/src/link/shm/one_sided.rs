//! Writes, reads, atomics and flushes: requests that name the peer's memory by an rkey.

use std::sync::Arc;

use sys::{Direction, Span};
use verbs::{ImmOrInvalidate, NakReason, Operation};

use super::{Transfer, Undelivered};
use crate::process::{Mapped, MemoryFault, Ranges};
use crate::responder::Responder;

impl Transfer<'_> {
    /// A write with immediate data may use up a receive though it is refused.
    #[cold]
    fn refuse_access(&self, responder: &Responder<'_>, reason: NakReason) -> Undelivered {
        if let Operation::Write(_, Some(data)) = self.request.operation
            && responder.spends_receive(reason, self.local.length)
        {
            let message = self.message(ImmOrInvalidate::Immediate(data), true);
            let spent = self.delivery(responder, &message).and_then(|delivery| delivery.write(|| Err(reason.into())));
            if let Err(Undelivered::Busy) = spent {
                return Undelivered::Busy;
            }
        }
        reason.into()
    }

    /// Returns whether the kernel was needed.
    #[inline]
    pub(super) fn access(
        &self,
        responder: &Responder<'_>,
        last: &mut Option<Arc<Mapped>>,
    ) -> Result<bool, Undelivered> {
        let (&Self { process, request, local, .. }, host) = (self, responder.host());
        let Some((remote, needs)) = request.operation.remote() else { return Ok(false) };
        let range = match request.operation {
            Operation::Atomic(..) | Operation::AtomicWrite(_) => responder.open_word(remote, needs)?,
            Operation::Flush { length, .. } => responder.open(remote, length.unwrap_or(1), needs)?,
            _ => responder.open(remote, local.length, needs).map_err(|reason| self.refuse_access(responder, reason))?,
        };
        let mut ranges = Ranges::new(host, range);
        ranges.on_demand |= local.on_demand.is_some();
        let mapped = range.filter(|_| !ranges.on_demand).and_then(|range| host.mapped(&range, last));
        let is_flush = matches!(request.operation, Operation::Flush { .. });
        if !responder.is_unchanged() {
            return Err(Undelivered::Busy);
        } else if mapped.is_none() && !is_flush && !ranges.are_reachable(process) {
            return Err(Undelivered::Memory(MemoryFault::Denied));
        }
        let copy = |direction| {
            match (mapped, direction) {
                (Some(span), Direction::ToPeer) => sys::copy(&local.spans, &[span]),
                (Some(span), Direction::FromPeer) => sys::copy(&[span], &local.spans),
                (None, _) => ranges.transfer(process, direction, &local.spans).map_err(Undelivered::Memory)?,
            }
            Ok(())
        };
        let update = |change: &dyn Fn(u64) -> u64| {
            responder.update(process, (&ranges, mapped), change).map_err(Undelivered::Memory)?.ok_or(Undelivered::Busy)
        };
        let outcome = match request.operation {
            Operation::Write(_, None) => copy(Direction::ToPeer),
            Operation::Read(_) => copy(Direction::FromPeer),
            Operation::Write(_, Some(data)) => {
                let message = self.message(ImmOrInvalidate::Immediate(data), true);
                self.delivery(responder, &message)?.write(|| copy(Direction::ToPeer))
            }
            Operation::Atomic(_, atomic) => {
                let old = update(&|old| atomic.apply(old))?.to_ne_bytes();
                local.copy_part(process, 0, Direction::ToPeer, Span::source(&old)).map_err(Undelivered::Failed)
            }
            Operation::AtomicWrite(_) => {
                let mut word = [0; 8];
                local.copy_part(process, 0, Direction::FromPeer, Span::sink(&mut word)).map_err(Undelivered::Failed)?;
                update(&|_| u64::from_ne_bytes(word)).map(drop)
            }
            // Every earlier write is in the peer's memory already, which is all that a flush asks.
            _ => Ok(()),
        };
        outcome.map(|()| mapped.is_none() && !is_flush)
    }
}
