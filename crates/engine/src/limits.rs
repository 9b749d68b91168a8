//! What `ibv_query_device` advertises, and the calls enforce.

pub(crate) use agent::QP_SLOT_BITS;

pub const MAX_QP: usize = 1 << QP_SLOT_BITS;
pub const MAX_SRQ: usize = MAX_QP;
pub const MAX_CQ: usize = 1 << 15;
pub const MAX_PD: usize = 1 << 16;
pub const MAX_AH: usize = 1 << 20;
pub const MAX_MR: usize = 1 << 18;
pub const MAX_MW: usize = 1 << 16;
/// Requests in one send queue, receive queue or shared receive queue.
pub const MAX_WR: u32 = 1 << 15;
/// One fewer than a copy takes, which leaves room for a datagram's GRH.
pub const MAX_SGE: u32 = sys::MAX_PIECES as u32 - 1;
/// Chained writes that share a system call. Each is two pieces of one copy.
pub const MAX_WRITES_AT_ONCE: usize = sys::MAX_PIECES / 2;
pub const MAX_INLINE: u32 = 1024;
pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 31;
pub const MAX_RD_ATOMIC: u8 = 128;
/// Attachments of queue pairs to multicast groups, in all.
pub const MAX_ATTACHMENTS: usize = 8192;
pub const MAX_DEVICE_MEMORY: usize = 1 << 20;
pub const COMPLETION_VECTORS: u32 = 16;
pub const GID_TABLE_LENGTH: usize = 32;
/// The only partition: the default one, as a full member.
pub const PKEY: u16 = 0xffff;
