//! The requester's sending half: which packets go next, and which requests are complete.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use wire::Psn;

use super::budget::Account;
use super::timers::{Expiry, Timers};
use super::window::Window;
use super::{Completion, Failure, RequestId, first_sequence};
use crate::message::{Route, Run, Work};

/// A long read is requested in pieces. A piece is retransmitted whole however small the window has become, so its size
/// has a limit of its own.
const MAX_READ_PIECE_BYTES: u32 = 256 << 10;

/// The queue pair's attributes, under their names in verbs.
#[derive(Clone, Copy, Debug)]
pub struct RequesterConfig {
    pub route: Route,
    pub sq_psn: Psn,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    /// Zero counts as one.
    pub max_rd_atomic: u8,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub work: Work,
    pub packets: Range<u64>,
}

#[derive(Clone, Copy, Debug)]
enum Probe {
    None,
    Due,
    /// The probe repeats the packets below `end`. When it was sent, the packets below `sent` had been transmitted.
    Sent {
        end: u64,
        sent: u64,
    },
}

/// Why the oldest request makes no progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    NoReceive,
    /// The peer's host has said that its process is stopped.
    Stopped,
    NoAnswer,
}

/// How often it has sent packets again though no NAK asked for that, up to 255. Take them after each batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recoveries {
    pub timeouts: u8,
    /// An answer showed that an earlier response was lost.
    pub implied_naks: u8,
}

/// After any `post` or `handle_*`, drain [`Self::poll_run`] and [`Self::poll_completion`], and see
/// [`Self::poll_timeout`]. Handle a whole batch of packets before polling: it saves needless retransmissions.
#[derive(Debug)]
pub struct Requester {
    pub(super) config: RequesterConfig,
    pub(super) entries: VecDeque<Entry>,
    pub(super) front: RequestId,
    /// `acknowledged <= next <= sent <= posted`. `next` falls behind `sent` when packets must go again.
    pub(super) acknowledged: u64,
    pub(super) next: u64,
    pub(super) sent: u64,
    posted: u64,
    /// The peer must acknowledge the packets below this, because one of them had AckReq set or expects a response.
    ack_requested: u64,
    /// The responses due for each read piece or atomic in flight. A piece keeps its end when it is asked for again,
    /// as the peer answers a duplicate only from within a request that it remembers.
    pub(super) awaited: VecDeque<Range<u64>>,
    /// The latest answer that showed an earlier one to be missing, since the last progress.
    pub(super) gap_detected_at: Option<u64>,
    pub(super) window: Window,
    /// The window has held packets back, so it is worth growing.
    pub(super) window_full: bool,
    pub(super) timers: Timers,
    pub(super) account: Account,
    probe: Probe,
    pub(super) rnr_until: Option<Instant>,
    /// The reason for the latest pause, since the last progress.
    pub(super) paused_for: Option<Stall>,
    pub(super) recoveries: Option<Recoveries>,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    pub(super) failure: Option<(RequestId, Failure)>,
}

impl Requester {
    pub fn new(config: RequesterConfig) -> Self {
        let first = first_sequence(config.sq_psn);
        Self {
            config,
            entries: VecDeque::new(),
            front: RequestId(0),
            acknowledged: first,
            next: first,
            sent: first,
            posted: first,
            ack_requested: first,
            awaited: VecDeque::new(),
            gap_detected_at: None,
            window: Window::new(config.route.mtu),
            window_full: false,
            timers: Timers::new(config.timeout),
            account: Account { paid: first, ..Account::default() },
            probe: Probe::None,
            rnr_until: None,
            paused_for: None,
            recoveries: None,
            retries: 0,
            rnr_retries: 0,
            failure: None,
        }
    }

    pub fn post(&mut self, work: Work) -> RequestId {
        let start = self.posted;
        self.posted += u64::from(work.packets(self.config.route.mtu));
        self.entries.push_back(Entry { work, packets: start..self.posted });
        RequestId(self.front.0 + self.entries.len() as u64 - 1)
    }

