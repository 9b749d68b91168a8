//! Chooses who serves the requests to one peer: the target, through a ring, or the requester, through the kernel.
//!
//! The ring is used whenever the target is present (`process/presence.rs`), once there is enough traffic to be worth its
//! memory. Steady traffic to an absent target wakes that one's progress thread. Both are bets, and each that is lost
//! doubles the time until the next.

use sys::clock;

use crate::process::Peer;

/// A ring is opened after this many requests, each within this many nanoseconds of the last. It is closed after a pause
/// of that length.
const REQUESTS_BEFORE_RING: u32 = 8;
pub const IDLE: u64 = 500_000_000;
/// This many requests, each within this many nanoseconds of the last one's end, are steady traffic.
const STEADY: (u32, u64) = (8, 50_000);
/// The kernel takes about as long for this many bytes as for a small request.
const BYTES_PER_REQUEST: u32 = 16 << 10;
/// What a request saves by going through a ring, and what waking a thread that finds no free core costs, in nanoseconds.
const SAVING: u64 = 1_000;
const WAKING_COST: u64 = 128_000;
/// From this length on, a copy by the kernel could outlast the patience of the thread that it woke.
const OUTLASTS_THREAD: u32 = 256 << 10;
const PAUSES: (u64, u64) = (100_000, 200_000_000);

#[derive(Default)]
pub struct Routing {
    is_on: bool,
    recent: u32,
    streak: u32,
    pub last_request: u64,
    ring: Bet,
    waking: Bet,
}

#[derive(Default)]
struct Bet {
    not_before: u64,
    pause: u64,
    /// How many slots have been served since it was last paid for.
    served: u32,
}

impl Bet {
    fn pay(&mut self, now: u64, cost: u64) {
        let was_worth_it = u64::from(std::mem::take(&mut self.served)) * SAVING >= cost;
        self.pause = if was_worth_it { 0 } else { (2 * self.pause).clamp(PAUSES.0, PAUSES.1) };
        self.not_before = now + self.pause;
    }
}

impl Routing {
    /// Whether requests go to the ring while the target is present.
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn start(&mut self) {
        self.is_on = true;
    }

    pub fn stop(&mut self) {
        self.is_on = false;
    }

    #[inline(always)]
    pub fn note_served(&mut self, slots: u32) {
        self.ring.served = self.ring.served.saturating_add(slots);
        self.waking.served = self.waking.served.saturating_add(slots);
        self.streak = 0;
    }

    /// Requests have been taken back after waiting for this many nanoseconds.
    pub fn note_miss(&mut self, now: u64, waited: u64) {
        self.ring.pay(now, waited.max(SAVING));
        self.is_on = false;
    }

    /// The kernel has just carried this many bytes to `host`. Returns whether the ring should have the next request.
    pub fn note_kernel_copy(&mut self, host: &Peer, length: u32, now: u64) -> bool {
        let (gap, weight) = (now - std::mem::replace(&mut self.last_request, now), 1 + length / BYTES_PER_REQUEST);
        let (mut is_present, is_soon) = (host.is_present(now), gap < STEADY.1 + u64::from(length / 4));
        self.recent = if gap < IDLE { self.recent.saturating_add(weight) } else { weight };
        self.streak = if is_soon && !is_present { self.streak.saturating_add(weight) } else { 0 };
        if now < self.ring.not_before {
            return false;
        } else if self.streak >= STEADY.0 && now >= self.waking.not_before {
            self.waking.pay(now, WAKING_COST);
            // The thread takes a while to wake.
            self.waking.not_before = self.waking.not_before.max(now + PAUSES.0);
            host.ask_to_serve();
            if length >= OUTLASTS_THREAD {
                is_present = std::iter::repeat_with(clock)
                    .take_while(|&later| later < now + WAKING_COST)
                    .any(|later| host.is_present(later));
            }
        }
        is_present && self.recent >= REQUESTS_BEFORE_RING
    }
}
