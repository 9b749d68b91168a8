//! The part of the fabric's shared memory that says which node each process is on, and counts the traffic on each
//! cable.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use super::PortAddress;
use super::topology::{LID_LIMIT, parent};
use crate::MAX_PROCESSES;

/// The local and transport headers and the invariant CRC.
const WORDS_PER_PACKET: u64 = (8 + 12 + 4) / 4;

sys::shared_structs! {
    pub struct Traffic {
        /// Written by the agent. An entry outlasts its process, whose last messages may be unpolled.
        addresses: [AtomicPortAddress; MAX_PROCESSES],
        /// By the LID at the end further from the root. Initiators add; a death loses at most one request's count.
        cables: [Cable; LID_LIMIT],
    }

    struct AtomicPortAddress {
        guid: AtomicU64,
        lid: AtomicU16,
    }

    struct Cable {
        up: Flow,
        down: Flow,
    }

    /// Each direction has its own cache line, so that two communicating processes never write the same one.
    #[repr(align(64))]
    struct Flow {
        words: AtomicU64,
        packets: AtomicU64,
    }
}

impl Traffic {
    /// `None` for a process on another kind of link.
    pub fn address_of(&self, process: usize) -> Option<PortAddress> {
        let place = self.addresses.get(process)?;
        Some(PortAddress { lid: place.lid.load(Relaxed), guid: place.guid.load(Relaxed) })
            .filter(|found| found.lid != 0)
    }

    pub(crate) fn set_address(&self, process: usize, port_address: PortAddress) {
        self.addresses[process].guid.store(port_address.guid, Relaxed);
        self.addresses[process].lid.store(port_address.lid, Relaxed);
    }

    /// Counts a message on each cable between two adapters. One that stays in its adapter crosses none.
    pub fn count(&self, from: u16, to: u16, bytes: u64, packets: u32) {
        let words = bytes.div_ceil(4) + u64::from(packets) * WORDS_PER_PACKET;
        let mut ends = [from, to];
        while ends[0] != ends[1] {
            // Walk both ends up the tree until they meet, always moving the one further from the root.
            let depth = |lid| std::iter::successors(parent(lid), |end| parent(end.lid)).count();
            let side = usize::from(depth(ends[1]) > depth(ends[0]));
            let (Some(cable), Some(above)) = (self.cables.get(usize::from(ends[side])), parent(ends[side])) else {
                return;
            };
            let flow = [&cable.up, &cable.down][side];
            flow.words.fetch_add(words, Relaxed);
            flow.packets.fetch_add(packets.into(), Relaxed);
            ends[side] = above.lid;
        }
    }

    /// Words sent, words received, packets sent and packets received, on a node's way to the root.
    pub fn of(&self, lid: u16) -> [u64; 4] {
        let Cable { up, down } = &self.cables[usize::from(lid)];
        [&up.words, &down.words, &up.packets, &down.packets].map(|counter| counter.load(Relaxed))
    }
}
