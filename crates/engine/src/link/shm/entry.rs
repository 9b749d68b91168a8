//! A request, or a fragment of one, as it lies in a ring's slot.

use std::sync::atomic::Ordering::Relaxed;

use shm::{RingArea, Slot};
use sys::{SharedBytes, Span};
use verbs::{CompletionFlags, ImmOrInvalidate, Remote};
use wire::{Psn, Qpn, Rkey};

/// Payload of up to this many bytes lies in the slot itself.
pub const IN_SLOT: u32 = 32;
/// A lone message of up to this many bytes starts the ring's data, where its target fetches it together with its slot.
pub const FETCHED_WHILE_IDLE: u32 = 256;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Send,
    Write,
    /// For these three the target writes its answer over the payload. An atomic's payload is its two operands.
    Read,
    FetchAdd,
    CompareSwap,
    AtomicWrite,
}

const KIND_BITS: u32 = 7;
const IMMEDIATE: u32 = 1 << 3;
const INVALIDATE: u32 = 1 << 4;
const SOLICITED: u32 = 1 << 5;
const HAS_DATA: u32 = 1 << 6;
const DROPPABLE: u32 = 1 << 7;

#[derive(Clone, Copy)]
pub struct Entry {
    pub kind: Kind,
    /// Of this fragment.
    pub length: u32,
    pub psn: Psn,
    pub extra: ImmOrInvalidate,
    pub solicited: bool,
    /// Nobody will take it back, so a target that cannot serve it drops it.
    pub is_droppable: bool,
    pub remote: Remote,
    /// An XRC request's shared receive queue, a datagram's Q_Key, or on RC an ACK for the other direction.
    pub selector: u32,
    /// Present unless the whole payload is in the slot.
    pub data: Option<Data>,
}

/// What a slot holds in place of payload.
#[derive(Clone, Copy, Default)]
pub struct Data {
    /// Where the payload starts in the ring's data.
    pub start: u32,
    /// Where the fragment lies in its request, and that request's length.
    pub offset: u32,
    pub total: u32,
    /// These three are for a datagram.
    pub qpn: Qpn,
    pub routing: CompletionFlags,
    pub service_level: u8,
}

impl Kind {
    #[inline(always)]
    pub fn is_answered(self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd | Self::CompareSwap)
    }
}

impl Entry {
    #[inline(always)]
    pub fn write(&self, slot: &Slot) {
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let (extra, has_extra) = match self.extra {
            ImmOrInvalidate::None => (0, 0),
            ImmOrInvalidate::Immediate(data) => (data, IMMEDIATE),
            ImmOrInvalidate::Invalidate(rkey) => (rkey.0, INVALIDATE),
        };
        let flags =
            flag(self.solicited, SOLICITED) | flag(self.data.is_some(), HAS_DATA) | flag(self.is_droppable, DROPPABLE);
        let header = self.psn.get() << 8 | flags | has_extra | self.kind as u32;
        let [to_length, to_header, to_extra, to_rkey, to_selector] = &slot.fields;
        to_length.store(self.length, Relaxed);
        to_header.store(header, Relaxed);
        to_extra.store(extra, Relaxed);
        to_rkey.store(self.remote.rkey.0, Relaxed);
        to_selector.store(self.selector, Relaxed);
        slot.address.store(self.remote.address, Relaxed);
        if let Some(Data { start, offset, total, qpn, routing, service_level }) = self.data {
            let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
            slot.payload[0].store(pair(start, offset), Relaxed);
            slot.payload[1].store(pair(total, qpn.get()), Relaxed);
            slot.payload[2].store(pair(routing.bits().into(), service_level.into()), Relaxed);
        }
    }

    /// Any bits give some entry, whose numbers the target checks before it uses them.
    #[inline(always)]
    pub fn read(slot: &Slot) -> Self {
        use Kind::*;
        let [length, header, extra, rkey, selector] = slot.fields.each_ref().map(|field| field.load(Relaxed));
        let data = || {
            let [(start, offset), (total, qpn), (routing, level)] =
                [0, 1, 2].map(|index| slot.payload[index].load(Relaxed)).map(|word| ((word >> 32) as u32, word as u32));
            let routing = CompletionFlags::from_bits_truncate(routing as u8);
            Data { start, offset, total, qpn: Qpn::new(qpn), routing, service_level: level as u8 }
        };
        Self {
            kind: [Send, Write, Read, FetchAdd, CompareSwap, AtomicWrite, Send, Send][(header & KIND_BITS) as usize],
            length,
            psn: Psn::new(header >> 8),
            extra: match header & (IMMEDIATE | INVALIDATE) {
                0 => ImmOrInvalidate::None,
                IMMEDIATE => ImmOrInvalidate::Immediate(extra),
                _ => ImmOrInvalidate::Invalidate(Rkey(extra)),
            },
            solicited: header & SOLICITED != 0,
            is_droppable: header & DROPPABLE != 0,
            remote: Remote { address: slot.address.load(Relaxed), rkey: Rkey(rkey) },
            selector,
            data: (header & HAS_DATA != 0).then(data),
        }
    }

    /// Where the fragment lies in its request, and that request's length.
    #[inline(always)]
    pub fn place(&self) -> (u32, u32) {
        self.data.map_or((0, self.length), |data| (data.offset, data.total))
    }
}

/// The bytes of a slot's payload, which lie in the ring's data if they have a `start`.
#[inline(always)]
pub fn payload<'a>(area: &'a RingArea, slot: &'a Slot, start: Option<u32>, length: u32) -> Option<Span<'a>> {
    match start {
        Some(start) => area.data.span(start as usize, length as usize),
        None => sys::view::<SharedBytes<{ IN_SLOT as usize }>>(&slot.payload, 0, 1)?[0].span(0, length as usize),
    }
}
