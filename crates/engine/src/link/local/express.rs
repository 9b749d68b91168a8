//! The short way through the local link, for the requests that programs are timed by: sends, writes and reads of one
//! buffer on a healthy reliable connection.
//!
//! It only recognises success. At anything else it changes nothing and declines, and the general way finds out why.

use std::sync::atomic::Ordering::*;

use sys::{Direction, Span};
use wire::Qpn;

use super::LocalLink;
use super::deliver::{announce, claim};
use crate::arena::{Arrival, Claimant, EAGER_LIMIT, Place, QpRecord, Signals, Touches, slot_of};
use crate::memory::own_span;
use crate::peer::Peer;
use crate::{Access, Attributes, Extra, Operation, Payload, QueuePair, Remote, SendFlags, SendRequest, clock};

impl LocalLink {
    /// Returns how many bytes it moved, or `None` if it declines.
    #[inline(always)]
    pub fn express(
        &mut self,
        qp: &QueuePair,
        attributes: &mut Attributes,
        request: &SendRequest,
        payload: Payload<'_>,
    ) -> Option<u32> {
        let (device, peer) = (qp.device, self.express_peer.as_deref()?);
        let is_read = matches!(request.operation, Operation::Read(_));
        let _own_mark = if is_read { Some(device.mark_own(attributes.send_psn.get())) } else { None };
        let local = match payload {
            Payload::Gather([sge]) => own_span(device.arena().plain(sge, qp.domain, is_read)?),
            Payload::Inline(bytes) if !is_read && bytes.len() <= qp.capacity.inline as usize => Span::source(bytes),
            _ => return None,
        };
        let (length, slot) = (local.len() as u32, slot_of(attributes.peer));
        let touches = match request.operation {
            Operation::Send(Extra::None | Extra::Immediate(_)) if length <= EAGER_LIMIT => Touches::NOTHING,
            Operation::Write(remote, None) | Operation::Read(remote) if length != 0 => Touches::key(remote.rkey.0),
            _ => return None,
        };
        let _mark = peer.arena.live.marks.try_enter(device.id, slot, touches, attributes.send_psn.get())?;
        let (record, live) = (&peer.arena.published.qps[slot], &peer.arena.live.qps[slot]);
        if !record.is_ready_for(qp.qpn, attributes.mtu)
            || live.signals().contains(Signals::REFUSED)
            || live.expected_psn() != attributes.send_psn
            || !peer.is_alive()
        {
            return None;
        }
        match request.operation {
            Operation::Send(extra) => send(qp, peer, record, attributes.peer, request, extra, local)?,
            Operation::Write(remote, _) | Operation::Read(remote) => {
                let direction = if is_read { Direction::FromPeer } else { Direction::ToPeer };
                let claimant = Claimant { domain: record.domain.load(Relaxed), responder: Some(attributes.peer) };
                move_bytes(qp, peer, record, &self.mapped, (remote, claimant), direction, local)?;
            }
            _ => return None,
        }
        attributes.send_psn = attributes.send_psn.plus(attributes.mtu.packets(length));
        live.expect(attributes.send_psn);
        Some(length)
    }
}

#[inline(always)]
fn send(
    qp: &QueuePair,
    peer: &Peer,
    record: &QpRecord,
    to: Qpn,
    request: &SendRequest,
    extra: Extra,
    payload: Span<'_>,
) -> Option<()> {
    let (arena, length) = (&*peer.arena, payload.len() as u32);
    let (queue, cq_slot) = (record.queue.load(Relaxed) as usize, record.cq.load(Relaxed) as usize);
    let receives = arena.open_receives(queue)?;
    let receive = receives.peek_once()?;
    receives.plain_buffer(&receive, length)?;
    let (cq_record, cq) = arena.cq(cq_slot)?;
    let lane = arena.try_write_lane(qp.device, cq_slot, cq_record, cq)?;
    if lane.is_full() || !lane.can_carry(length) || !claim(arena, queue, &receives, &receive) {
        return None;
    }
    let ((extra, flags), timestamp) =
        (extra.in_completion(), if cq_record.has_timestamps.load(Relaxed) != 0 { clock() } else { 0 });
    lane.publish(
        Place { queue, slot: receive.slot },
        &Arrival { extra, flags, timestamp, ..Arrival::new(to, qp.qpn, length) },
        Some(&[payload]),
    );
    announce(qp.device, peer, (cq_slot, cq_record, cq), lane, request.flags.contains(SendFlags::SOLICITED));
    receives.prefetch_after(&receive);
    Some(())
}

/// A write that fails here may have landed in part. The general way repeats it, which does no harm.
#[inline(always)]
fn move_bytes(
    qp: &QueuePair,
    peer: &Peer,
    record: &QpRecord,
    mapped: &Option<std::sync::Arc<crate::peer::Mapped>>,
    (remote, claimant): (Remote, Claimant),
    direction: Direction,
    local: Span<'_>,
) -> Option<()> {
    let needs = if direction == Direction::ToPeer { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
    let (Ok(()), Ok(resolved)) =
        (record.allows(needs), peer.arena.resolve(remote.rkey.0, claimant, remote.address, local.len() as u64, needs))
    else {
        return None;
    };
    if !peer.settle(qp.device, [resolved.extent].into_iter())
        || !qp.device.own.settle(qp.device, [local.into()].into_iter())
    {
        return None;
    }
    if resolved.grant.backing != 0 && !peer.is_own() {
        let mapped = mapped.as_deref()?;
        match (mapped.is_for(peer, &resolved), mapped.span(&resolved), direction) {
            (false, ..) => return None,
            (true, Some(span), Direction::ToPeer) => return Some(sys::copy(&[local], &[span])),
            (true, Some(span), Direction::FromPeer) => return Some(sys::copy(&[span], &[local])),
            (true, None, _) => {}
        }
    }
    peer.transfer(qp.device, direction, &[local], &[resolved.extent], resolved.is_on_demand()).ok()
}
