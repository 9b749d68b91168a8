//! The texts of enumerated values. Programs print and compare them, so they are part of the interface.

use std::ffi::{CStr, c_char};

use wire::{AsyncEventType, Code, WcStatus};

use crate::guard::{OrZero, export};

const NODE_TYPES: &[(u32, &CStr)] = &[
    (1, c"InfiniBand channel adapter"),
    (2, c"InfiniBand switch"),
    (3, c"InfiniBand router"),
    (4, c"iWARP NIC"),
    (5, c"usNIC"),
    (6, c"usNIC UDP"),
    (7, c"unspecified"),
];

const PORT_STATES: &[(u32, &CStr)] =
    &[(0, c"no state change (NOP)"), (1, c"down"), (2, c"init"), (3, c"armed"), (4, c"active"), (5, c"active defer")];

const OPCODES: &[(u32, &CStr)] = &[
    (0, c"rdma-write"),
    (1, c"rdma-write-with-imm"),
    (2, c"send"),
    (3, c"send-with-imm"),
    (4, c"rdma-read"),
    (5, c"atomic-cmp-and-swp"),
    (6, c"atomic-fetch-and-add"),
    (7, c"local-inv"),
    (8, c"bind-mw"),
    (9, c"send-with-inv"),
    (10, c"tso"),
    (11, c"driver1"),
    (14, c"flush"),
    (15, c"atomic-write"),
];

fn or_unknown(text: Option<&'static CStr>) -> *const c_char {
    text.unwrap_or(c"unknown").as_ptr()
}

fn look_up(table: &[(u32, &'static CStr)], number: u32) -> *const c_char {
    or_unknown(table.iter().find(|row| row.0 == number).map(|row| row.1))
}

export! {
    "IBVERBS_1.1" fn ibv_wc_status_str(status: u32) -> OrZero<*const c_char> {
        Ok(or_unknown(WcStatus::from_number(status).map(Code::label)))
    }

    "IBVERBS_1.1" fn ibv_event_type_str(event: u32) -> OrZero<*const c_char> {
        Ok(or_unknown(AsyncEventType::from_number(event).map(Code::label)))
    }

    "IBVERBS_1.1" fn ibv_node_type_str(node_type: u32) -> OrZero<*const c_char> {
        Ok(look_up(NODE_TYPES, node_type))
    }

    "IBVERBS_1.1" fn ibv_port_state_str(state: u32) -> OrZero<*const c_char> {
        Ok(look_up(PORT_STATES, state))
    }

    fn ibv_wr_opcode_str(opcode: u32) -> OrZero<*const c_char> {
        Ok(look_up(OPCODES, opcode))
    }
}
