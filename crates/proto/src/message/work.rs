//! A work request, as far as the transport needs to know it.

use verbs::{Access, Atomic, ImmOrInvalidate, Operation};
use wire::roce::{Feth, Header, Kind, Opcode, Service, Trailer};
use wire::{Mtu, Psn, Qpn};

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

/// The selectivity level of a flush that covers its whole region. Level 0 covers a range.
const FLUSH_REGION: u8 = 1;

/// The header of a flush. Its placement types are the two access flags for flushes, shifted down.
pub(super) fn feth_of(length: Option<u32>, placement: Access) -> Feth {
    Feth::new((placement.bits() / Access::FLUSH_GLOBAL.bits()) as u8, length.map_or(FLUSH_REGION, |_| 0))
}

/// The length and the placement that a flush request asks for, as [`Operation::Flush`] holds them.
pub(crate) fn flush_of(header: &Header) -> (Option<u32>, Access) {
    let placement = u32::from(header.feth.placement() & 3) * Access::FLUSH_GLOBAL.bits();
    let length = (header.feth.selectivity() != FLUSH_REGION).then(|| header.reth.length.get());
    (length, Access::from_bits_truncate(placement))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// A bind or a local invalidation sends nothing, and completes in its turn.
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
    /// A signalled request with no other flag. `local` is the length of its scatter list.
    #[inline]
    pub fn new(operation: Operation, local: u32) -> Self {
        let length = match operation {
            Operation::Send(_) | Operation::Write(..) | Operation::Read(_) => local,
            Operation::Atomic(..) | Operation::AtomicWrite(_) => 8,
            Operation::Flush { length, .. } => length.unwrap_or(0),
            Operation::Bind(_) | Operation::Invalidate(_) => 0,
        };
        Self { operation, length, signalled: true, solicited: false, fence: false, srq: 0 }
    }

    /// How many PSNs it takes.
    pub fn packets(&self, mtu: Mtu) -> u32 {
        match self.operation {
            Operation::Send(_) | Operation::Write(..) | Operation::Read(_) => mtu.packets(self.length),
            Operation::Bind(_) | Operation::Invalidate(_) => 0,
            _ => 1,
        }
    }

    /// Whether the peer answers with more than an ACK, which takes one of its responder resources.
    pub(crate) fn expects_response(&self) -> bool {
        matches!(
            self.operation,
            Operation::Read(_) | Operation::Atomic(..) | Operation::Flush { .. } | Operation::AtomicWrite(_)
        )
    }

    pub(super) fn kind(&self) -> Option<Kind> {
        Some(match self.operation {
            Operation::Send(_) => Kind::Send,
            Operation::Write(..) => Kind::Write,
            Operation::Read(_) => Kind::Read,
            Operation::Atomic(_, Atomic::CompareSwap { .. }) => Kind::CompareSwap,
            Operation::Atomic(_, Atomic::FetchAdd(_)) => Kind::FetchAdd,
            Operation::Flush { .. } => Kind::Flush,
            Operation::AtomicWrite(_) => Kind::AtomicWrite,
            Operation::Bind(_) | Operation::Invalidate(_) => return None,
        })
    }

    /// Immediate data goes out as it lies in memory, so it is read as the big-endian number that the header will write.
    pub(super) fn trailer(&self) -> (Trailer, u32) {
        match self.operation {
            Operation::Send(ImmOrInvalidate::Immediate(data)) | Operation::Write(_, Some(data)) => {
                (Trailer::Immediate, u32::from_be(data))
            }
            Operation::Send(ImmOrInvalidate::Invalidate(rkey)) => (Trailer::Invalidate, rkey.0),
            _ => (Trailer::None, 0),
        }
    }
}
