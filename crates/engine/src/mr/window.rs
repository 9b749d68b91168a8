//! Memory windows: remote keys for part of a region, opened and closed by requests on a send queue.

use std::sync::Arc;

use shm::{KeyKind, KeyUser, MrEntry, key_slot};
use sys::Unpoisoned;
use verbs::limits::Capabilities;
use verbs::{Access, BindFault, Binding, Failure, KeyFault};
use wire::{Qpn, Rkey};

use super::keys::{KeyState, KeyUse};
use super::{Domain, MrTable};
use crate::error::Result;

/// `enum ibv_mw_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Serves every queue pair of its domain, and is closed by binding it again.
    One = 1,
    /// Serves the queue pair that bound it, and is closed by invalidation.
    Two = 2,
}

pub struct Window {
    table: Arc<MrTable>,
    rkey: Rkey,
}

impl Window {
    pub fn new(domain: &Arc<Domain>, kind: WindowType) -> Result<Self> {
        let (settings, limits) = (&domain.table.process.settings, &domain.table.process.settings.limits);
        settings.require(limits.mw != 0 && limits.capabilities.contains(Capabilities::MEM_WINDOW), "memory windows")?;
        let has_kind = kind == WindowType::One || limits.capabilities.contains(Capabilities::MEM_WINDOW_TYPE_2B);
        settings.require(has_kind, "memory windows of type 2")?;
        let rkey = domain.table.keys.locked().take(domain, true, |_| KeyUse::Window { kind, region: None })?;
        Ok(Self { table: domain.table.clone(), rkey })
    }

    /// The key as it was first. Each binding gives it another low byte.
    pub fn rkey(&self) -> Rkey {
        self.rkey
    }

    pub fn destroy(&self) {
        self.table.release_key(self.rkey);
    }
}

impl MrTable {
    pub fn bind_window(&self, domain: u32, qpn: Qpn, binding: &Binding) -> Result<(), BindFault> {
        let (arena, slot) = (&self.process.arena, key_slot(binding.rkey.0));
        let mut keys = self.keys.locked();
        let Some(KeyState { usage: KeyUse::Window { kind, region }, domain: owner, .. }) = keys.taken.get(&slot) else {
            return Err(BindFault::NoWindow);
        };
        let zero_based = binding.access.contains(Access::ZERO_BASED);
        let kind = match kind {
            _ if owner.handle != domain => {
                return Err(BindFault::Key(KeyFault::Domain { key: owner.handle, queue: domain }));
            }
            WindowType::One if zero_based => return Err(BindFault::ZeroBased),
            WindowType::One => KeyKind::Window,
            WindowType::Two if region.is_some() && !arena.live.revoked.contains(slot) => {
                return Err(BindFault::StillBound);
            }
            WindowType::Two if binding.length == 0 => return Err(BindFault::Empty),
            WindowType::Two => KeyKind::QpWindow(qpn),
        };
        let writes = binding.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let needs = if writes { Access::MW_BIND | Access::LOCAL_WRITE } else { Access::MW_BIND };
        let opened = match binding.region.filter(|_| binding.length != 0) {
            None if kind == KeyKind::Window => None,
            lkey => {
                let (key, user) = (lkey.unwrap_or_default().0, KeyUser { domain, responder: None });
                Some(arena.resolve(key, user, binding.address, binding.length, needs).map_err(BindFault::Key)?)
            }
        };
        let record = self.record(binding.rkey).ok_or(BindFault::NoWindow)?;
        record.withdraw();
        self.stop_users(binding.rkey);
        keys.unbind(slot);
        let Some(part) = opened else { return Ok(()) };
        let region_slot = key_slot(part.entry.rkey.0);
        keys.region(region_slot).iter_mut().for_each(|state| state.windows.push(slot));
        if let Some(KeyState { usage: KeyUse::Window { region, .. }, .. }) = keys.taken.get_mut(&slot) {
            *region = Some(region_slot);
        }
        arena.live.revoked.remove(slot);
        record.publish(&MrEntry {
            rkey: binding.rkey,
            kind,
            domain,
            access: binding.access - Access::ON_DEMAND,
            start: if zero_based { 0 } else { binding.address },
            memory: part.extent,
            backing: region_slot as u32,
        });
        Ok(())
    }

    pub fn invalidate_window(&self, domain: u32, qpn: Qpn, rkey: Rkey) -> Result<(), Failure> {
        self.process.arena.check_invalidate(rkey, domain, qpn).map_err(|fault| Failure::Invalidate(rkey, fault))?;
        self.process.arena.invalidate(rkey);
        self.stop_users(rkey);
        Ok(())
    }
}
