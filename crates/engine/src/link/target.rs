//! Translates between the engine's requests and the transport's.

use proto::message::{self as transport, Received, Tag, Violation, Work};
use wire::Qpn;
use wire::roce::Feth;

use crate::arena::Arrival;
use crate::link::recipient::Recipient;
use crate::{Access, Atomic, Destination, Extra, Operation, Refusal, Remote, SendFlags, SendRequest};

const FLUSH_REGION: u8 = 1;

pub fn remote(remote: transport::Remote) -> Remote {
    Remote { address: remote.address, rkey: remote.rkey }
}

pub fn work(request: &SendRequest, length: u32, signal_all: bool) -> Work {
    let place = |remote: Remote| transport::Remote { address: remote.address, rkey: remote.rkey };
    let (operation, length) = match request.operation {
        Operation::Send(Extra::None) => (transport::Operation::Send(Tag::None), length),
        Operation::Send(Extra::Immediate(data)) => {
            (transport::Operation::Send(Tag::Immediate(u32::from_be(data))), length)
        }
        Operation::Send(Extra::Invalidate(rkey)) => (transport::Operation::Send(Tag::Invalidate(rkey)), length),
        Operation::Write(remote, data) => (transport::Operation::Write(place(remote), data.map(u32::from_be)), length),
        Operation::Read(remote) => (transport::Operation::Read(place(remote)), length),
        Operation::Atomic(remote, Atomic::FetchAdd(add)) => {
            (transport::Operation::Atomic(place(remote), transport::Atomic::FetchAdd(add)), 8)
        }
        Operation::Atomic(remote, Atomic::CompareSwap { compare, swap }) => {
            (transport::Operation::Atomic(place(remote), transport::Atomic::CompareSwap { compare, swap }), 8)
        }
        Operation::AtomicWrite(remote) => (transport::Operation::AtomicWrite(place(remote)), 8),
        Operation::Flush { remote, length, placement } => {
            let feth =
                Feth::new((placement.bits() / Access::FLUSH_GLOBAL.bits()) as u8, length.map_or(FLUSH_REGION, |_| 0));
            (transport::Operation::Flush(place(remote), feth), length.unwrap_or(0))
        }
        Operation::Bind(_) | Operation::Invalidate(_) => (transport::Operation::Local, 0),
    };
    Work {
        operation,
        length,
        signalled: signal_all || request.flags.contains(SendFlags::SIGNALED),
        solicited: request.flags.contains(SendFlags::SOLICITED),
        fence: request.flags.contains(SendFlags::FENCE),
        srq: if let Destination::Xrc(number) = request.destination { number } else { 0 },
    }
}

/// A recipient that remembers why it refused, as the transport hears only which NAK to send.
pub struct Target<'a> {
    pub recipient: Recipient<'a>,
    pub peer: Qpn,
    pub refusal: Option<Refusal>,
}

impl Target<'_> {
    #[inline]
    pub fn note<T>(&mut self, outcome: Result<T, Refusal>) -> Result<T, transport::Refusal> {
        outcome.map_err(|refusal| match *self.refusal.insert(refusal) {
            Refusal::Key(..) => transport::Refusal::Access,
            Refusal::ReceiveKey(..) => transport::Refusal::Operation,
            _ => transport::Refusal::InvalidRequest,
        })
    }

    pub fn explain(&self, violation: Violation) -> Refusal {
        self.refusal.unwrap_or(match violation {
            Violation::Misaligned(address) => Refusal::Misaligned(address),
            Violation::TooManyReads(0) => Refusal::NoResponderResources,
            Violation::TooManyReads(most) => Refusal::TooManyReads(most),
            Violation::PayloadLength(length) => {
                Refusal::PacketLength { length: length as u32, mtu: self.recipient.qp.record.mtu() }
            }
            Violation::OpcodeSequence(_) | Violation::Refused(_) => Refusal::OutOfSequence,
        })
    }
}

impl transport::Target for Target<'_> {
    #[inline]
    fn check(
        &mut self,
        access: transport::Access,
        place: transport::Remote,
        length: u32,
    ) -> Result<(), transport::Refusal> {
        let needs = if access == transport::Access::Read { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
        self.note(self.recipient.open(remote(place), length, needs).map(drop))
    }

    #[inline]
    fn write(&mut self, place: transport::Remote, bytes: &[u8]) -> Result<(), transport::Refusal> {
        self.note(self.recipient.write(remote(place), bytes))
    }

    fn atomic(&mut self, place: transport::Remote, atomic: transport::Atomic) -> Result<u64, transport::Refusal> {
        let atomic = match atomic {
            transport::Atomic::FetchAdd(add) => Atomic::FetchAdd(add),
            transport::Atomic::CompareSwap { compare, swap } => Atomic::CompareSwap { compare, swap },
        };
        self.note(self.recipient.update(remote(place), Access::REMOTE_ATOMIC, |old| atomic.apply(old)))
    }

    fn atomic_write(&mut self, place: transport::Remote, bytes: [u8; 8]) -> Result<(), transport::Refusal> {
        self.note(self.recipient.update(remote(place), Access::REMOTE_WRITE, |_| u64::from_ne_bytes(bytes)).map(drop))
    }

    fn flush(&mut self, place: transport::Remote, length: u32, feth: Feth) -> Result<(), transport::Refusal> {
        let needs = Access::from_bits_truncate(u32::from(feth.placement() & 3) * Access::FLUSH_GLOBAL.bits());
        let length = if feth.selectivity() == FLUSH_REGION { 1 } else { length };
        self.note(self.recipient.open(remote(place), length, needs).map(drop))
    }

    fn claim_receive(&mut self) -> Result<bool, transport::Refusal> {
        let claimed = self.recipient.claim();
        self.note(claimed)
    }

    #[inline]
    fn place(&mut self, offset: u32, bytes: &[u8]) -> Result<(), transport::Refusal> {
        let placed = self.recipient.place(offset, bytes);
        self.note(placed)
    }

    fn finish(&mut self, received: Received) -> Result<(), transport::Refusal> {
        let extra = match received.tag {
            Tag::None => Extra::None,
            Tag::Immediate(data) => Extra::Immediate(data.to_be()),
            Tag::Invalidate(rkey) => Extra::Invalidate(rkey),
        };
        let arrival =
            Arrival { is_write: received.written, ..Arrival::new(self.recipient.qp.qpn, self.peer, received.length) };
        let finished = self.recipient.finish(arrival, extra, received.solicited);
        self.note(finished)
    }
}
