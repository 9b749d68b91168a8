//! Which operations each type of queue pair offers, and which of those iWARP has a message for.

use crate::{ImmOrInvalidate, Operation, Transport};

bitflags::bitflags! {
    /// `enum ibv_qp_create_send_ops_flags`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SendOps: u64 {
        const WRITE = 1;
        const WRITE_WITH_IMM = 1 << 1;
        const SEND = 1 << 2;
        const SEND_WITH_IMM = 1 << 3;
        const READ = 1 << 4;
        const COMPARE_SWAP = 1 << 5;
        const FETCH_ADD = 1 << 6;
        const LOCAL_INV = 1 << 7;
        const BIND_MW = 1 << 8;
        const SEND_WITH_INV = 1 << 9;
        const FLUSH = 1 << 11;
        const ATOMIC_WRITE = 1 << 12;
    }
}

impl SendOps {
    const UD: Self = Self::SEND.union(Self::SEND_WITH_IMM);
    const UC: Self = Self::UD.union(Self::WRITE).union(Self::WRITE_WITH_IMM).union(Self::WINDOWS);
    const WINDOWS: Self = Self::LOCAL_INV.union(Self::BIND_MW).union(Self::SEND_WITH_INV);
    pub const IWARP: Self = Self::all().difference(Self::SEND_WITH_IMM.union(Self::FLUSH).union(Self::ATOMIC_WRITE));

    #[inline(always)]
    pub fn of(transport: Transport) -> Self {
        match transport {
            Transport::Rc | Transport::XrcSend => Self::all(),
            Transport::Uc => Self::UC,
            Transport::Ud => Self::UD,
            Transport::XrcReceive => Self::empty(),
        }
    }

    #[inline(always)]
    pub fn offers(self, operation: &Operation) -> bool {
        self.contains(match operation {
            Operation::Send(ImmOrInvalidate::None) => Self::SEND,
            Operation::Send(ImmOrInvalidate::Immediate(_)) => Self::SEND_WITH_IMM,
            Operation::Send(ImmOrInvalidate::Invalidate(_)) => Self::SEND_WITH_INV,
            Operation::Write(_, None) => Self::WRITE,
            Operation::Write(_, Some(_)) => Self::WRITE_WITH_IMM,
            Operation::Read(_) => Self::READ,
            Operation::Atomic(_, crate::Atomic::CompareSwap { .. }) => Self::COMPARE_SWAP,
            Operation::Atomic(_, crate::Atomic::FetchAdd(_)) => Self::FETCH_ADD,
            Operation::AtomicWrite(_) => Self::ATOMIC_WRITE,
            Operation::Flush { .. } => Self::FLUSH,
            Operation::Bind(_) => Self::BIND_MW,
            Operation::Invalidate(_) => Self::LOCAL_INV,
        })
    }
}
