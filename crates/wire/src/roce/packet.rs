//! A whole packet: parsed from a datagram, or laid out in one.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::opcode::{AETH, ATOMIC, FETH, ORIGINAL, PAYLOAD, RETH};
use super::{Aeth, AtomicEth, Deth, Feth, ICRC_BYTES, Opcode, Reth, Service, Trailer};
use crate::{Psn, Qpn};

/// The base transport header.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Bth {
    opcode: u8,
    /// Solicited, migrated, two bits of pad count and four of version. Like Soft-RoCE, we never set MigReq and
    /// ignore it on receipt.
    flags: u8,
    pkey: U16,
    /// The top byte holds congestion marks.
    destination: U32,
    /// The top bit is AckReq.
    psn: U32,
}

/// Every header of a packet. Those that its service and opcode do not call for are ignored, and parse as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub service: Service,
    pub opcode: Opcode,
    pub solicited: bool,
    pub ack_request: bool,
    pub pkey: u16,
    pub destination: Qpn,
    pub psn: Psn,
    pub deth: Deth,
    /// XRCETH: the shared receive queue's number.
    pub srq: U32,
    pub feth: Feth,
    pub reth: Reth,
    pub atomic: AtomicEth,
    pub aeth: Aeth,
    /// AtomicAckETH: what the memory held.
    pub original: U64,
    /// ImmDt or IETH, as [`Opcode::trailer`] says.
    pub trailer: U32,
}

/// Calls `$visit!` with each extended header that `$header` has, in the packet's order.
macro_rules! each_extension {
    ($header:expr, $visit:ident) => {
        let (service, opcode) = ($header.service, $header.opcode);
        if service == Service::Ud {
            $visit!($header.deth);
        }
        if service == Service::Xrc && !opcode.kind().is_response() {
            $visit!($header.srq);
        }
        if opcode.has(FETH) {
            $visit!($header.feth);
        }
        if opcode.has(RETH) {
            $visit!($header.reth);
        }
        if opcode.has(ATOMIC) {
            $visit!($header.atomic);
        }
        if opcode.has(AETH) {
            $visit!($header.aeth);
        }
        if opcode.has(ORIGINAL) {
            $visit!($header.original);
        }
        if opcode.trailer() != Trailer::None {
            $visit!($header.trailer);
        }
    };
}

impl Header {
    /// A header in the default partition, with no flag set.
    #[inline]
    pub fn new(service: Service, opcode: Opcode, destination: Qpn, psn: Psn) -> Self {
        Self {
            service,
            opcode,
            solicited: false,
            ack_request: false,
            pkey: 0xffff,
            destination,
            psn,
            deth: Deth::default(),
            srq: U32::ZERO,
            feth: Feth::default(),
            reth: Reth::default(),
            atomic: AtomicEth::default(),
            aeth: Aeth::default(),
            original: U64::ZERO,
            trailer: U32::ZERO,
        }
    }

    /// The size of the datagram that carries `payload` bytes, with its padding and ICRC.
    #[inline]
    pub fn packet_bytes(&self, payload: usize) -> usize {
        let mut bytes = size_of::<Bth>() + payload.next_multiple_of(4) + ICRC_BYTES;
        macro_rules! count {
            ($field:expr) => {
                bytes += size_of_val(&$field)
            };
        }
        each_extension!(self, count);
        bytes
    }

    /// Writes the headers and padding, and returns the place for the payload. [`super::Flow::seal`] comes last.
    ///
    /// # Panics
    /// If `packet` is shorter than [`Self::packet_bytes`].
    #[inline]
    pub fn emit<'a>(&self, payload: usize, packet: &'a mut [u8]) -> &'a mut [u8] {
        let pad = payload.wrapping_neg() % 4;
        let bth = Bth {
            opcode: self.service as u8 | self.opcode as u8,
            flags: u8::from(self.solicited) << 7 | (pad as u8) << 4,
            pkey: self.pkey.into(),
            destination: self.destination.get().into(),
            psn: (u32::from(self.ack_request) << 31 | self.psn.get()).into(),
        };
        let mut at = 0;
        macro_rules! put {
            ($field:expr) => {
                packet[at..][..size_of_val(&$field)].copy_from_slice($field.as_bytes());
                at += size_of_val(&$field);
            };
        }
        put!(bth);
        each_extension!(self, put);
        packet[at + payload..][..pad].fill(0);
        &mut packet[at..][..payload]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub header: Header,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the packet ends inside its headers")]
    Truncated,
    #[error("the opcode {0:#04x} is not supported")]
    Opcode(u8),
    #[error("the transport version {0} is not supported")]
    Version(u8),
    #[error("the payload's length does not suit the opcode or the pad count")]
    Length,
}

impl<'a> Packet<'a> {
    /// Parses a UDP payload. It must end with an ICRC, which is left to [`super::Flow`] to check.
    #[inline]
    pub fn parse(datagram: &'a [u8]) -> Result<Self, ParseError> {
        let (covered, _) = datagram.split_last_chunk::<ICRC_BYTES>().ok_or(ParseError::Truncated)?;
        let (bth, mut rest) = Bth::read_from_prefix(covered).map_err(|_| ParseError::Truncated)?;
        if bth.flags & 15 != 0 {
            return Err(ParseError::Version(bth.flags & 15));
        }
        let (service, opcode) = Service::ALL
            .into_iter()
            .find(|&service| service as u8 == bth.opcode & 0xe0)
            .zip(Opcode::from_bits(bth.opcode & 0x1f))
            .filter(|&(service, opcode)| opcode.suits(service))
            .ok_or(ParseError::Opcode(bth.opcode))?;
        let mut header = Header {
            solicited: bth.flags >> 7 != 0,
            ack_request: bth.psn.get() >> 31 != 0,
            pkey: bth.pkey.get(),
            ..Header::new(service, opcode, Qpn::new(bth.destination.get()), Psn::new(bth.psn.get()))
        };
        macro_rules! take {
            ($field:expr) => {
                ($field, rest) = FromBytes::read_from_prefix(rest).map_err(|_| ParseError::Truncated)?
            };
        }
        each_extension!(header, take);
        if !rest.len().is_multiple_of(4) || !(opcode.has(PAYLOAD) || rest.is_empty()) {
            return Err(ParseError::Length);
        }
        let length = rest.len().checked_sub(usize::from(bth.flags >> 4 & 3)).ok_or(ParseError::Length)?;
        Ok(Self { header, payload: &rest[..length] })
    }
}
