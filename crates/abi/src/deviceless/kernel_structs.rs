//! Conversions from and to the kernel's structures, which rdma-core's own librdmacm imports.

use ctypes::*;

use crate::failure::Error;
use crate::guard::{Void, export};
use crate::verbs::{input, output};

/// Assigns the fields that have one name in both structures. Their widths may differ.
macro_rules! assign {
    ($to:expr, $from:expr; $($field:ident)+) => { $($to.$field = $from.$field as _;)+ };
}

macro_rules! assign_path {
    ($to:expr, $from:expr) => {
        assign!($to, $from; dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path pkey sl
            mtu_selector mtu rate_selector rate packet_life_time_selector packet_life_time preference)
    };
}

fn address_from_kernel(to: &mut ibv_ah_attr, from: &ib_uverbs_ah_attr) {
    to.grh.dgid.raw = from.grh.dgid;
    assign!(to.grh, from.grh; flow_label sgid_index hop_limit traffic_class);
    assign!(to, from; dlid sl src_path_bits static_rate is_global port_num);
}

/// Leaves `qp_state` alone: the caller has put there the state that it asked the kernel about.
fn qp_attr_from_kernel(to: &mut ibv_qp_attr, from: &ib_uverbs_qp_attr) {
    address_from_kernel(&mut to.ah_attr, &from.ah_attr);
    address_from_kernel(&mut to.alt_ah_attr, &from.alt_ah_attr);
    assign!(to.cap, from; max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data);
    assign!(to, from; cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags pkey_index
        alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout
        retry_cnt rnr_retry alt_port_num alt_timeout);
}

fn path_from_kernel(to: &mut ibv_sa_path_rec, from: &ib_user_path_rec) {
    (to.dgid.raw, to.sgid.raw) = (from.dgid, from.sgid);
    assign_path!(to, from);
}

fn path_to_kernel(to: &mut ib_user_path_rec, from: &ibv_sa_path_rec) {
    // SAFETY: every view of a GID covers the same 16 bytes.
    (to.dgid, to.sgid) = unsafe { (from.dgid.raw, from.sgid.raw) };
    assign_path!(to, from);
}

unsafe fn convert<To, From>(to: *mut To, from: *const From, copy: fn(&mut To, &From)) -> Result<(), Error> {
    copy(output(to, "dst")?, input(from, "src")?);
    Ok(())
}

export! {
    "IBVERBS_1.1" fn ibv_copy_ah_attr_from_kern(to: *mut ibv_ah_attr, from: *const ib_uverbs_ah_attr) -> Void {
        convert(to, from, address_from_kernel)
    }

    "IBVERBS_1.0" fn ibv_copy_qp_attr_from_kern(to: *mut ibv_qp_attr, from: *const ib_uverbs_qp_attr) -> Void {
        convert(to, from, qp_attr_from_kernel)
    }

    "IBVERBS_1.0" fn ibv_copy_path_rec_from_kern(to: *mut ibv_sa_path_rec, from: *const ib_user_path_rec)
        -> Void
    {
        convert(to, from, path_from_kernel)
    }

    "IBVERBS_1.0" fn ibv_copy_path_rec_to_kern(to: *mut ib_user_path_rec, from: *const ibv_sa_path_rec)
        -> Void
    {
        convert(to, from, path_to_kernel)
    }
}
