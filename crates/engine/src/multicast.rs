//! Multicast groups on this host. Each process lists its own attachments; the fabric's board says which processes have any.

use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use agent::Board;
use sys::{Lock, Segment};
use wire::{Gid, Qpn};

use crate::arena::{Arena, Attachment};
use crate::device::Device;
use crate::limits::MAX_ATTACHMENTS;
use crate::peer::Peer;
use crate::{Error, Result};

/// The lock also orders changes to this process's attachments.
pub struct Groups(Lock<Arc<Segment<Board>>>);

fn words(group: Gid) -> [u64; 2] {
    let bits = u128::from_ne_bytes(group.0);
    [bits as u64, (bits >> 64) as u64]
}

impl Attachment {
    fn member_of(&self, group: Gid) -> Option<Qpn> {
        let qpn = self.qpn.load(Acquire);
        (qpn != 0
            && self.group.each_ref().map(|word| word.load(Acquire)) == words(group)
            && self.qpn.load(Acquire) == qpn)
            .then(|| Qpn::new(qpn))
    }
}

impl Arena {
    fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.published.attachments.iter().take(self.published.attachments_used.load(Acquire) as usize)
    }

    /// The groups that this process is in, once for each queue pair.
    pub fn groups(&self) -> impl Iterator<Item = Gid> {
        self.attachments().filter(|attachment| attachment.qpn.load(Acquire) != 0).map(|attachment| {
            let [low, high] = attachment.group.each_ref().map(|word| u128::from(word.load(Acquire)));
            Gid((high << 64 | low).to_ne_bytes())
        })
    }

    /// This process's queue pairs in a group.
    pub fn members(&self, group: Gid) -> impl Iterator<Item = Qpn> {
        self.attachments().filter_map(move |attachment| attachment.member_of(group))
    }
}

impl Groups {
    pub fn new(board: Arc<Segment<Board>>) -> Self {
        Self(Lock::new(board))
    }

    pub fn move_to(&self, device: &Device, board: Arc<Segment<Board>>) {
        let mut current = self.0.lock();
        if device.arena().attachments().next().is_some() {
            board.multicast.insert(device.id.number());
        }
        *current = board;
    }

    /// Attaching twice is the same as attaching once.
    pub fn attach(&self, device: &Device, group: Gid, qpn: Qpn) -> Result<()> {
        let (board, published) = (self.0.lock(), &device.arena().published);
        if device.arena().members(group).all(|member| member != qpn) {
            let free = published.attachments.iter().position(|attachment| attachment.qpn.load(Relaxed) == 0);
            let index = free.ok_or(Error::Exhausted { what: "multicast attachments", most: MAX_ATTACHMENTS })?;
            published.attachments[index].group.iter().zip(words(group)).for_each(|(to, from)| to.store(from, Release));
            published.attachments[index].qpn.store(qpn.get(), Release);
            published.attachments_used.fetch_max(index as u32 + 1, Release);
            board.multicast.insert(device.id.number());
            device.wire.get().iter().for_each(|endpoint| endpoint.set_membership(group, true));
        }
        Ok(())
    }

    pub fn detach(&self, device: &Device, group: Gid, qpn: Qpn) -> Result<()> {
        let _ordered = self.0.lock();
        let found = device.arena().attachments().find(|attachment| attachment.member_of(group) == Some(qpn));
        found.ok_or(Error::NotAttached(group))?.qpn.store(0, Release);
        if let Some(endpoint) = device.wire.get().filter(|_| device.arena().members(group).next().is_none()) {
            endpoint.set_membership(group, false);
        }
        Ok(())
    }

    pub fn attachments_of<'a>(&self, device: &'a Device, qpn: Qpn) -> impl Iterator<Item = &'a Attachment> + use<'a> {
        device.arena().attachments().filter(move |attachment| attachment.qpn.load(Relaxed) == qpn.get())
    }

    /// The processes that may have members of any group.
    pub fn listeners(&self, device: &Device) -> Vec<Arc<Peer>> {
        let board = self.0.lock().clone();
        board.multicast.iter().filter_map(|number| device.peer(number)).collect()
    }
}
