//! Multicast groups. Each process lists its own attachments; the fabric's board says which processes have any.

use std::sync::Arc;

use sys::Unpoisoned;
use verbs::limits::MAX_ATTACHMENTS;
use wire::{Gid, Qpn};

use super::Links;
use crate::error::{Error, Result};
use crate::process::{Peer, Process};

impl Links {
    /// Attaching twice is the same as attaching once.
    pub fn attach(&self, group: Gid, qpn: Qpn) -> Result<()> {
        let (endpoint, arena) = (self.roce.locked(), &self.process.arena);
        if arena.members(group).all(|member| member != qpn) {
            arena
                .attach(group, qpn)
                .ok_or(Error::Exhausted { what: "multicast attachments", most: MAX_ATTACHMENTS })?;
            self.announce_attachments();
            endpoint.iter().for_each(|endpoint| endpoint.set_membership(group, true));
        }
        Ok(())
    }

    pub fn detach(&self, group: Gid, qpn: Qpn) -> Result<()> {
        let (endpoint, arena) = (self.roce.locked(), &self.process.arena);
        arena.detach(group, qpn).ok_or(Error::NotAttached(group))?;
        if arena.members(group).next().is_none() {
            endpoint.iter().for_each(|endpoint| endpoint.set_membership(group, false));
        }
        Ok(())
    }

    /// Lists this process on the present board, if it is in any group.
    pub fn announce_attachments(&self) {
        if self.process.arena.attachments().next().is_some() {
            self.process.fabric_state().multicast.insert(self.process.id.number());
        }
    }
}

/// The processes that may have members of any group.
pub(super) fn listeners(process: &Process) -> Vec<Arc<Peer>> {
    process.fabric_state().multicast.iter().filter_map(|number| process.peer(number)).collect()
}
