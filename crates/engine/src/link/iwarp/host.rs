//! The memory and queues behind a stream, and the Terminate that each refusal becomes.

use proto::message as transport;
use sys::{Direction, Span};
use verbs::{Access, Failure, KeyFault, NakReason, Remote};
use wire::iwarp::{AtomicOperation, Cause, Message};

use crate::link::Locked;
use crate::link::target::Target;

pub struct Host<'a> {
    pub target: Target<'a>,
    pub queue: &'a Locked<'a>,
    /// Why a response could not be delivered.
    pub failure: Option<Failure>,
}

impl proto::iwarp::Host for Host<'_> {
    #[inline]
    fn target(&mut self) -> &mut impl transport::Target {
        &mut self.target
    }

    fn update(&mut self, word: Remote, operation: AtomicOperation) -> Result<u64, transport::NakReason> {
        let original = self.target.local.update(word, Access::REMOTE_ATOMIC, |old| operation.apply(old));
        self.target.note(original)
    }

    #[inline]
    fn deliver(&mut self, index: usize, offset: u32, bytes: &[u8]) -> Result<(), transport::NakReason> {
        let (qp, local) = (self.queue.qp, self.queue.backlog[index].gather(self.queue.qp));
        self.failure =
            local.and_then(|local| local.copy_part(&qp.process, offset, Direction::ToPeer, Span::source(bytes))).err();
        self.failure.map_or(Ok(()), |_| Err(transport::NakReason::Operation))
    }
}

/// DDP checks where a write goes, and RDMAP everything else, so one fault has two codes.
pub fn cause_of(refusal: NakReason, message: Option<Message>) -> Cause {
    let by_layer = |ddp, rdmap| if matches!(message, Some(Message::Write(_))) { ddp } else { rdmap };
    match refusal {
        NakReason::Key(..) if matches!(message, Some(Message::Send { .. })) => Cause::CANNOT_INVALIDATE,
        NakReason::Key(_, KeyFault::Access(_)) | NakReason::NotAllowed(_) => Cause::ACCESS,
        NakReason::Key(_, KeyFault::Range { .. }) => by_layer(Cause::SINK_BOUNDS, Cause::SOURCE_BOUNDS),
        NakReason::Key(_, KeyFault::Domain { .. } | KeyFault::OtherQp(_)) => {
            by_layer(Cause::SINK_DOMAIN, Cause::SOURCE_DOMAIN)
        }
        NakReason::Key(..) => by_layer(Cause::SINK_KEY, Cause::SOURCE_KEY),
        NakReason::NoReceive | NakReason::NoResponderResources | NakReason::TooManyReads(_) => Cause::NO_BUFFER,
        NakReason::TooLong { .. } => Cause::TOO_LONG,
        NakReason::ReceiveKey(..) => Cause::PLACEMENT,
        _ => Cause::STREAM,
    }
}
