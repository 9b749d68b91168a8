//! What the device says of itself.

use std::ffi::c_int;

use ctypes::*;
use engine::limits::{Capabilities, OnDemand};
use engine::{Context, LinkKind, Port};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, export, operations};

const NOT_ON_IWARP: Capabilities = Capabilities::RC_RNR_NAK_GEN.union(Capabilities::XRC);
const ATOMIC_HCA: u32 = 1;
/// Send, receive and SRQ receive; then also write; then also read, atomics, flush and atomic write.
const ODP_UD: u32 = 0b10_0011;
const ODP_UC: u32 = ODP_UD | 1 << 2;
const ODP_RC: u32 = 0xff;
const ODP_IWARP: u32 = 0x3f;
const AUTO_PATH_MIG: u32 = 1 << 4;
const VALUES_RAW_CLOCK: u32 = 1;

fn device_attributes(context: &Context) -> Result<ibv_device_attr, Error> {
    let (guid, limits) = (u64::from_ne_bytes(context.port(Port::FIRST.into())?.guid), context.settings().limits);
    let all = ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: limits.mr_size,
        page_size_cap: !(sys::page_size() as u64 - 1),
        vendor_id: engine::subnet::VENDOR_ID,
        vendor_part_id: 1,
        max_qp: limits.qp as c_int,
        max_qp_wr: limits.wr as c_int,
        device_cap_flags: limits.capabilities.bits(),
        max_sge: limits.sge as c_int,
        max_sge_rd: limits.read_sge as c_int,
        max_cq: limits.cq as c_int,
        max_cqe: limits.cqe as c_int,
        max_mr: limits.mr as c_int,
        max_pd: limits.pd as c_int,
        max_qp_rd_atom: limits.responder_resources.into(),
        max_res_rd_atom: limits.all_responder_resources as c_int,
        max_qp_init_rd_atom: limits.initiator_depth.into(),
        atomic_cap: if limits.has_atomics { ATOMIC_HCA } else { 0 },
        max_mw: limits.mw as c_int,
        max_mcast_grp: limits.groups as c_int,
        max_mcast_qp_attach: limits.group_members as c_int,
        max_total_mcast_qp_attach: limits.attachments as c_int,
        max_ah: limits.ah as c_int,
        max_srq: limits.srq as c_int,
        max_srq_wr: limits.srq_wr as c_int,
        max_srq_sge: limits.srq_sge as c_int,
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: context.settings().device().ports,
        ..Default::default()
    };
    if let Some(node) = &context.settings().node {
        let (sys_image_guid, max_pkeys) =
            (node.info.system_guid.to_be(), engine::subnet::PKEYS.min(context.settings().limits.pkeys) as u16);
        return Ok(ibv_device_attr {
            sys_image_guid,
            max_pkeys,
            device_cap_flags: all.device_cap_flags | AUTO_PATH_MIG,
            ..all
        });
    } else if context.settings().link != LinkKind::Iwarp {
        return Ok(all);
    }
    Ok(ibv_device_attr {
        device_cap_flags: (limits.capabilities - NOT_ON_IWARP).bits(),
        max_sge_rd: 1,
        max_mcast_grp: 0,
        max_mcast_qp_attach: 0,
        max_total_mcast_qp_attach: 0,
        max_ah: 0,
        ..all
    })
}

export! {
    "IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> OrErrno {
        let context = inherited(context)?;
        *output(attr, "device_attr")? = device_attributes(context)?;
        Ok(())
    }
}

operations! {
    control_path;
    fn ibv_query_device_ex(context: *mut ibv_context, _input: *const ibv_query_device_ex_input, attr: *mut ibv_device_attr_ex, size: usize) -> OrErrno {
        let context = inherited(context)?;
        let limits = &context.settings().limits;
        let [rc_odp_caps, uc_odp_caps, ud_odp_caps, xrc_odp_caps] = match context.settings().link {
            _ if limits.on_demand == OnDemand::None => [0; 4],
            LinkKind::Iwarp => [ODP_IWARP, 0, 0, 0],
            _ => [ODP_RC, ODP_UC, ODP_UD, ODP_RC],
        };
        let per_transport_caps = ibv_odp_caps_per_transport_caps { rc_odp_caps, uc_odp_caps, ud_odp_caps };
        let attributes = ibv_device_attr_ex {
            orig_attr: device_attributes(context)?,
            odp_caps: ibv_odp_caps { general_caps: [0, 0b01, 0b11][limits.on_demand as usize], per_transport_caps },
            xrc_odp_caps,
            completion_timestamp_mask: if limits.has_timestamps { u64::MAX >> 4 } else { 0 },
            // In kHz: the clock counts nanoseconds.
            hca_core_clock: if limits.has_timestamps { 1_000_000 } else { 0 },
            device_cap_flags_ex: device_attributes(context)?.device_cap_flags.into(),
            max_dm_size: limits.device_memory as u64,
            phys_port_cnt_ex: context.settings().device().ports.into(),
            ..Default::default()
        };
        output_sized(attr, size, attributes, "attr")
    }

    fn ibv_query_rt_values_ex(_context: *mut ibv_context, values: *mut ibv_values_ex) -> OrErrno {
        let values = output(values, "values")?;
        only_bits(values.comp_mask, VALUES_RAW_CLOCK.into(), "values other than the raw clock")?;
        // Cards give the count of cycles as nanoseconds alone, and programs compare it with timestamps as such.
        values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: engine::clock() as _ };
        Ok(())
    }
}
