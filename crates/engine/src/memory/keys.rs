//! The owner's books on its keys: which are taken, by what, and how one is withdrawn without a write landing late.

use std::collections::HashMap;
use std::sync::Arc;

use rustix::rand::GetRandomFlags;
use wire::Rkey;

use super::{DeviceMemory, WindowType};
use crate::arena::{Block, Grant, key_slot, random_rkey};
use crate::device::Device;
use crate::limits::{MAX_MR, MAX_MW};
use crate::{Context, Domain, Error, Result};

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(Error::system("get random bytes"))?;
    Ok(bytes)
}

pub struct RegionBooks {
    pub grant: Grant,
    pub backing: Option<Block>,
    pub memory: Option<Arc<DeviceMemory>>,
    /// The key slots of windows that were bound to it. Peers may since have invalidated some.
    pub windows: Vec<usize>,
}

pub enum Holder {
    Region(RegionBooks),
    Window { kind: WindowType, region: Option<usize> },
}

pub struct Taken {
    pub rkey: Rkey,
    pub domain: Arc<Domain>,
    pub holder: Holder,
}

#[derive(Default)]
pub struct Keys {
    pub taken: HashMap<usize, Taken>,
    regions: usize,
    windows: usize,
}

impl Keys {
    /// Draws a free key. The table is never more than two thirds full, so a few draws find one.
    pub fn take(&mut self, domain: &Arc<Domain>, is_window: bool, holder: impl FnOnce(Rkey) -> Holder) -> Result<Rkey> {
        let (count, what, most) = if is_window {
            (&mut self.windows, "memory windows", MAX_MW)
        } else {
            (&mut self.regions, "memory regions", MAX_MR)
        };
        if *count == most {
            return Err(Error::Exhausted { what, most });
        }
        let rkey = loop {
            match random_rkey(u32::from_ne_bytes(random()?)) {
                Some(rkey) if !self.taken.contains_key(&key_slot(rkey.0)) => break rkey,
                _ => {}
            }
        };
        *count += 1;
        domain.users.enter();
        self.taken.insert(key_slot(rkey.0), Taken { rkey, domain: domain.clone(), holder: holder(rkey) });
        Ok(rkey)
    }

    pub fn region(&mut self, slot: usize) -> Option<&mut RegionBooks> {
        match &mut self.taken.get_mut(&slot)?.holder {
            Holder::Region(books) => Some(books),
            Holder::Window { .. } => None,
        }
    }

    pub fn regions(&self) -> Vec<Grant> {
        let grant = |taken: &Taken| if let Holder::Region(books) = &taken.holder { Some(books.grant) } else { None };
        self.taken.values().filter_map(grant).collect()
    }

    /// Forgets which region a window was bound to.
    pub fn unbind(&mut self, window: usize) {
        if let Some(Taken { holder: Holder::Window { region, .. }, .. }) = self.taken.get_mut(&window)
            && let Some(slot) = region.take()
            && let Some(books) = self.region(slot)
        {
            books.windows.retain(|&bound| bound != window);
        }
    }
}

impl Device {
    /// Waits for the requests that may be using a key which no longer resolves.
    pub fn wait_for_users(&self, key: Rkey) {
        self.arena().live.marks.wait(self, true, |mark| mark.may_touch(key.0));
    }

    /// When this returns, nothing reaches memory through the key, and messages that had arrived are in their buffers.
    pub fn withdraw_key(&self, key: Rkey) {
        self.settle_all();
        self.arena().published.keys[key_slot(key.0)].withdraw();
        self.wait_for_users(key);
        // A poll may be copying a message that came in between.
        self.settle_all();
    }

    pub fn release_key(&self, key: Rkey) {
        self.withdraw_key(key);
        let mut keys = self.keys.lock();
        keys.unbind(key_slot(key.0));
        let Some(taken) = keys.taken.remove(&key_slot(key.0)) else { return };
        taken.domain.users.leave();
        match taken.holder {
            Holder::Window { .. } => keys.windows -= 1,
            Holder::Region(books) => {
                keys.regions -= 1;
                books.backing.into_iter().for_each(|block| self.free(block));
                books.memory.iter().for_each(|memory| memory.users.leave());
            }
        }
    }

    pub fn release_keys_of(&self, context: &Context) {
        let is_its = |taken: &&Taken| std::ptr::eq(&*taken.domain.context, context);
        let keys: Vec<Rkey> = self.keys.lock().taken.values().filter(is_its).map(|taken| taken.rkey).collect();
        keys.into_iter().for_each(|key| self.release_key(key));
    }
}