    /// The next packets to send, `limit` at most. One that cannot be sent after all may be treated as lost.
    pub fn poll_run(&mut self, now: Instant, limit: u32) -> Option<(RequestId, Run)> {
        if self.failure.is_some() || self.rnr_until.is_some() || limit == 0 {
            return None;
        }
        match self.probe {
            Probe::Due if self.acknowledged < self.sent => return self.probe(),
            Probe::Due => self.probe = Probe::None,
            Probe::Sent { end, sent } if self.acknowledged >= end => {
                self.probe = Probe::None;
                // ACKs are cumulative, so one that stops at the probe shows that the packets after it were lost.
                if self.acknowledged == end && end < sent {
                    self.go_back();
                }
            }
            _ => {}
        }
        if self.next == self.posted {
            self.window_full = false;
            return None;
        }
        let (request, entry) = self.entry_at(self.next);
        let (work, Range { start, end }) = (entry.work, entry.packets.clone());
        if work.fence && self.awaited.front().is_some_and(|piece| piece.start < start) {
            return None;
        }
        let allowed = self.account.allowance.map_or(u32::MAX, |more| more + (self.account.paid - self.next) as u32);
        if allowed == 0 {
            self.account.is_held_back = true;
            return None;
        }
        let room = self.window.packets().saturating_sub((self.next - self.acknowledged) as u32);
        let expects_response = work.expects_response();
        let span = if expects_response { self.claim_piece(end, room, allowed)? } else { limit.min(room).min(allowed) };
        if span == 0 {
            self.window_full = true;
            return None;
        }

        let first = self.next;
        let mut run = Run::of_work(self.config.route, &work, (first - start) as u32, first, span)?;
        self.next += u64::from(if expects_response { span } else { run.packets });
        let is_last_for_now = self.pay() || self.account.is_contended && self.next == self.posted;
        // The last packet of a retransmission also sets AckReq, so that recovery does not wait for a probe.
        run.ack_request_last =
            expects_response || self.next == end && work.signalled || self.next == self.sent || is_last_for_now;
        run.ack_request_mask = self.window.ack_request_mask();
        let periodic = Some(first | u64::from(run.ack_request_mask)).filter(|&sequence| sequence < self.next);
        let needs_ack =
            if expects_response { Some(first) } else { periodic.or(run.ack_request_last.then(|| self.next - 1)) };
        if let Some(sequence) = needs_ack {
            self.ack_requested = self.ack_requested.max(if run.ack_request_last { self.next } else { sequence + 1 });
        }
        self.sent = self.sent.max(self.next);
        self.timers.sent(now, needs_ack);
        Some((request, run))
    }

    /// Charges the budget for what has just gone. Returns whether that has used up the allowance.
    fn pay(&mut self) -> bool {
        let Account { paid, allowance, .. } = &mut self.account;
        *allowance = allowance.map(|left| left.saturating_sub(self.next.saturating_sub(*paid) as u32));
        *paid = self.next.max(*paid);
        *allowance == Some(0) && self.next == *paid
    }

    /// The packets that count against the budget. Those to a peer that does not answer must not hold up the others.
    pub(super) fn in_flight(&self, now: Instant) -> u32 {
        let counts = self.failure.is_none() && !self.timers.is_stalled(now);
        if counts { (self.account.paid - self.acknowledged) as u32 } else { 0 }
    }

    /// Every request completes, signalled or not, in the order of posting.
    #[inline]
    pub fn poll_completion(&mut self) -> Option<Completion> {
        let (request, done) = (self.front, self.entries.front()?.packets.end <= self.acknowledged);
        let result = match self.failure {
            Some((failed, failure)) if failed == request => Err(failure),
            Some((failed, _)) if failed < request || !done => Err(Failure::Flushed),
            _ if done => Ok(()),
            _ => return None,
        };
        self.entries.pop_front();
        self.front.0 += 1;
        Some(Completion { request, result })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.rnr_until.or(self.timers.deadline())
    }

