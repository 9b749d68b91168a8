//! Multicast groups. Each process lists its own attachments; the fabric's board says which processes have any.

use std::collections::HashSet;
use std::sync::Arc;

use sys::Unpoisoned;
use wire::{Gid, Qpn};

use super::Links;
use crate::error::{Error, Result};
use crate::process::{Peer, Process};

impl Links {
    /// Attaching twice is the same as attaching once.
    pub fn attach(&self, group: Gid, qpn: Qpn) -> Result<()> {
        let (endpoint, arena) = (self.roce.locked(), &self.process.arena);
        if arena.members(group).all(|member| member != qpn) {
            let (settings, limits) = (&self.process.settings, &self.process.settings.limits);
            settings.require(limits.groups != 0, "multicast")?;
            let full = |what, most| settings.blame_card(Error::Exhausted { what, most });
            let others = HashSet::<_>::from_iter(arena.attachments().map(|(its, _)| its).filter(|&its| its != group));
            if others.len() >= limits.groups {
                return Err(full("multicast groups", limits.groups));
            } else if arena.members(group).count() >= limits.group_members {
                return Err(full("queue pairs in one multicast group", limits.group_members));
            } else if arena.attachments().count() >= limits.attachments || arena.attach(group, qpn).is_none() {
                return Err(full("multicast attachments", limits.attachments));
            }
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
