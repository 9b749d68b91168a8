//! One thread's part in each round: it posts its requests, and checks each completion and what that promises.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use softfabric_engine::{Arming, Completion, CompletionFlags};
use wire::WcStatus;

use super::endpoint::Endpoint;
use super::peer::Peer;
use super::plan::{COUNTER, LARGE, MIB, Pace, Part, Planner, Step, Waiting};
use super::upset::Upset;
use super::{Link, REACHED, TIMEOUT};
use crate::calls::{ImmOrInvalidate, Outcome, Receive};

/// Longer than the gaps that the same-host link takes for steady traffic.
const PAUSE: Duration = Duration::from_micros(100);

pub struct Worker<'a> {
    link: Link,
    upset: Upset,
    seed: u64,
    side: usize,
    thread: usize,
    endpoint: &'a Endpoint,
    peer: &'a Peer,
    planner: Planner,
    round: usize,
    progress: Vec<Progress>,
    /// The ids of the receives that any of the peer's messages may take.
    pooled: Vec<u64>,
    /// What each addition to the shared counter fetched.
    counts: Vec<Vec<u64>>,
    reached: BTreeSet<String>,
}

/// How far one connection has come in a round. Each field counts requests from the start of a batch.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    /// Ours that have completed, and those of them that are known to have arrived.
    completed: usize,
    arrived: usize,
    /// The peer's, up to the last that gave a receive completion.
    received: usize,
    /// A request has failed, as the peer was killed.
    has_failed: bool,
}

#[derive(Clone, Copy)]
struct Round<'a> {
    own: &'a Part,
    peers: &'a Part,
}

fn outcome(completion: &Completion) -> Outcome {
    let Completion { status, opcode, flags, length, extra, .. } = *completion;
    let extra = flags.contains(CompletionFlags::WITH_IMM).then_some(ImmOrInvalidate::Immediate(extra));
    match status {
        WcStatus::Success if completion.is_receive() => {
            Outcome::Received { opcode, length: length as usize, flags, extra }
        }
        WcStatus::Success => Outcome::Sent(opcode),
        _ => Outcome::Failed(status),
    }
}

/// The id and outcome of the next completion that `steps` must give.
fn next_due(steps: &[Step], of: fn(&Step) -> Option<Outcome>) -> Option<(u64, Outcome)> {
    steps.iter().find_map(|step| Some((step.request.id, of(step)?)))
}

fn first_difference(found: &[u8], expected: &[u8]) -> Option<usize> {
    (found != expected).then(|| found.iter().zip(expected).position(|(a, b)| a != b).unwrap())
}

/// Lists the requests that use a byte of `owner`'s memory.
fn users(address: usize, owner: &Part, other: &Part) -> String {
    let local = owner.batches.iter().flatten().filter(|step| step.local.contains(&address));
    let remote = other.batches.iter().flatten().filter(|step| step.remote.contains(&address));
    local.chain(remote).map(|step| format!("\n    at {:?}: {:?}", step.remote, step.request)).collect()
}

impl<'a> Worker<'a> {
    pub fn new(
        (link, upset): (Link, Upset),
        seed: u64,
        side: usize,
        thread: usize,
        endpoint: &'a Endpoint,
        peer: &'a Peer,
    ) -> Self {
        let planner = Planner::new(link, endpoint.shape, seed, thread);
        endpoint.memory.store(0, planner.memory(side));
        let (progress, pooled) = Default::default();
        let (counts, reached) = (vec![Vec::new(); endpoint.qps.len()], endpoint.shape.names(side).into());
        Self { link, upset, seed, side, thread, endpoint, peer, planner, round: 0, progress, pooled, counts, reached }
    }

    /// Returns what its additions to the shared counter fetched.
    pub fn run(mut self, rounds: usize) -> Vec<u64> {
        while self.round < rounds {
            let parts = self.planner.round();
            if self.play(Round { own: &parts[self.side], peers: &parts[self.side ^ 1] }).is_none() {
                assert_eq!(self.upset, Upset::Kill, "the other process has ended");
                break;
            }
            self.round += 1;
        }
        assert!(self.counts.iter().all(|counts| counts.is_sorted()), "additions ran out of order: {:?}", self.counts);
        self.reached.iter().for_each(|kind| println!("{REACHED}{kind}"));
        self.counts.concat()
    }

