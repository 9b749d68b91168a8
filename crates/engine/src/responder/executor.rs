//! What a request does at its target: it places its bytes, completes a receive, or updates a word.
//!
//! Each step is written once, and is generic over the way to the memory and to the completion queue. `request` strings the
//! steps together for this host, and `local` for the packets of a network.

use shm::{Held, RecvCompletion};
use sys::{Direction, Span};
use verbs::{
    Access, CompletionFlags, Failure, ImmOrInvalidate, KeyFault, NakReason, NoResponse, Operation, Remote, Sge,
};
use wire::{Qpn, WcStatus};

use super::Responder;
use crate::process::{MemoryFault, Range, Ranges};

/// Why a request has not taken effect, before the transport decides what comes of that.
#[derive(Clone, Copy)]
pub enum Unserved {
    NoResponse(NoResponse),
    NoReceive,
    /// The receive that its first fragments filled has been moved, so it must begin again.
    LostReceive,
    /// Something has changed or is locked. The next try may succeed.
    Busy,
    Refused(NakReason),
    /// It is never [`MemoryFault::Unmapped`] by the time that the executor returns it.
    Memory(MemoryFault),
    /// The requester's own side is at fault.
    Failed(Failure),
}

impl From<NakReason> for Unserved {
    #[inline(always)]
    fn from(reason: NakReason) -> Self {
        Self::Refused(reason)
    }
}

impl From<NoResponse> for Unserved {
    #[inline(always)]
    fn from(reason: NoResponse) -> Self {
        Self::NoResponse(reason)
    }
}

impl From<sys::Revoked> for Unserved {
    #[inline(always)]
    fn from(_: sys::Revoked) -> Self {
        Self::Memory(MemoryFault::Revoked)
    }
}

/// A way to the target's memory.
pub trait Memory {
    /// [`Direction::ToPeer`] writes the ranges.
    fn copy(&mut self, ranges: &mut Ranges<'_>, direction: Direction, bytes: &[Span<'_>]) -> Result<(), Unserved>;

    /// The range in our own address space, if it is another process's and we have mapped it.
    #[inline(always)]
    fn mapped(&mut self, _: &Range<'_>) -> Result<Option<Span<'_>>, Unserved> {
        Ok(None)
    }
}

/// Where a request's bytes go, or come from.
pub enum Buffers<List> {
    /// The scatter list of a receive of this protection domain.
    Receive(u32, List),
    Written(Remote),
    Read(Remote),
}

impl Buffers<std::iter::Empty<Sge>> {
    #[inline(always)]
    pub fn at(remote: Remote, direction: Direction) -> Self {
        if direction == Direction::ToPeer { Self::Written(remote) } else { Self::Read(remote) }
    }
}

/// Some of a request's bytes, and where they lie in it.
#[derive(Clone, Copy)]
pub struct Fragment<'a> {
    pub bytes: &'a [Span<'a>],
    pub offset: u32,
    pub length: u32,
}

impl<'a> Fragment<'a> {
    #[inline(always)]
    pub fn of(bytes: &'a Span<'a>, offset: u32) -> Self {
        Self { bytes: std::slice::from_ref(bytes), offset, length: bytes.len() as u32 }
    }
}

/// Checks the keys of a fragment, and moves its bytes.
#[inline(always)]
pub fn place(
    memory: &mut impl Memory,
    responder: &Responder<'_>,
    buffers: Buffers<impl Iterator<Item = Sge>>,
    Fragment { bytes, offset, length }: Fragment<'_>,
) -> Result<(), Unserved> {
    let (remote, needs, direction) = match buffers {
        Buffers::Written(remote) => (remote, Access::REMOTE_WRITE, Direction::ToPeer),
        Buffers::Read(remote) => (remote, Access::REMOTE_READ, Direction::FromPeer),
        Buffers::Receive(domain, list) => {
            let mut ranges = Ranges::new(responder.host());
            let lkey = ranges.scatter(domain, list, offset, length)?;
            let unmapped = || NakReason::ReceiveKey(lkey, KeyFault::Unmapped);
            memory.copy(&mut ranges, Direction::ToPeer, bytes).map_err(|error| error.blaming(unmapped))?;
            responder.host().count_served(length);
            return Ok(());
        }
    };
    let Some(range) = responder.open(remote.plus(offset), length, needs)? else { return Ok(()) };
    match (memory.mapped(&range)?, direction) {
        (Some(span), Direction::ToPeer) => sys::copy(bytes, &[span]),
        (Some(span), Direction::FromPeer) => sys::copy(&[span], bytes),
        (None, _) => memory.copy(&mut Ranges::from(range), direction, bytes).map_err(|error| error.at(remote))?,
    }
    responder.host().count_served(length);
    Ok(())
}

