//! Draws the rounds of one pair of threads, and asks the model what each request must do.
//!
//! A side's memory has an area for each connection. The peer's requests overlap freely in the first part of an area, so
//! that the bytes show their order. In the second part each of the side's own requests has a buffer to itself.

use std::ops;

use softfabric_engine::{Access, Arming, Atomic, Transport};

use super::shape::Shape;
use super::{Link, THREADS};
use crate::calls::*;
use crate::reference::Model;

pub const LONGEST_BATCH: usize = 300;
/// The most requests that one thread posts in a round, on all its connections.
pub const LONGEST_ROUND: usize = 2 * LONGEST_BATCH;
/// From this length on, a target on the same host may take over part of a copy.
pub const LARGE: usize = 512 << 10;
pub const MIB: usize = 1 << 20;
/// Half of the requests start within this many bytes, so that small ones collide too.
const CROWDED_BYTES: usize = 256;
/// The end of a thread's memory. As a remote address it stands for the counter that all threads share.
pub const COUNTER: usize = 7 * MIB / 2;
const KEY: Key = Key::Region(0);

/// What a thread does while a round's requests are in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    Polls,
    Sleeps,
    /// It posts its requests, and makes no further call until every thread that does not idle has finished.
    Idles,
}

/// How a side posts in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Requests of all kinds and lengths, in chains.
    Mixed,
    /// As `Mixed`, with other work between the chains.
    Paused,
    /// Small requests of one kind, each posted by itself, and few of them signalled.
    Steady(Kind),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    Write,
    WriteWithImmediate,
}

/// Which of a batch's requests may use a receive. Connections take from a shared receive queue in no fixed order, so in
/// one round either a single connection uses it, or all use it only for writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Receivers {
    Any,
    None,
    /// Writes with immediate data, to which one receive is as good as another.
    Writes,
}

/// What the requests of one batch have in common.
#[derive(Clone, Copy)]
struct Style {
    pace: Pace,
    receivers: Receivers,
    /// One in this many requests is signalled, and one in this many messages is solicited.
    signalled: u32,
    solicited: u32,
}

pub struct Step {
    pub request: Request,
    pub is_fenced: bool,
    pub is_solicited: bool,
    /// The next request is posted by a call of its own.
    pub ends_chain: bool,
    /// The request's buffer, which is empty for inline data, and what it holds before and after.
    pub local: ops::Range<usize>,
    pub before: Vec<u8>,
    pub after: Vec<u8>,
    /// The target's bytes that it reads or changes.
    pub remote: ops::Range<usize>,
    /// Those that it changes and that no later request of its batch changes again.
    pub lasting: Vec<ops::Range<usize>>,
    pub receive: Option<Receive>,
    /// The completions that it gives.
    pub sent: Option<Outcome>,
    pub received: Option<Outcome>,
}

impl Step {
    pub fn fetches(&self) -> bool {
        matches!(self.request.action, Action::Read { .. } | Action::Atomic { .. })
    }

    pub fn counts(&self) -> bool {
        self.remote.start == COUNTER
    }
}

/// What one side does in a round.
pub struct Part {
    pub waiting: Waiting,
    /// It arms its completion queues before the round begins, however it then waits.
    pub arming: Option<Arming>,
    pub pace: Pace,
    /// Its messages may take the receives that the peer has posted for any of them.
    pub pools_receives: bool,
    /// It posts its receives while the peer's sends are already on their way.
    pub receives_late: bool,
    /// The requests of each connection. A request's id is its index.
    pub batches: Vec<Vec<Step>>,
}

pub struct Planner {
    link: Link,
    shape: Shape,
    /// The length of a connection's area, and of its first part.
    area_bytes: usize,
    target_bytes: usize,
    random: fastrand::Rng,
    /// Gives every thread the same numbers, so that at times a whole process waits in one way.
    in_unison: fastrand::Rng,
    model: Model,
}

