//! The numbers of processes on a fabric, and the queue-pair numbers that derive from them.

use serde::{Deserialize, Serialize};
use verbs::limits::{MAX_QP, QP_SLOT_BITS};
use wire::Qpn;

const NUMBER_BITS: u32 = 24 - QP_SLOT_BITS;
/// One more than the highest process number. The first and last stay unused: their queue-pair numbers are special.
pub const MAX_PROCESSES: usize = 1 << NUMBER_BITS;

/// A process's number on its fabric, with a random tag that tells it from others that had the number. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId(u32);

impl ProcessId {
    pub const BITS: u32 = 22;
    const MASK: u32 = (1 << Self::BITS) - 1;

    pub fn new(number: u32, tag: u32) -> Self {
        Self::from_bits(tag << NUMBER_BITS | number)
    }

    #[inline]
    pub fn from_bits(bits: u32) -> Self {
        Self(bits & Self::MASK)
    }

    #[inline]
    pub fn bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub fn number(self) -> usize {
        self.0 as usize % MAX_PROCESSES
    }
}

/// The number of a process's queue pair or shared receive queue.
pub fn number_of(process: usize, slot: usize) -> Qpn {
    Qpn::new((process << QP_SLOT_BITS | slot) as u32)
}

#[inline(always)]
pub fn process_of(number: Qpn) -> usize {
    (number.get() >> QP_SLOT_BITS) as usize
}

#[inline(always)]
pub fn slot_of(number: Qpn) -> usize {
    number.get() as usize % MAX_QP
}
