//! The ACK that a connection on the wire owes its peer. A card sends it whatever becomes of the program, so it lies
//! in shared memory. A process that exits sends it from there, and the agent does for one that is killed or stopped.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use proto::message::Route;
use wire::roce::{Aeth, Header, Opcode, Service, Syndrome};
use wire::{Gid, Psn, Qpn};

use crate::SharedCounters;

const IS_OWED: u64 = 1 << 63;
const IS_CONNECTED: u64 = 1 << 62;
const MSN_SHIFT: u32 = 24;
const MSN_MASK: u32 = 0xff_ffff;

sys::shared_structs! {
    /// The holder of the queue pair's lock writes it, and the agent reads it once the process has left or stopped. The other fields
    /// change only while `state` is zero, so a process that dies midway leaves a whole ACK or none.
    pub struct OwedAck {
        /// The PSN and MSN of the latest ACK, `IS_CONNECTED` and `IS_OWED`.
        state: AtomicU64,
        /// The halves of the source GID, and then of the destination's.
        gids: [AtomicU64; 4],
        peer: AtomicU32,
        is_xrc: AtomicU32,
    }
}

impl OwedAck {
    pub fn connect(&self, (source, destination): (IpAddr, IpAddr), route: &Route, first: Psn) {
        self.disconnect();
        let halves = [source, destination]
            .map(|ip| u128::from_be_bytes(Gid::from(ip).0))
            .map(|gid| [(gid >> 64) as u64, gid as u64]);
        self.gids.iter().zip(halves.as_flattened()).for_each(|(field, &half)| field.store(half, Relaxed));
        self.peer.store(route.peer.get(), Relaxed);
        self.is_xrc.store((route.service == Service::Xrc).into(), Relaxed);
        if route.service != Service::Uc {
            self.state.store(IS_CONNECTED | u64::from(Psn::new(first.get().wrapping_sub(1)).get()), Release);
        }
    }

    pub fn disconnect(&self) {
        self.state.store(0, SeqCst);
    }

    /// Everything up to this PSN has been placed.
    #[inline]
    pub fn set(&self, psn: Psn, msn: u32) {
        let flags = self.state.load(Relaxed) & IS_CONNECTED | IS_OWED;
        self.state.store(flags | u64::from(msn & MSN_MASK) << MSN_SHIFT | u64::from(psn.get()), Release);
    }

    #[inline]
    pub fn clear(&self) {
        self.state.store(self.state.load(Relaxed) & !IS_OWED, Release);
    }

    pub(crate) fn read(&self) -> Option<LatestAck> {
        let state = Some(self.state.load(Acquire)).filter(|&state| state & (IS_OWED | IS_CONNECTED) != 0)?;
        let half = |at: usize| u128::from(self.gids[at].load(Relaxed));
        let gid = |at| Gid((half(at) << 64 | half(at + 1)).to_be_bytes());
        let service = if self.is_xrc.load(Relaxed) != 0 { Service::Xrc } else { Service::Rc };
        let header = Header::new(service, Opcode::Ack, Qpn::new(self.peer.load(Relaxed)), Psn::new(state as u32));
        let aeth = Aeth::new(Syndrome::Ack, (state >> MSN_SHIFT) as u32 & MSN_MASK);
        let (is_owed, is_connected) = (state & IS_OWED != 0, state & IS_CONNECTED != 0);
        Some(LatestAck { ends: (gid(0), gid(2)), header: Header { aeth, ..header }, is_owed, is_connected })
    }
}

impl SharedCounters {
    pub fn owed(&self) -> impl Iterator<Item = LatestAck> {
        self.owed_acks[..self.used_slots()].iter().filter_map(OwedAck::read).filter(|ack| ack.is_owed)
    }
}

pub struct LatestAck {
    /// The source and the destination.
    pub ends: (Gid, Gid),
    pub header: Header,
    pub is_owed: bool,
    /// The queue pair would take further requests.
    pub is_connected: bool,
}