    /// `None` if the other process has ended.
    fn play(&mut self, round: Round<'_>) -> Option<()> {
        let Round { own, peers } = round;
        self.progress = vec![Progress::default(); own.batches.len()];
        own.batches.iter().flatten().for_each(|step| self.endpoint.memory.store(step.local.start, &step.before));
        if !own.receives_late {
            self.post_receives(peers);
        }
        if let Some(arming) = own.arming {
            // An event of an earlier round would stand in for the one that this round must give.
            while self.endpoint.take_event(Duration::ZERO, None) {}
            self.arm(arming);
        }
        self.peer.barrier()?;

        if self.thread == 0 {
            self.upset.arrange(self.seed, self.side, self.round);
        }
        self.post_requests(round);
        if own.receives_late {
            self.post_receives(peers);
        }
        if own.waiting == Waiting::Sleeps {
            self.await_first_event(round);
        }
        if own.waiting != Waiting::Idles {
            self.complete(round, own.waiting);
        }
        let has_peer = self.peer.barrier().is_some();

        if has_peer && own.waiting == Waiting::Idles && peers.waiting != Waiting::Idles {
            for step in peers.batches.iter().flatten() {
                self.check_arrived(round, step, "seen-by-idle-target");
            }
        }
        // A poll by any thread could place the bytes that an idle one is looking for.
        self.peer.barrier();
        self.complete(round, Waiting::Polls);
        if own.waiting != Waiting::Sleeps {
            self.await_first_event(round);
        }
        let outcome = self.peer.barrier();

        // No request is in flight, so any completion now is one too many.
        self.poll(round);
        let (mut found, expected) = (self.endpoint.memory.load(0..COUNTER), self.planner.memory(self.side));
        // A request that was cut short may have left anything in its own range, and nothing elsewhere.
        let ranges = own.batches.iter().flatten().map(|step| &step.local);
        let ranges =
            ranges.chain(peers.batches.iter().flatten().filter(|step| !step.counts()).map(|step| &step.remote));
        ranges
            .filter(|_| outcome.is_none())
            .for_each(|range| found[range.clone()].copy_from_slice(&expected[range.clone()]));
        if let Some(address) = first_difference(&found, expected) {
            self.fail(round, format!("byte {address} is wrong at the end{}", users(address, own, peers)));
        }
        outcome
    }

    fn fail(&self, Round { own, peers }: Round<'_>, problem: String) -> ! {
        let Self { round, progress, endpoint: Endpoint { shape, .. }, .. } = self;
        panic!(
            "round {round}, in which it {:?} and its peer {:?}: {problem}\n{progress:?}\n{shape:?}",
            own.waiting, peers.waiting
        )
    }

    fn arm(&self, arming: Arming) {
        self.endpoint.cqs.iter().for_each(|cq| cq.arm(arming));
    }

    /// Waits, without polling, for the event that arming before the round must give.
    fn await_first_event(&mut self, round: Round<'_>) {
        let Some(arming) = round.own.arming else { return };
        let (mut own, mut peers) = (round.own.batches.iter().flatten(), round.peers.batches.iter().flatten());
        let is_due = match arming {
            Arming::Solicited => peers.any(|step| step.is_solicited),
            Arming::Any => own.any(|step| step.sent.is_some()) || peers.any(|step| step.received.is_some()),
        };
        if is_due && self.endpoint.take_event(TIMEOUT, Some(self.peer.end())) {
            self.reached.insert(format!("{arming:?}-event-{:?}", round.own.waiting));
        } else if is_due && !self.peer.ends_within(Duration::ZERO) {
            self.fail(round, format!("no event came though it was armed for {arming:?}"));
        }
    }

    fn post_receives(&mut self, peers: &Part) {
        for (connection, batch) in peers.batches.iter().enumerate() {
            for receive in batch.iter().flat_map(|step| &step.receive) {
                let id = if peers.pools_receives { (connection as u64) << 32 | receive.id } else { receive.id };
                self.pooled.extend(peers.pools_receives.then_some(id));
                self.endpoint.post_receive(connection, &Receive { id, list: receive.list.clone() });
            }
        }
    }

