//! A work request, as far as the transport needs to know it.

use wire::roce::{Feth, Header, Kind, Opcode, Reth, Service, Trailer};
use wire::{Mtu, Psn, Qpn, Rkey};

/// Where a queue pair's packets go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub service: Service,
    pub peer: Qpn,
    pub mtu: Mtu,
}

impl Route {
    /// `sequence` counts packets without wrapping. Its low 24 bits are the PSN.
    pub(crate) fn header(self, opcode: Opcode, sequence: u64) -> Header {
        Header::new(self.service, opcode, self.peer, Psn::new(sequence as u32))
    }
}

/// A place in the responder's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub rkey: Rkey,
    pub address: u64,
}

impl Remote {
    #[must_use]
    pub fn plus(self, bytes: u32) -> Self {
        Self { address: self.address.wrapping_add(bytes.into()), ..self }
    }

    pub(crate) fn reth(self, length: u32) -> Reth {
        Reth { address: self.address.into(), rkey: self.rkey.0.into(), length: length.into() }
    }
}

impl From<Reth> for Remote {
    fn from(reth: Reth) -> Self {
        Self { rkey: Rkey(reth.rkey.get()), address: reth.address.get() }
    }
}

/// The immediate data or the rkey to invalidate that a message carries, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmOrInvalidate {
    None,
    /// In host byte order; verbs holds it in network order.
    Immediate(u32),
    Invalidate(Rkey),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send(ImmOrInvalidate),
    /// With immediate data, if any.
    Write(Remote, Option<u32>),
    Read(Remote),
    Atomic(Remote, Atomic),
    Flush(Remote, Feth),
    /// Its eight bytes are gathered like any payload.
    AtomicWrite(Remote),
    /// Sends nothing, and completes in its turn: a bind or a local invalidation.
    Local,
}

impl Operation {
    /// Whether the peer answers with more than an ACK, which takes one of its responder resources.
    pub(crate) fn expects_response(self) -> bool {
        !matches!(self, Self::Send(_) | Self::Write(..) | Self::Local)
    }

    pub(super) fn kind(self) -> Option<Kind> {
        Some(match self {
            Self::Send(_) => Kind::Send,
            Self::Write(..) => Kind::Write,
            Self::Read(_) => Kind::Read,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => Kind::CompareSwap,
            Self::Atomic(_, Atomic::FetchAdd(_)) => Kind::FetchAdd,
            Self::Flush(..) => Kind::Flush,
            Self::AtomicWrite(_) => Kind::AtomicWrite,
            Self::Local => return None,
        })
    }

    pub(super) fn trailer(self) -> (Trailer, u32) {
        match self {
            Self::Send(ImmOrInvalidate::Immediate(data)) | Self::Write(_, Some(data)) => (Trailer::Immediate, data),
            Self::Send(ImmOrInvalidate::Invalidate(rkey)) => (Trailer::Invalidate, rkey.0),
            _ => (Trailer::None, 0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub operation: Operation,
    pub length: u32,
    /// Somebody waits for the completion, so the last packet asks for an ACK.
    pub signalled: bool,
    pub solicited: bool,
    /// Waits for every earlier read and atomic.
    pub fence: bool,
    /// XRC only: the peer's shared receive queue.
    pub srq: u32,
}

impl Work {
    /// A signalled request with no other flag.
    pub fn new(operation: Operation, length: u32) -> Self {
        Self { operation, length, signalled: true, solicited: false, fence: false, srq: 0 }
    }

    /// How many PSNs it takes.
    pub fn packets(&self, mtu: Mtu) -> u32 {
        match self.operation {
            Operation::Send(_) | Operation::Write(..) | Operation::Read(_) => mtu.packets(self.length),
            Operation::Local => 0,
            _ => 1,
        }
    }
}
