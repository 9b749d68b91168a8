//! A queue pair as its peer sees it.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::*};

use wire::{Mtu, Psn, Qpn};

use super::{Arena, slot_of};
use verbs::{NakReason, QpState, Transport};

sys::shared_structs! {
    /// Written by the owner, `state` last.
    #[repr(align(64))]
    pub struct QpRecord {
        /// The state's number plus one; zero where there is no queue pair.
        state: AtomicU8,
        pub transport: AtomicU8,
        pub mtu: AtomicU8,
        pub min_rnr_timer: AtomicU8,
        pub responder_resources: AtomicU8,
        /// One less than its port's number.
        port: AtomicU8,
        /// Set for a connection of a library that uses one device whatever the address.
        pub takes_any_gid: AtomicU8,
        /// Changes after anything else here has, and never repeats for a later queue pair in the slot.
        pub version: AtomicU32,
        pub access: AtomicU32,
        pub domain: AtomicU32,
        pub peer: AtomicU32,
        pub qkey: AtomicU32,
        /// The index of its receive queue, and the slot of that queue's CQ.
        pub queue: AtomicU32,
        pub cq: AtomicU32,
        pub xrc_domain: AtomicU64,
    }

    pub struct QpLive {
        /// Set by the owner on the way to RTR, then advanced by the one connected initiator.
        pub expected_psn: Word,
        pub own: OwnCounts,
        /// Initiators set [`Signals`]; the owner acts on them, and clears them on reset.
        signals: AtomicU32,
        /// Written before its signal. Torn by a death or a second writer, it merely fails to decode.
        refusal: [AtomicU8; 124],
    }

    /// Only the owner touches these.
    #[repr(align(128))]
    pub struct OwnCounts {
        /// How many send requests have had their slots freed.
        pub retired: AtomicU32,
        /// The ACK that the next request in a ring may carry, and the last one that the peer's carried. Zero is none.
        pub ack_to_send: AtomicU32,
        pub ack_received: AtomicU32,
        /// The address of the slot that a reply would fill, if it has sent since it last received. It is only prefetched.
        pub reply_slot: AtomicU64,
    }

    #[repr(align(128))]
    pub struct Word {
        pub value: AtomicU32,
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Signals: u32 {
        /// It refused a request, and counts as being in the error state.
        const REFUSED = 1;
        /// A request arrived in RTR.
        const ESTABLISHED = 1 << 1;
    }
}

impl QpRecord {
    #[inline(always)]
    pub fn state(&self) -> Option<QpState> {
        QpState::from_number(u32::from(self.state.load(SeqCst)).wrapping_sub(1))
    }

    pub fn set_state(&self, state: Option<QpState>) {
        self.state.store(state.map_or(0, |state| state as u8 + 1), SeqCst);
        self.version.fetch_add(1, SeqCst);
    }

    #[inline(always)]
    pub fn transport(&self) -> Transport {
        Transport::from_number(self.transport.load(Relaxed).into()).unwrap_or(Transport::Rc)
    }

    #[inline(always)]
    pub fn port(&self) -> u8 {
        self.port.load(Relaxed) % verbs::limits::MAX_PORTS as u8 + 1
    }

    pub fn set_port(&self, number: u8) {
        self.port.store(number - 1, Relaxed);
    }

    #[inline(always)]
    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.mtu.load(Relaxed).into()).unwrap_or(Mtu::Bytes4096)
    }
}

impl QpLive {
    #[inline(always)]
    pub fn signals(&self) -> Signals {
        Signals::from_bits_retain(self.signals.load(Acquire))
    }

    pub fn clear_signals(&self) {
        self.signals.store(0, Release);
    }

    #[inline(always)]
    pub fn expected_psn(&self) -> Psn {
        Psn::new(self.expected_psn.value.load(Relaxed))
    }

    #[inline(always)]
    pub fn expect(&self, psn: Psn) {
        self.expected_psn.value.store(psn.get(), Relaxed);
    }

    /// The expected PSN, marked so that it is never zero.
    #[inline(always)]
    pub fn ack(&self) -> u32 {
        self.expected_psn.value.load(Relaxed) | 1 << 31
    }

    /// What it refused, and from which queue pair.
    pub fn nak_reason(&self) -> Option<(Qpn, NakReason)> {
        postcard::from_bytes(&self.refusal.each_ref().map(|byte| byte.load(Relaxed))).ok()
    }
}

impl Arena {
    pub fn signal_qp(&self, qpn: Qpn, signal: Signals) {
        self.live.qps[slot_of(qpn)].signals.fetch_or(signal.bits(), SeqCst);
        self.signal(&self.live.signalled_qps, slot_of(qpn));
    }

    /// Puts a responder in the error state, and leaves its owner the reason.
    #[cold]
    pub fn refuse(&self, qpn: Qpn, requester: Qpn, refusal: NakReason) {
        let live = &self.live.qps[slot_of(qpn)];
        if !live.signals().contains(Signals::REFUSED) {
            let bytes = postcard::to_allocvec(&(requester, refusal)).unwrap_or_default();
            live.refusal.iter().zip(bytes).for_each(|(to, from)| to.store(from, Relaxed));
            self.signal_qp(qpn, Signals::REFUSED);
        }
    }
}
