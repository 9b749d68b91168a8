//! Conversions between C structures and the engine's plain types.

use engine::{AddressAttributes, Capacity, Completion, SrqAttributes};
use wire::Gid;

use super::*;

impl From<ibv_gid> for Gid {
    fn from(gid: ibv_gid) -> Self {
        // SAFETY: both members are plain bytes.
        Self(unsafe { gid.raw })
    }
}

impl From<&ibv_ah_attr> for AddressAttributes {
    fn from(attr: &ibv_ah_attr) -> Self {
        Self {
            destination: attr.grh.dgid.into(),
            flow_label: attr.grh.flow_label,
            source_index: attr.grh.sgid_index,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
            lid: attr.dlid,
            service_level: attr.sl,
            path_bits: attr.src_path_bits,
            static_rate: attr.static_rate,
            is_global: attr.is_global != 0,
            port: attr.port_num,
        }
    }
}

impl From<AddressAttributes> for ibv_ah_attr {
    fn from(address: AddressAttributes) -> Self {
        let AddressAttributes { flow_label, hop_limit, traffic_class, static_rate, .. } = address;
        Self {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: address.destination.0 },
                flow_label,
                sgid_index: address.source_index,
                hop_limit,
                traffic_class,
            },
            dlid: address.lid,
            sl: address.service_level,
            src_path_bits: address.path_bits,
            static_rate,
            is_global: address.is_global.into(),
            port_num: address.port,
        }
    }
}

impl From<&Completion> for ibv_wc {
    #[inline(always)]
    fn from(completion: &Completion) -> Self {
        Self {
            wr_id: completion.id,
            status: completion.status as u32,
            opcode: completion.opcode as u32,
            vendor_err: 0,
            byte_len: completion.length,
            imm_data: completion.extra,
            qp_num: completion.qpn.get(),
            src_qp: completion.source.get(),
            wc_flags: completion.flags.bits().into(),
            pkey_index: 0,
            slid: completion.source_lid,
            sl: completion.service_level,
            dlid_path_bits: 0,
        }
    }
}

impl From<Capacity> for ibv_qp_cap {
    fn from(capacity: Capacity) -> Self {
        let Capacity { send_wr, receive_wr, send_sge, receive_sge, inline } = capacity;
        Self {
            max_send_wr: send_wr,
            max_recv_wr: receive_wr,
            max_send_sge: send_sge,
            max_recv_sge: receive_sge,
            max_inline_data: inline,
        }
    }
}

impl From<SrqAttributes> for ibv_srq_attr {
    fn from(attributes: SrqAttributes) -> Self {
        Self { max_wr: attributes.max_wr, max_sge: attributes.max_sge, srq_limit: attributes.limit }
    }
}
