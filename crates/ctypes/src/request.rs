//! Work requests.

use super::*;

c_types! {
    headers "infiniband/verbs.h";

    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: c_uint,
        /// Big-endian immediate data, or the rkey to invalidate: C has a union of the two.
        imm_data: u32,
        wr: ibv_send_wr_wr,
        qp_type: ibv_send_wr_qp_type,
        ext: ibv_send_wr_ext => Field::Named("bind_mw"),
    }

    union ibv_send_wr_wr => Origin::Member where "struct ibv_send_wr", "wr" {
        rdma: ibv_send_wr_rdma,
        atomic: ibv_send_wr_atomic,
        ud: ibv_send_wr_ud,
    }

    struct ibv_send_wr_rdma => Origin::Member where "struct ibv_send_wr", "wr.rdma" {
        remote_addr: u64,
        rkey: u32,
    }

    struct ibv_send_wr_atomic => Origin::Member where "struct ibv_send_wr", "wr.atomic" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct ibv_send_wr_ud => Origin::Member where "struct ibv_send_wr", "wr.ud" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    union ibv_send_wr_qp_type => Origin::Member where "struct ibv_send_wr", "qp_type" {
        xrc: ibv_send_wr_xrc,
    }

    struct ibv_send_wr_xrc => Origin::Member where "struct ibv_send_wr", "qp_type.xrc" {
        remote_srqn: u32,
    }

    union ibv_send_wr_ext => Origin::Anonymous {
        bind_mw: ibv_send_wr_bind_mw,
        tso: ibv_send_wr_tso,
    }

    struct ibv_send_wr_bind_mw => Origin::Member where "struct ibv_send_wr", "bind_mw" {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_send_wr_tso => Origin::Member where "struct ibv_send_wr", "tso" {
        hdr: *mut c_void,
        hdr_sz: u16,
        mss: u16,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
}
