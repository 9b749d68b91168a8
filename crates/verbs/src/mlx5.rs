//! The driver of ConnectX cards: which cards have it, and how it lays out a send queue.

use crate::opcodes::SendOps;
use crate::{Capacity, Transport};

const VENDOR: u64 = 0x02c9;
/// The bytes of a block, and of each of the segments that a request is made of.
const BLOCK: u32 = 64;
const SEGMENT: u32 = 16;

/// Whether these are the IDs of a Connect-IB, a ConnectX-4 or later, or a BlueField.
pub fn drives(vendor: u64, part: u64) -> bool {
    vendor == VENDOR && matches!(part, 0x1011..=0x10ff | 0xa2d0..=0xa2ff)
}

/// How many blocks each request takes. `max_qp_wr` counts those, and every request gets room for the longest.
pub fn blocks_per_request(transport: Transport, operations: Option<SendOps>, capacity: Capacity) -> u32 {
    let has = |some| operations.map_or(transport != Transport::Ud, |asked| asked.intersects(some));
    let of_operation = if has(SendOps::BIND_MW | SendOps::LOCAL_INV) {
        12
    } else if has(SendOps::COMPARE_SWAP | SendOps::FETCH_ADD) {
        3
    } else if has(SendOps::WRITE | SendOps::WRITE_WITH_IMM | SendOps::READ) {
        2
    } else {
        1
    };
    let of_transport = match transport {
        Transport::Ud => 3,
        Transport::XrcSend | Transport::XrcReceive => 1,
        Transport::Rc | Transport::Uc => 0,
    };
    // Inline data follows a word that gives its length.
    let inline = if capacity.inline == 0 { 0 } else { (capacity.inline + 4).div_ceil(SEGMENT) };
    ((of_operation + of_transport + capacity.send_sge.max(inline)) * SEGMENT).div_ceil(BLOCK)
}