    /// The connections take turns, a chain at a time.
    fn post_requests(&mut self, round: Round<'_>) {
        let mut chains: Vec<_> =
            round.own.batches.iter().map(|batch| batch.split_inclusive(|step| step.ends_chain)).collect();
        let mut has_posted = true;
        while std::mem::take(&mut has_posted) {
            for (qp, chains) in self.endpoint.qps.iter().zip(&mut chains) {
                let Some(chain) = chains.next() else { continue };
                let mut poster = qp.poster();
                chain.iter().for_each(|step| self.endpoint.post(&mut poster, step));
                has_posted = true;
            }
            if has_posted && round.own.pace == Pace::Paused {
                thread::sleep(PAUSE);
            }
            if round.own.waiting == Waiting::Polls {
                self.poll(round);
            }
        }
    }

    fn has_sent_all(&self, round: Round<'_>) -> bool {
        self.progress.iter().zip(&round.own.batches).all(|(progress, batch)| progress.completed == batch.len())
    }

    fn is_complete(&self, round: Round<'_>) -> bool {
        let is_due = |(progress, batch): (&Progress, &Vec<Step>)| {
            next_due(&batch[progress.received..], |step| step.received).is_some()
        };
        self.has_sent_all(round)
            && (!self.progress.iter().zip(&round.peers.batches).any(is_due) || self.peer.ends_within(Duration::ZERO))
    }

    /// Returns when all of this round's completions have come. Those of its own requests come even if the peer is killed.
    fn complete(&mut self, round: Round<'_>, waiting: Waiting) {
        let deadline = Instant::now() + TIMEOUT;
        while !self.is_complete(round) {
            if waiting == Waiting::Sleeps {
                self.arm(Arming::Any);
            }
            if self.poll(round) != 0 {
                continue;
            } else if Instant::now() > deadline {
                self.fail(round, "a completion never came".into());
            } else if waiting == Waiting::Polls {
                thread::yield_now();
            } else if self.endpoint.take_event(TIMEOUT, self.has_sent_all(round).then(|| self.peer.end())) {
                self.reached.insert("woken".into());
            } else if !self.is_complete(round) {
                let unannounced = self.poll(round);
                self.fail(round, format!("no event came, and the queue then held {unannounced} completions"));
            }
        }
    }

    /// Returns how many completions there were. The size of a poll differs from round to round.
    fn poll(&mut self, round: Round<'_>) -> usize {
        let mut completions = Vec::new();
        let sizes = [1, 4, usize::MAX];
        for cq in &self.endpoint.cqs {
            cq.poll(sizes[self.round % sizes.len()], |_, completion| completions.push(*completion)).unwrap();
        }
        for completion in &mut completions {
            let connection = self.endpoint.qps.iter().position(|qp| qp.qpn == completion.qpn).unwrap();
            let Progress { completed, received, .. } = self.progress[connection];
            let expected = if completion.is_receive() {
                next_due(&round.peers.batches[connection][received..], |step| step.received)
            } else {
                next_due(&round.own.batches[connection][completed..], |step| step.sent)
            };
            if let Some((id, _)) = expected.filter(|_| completion.is_receive() && round.peers.pools_receives) {
                self.take_pooled(round, completion.id);
                completion.id = id;
            }
            let found = Some((completion.id, outcome(completion)));
            if self.upset == Upset::Kill && completion.status != WcStatus::Success {
                self.handle_failure(round, connection, completion, expected.map(|(id, _)| id));
            } else if found != expected || self.progress[connection].has_failed && !completion.is_receive() {
                self.fail(round, format!("connection {connection} gave {found:?}, not {expected:?}"));
            } else if completion.is_receive() {
                self.handle_receive(round, connection, completion.id as usize);
            } else {
                self.handle_send(round, connection, completion.id as usize);
            }
        }
        completions.len()
    }

    /// Whichever connection takes a receive, it completes once.
    fn take_pooled(&mut self, round: Round<'_>, id: u64) {
        let Some(index) = self.pooled.iter().position(|&posted| posted == id) else {
            self.fail(round, format!("the shared receive {id:#x} completed though it was not posted"));
        };
        self.pooled.swap_remove(index);
        self.reached.insert("pooled-receive".into());
    }

