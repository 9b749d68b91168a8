//! The extended transport headers, as they lie in a packet.

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Remote, Rkey};

macro_rules! headers {
    ($($header:item)+) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        $header
    )+};
}

headers! {
    /// The remote memory of a write, read or flush.
    pub struct Reth { pub address: U64, pub rkey: U32, pub length: U32 }

    pub struct AtomicEth { pub address: U64, pub rkey: U32, pub swap_or_add: U64, pub compare: U64 }

    /// A datagram's key and sender. The top byte of `source` is reserved.
    pub struct Deth { pub qkey: U32, pub source: U32 }

    /// A syndrome and the count of finished messages.
    pub struct Aeth(U32);

    /// What a flush covers and promises.
    pub struct Feth(U32);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence,
    InvalidRequest,
    RemoteAccess,
    RemoteOperation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Sent without a credit count. A peer's count is ignored, as RNR NAKs do the same job.
    Ack,
    /// Receiver not ready, with the code of the time to wait.
    Rnr(u8),
    Nak(Nak),
    Reserved(u8),
}

impl Reth {
    #[inline]
    pub fn new(remote: Remote, length: u32) -> Self {
        Self { address: remote.address.into(), rkey: remote.rkey.0.into(), length: length.into() }
    }

    #[inline]
    pub fn remote(self) -> Remote {
        Remote { address: self.address.get(), rkey: Rkey(self.rkey.get()) }
    }
}

impl Aeth {
    pub fn new(syndrome: Syndrome, msn: u32) -> Self {
        let byte = match syndrome {
            Syndrome::Ack => 0x1f,
            Syndrome::Rnr(timer) => 0x20 | timer & 0x1f,
            Syndrome::Nak(nak) => 0x60 | nak as u8,
            Syndrome::Reserved(byte) => byte,
        };
        Self((u32::from(byte) << 24 | msn & 0x00ff_ffff).into())
    }

    pub fn syndrome(self) -> Syndrome {
        match (self.0.get() >> 24) as u8 {
            0..0x20 => Syndrome::Ack,
            byte @ 0x20..0x40 => Syndrome::Rnr(byte & 0x1f),
            0x60 => Syndrome::Nak(Nak::Sequence),
            0x61 => Syndrome::Nak(Nak::InvalidRequest),
            0x62 => Syndrome::Nak(Nak::RemoteAccess),
            0x63 => Syndrome::Nak(Nak::RemoteOperation),
            byte => Syndrome::Reserved(byte),
        }
    }

    pub fn msn(self) -> u32 {
        self.0.get() & 0x00ff_ffff
    }
}

impl Feth {
    /// From the values of `enum ibv_placement_type` and `enum ibv_selectivity_level`.
    pub fn new(placement: u8, selectivity: u8) -> Self {
        Self(u32::from((selectivity & 3) << 4 | placement & 15).into())
    }

    pub fn placement(self) -> u8 {
        self.0.get() as u8 & 15
    }

    pub fn selectivity(self) -> u8 {
        self.0.get() as u8 >> 4 & 3
    }
}
