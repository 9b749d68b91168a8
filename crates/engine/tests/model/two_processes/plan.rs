//! Draws the rounds of one pair of threads, and asks the model what each request must do.
//!
//! A side's memory has an area for each connection. The peer's requests overlap freely in the first part of an area, so
//! that the bytes show their order. In the second part each of the side's own requests has a buffer to itself.

use std::ops;

use softfabric_engine::{Access, Atomic, Transport};

use super::{Link, THREADS};
use crate::calls::*;
use crate::reference::Model;

/// Queue pairs for each thread.
pub const CONNECTIONS: usize = 2;
pub const LONGEST_BATCH: usize = 300;
/// From this length on, a target on the same host may take over part of a copy.
pub const LARGE: usize = 512 << 10;
const TARGET_BYTES: usize = 768 << 10;
const LOCAL_BYTES: usize = 1024 << 10;
const AREA: usize = TARGET_BYTES + LOCAL_BYTES;
/// Half of the requests start within this many bytes, so that small ones collide too.
const CROWDED_BYTES: usize = 256;
/// The end of a thread's memory. As a remote address it stands for the counter that all threads share.
pub const COUNTER: usize = CONNECTIONS * AREA;
const KEY: Key = Key::Region(0);

/// What a thread does while a round's requests are in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    Polls,
    Sleeps,
    /// It posts its requests, and makes no further call until every thread that does not idle has finished.
    Idles,
}

pub struct Step {
    pub request: Request,
    pub is_fenced: bool,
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
    /// It posts its receives while the peer's sends are already on their way.
    pub receives_late: bool,
    /// The requests of each connection. A request's id is its index.
    pub batches: [Vec<Step>; CONNECTIONS],
}

pub struct Planner {
    link: Link,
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
    pub fn new(link: Link, seed: u64, thread: usize) -> Self {
        let stream = |index: usize| fastrand::Rng::with_seed(seed * (THREADS as u64 + 1) + index as u64);
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let config = QpConfig { transport: Transport::Rc, uses_srq: false, waits_for_receives: true, access };
        let (mut random, length) = (stream(thread), COUNTER + 8);
        let mut memories = [vec![0; length], vec![0; length]];
        for area in memories.iter_mut().flat_map(|memory| memory.chunks_exact_mut(AREA)) {
            random.fill(&mut area[..TARGET_BYTES]);
        }
        // The MTU matters only to datagrams.
        let mut model = Model::new(&[config; 2 * CONNECTIONS], memories, 0, link == Link::Iwarp);
        for side in 0..2 {
            let region = Registration { start: 0, length, access, in_other_domain: false };
            model.apply(&Call::Register { side, region });
        }
        for connection in 0..CONNECTIONS {
            model.apply(&Call::Connect { qp: 2 * connection });
        }
        Self { link, random, in_unison: stream(THREADS), model }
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
            let batches = std::array::from_fn(|connection| if posts { self.batch(connection, side) } else { vec![] });
            Part { waiting, receives_late, batches }
        })
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn batch(&mut self, connection: usize, side: usize) -> Vec<Step> {
        // A long batch of short requests fills whatever ring carries them.
        let (most, longest) =
            self.random.choice([(3, TARGET_BYTES), (40, TARGET_BYTES), (LONGEST_BATCH, 5000)]).unwrap();
        let (count, area) = (self.random.usize(1..=most), connection * AREA);
        let (mut steps, mut free) = (Vec::<Step>::new(), area + TARGET_BYTES);
        for index in 0..count {
            let is_last = index == count - 1;
            // Each request that follows is left room for an atomic's result.
            let room = area + AREA - free - 8 * (count - index - 1);
            let length = self.length().min(longest).min(room);
            let mut step = self.step(index as u64, area, free, length, is_last);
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
    fn action(&mut self, area: usize, length: usize, must_fetch: bool) -> (Action, ops::Range<usize>) {
        let last_start = (TARGET_BYTES - length.max(8)).min(if self.one_in(2) { CROWDED_BYTES } else { usize::MAX });
        let start = area + self.random.usize(..=last_start);
        let (bytes, word) = (start..start + length, start & !7..(start & !7) + 8);
        let immediate = self.one_in(3).then(|| self.random.u32(..));
        let atomic = |word: ops::Range<usize>, atomic| (Action::Atomic { key: KEY, start: word.start, atomic }, word);
        match self.random.u32(if must_fetch { 12..20 } else { 0..20 }) {
            0..7 => (Action::Send { immediate: immediate.filter(|_| self.link != Link::Iwarp) }, bytes),
            7..12 => (Action::Write { key: KEY, start, immediate }, bytes),
            12..16 => (Action::Read { key: KEY, start }, bytes),
            16 => atomic(word, Atomic::FetchAdd(self.random.u64(..))),
            // `predict` sets what it compares with.
            17 => atomic(word, Atomic::CompareSwap { compare: 0, swap: self.random.u64(..) }),
            _ => atomic(COUNTER..COUNTER + 8, Atomic::FetchAdd(1)),
        }
    }

    /// The completion of a batch's last request shows that all of the batch has arrived.
    fn step(&mut self, id: u64, area: usize, free: usize, length: usize, is_last: bool) -> Step {
        let (action, remote) = self.action(area, length, is_last && !self.link.acknowledges_messages());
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
                    only.length += self.random.usize(..=64).min(area + TARGET_BYTES - remote.end);
                }
                Some(Receive { id, list })
            }
            Action::Write { immediate: Some(_), .. } => Some(Receive { id, list: Vec::new() }),
            _ => None,
        };
        Step {
            request: Request { id, action, data, is_signalled: is_last || self.one_in(2), qkey: QKEY },
            is_fenced: self.one_in(20),
            ends_chain: self.one_in(2),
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
