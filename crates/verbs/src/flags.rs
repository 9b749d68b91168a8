//! Flag sets, with the values and names of `verbs.h`.

use std::fmt;

use bitflags::{Flags, bitflags};

bitflags! {
    /// `enum ibv_access_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGETLB = 1 << 7;
        const FLUSH_GLOBAL = 1 << 8;
        const FLUSH_PERSISTENT = 1 << 9;
        const RELAXED_ORDERING = 1 << 20;
    }

    /// `enum ibv_send_flags`, less `IBV_SEND_INLINE`, which is a kind of payload here.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        const FENCE = 1;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
        /// Ours: a library's own request, which may rightly find its peer gone. Its failure gets no line on stderr.
        const QUIET = 1 << 31;
    }

    /// `enum ibv_wc_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        const GRH = 1;
        const WITH_IMM = 1 << 1;
        /// Only on the way to a queue: the sender has asked for a solicited event.
        const SOLICITED = 1 << 2;
        const WITH_INV = 1 << 3;
        /// Only in a lane: the datagram came by LID alone, so its first 40 bytes are no GRH.
        const BY_LID = 1 << 4;
        /// Only in a lane: on a subnet, one less than the number of the port that sent the datagram.
        const SOURCE_PORT = 3 << 5;
    }

    /// `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    pub struct Mask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

fn write_names(f: &mut fmt::Formatter<'_>, prefix: &str, flags: &impl Flags) -> fmt::Result {
    flags
        .iter_names()
        .enumerate()
        .try_for_each(|(index, (name, _))| write!(f, "{}{prefix}{name}", if index == 0 { "" } else { " | " }))
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_names(f, "IBV_ACCESS_", self)
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_names(f, "IBV_QP_", self)
    }
}

impl Access {
    /// The hints after `RELAXED_ORDERING`, which a device may ignore.
    const OPTIONAL: u32 = 0x3fe0_0000;

    /// No flag of verbs: touching the memory may fault, so only the kernel does.
    pub const MAY_FAULT: Self = Self::from_bits_retain(1 << 31);
    /// No flag of verbs: some of the region's pages may be gone, and only its own process knows which.
    pub const LOST_PAGES: Self = Self::from_bits_retain(1 << 30);
    /// No flag of verbs: the kernel cannot copy to the memory, so only its own process reaches it.
    pub const OWNER_ONLY: Self = Self::from_bits_retain(1 << 29);
    /// No flag of verbs: only the GPU's driver touches the memory. It comes with `MAY_FAULT` and `OWNER_ONLY`.
    pub const ON_GPU: Self = Self::from_bits_retain(1 << 28);
    /// No flag of verbs: the program has protected pages, so only `/proc/self/mem` reaches them. It comes with the same two.
    pub const PROTECTED: Self = Self::from_bits_retain(1 << 27);
    /// No flag of verbs: the program may protect pages unseen, so a copy that faults is tried again as if it had.
    pub const UNWATCHED: Self = Self::from_bits_retain(1 << 26);
    /// Memory that can only be copied to and from ordinary memory of its own process.
    pub const STAGED: Self = Self::ON_GPU.union(Self::PROTECTED);
    /// What kind of memory a region has, which its windows share.
    pub const KIND: Self =
        Self::MAY_FAULT.union(Self::LOST_PAGES).union(Self::OWNER_ONLY).union(Self::STAGED).union(Self::UNWATCHED);

    pub fn from_c(bits: u32) -> Result<Self, crate::Invalid> {
        Self::from_bits(bits & !Self::OPTIONAL)
            .ok_or(crate::Invalid::UnknownFlags { what: "access", bits: bits & !Self::all().bits() })
    }
}

impl CompletionFlags {
    #[inline(always)]
    pub fn from_port(number: u8) -> Self {
        Self::from_bits_retain(number.wrapping_sub(1) << 5) & Self::SOURCE_PORT
    }

    #[inline(always)]
    pub fn source_port(self) -> u8 {
        ((self & Self::SOURCE_PORT).bits() >> 5) + 1
    }
}

impl SendFlags {
    #[inline(always)]
    pub fn from_c(bits: u32) -> Self {
        Self::from_bits_truncate(bits) - Self::QUIET
    }
}
