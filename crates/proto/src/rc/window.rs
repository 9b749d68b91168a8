//! The congestion window, in packets. It covers read responses as well as requests.
//!
//! Queues on the path are mostly socket buffers, often of 208 KiB, and a responder drops everything after a gap. So the
//! window starts well inside such a buffer, and after a loss grows slowly enough that overflowing it again is rare.

use wire::Mtu;

const BASE_BYTES: u32 = 64 << 10;
/// A small datagram takes up much more of a socket's buffer than its size.
const BASE_PACKETS: u32 = 48;
const MAX_BYTES: u32 = 4 << 20;
const MIN_PACKETS: u32 = 4;
/// After the first loss, each round trip adds this fraction.
const GROWTH_DIVISOR: u32 = 32;

#[derive(Debug)]
pub(super) struct Window {
    packets: u32,
    /// The initial size. Occasional losses never hold the window below it, because smaller batches cost more than they
    /// save.
    base: u32,
    most: u32,
    /// Below this it doubles each round trip.
    threshold: u32,
    credit: u32,
    /// The window has already shrunk for losses below this sequence number, so they do not shrink it again.
    recovered_at: u64,
}

impl Window {
    pub fn new(mtu: Mtu) -> Self {
        let (base, most) = (BASE_PACKETS.min(BASE_BYTES / mtu.bytes()), MAX_BYTES / mtu.bytes());
        Self { packets: base, base, most, threshold: most, credit: 0, recovered_at: 0 }
    }

    pub fn packets(&self) -> u32 {
        self.packets
    }

    /// One packet in each 2^n asks for an ACK, so that every half window has one.
    pub fn ack_request_mask(&self) -> u32 {
        (1 << (self.packets / 2).min(64).ilog2()) - 1
    }

    pub fn grow(&mut self, acknowledged: u32) {
        if self.packets < self.threshold {
            self.packets = (self.packets + acknowledged).min(self.threshold);
        } else {
            self.credit += acknowledged;
            self.packets = (self.packets + self.credit / GROWTH_DIVISOR).min(self.most);
            self.credit %= GROWTH_DIVISOR;
        }
    }

    /// Reacts to the loss of packet `lost`, noticed when everything below `sent` had been transmitted.
    pub fn shrink(&mut self, lost: u64, sent: u64) {
        if lost >= self.recovered_at {
            self.recovered_at = sent;
            self.threshold = (self.packets / 2).max(self.base);
            // A large window has probably filled a buffer with packets that are now useless, and a burst behind them
            // would be lost too. The answer to a few packets shows when they have drained.
            self.packets =
                if self.packets > self.base * 3 / 2 { MIN_PACKETS } else { self.packets.min(self.threshold) };
        }
    }

    /// Reacts to a congestion mark, once in a round trip. Nothing was lost, so the window may go below its initial size.
    pub fn halve(&mut self, acknowledged: u64, sent: u64) {
        if acknowledged >= self.recovered_at {
            self.recovered_at = sent;
            self.packets = (self.packets / 2).max(MIN_PACKETS);
            self.threshold = self.packets;
        }
    }

    /// Drops to the smallest window after a timeout, which means that many senders share the buffer or the peer is not
    /// reading.
    pub fn collapse(&mut self) {
        self.threshold = (self.packets / 2).max(self.base);
        self.packets = MIN_PACKETS;
    }
}
