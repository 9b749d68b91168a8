//! The owner's record of its keys: which are taken, by what, and how one is withdrawn without a write landing late.

use std::collections::HashMap;
use std::sync::Arc;

use rustix::rand::GetRandomFlags;
use shm::{Block, KeyRecord, KeyScope, MrEntry, key_slot, random_rkey};
use sys::Unpoisoned;
use wire::Rkey;

use super::{DeviceMemory, Domain, MrTable, WindowType};
use crate::check::Site;
use crate::context_state::ContextState;
use crate::error::{Error, Result};
use crate::report::report;

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(Error::system("get random bytes"))?;
    Ok(bytes)
}

pub struct RegionState {
    pub entry: MrEntry,
    pub backing: Option<Block>,
    pub locked: super::locked::LockedPages,
    pub site: Option<Arc<Site>>,
    pub memory: Option<Arc<DeviceMemory>>,
    /// Our mapping of a dma-buf.
    pub mapping: Option<sys::FileWindow>,
    /// The key slots of windows that were bound to it. Peers may since have invalidated some.
    pub windows: Vec<usize>,
}

pub enum KeyUse {
    Region(RegionState),
    Window { kind: WindowType, region: Option<usize> },
}

pub struct KeyState {
    pub rkey: Rkey,
    pub domain: Arc<Domain>,
    pub usage: KeyUse,
}

#[derive(Default)]
pub struct Keys {
    pub taken: HashMap<usize, KeyState>,
    regions: usize,
    windows: usize,
}

impl Keys {
    /// Draws a free key. The table is never more than two thirds full, so a few draws find one.
    pub fn take(&mut self, domain: &Arc<Domain>, is_window: bool, usage: impl FnOnce(Rkey) -> KeyUse) -> Result<Rkey> {
        let (settings, limits) = (&domain.table.process.settings, &domain.table.process.settings.limits);
        let (count, what, most) = if is_window {
            (&mut self.windows, "memory windows", limits.mw)
        } else {
            (&mut self.regions, "memory regions", limits.mr)
        };
        if *count == most {
            return Err(settings.blame_card(Error::Exhausted { what, most }));
        }
        let process = &domain.table.process;
        process.reserve_for(0).and_then(|()| self.taken.try_reserve(1).map_err(|_| Error::NoMemory))?;
        // A second draw keeps the keys of a process that has few where they are found soonest.
        let mut may_draw_again = true;
        let rkey = loop {
            let free = random_rkey(u32::from_ne_bytes(random()?), domain.table.auditor.is_some())
                .filter(|rkey| !self.taken.contains_key(&key_slot(rkey.0)));
            match free {
                Some(rkey)
                    if process.arena.has_first_tier_free(key_slot(rkey.0)) || !std::mem::take(&mut may_draw_again) =>
                {
                    break rkey;
                }
                _ => {}
            }
        };
        process.arena.add_key_record(key_slot(rkey.0)).ok_or(Error::NoMemory)?;
        *count += 1;
        domain.users.enter();
        self.taken.insert(key_slot(rkey.0), KeyState { rkey, domain: domain.clone(), usage: usage(rkey) });
        Ok(rkey)
    }

    pub fn region(&mut self, slot: usize) -> Option<&mut RegionState> {
        match &mut self.taken.get_mut(&slot)?.usage {
            KeyUse::Region(state) => Some(state),
            KeyUse::Window { .. } => None,
        }
    }

    /// Forgets which region a window was bound to.
    pub fn unbind(&mut self, window: usize) {
        if let Some(KeyState { usage: KeyUse::Window { region, .. }, .. }) = self.taken.get_mut(&window)
            && let Some(slot) = region.take()
            && let Some(state) = self.region(slot)
        {
            state.windows.retain(|&bound| bound != window);
        }
    }
}

impl MrTable {
    /// Absent once the key has been released.
    pub(super) fn record(&self, key: Rkey) -> Option<&KeyRecord> {
        self.process.arena.key_record(key_slot(key.0)).ok()
    }

    pub fn regions(&self) -> Vec<MrEntry> {
        let entry = |taken: &KeyState| if let KeyUse::Region(state) = &taken.usage { Some(state.entry) } else { None };
        self.keys.locked().taken.values().filter_map(entry).collect()
    }

    /// Stops the requests that may be using a window's key, which no longer resolves.
    pub(super) fn stop_users(&self, key: Rkey) {
        self.process.stop_requests(true, |hazard| hazard.may_touch(key.0));
    }

    /// Under `--check`, where the region of this key was registered.
    pub fn site_of(&self, key: u32) -> Option<Arc<Site>> {
        self.keys.locked().region(key_slot(key))?.site.clone()
    }

    /// When this returns, nothing reaches memory through the key.
    pub fn withdraw_key(&self, key: Rkey) {
        self.record(key).iter().for_each(|record| record.withdraw());
        let complain = |pid| {
            report(
                "ibv_dereg_mr",
                format_args!("waiting for pid {pid}, which is stopped in a request that uses the region"),
            )
        };
        // A send names no key, so a stopped one is revoked: it may well concern another region.
        let has_stopped_sends = self.process.stop_requests(false, |hazard| hazard.keys() == KeyScope::ANY_KEY);
        let concerns = |hazard: shm::HazardValue| {
            if has_stopped_sends { hazard.keys() == KeyScope::key(key.0) } else { hazard.may_touch(key.0) }
        };
        self.process.wait_for_requests(concerns, complain);
    }

    pub(super) fn forget_pages(&self, key: Rkey) {
        // Dropping it may wait, so that comes after the lock.
        let pin = self.process.own.pins.locked().remove(&key_slot(key.0));
        drop(pin);
        self.process.own.gpu_blocks.locked().remove(&key_slot(key.0));
    }

    pub fn release_key(&self, key: Rkey) {
        self.withdraw_key(key);
        self.forget_pages(key);
        let mut keys = self.keys.locked();
        keys.unbind(key_slot(key.0));
        let Some(taken) = keys.taken.remove(&key_slot(key.0)) else { return };
        self.process.arena.remove_key_record(key_slot(key.0));
        taken.domain.users.leave();
        match taken.usage {
            KeyUse::Window { .. } => keys.windows -= 1,
            KeyUse::Region(state) => {
                keys.regions -= 1;
                state.backing.into_iter().for_each(|block| self.process.free(block));
                state.memory.iter().for_each(|memory| memory.users.leave());
            }
        }
    }

    pub fn release_keys_of(&self, context: &ContextState) {
        let is_its = |taken: &&KeyState| std::ptr::eq(&*taken.domain.context, context);
        let keys: Vec<Rkey> = self.keys.locked().taken.values().filter(is_its).map(|taken| taken.rkey).collect();
        keys.into_iter().for_each(|key| self.release_key(key));
    }
}
