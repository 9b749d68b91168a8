//! Translates between the engine's requests and the transport's.

use proto::message::{self as transport, Received, Violation, Work};
use verbs::{Access, Atomic, Destination, NakReason, Remote, SendFlags, SendRequest};
use wire::Qpn;
use wire::roce::Nak;

use super::QpInfo;
use super::shm::Forwarder;
use crate::responder::{LocalResponder, Message};

pub fn work(qp: &QpInfo, request: &SendRequest, length: u32) -> Work {
    Work {
        signalled: qp.is_signalled(request.flags),
        solicited: request.flags.contains(SendFlags::SOLICITED),
        fence: request.flags.contains(SendFlags::FENCE),
        srq: if let Destination::Xrc(number) = request.destination { number } else { 0 },
        ..Work::new(request.operation, length)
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

#[inline]
fn message_of(source: Qpn, Received { written, length, tag, solicited }: Received) -> Message {
    Message { extra: tag, is_write: written, solicited, ..Message::new(source, length) }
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
    fn check(&mut self, needs: Access, place: Remote, length: u32) -> Result<(), transport::NakReason> {
        self.note(self.local.open(place, length, needs))
    }

    #[inline]
    fn write(&mut self, place: Remote, bytes: &[u8]) -> Result<(), transport::NakReason> {
        self.note(self.local.write(place, bytes))
    }

    fn atomic(&mut self, place: Remote, atomic: Atomic) -> Result<u64, transport::NakReason> {
        self.note(self.local.update(place, Access::REMOTE_ATOMIC, |old| atomic.apply(old)))
    }

    fn atomic_write(&mut self, place: Remote, bytes: [u8; 8]) -> Result<(), transport::NakReason> {
        self.note(self.local.update(place, Access::REMOTE_WRITE, |_| u64::from_ne_bytes(bytes)).map(drop))
    }

    fn flush(&mut self, place: Remote, length: Option<u32>, needs: Access) -> Result<(), transport::NakReason> {
        self.note(self.local.open(place, length.unwrap_or(1), needs))
    }

    fn claim_receive(&mut self) -> Result<bool, transport::NakReason> {
        let claimed = match &mut self.forwarder {
            None => self.local.claim(),
            Some(forwarder) => self.local.aimed().map(|responder| forwarder.begin(&responder)),
        };
        self.note(claimed)
    }

    #[inline]
    fn place(&mut self, offset: u32, bytes: &[u8]) -> Result<(), transport::NakReason> {
        let placed = match &mut self.forwarder {
            None => self.local.place(offset, sys::Span::source(bytes)),
            Some(forwarder) => forwarder.collect(self.peer, offset, bytes),
        };
        self.note(placed)
    }

    fn finish(&mut self, received: Received) -> Result<(), transport::NakReason> {
        // The program may end as soon as it sees the completion.
        let owe_ack = || self.owed_ack.into_iter().for_each(|(owed, psn, msn)| owed.set(psn, msn));
        let finished = self.local.finish(&message_of(self.peer, received), owe_ack);
        self.note(finished)
    }

    #[inline]
    fn try_finish(&mut self, received: Received) -> Result<bool, transport::NakReason> {
        let Some(forwarder) = &mut self.forwarder else { return self.finish(received).map(|()| true) };
        let delivered = forwarder.deliver(message_of(self.peer, received));
        self.note(delivered)
    }
}
