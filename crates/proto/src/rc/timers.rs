//! A requester's two timers: the program's ACK timeout, and a much shorter one, set by the round trip, for probes.

use std::time::{Duration, Instant};

/// Shorter ACK timeouts are raised to this: a process, unlike a card, may be descheduled.
pub const ACK_TIMEOUT_FLOOR: Duration = Duration::from_millis(100);

const INITIAL_PROBE_DELAY: Duration = Duration::from_millis(2);
const MIN_PROBE_DELAY: Duration = Duration::from_micros(200);
const MAX_DOUBLINGS: u8 = 10;

pub(super) enum Expiry {
    Probe,
    Timeout,
}

#[derive(Debug)]
pub(super) struct Timers {
    timeout_code: u8,
    timeout_at: Option<Instant>,
    probe_at: Option<Instant>,
    /// The smoothed round trip and its mean deviation, in microseconds.
    round_trip: Option<(u32, u32)>,
    /// A packet whose answer is being timed.
    timed: Option<(u64, Instant)>,
    doublings: u8,
    probed: bool,
    /// The microseconds before a probe, until a round trip has been measured.
    first_delay: u32,
    /// Since when the peer has owed an answer.
    silent_since: Option<Instant>,
}

/// Eight times the result still fits.
fn microseconds(time: Duration) -> u32 {
    time.as_micros().min((u32::MAX / 8).into()) as u32
}

impl Timers {
    pub fn new(timeout_code: u8) -> Self {
        let (timeout_at, probe_at, round_trip, timed, doublings, probed, silent_since) = Default::default();
        Self {
            timeout_code,
            timeout_at,
            probe_at,
            round_trip,
            timed,
            doublings,
            probed,
            first_delay: microseconds(INITIAL_PROBE_DELAY),
            silent_since,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.probe_at.into_iter().chain(self.timeout_at).min()
    }

    /// Packets went out. `needs_ack` is one of them that the peer must answer.
    pub fn sent(&mut self, now: Instant, needs_ack: Option<u64>) {
        if self.probe_at.is_none() {
            self.silent_since = Some(now);
            self.restart(now);
        } else if needs_ack.is_some() && self.timed.is_none() {
            self.arm_probe(now);
        }
        self.timed = self.timed.or(needs_ack.map(|sequence| (sequence, now)));
    }

    /// Everything below `acknowledged` has arrived.
    pub fn progressed(&mut self, now: Instant, acknowledged: u64) {
        if let Some((_, since)) = self.timed.take_if(|&mut (sequence, _)| sequence < acknowledged) {
            let sample = microseconds(now.saturating_duration_since(since));
            self.round_trip = Some(match self.round_trip {
                None => (sample, sample / 2),
                Some((mean, deviation)) => ((7 * mean + sample) / 8, (3 * deviation + mean.abs_diff(sample)) / 4),
            });
            self.doublings = 0;
        } else if !self.probed {
            // After a probe the longer wait stays, or a round trip that has grown could never be measured.
            self.doublings = self.doublings.saturating_sub(1);
        }
        (self.probed, self.silent_since) = (false, Some(now));
        self.restart(now);
    }

    /// Discards the round-trip sample after a retransmission, because an ACK could now be for either copy (Karn's
    /// algorithm).
    pub fn forget_sample(&mut self) {
        self.timed = None;
    }

    pub fn stop(&mut self) {
        (self.timeout_at, self.probe_at, self.timed, self.silent_since) = (None, None, None, None);
    }

    pub fn has_probed(&self) -> bool {
        self.probed
    }

    /// Whether the peer has been silent for so long that no packet of ours can still be on its way.
    pub fn is_stalled(&self, now: Instant) -> bool {
        self.silent_since.is_some_and(|since| now - since > ACK_TIMEOUT_FLOOR.max(4 * self.undoubled_delay()))
    }

    pub fn suggest_probe_delay(&mut self, delay: Duration) {
        if self.probe_at.is_none() && self.round_trip.is_none() {
            (self.first_delay, self.doublings) = (microseconds(delay.min(ACK_TIMEOUT_FLOOR)), 0);
        }
    }

    fn undoubled_delay(&self) -> Duration {
        let delay = self.round_trip.map_or(self.first_delay, |(mean, deviation)| mean + mean.max(4 * deviation));
        Duration::from_micros(delay.into()).max(MIN_PROBE_DELAY)
    }

    pub fn probe_delay(&self) -> Duration {
        self.undoubled_delay() * (1 << self.doublings)
    }

    /// `ack_requested` says whether the peer is obliged to acknowledge. If it is not, the lack of an ACK does not lengthen the
    /// next wait.
    pub fn expire(&mut self, now: Instant, ack_requested: bool) -> Option<Expiry> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        self.doublings = (self.doublings + u8::from(ack_requested)).min(MAX_DOUBLINGS);
        (self.timed, self.probed) = (None, true);
        if self.timeout_at.is_some_and(|deadline| deadline <= now) {
            self.restart(now);
            if ack_requested {
                return Some(Expiry::Timeout);
            }
        }
        self.arm_probe(now);
        Some(Expiry::Probe)
    }

    fn restart(&mut self, now: Instant) {
        self.timeout_at = wire::ack_timeout(self.timeout_code).map(|timeout| now + timeout.max(ACK_TIMEOUT_FLOOR));
        self.arm_probe(now);
    }

    fn arm_probe(&mut self, now: Instant) {
        self.probe_at = Some(now + self.probe_delay());
    }
}
