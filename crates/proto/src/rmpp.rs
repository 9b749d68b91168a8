//! The reliable multi-packet protocol, which carries a management message of any length in MADs.
//!
//! A whole message is the headers of its first segment, followed by the data of all.

use std::time::{Duration, Instant};

use wire::mad::attributes::rmpp;
use wire::mad::{MAD_BYTES, Mad, class, method};

const VERSION: u8 = 1;
const DATA: u128 = 1;
const ACK: u128 = 2;
const WINDOW: usize = 64;
const RESEND_AFTER: Duration = Duration::from_secs(1);
const RESENDS: u32 = 5;
const CLASS: usize = 1;
const METHOD: usize = 3;

/// Whether a MAD is part of a transfer, or a whole message asks for one.
pub fn is_active(mad: &[u8]) -> bool {
    headers(mad).is_some() && rmpp::ACTIVE.get(mad) == 1
}

pub fn is_data(mad: &[u8]) -> bool {
    rmpp::KIND.get(mad) == DATA
}

fn headers(mad: &[u8]) -> Option<usize> {
    class::rmpp_headers(*mad.get(CLASS)?).filter(|&headers| headers <= mad.len())
}

/// Gives a whole message the RMPP header of its first segment, and returns how many segments it takes.
pub fn mark(message: &mut [u8]) -> Option<usize> {
    let headers = headers(message)?;
    let data = message.len() - headers;
    let segments = data.div_ceil(MAD_BYTES - headers).max(1);
    message[rmpp::VERSION.range().start..rmpp::BYTES].fill(0);
    let length = data + segments * (headers - rmpp::BYTES);
    let marks = [(rmpp::VERSION, VERSION.into()), (rmpp::KIND, DATA), (rmpp::ACTIVE, 1), (rmpp::FIRST, 1)];
    let sizes = [(rmpp::LAST, (segments == 1).into()), (rmpp::SEGMENT, 1), (rmpp::LENGTH, length as u128)];
    marks.into_iter().chain(sizes).for_each(|(field, value)| field.set(message, value));
    Some(segments)
}

/// All the segments of a whole message.
pub fn segments(message: Vec<u8>) -> Vec<Vec<u8>> {
    let Some(mut sender) = Sender::of(message, None) else { return Vec::new() };
    sender.window_end = sender.segments;
    std::iter::from_fn(|| sender.next_segment()).map(Vec::from).collect()
}

pub struct Sender {
    message: Vec<u8>,
    headers: usize,
    segments: usize,
    sent: usize,
    acknowledged: usize,
    window_end: usize,
    resends: u32,
    /// `None` once the transfer has ended, whether it succeeded or failed.
    deadline: Option<Instant>,
}

impl Sender {
    /// `None` if the class has no RMPP.
    pub fn new(now: Instant, message: Vec<u8>) -> Option<Self> {
        Self::of(message, Some(now + RESEND_AFTER))
    }

    fn of(mut message: Vec<u8>, deadline: Option<Instant>) -> Option<Self> {
        let (segments, headers) = (mark(&mut message)?, headers(&message)?);
        Some(Self { message, headers, segments, sent: 0, acknowledged: 0, window_end: 1, resends: 0, deadline })
    }

    pub fn poll_segment(&mut self) -> Option<Mad> {
        self.deadline.and_then(|_| self.next_segment())
    }

    fn next_segment(&mut self) -> Option<Mad> {
        (self.sent < self.window_end.min(self.segments)).then_some(())?;
        let (headers, mut mad) = (self.headers, [0; MAD_BYTES]);
        let data = self.message[headers..].chunks(MAD_BYTES - headers).nth(self.sent).unwrap_or_default();
        mad[..headers].copy_from_slice(&self.message[..headers]);
        mad[headers..headers + data.len()].copy_from_slice(data);
        self.sent += 1;
        if self.sent > 1 {
            let is_last = self.sent == self.segments;
            rmpp::FIRST.set(&mut mad, false);
            rmpp::LAST.set(&mut mad, is_last);
            rmpp::SEGMENT.set(&mut mad, self.sent as u32);
            rmpp::LENGTH.set(&mut mad, if is_last { (headers - rmpp::BYTES + data.len()) as u32 } else { 0 });
        }
        Some(mad)
    }

