//! The requester's receiving half: ACKs, NAKs and the responses to reads and atomics.

use std::time::{Duration, Instant};

use verbs::Operation;
use wire::roce::{Aeth, Header, Kind, Nak, Packet, Syndrome};

use super::{Delivery, Failure, Requester, Stall, unwrap_psn};

const RNR_FOR_EVER: u8 = 7;

/// The longest that an RNR NAK can ask for, which is 655 ms.
const LONGEST_RNR_TIMER: u8 = 0;
/// A requester that is told of a stopped peer waits this long for the next word.
const STOPPED_WAIT: Duration = Duration::from_millis(250);

/// Turns a responder's latest ACK into the word that its process is stopped. Any requester waits for an RNR NAK. The
/// solicited bit means nothing in a response, and tells ours that this one spends no retry.
pub fn stopped_nak(ack: Header) -> Header {
    let aeth = Aeth::new(Syndrome::Rnr(LONGEST_RNR_TIMER), ack.aeth.msn());
    Header { aeth, psn: ack.psn.plus(1), solicited: true, ..ack }
}

impl Requester {
    /// Handles a packet from the peer's responder. Duplicates and packets outside the outstanding range are ignored.
    pub fn handle_response(&mut self, now: Instant, packet: &Packet) -> Option<Delivery> {
        let header = &packet.header;
        let sequence = unwrap_psn(header.psn, self.acknowledged);
        if self.failure.is_some() || header.service != self.config.route.service {
            return None;
        } else if header.solicited && header.aeth.syndrome() == Syndrome::Rnr(LONGEST_RNR_TIMER) {
            (self.acknowledged < self.sent).then(|| self.pause_until(now + STOPPED_WAIT, Stall::Stopped));
            return None;
        } else if !(self.acknowledged..self.sent).contains(&sequence) {
            return None;
        }
        match header.opcode.kind() {
            Kind::Ack => self.handle_ack(now, sequence, header.aeth.syndrome()),
            Kind::ReadResponse | Kind::AtomicAck => return self.handle_data(now, sequence, packet),
            _ => {}
        }
        None
    }

    fn handle_ack(&mut self, now: Instant, sequence: u64, syndrome: Syndrome) {
        if matches!(syndrome, Syndrome::Reserved(_)) {
            return;
        }
        if !self.acknowledge_requests(now, sequence + u64::from(syndrome == Syndrome::Ack)) {
            if self.gap_detected_at.is_none() {
                self.gap_detected_at = Some(sequence);
                self.go_back_for_response();
            }
            return;
        }
        match syndrome {
            Syndrome::Ack | Syndrome::Reserved(_) => {}
            // A probe or a duplicate may draw a second RNR NAK for one attempt.
            Syndrome::Rnr(_) | Syndrome::Nak(Nak::Sequence) if self.rnr_until.is_some() => {}
            Syndrome::Rnr(timer) => self.wait_for_receive(now, timer),
            Syndrome::Nak(Nak::Sequence) => self.go_back(),
            Syndrome::Nak(Nak::InvalidRequest) => self.fail_oldest(Failure::InvalidRequest),
            Syndrome::Nak(Nak::RemoteAccess) => self.fail_oldest(Failure::RemoteAccess),
            Syndrome::Nak(Nak::RemoteOperation) => self.fail_oldest(Failure::RemoteOperation),
        }
    }

    fn go_back_for_response(&mut self) {
        let count = &mut self.recoveries.get_or_insert_default().implied_naks;
        *count = count.saturating_add(1);
        self.go_back();
    }

    fn wait_for_receive(&mut self, now: Instant, timer: u8) {
        if self.config.rnr_retry != RNR_FOR_EVER {
            if self.rnr_retries >= self.config.rnr_retry {
                return self.fail_oldest(Failure::RnrRetryExceeded { retries: self.rnr_retries });
            }
            self.rnr_retries += 1;
        }
        self.pause_until(now + wire::rnr_delay(timer), Stall::NoReceive);
    }

    /// The responder drops everything after an RNR NAK, so the window shrinks as for a loss.
    fn pause_until(&mut self, until: Instant, reason: Stall) {
        self.paused_for = Some(reason);
        (self.retries, self.rnr_until, self.account.paid) = (0, Some(until), self.acknowledged);
        self.timers.stop();
        self.window.shrink(self.acknowledged, self.sent);
        self.rewind();
    }

    fn handle_data(&mut self, now: Instant, sequence: u64, packet: &Packet) -> Option<Delivery> {
        if !self.acknowledge_requests(now, sequence) {
            // Responses arrive in PSN order. If the PSN steps back, this answers our retransmission and its first
            // response was lost again, so retransmit once more.
            if self.gap_detected_at.is_none_or(|earlier| sequence <= earlier) {
                self.go_back_for_response();
            }
            self.gap_detected_at = Some(sequence);
            return None;
        }
        let (request, entry) = self.entry_at(sequence);
        let (opcode, payload, mtu) = (packet.header.opcode, packet.payload.len(), self.config.route.mtu.bytes());
        let offset = (sequence - entry.packets.start) as u32 * mtu;
        // First, middle and last are not checked: they depend on where a read was resumed.
        let delivery = match (entry.work.operation, opcode.kind()) {
            (Operation::Read(_), Kind::ReadResponse) if payload == mtu.min(entry.work.length - offset) as usize => {
                Some(Delivery::Bytes { request, offset })
            }
            (Operation::Atomic(..), Kind::AtomicAck) => {
                Some(Delivery::Atomic { request, original: packet.header.original.get() })
            }
            (Operation::Flush { .. } | Operation::AtomicWrite(_), Kind::ReadResponse) if payload == 0 => None,
            _ => {
                self.fail(request, Failure::BadResponse { opcode, payload });
                return None;
            }
        };
        if self.awaited.front().is_some_and(|piece| piece.end == sequence + 1) {
            self.awaited.pop_front();
        }
        self.advance(now, sequence + 1);
        delivery
    }

    /// The peer has executed everything below `end`. Returns `false` if a response to some of it is missing.
    fn acknowledge_requests(&mut self, now: Instant, end: u64) -> bool {
        let reached = self.awaited.front().map_or(end, |piece| piece.start.max(self.acknowledged).min(end));
        if reached > self.acknowledged {
            self.advance(now, reached);
        }
        reached == end
    }

    fn advance(&mut self, now: Instant, to: u64) {
        if self.window_full {
            self.window.grow((to - self.acknowledged) as u32);
        }
        self.account.delivered = self.account.delivered.saturating_add((to - self.acknowledged) as u32);
        (self.acknowledged, self.next, self.account.paid) = (to, self.next.max(to), self.account.paid.max(to));
        (self.retries, self.rnr_retries, self.rnr_until, self.gap_detected_at) = (0, 0, None, None);
        self.paused_for = None;
        self.timers.progressed(now, to);
        if to == self.account.paid {
            self.timers.stop();
        }
    }
}
