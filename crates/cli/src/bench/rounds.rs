//! One round of a workload, on either side: fill the buffers, run the traffic, and check the bytes.

use std::sync::atomic::Ordering::*;

use engine::{Atomic, ImmOrInvalidate, Operation};
use serde::{Deserialize, Serialize};

use super::Error;
use super::endpoint::{DEPTH, Endpoint};
use super::workload::{Metric, Verb, Workload};

/// Requests in one post, and for each completion.
const BATCH: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Round {
    pub workload: Workload,
    pub count: u64,
    pub seed: u64,
}

impl Round {
    fn words(self) -> usize {
        self.workload.size() as usize / 8
    }

    fn pattern(self) -> impl Iterator<Item = u64> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        (0..self.words()).map(move |_| random.u64(1..))
    }

    fn takes_messages(self, role: Role) -> bool {
        self.workload.verb == Verb::Send && (role == Role::Server || self.workload.is_ping_pong())
    }

    pub fn prepare(self, end: &mut Endpoint, role: Role) -> Result<(), Error> {
        for ((source, sink), word) in end.source.iter().zip(end.sink).zip(self.pattern()) {
            source.store(word, Relaxed);
            sink.store(0, Relaxed);
        }
        end.received = 0;
        end.post_receives(if self.takes_messages(role) { self.count.min(DEPTH) } else { 0 }, self.workload.size())
    }

    pub fn run(self, end: &mut Endpoint, role: Role) -> Result<(), Error> {
        match role {
            _ if self.workload.is_ping_pong() => self.ping_pong(end, role)?,
            Role::Client => self.stream(end)?,
            Role::Server if self.takes_messages(role) => self.take_stream(end)?,
            Role::Server => {}
        }
        end.wait(|end| end.ended == end.posted)
    }

    /// What request `index` of the round does.
    fn operation(self, end: &Endpoint) -> impl Fn(u64) -> Operation + Copy + use<> {
        let (source, sink) = (end.peer_source(), end.peer_sink());
        move |index| match self.workload.verb {
            Verb::Send => Operation::Send(ImmOrInvalidate::None),
            Verb::Write => Operation::Write(sink, None),
            Verb::Read => Operation::Read(source),
            Verb::FetchAdd => Operation::Atomic(sink, Atomic::FetchAdd(1)),
            Verb::CompareSwap => Operation::Atomic(sink, Atomic::CompareSwap { compare: index, swap: index + 1 }),
        }
    }

    /// Each message holds its turn's number, which is how a write is seen to arrive.
    fn ping_pong(self, end: &mut Endpoint, role: Role) -> Result<(), Error> {
        let (operation, size, is_send) = (self.operation(end), self.workload.size(), self.takes_messages(role));
        for turn in 1..=self.count {
            let arrived =
                |end: &Endpoint| if is_send { end.received == turn } else { end.sink[0].load(Acquire) == turn };
            if role == Role::Server {
                end.wait(arrived)?;
            }
            end.wait(|end| end.posted - end.ended < DEPTH)?;
            end.source[0].store(turn, Release);
            end.post(1, size, turn % BATCH == 0 || turn == self.count, operation)?;
            if role == Role::Client {
                end.wait(arrived)?;
            }
            if is_send && turn + DEPTH <= self.count {
                end.post_receives(1, size)?;
            }
        }
        Ok(())
    }

    fn stream(self, end: &mut Endpoint) -> Result<(), Error> {
        let operation = self.operation(end);
        let (batch, window) = if self.workload.metric == Metric::Latency { (1, 1) } else { (BATCH, DEPTH) };
        for first in (0..self.count).step_by(batch as usize) {
            end.wait(|end| end.posted - end.ended + batch <= window)?;
            end.post(batch.min(self.count - first), self.workload.size(), true, |index| operation(first + index))?;
        }
        Ok(())
    }

    fn take_stream(self, end: &mut Endpoint) -> Result<(), Error> {
        let mut offered = self.count.min(DEPTH);
        while end.received < self.count {
            let seen = end.received;
            end.wait(|end| end.received > seen)?;
            let wanted = self.count.min(end.received + DEPTH);
            end.post_receives(wanted - offered, self.workload.size())?;
            offered = wanted;
        }
        Ok(())
    }

    pub fn check(self, end: &Endpoint, role: Role) -> Result<(), Error> {
        let workload = self.workload;
        let expected: Vec<u64> = match role {
            Role::Client if workload.verb.is_atomic() => vec![self.count - 1],
            _ if workload.verb.is_atomic() || workload.is_ping_pong() => vec![self.count],
            _ if (role == Role::Client) == (workload.verb == Verb::Read) => self.pattern().collect(),
            _ => vec![0; self.words()],
        };
        let mut words = end.sink.iter().map(|word| word.load(Acquire)).zip(expected).enumerate();
        match words.find(|(_, (found, expected))| found != expected) {
            Some((index, (found, expected))) => Err(Error::Corrupt { workload, index, found, expected }),
            None => Ok(()),
        }
    }
}
