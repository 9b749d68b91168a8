//! libmlx5 and libefa. Programs bind these names at load, then call them only on that vendor's card, or to probe for it.

use std::ffi::c_void;

use crate::failure::Error;
use crate::guard::{OrErrno, OrMinusOne, OrNegativeErrno, OrNull, OrZero, Void, export};

export! {
    "MLX5_1.8" fn mlx5dv_is_supported() -> OrZero<bool> {
        Ok(false)
    }
}

// Programs call these to probe for the card. Failure is the expected answer, so it is not reported on stderr.
refuse! {
    Error::Silent(libc::EOPNOTSUPP);
    "MLX5_1.0" OrErrno: mlx5dv_query_device;
    "MLX5_1.7" OrNull<c_void>: mlx5dv_open_device;
    "MLX5_1.19" OrErrno: _mlx5dv_query_port;
    "MLX5_1.21" OrNull<c_void>: mlx5dv_get_vfio_device_list;
    "MLX5_1.25" OrErrno: mlx5dv_get_data_direct_sysfs_path;
    "MLX5_1.27" Void: _mlx5dv_get_export_sizes;
}

refuse! {
    Error::Needs("an NVIDIA mlx5 card");
    "MLX5_1.1" OrNull<c_void>: mlx5dv_create_cq;
    "MLX5_1.2" OrErrno: mlx5dv_init_obj, mlx5dv_set_context_attr;
    "MLX5_1.3" OrNull<c_void>: mlx5dv_create_qp, mlx5dv_create_wq;
    "MLX5_1.4" OrErrno: mlx5dv_get_clock_info;
    "MLX5_1.5" OrNull<c_void>: mlx5dv_create_flow_action_esp;
    "MLX5_1.6" OrNull<c_void>: mlx5dv_create_flow_matcher, mlx5dv_create_flow;
    "MLX5_1.6" OrErrno: mlx5dv_destroy_flow_matcher;
    "MLX5_1.7" OrNull<c_void>: mlx5dv_create_flow_action_modify_header, mlx5dv_create_flow_action_packet_reformat,
        mlx5dv_devx_alloc_uar, mlx5dv_devx_obj_create, mlx5dv_devx_umem_reg;
    "MLX5_1.7" Void: mlx5dv_devx_free_uar;
    "MLX5_1.7" OrErrno: mlx5dv_devx_general_cmd, mlx5dv_devx_obj_destroy, mlx5dv_devx_obj_modify, mlx5dv_devx_obj_query,
        mlx5dv_devx_query_eqn, mlx5dv_devx_umem_dereg;
    "MLX5_1.8" OrErrno: mlx5dv_devx_cq_modify, mlx5dv_devx_cq_query, mlx5dv_devx_ind_tbl_modify,
        mlx5dv_devx_ind_tbl_query, mlx5dv_devx_qp_modify, mlx5dv_devx_qp_query, mlx5dv_devx_srq_modify,
        mlx5dv_devx_srq_query, mlx5dv_devx_wq_modify, mlx5dv_devx_wq_query;
    "MLX5_1.9" OrNull<c_void>: mlx5dv_devx_create_cmd_comp;
    "MLX5_1.9" Void: mlx5dv_devx_destroy_cmd_comp;
    "MLX5_1.9" OrErrno: mlx5dv_devx_get_async_cmd_comp, mlx5dv_devx_obj_query_async;
    "MLX5_1.10" OrNull<c_void>: mlx5dv_alloc_dm, mlx5dv_create_mkey, mlx5dv_dr_action_create_dest_table,
        mlx5dv_dr_action_create_dest_ibv_qp, mlx5dv_dr_action_create_dest_vport, mlx5dv_dr_action_create_flow_counter,
        mlx5dv_dr_action_create_drop, mlx5dv_dr_action_create_modify_header, mlx5dv_dr_action_create_packet_reformat,
        mlx5dv_dr_action_create_tag, mlx5dv_dr_domain_create, mlx5dv_dr_matcher_create, mlx5dv_dr_rule_create,
        mlx5dv_dr_table_create, mlx5dv_qp_ex_from_ibv_qp_ex;
    "MLX5_1.10" OrErrno: mlx5dv_destroy_mkey, mlx5dv_dr_action_destroy, mlx5dv_dr_domain_destroy, mlx5dv_dr_domain_sync,
        mlx5dv_dr_matcher_destroy, mlx5dv_dr_rule_destroy, mlx5dv_dr_table_destroy;
    "MLX5_1.11" OrNull<c_void>: mlx5dv_devx_create_event_channel;
    "MLX5_1.11" Void: mlx5dv_devx_destroy_event_channel;
    "MLX5_1.11" OrMinusOne<isize>: mlx5dv_devx_get_event;
    "MLX5_1.11" OrErrno: mlx5dv_devx_subscribe_devx_event, mlx5dv_devx_subscribe_devx_event_fd;
    "MLX5_1.12" OrNull<c_void>: mlx5dv_alloc_var, mlx5dv_dr_action_create_flow_meter;
    "MLX5_1.12" OrErrno: mlx5dv_dr_action_modify_flow_meter, mlx5dv_dump_dr_domain, mlx5dv_dump_dr_matcher,
        mlx5dv_dump_dr_rule, mlx5dv_dump_dr_table;
    "MLX5_1.12" Void: mlx5dv_free_var;
    "MLX5_1.13" OrNull<c_void>: mlx5dv_pp_alloc;
    "MLX5_1.13" Void: mlx5dv_pp_free;
    "MLX5_1.14" OrNull<c_void>: mlx5dv_dr_action_create_default_miss;
    "MLX5_1.14" Void: mlx5dv_dr_domain_set_reclaim_device_memory;
    "MLX5_1.14" OrErrno: mlx5dv_modify_qp_lag_port, mlx5dv_query_qp_lag_port;
    "MLX5_1.15" OrNull<c_void>: mlx5dv_dr_action_create_dest_devx_tir;
    "MLX5_1.16" OrNull<c_void>: mlx5dv_dr_action_create_dest_array, mlx5dv_dr_action_create_flow_sampler;
    "MLX5_1.17" OrNull<c_void>: mlx5dv_dr_action_create_aso, mlx5dv_dr_action_create_pop_vlan,
        mlx5dv_dr_action_create_push_vlan, mlx5dv_sched_leaf_create, mlx5dv_sched_node_create;
    "MLX5_1.17" OrErrno: mlx5dv_dr_action_modify_aso, mlx5dv_modify_qp_sched_elem, mlx5dv_modify_qp_udp_sport,
        mlx5dv_sched_leaf_destroy, mlx5dv_sched_leaf_modify, mlx5dv_sched_node_destroy, mlx5dv_sched_node_modify;
    "MLX5_1.18" OrErrno: mlx5dv_reserved_qpn_alloc, mlx5dv_reserved_qpn_dealloc;
    "MLX5_1.19" OrNull<c_void>: mlx5dv_devx_umem_reg_ex, mlx5dv_dm_map_op_addr;
    "MLX5_1.20" Void: mlx5dv_dr_domain_allow_duplicate_rules;
    "MLX5_1.20" OrErrno: mlx5dv_map_ah_to_qp, _mlx5dv_mkey_check;
    "MLX5_1.20" OrNegativeErrno: mlx5dv_qp_cancel_posted_send_wrs;
    "MLX5_1.21" OrErrno: mlx5dv_crypto_login, mlx5dv_crypto_login_query_state, mlx5dv_crypto_logout,
        mlx5dv_dci_stream_id_reset, mlx5dv_dek_destroy, mlx5dv_dek_query, mlx5dv_dr_matcher_set_layout,
        mlx5dv_vfio_process_events;
    "MLX5_1.21" OrNull<c_void>: mlx5dv_dek_create, mlx5dv_dr_action_create_dest_ib_port;
    "MLX5_1.21" OrMinusOne: mlx5dv_vfio_get_events_fd;
    "MLX5_1.22" OrErrno: mlx5dv_dr_aso_other_domain_link, mlx5dv_dr_aso_other_domain_unlink;
    "MLX5_1.23" OrNull<c_void>: mlx5dv_devx_alloc_msi_vector, mlx5dv_devx_create_eq;
    "MLX5_1.23" OrErrno: mlx5dv_devx_destroy_eq, mlx5dv_devx_free_msi_vector;
    "MLX5_1.24" OrNull<c_void>: mlx5dv_create_steering_anchor, mlx5dv_crypto_login_create,
        mlx5dv_dr_action_create_dest_root_table;
    "MLX5_1.24" OrErrno: mlx5dv_crypto_login_destroy, mlx5dv_crypto_login_query, mlx5dv_destroy_steering_anchor;
    "MLX5_1.25" OrNull<c_void>: mlx5dv_reg_dmabuf_mr;
    "MLX5_1.25.1" OrNull<c_void>: __mlx5dv_create_flow;
    "MLX5_1.26" OrMinusOne: mlx5dv_devx_uar_export_dmabuf_fd;
    "MLX5_1.27" OrErrno: mlx5dv_devx_obj_export, mlx5dv_devx_umem_export, mlx5dv_var_export;
    "MLX5_1.27" OrNull<c_void>: mlx5dv_devx_obj_import, mlx5dv_devx_umem_import, mlx5dv_var_import;
    "MLX5_1.27" Void: mlx5dv_devx_obj_unimport, mlx5dv_devx_umem_unimport, mlx5dv_var_unimport;
}

refuse! {
    Error::Silent(libc::EOPNOTSUPP);
    "EFA_1.1" OrErrno: efadv_query_device;
}

refuse! {
    Error::Needs("an Amazon EFA card");
    "EFA_1.0" OrNull<c_void>: efadv_create_driver_qp;
    "EFA_1.1" OrNull<c_void>: efadv_create_qp_ex;
    "EFA_1.1" OrErrno: efadv_query_ah;
    "EFA_1.2" OrNull<c_void>: efadv_cq_from_ibv_cq_ex, efadv_create_cq;
    "EFA_1.3" OrErrno: efadv_query_mr;
    "EFA_1.4" OrErrno: efadv_query_qp_wqs, efadv_query_cq;
    "EFA_1.5" OrNegativeErrno: efadv_get_max_sq_depth, efadv_get_max_rq_depth;
    "EFA_1.6" OrNull<c_void>: efadv_qp_from_ibv_qp_ex;
    "EFA_1.7" OrNull<c_void>: efadv_create_comp_cntr;
}
