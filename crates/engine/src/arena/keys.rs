//! The table of memory keys, and the one check that every access to registered memory passes.
//!
//! An rkey is random but for its top two bits, so one tells nothing about another. Bits 8 to 26 pick its record; the low
//! byte is the tag that changes when a window is bound. The lkey is the rkey with bit 30 set.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*, fence};

use sys::Extent;
use wire::{Lkey, Qpn, Rkey};

use super::Arena;
use crate::limits::MAX_MESSAGE;
use crate::{Access, KeyFault, Sge};

pub const KEY_SLOTS: usize = 1 << 19;
const LOCAL_BIT: u32 = 1 << 30;

#[inline(always)]
pub fn key_slot(key: u32) -> usize {
    (key >> 8) as usize % KEY_SLOTS
}

pub fn lkey_of(rkey: Rkey) -> Lkey {
    Lkey(rkey.0 | LOCAL_BIT)
}

pub fn rkey_of(lkey: Lkey) -> Rkey {
    Rkey(lkey.0 & !LOCAL_BIT)
}

/// Never in slot zero, so that no key is zero whatever its tag.
pub fn random_rkey(random: u32) -> Option<Rkey> {
    (key_slot(random) != 0).then_some(Rkey(random % LOCAL_BIT))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    Region,
    /// Reads as zeroes and swallows writes, at any address. `Grant::memory` is a sink followed by as many zeroes.
    Null,
    /// Of type 1.
    Window,
    /// Of type 2: it serves one queue pair, and can be invalidated.
    QpWindow(Qpn),
}

/// What a key allows.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub rkey: Rkey,
    pub kind: KeyKind,
    pub domain: u32,
    pub access: Access,
    /// The address by which requests name the first byte.
    pub start: u64,
    pub memory: Extent,
    /// The heap offset of a description of the file behind the memory, or zero.
    pub backing: u32,
}

sys::shared_structs! {
    /// `version` is odd while the owner writes; a reader that sees it change finds no key.
    #[repr(align(64))]
    pub struct KeyRecord {
        version: AtomicU32,
        rkey: AtomicU32,
        kind: AtomicU32,
        domain: AtomicU32,
        access: AtomicU32,
        backing: AtomicU32,
        /// For an ordinary region, its lkey above its domain: first if it may be read, then if it may be written. Else zero.
        plain: [AtomicU64; 2],
        start: AtomicU64,
        address: AtomicU64,
        length: AtomicU64,
    }
}

/// Never zero, as no domain is.
#[inline(always)]
fn plain_word(lkey: Lkey, domain: u32) -> u64 {
    u64::from(lkey.0) << 32 | u64::from(domain)
}

impl KeyRecord {
    pub fn publish(&self, grant: &Grant) {
        self.withdraw();
        self.rkey.store(grant.rkey.0, Relaxed);
        let kind = match grant.kind {
            KeyKind::Region => 0,
            KeyKind::Null => 1,
            KeyKind::Window => 2,
            KeyKind::QpWindow(qpn) => qpn.get(),
        };
        self.kind.store(kind, Relaxed);
        self.domain.store(grant.domain, Relaxed);
        self.access.store(grant.access.bits(), Relaxed);
        self.backing.store(grant.backing, Relaxed);
        self.start.store(grant.start, Relaxed);
        self.address.store(grant.memory.address, Relaxed);
        self.length.store(grant.memory.length, Relaxed);
        self.version.fetch_add(1, SeqCst);
        if grant.kind == KeyKind::Region && !grant.access.intersects(Access::PAGED) {
            let ways = 1 + usize::from(grant.access.contains(Access::LOCAL_WRITE));
            self.plain[..ways]
                .iter()
                .for_each(|word| word.store(plain_word(lkey_of(grant.rkey), grant.domain), SeqCst));
        }
    }

    pub fn withdraw(&self) {
        self.plain.iter().for_each(|word| word.store(0, SeqCst));
        self.version.fetch_or(1, SeqCst);
    }

    #[inline(always)]
    pub fn is_at(&self, version: u32) -> bool {
        self.version.load(SeqCst) == version
    }

