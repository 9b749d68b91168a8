//! Work requests and their completions.

pub use wire::Remote;
use wire::{Lkey, Qpn, Rkey, WcStatus};

use crate::{Access, Address, CompletionFlags, FlushCause, SendFlags};

/// A scatter entry, laid out as `struct ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub length: u32,
    pub lkey: Lkey,
}

/// What a send carries beside its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmOrInvalidate {
    None,
    /// Four bytes as they lie in the program's memory.
    Immediate(u32),
    Invalidate(Rkey),
}

impl ImmOrInvalidate {
    #[inline(always)]
    pub fn in_completion(self) -> (u32, CompletionFlags) {
        match self {
            Self::None => (0, CompletionFlags::empty()),
            Self::Immediate(data) => (data, CompletionFlags::WITH_IMM),
            Self::Invalidate(rkey) => (rkey.0, CompletionFlags::WITH_INV),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
}

impl Atomic {
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd(add) => old.wrapping_add(add),
            Self::CompareSwap { compare, swap } if old == compare => swap,
            Self::CompareSwap { .. } => old,
        }
    }
}

/// Opens a window on part of a region. With no region, or no length, a window of type 1 is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The window's key with its new low byte.
    pub rkey: Rkey,
    pub region: Option<Lkey>,
    pub address: u64,
    pub length: u64,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send(ImmOrInvalidate),
    Write(Remote, Option<u32>),
    Read(Remote),
    Atomic(Remote, Atomic),
    /// Writes the payload, which is 8 bytes, all at once.
    AtomicWrite(Remote),
    /// Makes earlier writes to a range visible. `placement` is the access that it needs; no length means the whole region.
    Flush {
        remote: Remote,
        length: Option<u32>,
        placement: Access,
    },
    Bind(Binding),
    Invalidate(Rkey),
}

impl Operation {
    #[inline(always)]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send(_) => Opcode::Send,
            Self::Write(..) => Opcode::Write,
            Self::Read(_) => Opcode::Read,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => Opcode::CompareSwap,
            Self::Atomic(_, Atomic::FetchAdd(_)) => Opcode::FetchAdd,
            Self::AtomicWrite(_) => Opcode::AtomicWrite,
            Self::Flush { .. } => Opcode::Flush,
            Self::Bind(_) => Opcode::Bind,
            Self::Invalidate(_) => Opcode::Invalidate,
        }
    }

    /// Whether the scatter list is written, not read.
    #[inline(always)]
    pub fn fills_local_memory(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }

    #[inline(always)]
    pub fn takes_receive(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Write(_, Some(_)))
    }

    /// How many bytes it moves, given the length of its scatter list.
    #[inline(always)]
    pub fn length_moved(&self, local: u32) -> u32 {
        if matches!(self, Self::Atomic(..)) { 8 } else { local }
    }

    /// The peer's memory that it names, and the access that it needs there.
    #[inline(always)]
    pub fn remote(&self) -> Option<(Remote, Access)> {
        match *self {
            Self::Write(remote, _) | Self::AtomicWrite(remote) => Some((remote, Access::REMOTE_WRITE)),
            Self::Read(remote) => Some((remote, Access::REMOTE_READ)),
            Self::Atomic(remote, _) => Some((remote, Access::REMOTE_ATOMIC)),
            Self::Flush { remote, placement, .. } => Some((remote, placement)),
            Self::Send(_) | Self::Bind(_) | Self::Invalidate(_) => None,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Send(ImmOrInvalidate::Invalidate(_)) => "send with invalidate",
            Self::Send(_) => "send",
            Self::Write(..) => "write",
            Self::Read(_) => "read",
            Self::Atomic(_, Atomic::CompareSwap { .. }) => "compare and swap",
            Self::Atomic(_, Atomic::FetchAdd(_)) => "fetch and add",
            Self::AtomicWrite(_) => "write atomically",
            Self::Flush { .. } => "flush",
            Self::Bind(_) => "bind a window",
            Self::Invalidate(_) => "invalidate a key",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The queue pair's peer.
    Connected,
    /// The peer, and the number of a shared receive queue in its XRC domain.
    Xrc(u32),
    Datagram {
        address: Address,
        qpn: Qpn,
        qkey: u32,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Gather(&'a [Sge]),
    /// Taken when the request is posted.
    Inline(&'a [u8]),
}

/// All of a send-queue request but its payload.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    pub id: u64,
    pub flags: SendFlags,
    pub operation: Operation,
    pub destination: Destination,
}

impl Payload<'_> {
    /// For a call that is seldom made. It is built anew there, so the original can stay in registers.
    #[inline(always)]
    pub fn copied(self) -> Self {
        match self {
            Self::Gather(list) => Self::Gather(std::hint::black_box(list)),
            Self::Inline(bytes) => Self::Inline(std::hint::black_box(bytes)),
        }
    }

    #[inline(always)]
    pub fn length(self) -> u64 {
        match self {
            Self::Gather([only]) => only.length.into(),
            Self::Gather(list) => list.iter().map(|sge| u64::from(sge.length)).sum(),
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

impl SendRequest {
    /// The fields that its completion needs.
    #[inline(always)]
    pub fn summary(&self) -> (u64, SendFlags, Opcode) {
        (self.id, self.flags, self.operation.opcode())
    }
}

/// `enum ibv_wc_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Bind = 5,
    Invalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    Receive = 128,
    ReceiveWrite = 129,
}

impl Opcode {
    /// Whether the request involves a peer.
    #[inline(always)]
    pub fn is_message(self) -> bool {
        !matches!(self, Self::Bind | Self::Invalidate)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    /// Nanoseconds on the device's clock, if the queue was created with timestamps.
    pub timestamp: u64,
    pub qpn: Qpn,
    pub source: Qpn,
    pub length: u32,
    /// The immediate data or the invalidated key, as `flags` say.
    pub extra: u32,
    pub status: WcStatus,
    pub opcode: Opcode,
    pub flags: CompletionFlags,
    /// Whether its sender has asked for a solicited event.
    pub is_solicited: bool,
    pub service_level: u8,
    pub source_lid: u16,
    /// Polling it frees the send queue's slots up to this count of requests.
    pub retires: u32,
    /// Set on the first of a run of flushed requests, which gets the line on stderr.
    pub flush_cause: Option<FlushCause>,
}

impl Default for Completion {
    fn default() -> Self {
        Self::new(0, Qpn::new(0), Opcode::Send, WcStatus::Success)
    }
}

impl Completion {
    #[inline(always)]
    pub fn new(id: u64, qpn: Qpn, opcode: Opcode, status: WcStatus) -> Self {
        let (source, flags) = (Qpn::new(0), CompletionFlags::empty());
        Self {
            id,
            timestamp: 0,
            qpn,
            source,
            length: 0,
            extra: 0,
            status,
            opcode,
            flags,
            is_solicited: false,
            service_level: 0,
            source_lid: 0,
            retires: 0,
            flush_cause: None,
        }
    }

    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        matches!(self.opcode, Opcode::Receive | Opcode::ReceiveWrite)
    }
}
