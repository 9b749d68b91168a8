//! Requests under `--fault` or `--check`. Each gets a plan when it is posted, and waits in the backlog until it is due.
//!
//! Only a RoCE connection has packets to lose. Elsewhere the plan has what a program would see of that: a reliable request
//! is late or runs out of retries, and an unreliable one vanishes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sys::{Direction, Span};
use wire::{WcStatus, ack_timeout};

use super::audit::Witness;
use super::send::{Queued, Sender};
use super::waiting::Occasion;
use super::{QpState, QueuePair, Transport};
use crate::link::{Attempt, Wire};
use crate::memory::Gather;
use crate::{Failure, Operation, Payload, SendRequest, Silence};

/// Under `--check`, how long the card takes to come to a request.
const DEFERRAL: Duration = Duration::from_micros(500);
/// What one lost packet adds to a reliable request.
const RECOVERY: Duration = Duration::from_millis(1);
/// How long a reordered datagram waits for another to overtake it.
const LATENESS: Duration = Duration::from_millis(5);
/// With an ACK timeout of zero a card waits for ever.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// TCP's own patience stands in for the attributes on iWARP: this many tries, of this long each.
const TCP_TRIES: (u32, Duration) = (16, Duration::from_millis(200));

pub struct Plan {
    due: Instant,
    /// The progress thread has been told to come back for it.
    is_awaited: bool,
    fate: Fate,
    pub witness: Option<Witness>,
}

#[derive(Clone, Copy)]
enum Fate {
    Spared,
    Fails(Failure),
    Lost,
    Doubled,
    Late,
}

/// What a queue pair keeps from one plan to the next.
pub struct Schedule {
    dice: fastrand::Rng,
    last_due: Instant,
    /// A copy of a datagram that has completed and not yet left, the count of ended requests then, and its deadline.
    late: Option<(Queued, u32, Instant)>,
}

impl Sender {
    /// When the progress thread has to look again, if a plan waits for that.
    pub(super) fn next_due(&self) -> Option<Instant> {
        let late = self.schedule.as_ref()?.late.as_ref().map(|&(.., deadline)| deadline);
        let next = self.backlog.get(self.link.wire.as_ref().map_or(0, Wire::submitted));
        let plan = next.and_then(|queued| queued.plan.as_ref()).filter(|plan| plan.is_awaited);
        plan.map(|plan| plan.due).into_iter().chain(late).min()
    }
}

impl QueuePair {
    #[inline(never)]
    pub(super) fn plan(&self, sender: &mut Sender, queued: &Queued) -> Option<Box<Plan>> {
        if matches!(sender.attributes.state, QpState::Err | QpState::Sqe) {
            return None;
        }
        let (injector, witness) = (&self.device.injector, self.device.is_checked.then(|| self.witness(sender, queued)));
        let now = Instant::now();
        let fresh = || Box::new(Schedule { dice: injector.dice(self.qpn), last_due: now, late: None });
        let is_local = matches!(queued.request.operation, Operation::Bind(_) | Operation::Invalidate(_));
        let has_own_packets = is_local || sender.link.roce().is_some();
        let Sender { schedule, attributes, link, .. } = sender;
        let Schedule { dice, last_due, .. } = &mut **schedule.get_or_insert_with(fresh);
        let (faults, length) = (&injector.faults, queued.length());
        let packets = attributes.mtu.packets(length.min(crate::limits::MAX_MESSAGE.into()) as u32);
        let (fate, setback) = match self.transport {
            _ if has_own_packets || !faults.is_random() => (Fate::Spared, Duration::ZERO),
            Transport::Ud => match [faults.loss, faults.duplicate, faults.reorder].map(|chance| chance.strikes(dice)) {
                [true, ..] => (Fate::Lost, Duration::ZERO),
                [_, true, _] => (Fate::Doubled, Duration::ZERO),
                [.., is_late] => (if is_late { Fate::Late } else { Fate::Spared }, Duration::ZERO),
            },
            Transport::Uc => (
                if (0..packets).any(|_| faults.loss.strikes(dice)) { Fate::Lost } else { Fate::Spared },
                Duration::ZERO,
            ),
            _ => {
                let own = (u32::from(attributes.retry_count) + 1, ack_timeout(attributes.timeout).unwrap_or(FOR_EVER));
                let (tries, timeout) = if link.wire.is_some() { TCP_TRIES } else { own };
                let mut losses = |_| (0..tries).find(|_| !faults.loss.strikes(dice));
                match (0..packets).map(&mut losses).sum::<Option<u32>>() {
                    Some(lost) => (Fate::Spared, RECOVERY * lost),
                    None => (Fate::Fails(Failure::NoAnswer(attributes.peer, Silence::Lost)), timeout * tries),
                }
            }
        };
        let fate = injector.next_request().map_or(fate, |(turn, status)| Fate::Fails(Failure::Injected(turn, status)));
        let earliest = if self.device.is_checked { now + DEFERRAL } else { now };
        *last_due = injector.departure(now, length).max(earliest).max(*last_due) + setback;
        Some(Box::new(Plan { due: *last_due, is_awaited: false, fate, witness }))
    }