    #[inline(always)]
    fn read(&self) -> Option<(Grant, u32)> {
        let version = self.version.load(SeqCst);
        let grant = Grant {
            rkey: Rkey(self.rkey.load(Relaxed)),
            kind: match self.kind.load(Relaxed) {
                0 => KeyKind::Region,
                1 => KeyKind::Null,
                2 => KeyKind::Window,
                qpn => KeyKind::QpWindow(Qpn::new(qpn)),
            },
            domain: self.domain.load(Relaxed),
            access: Access::from_bits_retain(self.access.load(Relaxed)),
            start: self.start.load(Relaxed),
            memory: Extent { address: self.address.load(Relaxed), length: self.length.load(Relaxed) },
            backing: self.backing.load(Relaxed),
        };
        fence(Acquire);
        (version & 1 == 0 && version != 0 && self.version.load(Relaxed) == version).then_some((grant, version))
    }
}

/// Who presents a key.
#[derive(Clone, Copy)]
pub struct Claimant {
    pub domain: u32,
    /// The responder, for an rkey. `None` for an lkey.
    pub responder: Option<Qpn>,
}

/// A range that a key opens.
#[derive(Clone, Copy, Debug)]
pub struct Resolved {
    pub extent: Extent,
    pub grant: Grant,
    /// Changes whenever the key's record does.
    pub version: u32,
}

impl Resolved {
    /// Pages may come and go, so only the kernel may touch them.
    #[inline(always)]
    pub fn is_on_demand(&self) -> bool {
        self.grant.access.intersects(Access::PAGED)
    }
}

impl Arena {
    #[inline(always)]
    fn grant(&self, key: u32, claimant: Claimant) -> Result<(Grant, u32), KeyFault> {
        let (grant, version) = match self.published.keys[key_slot(key)].read() {
            Some((grant, version)) if grant.rkey.0 == key & !LOCAL_BIT => (grant, version),
            _ => return Err(KeyFault::Unknown),
        };
        match (claimant.responder, key & LOCAL_BIT != 0, grant.kind) {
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
        if grant.domain != claimant.domain {
            return Err(KeyFault::Domain { key: grant.domain, queue: claimant.domain });
        }
        Ok((grant, version))
    }

    /// Turns a range as a request names it into addresses of this arena's process.
    #[inline(always)]
    pub fn resolve(
        &self,
        key: u32,
        claimant: Claimant,
        address: u64,
        length: u64,
        needs: Access,
    ) -> Result<Resolved, KeyFault> {
        let (grant, version) = self.grant(key, claimant)?;
        if !grant.access.contains(needs) {
            return Err(KeyFault::Access(needs - grant.access));
        }
        let size = grant.memory.length;
        let offset = match grant.kind {
            KeyKind::Null if needs.is_empty() => u64::from(MAX_MESSAGE),
            KeyKind::Null => 0,
            _ => address.wrapping_sub(grant.start),
        };
        if offset > size || length > size - offset {
            return Err(KeyFault::Range { address, length, start: grant.start, size });
        }
        Ok(Resolved { extent: Extent { address: grant.memory.address.wrapping_add(offset), length }, grant, version })
    }

    /// As [`Self::resolve`], for a scatter entry that lies in an ordinary region. It does not say why one does not.
    #[inline(always)]
    pub fn plain(&self, sge: &Sge, domain: u32, write: bool) -> Option<Extent> {
        let record = &self.published.keys[key_slot(sge.lkey.0)];
        let (word, expected) = (&record.plain[usize::from(write)], plain_word(sge.lkey, domain));
        if word.load(SeqCst) != expected {
            return None;
        }
        let (offset, length) = (sge.address.wrapping_sub(record.start.load(Acquire)), u64::from(sge.length));
        let (room, address) =
            (record.length.load(Acquire).checked_sub(offset)?, record.address.load(Acquire).wrapping_add(offset));
        if length <= room && sge.length <= MAX_MESSAGE && word.load(Relaxed) == expected {
            Some(Extent { address, length })
        } else {
            None
        }
    }

    /// Checks that a queue pair may invalidate a key.
    pub fn check_invalidate(&self, rkey: Rkey, domain: u32, qpn: Qpn) -> Result<(), KeyFault> {
        match self.grant(rkey.0, Claimant { domain, responder: Some(qpn) })?.0.kind {
            KeyKind::QpWindow(_) => Ok(()),
            _ => Err(KeyFault::NotInvalidatable),
        }
    }

    pub fn invalidate(&self, rkey: Rkey) {
        self.live.revoked.insert(key_slot(rkey.0));
    }
}