impl Unserved {
    #[inline(always)]
    fn blaming(self, reason: impl FnOnce() -> NakReason) -> Self {
        if let Self::Memory(MemoryFault::Unmapped) = self { reason().into() } else { self }
    }

    #[inline(always)]
    fn at(self, remote: Remote) -> Self {
        self.blaming(|| NakReason::Key(remote.rkey, KeyFault::Unmapped))
    }
}

/// What a receive's completion says of the message that filled it.
#[derive(Clone, Copy)]
pub struct Message {
    pub source: Qpn,
    pub length: u32,
    pub extra: ImmOrInvalidate,
    pub is_write: bool,
    pub solicited: bool,
    /// Empty unless it is a datagram, which starts with room for a GRH.
    pub routing: CompletionFlags,
    pub service_level: u8,
}

impl Message {
    #[inline(always)]
    pub fn of(operation: &Operation, source: Qpn, length: u32) -> Self {
        let (extra, is_write) = match *operation {
            Operation::Send(extra) => (extra, false),
            Operation::Write(_, Some(data)) => (ImmOrInvalidate::Immediate(data), true),
            _ => (ImmOrInvalidate::None, false),
        };
        Self { extra, is_write, ..Self::new(source, length) }
    }

    /// A plain send on a connection.
    #[inline(always)]
    pub fn new(source: Qpn, length: u32) -> Self {
        let (extra, routing) = (ImmOrInvalidate::None, CompletionFlags::empty());
        Self { source, length, extra, is_write: false, solicited: false, routing, service_level: 0 }
    }
}

/// A receive that has been claimed, and the way to its completion queue.
pub trait InHand {
    /// The last step that can fail. It runs before the program can see the completion.
    fn commit(&mut self, outcome: Result<(), Unserved>) -> Result<(), Unserved>;

    fn publish(self, completion: &RecvCompletion, solicited: bool);
}

/// Completes a receive, as `placed` says that its bytes have fared. Returns how the request has.
#[inline(always)]
pub fn complete(
    mut receive: impl InHand,
    responder: &Responder<'_>,
    message: &Message,
    mut placed: Result<(), Unserved>,
) -> Result<(), Unserved> {
    if let (ImmOrInvalidate::Invalidate(rkey), Ok(())) = (message.extra, placed) {
        placed = responder.check_invalidate(rkey).map_err(Unserved::from);
        placed.iter().for_each(|()| responder.host().arena.invalidate(rkey));
    }
    receive.commit(placed)?;
    let status = match placed {
        Ok(()) => WcStatus::Success,
        Err(Unserved::Refused(reason)) => reason.receive_status().unwrap_or(WcStatus::LocalAccess),
        Err(Unserved::Failed(_)) => WcStatus::RemoteAbort,
        Err(_) => WcStatus::Flushed,
    };
    let (&Message { source, length, is_write, service_level, .. }, (extra, flags)) =
        (message, message.extra.in_completion());
    let (qpn, mut flags) = (responder.qpn, flags | message.routing);
    flags.set(CompletionFlags::SOLICITED, message.solicited);
    let completion =
        RecvCompletion { qpn, source, length, extra, flags, status, service_level, is_write, timestamp: 0 };
    receive.publish(&completion, message.solicited || placed.is_err());
    placed
}

/// Replaces the word of an atomic or an atomic write, under the lock that makes this one step among all requests.
/// `write` is given the word, its old value and its new one, unless the processor has made the change in shared memory.
#[inline(always)]
pub fn update<'l, M: Memory>(
    memory: &mut M,
    responder: &Responder<'_>,
    (remote, needs): (Remote, Access),
    change: impl Fn(u64) -> u64,
    lock: impl FnOnce(&mut M, u64) -> Result<Held<'l>, Unserved>,
    write: impl FnOnce(&mut M, Held<'l>, &mut Ranges<'_>, [u64; 2]) -> Result<(), Unserved>,
) -> Result<u64, Unserved> {
    let range = responder.open_word(remote, needs)?;
    let held = lock(memory, range.extent.address)?;
    responder.host().count_served(8);
    if let Some(old) = memory.mapped(&range)?.and_then(|span| span.update_word(&change)) {
        return Ok(old);
    }
    let (mut word, mut old) = (Ranges::from(range), [0; 8]);
    memory.copy(&mut word, Direction::FromPeer, &[Span::sink(&mut old)]).map_err(|error| error.at(remote))?;
    let old = u64::from_ne_bytes(old);
    write(memory, held, &mut word, [old, change(old)]).map(|()| old).map_err(|error| error.at(remote))
}

/// The `write` of [`update`], for one who cannot be revoked midway.
pub fn write_word(memory: &mut impl Memory, word: &mut Ranges<'_>, [old, new]: [u64; 2]) -> Result<(), Unserved> {
    if old == new { Ok(()) } else { memory.copy(word, Direction::ToPeer, &[Span::source(&new.to_ne_bytes())]) }
}
