//! Puts the packets of sends and writes, already in sequence, into a target.

use verbs::{Access, ImmOrInvalidate, Remote};
use wire::roce::{Kind, Packet, Trailer};
use wire::{Mtu, Rkey};

use super::{NakReason, Received, Target, Violation};

/// Why a packet was not taken.
pub(crate) enum NotAccepted {
    /// Nothing has changed, so the same packet may come again.
    NoReceive,
    Violation(Violation),
}

impl<T: Into<Violation>> From<T> for NotAccepted {
    fn from(violation: T) -> Self {
        Self::Violation(violation.into())
    }
}

#[derive(Clone, Copy, Debug)]
struct Partial {
    kind: Kind,
    offset: u32,
    /// These two matter to a write only.
    remote: Remote,
    length: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Assembly {
    partial: Option<Partial>,
    claimed: bool,
}

impl Assembly {
    pub fn is_midway(&self) -> bool {
        self.partial.is_some()
    }

    pub fn abandon(&mut self) {
        self.partial = None;
    }

    pub fn take(&mut self, mtu: Mtu, packet: &Packet, target: &mut impl Target) -> Result<(), NotAccepted> {
        let Packet { header, payload } = packet;
        let (kind, position) = (header.opcode.kind(), header.opcode.position());
        let message = match self.partial {
            None if position.is_first() => {
                Partial { kind, offset: 0, remote: header.reth.remote(), length: header.reth.length.get() }
            }
            Some(partial) if !position.is_first() && partial.kind == kind => partial,
            _ => return Err(Violation::OpcodeSequence(header.opcode).into()),
        };
        let (last, written, mtu) = (position.is_last(), kind == Kind::Write, mtu.bytes() as usize);
        let end = Some(payload.len())
            .filter(|&bytes| if last { bytes <= mtu } else { bytes == mtu })
            .and_then(|bytes| message.offset.checked_add(bytes as u32))
            .filter(|&end| !written || if last { end == message.length } else { end < message.length })
            .ok_or(Violation::PayloadLength(payload.len()))?;
        let tag = match header.opcode.trailer() {
            Trailer::None => ImmOrInvalidate::None,
            Trailer::Immediate => ImmOrInvalidate::Immediate(header.trailer.get().to_be()),
            Trailer::Invalidate => ImmOrInvalidate::Invalidate(Rkey(header.trailer.get())),
        };

        if written && position.is_first() {
            target.check(Access::REMOTE_WRITE, message.remote, message.length)?;
        }
        let uses_receive = !written || tag != ImmOrInvalidate::None;
        if uses_receive && !self.claimed {
            self.claimed = target.claim_receive()?;
            if !self.claimed {
                return Err(NotAccepted::NoReceive);
            }
        }
        match payload {
            [] => {}
            _ if written => target.write(message.remote.plus(message.offset), payload)?,
            _ => target.place(message.offset, payload).inspect_err(|_: &NakReason| self.claimed = false)?,
        }
        let before = std::mem::replace(&mut self.partial, (!last).then_some(Partial { offset: end, ..message }));
        if last && uses_receive {
            self.claimed = false;
            if !target.try_finish(Received { written, length: end, tag, solicited: header.solicited })? {
                self.partial = before;
                return Err(NotAccepted::NoReceive);
            }
        }
        Ok(())
    }
}
