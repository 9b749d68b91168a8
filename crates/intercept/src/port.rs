//! A port's attributes, as `ibv_query_port`, libibumad, `/sys` and netlink give them.

use std::ffi::c_int;

use ctypes::ibv_port_attr;
use engine::subnet::{CAPABILITIES_2, Link, Speed, VL_CAP};
use engine::{LinkKind, Port};

const DOWN: u32 = 1;
const ACTIVE: u32 = 4;
const POLLING: u8 = 2;
const LINK_UP: u8 = 5;
const INFINIBAND: u8 = 1;
const ETHERNET: u8 = 2;
/// CM_SUP and IP_BASED_GIDS.
const CAPABILITIES: u32 = 1 << 16 | 1 << 26;
const GRH_REQUIRED: u8 = 1;

/// An Ethernet port shows the default.
pub fn link_of(port: &Port) -> Link {
    port.status().map(|status| status.link).unwrap_or_default()
}

/// `is_down` by a fault, or for want of a carrier.
pub fn port_attributes(port: &Port, is_down: bool) -> ibv_port_attr {
    let link = link_of(port);
    let ethernet = ibv_port_attr {
        state: if is_down { DOWN } else { ACTIVE },
        max_mtu: port.limits.max_mtu.code(),
        active_mtu: port.mtu().code(),
        gid_tbl_len: port.limits.gids as c_int,
        port_cap_flags: CAPABILITIES,
        max_msg_sz: port.limits.message,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        active_width: link.width_bit(),
        // Verbs has a bit for each speed, and this field has no room beyond NDR.
        active_speed: 1 << link.speed.min(Speed::Ndr) as u8,
        phys_state: if is_down { POLLING } else { LINK_UP },
        link_layer: ETHERNET,
        flags: if port.link == LinkKind::Iwarp { 0 } else { GRH_REQUIRED },
        ..Default::default()
    };
    port.status().map_or(ethernet, |status| ibv_port_attr {
        state: ethernet.state.min(status.state as u32),
        phys_state: if is_down { POLLING } else { status.physical_state as u8 },
        lid: status.address.lid,
        lmc: status.address.lmc,
        sm_lid: status.sm_lid,
        sm_sl: status.sm_service_level,
        subnet_timeout: status.subnet_timeout,
        port_cap_flags: status.capabilities,
        port_cap_flags2: CAPABILITIES_2,
        bad_pkey_cntr: status.pkey_violations.into(),
        pkey_tbl_len: port.limits.pkeys as u16,
        max_vl_num: VL_CAP,
        link_layer: INFINIBAND,
        flags: 0,
        ..ethernet
    })
}
