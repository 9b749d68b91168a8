//! Who holds each ephemeral port. It lies in shared memory, so that a connecting process takes its port without asking.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use shm::SharedSet;
use wire::cm::PortSpace;

use crate::MAX_PROCESSES;

/// Linux's default range.
const EPHEMERAL: Range<usize> = 32768..61000;
const COUNT: usize = EPHEMERAL.end - EPHEMERAL.start;
const FREE: u32 = 0;
/// The holder of the ports that are in the agent's own table.
pub(super) const AGENT: usize = MAX_PROCESSES - 1;

sys::shared_structs! {
    /// A process takes and frees its own entries, each in one step. The agent frees those of the dead.
    pub struct Leases {
        /// Set by the agent once the processes of an earlier agent have restored their ports.
        open: AtomicU32,
        spaces: [Space; 4],
    }

    struct Space {
        /// The processes that have held a port here. When any other process ends, the agent need not search `holders`.
        users: SharedSet<{ MAX_PROCESSES / 64 }>,
        holders: [AtomicU32; COUNT],
    }
}

impl Leases {
    fn space(&self, space: PortSpace) -> &Space {
        &self.spaces[match space {
            PortSpace::Tcp => 0,
            PortSpace::Udp => 1,
            PortSpace::Ib => 2,
            PortSpace::Ipoib => 3,
        }]
    }

    fn entry(&self, space: PortSpace, port: u16) -> Option<&AtomicU32> {
        self.space(space).holders.get(usize::from(port).checked_sub(EPHEMERAL.start)?)
    }

    pub(super) fn open(&self) {
        self.open.store(1, SeqCst);
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.load(SeqCst) != 0
    }

    /// Fails if another holds the port. One outside the ephemeral range needs no lease.
    pub(super) fn take(&self, space: PortSpace, port: u16, holder: usize) -> bool {
        self.space(space).users.insert(holder);
        self.entry(space, port).is_none_or(|entry| match entry.compare_exchange(FREE, holder as u32, SeqCst, SeqCst) {
            Ok(_) => true,
            Err(other) => other as usize == holder,
        })
    }

    pub(super) fn take_any(&self, space: PortSpace, holder: usize) -> Option<u16> {
        let (space, start) = (self.space(space), fastrand::usize(..COUNT));
        space.users.insert(holder);
        let take = |&index: &usize| space.holders[index].compare_exchange(FREE, holder as u32, SeqCst, SeqCst).is_ok();
        (start..COUNT).chain(0..start).find(take).map(|index| (EPHEMERAL.start + index) as u16)
    }

    pub(super) fn free(&self, space: PortSpace, port: u16, holder: usize) {
        if let Some(entry) = self.entry(space, port) {
            let _ = entry.compare_exchange(holder as u32, FREE, SeqCst, SeqCst);
        }
    }

    pub(super) fn free_all(&self, holder: usize) {
        for space in self.spaces.iter().filter(|space| space.users.iter().any(|user| user == holder)) {
            space.users.remove(holder);
            for entry in space.holders.iter().filter(|entry| entry.load(SeqCst) == holder as u32) {
                entry.store(FREE, SeqCst);
            }
        }
    }
}
