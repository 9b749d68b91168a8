//! The memory and queues behind a stream, and the Terminate that each refusal becomes.

use std::collections::VecDeque;

use proto::message as transport;
use sys::{Direction, Span};
use wire::iwarp::{AtomicOperation, Cause, Message};

use crate::link::target::{Target, remote};
use crate::memory::Gather;
use crate::qp::Queued;
use crate::{Access, Failure, KeyFault, Refusal};

pub struct Host<'a> {
    pub target: Target<'a>,
    pub backlog: &'a VecDeque<Queued>,
    /// Why a response could not be delivered.
    pub failure: Option<Failure>,
}

impl proto::iwarp::Host for Host<'_> {
    #[inline]
    fn target(&mut self) -> &mut impl transport::Target {
        &mut self.target
    }

    fn update(&mut self, word: transport::Remote, operation: AtomicOperation) -> Result<u64, transport::Refusal> {
        let original = self.target.recipient.update(remote(word), Access::REMOTE_ATOMIC, |old| operation.apply(old));
        self.target.note(original)
    }

    #[inline]
    fn deliver(&mut self, index: usize, offset: u32, bytes: &[u8]) -> Result<(), transport::Refusal> {
        let (qp, queued, mut local) = (self.target.recipient.qp, &self.backlog[index], Gather::default());
        self.failure = local
            .of_request(qp, &queued.request.operation, queued.payload())
            .and_then(|()| local.copy_part(qp.device, offset, Direction::ToPeer, Span::source(bytes)))
            .err();
        self.failure.map_or(Ok(()), |_| Err(transport::Refusal::Operation))
    }
}

/// DDP checks where a write goes, and RDMAP everything else, so one fault has two codes.
pub fn cause_of(refusal: Refusal, message: Option<Message>) -> Cause {
    let by_layer = |ddp, rdmap| if matches!(message, Some(Message::Write(_))) { ddp } else { rdmap };
    match refusal {
        Refusal::Key(..) if matches!(message, Some(Message::Send { .. })) => Cause::CANNOT_INVALIDATE,
        Refusal::Key(_, KeyFault::Access(_)) | Refusal::NotAllowed(_) => Cause::ACCESS,
        Refusal::Key(_, KeyFault::Range { .. }) => by_layer(Cause::SINK_BOUNDS, Cause::SOURCE_BOUNDS),
        Refusal::Key(_, KeyFault::Domain { .. } | KeyFault::OtherQp(_)) => {
            by_layer(Cause::SINK_DOMAIN, Cause::SOURCE_DOMAIN)
        }
        Refusal::Key(..) => by_layer(Cause::SINK_KEY, Cause::SOURCE_KEY),
        Refusal::NoReceive | Refusal::NoResponderResources | Refusal::TooManyReads(_) => Cause::NO_BUFFER,
        Refusal::TooLong { .. } => Cause::TOO_LONG,
        Refusal::ReceiveKey(..) => Cause::PLACEMENT,
        _ => Cause::STREAM,
    }
}
