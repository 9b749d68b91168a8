//! The subnet's part of shared memory: where each process is, when routes have changed, and what processes have sent on them.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

use shm::MAX_PROCESSES;
use verbs::limits::MAX_PORTS;

use super::port::PortAddress;

/// How many routes of one process are counted.
pub const MAX_FLOWS: usize = 4096;
/// The local and transport headers and the invariant CRC.
const WORDS_PER_PACKET: u64 = (8 + 12 + 4) / 4;

sys::shared_structs! {
    /// Written by the agent. A reader may see an address midway through a change of LID.
    pub struct SharedSubnet {
        /// Moves on after any change to a port or a table.
        generation: AtomicU64,
        /// An entry outlasts its process, whose last messages may be unpolled.
        addresses: [[AtomicPortAddress; MAX_PORTS]; MAX_PROCESSES],
    }

    struct AtomicPortAddress {
        guid: AtomicU64,
        prefix: AtomicU64,
        lid: AtomicU16,
        lmc: AtomicU8,
    }

    /// The words and packets of one route, out and then back. The process adds, and the agent reads. A death loses at most one
    /// request's count.
    pub struct Flow {
        counts: [[AtomicU64; 2]; 2],
    }
}

impl SharedSubnet {
    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub fn advance(&self) {
        self.generation.fetch_add(1, SeqCst);
    }

    /// `None` for a port that the process has not, or that is on another kind of link.
    pub fn address_of(&self, process: usize, port: u8) -> Option<PortAddress> {
        let AtomicPortAddress { guid, prefix, lid, lmc } =
            self.addresses.get(process)?.get(usize::from(port).checked_sub(1)?)?;
        let (guid, prefix, lid, lmc) = (guid.load(Relaxed), prefix.load(Relaxed), lid.load(Relaxed), lmc.load(Relaxed));
        (guid != 0).then_some(PortAddress { lid, lmc, prefix, guid })
    }

    pub(crate) fn set_addresses(&self, process: usize, mut addresses: impl Iterator<Item = PortAddress>) {
        for place in &self.addresses[process] {
            let PortAddress { lid, lmc, prefix, guid } = addresses.next().unwrap_or_default();
            place.guid.store(guid, Relaxed);
            place.prefix.store(prefix, Relaxed);
            place.lid.store(lid, Relaxed);
            place.lmc.store(lmc, Relaxed);
        }
    }
}

impl Flow {
    #[inline]
    pub fn count(&self, direction: sys::Direction, bytes: u64, packets: u32) {
        let counts = &self.counts[usize::from(direction == sys::Direction::FromPeer)];
        counts[0].fetch_add(bytes.div_ceil(4) + u64::from(packets) * WORDS_PER_PACKET, Relaxed);
        counts[1].fetch_add(packets.into(), Relaxed);
    }

    pub(super) fn read(&self) -> [[u64; 2]; 2] {
        self.counts.each_ref().map(|counts| counts.each_ref().map(|count| count.load(Relaxed)))
    }
}
