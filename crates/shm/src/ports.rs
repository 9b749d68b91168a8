//! A device's ports as its peers see them.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use verbs::limits::{MAX_DEVICES, MAX_PORTS};
use wire::Gid;

use crate::{Arena, QpRecord};

sys::shared_structs! {
    /// Fingerprints of the GIDs of the process's other ports. One that a reader sees midway through a change is old or new.
    pub struct OtherGids {
        count: AtomicU32,
        fingerprints: [AtomicU64; 4 * MAX_DEVICES * MAX_PORTS],
    }
}

fn fingerprint(gid: Gid) -> u64 {
    let bits = u128::from_be_bytes(gid.0);
    bits as u64 ^ ((bits >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Arena {
    /// Whether a fault has taken down the port with this number.
    #[inline(always)]
    pub fn is_port_down(&self, number: u8) -> bool {
        self.published.ports_down.load(SeqCst).wrapping_shr(u32::from(number).wrapping_sub(1)) & 1 != 0
    }

    /// Of the port that this queue pair is on. Zero unless that is on a subnet.
    #[inline(always)]
    pub fn port_guid(&self, qp: &QpRecord) -> u64 {
        self.published.port_guids[usize::from(qp.port() - 1)].load(Relaxed)
    }

    /// Whether a fault has removed the device. Every bit is then set, those of ports that no device has too.
    pub fn is_removed(&self) -> bool {
        self.published.ports_down.load(SeqCst) == u32::MAX
    }

    pub fn publish_other_gids(&self, number: u8, gids: &[Gid]) {
        let others = &self.published.other_gids[usize::from(number - 1)];
        others.fingerprints.iter().zip(gids).for_each(|(to, &gid)| to.store(fingerprint(gid), Relaxed));
        others.count.store(gids.len() as u32, Release);
    }

    /// Whether a request to this GID would arrive at another port than this queue pair's.
    #[inline(always)]
    pub fn is_other_ports_gid(&self, qp: &QpRecord, gid: Gid) -> bool {
        let others = &self.published.other_gids[usize::from(qp.port() - 1)];
        let mut listed = others.fingerprints.iter().take(others.count.load(Acquire) as usize);
        listed.any(|known| known.load(Relaxed) == fingerprint(gid)) && qp.takes_any_gid.load(Relaxed) == 0
    }
}
