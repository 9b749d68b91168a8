//! The short way through the local link, for the requests that programs are timed by: sends, writes and reads of one
//! buffer on a reliable connection.
//!
//! Once a request has gone the general way, everything that it looked up is remembered, and holds until the peer changes
//! a version. The short way only recognises success. At anything else it changes nothing and declines, and the general
//! way finds out why.
//!
//! Two kinds of request have a shorter way still, with fewer checks to make: a send that fits its completion's cache line, and
//! a write to the shared memory that the last one went to.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use arrayvec::ArrayVec;
use sys::{Direction, LifeSign, MAX_PIECES, Span};
use wire::{Mtu, Psn, Qpn, Rkey};

use super::deliver::{announce, claim, raise_event};
use super::{LocalLink, Responder};
use crate::arena::{
    Arrival, Claimant, CqLive, CqRecord, EAGER_LIMIT, IN_LINE, KeyKind, Lane, Mark, MarkLine, Place, Receives,
    Resolved, Touches, key_slot, slot_of,
};
use crate::device::Device;
use crate::limits::{MAX_QP, MAX_WRITES_AT_ONCE};
use crate::peer::{Mapped, Peer};
use crate::{Access, Attributes, Extra, QueuePair, Remote, Transport, clock};

self_cell::self_cell! {
    pub struct Express {
        owner: Arc<Peer>,
        #[covariant]
        dependent: Way,
    }
}

pub struct Way<'a> {
    device: &'static Device,
    from: Qpn,
    mtu: Mtu,
    responder: Responder<'a>,
    version: u32,
    life: &'a LifeSign,
    line: MarkLine<'a>,
    /// Absent until a message has made the lane.
    inbox: Option<Inbox<'a>>,
}

struct Inbox<'a> {
    queue: usize,
    receives: Receives<'a>,
    version: u32,
    lane: Lane<'a>,
    lane_mask: u32,
    cq: (usize, &'a CqRecord, &'a CqLive),
    /// The receive queue is the responder's own, and a message needs no timestamp, and no count on a subnet.
    is_plain: bool,
}

/// Shared memory of the peer's, whose key has let this queue pair write.
pub struct Opening {
    rkey: Rkey,
    version: u32,
    start: u64,
    length: u64,
    mapped: Arc<Mapped>,
}

impl Express {
    /// `version` is the responder's from before the checks that a request has just passed.
    pub(super) fn remember(qp: &QueuePair, attributes: &Attributes, peer: &Arc<Peer>, version: u32) -> Option<Self> {
        let (device, mtu) = (qp.device, attributes.mtu);
        let suits = qp.transport == Transport::Rc
            && mtu <= device.port_mtu
            && Responder::new(peer, attributes.peer).record.mtu() == mtu;
        suits.then(|| {
            Self::new(peer.clone(), |peer| {
                let (arena, responder) = (&*peer.arena, Responder::new(peer, attributes.peer));
                let inbox = || {
                    let (queue, slot) =
                        (responder.record.queue.load(Relaxed) as usize, responder.record.cq.load(Relaxed) as usize);
                    let (version, (record, cq)) =
                        (arena.published.queues.get(queue)?.version.load(SeqCst), arena.cq(slot)?);
                    let lane = arena.lane_of(cq, device.id.number()).filter(|lane| lane.writer() == device.id)?;
                    let is_plain = queue < MAX_QP && record.has_timestamps.load(Relaxed) == 0 && device.node.is_none();
                    let (receives, lane_mask) = (arena.open_receives(queue)?, record.lane_mask.load(Relaxed));
                    Some(Inbox { queue, receives, version, lane, lane_mask, cq: (slot, record, cq), is_plain })
                };
                let line = arena.live.marks.line(device.id, slot_of(responder.qpn));
                Way { device, from: qp.qpn, mtu, responder, version, life: &arena.published.life, line, inbox: inbox() }
            })
        })
    }

    /// Whether remembering again would change nothing. `sent` if a message has just gone.
    pub(super) fn is_current(&self, version: u32, sent: bool) -> bool {
        let way = self.borrow_dependent();
        way.version == version && (!sent || way.inbox.as_ref().is_some_and(Inbox::is_current))
    }
}

impl Inbox<'_> {
    #[inline(always)]
    fn is_current(&self) -> bool {
        self.receives.record.version.load(SeqCst) == self.version
    }
}

