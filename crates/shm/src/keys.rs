//! The one check that every access to registered memory passes.

use std::sync::atomic::Ordering::*;

use sys::Extent;
use verbs::limits::MAX_MESSAGE;
use verbs::{Access, KeyFault};
use wire::{Qpn, Rkey};

use crate::key_record::LOCAL_BIT;
use crate::{Arena, KEY_SLOTS, KeyKind, KeyRecord, MrEntry, key_slot, lkey_of};

/// The first record and the size of each tier of the table. A key's record lies in the first tier that had its place free,
/// and the last has a place for every slot. Keys are random, so one table would spread a few of them over 32 MiB.
const TIERS: [(usize, usize); 3] = [(0, 1 << 10), (1 << 10, 1 << 14), ((1 << 10) + (1 << 14), KEY_SLOTS)];
pub(crate) const KEY_RECORDS: usize = TIERS[2].0 + TIERS[2].1;

/// Who presents a key.
#[derive(Clone, Copy)]
pub struct KeyUser {
    pub domain: u32,
    /// The responder, for an rkey. `None` for an lkey.
    pub responder: Option<Qpn>,
}

/// A range that a key opens.
#[derive(Clone, Copy, Debug)]
pub struct Resolved {
    pub extent: Extent,
    pub entry: MrEntry,
    /// Changes whenever the key's record does.
    pub version: u32,
}

impl Resolved {
    /// Pages may come and go, so only the kernel may touch them.
    #[inline(always)]
    pub fn is_on_demand(&self) -> bool {
        self.entry.access.intersects(Access::MAY_FAULT)
    }
}

impl Arena {
    /// The record of the key that has this slot.
    #[inline(always)]
    pub fn key_record(&self, slot: usize) -> Result<&KeyRecord, KeyFault> {
        match self.keys.get(slot % TIERS[0].1) {
            Some(record) if record.slot.load(SeqCst) as usize == slot => Ok(record),
            Some(_) => self.key_record_in_later_tier(slot),
            None => Err(KeyFault::OutOfReach),
        }
    }

    #[inline(never)]
    fn key_record_in_later_tier(&self, slot: usize) -> Result<&KeyRecord, KeyFault> {
        for (first, size) in TIERS.into_iter().take(self.published.key_tiers.load(SeqCst) as usize).skip(1) {
            let record = self.keys.get(first + slot % size).ok_or(KeyFault::OutOfReach)?;
            if record.slot.load(SeqCst) as usize == slot {
                return Ok(record);
            }
        }
        Err(KeyFault::Unknown)
    }

    /// Whether a key with this slot would be found at the first look.
    pub fn has_first_tier_free(&self, slot: usize) -> bool {
        self.keys.get(slot % TIERS[0].1).is_some_and(|record| record.slot.load(Relaxed) == 0)
    }

    /// Gives a slot that no key has a record. Only the owner calls it, under a lock. `None` if it cannot be mapped.
    pub fn add_key_record(&self, slot: usize) -> Option<()> {
        for (tier, (first, size)) in (1..).zip(TIERS) {
            let record = self.keys.get(first + slot % size)?;
            if record.slot.load(Relaxed) == 0 {
                self.published.key_tiers.fetch_max(tier, SeqCst);
                record.slot.store(slot as u32, SeqCst);
                return Some(());
            }
        }
        None
    }

    /// The key has been withdrawn.
    pub fn remove_key_record(&self, slot: usize) {
        self.key_record(slot).into_iter().for_each(|record| record.slot.store(0, SeqCst));
    }

    #[inline(always)]
    fn entry(&self, key: u32, user: KeyUser) -> Result<(MrEntry, u32), KeyFault> {
        let (entry, version) = match self.key_record(key_slot(key))?.read() {
            Some((entry, version)) if entry.rkey.0 == key & !LOCAL_BIT => (entry, version),
            _ => return Err(KeyFault::Unknown),
        };
        let is_right = key == if user.responder.is_some() { entry.rkey.0 } else { lkey_of(entry.rkey).0 };
        match (user.responder, is_right, entry.kind) {
            (_, true, KeyKind::Region | KeyKind::Null) | (Some(_), true, KeyKind::Window) => {}
            (None, ..) if key == entry.rkey.0 => return Err(KeyFault::IsRkey),
            (Some(_), false, _) if key == lkey_of(entry.rkey).0 => return Err(KeyFault::IsLkey),
            (_, false, _) => return Err(KeyFault::Unknown),
            (Some(_), _, KeyKind::QpWindow(_)) if self.live.revoked.contains(key_slot(key)) => {
                return Err(KeyFault::Invalidated);
            }
            (Some(responder), _, KeyKind::QpWindow(qpn)) if responder != qpn => return Err(KeyFault::OtherQp(qpn)),
            (Some(_), _, KeyKind::QpWindow(_)) => {}
            _ => return Err(KeyFault::Unknown),
        }
        if entry.domain != user.domain {
            return Err(KeyFault::Domain { key: entry.domain, queue: user.domain });
        }
        Ok((entry, version))
    }

    /// Turns a range as a request names it into addresses of this arena's process.
    #[inline(always)]
    pub fn resolve(
        &self,
        key: u32,
        user: KeyUser,
        address: u64,
        length: u64,
        needs: Access,
    ) -> Result<Resolved, KeyFault> {
        let (mut entry, version) = self.entry(key, user)?;
        if entry.is_window() {
            entry.access |= self.key_record(entry.region_slot())?.access() & Access::KIND;
        }
        if !entry.access.contains(needs) {
            return Err(KeyFault::Access(needs - entry.access));
        }
        let size = entry.memory.length;
        let offset = match entry.kind {
            KeyKind::Null if (needs - Access::REMOTE_READ).is_empty() => u64::from(MAX_MESSAGE),
            KeyKind::Null => 0,
            _ => address.wrapping_sub(entry.start),
        };
        if offset > size || length > size - offset {
            return Err(KeyFault::Range { address, length, start: entry.start, size });
        }
        Ok(Resolved { extent: Extent { address: entry.memory.address.wrapping_add(offset), length }, entry, version })
    }

    fn published_key(&self, key: u32) -> Option<MrEntry> {
        Some(self.key_record(key_slot(key)).ok()?.read()?.0)
    }

    /// Whether it is the key of a region that has no bytes of its own.
    pub fn is_null(&self, key: wire::Lkey) -> bool {
        self.published_key(key.0).is_some_and(|entry| entry.kind == KeyKind::Null)
    }

    /// Whether it is the lkey or the rkey of a region or window here.
    pub fn has_key(&self, key: u32) -> bool {
        self.published_key(key).is_some_and(|entry| entry.rkey.0 == key & !LOCAL_BIT)
    }

    /// Checks that a queue pair may invalidate a key.
    pub fn check_invalidate(&self, rkey: Rkey, domain: u32, qpn: Qpn) -> Result<(), KeyFault> {
        match self.entry(rkey.0, KeyUser { domain, responder: Some(qpn) })?.0.kind {
            KeyKind::QpWindow(_) => Ok(()),
            _ => Err(KeyFault::NotInvalidatable),
        }
    }

    pub fn invalidate(&self, rkey: Rkey) {
        self.live.revoked.insert(key_slot(rkey.0));
    }
}
