//! The most that any device has. The tables in shared memory are of these sizes.

use wire::Mtu;

use crate::GidLayout;
use crate::opcodes::SendOps;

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
pub const MAX_INLINE: u32 = 1024;
pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 31;
pub const MAX_RD_ATOMIC: u8 = 128;
/// Attachments of queue pairs to multicast groups, in all.
pub const MAX_ATTACHMENTS: usize = 8192;
pub const MAX_DEVICE_MEMORY: usize = 1 << 20;
pub const COMPLETION_VECTORS: u32 = 16;
pub const GID_TABLE_LENGTH: usize = 256;
pub const MAX_DEVICES: usize = 16;
pub const MAX_PORTS: usize = 4;
/// The default partition, as a full member. It is the only one on Ethernet.
pub const PKEY: u16 = 0xffff;

bitflags::bitflags! {
    /// The part of `enum ibv_device_cap_flags` that softfabric has.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        const BAD_PKEY_CNTR = 1 << 1;
        const BAD_QKEY_CNTR = 1 << 2;
        const CURR_QP_STATE_MOD = 1 << 7;
        const PORT_ACTIVE_EVENT = 1 << 10;
        const SYS_IMAGE_GUID = 1 << 11;
        const RC_RNR_NAK_GEN = 1 << 12;
        const SRQ_RESIZE = 1 << 13;
        const MEM_WINDOW = 1 << 17;
        const XRC = 1 << 20;
        const MEM_MGT_EXTENSIONS = 1 << 21;
        const MEM_WINDOW_TYPE_2B = 1 << 24;
    }
}

/// Which regions can be paged on demand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OnDemand {
    None,
    Explicit,
    /// One that spans the whole address space, too.
    Implicit,
}

/// What one device advertises in `ibv_query_device` and `ibv_query_port`, and its calls enforce. No figure may exceed the
/// default's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub qp: usize,
    pub srq: usize,
    pub cq: usize,
    pub pd: usize,
    pub ah: usize,
    pub mr: usize,
    pub mw: usize,
    pub mr_size: u64,
    pub wr: u32,
    pub sge: u32,
    pub read_sge: u32,
    pub srq_wr: u32,
    pub srq_sge: u32,
    pub inline: u32,
    pub message: u32,
    pub cqe: u32,
    pub completion_vectors: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    /// Of all queue pairs together.
    pub all_responder_resources: u32,
    pub groups: usize,
    pub group_members: usize,
    pub attachments: usize,
    pub device_memory: usize,
    pub gids: usize,
    pub gid_layout: GidLayout,
    /// The most entries that a port on InfiniBand shows of its table of P_Keys.
    pub pkeys: usize,
    pub max_mtu: Mtu,
    pub active_mtu: Mtu,
    pub capabilities: Capabilities,
    pub on_demand: OnDemand,
    pub has_atomics: bool,
    pub has_timestamps: bool,
    /// Whether the card has the driver of a ConnectX-4 or later, and with it that driver's ways.
    pub is_mlx5: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            qp: MAX_QP,
            srq: MAX_SRQ,
            cq: MAX_CQ,
            pd: MAX_PD,
            ah: MAX_AH,
            mr: MAX_MR,
            mw: MAX_MW,
            mr_size: u64::MAX,
            wr: MAX_WR,
            sge: MAX_SGE,
            read_sge: MAX_SGE,
            srq_wr: MAX_WR,
            srq_sge: MAX_SGE,
            inline: MAX_INLINE,
            message: MAX_MESSAGE,
            cqe: MAX_CQE,
            completion_vectors: COMPLETION_VECTORS,
            responder_resources: MAX_RD_ATOMIC,
            initiator_depth: MAX_RD_ATOMIC,
            all_responder_resources: u32::from(MAX_RD_ATOMIC) * MAX_QP as u32,
            groups: MAX_ATTACHMENTS,
            group_members: MAX_ATTACHMENTS,
            attachments: MAX_ATTACHMENTS,
            device_memory: MAX_DEVICE_MEMORY,
            gids: GID_TABLE_LENGTH,
            gid_layout: GidLayout::default(),
            pkeys: usize::MAX,
            max_mtu: Mtu::Bytes4096,
            active_mtu: Mtu::Bytes4096,
            capabilities: Capabilities::all(),
            on_demand: OnDemand::Implicit,
            has_atomics: true,
            has_timestamps: true,
            is_mlx5: false,
        }
    }
}

impl Limits {
    /// The operations that the device has, on whichever type of queue pair offers them.
    pub fn operations(&self) -> SendOps {
        let mut operations = SendOps::all();
        operations.set(SendOps::COMPARE_SWAP | SendOps::FETCH_ADD, self.has_atomics);
        operations.set(SendOps::BIND_MW, self.capabilities.contains(Capabilities::MEM_WINDOW));
        operations.set(
            SendOps::LOCAL_INV | SendOps::SEND_WITH_INV,
            self.capabilities.contains(Capabilities::MEM_MGT_EXTENSIONS),
        );
        operations
    }
}