impl Way<'_> {
    /// Whether what was remembered is still so. The sequence numbers need no check: they matched once, and only this
    /// queue pair or a new version moves them.
    #[inline(always)]
    fn holds(&self) -> bool {
        self.responder.record.version.load(SeqCst) == self.version && self.life.is_alive()
    }

    #[inline(always)]
    fn enter(&self, touches: Touches, psn: Psn) -> Option<Mark<'_>> {
        self.line.try_enter(touches, psn.get()).filter(|_| self.holds())
    }

    /// Checks the peer's range for a write or a read, and settles both sides of it.
    #[inline(always)]
    fn open(&self, local: Span<'_>, remote: Remote, direction: Direction) -> Option<Resolved> {
        let (device, Responder { peer, record, qpn, .. }) = (self.device, self.responder);
        let needs = if direction == Direction::ToPeer { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        let claimant = Claimant { domain: record.domain.load(Relaxed), responder: Some(qpn) };
        let (Ok(()), Ok(resolved)) = (
            record.allows(needs),
            peer.arena.resolve(remote.rkey.0, claimant, remote.address, local.len() as u64, needs),
        ) else {
            return None;
        };
        if peer.settle(device, [resolved.extent].into_iter()) && device.own.settle(device, [local.into()].into_iter()) {
            Some(resolved)
        } else {
            None
        }
    }

    #[inline(always)]
    fn advance(&self, psn: &mut Psn, direction: Direction, length: u32) {
        self.advance_by(psn, self.mtu.packets(length));
        self.device.count(self.responder.peer, direction, length, self.mtu);
    }

    #[inline(always)]
    fn advance_by(&self, psn: &mut Psn, packets: u32) {
        *psn = psn.plus(packets);
        self.responder.live.expect(*psn);
    }
}

impl LocalLink {
    /// It sets no mark: the lane's lock stands for one, and the owner waits for that too. Returns the line that the
    /// next message will take, or `None` if it declines, as all that follow do.
    #[inline(always)]
    pub fn send_in_line(&self, psn: &mut Psn, payload: Span<'_>, extra: Extra, solicited: bool) -> Option<usize> {
        let (way, length) = (self.express.as_ref()?.borrow_dependent(), payload.len() as u32);
        let inbox = way.inbox.as_ref().filter(|inbox| inbox.is_plain)?;
        if !(1..=IN_LINE).contains(&payload.len()) || matches!(extra, Extra::Invalidate(_)) {
            return None;
        }
        let (receives, cq) = (&inbox.receives, inbox.cq.2);
        let lane = inbox.lane.try_write(way.device, inbox.lane_mask, cq)?;
        if !way.holds() || !lane.is_ready(cq.room.load(Relaxed)) {
            return None;
        }
        let receive = receives.peek_once()?;
        receives.plain_buffer(&receive, length)?;
        receives.claim_alone(&receive);
        receives.prefetch_after(&receive);
        let (extra, flags) = extra.in_completion();
        let arrival = Arrival { extra, flags, ..Arrival::new(way.responder.qpn, way.from, length) };
        let next = lane.publish_in_line(Place { queue: inbox.queue, slot: receive.slot }, &arrival, payload);
        way.advance_by(psn, 1);
        raise_event(way.device, way.responder.peer, inbox.cq, solicited);
        Some(next)
    }

    /// Returns how far our mapping lies from the addresses by which requests name it.
    #[inline(always)]
    pub fn write_again(&self, psn: &mut Psn, local: Span<'_>, remote: Remote) -> Option<usize> {
        let Opening { rkey, version, start, length, mapped } = self.opening.as_ref()?;
        let (way, offset) = (self.express.as_ref()?.borrow_dependent(), remote.address.wrapping_sub(*start));
        let target = mapped.part(offset, local.len() as u32)?;
        if *rkey != remote.rkey || !(1..=IN_LINE).contains(&local.len()) || offset + local.len() as u64 > *length {
            return None;
        }
        let (_mark, arena) = (way.enter(Touches::key(rkey.0), *psn)?, &*way.responder.peer.arena);
        if !arena.published.keys[key_slot(rkey.0)].is_at(*version)
            || arena.live.deferring.was_ever_used()
            || way.device.arena().live.deferring.was_ever_used()
        {
            return None;
        }
        sys::copy(&[local], &[target]);
        way.advance_by(psn, 1);
        Some(target.address().wrapping_sub(remote.address as usize))
    }

