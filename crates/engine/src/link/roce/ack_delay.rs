//! Decides when an ACK waits for the program's reply, so that the two share a system call.
//!
//! After a message it waits until the program goes back to polling. After a write, which a program watches for without
//! polling, it waits for a fixed time. That also keeps the peer polling for its completion until the reply comes, so the
//! peer's own thread places the reply, and ours need not win a core from it.

use std::time::{Duration, Instant};

use wire::roce::Opcode;

/// A program that posts this soon after a request has arrived is taken to be answering it.
const PROMPT_REPLY: Duration = Duration::from_micros(50);
/// Libraries poll until their queue is empty before they show a message, so polls in so many nanoseconds do not count.
pub const POLLS_BEFORE_REPLY: u64 = 4000;
const LONGEST_PAUSE: u32 = 1023;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    UntilPoll,
    Until(Instant),
}

#[derive(Default)]
pub struct AckDelay {
    /// What the requests that have just arrived allow.
    allowed: Option<Hold>,
    answers_promptly: bool,
    /// When an ACK last left alone.
    sent_at: Option<Instant>,
    /// How many more writes are acknowledged at once, as one has waited in vain, and how many after the next that does.
    pause: u32,
    next_pause: u32,
}

impl AckDelay {
    #[inline]
    pub fn note_request(&mut self, opcode: Opcode, program_polls: bool, now: Instant) {
        let ends_write = matches!(opcode, Opcode::WriteOnly | Opcode::WriteLast);
        // A second request shows that the peer was not waiting for a reply to the first.
        self.allowed = if ends_write && self.pause == 0 && !matches!(self.allowed, Some(Hold::Until(_))) {
            Some(Hold::Until(now + PROMPT_REPLY))
        } else {
            program_polls.then_some(Hold::UntilPoll)
        };
        self.pause = self.pause.saturating_sub(ends_write.into());
    }

    #[inline]
    pub fn note_post(&mut self, now: Instant) {
        self.answers_promptly |= self.sent_at.take().is_some_and(|then| now - then < PROMPT_REPLY);
    }

    /// The ACK must leave with the next flush.
    pub fn forbid(&mut self) {
        self.allowed = None;
    }

    /// Called on each flush. Returns how long the ACK waits, if one `is_alone` and has been asked for.
    #[inline]
    pub fn decide(&mut self, is_alone: bool, now: Instant) -> Option<Hold> {
        let hold = self.allowed.take().filter(|_| self.answers_promptly)?;
        match hold {
            Hold::UntilPoll => return is_alone.then_some(hold),
            Hold::Until(_) if !is_alone => self.next_pause = self.next_pause.saturating_sub(1),
            Hold::Until(due) if now < due => self.allowed = Some(hold),
            Hold::Until(_) => {
                (self.pause, self.next_pause) = (self.next_pause, (2 * self.next_pause + 1).min(LONGEST_PAUSE))
            }
        }
        self.allowed
    }

    #[inline]
    pub fn note_sent_alone(&mut self, now: Instant) {
        (self.answers_promptly, self.sent_at) = (false, Some(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A write arrives, and the program replies at once or not at all. Returns whether the ACK was held.
    fn round(delay: &mut AckDelay, now: &mut Instant, replies: bool) -> bool {
        *now += Duration::from_millis(1);
        delay.note_request(Opcode::WriteOnly, false, *now);
        let is_held = delay.decide(true, *now).is_some();
        if !is_held {
            delay.note_sent_alone(*now);
        }
        if replies {
            delay.note_post(*now);
            assert_eq!(delay.decide(false, *now), None);
        } else if is_held {
            *now += PROMPT_REPLY;
            assert_eq!(delay.decide(true, *now), None);
            delay.note_sent_alone(*now);
        }
        is_held
    }

    fn count_held(rounds: usize, replies: impl Fn(usize) -> bool) -> usize {
        let (mut delay, mut now) = (AckDelay::default(), Instant::now());
        (0..rounds).filter(|&index| round(&mut delay, &mut now, replies(index))).count()
    }

    #[test]
    fn the_ack_of_a_write_waits_only_in_a_program_that_replies() {
        assert_eq!(count_held(100, |_| true), 99);
        assert_eq!(count_held(100, |_| false), 0);
    }

    #[test]
    fn a_program_that_replies_to_every_second_write_soon_gets_its_acks_at_once() {
        assert!(count_held(10_000, |index| index % 2 == 0) < 25);
    }
}
