//! The published record of one memory key, and how keys name their records.
//!
//! An rkey is random but for its top three bits, so one tells nothing about another. Bits 8 to 26 are its slot, which no
//! other key has; the low byte is the tag that changes when a window is bound. As on cards, a region's lkey is the same
//! number. Only an rkey with bit 29 set, as `--check` draws them, has an lkey of its own: that has bit 30 set too.

use std::sync::atomic::Ordering::*;

use sys::Extent;
use verbs::Access;
use wire::{Lkey, Qpn, Rkey};

use crate::sync::{AtomicU32, AtomicU64, fence, shared_structs};

pub const KEY_SLOTS: usize = 1 << 19;
const APART_BIT: u32 = 1 << 29;
pub(crate) const LOCAL_BIT: u32 = APART_BIT << 1;

#[inline(always)]
pub fn key_slot(key: u32) -> usize {
    (key >> 8) as usize % KEY_SLOTS
}

#[inline(always)]
pub fn lkey_of(rkey: Rkey) -> Lkey {
    Lkey(rkey.0 | (rkey.0 & APART_BIT) << 1)
}

pub fn rkey_of(lkey: Lkey) -> Rkey {
    Rkey(lkey.0 & !LOCAL_BIT)
}

/// Never in slot zero, so that no key is zero whatever its tag. One that `is_apart` differs from its lkey.
pub fn random_rkey(random: u32, is_apart: bool) -> Option<Rkey> {
    (key_slot(random) != 0).then_some(Rkey((random % APART_BIT) | if is_apart { APART_BIT } else { 0 }))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    Region,
    /// Reads as zeroes and swallows writes, at any address. `MrEntry::memory` is a sink followed by as many zeroes.
    Null,
    /// Of type 1.
    Window,
    /// Of type 2: it serves one queue pair, and can be invalidated.
    QpWindow(Qpn),
}

/// What a key allows.
#[derive(Clone, Copy, Debug)]
pub struct MrEntry {
    pub rkey: Rkey,
    pub kind: KeyKind,
    pub domain: u32,
    pub access: Access,
    /// The address by which requests name the first byte.
    pub start: u64,
    pub memory: Extent,
    /// The heap offset of a description of the file behind the memory, or zero. For a window, its region's slot.
    pub backing: u32,
}

shared_structs! {
    /// A seqlock, which only the owner writes. `version` is odd meanwhile, and stays so if the owner dies. A reader that
    /// sees it odd or changing finds no key.
    #[repr(align(64))]
    pub struct KeyRecord {
        version: AtomicU32,
        rkey: AtomicU32,
        kind: AtomicU32,
        domain: AtomicU32,
        access: AtomicU32,
        backing: AtomicU32,
        /// The slot of the key that has the record, even while that is withdrawn. Zero while it is free.
        pub(crate) slot: AtomicU32,
        start: AtomicU64,
        address: AtomicU64,
        length: AtomicU64,
    }
}

impl MrEntry {
    #[inline(always)]
    pub fn is_window(&self) -> bool {
        matches!(self.kind, KeyKind::Window | KeyKind::QpWindow(_))
    }

    /// The slot of the region whose memory it opens.
    pub fn region_slot(&self) -> usize {
        if self.is_window() { self.backing as usize % KEY_SLOTS } else { key_slot(self.rkey.0) }
    }
}

impl KeyRecord {
    pub fn publish(&self, entry: &MrEntry) {
        self.withdraw();
        // A reader that sees any of the new fields must then see that the old key is withdrawn.
        fence(Release);
        self.rkey.store(entry.rkey.0, Relaxed);
        let kind = match entry.kind {
            KeyKind::Region => 0,
            KeyKind::Null => 1,
            KeyKind::Window => 2,
            KeyKind::QpWindow(qpn) => qpn.get(),
        };
        self.kind.store(kind, Relaxed);
        self.domain.store(entry.domain, Relaxed);
        self.access.store(entry.access.bits(), Relaxed);
        self.backing.store(entry.backing, Relaxed);
        self.start.store(entry.start, Relaxed);
        self.address.store(entry.memory.address, Relaxed);
        self.length.store(entry.memory.length, Relaxed);
        self.version.fetch_add(1, SeqCst);
    }

    pub fn withdraw(&self) {
        self.version.fetch_or(1, SeqCst);
    }

    /// Changes the flags that say how its memory may be touched. It stays valid meanwhile.
    pub fn set_access(&self, access: Access) {
        self.access.store(access.bits(), SeqCst);
    }

    #[inline(always)]
    pub fn access(&self) -> Access {
        Access::from_bits_retain(self.access.load(SeqCst))
    }

    #[inline(always)]
    pub fn is_at(&self, version: u32) -> bool {
        self.version.load(SeqCst) == version
    }

    #[inline(always)]
    pub fn read(&self) -> Option<(MrEntry, u32)> {
        let version = self.version.load(SeqCst);
        let entry = MrEntry {
            rkey: Rkey(self.rkey.load(Relaxed)),
            kind: match self.kind.load(Relaxed) {
                0 => KeyKind::Region,
                1 => KeyKind::Null,
                2 => KeyKind::Window,
                qpn => KeyKind::QpWindow(Qpn::new(qpn)),
            },
            domain: self.domain.load(Relaxed),
            access: self.access(),
            start: self.start.load(Relaxed),
            memory: Extent { address: self.address.load(Relaxed), length: self.length.load(Relaxed) },
            backing: self.backing.load(Relaxed),
        };
        fence(Acquire);
        (version & 1 == 0 && version != 0 && self.version.load(Relaxed) == version).then_some((entry, version))
    }
}
