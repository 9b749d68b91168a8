//! Runs a queue pair on iWARP, where it lives and dies with its TCP connection.

use std::sync::Arc;

use rustix::io::Errno;
use wire::{AsyncEventType, Code, WcStatus};

use super::send::Sender;
use super::{QpState, QueuePair};
use crate::link::Wire;
use crate::link::iwarp::{Connection, Ending, Handover, Trouble};
use crate::{Error, Extra, FlushCause, Operation, Payload, Result};

/// Refuses what RDMAP has no message for.
pub(super) fn check_request(operation: &Operation, payload: Payload<'_>) -> Result<()> {
    match (operation, payload) {
        (Operation::Read(_), Payload::Gather([_, _, ..])) => {
            Err(Error::Rule("on iWARP a read has one scatter entry (max_sge_rd): post one read for each"))
        }
        (Operation::Send(Extra::Immediate(_)), _) => {
            Err(Error::Rule("on iWARP only a write can carry immediate data, not a send"))
        }
        (Operation::Flush { .. } | Operation::AtomicWrite(_), _) => {
            Err(Error::Unsupported("flushes and atomic writes on iWARP"))
        }
        _ => Ok(()),
    }
}

impl QueuePair {
    /// Gives it its connection, which stays unread until [`Self::start_stream`].
    pub(crate) fn attach_stream(&self, made: Handover) -> Result<()> {
        let (endpoint, sender) = (self.device.open_streams()?, &mut *self.sender.lock());
        match (sender.attributes.state, &mut sender.link.wire) {
            (QpState::Rtr | QpState::Rts, Some(Wire::Iwarp(slot @ None))) => {
                *slot = Some(Box::new(Connection::new(endpoint, made)));
                Ok(())
            }
            (_, Some(Wire::Iwarp(Some(_)))) => Err(Error::Rule("the queue pair has a connection already")),
            (state, _) => Err(Error::NotReady { state, needed: QpState::Rts }),
        }
    }

    pub(crate) fn start_stream(self: &Arc<Self>) {
        let sender = &mut *self.sender.lock();
        match sender.link.iwarp().map(|connection| connection.endpoint.admit(&connection.made, self)) {
            Some(Err(errno)) => self.end_stream(sender, Trouble::Lost(errno).into()),
            _ => self.drive_after_post(sender),
        }
    }

    /// Hands new requests to the stream, sends what may go, and completes what has ended.
    pub(super) fn drive_stream(self: &Arc<Self>, sender: &mut Sender) {
        self.submit(sender);
        while let Some(connection) = sender.link.iwarp() {
            let mark = self.mark_own();
            let outcome = connection.transmit(self, &sender.backlog);
            drop(mark);
            if let Err(ending) = outcome {
                return self.end_stream(sender, ending);
            }
            self.take_completions(sender);
            // A request may have waited for those before it to end.
            if !self.submit(sender) {
                break;
            }
        }
        self.note_if_drained(sender);
    }

    /// Takes what a read gave of the connection with this token, which may no longer be this queue pair's.
    pub(crate) fn handle_input(self: &Arc<Self>, token: u64, input: Result<&[u8], Errno>) {
        let sender = &mut *self.sender.lock();
        let Some(connection) = sender.link.iwarp().filter(|connection| connection.made.handle.0 == token) else {
            return;
        };
        self.meter.wire_bytes_received.add(input.map_or(0, <[u8]>::len) as u64);
        let mark = self.mark_own();
        let outcome = connection.receive(self, &sender.backlog, input);
        if let Err(Ending { trouble: Trouble::Refused(_), .. }) = outcome {
            // Responses to earlier requests go before the Terminate.
            let _ = connection.transmit(self, &sender.backlog);
        }
        drop(mark);
        match outcome {
            Ok(()) => self.drive_stream(sender),
            Err(ending) => self.end_stream(sender, ending),
        }
    }

    pub(crate) fn handle_room(self: &Arc<Self>) {
        self.drive_stream(&mut self.sender.lock());
    }

    #[cold]
    pub(super) fn end_stream(self: &Arc<Self>, sender: &mut Sender, ending: Ending) {
        self.take_completions(sender);
        let Some(connection) = sender.link.iwarp() else { return };
        connection.terminate(&ending);
        let (peer, trouble) = (connection.made.peer, ending.trouble);
        let mut submitted = sender.backlog.iter().take(connection.submitted());
        let oldest_read = submitted.position(|queued| queued.request.operation.fills_local_memory());
        if let Trouble::Refused(refusal) = trouble {
            self.audit_refusal(refusal);
        }
        let (topic, event, cause) = match (trouble, oldest_read) {
            (Trouble::Closed, _) => return self.enter_error(sender, FlushCause::Disconnected),
            (Trouble::Failed(failure), Some(ahead)) => {
                // The peer has seen the read, and so all before it.
                for _ in 0..ahead {
                    self.end_first(sender, WcStatus::Success, sender.backlog[0].length() as u32);
                }
                return self.fail_first(sender, failure);
            }
            (Trouble::Refused(refusal), _) => match refusal.receive_status() {
                Some(status) => (status.name(), None, FlushCause::Refused),
                None => (refusal.event().name(), Some(refusal.event()), FlushCause::Refused),
            },
            _ => (AsyncEventType::QpFatal.name(), Some(AsyncEventType::QpFatal), FlushCause::Disconnected),
        };
        self.note_error(
            sender,
            topic,
            format_args!("the connection of QP {} with {peer} has ended, as {trouble}", self.qpn),
        );
        self.enter_error(sender, cause);
        event.into_iter().for_each(|event| self.events.raise(event));
    }
}
