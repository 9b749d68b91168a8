//! A DDP segment with the RDMAP message that it carries, or a part of it.

use super::{Cause, Crc, LENGTH_BYTES, Terminate};
use crate::{Remote, Rkey};

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION: u8 = 1;
const TAGGED_BYTES: usize = 14;
const UNTAGGED_BYTES: usize = 18;
const READ_REQUEST_BYTES: usize = 28;

/// The untagged queues. Each numbers its messages from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Sends,
    Requests,
    Terminates,
    AtomicResponses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOperation {
    /// A masked add: no carry propagates out of a bit that is set in `boundaries`.
    FetchAdd {
        add: u64,
        boundaries: u64,
    },
    CompareSwap {
        compare: u64,
        compare_mask: u64,
        swap: u64,
        swap_mask: u64,
    },
}

impl AtomicOperation {
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd { add, boundaries } => {
                (old & !boundaries).wrapping_add(add & !boundaries) ^ ((old ^ add) & boundaries)
            }
            Self::CompareSwap { compare, compare_mask, .. } if (old ^ compare) & compare_mask != 0 => old,
            Self::CompareSwap { swap, swap_mask, .. } => old & !swap_mask | swap & swap_mask,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Write(Remote),
    ReadRequest { sink: Remote, length: u32, source: Remote },
    ReadResponse(Remote),
    Send { solicited: bool, invalidate: Option<Rkey> },
    Terminate(Terminate),
    Immediate { solicited: bool, data: u64 },
    AtomicRequest { id: u32, word: Remote, operation: AtomicOperation },
    AtomicResponse { id: u32, original: u64 },
}

impl Message {
    /// `None` if it is tagged.
    #[inline]
    pub fn queue(&self) -> Option<Queue> {
        match self {
            Self::Write(_) | Self::ReadResponse(_) => None,
            Self::Send { .. } | Self::Immediate { .. } => Some(Queue::Sends),
            Self::ReadRequest { .. } | Self::AtomicRequest { .. } => Some(Queue::Requests),
            Self::Terminate(_) => Some(Queue::Terminates),
            Self::AtomicResponse { .. } => Some(Queue::AtomicResponses),
        }
    }

    fn opcode(&self) -> u8 {
        match *self {
            Self::Write(_) => 0,
            Self::ReadRequest { .. } => 1,
            Self::ReadResponse(_) => 2,
            Self::Send { solicited, invalidate } => 3 + u8::from(invalidate.is_some()) + 2 * u8::from(solicited),
            Self::Terminate(_) => 7,
            Self::Immediate { solicited, .. } => 8 + u8::from(solicited),
            Self::AtomicRequest { .. } => 10,
            Self::AtomicResponse { .. } => 11,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub message: Message,
    pub is_last: bool,
    /// The message's number on its queue, and the segment's place in it. Both are zero if it is tagged.
    pub sequence: u32,
    pub offset: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    pub header: Header,
    pub payload: &'a [u8],
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Cause> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Cause::STREAM)?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    fn word(&mut self) -> Result<u32, Cause> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline]
    fn long(&mut self) -> Result<u64, Cause> {
        self.take().map(u64::from_be_bytes)
    }

    #[inline]
    fn buffer(&mut self) -> Result<Remote, Cause> {
        Ok(Remote { rkey: Rkey(self.word()?), address: self.long()? })
    }

    fn atomic_request(&mut self) -> Result<Message, Cause> {
        let (code, id, word) = (self.word()? & 0xf, self.word()?, self.buffer()?);
        let (data, mask, compare, compare_mask) = (self.long()?, self.long()?, self.long()?, self.long()?);
        let operation = match code {
            0 => AtomicOperation::FetchAdd { add: data, boundaries: mask },
            2 => AtomicOperation::CompareSwap { compare, compare_mask, swap: data, swap_mask: mask },
            _ => return Err(Cause::OPCODE),
        };
        Ok(Message::AtomicRequest { id, word, operation })
    }
}

impl<'a> Segment<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Cause> {
        let mut fields = Fields(bytes);
        let [ddp, rdmap] = fields.take()?;
        let (is_tagged, is_last, opcode) = (ddp & TAGGED != 0, ddp & LAST != 0, rdmap & 0xf);
        if ddp & 3 != VERSION {
            return Err(if is_tagged { Cause::TAGGED_VERSION } else { Cause::UNTAGGED_VERSION });
        } else if rdmap >> 6 != VERSION {
            return Err(Cause::RDMAP_VERSION);
        } else if is_tagged {
            let message = match opcode {
                0 => Message::Write(fields.buffer()?),
                2 => Message::ReadResponse(fields.buffer()?),
                _ => return Err(Cause::OPCODE),
            };
            return Ok(Self { header: Header { message, is_last, sequence: 0, offset: 0 }, payload: fields.0 });
        }
        let (key, queue, sequence, offset) = (fields.word()?, fields.word()?, fields.word()?, fields.word()?);
        let message = match opcode {
            1 => Message::ReadRequest { sink: fields.buffer()?, length: fields.word()?, source: fields.buffer()? },
            3..=6 => Message::Send { solicited: opcode >= 5, invalidate: (opcode % 2 == 0).then_some(Rkey(key)) },
            7 => {
                let control = fields.word()?;
                Message::Terminate(Terminate { cause: Cause((control >> 16) as u16), quotes: control as u16 })
            }
            8 | 9 => Message::Immediate { solicited: opcode == 9, data: fields.long()? },
            10 => fields.atomic_request()?,
            11 => Message::AtomicResponse { id: fields.word()?, original: fields.long()? },
            _ => return Err(Cause::OPCODE),
        };
        let has_payload = matches!(message, Message::Send { .. } | Message::Terminate(_));
        if message.queue().map(|its| its as u32) != Some(queue) {
            Err(Cause::QUEUE)
        } else if !(has_payload || is_last && fields.0.is_empty()) {
            Err(Cause::STREAM)
        } else {
            Ok(Self { header: Header { message, is_last, sequence, offset }, payload: fields.0 })
        }
    }

    /// Appends the whole FPDU.
    pub fn emit(&self, out: &mut Vec<u8>) {
        let start = out.len();
        self.header.emit(self.payload.len(), out);
        out.extend_from_slice(self.payload);
        Crc::new(&out[start..]).finish(out);
    }

    /// For a Terminate: whether the segment that it quotes is a read or an atomic request.
    pub fn quotes_request(&self) -> bool {
        let is_quoted = matches!(self.header.message, Message::Terminate(said) if said.quotes & 0x4000 != 0);
        is_quoted
            && matches!(self.payload, [_, _, ddp, rdmap, ..] if ddp & TAGGED == 0 && matches!(rdmap & 0xf, 1 | 10))
    }
}