    /// Handle the packets that have arrived before calling this, or a delay on this side counts as a timeout of the
    /// peer.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.rnr_until.take_if(|until| *until <= now);
        let (is_ack_due, has_probed) = (self.ack_requested > self.acknowledged, self.timers.has_probed());
        let expiry = self.timers.expire(now, is_ack_due);
        if let Some(Expiry::Timeout) = expiry {
            let count = &mut self.recoveries.get_or_insert_default().timeouts;
            *count = count.saturating_add(1);
        }
        match expiry {
            None => {}
            Some(Expiry::Probe) => {
                self.account.losses += u32::from(is_ack_due && !has_probed);
                self.probe = Probe::Due;
            }
            Some(Expiry::Timeout) if self.retries >= self.config.retry_cnt => {
                self.fail_oldest(Failure::RetryExceeded { retries: self.retries });
            }
            Some(Expiry::Timeout) => {
                self.retries += 1;
                self.window.collapse();
                self.rewind();
            }
        }
    }

    pub fn stall(&self, now: Instant) -> Option<Stall> {
        let stall = if self.timers.is_stalled(now) { Some(Stall::NoAnswer) } else { self.paused_for };
        stall.filter(|_| self.acknowledged < self.posted)
    }

    /// Those since the last call, if there have been any.
    #[inline]
    pub fn take_recoveries(&mut self) -> Option<Recoveries> {
        self.recoveries.take()
    }

    /// A CNP has come, or a read response with a congestion mark.
    pub fn handle_congestion(&mut self) {
        self.window.halve(self.acknowledged, self.sent);
    }

    /// Stops sending. `request` completes with `failure`, and whatever else is unfinished or later is flushed.
    pub fn fail(&mut self, request: RequestId, failure: Failure) {
        self.failure.get_or_insert((request, failure));
        self.timers.stop();
        self.rnr_until = None;
    }

    /// For a queue pair that has gone to the error state.
    pub fn flush(&mut self) {
        self.fail_oldest(Failure::Flushed);
    }

    /// Whether a peer that expects this PSN next is in step with us.
    #[inline]
    pub fn has_sent(&self, psn: Psn) -> bool {
        (self.acknowledged..=self.sent).contains(&super::unwrap_psn(psn, self.acknowledged))
    }

    /// The congestion window, in packets.
    pub fn window(&self) -> u32 {
        self.window.packets()
    }

    /// Frees the memory that a burst of requests allocated.
    pub fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
        self.awaited.shrink_to_fit();
    }

    pub(super) fn fail_oldest(&mut self, failure: Failure) {
        let index = self.index_at(self.acknowledged);
        self.fail(RequestId(self.front.0 + index as u64), failure);
    }

    fn index_at(&self, sequence: u64) -> usize {
        self.entries.partition_point(|entry| entry.packets.end <= sequence)
    }

    /// `sequence` must be posted and not acknowledged.
    pub(super) fn entry_at(&self, sequence: u64) -> (RequestId, &Entry) {
        let index = self.index_at(sequence);
        (RequestId(self.front.0 + index as u64), &self.entries[index])
    }

    /// Sends everything unacknowledged again after a loss. Only a timeout spends one of the program's retries.
    pub(super) fn go_back(&mut self) {
        self.account.losses += 1;
        self.window.shrink(self.acknowledged, self.sent);
        self.rewind();
    }

    pub(super) fn rewind(&mut self) {
        (self.next, self.probe) = (self.acknowledged, Probe::None);
        self.timers.forget_sample();
    }

    /// How many pieces may be in flight. The peer need only have resources for the reads and atomics that the program has
    /// outstanding, so the pieces of long reads take no more than those would.
    fn most_pieces(&self) -> usize {
        let unfinished = self.entries.range(self.index_at(self.acknowledged)..);
        let outstanding = unfinished.filter(|entry| entry.work.expects_response());
        outstanding.take(self.config.max_rd_atomic.into()).count().max(1)
    }

    /// How many responses to ask for next: zero if the window is full, `None` if the peer's resources are.
    fn claim_piece(&mut self, end: u64, room: u32, allowed: u32) -> Option<u32> {
        let (window, slots) = (self.window.packets(), self.config.max_rd_atomic.max(1));
        let known = self.awaited.iter().find(|piece| piece.contains(&self.next)).map(|piece| piece.end);
        if known.is_none() && self.awaited.len() >= self.most_pieces() {
            return None;
        }
        // Several pieces to a window keep responses coming while the next request travels, and keep bursts short.
        let most = (window / u32::from(slots.min(4))).min(MAX_READ_PIECE_BYTES / self.config.route.mtu.bytes());
        let piece = self.next..known.unwrap_or(end.min(self.next + u64::from(most.min(allowed))));
        let span = (piece.end - piece.start) as u32;
        // A retransmitted piece may fill a shrunken window alone. Allow the next piece too, because only its response
        // can reveal that the end of the first was lost.
        let follows_one = known.is_some() && self.awaited.front().is_some_and(|oldest| oldest.end == self.next);
        if span > room && room < window / 2 && !follows_one {
            return Some(0);
        }
        if known.is_none() {
            self.window_full |= piece.end < end && span * u32::from(slots) >= window;
            self.awaited.push_back(piece);
        }
        Some(span)
    }

    /// Repeats the oldest unacknowledged packet, which the peer answers whether or not it is a duplicate. A peer whose
    /// NAK was lost would silently drop any later packet.
    fn probe(&mut self) -> Option<(RequestId, Run)> {
        let first = self.acknowledged;
        let end = self.awaited.front().filter(|piece| piece.contains(&first)).map_or(first + 1, |piece| piece.end);
        let (request, entry) = self.entry_at(first);
        let index = (first - entry.packets.start) as u32;
        let mut run = Run::of_work(self.config.route, &entry.work, index, first, (end - first) as u32)?;
        run.ack_request_last = true;
        self.probe = Probe::Sent { end, sent: self.next };
        (self.ack_requested, self.next) = (self.ack_requested.max(end), self.next.max(end));
        self.pay();
        Some((request, run))
    }
}
