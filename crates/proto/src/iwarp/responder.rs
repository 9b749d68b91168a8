//! Serves the peer's requests. Writes, sends and atomics act as they arrive; a read's bytes are taken as they leave.

use std::collections::VecDeque;

use verbs::{Access, ImmOrInvalidate, Remote};
use wire::iwarp::{Cause, MAX_PAYLOAD, Message, Segment};

use super::stream::{Fault, Host, Source, UnnumberedSegment};
use super::{Negotiated, ReadyToReceive};
use crate::message::{Received, Target, Violation};

enum Answer {
    Read { sink: Remote, source: Remote, length: u32 },
    Atomic { id: u32, original: u64 },
}

pub(super) struct Responder {
    answers: VecDeque<Answer>,
    ird: u8,
    /// How many bytes of the first response have been segmented.
    offset: u32,
    /// How many bytes have arrived of the current send, and of the current write.
    placed: u32,
    written: u32,
    /// Immediate data is reported with the length of the write before it.
    last_write: u32,
    /// The first send only says that the peer is ready, and takes no receive.
    skips_send: bool,
}

impl Responder {
    pub fn new(terms: Negotiated) -> Self {
        let skips_send = !terms.is_active && terms.ready_to_receive == Some(ReadyToReceive::Send);
        let (answers, ird) = (VecDeque::new(), terms.depths.ird);
        Self { answers, ird, offset: 0, placed: 0, written: 0, last_write: 0, skips_send }
    }

    pub fn is_within_message(&self) -> bool {
        self.offset != 0
    }

    #[inline]
    pub fn handle(&mut self, Segment { header, payload }: Segment<'_>, host: &mut impl Host) -> Result<(), Fault> {
        let length = payload.len() as u32;
        let expected =
            if matches!(header.message, Message::Send { .. } | Message::Immediate { .. }) { self.placed } else { 0 };
        if header.offset != expected {
            return Err(Cause::OFFSET.into());
        }
        match header.message {
            Message::Write(sink) => {
                if length != 0 {
                    host.target().write(sink, payload)?;
                }
                self.written = self.written.wrapping_add(length);
                if header.is_last {
                    self.last_write = std::mem::take(&mut self.written);
                }
            }
            Message::Send { .. } if std::mem::take(&mut self.skips_send) && length == 0 && header.is_last => {}
            Message::Send { solicited, invalidate } => {
                let end = self.placed.checked_add(length).ok_or(Cause::TOO_LONG)?;
                claim(host)?;
                host.target().place(self.placed, payload)?;
                self.placed = if header.is_last { 0 } else { end };
                if header.is_last {
                    let tag = invalidate.map_or(ImmOrInvalidate::None, ImmOrInvalidate::Invalidate);
                    host.target().finish(Received { written: false, length: end, tag, solicited })?;
                }
            }
            Message::Immediate { .. } if self.placed != 0 => return Err(Cause::OPCODE.into()),
            Message::Immediate { solicited, data } => {
                claim(host)?;
                let (length, tag) =
                    (std::mem::take(&mut self.last_write), ImmOrInvalidate::Immediate(((data >> 32) as u32).to_be()));
                host.target().finish(Received { written: true, length, tag, solicited })?;
            }
            Message::ReadRequest { sink, length, source } => {
                self.check_room()?;
                if length != 0 {
                    host.target().check(Access::REMOTE_READ, source, length)?;
                }
                self.answers.push_back(Answer::Read { sink, source, length });
            }
            Message::AtomicRequest { id, word, operation } => {
                self.check_room()?;
                let original = host.update(word, operation)?;
                self.answers.push_back(Answer::Atomic { id, original });
            }
            Message::ReadResponse(_) | Message::AtomicResponse { .. } | Message::Terminate(_) => {
                return Err(Cause::OPCODE.into());
            }
        }
        Ok(())
    }

    /// One request is allowed even with an IRD of zero, because the ready-to-receive message may be a read. The host
    /// refuses any other.
    fn check_room(&self) -> Result<(), Fault> {
        let has_room = self.answers.len() < self.ird.max(1).into();
        if has_room { Ok(()) } else { Err(Fault::Violation(Violation::TooManyReads(self.ird))) }
    }

    #[inline]
    pub fn poll_unnumbered(&mut self) -> Option<UnnumberedSegment> {
        let piece = match *self.answers.front()? {
            Answer::Atomic { id, original } => UnnumberedSegment::whole(Message::AtomicResponse { id, original }),
            Answer::Read { sink, source, length: total } => {
                let (offset, length) = (self.offset, (total - self.offset).min(MAX_PAYLOAD));
                let (message, source) = (Message::ReadResponse(sink.plus(offset)), Source::Memory(source.plus(offset)));
                UnnumberedSegment { message, is_last: offset + length == total, offset, length, source }
            }
        };
        self.offset += piece.length;
        if piece.is_last {
            self.offset = 0;
            self.answers.pop_front();
        }
        Some(piece)
    }
}

#[inline]
fn claim(host: &mut impl Host) -> Result<(), Fault> {
    if host.target().claim_receive()? { Ok(()) } else { Err(Fault::NoReceive) }
}