fn overlap(a: &ops::Range<usize>, b: &ops::Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

fn without(range: &ops::Range<usize>, hole: &ops::Range<usize>) -> impl Iterator<Item = ops::Range<usize>> + use<> {
    [range.start..range.end.min(hole.start), range.start.max(hole.end)..range.end]
        .into_iter()
        .filter(|it| !it.is_empty())
}

/// How a side waits, and whether it posts requests.
fn draw_role(random: &mut fastrand::Rng) -> (Waiting, bool) {
    (random.choice([Waiting::Polls, Waiting::Sleeps, Waiting::Idles]).unwrap(), random.u32(..3) != 0)
}

impl Planner {
    pub fn new(link: Link, shape: Shape, seed: u64, thread: usize) -> Self {
        let stream = |index: usize| fastrand::Rng::with_seed(seed * (THREADS as u64 + 1) + index as u64);
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let config = QpConfig { transport: Transport::Rc, uses_srq: false, waits_for_receives: true, access };
        let (mut random, length) = (stream(thread), COUNTER + 8);
        let area_bytes = COUNTER / shape.connections;
        let target_bytes = area_bytes / 7 * 3;
        let mut memories = [vec![0; length], vec![0; length]];
        for area in memories.iter_mut().flat_map(|memory| memory.chunks_exact_mut(area_bytes)) {
            random.fill(&mut area[..target_bytes]);
        }
        // The MTU matters only to datagrams.
        let mut model = Model::new(&vec![config; 2 * shape.connections], memories, 0, link == Link::Iwarp);
        for side in 0..2 {
            let region = Registration { start: 0, length, access, in_other_domain: false };
            model.apply(&Call::Register { side, region });
        }
        for connection in 0..shape.connections {
            model.apply(&Call::Connect { qp: 2 * connection });
        }
        Self { link, shape, area_bytes, target_bytes, random, in_unison: stream(THREADS), model }
    }

    /// What a side's memory must hold once the last round is over, and each request's buffer has been cleared.
    pub fn memory(&self, side: usize) -> &[u8] {
        &self.model.sides[side].memory[..COUNTER]
    }

    pub fn round(&mut self) -> [Part; 2] {
        let is_in_unison = self.in_unison.bool();
        [0, 1].map(|side| {
            let (waiting, posts) = draw_role(if is_in_unison { &mut self.in_unison } else { &mut self.random });
            // An iWARP message that finds no receive ends its connection.
            let receives_late = self.link != Link::Iwarp && self.one_in(4);
            let arming = self.random.choice([None, None, Some(Arming::Any), Some(Arming::Solicited)]).unwrap();
            let kind = self.random.choice([Kind::Send, Kind::Send, Kind::Write, Kind::WriteWithImmediate]).unwrap();
            let pace = match self.random.u32(..8) {
                0 => Pace::Paused,
                1..3 => Pace::Steady(kind),
                _ => Pace::Mixed,
            };
            let is_shared = self.shape.sides[side ^ 1].shares_receives;
            let (pools_receives, sender) = (is_shared && self.one_in(3), self.random.usize(..self.shape.connections));
            let signalled = if matches!(pace, Pace::Steady(_)) { 16 } else { self.random.choice([2, 2, 50]).unwrap() };
            let solicited = self.random.choice([1, 10, u32::MAX]).unwrap();
            let batches = (0..self.shape.connections).map(|connection| {
                let receivers = if pools_receives {
                    Receivers::Writes
                } else if is_shared && connection != sender {
                    Receivers::None
                } else {
                    Receivers::Any
                };
                if posts {
                    self.batch(connection, side, Style { pace, receivers, signalled, solicited })
                } else {
                    vec![]
                }
            });
            Part { waiting, arming, pace, pools_receives, receives_late, batches: batches.collect() }
        })
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn batch(&mut self, connection: usize, side: usize, style: Style) -> Vec<Step> {
        // A long batch of short requests fills whatever ring carries them.
        let (fewest, most, longest) = match style.pace {
            Pace::Steady(_) => (LONGEST_BATCH, LONGEST_BATCH, self.random.choice([8, MAX_INLINE]).unwrap()),
            Pace::Paused => (1, 20, 5000),
            Pace::Mixed => self.random.choice([(1, 3, COUNTER), (1, 40, COUNTER), (1, LONGEST_BATCH, 5000)]).unwrap(),
        };
        // A thread's round is about as long however many connections share it.
        let count = (2 * self.random.usize(fewest..=most) / self.shape.connections.max(2)).max(1);
        let (area, longest) = (connection * self.area_bytes, longest.min(self.target_bytes));
        let (mut steps, mut free) = (Vec::<Step>::new(), area + self.target_bytes);
        for index in 0..count {
            let is_last = index == count - 1;
            // Each request that follows is left room for an atomic's result.
            let room = area + self.area_bytes - free - 8 * (count - index - 1);
            let length = self.length().min(longest).min(room);
            let mut step = self.step(index as u64, area, free..free + length, is_last, style);
            free = step.local.end;
            if !matches!(step.request.action, Action::Read { .. }) && !step.counts() {
                // Without the fence, a request may overtake a read or an atomic before it.
                step.is_fenced |= steps.iter().any(|it| it.fetches() && overlap(&it.remote, &step.remote));
                for earlier in &mut steps {
                    earlier.lasting = earlier.lasting.iter().flat_map(|range| without(range, &step.remote)).collect();
                }
                step.lasting.extend((!step.remote.is_empty()).then(|| step.remote.clone()));
            }
            self.predict(2 * connection + side, &mut step);
            steps.push(step);
        }
        steps
    }

    /// Links change their method at powers of two, so many lengths lie just beside one.
    fn length(&mut self) -> usize {
        match self.random.u32(..20) {
            0..8 => self.random.usize(..=64),
            8..11 => self.random.usize(..=5000),
            11..17 => (1 << self.random.u32(3..=17)) + self.random.usize(..3) - 1,
            17..19 => self.random.usize(..=100_000),
            _ if self.target_bytes > MIB && self.one_in(2) => self.random.usize(MIB - 1..MIB + 300_000),
            _ => self.random.usize(LARGE - 1..LARGE + 100_000),
        }
    }

    /// At times two entries, of which the first lies after the second.
    fn scatter(&mut self, range: &ops::Range<usize>) -> Vec<Range> {
        let entry = |start, end| Range { key: KEY, start, length: end - start };
        if range.len() < 2 || !self.one_in(4) {
            return vec![entry(range.start, range.end)];
        }
        let cut = self.random.usize(range.start + 1..range.end);
        vec![entry(cut, range.end), entry(range.start, cut)]
    }

    /// An action on the target's `area`, and the bytes that it names there.
    fn action(&mut self, area: usize, length: usize, must_fetch: bool, style: Style) -> (Action, ops::Range<usize>) {
        let last_start =
            (self.target_bytes - length.max(8)).min(if self.one_in(2) { CROWDED_BYTES } else { usize::MAX });
        let start = area + self.random.usize(..=last_start);
        let (bytes, word) = (start..start + length, start & !7..(start & !7) + 8);
        let (choices, has_immediate) = match style.pace {
            _ if must_fetch => (12..20, false),
            Pace::Steady(Kind::Send) => (0..7, false),
            Pace::Steady(kind) => (7..12, kind == Kind::WriteWithImmediate),
            Pace::Mixed | Pace::Paused => (0..20, self.one_in(3)),
        };
        let immediate = (has_immediate && style.receivers != Receivers::None).then(|| self.random.u32(..));
        let atomic = |word: ops::Range<usize>, atomic| (Action::Atomic { key: KEY, start: word.start, atomic }, word);
        match self.random.u32(choices) {
            0..7 if style.receivers == Receivers::Any => {
                (Action::Send { immediate: immediate.filter(|_| self.link != Link::Iwarp) }, bytes)
            }
            0..12 => (Action::Write { key: KEY, start, immediate }, bytes),
            12..16 => (Action::Read { key: KEY, start }, bytes),
            16 => atomic(word, Atomic::FetchAdd(self.random.u64(..))),
            // `predict` sets what it compares with.
            17 => atomic(word, Atomic::CompareSwap { compare: 0, swap: self.random.u64(..) }),
            _ => atomic(COUNTER..COUNTER + 8, Atomic::FetchAdd(1)),
        }
    }

    /// The completion of a batch's last request shows that all of the batch has arrived.
    fn step(&mut self, id: u64, area: usize, room: ops::Range<usize>, is_last: bool, style: Style) -> Step {
        let (free, length) = (room.start, room.len());
        let (action, remote) = self.action(area, length, is_last && !self.link.acknowledges_messages(), style);
        let (mut before, mut local) = (vec![0; remote.len()], free..free + remote.len());
        self.random.fill(&mut before);
        let whole = vec![Range { key: KEY, start: free, length: local.len() }];
        let data = match action {
            Action::Send { .. } | Action::Write { .. } if length <= MAX_INLINE && self.one_in(2) => {
                local = free..free;
                Data::Inline(std::mem::take(&mut before))
            }
            Action::Atomic { .. } => Data::List(whole),
            Action::Read { .. } if self.link == Link::Iwarp => Data::List(whole),
            _ => Data::List(self.scatter(&local)),
        };
        let receive = match action {
            Action::Send { .. } => {
                let mut list = self.scatter(&remote);
                if let [only] = &mut list[..] {
                    only.length += self.random.usize(..=64).min(area + self.target_bytes - remote.end);
                }
                Some(Receive { id, list })
            }
            Action::Write { immediate: Some(_), .. } => Some(Receive { id, list: Vec::new() }),
            _ => None,
        };
        let is_steady = matches!(style.pace, Pace::Steady(_));
        Step {
            request: Request { id, action, data, is_signalled: is_last || self.one_in(style.signalled), qkey: QKEY },
            is_fenced: !is_steady && self.one_in(20),
            is_solicited: receive.is_some() && self.one_in(style.solicited),
            ends_chain: is_steady || self.one_in(2),
            local,
            before,
            after: Vec::new(),
            remote,
            lasting: Vec::new(),
            receive,
            sent: None,
            received: None,
        }
    }

    /// Runs the request on the model, and notes its results in the step.
    fn predict(&mut self, qp: usize, step: &mut Step) {
        if let Action::Atomic { atomic: Atomic::CompareSwap { compare, .. }, .. } = &mut step.request.action {
            let word = self.model.sides[(qp ^ 1) % 2].memory[step.remote.clone()].try_into().unwrap();
            *compare = u64::from_ne_bytes(word) ^ u64::from(self.one_in(3));
        }
        let model = &mut self.model;
        model.sides[qp % 2].memory[step.local.clone()].copy_from_slice(&step.before);
        if let Some(receive) = step.receive.clone() {
            assert_eq!(model.apply(&Call::PostReceive { qp: qp ^ 1, receive }), [Ok(())]);
        }
        assert_eq!(model.apply(&Call::Post { qp, chain: vec![step.request.clone()] }), [Ok(())]);
        step.sent = model.qps[qp].completions.sends.pop().map(|(_, outcome)| outcome);
        step.received = model.qps[qp ^ 1].completions.receives.pop().map(|(_, outcome)| outcome);
        let buffer = &mut model.sides[qp % 2].memory[step.local.clone()];
        step.after = buffer.to_vec();
        buffer.fill(0);
    }
}
