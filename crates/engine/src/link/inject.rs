//! The wrapper for `--fault`. It decides a request's fate when it is posted, and holds it back until it is due.
//!
//! Only a RoCE connection has packets to lose. Elsewhere a request gets what a program would see of that: a reliable one is
//! late or runs out of retries, and an unreliable one vanishes.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sys::Unpoisoned;
use verbs::limits::MAX_MESSAGE;
use verbs::{Failure, NoResponse, Payload, SendRequest, Transport};
use wire::ack_timeout;
use wire::roce::Flow;

use super::roce::PacketSink;
use super::{Attempt, Blocked, Link, Locked, Notice, QpInfo, Queued, Status, Trigger};
use crate::faults::Faults;
use crate::faults::Injector;

/// What one lost packet adds to a reliable request.
const RECOVERY: Duration = Duration::from_millis(1);
/// How long a reordered datagram waits for another to overtake it.
const LATENESS: Duration = Duration::from_millis(5);
/// With an ACK timeout of zero a card waits for ever.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// TCP's own limits stand in for the attributes on iWARP: this many tries, of this long each.
const TCP_TRIES: (u32, Duration) = (16, Duration::from_millis(200));

#[derive(Clone, Copy)]
enum Effect {
    None,
    Fail(Failure),
    Lose,
    Duplicate,
    Reorder,
}

pub struct Inject {
    pub inner: Link,
    injector: Arc<Injector>,
    rng: fastrand::Rng,
    /// For each request of the backlog, when it may leave and what happens to it.
    decisions: VecDeque<(Instant, Effect)>,
    /// A copy of a datagram that has completed and not yet left, and the latest time for that.
    reordered: Option<(Queued, Instant)>,
}

/// Whether a packet is lost, duplicated or reordered.
fn draw(faults: &Faults, rng: &mut fastrand::Rng) -> Effect {
    match [faults.loss, faults.duplicate, faults.reorder].map(|chance| chance.occurs(rng)) {
        [true, ..] => Effect::Lose,
        [_, true, _] => Effect::Duplicate,
        [.., true] => Effect::Reorder,
        _ => Effect::None,
    }
}

impl Inject {
    pub fn new(inner: Link, injector: &Arc<Injector>, qp: &QpInfo) -> Self {
        Self {
            inner,
            injector: injector.clone(),
            rng: injector.rng(qp.qpn),
            decisions: VecDeque::new(),
            reordered: None,
        }
    }

    pub fn notify(&mut self, queue: &mut Locked<'_>, notice: Notice) {
        match (notice, self.inner.innermost()) {
            (Notice::Queued, _) => queue.backlog.back().into_iter().for_each(|queued| self.decide(queue, queued)),
            (Notice::Dequeued, _) => _ = self.decisions.pop_front(),
            (Notice::Flushed, _) => self.decisions.clear(),
            (Notice::Connected, Link::Roce(connection)) if self.injector.faults.is_random() => {
                let (injector, state) = (self.injector.clone(), Mutex::new((self.injector.rng(queue.qp.qpn), None)));
                connection.path.wrap(|inner| Box::new(Lossy { inner, injector, state }));
            }
            _ => {}
        }
        self.inner.notify(queue, notice);
    }

    fn decide(&mut self, Locked { qp, attributes, .. }: &Locked<'_>, queued: &Queued) {
        let (faults, rng, length) = (&self.injector.faults, &mut self.rng, queued.payload().length());
        let mut packets = 0..attributes.mtu.packets(length.min(MAX_MESSAGE.into()) as u32);
        let (effect, lateness) = match (self.inner.innermost(), qp.transport) {
            _ if !faults.is_random() || !queued.request.operation.opcode().is_message() => {
                (Effect::None, Duration::ZERO)
            }
            (Link::Roce(_), _) => (Effect::None, Duration::ZERO),
            (_, Transport::Ud) => (draw(faults, rng), Duration::ZERO),
            (_, Transport::Uc) if packets.any(|_| faults.loss.occurs(rng)) => (Effect::Lose, Duration::ZERO),
            (_, Transport::Uc) => (Effect::None, Duration::ZERO),
            (link, _) => {
                let own = (u32::from(attributes.retry_count) + 1, ack_timeout(attributes.timeout).unwrap_or(FOR_EVER));
                let (tries, timeout) = if matches!(link, Link::Iwarp(_)) { TCP_TRIES } else { own };
                match packets.map(|_| (0..tries).find(|_| !faults.loss.occurs(rng))).sum::<Option<u32>>() {
                    Some(lost) => (Effect::None, RECOVERY * lost),
                    None => (Effect::Fail(Failure::NoAnswer(attributes.peer, NoResponse::Lost)), timeout * tries),
                }
            }
        };
        let asked = self.injector.next_request().map(|(turn, status)| Effect::Fail(Failure::Injected(turn, status)));
        let departure = self.injector.departure(Instant::now(), length);
        let due = self.decisions.back().map_or(departure, |&(last, _)| last.max(departure)) + lateness;
        self.decisions.push_back((due, asked.unwrap_or(effect)));
    }