    /// Only the peer's end makes a request fail, and then each one behind it is flushed in turn. `due` is the next signalled one.
    fn handle_failure(&mut self, round: Round<'_>, connection: usize, completion: &Completion, due: Option<u64>) {
        let Progress { completed, has_failed, .. } = self.progress[connection];
        let is_right = match (completion.status, has_failed) {
            (WcStatus::Flushed, _) if completion.is_receive() => true,
            (WcStatus::Flushed, true) => completion.id == completed as u64,
            (WcStatus::RetryExceeded, false) => completion.id >= completed as u64 && Some(completion.id) <= due,
            _ => false,
        };
        if !is_right || !self.peer.ends_within(TIMEOUT) {
            self.fail(round, format!("connection {connection} gave {completion:?}"));
        } else if !completion.is_receive() {
            (self.progress[connection].completed, self.progress[connection].has_failed) =
                (completion.id as usize + 1, true);
            self.reached.insert("cut-short".into());
        }
    }

    /// A receive completion shows that its message has arrived, and every request before it.
    fn handle_receive(&mut self, round: Round<'_>, connection: usize, index: usize) {
        let first = std::mem::replace(&mut self.progress[connection].received, index + 1);
        for step in &round.peers.batches[connection][first..=index] {
            self.check_arrived(round, step, "seen-by-receiver");
        }
    }

    /// A send completion ends its request, and the unsignalled ones before it.
    fn handle_send(&mut self, round: Round<'_>, connection: usize, index: usize) {
        let batch = &round.own.batches[connection];
        if self.link.acknowledges_messages() || batch[index].fetches() {
            let first = std::mem::replace(&mut self.progress[connection].arrived, index + 1);
            // The latest comes first, as it has had the least time to arrive.
            batch[first..=index].iter().rev().for_each(|step| self.check_arrived_at_peer(round, step));
        }
        let first = std::mem::replace(&mut self.progress[connection].completed, index + 1);
        for step in &batch[first..=index] {
            let found = self.endpoint.memory.load(step.local.clone());
            if step.counts() {
                self.counts[connection].push(u64::from_ne_bytes(found.try_into().unwrap()));
                self.reached.insert("counted".into());
            } else if let Some(offset) = first_difference(&found, &step.after) {
                self.fail(round, format!("byte {offset} of the buffer is wrong after {:?}", step.request));
            }
            // The buffer is the program's again. A link that still reads or writes it now gives wrong bytes.
            self.endpoint.memory.store(step.local.start, &vec![0; step.local.len()]);
        }
        if let Some(Outcome::Sent(opcode)) = batch[index].sent {
            let size = match batch[index].remote.len() {
                ..=64 => "small",
                LARGE.. => "large",
                _ => "medium",
            };
            self.reached.insert(format!("{size}-{opcode:?}-{:?}", round.peers.waiting));
            self.reached.extend((batch[index].remote.len() > MIB).then(|| "beyond-1-MiB".into()));
            match round.own.pace {
                Pace::Mixed => {}
                Pace::Paused => _ = self.reached.insert("paused".into()),
                Pace::Steady(_) => _ = self.reached.insert("steady".into()),
            }
        }
    }

    /// Checks that the bytes of one of the peer's requests are in our memory.
    fn check_arrived(&mut self, round: Round<'_>, step: &Step, check: &str) {
        for range in &step.lasting {
            let found = self.endpoint.memory.load(range.clone());
            self.compare(round, step, &found, self.side, range.start, check);
        }
    }

    /// Checks that the bytes of one of our requests are in the peer's memory.
    fn check_arrived_at_peer(&mut self, round: Round<'_>, step: &Step) {
        for range in &step.lasting {
            let address = self.endpoint.peer_memory.address + range.start as u64;
            if let Some(found) = self.peer.read_memory(address, range.len()) {
                self.compare(round, step, &found, self.side ^ 1, range.start, "seen-by-initiator");
            }
        }
    }

    fn compare(&mut self, round: Round<'_>, step: &Step, found: &[u8], side: usize, start: usize, check: &str) {
        if let Some(offset) = first_difference(found, &self.planner.memory(side)[start..start + found.len()]) {
            let (address, id) = (start + offset, step.request.id);
            let (owner, other) = if side == self.side { (round.own, round.peers) } else { (round.peers, round.own) };
            let users = users(address, owner, other);
            self.fail(round, format!("{check}: byte {address} of side {side} is wrong after request {id}{users}"));
        }
        self.reached.insert(check.into());
    }
}
