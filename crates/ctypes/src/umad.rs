//! `<infiniband/umad.h>`.

use super::*;

c_types! {
    headers "infiniband/umad.h";

    struct ib_mad_addr {
        qpn: u32,
        qkey: u32,
        lid: u16,
        sl: u8,
        path_bits: u8,
        grh_present: u8,
        gid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        gid: [u8; 16],
        flow_label: u32,
        pkey_index: u16,
        reserved: [u8; 6],
    }

    struct ib_user_mad {
        agent_id: u32,
        status: u32,
        timeout_ms: u32,
        retries: u32,
        length: u32,
        addr: ib_mad_addr,
    }

    struct umad_port {
        ca_name: [c_char; 20],
        portnum: c_int,
        base_lid: c_uint,
        lmc: c_uint,
        sm_lid: c_uint,
        sm_sl: c_uint,
        state: c_uint,
        phys_state: c_uint,
        rate: c_uint,
        capmask: u32,
        gid_prefix: u64,
        port_guid: u64,
        pkeys_size: c_uint,
        pkeys: *mut u16,
        link_layer: [c_char; 20],
    }

    struct umad_ca {
        ca_name: [c_char; 20],
        node_type: c_uint,
        numports: c_int,
        fw_ver: [c_char; 20],
        ca_type: [c_char; 40],
        hw_ver: [c_char; 20],
        node_guid: u64,
        system_guid: u64,
        ports: [*mut umad_port; 10],
    }

    struct umad_ca_pair => Origin::Newer {
        smi_name: [c_char; 20],
        smi_preferred_port: u32,
        gsi_name: [c_char; 20],
        gsi_preferred_port: u32,
    }

    struct umad_device_node {
        next: *mut umad_device_node,
        ca_name: *const c_char,
    }

    struct umad_reg_attr {
        mgmt_class: u8,
        mgmt_class_version: u8,
        flags: u32,
        method_mask: [u64; 2],
        oui: u32,
        rmpp_version: u8,
    }
}
