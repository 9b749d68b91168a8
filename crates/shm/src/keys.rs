//! The one check that every access to registered memory passes.

use sys::Extent;
use verbs::limits::MAX_MESSAGE;
use verbs::{Access, KeyFault, Sge};
use wire::{Qpn, Rkey};

use crate::key_record::LOCAL_BIT;
use crate::{Arena, KeyKind, MrEntry, key_slot};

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
        self.entry.access.intersects(Access::PAGED)
    }
}

impl Arena {
    #[inline(always)]
    fn entry(&self, key: u32, user: KeyUser) -> Result<(MrEntry, u32), KeyFault> {
        let (entry, version) = match self.published.keys[key_slot(key)].read() {
            Some((entry, version)) if entry.rkey.0 == key & !LOCAL_BIT => (entry, version),
            _ => return Err(KeyFault::Unknown),
        };
        match (user.responder, key & LOCAL_BIT != 0, entry.kind) {
            (None, true, KeyKind::Region | KeyKind::Null) | (Some(_), false, KeyKind::Region | KeyKind::Window) => {}
            (None, false, _) => return Err(KeyFault::IsRkey),
            (Some(_), true, _) => return Err(KeyFault::IsLkey),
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
            entry.access |= self.published.keys[entry.region_slot()].access() & (Access::PAGED | Access::LOST_PAGES);
        }
        if !entry.access.contains(needs) {
            return Err(KeyFault::Access(needs - entry.access));
        }
        let size = entry.memory.length;
        let offset = match entry.kind {
            KeyKind::Null if needs.is_empty() => u64::from(MAX_MESSAGE),
            KeyKind::Null => 0,
            _ => address.wrapping_sub(entry.start),
        };
        if offset > size || length > size - offset {
            return Err(KeyFault::Range { address, length, start: entry.start, size });
        }
        Ok(Resolved { extent: Extent { address: entry.memory.address.wrapping_add(offset), length }, entry, version })
    }

    /// As [`Self::resolve`], for a scatter entry that lies in an ordinary region. It does not say why one does not.
    #[inline(always)]
    pub fn plain(&self, sge: &Sge, domain: u32, write: bool) -> Option<Extent> {
        self.published.keys[key_slot(sge.lkey.0)].plain(sge, domain, write)
    }

    /// Whether it is the key of a region that has no bytes of its own.
    pub fn is_null(&self, key: wire::Lkey) -> bool {
        self.published.keys[key_slot(key.0)].read().is_some_and(|(entry, _)| entry.kind == KeyKind::Null)
    }

    /// Whether it is the lkey or the rkey of a region or window here.
    pub fn has_key(&self, key: u32) -> bool {
        self.published.keys[key_slot(key)].read().is_some_and(|(entry, _)| entry.rkey.0 == key & !LOCAL_BIT)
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
