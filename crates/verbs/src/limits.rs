//! The most that any device has. The tables in shared memory are of these sizes.

/// A queue-pair number is a process number followed by this many bits.
pub const QP_SLOT_BITS: u32 = 14;

pub const MAX_QP: usize = 1 << QP_SLOT_BITS;
pub const MAX_SRQ: usize = MAX_QP;
pub const MAX_CQ: usize = 1 << 15;
pub const MAX_PD: usize = 1 << 16;
pub const MAX_AH: usize = 1 << 20;
pub const MAX_MR: usize = 1 << 18;
pub const MAX_MW: usize = 1 << 16;
/// Requests in one send queue, receive queue or shared receive queue.
pub const MAX_WR: u32 = 1 << 15;
pub const MAX_SGE: u32 = 32;
/// Chained writes that share a system call. Each is two pieces of one copy.
pub const MAX_WRITES_AT_ONCE: usize = 16;
pub const MAX_INLINE: u32 = 1024;
pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 31;
pub const MAX_RD_ATOMIC: u8 = 128;
/// Attachments of queue pairs to multicast groups, in all.
pub const MAX_ATTACHMENTS: usize = 8192;
pub const MAX_DEVICE_MEMORY: usize = 1 << 20;
pub const COMPLETION_VECTORS: u32 = 16;
pub const GID_TABLE_LENGTH: usize = 256;
/// The only partition: the default one, as a full member.
pub const PKEY: u16 = 0xffff;

/// What one device advertises in `ibv_query_device`, and its calls enforce. No figure may exceed the default's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub qp: usize,
    pub srq: usize,
    pub cq: usize,
    pub pd: usize,
    pub ah: usize,
    pub mr: usize,
    pub mw: usize,
    pub wr: u32,
    pub sge: u32,
    pub inline: u32,
    pub cqe: u32,
    pub rd_atomic: u8,
    pub device_memory: usize,
}

impl Default for Limits {
    fn default() -> Self {
        let (qp, srq, cq, pd, ah, mr, mw) = (MAX_QP, MAX_SRQ, MAX_CQ, MAX_PD, MAX_AH, MAX_MR, MAX_MW);
        let (wr, sge, inline, cqe, rd_atomic) = (MAX_WR, MAX_SGE, MAX_INLINE, MAX_CQE, MAX_RD_ATOMIC);
        Self { qp, srq, cq, pd, ah, mr, mw, wr, sge, inline, cqe, rd_atomic, device_memory: MAX_DEVICE_MEMORY }
    }
}