    /// `None` while the backlog's request at `index`, which has a plan, is not due. Then whether it may run.
    #[inline(never)]
    pub(super) fn clearance(self: &Arc<Self>, sender: &mut Sender, index: usize) -> Option<Result<(), Failure>> {
        let plan = sender.backlog[index].plan.as_mut()?;
        let (is_early, fate) = (Instant::now() < plan.due, plan.fate);
        let was_awaited = std::mem::replace(&mut plan.is_awaited, is_early);
        if is_early && !was_awaited {
            self.ask_for_polls(sender);
            self.call_thread(sender);
        }
        (!is_early)
            .then(|| if let Fate::Fails(failure) = fate { Err(failure) } else { self.audit(&sender.backlog[index]) })
    }

    /// Follows the plan of the backlog's first request, off the wire. Returns whether it is still to be run, once it is due.
    #[inline(never)]
    pub(super) fn follow_plan(self: &Arc<Self>, sender: &mut Sender) -> Option<bool> {
        self.release_late(sender, Occasion::Post);
        if let Err(failure) = self.clearance(sender, 0)? {
            self.fail_first(sender, failure);
            return Some(false);
        }
        let fate = std::mem::replace(&mut sender.backlog[0].plan.as_mut()?.fate, Fate::Spared);
        let (first, schedule) = (&sender.backlog[0], sender.schedule.as_mut()?);
        // One that cannot even be read fails in the usual way.
        let Some(copy) =
            (!matches!(fate, Fate::Spared)).then(|| self.copy_of(&first.request, first.payload())).flatten()
        else {
            return Some(true);
        };
        let length = first.length() as u32;
        match fate {
            Fate::Lost => {
                sender.attributes.send_psn = sender.attributes.send_psn.plus(sender.attributes.mtu.packets(length))
            }
            Fate::Late if schedule.late.is_none() => {
                schedule.late = Some((copy, sender.ended.wrapping_add(1), Instant::now() + LATENESS));
                self.call_thread(sender);
            }
            Fate::Doubled => {
                self.send_copy(sender, &copy);
                return Some(true);
            }
            _ => return Some(true),
        }
        self.end_first(sender, WcStatus::Success, length);
        Some(false)
    }

    /// With the bytes of a datagram, which may outlive its completion.
    fn copy_of(&self, request: &SendRequest, payload: Payload<'_>) -> Option<Queued> {
        let (_mark, mut local) = (self.mark_own(), Gather::default());
        local.of_request(self, &request.operation, payload).ok()?;
        let length = if self.transport == Transport::Ud { local.length } else { 0 };
        let mut bytes = (length <= self.device.port_mtu.bytes()).then(|| vec![0; length as usize])?;
        local.copy_part(self.device, 0, Direction::FromPeer, Span::sink(&mut bytes)).ok()?;
        Some(Queued::new(request, Payload::Inline(&bytes)))
    }

    /// A copy waits for no receiver.
    fn send_copy(&self, sender: &mut Sender, copy: &Queued) {
        let attempt = Attempt { waited: Duration::MAX, ..Attempt::FIRST };
        let _ = sender.link.execute(self, &mut sender.attributes, &copy.request, copy.payload(), attempt);
    }

    /// Sends a reordered datagram once another has passed it, or none has come.
    #[inline(never)]
    pub(super) fn release_late(&self, sender: &mut Sender, occasion: Occasion) {
        let ended = sender.ended;
        let is_over = |(_, then, deadline): &mut (Queued, u32, Instant)| {
            *then != ended || occasion != Occasion::Post && *deadline <= Instant::now()
        };
        if let Some((copy, ..)) = sender.schedule.as_mut().and_then(|schedule| schedule.late.take_if(is_over)) {
            self.send_copy(sender, &copy);
        }
    }
}
