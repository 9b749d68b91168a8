//! Runs requests on one host in orders that the specification allows, and that cards take. Completions keep their order.

use std::time::Instant;

use verbs::{Failure, Operation, Payload, QpState, SendFlags, SendRequest, Transport};

use super::overlaps::Overlaps;
use super::{Check, DEFERRAL};
use crate::link::{Attempt, Blocked, Delivery, Locked, Queued, Status};

/// What is to happen to one request, drawn when it is posted.
pub struct Liberties {
    /// It passes a read or atomic just before it.
    overtakes: bool,
    overlaps: Overlaps,
    /// The part of a send that lands some time before the rest.
    early_part: Option<Delivery>,
    /// Its payload from before the request ahead of it had run.
    pub early_payload: Option<Vec<u8>>,
    /// If it is a write into a region with relaxed ordering, later bytes may land before its own.
    pub is_relaxed: bool,
    /// How many bytes at its end have landed ahead of the rest.
    pub landed: usize,
    /// Present once it has run out of turn.
    pub outcome: Option<Result<u32, Failure>>,
}

impl Liberties {
    pub fn draw(rng: &mut fastrand::Rng, queued: &Queued, overlaps: Overlaps) -> Self {
        let SendRequest { operation, flags, .. } = queued.request;
        let may_overtake =
            matches!(operation, Operation::Send(_) | Operation::Write(..)) && !flags.contains(SendFlags::FENCE);
        let (whole, overtakes, is_torn, ends_first) = (queued.length_moved(), rng.u8(..4) != 0, rng.bool(), rng.bool());
        let length = (whole / 2).min(8);
        let early_part = Delivery::Part { offset: if ends_first { whole - length } else { 0 }, length: length as u8 };
        Self {
            overtakes: may_overtake && overtakes,
            overlaps,
            early_part: (is_torn && length != 0 && matches!(operation, Operation::Send(_))).then_some(early_part),
            early_payload: None,
            is_relaxed: rng.bool(),
            landed: 0,
            outcome: None,
        }
    }
}

impl Check {
    /// Submits the backlog's first request to a direct link.
    pub(super) fn submit_with_liberties(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        let early_payload = self.posted[0].liberties.early_payload.clone();
        let payload = early_payload.as_deref().map_or(payload, Payload::Inline);
        if let Some(status) = self.submit_relaxed(queue, request, payload, attempt)? {
            return Ok(status);
        }
        // Tearing a message holds up those behind it, so a stream is spared.
        let may_tear = queue.qp.transport == Transport::Rc && queue.backlog.len() == 1;
        if let Some(delivery) = self.posted[0].liberties.early_part.filter(|_| may_tear) {
            let status = self.inner.submit(queue, request, payload, Attempt { delivery, ..attempt })?;
            if !matches!(status, Status::Blocked(Blocked::Busy)) {
                return Ok(status);
            }
            self.posted[0].liberties.early_part = None;
            return Ok(self.defer_first());
        }
        let may_be_overtaken = request.operation.fills_local_memory() && queue.attributes.state == QpState::Rts;
        if may_be_overtaken
            && self.posted.get_mut(1).is_some_and(|next| std::mem::take(&mut next.liberties.overtakes))
            && let Some(status) =
                self.overtake(queue, request, payload, Attempt { delivery: Delivery::AtOnce, ..attempt })?
        {
            return Ok(status);
        }
        self.inner.submit(queue, request, payload, attempt)
    }

    pub(super) fn defer_first(&mut self) -> Status {
        self.posted[0].due = Instant::now() + DEFERRAL;
        Status::Blocked(Blocked::Until(self.posted[0].due))
    }

    /// Lets the second request pass the first. `None` if the first is now to be submitted as usual.
    ///
    /// A read runs before the other request and again after it, as it does on a card that has lost the response. So each
    /// gets its own error. An atomic cannot be repeated, and is passed at the target only by a write to its word.
    fn overtake(
        &mut self,
        queue: &mut Locked<'_>,
        first: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Option<Status>, Failure> {
        let (qp, next) = (queue.qp, &queue.backlog[1]);
        if self.compare(queue, 1).is_err() {
            return Ok(None);
        }
        let liberties = &mut self.posted[1].liberties;
        if liberties.overlaps.in_payload {
            let _hazard = qp.process.own_hazard(0);
            liberties.early_payload = next.gather(qp).and_then(|local| local.to_vec(&qp.process, 0, local.length)).ok();
        }
        let ran = match first.operation {
            Operation::Read(_) => match self.inner.submit(queue, first, payload, attempt)? {
                done @ Status::Done(_) => Some(done),
                _ => return Ok(None),
            },
            _ if liberties.overlaps.at_target => None,
            _ => return Ok(None),
        };
        let its_payload = liberties.early_payload.as_deref().map_or(next.payload(), Payload::Inline);
        liberties.outcome = match self.inner.submit(queue, &next.request, its_payload, attempt) {
            Ok(Status::Done(length)) => Some(Ok(length)),
            Ok(_) => None,
            Err(failure) => Some(Err(failure)),
        };
        Ok(if matches!(liberties.outcome, Some(Ok(_))) { Some(self.defer_first()) } else { ran })
    }
}