    /// Takes an ACK. A STOP, an ABORT or an ACK that makes no sense ends the transfer.
    pub fn handle_control(&mut self, now: Instant, mad: &[u8]) {
        let (segment, window_end) = (rmpp::SEGMENT.get(mad) as usize, rmpp::LENGTH.get(mad) as usize);
        if rmpp::KIND.get(mad) != ACK || segment > self.window_end || window_end < segment || segment >= self.segments {
            self.deadline = None;
            return;
        }
        self.window_end = self.window_end.max(window_end);
        if segment > self.acknowledged {
            (self.acknowledged, self.sent, self.resends) = (segment, self.sent.max(segment), 0);
            self.deadline = self.deadline.map(|_| now + RESEND_AFTER);
        }
    }

    /// `None` once the transfer has ended.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            (self.sent, self.resends) = (self.acknowledged, self.resends + 1);
            self.deadline = (self.resends <= RESENDS).then(|| now + RESEND_AFTER);
        }
    }
}

#[derive(Default)]
pub struct Receiver {
    message: Vec<u8>,
    received: usize,
    is_complete: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the MAD is no valid RMPP segment")]
pub struct BadSegment;

impl Receiver {
    /// Returns the ACK to send. A segment out of order is dropped, and the ACK then says what is missing.
    pub fn handle_segment(&mut self, mad: &[u8]) -> Result<Mad, BadSegment> {
        let headers = headers(mad).filter(|_| mad.len() == MAD_BYTES).ok_or(BadSegment)?;
        let (number, is_last) = (rmpp::SEGMENT.get(mad) as usize, rmpp::LAST.get(mad) == 1);
        let end = if is_last { rmpp::BYTES + rmpp::LENGTH.get(mad) as usize } else { MAD_BYTES };
        if rmpp::VERSION.get(mad) != VERSION.into()
            || !is_data(mad)
            || (number == 1) != (rmpp::FIRST.get(mad) == 1)
            || !(headers..=MAD_BYTES).contains(&end)
        {
            return Err(BadSegment);
        }
        if number == self.received + 1 && !self.is_complete {
            self.message.extend_from_slice(&mad[if number == 1 { 0 } else { headers }..end]);
            (self.received, self.is_complete) = (number, is_last);
        }
        let mut ack = [0; MAD_BYTES];
        ack[..headers].copy_from_slice(&mad[..headers]);
        ack[METHOD] ^= method::RESPONSE;
        let window = [(rmpp::SEGMENT, self.received as u128), (rmpp::LENGTH, (self.received + WINDOW) as u128)];
        let marks = [(rmpp::KIND, ACK), (rmpp::FIRST, 0), (rmpp::LAST, 0)];
        marks.into_iter().chain(window).for_each(|(field, value)| field.set(&mut ack, value));
        Ok(ack)
    }

    pub fn bytes_held(&self) -> usize {
        self.message.len()
    }

    pub fn poll_message(&mut self) -> Option<Vec<u8>> {
        (self.is_complete && !self.message.is_empty()).then(|| std::mem::take(&mut self.message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(data: usize) -> Vec<u8> {
        let mut message: Vec<_> = (0..56 + data).map(|index| (index % 251) as u8).collect();
        message[CLASS] = class::ADMINISTRATION;
        mark(&mut message);
        message
    }

    #[test]
    fn a_message_of_any_length_arrives_whole_despite_loss() {
        let mut random = fastrand::Rng::with_seed(1);
        for data in [0, 1, 199, 200, 201, 400, 112_000] {
            let mut now = Instant::now();
            let (mut sender, mut receiver) = (Sender::new(now, message(data)).unwrap(), Receiver::default());
            while sender.poll_timeout().is_some() {
                while let Some(segment) = sender.poll_segment() {
                    let ack = (random.u8(..20) != 0).then(|| receiver.handle_segment(&segment).unwrap());
                    ack.iter().filter(|_| random.u8(..20) != 0).for_each(|ack| sender.handle_control(now, ack));
                }
                now = sender.poll_timeout().unwrap_or(now);
                sender.handle_timeout(now);
            }
            assert_eq!(receiver.poll_message(), Some(message(data)));
        }
    }

    #[test]
    fn a_sender_that_hears_nothing_repeats_its_first_segment_and_gives_up() {
        let (mut sender, mut sent) = (Sender::new(Instant::now(), message(1000)).unwrap(), 0);
        while let Some(deadline) = sender.poll_timeout() {
            sent += std::iter::from_fn(|| sender.poll_segment()).count();
            sender.handle_timeout(deadline);
        }
        assert_eq!(sent, 1 + RESENDS as usize);
    }

    #[test]
    fn a_last_segment_longer_than_a_mad_is_refused() {
        let mut segment = Sender::new(Instant::now(), message(8)).unwrap().poll_segment().unwrap();
        rmpp::LENGTH.set(&mut segment, 221_u32);
        assert_eq!(Receiver::default().handle_segment(&segment), Err(BadSegment));
    }
}
