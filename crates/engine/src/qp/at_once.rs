//! Requests that the local link's short ways finish within the posting call. One that they decline is left untouched.

use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use sys::{Direction, Span};
use wire::{Psn, WcStatus};

use super::send::Sender;
use super::{Poster, QpState, QueuePair};
use crate::limits::MAX_WRITES_AT_ONCE;
use crate::link::Link;
use crate::memory::own_span;
use crate::{Opcode, Operation, Payload, PlainWrite, SendFlags};

impl Poster<'_> {
    /// Posts and finishes a request on a connection, if the short way serves it. Otherwise nothing happens.
    #[inline(always)]
    pub fn try_at_once(&mut self, id: u64, flags: SendFlags, operation: Operation, payload: Payload<'_>) -> bool {
        self.qp.try_shortest(&mut self.sender, id, flags, operation, payload)
            || self.try_express(id, flags, &operation, payload)
    }

    #[inline(never)]
    fn try_express(&mut self, id: u64, flags: SendFlags, operation: &Operation, payload: Payload<'_>) -> bool {
        let (qp, sender) = (self.qp, &mut *self.sender);
        if !qp.is_clear_for(sender, 1) {
            return false;
        }
        let Some(length) = qp.express(&mut sender.link, &mut sender.attributes.send_psn, flags, *operation, payload)
        else {
            return false;
        };
        sender.posted = sender.posted.wrapping_add(1);
        qp.complete(sender, (id, flags, operation.opcode()), WcStatus::Success, length);
        true
    }

    /// As [`Self::try_at_once`], for up to [`MAX_WRITES_AT_ONCE`] plain writes, all or none.
    pub fn try_writes(&mut self, writes: &[PlainWrite<'_>]) -> bool {
        let (qp, sender) = (self.qp, &mut *self.sender);
        let spans = writes
            .iter()
            .take(MAX_WRITES_AT_ONCE)
            .map_while(|write| Some((qp.plain_span(write.payload, false)?, write.remote)));
        let spans: ArrayVec<_, MAX_WRITES_AT_ONCE> = spans.collect();
        if spans.len() != writes.len()
            || !qp.is_clear_for(sender, writes.len() as u32)
            || sender.link.local.express_writes(&mut sender.attributes.send_psn, &spans).is_none()
        {
            return false;
        }
        for (write, (span, _)) in writes.iter().zip(spans) {
            sender.posted = sender.posted.wrapping_add(1);
            qp.complete(sender, (write.id, write.flags, Opcode::Write), WcStatus::Success, span.len() as u32);
        }
        true
    }
}

impl QueuePair {
    /// Posts and finishes one small send or write, if the shortest way serves it. Otherwise nothing happens.
    #[inline(always)]
    pub fn try_small(&self, id: u64, flags: SendFlags, operation: Operation, payload: Payload<'_>) -> bool {
        self.prepare_for(operation);
        crate::pacing::note_send();
        let Some(mut sender) = self.sender.try_lock() else { return false };
        !self.has_refused() && self.try_shortest(&mut sender, id, flags, operation, payload)
    }

    /// Starts to take the peer's cache line, if it is known where the request will land.
    #[inline(always)]
    fn prepare_for(&self, operation: Operation) {
        let (hint, address) = match operation {
            Operation::Write(remote, _) => (self.write_distance.load(Relaxed), remote.address as usize),
            _ => (self.next_slot.load(Relaxed), 0),
        };
        if hint != 0 {
            sys::prefetch_address_for_write(hint.wrapping_add(address));
        }
    }

    #[inline(always)]
    fn try_shortest(
        &self,
        sender: &mut Sender,
        id: u64,
        flags: SendFlags,
        operation: Operation,
        payload: Payload<'_>,
    ) -> bool {
        let (true, Some(local)) = (self.is_clear_for(sender, 1), self.plain_span(payload, false)) else { return false };
        let (link, psn) = (&sender.link.local, &mut sender.attributes.send_psn);
        let done = match operation {
            Operation::Send(extra) => link
                .send_in_line(psn, local, extra, flags.contains(SendFlags::SOLICITED))
                .map(|next| self.next_slot.store(next, Relaxed)),
            Operation::Write(remote, None) => {
                link.write_again(psn, local, remote).map(|distance| self.write_distance.store(distance, Relaxed))
            }
            _ => None,
        };
        if done.is_some() {
            sender.posted = sender.posted.wrapping_add(1);
            self.complete(sender, (id, flags, operation.opcode()), WcStatus::Success, local.len() as u32);
        }
        done.is_some()
    }

    /// Whether this many requests could run at once, with none waiting before them.
    #[inline(always)]
    fn is_clear_for(&self, sender: &Sender, requests: u32) -> bool {
        self.slots_used(sender) + requests <= self.capacity.send_wr
            && sender.attributes.state == QpState::Rts
            && sender.backlog.is_empty()
    }

    /// The payload, if it is inline or one buffer of an ordinary region.
    #[inline(always)]
    fn plain_span<'a>(&self, payload: Payload<'a>, write: bool) -> Option<Span<'a>> {
        match payload {
            Payload::Gather([sge]) => Some(own_span(self.device.arena().plain(sge, self.domain, write)?)),
            Payload::Inline(bytes) if !write && bytes.len() <= self.capacity.inline as usize => {
                Some(Span::source(bytes))
            }
            _ => None,
        }
    }

    /// Returns how many bytes it moved, or `None` if the short way does not serve the request.
    #[inline(always)]
    pub(super) fn express(
        &self,
        link: &mut Link,
        psn: &mut Psn,
        flags: SendFlags,
        operation: Operation,
        payload: Payload<'_>,
    ) -> Option<u32> {
        let is_read = matches!(operation, Operation::Read(_));
        let _own_mark = if is_read { Some(self.device.mark_own(psn.get())) } else { None };
        let local = self.plain_span(payload, is_read)?;
        match operation {
            Operation::Send(extra) => {
                link.local.express_send(psn, local, extra, flags.contains(SendFlags::SOLICITED))?
            }
            Operation::Write(remote, None) => link.local.express_copy(psn, local, remote, Direction::ToPeer)?,
            Operation::Read(remote) => link.local.express_copy(psn, local, remote, Direction::FromPeer)?,
            _ => return None,
        }
        Some(local.len() as u32)
    }
}
