//! A port's attributes, as `ibv_query_port`, libibumad, `/sys` and netlink give them.

use std::ffi::c_int;

use ctypes::ibv_port_attr;
use engine::{LinkKind, Port};

const DOWN: u32 = 1;
const ACTIVE: u32 = 4;
const POLLING: u8 = 2;
const LINK_UP: u8 = 5;
const INFINIBAND: u8 = 1;
/// About a second, as a power of two of 4.096 µs.
const SUBNET_TIMEOUT: u8 = 18;
const ETHERNET: u8 = 2;
/// CM_SUP and IP_BASED_GIDS.
const CAPABILITIES: u32 = 1 << 16 | 1 << 26;
const GRH_REQUIRED: u8 = 1;
/// Four lanes of 25 Gb/s: about what one core copies.
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;
pub const SPEED_IN_100_MBPS: u64 = 1000;

/// Only a port on InfiniBand has a `lid`.
pub fn port_attributes(port: &Port, lid: Option<u16>, is_down: bool) -> ibv_port_attr {
    let ethernet = ibv_port_attr {
        state: if is_down { DOWN } else { ACTIVE },
        max_mtu: port.limits.max_mtu.code(),
        active_mtu: port.mtu().code(),
        gid_tbl_len: port.limits.gids as c_int,
        port_cap_flags: CAPABILITIES,
        max_msg_sz: port.limits.message,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        active_width: WIDTH_4X,
        active_speed: SPEED_EDR,
        phys_state: if is_down { POLLING } else { LINK_UP },
        link_layer: ETHERNET,
        flags: if port.link == LinkKind::Iwarp { 0 } else { GRH_REQUIRED },
        ..Default::default()
    };
    lid.map_or(ethernet, |lid| ibv_port_attr {
        lid,
        sm_lid: engine::subnet::SM_LID,
        subnet_timeout: SUBNET_TIMEOUT,
        port_cap_flags: engine::subnet::ADAPTER_CAPABILITIES,
        link_layer: INFINIBAND,
        flags: 0,
        ..ethernet
    })
}
