//! A queue pair as its peer sees it.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::*};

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
        pub pkey: AtomicU16,
        /// Changes after anything else here has, and never repeats for a later queue pair in the slot.
        pub version: AtomicU32,
        pub access: AtomicU32,
        pub domain: AtomicU32,
        pub peer: AtomicU32,
        pub qkey: AtomicU32,
        /// The index of its receive queue, and the slot of that queue's CQ.
        pub queue: AtomicU32,
        pub cq: AtomicU32,
        pub send_cq: AtomicU32,
        pub xrc_domain: AtomicU64,
    }

    pub struct QpLive {
        /// An [`Expected`]. The owner sets it on the way to RTR, and whoever executes a request advances it.
        pub expected: AtomicU64,
        /// How many send requests have had their slots freed. Only the owner touches it.
        pub retired: AtomicU32,
        refusal: Refusal,
    }

    /// A requester reads it for each request, so it has cache lines of its own.
    #[repr(align(128))]
    struct Refusal {
        /// Initiators set [`Signals`]; the owner acts on them, and clears them on reset.
        signals: AtomicU32,
        /// Written before its signal. Torn by a death or a second writer, it merely fails to decode.
        reason: [AtomicU8; 124],
    }
}

/// What a connection's responder expects next. It is one word, so that a request takes effect with one store, and either
/// process can go on where the other has left off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Expected(pub u64);

impl Expected {
    const PSN_BITS: u64 = 0xff_ffff;
    const HAS_RECEIVE: u64 = 1 << 24;

    #[inline(always)]
    pub fn psn(self) -> Psn {
        Psn::new(self.0 as u32)
    }

    #[inline(always)]
    pub fn with_psn(self, psn: Psn) -> Self {
        Self(self.0 & !Self::PSN_BITS | u64::from(psn.get()))
    }

    /// The position of the receive that a message has begun to fill, unless its queue has left that epoch.
    #[inline(always)]
    pub fn receive(self, epoch: u32) -> Option<u32> {
        let position = (self.0 >> 32) as u32;
        (self == self.with_receive(epoch, position)).then_some(position)
    }

    #[inline(always)]
    pub fn with_receive(self, epoch: u32, position: u32) -> Self {
        Self(self.without_receive().0 | Self::HAS_RECEIVE | u64::from(epoch << 25) | u64::from(position) << 32)
    }

    #[inline(always)]
    pub fn without_receive(self) -> Self {
        Self(self.0 & Self::PSN_BITS)
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Signals: u32 {
        /// It refused a request, and counts as being in the error state.
        const REFUSED = 1;
        /// A request arrived in RTR.
        const ESTABLISHED = 1 << 1;
        /// Its peer has moved to the alternate path.
        const MIGRATED = 1 << 2;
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
        Signals::from_bits_retain(self.refusal.signals.load(Acquire))
    }

    /// Clears one, and returns whether it was set.
    pub fn take_signal(&self, signal: Signals) -> bool {
        self.refusal.signals.fetch_and(!signal.bits(), SeqCst) & signal.bits() != 0
    }

    pub fn clear_signals(&self) {
        self.refusal.signals.store(0, Release);
    }

    #[inline(always)]
    pub fn expected(&self) -> Expected {
        Expected(self.expected.load(Acquire))
    }

    #[inline(always)]
    pub fn expect(&self, psn: Psn) {
        self.expected.store(psn.get().into(), Release);
    }

    /// What it refused, and from which queue pair.
    pub fn nak_reason(&self) -> Option<(Qpn, NakReason)> {
        postcard::from_bytes(&self.refusal.reason.each_ref().map(|byte| byte.load(Relaxed))).ok()
    }
}

impl Arena {
    pub fn signal_qp(&self, qpn: Qpn, signal: Signals) {
        self.qp_live(slot_of(qpn)).inspect(|live| _ = live.refusal.signals.fetch_or(signal.bits(), SeqCst));
        self.signal(&self.live.signalled_qps, slot_of(qpn));
    }

    /// Puts a responder in the error state, and leaves its owner the reason.
    #[cold]
    pub fn refuse(&self, qpn: Qpn, requester: Qpn, refusal: NakReason) {
        if let Some(live) = self.qp_live(slot_of(qpn)).filter(|live| !live.signals().contains(Signals::REFUSED)) {
            let bytes = postcard::to_allocvec(&(requester, refusal)).unwrap_or_default();
            live.refusal.reason.iter().zip(bytes).for_each(|(to, from)| to.store(from, Relaxed));
            self.signal_qp(qpn, Signals::REFUSED);
        }
    }
}
