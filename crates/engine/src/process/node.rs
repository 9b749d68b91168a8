//! This process's adapter on an InfiniBand subnet: its LID, and the count of its traffic.

use std::sync::atomic::Ordering::Relaxed;

use agent::Client;
use agent::subnet::{NodeName, PortAddress};
use shm::{Arena, process_of};
use sys::Direction;
use verbs::{Completion, CompletionFlags};

use super::{Peer, Process};
use crate::error::Result;

#[derive(Clone, Copy)]
pub struct Node {
    pub address: PortAddress,
}

impl Node {
    pub(super) fn attach(agent: &Client, name: &NodeName, arena: &Arena) -> Result<Self> {
        let address = PortAddress { lid: agent.attach(name)?, guid: name.guid() };
        arena.published.guid.store(address.guid, Relaxed);
        arena.published.lid.store(address.lid.into(), Relaxed);
        Ok(Self { address })
    }
}

impl Process {
    pub fn traffic_of(&self, node: Node) -> [u64; 4] {
        self.fabric_state.lock().traffic.of(node.address.lid)
    }

    #[inline(never)]
    fn lid_of(&self, process: usize) -> u16 {
        self.fabric_state.lock().traffic.address_of(process).map_or(0, |address| address.lid)
    }

    /// Gives a receive's completion the source LID and the flags that it has on a subnet.
    #[inline(always)]
    pub fn set_origin(&self, completion: &mut Completion) {
        if self.node.is_none() {
            return;
        }
        completion.source_lid = self.lid_of(process_of(completion.source));
        if completion.flags.contains(CompletionFlags::BY_LID) {
            completion.flags -= CompletionFlags::BY_LID | CompletionFlags::GRH;
        }
    }

    /// Adds messages that have arrived to the subnet's performance counters.
    #[inline(always)]
    pub fn count(&self, peer: &Peer, direction: Direction, bytes: u64, packets: u32) {
        if let Some(node) = &self.node {
            let (own, other) = (node.address.lid, peer.arena.published.lid.load(Relaxed) as u16);
            let (from, to) = if direction == Direction::ToPeer { (own, other) } else { (other, own) };
            self.fabric_state.lock().traffic.count(from, to, bytes, packets);
        }
    }
}
