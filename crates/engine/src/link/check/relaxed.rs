//! Reorders writes into regions with `IBV_ACCESS_RELAXED_ORDERING`, as the bus may. A write passes the one before it, or a
//! write's last word passes the rest. No byte lands twice, and whatever is not such a write keeps its place.

use shm::key_slot;
use sys::Extent;
use verbs::{Access, Failure, Operation, Payload, QpState, SendFlags, SendRequest};

use super::{Check, Contents, neighbour};
use crate::link::{Attempt, Delivery, Locked, Status};
use crate::responder::Responder;

const WORD: usize = 8;
/// A write that is passed waits in a copy, so a longer one keeps its place.
const LONGEST: u32 = 16 << 20;

/// Where the backlog's request at `index` lands, if it is a plain write that a region with relaxed ordering will take.
fn relaxed_target(queue: &Locked<'_>, index: usize) -> Option<Extent> {
    let Operation::Write(remote, None) = queue.backlog[index].request.operation else { return None };
    let peer = neighbour(queue)?;
    let responder = Responder::new(&peer, queue.attributes.peer)?;
    let range = responder.open(remote, queue.backlog[index].length_moved(), Access::REMOTE_WRITE).ok()??;
    peer.arena
        .key_record(key_slot(remote.rkey.0))
        .ok()?
        .access()
        .contains(Access::RELAXED_ORDERING)
        .then_some(range.extent)
}

/// The payload of the backlog's first request, and where that lands, if it may be passed.
fn passable(queue: &Locked<'_>) -> Option<(Vec<u8>, Extent)> {
    let (qp, target) = (queue.qp, relaxed_target(queue, 0).filter(|target| target.length <= LONGEST.into())?);
    let _hazard = qp.process.own_hazard(0);
    let local = queue.backlog[0].gather(qp).ok()?;
    Some((local.to_vec(&qp.process, 0, local.length).ok()?, target))
}

impl Check {
    /// `None` if the backlog's first request is now to be submitted as usual.
    pub(super) fn submit_relaxed(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Option<Status>, Failure> {
        let (liberties, Operation::Write(remote, None)) = (&mut self.posted[0].liberties, request.operation) else {
            return Ok(None);
        };
        if let (landed @ 1.., Payload::Inline(bytes)) = (liberties.landed, payload) {
            let status = self.inner.submit(queue, request, Payload::Inline(&bytes[..bytes.len() - landed]), attempt)?;
            return Ok(Some(if let Status::Done(_) = status { Status::Done(bytes.len() as u32) } else { status }));
        }
        let is_drawn = std::mem::take(&mut liberties.is_relaxed) && liberties.early_payload.is_none();
        let Some((bytes, target)) =
            (is_drawn && queue.attributes.state == QpState::Rts).then(|| passable(queue)).flatten()
        else {
            return Ok(None);
        };
        let (attempt, backlog) = (Attempt { delivery: Delivery::AtOnce, ..attempt }, queue.backlog);
        if backlog.len() > 1 {
            let is_apart = |its: Extent| {
                its.address >= target.address + target.length || target.address >= its.address + its.length
            };
            let (next, may_pass) = (&backlog[1], relaxed_target(queue, 1).is_some_and(is_apart));
            if !may_pass || next.request.flags.contains(SendFlags::FENCE) || self.compare(queue, 1).is_err() {
                return Ok(None);
            }
            // What is wrong with it shows again in its own turn.
            let Ok(Status::Done(length)) = self.inner.submit(queue, &next.request, next.payload(), attempt) else {
                return Ok(None);
            };
            self.posted[1].liberties.outcome = Some(Ok(length));
        } else {
            let Some(offset) = bytes.len().checked_sub(WORD).filter(|&offset| offset >= WORD) else { return Ok(None) };
            let last = SendRequest { operation: Operation::Write(remote.plus(offset as u32), None), ..*request };
            let Status::Done(_) = self.inner.submit(queue, &last, Payload::Inline(&bytes[offset..]), attempt)? else {
                return Ok(None);
            };
            self.posted[0].liberties.landed = WORD;
        }
        // A card has read the buffer by now, so the peer's answer may rightly lead the program to reuse it.
        (self.posted[0].liberties.early_payload, self.posted[0].contents) = (Some(bytes), Contents::Exempt);
        Ok(Some(self.defer_first()))
    }
}