impl Header {
    /// Appends the start of an FPDU: its length field and this header.
    #[inline]
    pub fn emit(&self, payload_bytes: usize, out: &mut Vec<u8>) {
        fn words(out: &mut Vec<u8>, words: &[u32]) {
            words.iter().for_each(|word| out.extend_from_slice(&word.to_be_bytes()));
        }
        fn longs(out: &mut Vec<u8>, longs: &[u64]) {
            longs.iter().for_each(|long| out.extend_from_slice(&long.to_be_bytes()));
        }
        fn buffer(out: &mut Vec<u8>, buffer: Remote) {
            words(out, &[buffer.rkey.0]);
            longs(out, &[buffer.address]);
        }
        let (start, queue) = (out.len(), self.message.queue());
        let ddp = VERSION | if self.is_last { LAST } else { 0 } | if queue.is_none() { TAGGED } else { 0 };
        out.extend_from_slice(&[0, 0, ddp, VERSION << 6 | self.message.opcode()]);
        if let Some(queue) = queue {
            let key = if let Message::Send { invalidate: Some(rkey), .. } = self.message { rkey.0 } else { 0 };
            words(out, &[key, queue as u32, self.sequence, self.offset]);
        }
        match self.message {
            Message::Write(sink) | Message::ReadResponse(sink) => buffer(out, sink),
            Message::ReadRequest { sink, length, source } => {
                buffer(out, sink);
                words(out, &[length]);
                buffer(out, source);
            }
            Message::Send { .. } => {}
            Message::Terminate(Terminate { cause, quotes }) => {
                words(out, &[u32::from(cause.0) << 16 | u32::from(quotes)])
            }
            Message::Immediate { data, .. } => longs(out, &[data]),
            Message::AtomicRequest { id, word, operation } => {
                let (code, operands) = match operation {
                    AtomicOperation::FetchAdd { add, boundaries } => (0, [add, boundaries, 0, u64::MAX]),
                    AtomicOperation::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                        (2, [swap, swap_mask, compare, compare_mask])
                    }
                };
                words(out, &[code, id]);
                buffer(out, word);
                longs(out, &operands);
            }
            Message::AtomicResponse { id, original } => {
                words(out, &[id]);
                longs(out, &[original]);
            }
        }
        let length = (out.len() - start - LENGTH_BYTES + payload_bytes) as u16;
        out[start..start + LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
    }
}

impl Terminate {
    /// Appends the FPDU of a Terminate, which quotes the segment at fault and its payload's length.
    pub fn emit(cause: Cause, culprit: Option<(Header, usize)>, out: &mut Vec<u8>) {
        let (mut quoted, mut quotes) = (Vec::new(), 0);
        // A receiver infers from the cause whether the quoted header is tagged.
        if let Some((header, length)) =
            culprit.filter(|(header, _)| header.message.queue().is_some() || cause.is_about_memory())
        {
            header.emit(length, &mut quoted);
            let (bytes, more) = match header.message {
                Message::Write(_) | Message::ReadResponse(_) => (TAGGED_BYTES, 0),
                Message::ReadRequest { .. } => (UNTAGGED_BYTES + READ_REQUEST_BYTES, Self::READ_REQUEST),
                _ => (UNTAGGED_BYTES, 0),
            };
            quoted.truncate(LENGTH_BYTES + bytes);
            quotes = Self::LENGTH_AND_DDP | more;
        }
        let header =
            Header { message: Message::Terminate(Self { cause, quotes }), is_last: true, sequence: 1, offset: 0 };
        Segment { header, payload: &quoted }.emit(out);
    }
}

#[cfg(test)]
mod tests {
    use super::AtomicOperation::*;

    #[test]
    fn masks_divide_a_word_into_fields() {
        assert_eq!(FetchAdd { add: 0x0101, boundaries: 0 }.apply(0x01ff), 0x0300);
        assert_eq!(FetchAdd { add: 0x0101, boundaries: 0x80 }.apply(0x01ff), 0x0200);
        let swap = CompareSwap { compare: 0x34, compare_mask: 0xff, swap: 0xabcd, swap_mask: 0xff00 };
        assert_eq!((swap.apply(0x1234), swap.apply(0x1235)), (0xab34, 0x1235));
    }
}
