//! Numbers that must not mix, and the specification's encodings of sizes and times.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

const LOW_24: u32 = 0x00ff_ffff;

macro_rules! hex_number {
    ($($(#[$doc:meta])* $name:ident($visibility:vis u32);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(transparent)]
        pub struct $name($visibility u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    )+};
}

hex_number! {
    /// A queue-pair number: 24 bits.
    Qpn(u32);
    /// A packet sequence number: 24 bits, wrapping.
    Psn(u32);
    /// The key by which a program names its own memory.
    Lkey(pub u32);
    /// The key by which a peer names a program's memory.
    Rkey(pub u32);
}

impl Qpn {
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(LOW_24);

    /// Keeps the low 24 bits, as a card does.
    pub const fn new(number: u32) -> Self {
        Self(number & LOW_24)
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

impl Psn {
    /// Keeps the low 24 bits, as a card does.
    pub const fn new(number: u32) -> Self {
        Self(number & LOW_24)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    #[must_use]
    pub const fn plus(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

/// A port's or a multicast group's address. On RoCE v2 it is an IP address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub fn is_multicast(self) -> bool {
        self.ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

/// The most payload that one packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512,
    Bytes1024,
    Bytes2048,
    Bytes4096,
}

impl Mtu {
    pub const ALL: [Self; 5] = [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];

    /// From the value of `enum ibv_mtu`, which management datagrams use too.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code.checked_sub(1)? as usize).copied()
    }

    pub const fn code(self) -> u32 {
        self as u32
    }

    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// How many packets a message takes. An empty message takes one.
    pub fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> (7 + self.code())) + 1
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

/// A place in the peer's memory. iWARP calls its parts a tagged offset and a steering tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub rkey: Rkey,
}

impl Remote {
    #[inline]
    #[must_use]
    pub fn plus(self, bytes: u32) -> Self {
        Self { address: self.address.wrapping_add(bytes.into()), ..self }
    }
}

/// The time that a 5-bit ACK timeout stands for: 4.096 µs × 2^code. Zero means no timeout.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << (code & 31)))
}

/// The time that a 5-bit RNR timer stands for. From 10 µs it doubles every second code; zero is the longest.
pub fn rnr_delay(code: u8) -> Duration {
    let tens_of_micros: u64 = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code & 1)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timers_match_the_manual_page() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }

    #[test]
    fn a_message_takes_whole_packets_and_at_least_one() {
        assert_eq!([0, 1, 1024, 1025].map(|length| Mtu::Bytes1024.packets(length)), [1, 1, 1, 2]);
    }
}