    pub fn submit(
        &mut self,
        queue: &mut Locked<'_>,
        request: &SendRequest,
        payload: Payload<'_>,
        attempt: Attempt,
    ) -> Result<Status, Failure> {
        let ahead = self.inner.pending();
        let (qp, (due, effect)) = (queue.qp, &mut self.decisions[ahead]);
        let copy = || {
            let _hazard = qp.process.own_hazard(0);
            let local = qp.gather(&request.operation, payload)?;
            let mut copy = Queued::default();
            copy.set(request, Payload::Inline(&local.to_vec(&qp.process, 0, local.length)?));
            Ok(copy)
        };
        let done = Status::Done(payload.length() as u32);
        let status = match *effect {
            _ if Instant::now() < *due => Status::Blocked(Blocked::Until(*due)),
            Effect::Fail(failure) => return Err(failure),
            Effect::Lose | Effect::Reorder | Effect::Duplicate if ahead != 0 => Status::Blocked(Blocked::Fenced),
            Effect::Lose => {
                let packets = queue.attributes.mtu.packets(qp.gather(&request.operation, payload)?.length);
                queue.attributes.send_psn = queue.attributes.send_psn.plus(packets);
                done
            }
            Effect::Reorder if self.reordered.is_none() => {
                self.reordered = Some((copy()?, Instant::now() + LATENESS));
                return Ok(done);
            }
            Effect::Duplicate => {
                *effect = Effect::None;
                self.send_copy(queue, &copy()?);
                self.inner.submit(queue, request, payload, attempt)?
            }
            Effect::Reorder | Effect::None => self.inner.submit(queue, request, payload, attempt)?,
        };
        if let Some((overtaken, _)) = self.reordered.take_if(|_| matches!(status, Status::Done(_))) {
            self.send_copy(queue, &overtaken);
        }
        Ok(status)
    }

    /// A copy waits for no receiver.
    fn send_copy(&mut self, queue: &mut Locked<'_>, copy: &Queued) {
        let _ = self.inner.submit(queue, &copy.request, copy.payload(), Attempt::ONLY);
    }

    pub fn flush(&mut self, queue: &mut Locked<'_>, trigger: Trigger) -> Option<Duration> {
        if let Some((copy, _)) =
            self.reordered.take_if(|(_, latest)| trigger != Trigger::Post && *latest <= Instant::now())
        {
            self.send_copy(queue, &copy);
        }
        self.inner
            .flush(queue, trigger)
            .or(self.reordered.as_ref().map(|(_, latest)| latest.saturating_duration_since(Instant::now())))
    }
}

/// Loses, duplicates and reorders a RoCE connection's packets.
struct Lossy {
    inner: Box<dyn PacketSink>,
    injector: Arc<Injector>,
    /// With a packet that waits for the next to overtake it.
    state: Mutex<(fastrand::Rng, Option<Vec<u8>>)>,
}

impl PacketSink for Lossy {
    fn send(&self, flow: Flow, packet: &[u8]) -> io::Result<()> {
        let (rng, overtaken) = &mut *self.state.locked();
        match draw(&self.injector.faults, rng) {
            Effect::Lose => return Ok(()),
            Effect::Reorder if overtaken.is_none() => {
                *overtaken = Some(packet.to_vec());
                return Ok(());
            }
            Effect::Duplicate => self.inner.send(flow, packet)?,
            _ => {}
        }
        self.inner.send(flow, packet)?;
        overtaken.take().map_or(Ok(()), |late| self.inner.send(flow, &late))
    }
}
