//! A request, or a fragment of one, as it lies in a ring's slot.

use std::sync::atomic::Ordering::Relaxed;

use shm::{QP_SLOT_BITS, RingArea, Slot};
use sys::{SharedBytes, Span};
use verbs::{Atomic, CompletionFlags, ImmOrInvalidate, Operation, Remote, Transport};
use wire::{Psn, Qpn, Rkey};

/// Payload of up to this many bytes lies in the slot itself.
pub const IN_SLOT: u32 = 32;
/// A lone message of up to this many bytes starts the ring's data, where its target fetches it together with its slot.
pub const FETCHED_WHILE_IDLE: u32 = 256;
/// Longer requests are cut into fragments, so that the two processes copy at the same time.
pub const FRAGMENT: u32 = 16 << 10;
/// The word of the payload that gets an atomic's answer, and then its new value.
pub const ANSWER: usize = 3;

const SLOT_MASK: u64 = (1 << QP_SLOT_BITS) - 1;

bitflags::bitflags! {
    #[derive(Clone, Copy, Default)]
    pub struct Flags: u8 {
        const SOLICITED = 1;
        /// The slot holds a [`Data`] in place of the payload.
        const HAS_DATA = 1 << 1;
        /// Nobody will take it back, so a target that cannot serve it drops it.
        const DROPPABLE = 1 << 2;
        /// The requester may be asleep by the time that it is served, so the target raises the event of its completion.
        const RAISES = 1 << 3;
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub operation: Operation,
    pub flags: Flags,
    pub transport: Transport,
    /// The slots of the requester's and the responder's queue pair.
    pub from: usize,
    pub to: usize,
    pub psn: Psn,
    /// Of this fragment.
    pub length: u32,
    /// How far the requester's process has served the ring in the other direction.
    pub ack: u32,
    pub data: Data,
}

/// What only some requests have. For the others it follows from the rest of the entry.
#[derive(Clone, Copy, Default)]
pub struct Data {
    /// Where the payload starts in the ring's data.
    pub start: u32,
    /// Where the fragment lies in its request, and that request's length.
    pub offset: u32,
    pub total: u32,
    /// An XRC request's shared receive queue, or a datagram's Q_Key.
    pub selector: u32,
    /// On XRC the responder may be another process's.
    pub responder: Qpn,
    pub routing: CompletionFlags,
    pub service_level: u8,
}

/// Whether a ring can carry it.
#[inline(always)]
pub fn has_entry(operation: &Operation) -> bool {
    !matches!(operation, Operation::Flush { .. } | Operation::Bind(_) | Operation::Invalidate(_))
}

#[inline(always)]
fn pair(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
fn halves(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

/// The ACK in a slot that has been published.
#[inline(always)]
pub fn ack_of(slot: &Slot) -> u32 {
    (slot.header() >> 16) as u32
}

impl Entry {
    /// Returns the header to publish it with. An atomic's operands become its payload.
    #[inline(always)]
    pub fn write(&self, slot: &Slot, operands: Span<'_>) -> u64 {
        let nowhere = Remote { address: 0, rkey: Rkey(0) };
        let (code, remote, extra) = match self.operation {
            Operation::Send(ImmOrInvalidate::Immediate(data)) => (1, nowhere, data),
            Operation::Send(ImmOrInvalidate::Invalidate(rkey)) => (2, nowhere, rkey.0),
            Operation::Write(remote, None) => (3, remote, 0),
            Operation::Write(remote, Some(data)) => (4, remote, data),
            Operation::Read(remote) => (5, remote, 0),
            Operation::AtomicWrite(remote) => (6, remote, 0),
            Operation::Atomic(remote, atomic) => {
                let (code, words) = match atomic {
                    Atomic::FetchAdd(add) => (7, [add, 0]),
                    Atomic::CompareSwap { compare, swap } => (8, [compare, swap]),
                };
                operands.fill(Span::source(words.map(u64::to_ne_bytes).as_flattened()));
                (code, remote, 0)
            }
            _ => (0, nowhere, 0),
        };
        let kind = code << 6 | u64::from(self.flags.bits());
        slot.words[0].store(
            u64::from(self.psn.get()) << 40 | kind << 30 | (self.to as u64) << 16 | u64::from(self.length as u16),
            Relaxed,
        );
        slot.words[1].store(pair(extra, remote.rkey.0), Relaxed);
        slot.words[2].store(remote.address, Relaxed);
        if self.flags.contains(Flags::HAS_DATA) {
            let Data { start, offset, total, selector, responder, routing, service_level } = self.data;
            slot.payload[0].store(pair(start, offset), Relaxed);
            slot.payload[1].store(pair(total, selector), Relaxed);
            slot.payload[2].store(
                pair(
                    responder.get(),
                    self.length & !0xffff | u32::from(routing.bits()) << 8 | u32::from(service_level),
                ),
                Relaxed,
            );
        }
        let transport = match self.transport {
            Transport::Rc => 0,
            Transport::Uc => 1,
            Transport::Ud => 2,
            _ => 3,
        };
        u64::from(self.ack) << 16 | transport << QP_SLOT_BITS | self.from as u64
    }

    /// Any bits give some entry, whose numbers the target checks before it uses them. With it comes its payload.
    #[inline(always)]
    pub fn read<'a>(area: &'a RingArea, slot: &'a Slot) -> Option<(Self, Span<'a>)> {
        let (header, [first, keys, address]) = (slot.header(), slot.words.each_ref().map(|word| word.load(Relaxed)));
        let (flags, mut length, (extra, rkey)) =
            (Flags::from_bits_truncate((first >> 30) as u8), u32::from(first as u16), halves(keys));
        let data = if flags.contains(Flags::HAS_DATA) {
            let [(start, offset), (total, selector), (responder, route)] =
                [0, 1, 2].map(|index| halves(slot.payload[index].load(Relaxed)));
            length |= route & !0xffff;
            let routing = CompletionFlags::from_bits_truncate((route >> 8) as u8);
            Data { start, offset, total, selector, responder: Qpn::new(responder), routing, service_level: route as u8 }
        } else {
            Data { total: length, ..Data::default() }
        };
        let (remote, room) = (Remote { address, rkey: Rkey(rkey) }, room(area, slot, flags, data.start, length)?);
        let operation = match first >> 36 & 15 {
            0 => Operation::Send(ImmOrInvalidate::None),
            1 => Operation::Send(ImmOrInvalidate::Immediate(extra)),
            2 => Operation::Send(ImmOrInvalidate::Invalidate(Rkey(extra))),
            3 => Operation::Write(remote, None),
            4 => Operation::Write(remote, Some(extra)),
            5 => Operation::Read(remote),
            6 => Operation::AtomicWrite(remote),
            7 => Operation::Atomic(remote, Atomic::FetchAdd(operand(room, 0))),
            _ => Operation::Atomic(remote, Atomic::CompareSwap { compare: operand(room, 0), swap: operand(room, 1) }),
        };
        let transport = match header >> QP_SLOT_BITS & 3 {
            0 => Transport::Rc,
            1 => Transport::Uc,
            2 => Transport::Ud,
            _ => Transport::XrcSend,
        };
        let (from, to, psn) =
            ((header & SLOT_MASK) as usize, (first >> 16 & SLOT_MASK) as usize, Psn::new((first >> 40) as u32));
        let entry = Self { operation, flags, transport, from, to, psn, length, ack: (header >> 16) as u32, data };
        Some((entry, room.split(length as usize).0))
    }
}

/// A word of an atomic's payload.
#[inline(always)]
pub fn operand(room: Span<'_>, index: usize) -> u64 {
    let mut word = [0; 8];
    Span::sink(&mut word).fill(room.split(8 * index).1);
    u64::from_ne_bytes(word)
}

/// The room for a slot's payload, which is enough for an atomic's operands too.
#[inline(always)]
pub fn room<'a>(area: &'a RingArea, slot: &'a Slot, flags: Flags, start: u32, length: u32) -> Option<Span<'a>> {
    let length = length.max(IN_SLOT) as usize;
    if flags.contains(Flags::HAS_DATA) {
        area.data.span(start as usize, length)
    } else {
        sys::view::<SharedBytes<{ IN_SLOT as usize }>>(&slot.payload, 0, 1)?[0].span(0, length)
    }
}
