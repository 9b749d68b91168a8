//! Translates between the engine's requests and the transport's.

use proto::message::{self as transport, Received, Violation, Work};
use shm::RecvCompletion;
use verbs::{Access, Atomic, Destination, ImmOrInvalidate, NakReason, Operation, Remote, SendFlags, SendRequest};
use wire::Qpn;
use wire::roce::{Feth, Nak};

use super::QpInfo;
use super::shm::Forwarder;
use crate::responder::LocalResponder;

const FLUSH_REGION: u8 = 1;

pub fn remote(remote: transport::Remote) -> Remote {
    Remote { address: remote.address, rkey: remote.rkey }
}

pub fn work(qp: &QpInfo, request: &SendRequest, length: u32) -> Work {
    let place = |remote: Remote| transport::Remote { address: remote.address, rkey: remote.rkey };
    let (operation, length) = match request.operation {
        Operation::Send(ImmOrInvalidate::None) => {
            (transport::Operation::Send(transport::ImmOrInvalidate::None), length)
        }
        Operation::Send(ImmOrInvalidate::Immediate(data)) => {
            (transport::Operation::Send(transport::ImmOrInvalidate::Immediate(u32::from_be(data))), length)
        }
        Operation::Send(ImmOrInvalidate::Invalidate(rkey)) => {
            (transport::Operation::Send(transport::ImmOrInvalidate::Invalidate(rkey)), length)
        }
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
        signalled: qp.is_signalled(request.flags),
        solicited: request.flags.contains(SendFlags::SOLICITED),
        fence: request.flags.contains(SendFlags::FENCE),
        srq: if let Destination::Xrc(number) = request.destination { number } else { 0 },
    }
}

/// A responder that remembers why it refused, as the transport hears only which NAK to send.
pub struct Target<'a> {
    pub local: LocalResponder<'a>,
    pub peer: Qpn,
    pub refusal: Option<NakReason>,
    /// On RoCE, where to record the ACK of the present packet, and its PSN and MSN.
    pub owed_ack: Option<(&'a agent::OwedAck, wire::Psn, u32)>,
    /// Present for an XRC request whose shared receive queue is another process's.
    pub forwarder: Option<Forwarder<'a>>,
}

fn extra_of(received: &Received) -> ImmOrInvalidate {
    match received.tag {
        transport::ImmOrInvalidate::None => ImmOrInvalidate::None,
        transport::ImmOrInvalidate::Immediate(data) => ImmOrInvalidate::Immediate(data.to_be()),
        transport::ImmOrInvalidate::Invalidate(rkey) => ImmOrInvalidate::Invalidate(rkey),
    }
}

impl Target<'_> {
    #[inline]
    pub fn note<T>(&mut self, outcome: Result<T, NakReason>) -> Result<T, transport::NakReason> {
        outcome.map_err(|refusal| match self.refusal.insert(refusal).nak() {
            Nak::RemoteAccess => transport::NakReason::Access,
            Nak::RemoteOperation => transport::NakReason::Operation,
            _ => transport::NakReason::InvalidRequest,
        })
    }

    pub fn explain(&self, violation: Violation) -> NakReason {
        self.refusal.unwrap_or(match violation {
            Violation::TooManyReads(0) => NakReason::NoResponderResources,
            Violation::TooManyReads(most) => NakReason::TooManyReads(most),
            Violation::PayloadLength(length) => {
                NakReason::PacketLength { length: length as u32, mtu: self.local.responder.record.mtu() }
            }
            Violation::OpcodeSequence(_) | Violation::Refused(_) => NakReason::OutOfSequence,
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
    ) -> Result<(), transport::NakReason> {
        let needs = if access == transport::Access::Read { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
        self.note(self.local.open(remote(place), length, needs).map(drop))
    }

    #[inline]
    fn write(&mut self, place: transport::Remote, bytes: &[u8]) -> Result<(), transport::NakReason> {
        self.note(self.local.write(remote(place), bytes))
    }

    fn atomic(&mut self, place: transport::Remote, atomic: transport::Atomic) -> Result<u64, transport::NakReason> {
        let atomic = match atomic {
            transport::Atomic::FetchAdd(add) => Atomic::FetchAdd(add),
            transport::Atomic::CompareSwap { compare, swap } => Atomic::CompareSwap { compare, swap },
        };
        self.note(self.local.update(remote(place), Access::REMOTE_ATOMIC, |old| atomic.apply(old)))
    }

    fn atomic_write(&mut self, place: transport::Remote, bytes: [u8; 8]) -> Result<(), transport::NakReason> {
        self.note(self.local.update(remote(place), Access::REMOTE_WRITE, |_| u64::from_ne_bytes(bytes)).map(drop))
    }

    fn flush(&mut self, place: transport::Remote, length: u32, feth: Feth) -> Result<(), transport::NakReason> {
        let needs = Access::from_bits_truncate(u32::from(feth.placement() & 3) * Access::FLUSH_GLOBAL.bits());
        let length = if feth.selectivity() == FLUSH_REGION { 1 } else { length };
        self.note(self.local.open(remote(place), length, needs).map(drop))
    }

    fn claim_receive(&mut self) -> Result<bool, transport::NakReason> {
        let claimed = match &self.forwarder {
            None => self.local.claim(),
            Some(forwarder) => self.local.aimed().map(|responder| forwarder.has_receive(&responder)),
        };
        self.note(claimed)
    }

    #[inline]
    fn place(&mut self, offset: u32, bytes: &[u8]) -> Result<(), transport::NakReason> {
        let placed = match &mut self.forwarder {
            None => self.local.place(offset, sys::Span::source(bytes)),
            Some(forwarder) => forwarder.collect(offset, bytes),
        };
        self.note(placed)
    }

    fn finish(&mut self, received: Received) -> Result<(), transport::NakReason> {
        // The program may end as soon as it sees the completion.
        let owe_ack = || self.owed_ack.into_iter().for_each(|(owed, psn, msn)| owed.set(psn, msn));
        let completion = RecvCompletion {
            is_write: received.written,
            ..RecvCompletion::new(self.local.responder.qpn, self.peer, received.length)
        };
        let finished = self.local.finish(completion, extra_of(&received), received.solicited, owe_ack);
        self.note(finished)
    }

    #[inline]
    fn try_finish(&mut self, received: Received) -> Result<bool, transport::NakReason> {
        let Some(forwarder) = &mut self.forwarder else { return self.finish(received).map(|()| true) };
        let delivered =
            forwarder.deliver(self.peer, (received.length, received.written), extra_of(&received), received.solicited);
        self.note(delivered)
    }
}
