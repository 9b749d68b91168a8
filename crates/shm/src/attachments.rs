//! The multicast groups that a process's queue pairs are attached to. Only the owner writes, under a lock of its own.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use wire::{Gid, Qpn};

use crate::Arena;

sys::shared_structs! {
    /// `qpn` is written last, and is zero in a free record.
    pub struct Attachment {
        group: [AtomicU64; 2],
        qpn: AtomicU32,
    }
}

impl Attachment {
    fn read(&self) -> Option<(Gid, Qpn)> {
        let qpn = self.qpn.load(Acquire);
        let [low, high] = self.group.each_ref().map(|word| u128::from(word.load(Acquire)));
        (qpn != 0 && self.qpn.load(Acquire) == qpn).then(|| (Gid((high << 64 | low).to_ne_bytes()), Qpn::new(qpn)))
    }
}

impl Arena {
    fn used_attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.published.attachments.iter().take(self.published.attachments_used.load(Acquire) as usize)
    }

    pub fn attachments(&self) -> impl Iterator<Item = (Gid, Qpn)> {
        self.used_attachments().filter_map(Attachment::read)
    }

    /// This process's queue pairs in a group.
    pub fn members(&self, group: Gid) -> impl Iterator<Item = Qpn> {
        self.attachments().filter(move |&(its, _)| its == group).map(|(_, qpn)| qpn)
    }

    /// `None` if the table is full.
    pub fn attach(&self, group: Gid, qpn: Qpn) -> Option<()> {
        let (all, bits) = (&self.published.attachments, u128::from_ne_bytes(group.0));
        let index = all.iter().position(|attachment| attachment.qpn.load(Relaxed) == 0)?;
        all[index].group.iter().zip([bits as u64, (bits >> 64) as u64]).for_each(|(to, from)| to.store(from, Release));
        all[index].qpn.store(qpn.get(), Release);
        self.published.attachments_used.fetch_max(index as u32 + 1, Release);
        Some(())
    }

    /// `None` if it was not attached.
    pub fn detach(&self, group: Gid, qpn: Qpn) -> Option<()> {
        self.used_attachments().find(|its| its.read() == Some((group, qpn))).map(|its| its.qpn.store(0, Release))
    }
}
