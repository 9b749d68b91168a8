//! The packets that all requesters of a process may have in flight to one other process, whose one socket takes them all.
//!
//! A requester's own window cannot go below a few packets, so thousands of them would overflow any buffer and then spend
//! their retries. Those that find the budget used up wait for their turn instead, and their timers do not run meanwhile.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Requester;

const FIRST_PACKETS: u32 = 64;
const LEAST_PACKETS: u32 = 32;
const MOST_PACKETS: u32 = 8192;
/// A turn is short enough for an overflow to hit many requesters, which tells it from the losses of a bad cable.
const TURN_PACKETS: u32 = 16;
/// The budget shrinks if more than one packet in this many has to be recovered.
const PACKETS_PER_LOSS: u32 = 25;

/// A requester's side of the budget. The default knows no limit.
#[derive(Debug, Default)]
pub(super) struct Account {
    /// The packets below this have been allowed, and may be sent again without asking.
    pub paid: u64,
    /// How many more may be sent, if there is a limit.
    pub allowance: Option<u32>,
    /// Others are waiting, so its last packet should ask for an ACK.
    pub is_contended: bool,
    pub is_held_back: bool,
    /// Since the budget last looked.
    pub delivered: u32,
    pub losses: u32,
}

/// What the budget knows of one requester.
#[derive(Debug, Default)]
pub struct Share {
    in_flight: u32,
    is_waiting: bool,
    has_turn: bool,
}

impl Share {
    /// [`Budget::next_turn`] has named it.
    pub fn take_turn(&mut self) {
        (self.is_waiting, self.has_turn) = (false, true);
    }
}

/// Call [`Self::allow`] before draining [`Requester::poll_run`], and [`Self::settle`] after. `K` names a requester.
#[derive(Debug)]
pub struct Budget<K> {
    packets: u32,
    in_flight: u32,
    waiting: VecDeque<K>,
    /// Of the present round, which lasts for a budget's worth of packets.
    delivered: u32,
    losses: u32,
    was_full: bool,
    /// What the last requester to be answered waits before a probe. One that has never been answered starts from that.
    probe_delay: Option<Duration>,
}

impl<K> Default for Budget<K> {
    fn default() -> Self {
        let (in_flight, waiting, delivered, losses, was_full, probe_delay) = Default::default();
        Self { packets: FIRST_PACKETS, in_flight, waiting, delivered, losses, was_full, probe_delay }
    }
}

impl<K> Budget<K> {
    fn count(&mut self, share: &mut Share, in_flight: u32) {
        self.in_flight = self.in_flight - std::mem::replace(&mut share.in_flight, in_flight) + in_flight;
    }

    fn end_round(&mut self) {
        if self.losses * PACKETS_PER_LOSS > self.delivered {
            self.packets = (self.packets * 7 / 10).max(LEAST_PACKETS);
        } else if self.was_full {
            self.packets = (self.packets * 5 / 4).min(MOST_PACKETS);
        }
        (self.delivered, self.losses, self.was_full) = (0, 0, false);
    }

    pub fn allow(&mut self, now: Instant, share: &mut Share, requester: &mut Requester) {
        self.count(share, requester.in_flight(now));
        let account = &mut requester.account;
        match std::mem::take(&mut account.delivered) {
            0 => self.probe_delay.into_iter().for_each(|delay| requester.timers.suggest_probe_delay(delay)),
            delivered => {
                (self.delivered, self.probe_delay) = (self.delivered + delivered, Some(requester.timers.probe_delay()));
            }
        }
        self.losses += std::mem::take(&mut account.losses);
        if self.delivered + self.losses >= self.packets.max(FIRST_PACKETS) {
            self.end_round();
        }
        let (room, waiting) = (self.packets.saturating_sub(self.in_flight), self.waiting.len() as u32);
        (account.is_contended, account.is_held_back) = (waiting != 0, false);
        account.allowance = match (std::mem::take(&mut share.has_turn), waiting) {
            // Its own window is enough for a requester that is alone.
            (_, 0) if self.in_flight == share.in_flight => None,
            (false, 0) => Some(room),
            (false, _) => Some(0),
            (true, _) => Some((room / (waiting + 1)).max(TURN_PACKETS)),
        };
    }

    /// Returns whether the requester has begun to wait, and is the first.
    pub fn settle(&mut self, now: Instant, share: &mut Share, requester: &Requester, name: K) -> bool {
        self.count(share, requester.in_flight(now));
        if requester.account.allowance.is_none() {
            self.packets = self.packets.max(self.in_flight);
        }
        self.was_full |= requester.account.is_held_back;
        let joins = requester.account.is_held_back && !std::mem::replace(&mut share.is_waiting, true);
        self.waiting.extend(joins.then_some(name));
        joins && self.waiting.len() == 1
    }

    /// For a requester that has ended.
    pub fn leave(&mut self, share: &mut Share) {
        self.count(share, 0);
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The requester that has waited longest, if there is room for it now.
    pub fn next_turn(&mut self) -> Option<K> {
        (self.in_flight + TURN_PACKETS <= self.packets).then(|| self.waiting.pop_front())?
    }
}
