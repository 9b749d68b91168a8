//! Draws calls: mostly valid, so that sequences get far, and only such as have one outcome however long a link takes.

use softfabric_engine::{Access, Atomic, QpState, Transport};

use crate::calls::*;
use crate::reference::{Model, Side};

const CONNECTIONS: usize = 4;
const REMOTE: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);
const ALL: Access = REMOTE.union(Access::LOCAL_WRITE).union(Access::MW_BIND);
/// A longer write with immediate data is several packets, of which all but the last land without a receive.
const ONE_PACKET: usize = 256;

pub struct Generator {
    random: fastrand::Rng,
    last_id: u64,
    uc_invalidates: bool,
}

impl Generator {
    pub fn new(seed: u64, uc_invalidates: bool) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), last_id: 0, uc_invalidates }
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn mostly(&mut self, all: Access) -> Access {
        if self.one_in(6) { all & Access::from_bits_truncate(self.random.u32(..)) } else { all }
    }

    pub fn layout(&mut self, transports: &[Transport]) -> Vec<QpConfig> {
        let connection = |index| {
            let transport = if index == 0 { transports[0] } else { *self.random.choice(transports).unwrap() };
            let shared = [self.one_in(3), self.one_in(3)];
            // Two senders that wait for one shared queue would race for its next receive.
            [0, 1].map(|end| QpConfig {
                transport,
                uses_srq: shared[end],
                waits_for_receives: transport == Transport::Rc && !shared[end ^ 1] && self.one_in(2),
                access: self.mostly(REMOTE),
            })
        };
        (0..CONNECTIONS).flat_map(connection).collect()
    }

    pub fn call(&mut self, model: &Model) -> Call {
        if let Some(side) = model.sides.iter().position(|side| side.regions.is_empty()) {
            let region = Registration { start: 0, length: MEMORY, access: ALL, in_other_domain: false };
            return Call::Register { side, region };
        }
        let qp = self.random.usize(..model.qps.len());
        let (side, this) = (qp % 2, &model.qps[qp]);
        if !matches!(this.state, QpState::Rts | QpState::Sqd) && !self.one_in(3) {
            return Call::Connect { qp };
        }
        let regions = &model.sides[side].regions;
        // If requests of both ends waited on a region that goes, either could be the first to fail.
        let both_ends_wait = model.qps.chunks(2).any(|ends| ends.iter().all(|end| !end.sends.is_empty()));
        match self.random.u32(..100) {
            0..3 => Call::Register { side, region: self.registration() },
            3..7 if !both_ends_wait => {
                match self.random.choice(1..regions.len()).filter(|&region| regions[region].is_some()) {
                    Some(region) => Call::Deregister { side, region },
                    None => Call::Register { side, region: self.registration() },
                }
            }
            7..14 => Call::Modify { qp, to: self.state_after(model, qp) },
            14..55 => Call::PostReceive { qp, receive: self.receive(&model.sides[side]) },
            _ if this.state == QpState::Sqd && self.one_in(2) => Call::Modify { qp, to: QpState::Rts },
            _ => Call::Post { qp, chain: self.chain(model, qp) },
        }
    }

    fn registration(&mut self) -> Registration {
        let start = self.random.usize(..MEMORY / 2);
        let length = self.random.usize(64..=MEMORY - start);
        Registration { start, length, access: self.mostly(ALL), in_other_domain: self.one_in(10) }
    }

    fn state_after(&mut self, model: &Model, qp: usize) -> QpState {
        use QpState::*;
        let this = &model.qps[qp];
        match self.random.choice([Reset, Init, Rtr, Rts, Sqd, Sqd, Sqe, Err]).unwrap() {
            // An iWARP connection is made by the connection manager, and is then up or gone.
            Init | Rtr | Sqd if model.is_iwarp => Rts,
            // One end cannot rejoin alone, as its PSNs start afresh. SQD may or may not hold back a request that waits.
            Rtr if this.state == Init => Init,
            Sqd if this.state == Rts && !this.sends.is_empty() => Rts,
            state => state,
        }
    }

    fn length(&mut self) -> usize {
        let most = self.random.choice([0, 8, 8, 64, 64, 300, 1500]).unwrap();
        self.random.usize(..=most)
    }

    /// A range of a region. `odds` says how seldom it is wrong on purpose.
    fn range(&mut self, side: &Side, length: usize, odds: u32) -> Range {
        let index = self.random.usize(..side.regions.len());
        let usable = side.regions[index].filter(|region| region.length >= length + 8);
        let (key, start, size) = match usable {
            Some(region) if self.one_in(2) => (Key::Region(index), region.start, region.length),
            _ => (Key::Region(0), 0, MEMORY),
        };
        let valid = Range { key, start: start + self.random.usize(..=size - length), length };
        match self.random.u32(..3 * odds) {
            0 => Range { key: Key::Mistagged(index), ..valid },
            1 => Range { key: Key::Region(index), ..valid },
            2 => Range { start: start + size - length + 1, ..valid },
            _ => valid,
        }
    }

    /// Cuts one range into entries and shuffles them, so that none overlap and all are equally valid.
    fn scatter(&mut self, whole: Range) -> Vec<Range> {
        let count = if self.one_in(60) { MAX_SGE + 1 } else { self.random.usize(1..=MAX_SGE) };
        let mut cuts: Vec<_> =
            (1..count).map(|_| self.random.usize(..=whole.length)).chain([0, whole.length]).collect();
        cuts.sort_unstable();
        let entry = |pair: &[usize]| Range { start: whole.start + pair[0], length: pair[1] - pair[0], ..whole };
        let mut list: Vec<_> = cuts.windows(2).map(entry).collect();
        self.random.shuffle(&mut list);
        list
    }

    /// A receive is wholly inside its region, as a card checks only the part that a message fills.
    fn receive(&mut self, side: &Side) -> Receive {
        let length = if self.one_in(10) { 1 + self.length() } else { 1600 };
        let mut whole = self.range(side, length, 1_000_000_000);
        if self.one_in(40) {
            whole.key = Key::Mistagged(0);
        }
        Receive { id: self.id(), list: self.scatter(whole) }
    }

    fn window_key(&mut self, side: &Side) -> Key {
        let window = self.random.usize(..WINDOWS);
        let current = side.windows[window].filter(|_| !self.one_in(10));
        Key::Window(window, current.map_or_else(|| self.random.u8(..3), |binding| binding.tag))
    }

    fn remote(&mut self, side: &Side, length: usize) -> (Key, usize) {
        let key = self.window_key(side);
        if let Key::Window(window, _) = key
            && let Some(binding) = side.windows[window].filter(|_| self.one_in(3))
        {
            return (key, binding.to.start + self.random.usize(..=binding.to.length.saturating_sub(length) + 1));
        }
        let range = self.range(side, length, 30);
        (if self.one_in(60) { key } else { range.key }, range.start)
    }

    /// An action, and how many bytes it moves.
    fn action(&mut self, model: &Model, qp: usize, receives: usize) -> (Action, usize) {
        let (own, other, config) = (&model.sides[qp % 2], &model.sides[(qp ^ 1) % 2], model.qps[qp].config);
        let immediate = self.one_in(3).then(|| self.random.u32(..));
        let has_window = |side: &Side| side.windows.iter().any(Option::is_some);
        let length = self.length();
        let kinds = match config.transport {
            _ if self.one_in(30) => 0..20,
            Transport::Ud => 0..6,
            Transport::Uc => 0..14,
            _ if receives == 0 && !self.one_in(4) => 7..20,
            _ => 0..20,
        };
        match self.random.u32(kinds) {
            0..6 if config.transport == Transport::Ud && self.one_in(20) => (Action::Send { immediate }, model.mtu + 1),
            0..6 => (Action::Send { immediate }, length),
            6 if has_window(other) && (self.uc_invalidates || config.transport != Transport::Uc) => {
                (Action::SendAndInvalidate(self.window_key(other)), length)
            }
            7 if has_window(own) || self.one_in(5) => (Action::Invalidate(self.window_key(own)), 0),
            8 if !has_window(own) || self.one_in(3) => {
                let (window, tag) = (self.random.usize(..WINDOWS), self.random.u8(..3));
                (Action::Bind { window, tag, to: self.range(own, 1 + 2 * length, 20), access: self.mostly(REMOTE) }, 0)
            }
            6..14 => {
                let length = if immediate.is_some() { length.min(ONE_PACKET) } else { length };
                let (key, start) = self.remote(other, length);
                (Action::Write { key, start, immediate }, length)
            }
            14..17 => {
                let (key, start) = self.remote(other, length);
                (Action::Read { key, start }, length)
            }
            _ => {
                let (key, start) = self.remote(other, 8);
                let start = if self.one_in(20) { start } else { start.next_multiple_of(8) };
                let present =
                    other.memory.get(start..start + 8).map_or(0, |word| u64::from_ne_bytes(word.try_into().unwrap()));
                let (compare, operand) =
                    (present + u64::from(present < u64::MAX && self.one_in(3)), self.random.u64(..));
                let atomic = if self.one_in(2) {
                    Atomic::FetchAdd(operand)
                } else {
                    Atomic::CompareSwap { compare, swap: operand }
                };
                (Action::Atomic { key, start, atomic }, 8)
            }
        }
    }

    fn request(&mut self, model: &Model, qp: usize) -> Request {
        let (action, length) = self.action(model, qp, model.receives_of(qp ^ 1));
        let config = model.qps[qp].config;
        let data = match action {
            Action::Bind { .. } | Action::Invalidate(_) => Data::List(Vec::new()),
            Action::Send { .. } | Action::Write { .. } if length <= MAX_INLINE + 16 && self.one_in(3) => {
                Data::Inline((0..length).map(|_| self.random.u8(..)).collect())
            }
            _ => {
                let whole = self.range(&model.sides[qp % 2], length, 40);
                let is_whole = model.is_iwarp && matches!(action, Action::Read { .. }) && !self.one_in(10);
                Data::List(if is_whole { vec![whole] } else { self.scatter(whole) })
            }
        };
        let qkey = if config.transport == Transport::Ud && self.one_in(15) { QKEY + 1 } else { QKEY };
        // Where a chain may stop half way, only completions tell how far it has come.
        Request { id: self.id(), action, data, is_signalled: config.waits_for_receives || self.one_in(2), qkey }
    }

    /// The last request that will be taken is signalled: its completion shows that the chain has run.
    fn chain(&mut self, model: &Model, qp: usize) -> Vec<Request> {
        let length = if self.one_in(2) { 1 } else { self.random.usize(2..=DEPTH + 1) };
        let mut chain: Vec<_> = (0..length).map(|_| self.request(model, qp)).collect();
        // On iWARP, what follows a refused request races with the connection's end.
        let ends_connection = |length: &usize| {
            let mut trial = model.clone();
            trial.apply(&Call::Post { qp, chain: chain[..*length].to_vec() });
            trial.qps[qp].state != model.qps[qp].state
        };
        chain.truncate((1..length).filter(|_| model.is_iwarp).find(ends_connection).unwrap_or(length));
        if let Some(last) = model.admit(qp, &chain).iter().rposition(Result::is_ok) {
            chain[last].is_signalled = true;
        }
        chain
    }
}
