//! The ACK that a connection on the wire owes its peer. A card sends it whatever becomes of the program, so the agent
//! sends it for a process that ends first.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use wire::roce::{Aeth, Header, Opcode, Service, Syndrome};
use wire::{Gid, Psn, Qpn};

const IS_OWED: u64 = 1 << 63;
const MSN_SHIFT: u32 = 24;
const MSN_MASK: u32 = 0xff_ffff;

sys::shared_structs! {
    /// The holder of the queue pair's lock writes it, and the agent reads it once the process has left. The other fields
    /// change only while `state` is zero, so a process that dies midway leaves a whole ACK or none.
    pub struct OwedAck {
        /// The PSN, the MSN and `IS_OWED`.
        state: AtomicU64,
        /// The halves of the source GID, and then of the destination's.
        gids: [AtomicU64; 4],
        peer: AtomicU32,
        is_xrc: AtomicU32,
    }
}

impl OwedAck {
    pub fn connect(&self, (source, destination): (IpAddr, IpAddr), service: Service, peer: Qpn) {
        self.state.store(0, SeqCst);
        let halves = [source, destination]
            .map(|ip| u128::from_be_bytes(Gid::from(ip).0))
            .map(|gid| [(gid >> 64) as u64, gid as u64]);
        self.gids.iter().zip(halves.as_flattened()).for_each(|(field, &half)| field.store(half, Relaxed));
        self.peer.store(peer.get(), Relaxed);
        self.is_xrc.store((service == Service::Xrc).into(), Relaxed);
    }

    /// Everything up to this PSN has been placed.
    #[inline]
    pub fn set(&self, psn: Psn, msn: u32) {
        self.state.store(IS_OWED | u64::from(msn & MSN_MASK) << MSN_SHIFT | u64::from(psn.get()), Release);
    }

    #[inline]
    pub fn clear(&self) {
        self.state.store(0, Release);
    }

    /// The ACK's source, destination and headers.
    pub(crate) fn read(&self) -> Option<(Gid, Gid, Header)> {
        let state = Some(self.state.load(Acquire)).filter(|state| state & IS_OWED != 0)?;
        let half = |at: usize| u128::from(self.gids[at].load(Relaxed));
        let gid = |at| Gid((half(at) << 64 | half(at + 1)).to_be_bytes());
        let service = if self.is_xrc.load(Relaxed) != 0 { Service::Xrc } else { Service::Rc };
        let header = Header::new(service, Opcode::Ack, Qpn::new(self.peer.load(Relaxed)), Psn::new(state as u32));
        Some((
            gid(0),
            gid(2),
            Header { aeth: Aeth::new(Syndrome::Ack, (state >> MSN_SHIFT) as u32 & MSN_MASK), ..header },
        ))
    }
}
