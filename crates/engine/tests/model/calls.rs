//! The calls that a sequence is made of, and what is observed of them.
//!
//! There are two sides. Queue pair `n` lies on side `n % 2` and is connected to queue pair `n ^ 1`. An address is an
//! offset into its side's memory.

use softfabric_engine::{Access, Atomic, CompletionFlags, Opcode, QpState, Transport};
use wire::WcStatus;

pub const MEMORY: usize = 8192;
pub const DEPTH: usize = 4;
pub const MAX_SGE: usize = 3;
pub const MAX_INLINE: usize = 64;
pub const WINDOWS: usize = 2;
pub const QKEY: u32 = 0x51;

#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub transport: Transport,
    pub uses_srq: bool,
    /// Its sends wait for a receive for ever, instead of not at all.
    pub waits_for_receives: bool,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    /// The nth region that its side has registered, which may be gone.
    Region(usize),
    /// A window, and the low byte of its key.
    Window(usize, u8),
    /// The nth region's key with another low byte.
    Mistagged(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Range {
    pub key: Key,
    pub start: usize,
    pub length: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Send { immediate: Option<u32> },
    SendAndInvalidate(Key),
    Write { key: Key, start: usize, immediate: Option<u32> },
    Read { key: Key, start: usize },
    Atomic { key: Key, start: usize, atomic: Atomic },
    Bind { window: usize, tag: u8, to: Range, access: Access },
    Invalidate(Key),
}

#[derive(Clone, Debug)]
pub enum Data {
    List(Vec<Range>),
    Inline(Vec<u8>),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub id: u64,
    pub action: Action,
    pub data: Data,
    pub is_signalled: bool,
    /// For a datagram.
    pub qkey: u32,
}

#[derive(Clone, Debug)]
pub struct Receive {
    pub id: u64,
    pub list: Vec<Range>,
}

#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub start: usize,
    pub length: usize,
    pub access: Access,
    pub in_other_domain: bool,
}

#[derive(Clone, Debug)]
pub enum Call {
    Post {
        qp: usize,
        chain: Vec<Request>,
    },
    /// To the queue pair's own queue or its side's shared one, whichever it uses.
    PostReceive {
        qp: usize,
        receive: Receive,
    },
    Modify {
        qp: usize,
        to: QpState,
    },
    /// Takes both ends through RESET to RTS.
    Connect {
        qp: usize,
    },
    Register {
        side: usize,
        region: Registration,
    },
    Deregister {
        side: usize,
        region: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    Invalid,
    Full,
    Busy,
}

pub type Answer = Result<(), Refused>;

/// The fields of a completion that verbs defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Failed(WcStatus),
    Sent(Opcode),
    Received { opcode: Opcode, length: usize, flags: CompletionFlags, extra: Option<ImmOrInvalidate> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmOrInvalidate {
    Immediate(u32),
    Invalidated(Key),
}

/// Completions are ordered within one work queue, and not between two.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Completions {
    pub sends: Vec<(u64, Outcome)>,
    pub receives: Vec<(u64, Outcome)>,
}

pub fn room(list: &[Range]) -> usize {
    list.iter().map(|range| range.length).sum()
}

/// The address of each byte of a scatter list, in order.
pub fn addresses(list: &[Range]) -> impl Iterator<Item = usize> {
    list.iter().flat_map(|range| range.start..range.start + range.length)
}