    #[inline(always)]
    pub fn express_send(&self, psn: &mut Psn, payload: Span<'_>, extra: Extra, solicited: bool) -> Option<()> {
        let (way, length) = (self.express.as_ref()?.borrow_dependent(), payload.len() as u32);
        let (inbox, peer) = (way.inbox.as_ref()?, way.responder.peer);
        inbox.lane.prepare(inbox.lane_mask);
        let _mark = way.enter(Touches::NOTHING, *psn)?;
        if length > EAGER_LIMIT || matches!(extra, Extra::Invalidate(_)) || !inbox.is_current() {
            return None;
        }
        let (receives, (_, record, cq)) = (&inbox.receives, inbox.cq);
        let receive = receives.peek_once()?;
        receives.plain_buffer(&receive, length)?;
        let lane = inbox.lane.try_write(way.device, inbox.lane_mask, cq)?;
        if lane.is_full() || !lane.can_carry(length) {
            return None;
        } else if inbox.queue < MAX_QP {
            receives.claim_alone(&receive);
        } else if !claim(&peer.arena, inbox.queue, receives, &receive) {
            return None;
        }
        let ((extra, flags), timestamp) =
            (extra.in_completion(), if record.has_timestamps.load(Relaxed) != 0 { clock() } else { 0 });
        let arrival = Arrival { extra, flags, timestamp, ..Arrival::new(way.responder.qpn, way.from, length) };
        lane.publish(Place { queue: inbox.queue, slot: receive.slot }, &arrival, Some(&[payload]));
        announce(way.device, peer, inbox.cq, lane, solicited);
        receives.prefetch_after(&receive);
        way.advance(psn, Direction::ToPeer, length);
        Some(())
    }

    /// A write or a read. One that is declined may have moved some bytes; the general way repeats it, which does no harm.
    #[inline(always)]
    pub fn express_copy(&mut self, psn: &mut Psn, local: Span<'_>, remote: Remote, direction: Direction) -> Option<()> {
        let way = self.express.as_ref()?.borrow_dependent();
        let (device, peer) = (way.device, way.responder.peer);
        let _mark = way.enter(Touches::key(remote.rkey.0), *psn)?;
        let resolved = way.open(local, remote, direction)?;
        let mapped = match self.mapped.as_deref() {
            _ if resolved.grant.backing == 0 || peer.is_own() => None,
            Some(mapped) if mapped.is_for(peer, &resolved) => mapped.span(&resolved),
            _ => return None,
        };
        match (mapped, direction) {
            (Some(span), Direction::ToPeer) => {
                sys::copy(&[local], &[span]);
                let Resolved { grant, version, .. } = resolved;
                if grant.kind == KeyKind::Region
                    && device.node.is_none()
                    && self.opening.as_ref().is_none_or(|last| (last.rkey, last.version) != (grant.rkey, version))
                {
                    let (rkey, start, length) = (grant.rkey, grant.start, grant.memory.length);
                    self.opening = self.mapped.clone().map(|mapped| Opening { rkey, version, start, length, mapped });
                }
            }
            (Some(span), Direction::FromPeer) => sys::copy(&[span], &[local]),
            (None, _) => {
                peer.transfer(device, direction, &[local], &[resolved.extent], resolved.is_on_demand()).ok()?
            }
        }
        way.advance(psn, direction, local.len() as u32);
        Some(())
    }

    /// Several writes in one system call. Shared memory needs none, so it is left to [`Self::express_copy`].
    pub fn express_writes(&self, psn: &mut Psn, writes: &[(Span<'_>, Remote)]) -> Option<()> {
        let way = self.express.as_ref()?.borrow_dependent();
        let _mark = way.enter(Touches::ANY_KEY, *psn)?;
        let (mut pieces, mut extents) = (ArrayVec::<_, MAX_PIECES>::new(), ArrayVec::<_, MAX_WRITES_AT_ONCE>::new());
        for &(local, remote) in writes {
            let resolved = way
                .open(local, remote, Direction::ToPeer)
                .filter(|resolved| resolved.grant.backing == 0 && !resolved.is_on_demand())?;
            // Each write's last word lands last.
            let tail = sys::last_word_length((resolved.extent.address + resolved.extent.length) as usize);
            pieces.extend(<[_; 2]>::from(local.split(local.len().saturating_sub(tail))));
            extents.push(resolved.extent);
        }
        way.responder.peer.transfer(way.device, Direction::ToPeer, &pieces, &extents, false).ok()?;
        writes.iter().for_each(|(local, _)| way.advance(psn, Direction::ToPeer, local.len() as u32));
        Some(())
    }
}
