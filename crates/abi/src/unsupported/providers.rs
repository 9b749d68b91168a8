//! The private interface between libibverbs and its provider libraries.
//!
//! A real provider may load beside this library, and then binds these names. It registers itself, is never handed a
//! device, and so calls nothing else. The names carry no version, which satisfies every `IBVERBS_PRIVATE_*` node.

use crate::guard::{Void, export};

macro_rules! do_nothing {
    ($($name:ident)+) => {
        export! { $(fn $name() -> Void { Ok(()) })+ }
    };
}

#[unsafe(no_mangle)]
static verbs_allow_disassociate_destroy: bool = false;

export! {
    "IBVERBS_1.1" fn ibv_register_driver() -> Void {
        Ok(())
    }
}

do_nothing! {
    __ioctl_final_num_attrs __verbs_log _verbs_init_and_alloc_context execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm
    ibv_cmd_alloc_dmah ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast ibv_cmd_close_xrcd ibv_cmd_create_ah
    ibv_cmd_create_comp_cntr ibv_cmd_create_counters ibv_cmd_create_cq ibv_cmd_create_cq_ex ibv_cmd_create_cq_ex2
    ibv_cmd_create_flow ibv_cmd_create_flow_action_esp ibv_cmd_create_qp ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2
    ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw
    ibv_cmd_dealloc_pd ibv_cmd_dereg_mr ibv_cmd_destroy_ah ibv_cmd_destroy_comp_cntr ibv_cmd_destroy_counters
    ibv_cmd_destroy_cq ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp ibv_cmd_destroy_rwq_ind_table
    ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast ibv_cmd_export_dmabuf_fd ibv_cmd_free_dm
    ibv_cmd_free_dmah ibv_cmd_get_context ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_modify_cq
    ibv_cmd_modify_flow_action_esp ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq
    ibv_cmd_open_qp ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
    ibv_cmd_qp_attach_comp_cntr ibv_cmd_query_comp_cntr_caps ibv_cmd_query_context ibv_cmd_query_device_any
    ibv_cmd_query_mr ibv_cmd_query_port ibv_cmd_query_port_speed ibv_cmd_query_qp ibv_cmd_query_srq
    ibv_cmd_read_comp_cntr ibv_cmd_read_counters ibv_cmd_read_err_comp_cntr ibv_cmd_reg_dm_mr ibv_cmd_reg_dmabuf_mr
    ibv_cmd_reg_mr ibv_cmd_reg_mr_ex ibv_cmd_req_notify_cq ibv_cmd_rereg_mr ibv_cmd_resize_cq ibv_cmd_set_comp_cntr
    ibv_cmd_set_err_comp_cntr ibv_dmabuf_heap_alloc ibv_dmabuf_heap_cc_shared_init ibv_dmabuf_heap_destroy
    ibv_dmabuf_heap_free ibv_read_ibdev_sysfs_file verbs_init_cq verbs_open_device verbs_set_ops verbs_uninit_context
}

// The name of the registration call carries the number of the private interface.
do_nothing! {
    verbs_register_driver_25 verbs_register_driver_26 verbs_register_driver_27 verbs_register_driver_28
    verbs_register_driver_29 verbs_register_driver_30 verbs_register_driver_31 verbs_register_driver_32
    verbs_register_driver_33 verbs_register_driver_34 verbs_register_driver_35 verbs_register_driver_36
    verbs_register_driver_37 verbs_register_driver_38 verbs_register_driver_39 verbs_register_driver_40
    verbs_register_driver_41 verbs_register_driver_42 verbs_register_driver_43 verbs_register_driver_44
    verbs_register_driver_45 verbs_register_driver_46 verbs_register_driver_47 verbs_register_driver_48
    verbs_register_driver_49 verbs_register_driver_50 verbs_register_driver_51 verbs_register_driver_52
    verbs_register_driver_53 verbs_register_driver_54 verbs_register_driver_55 verbs_register_driver_56
    verbs_register_driver_57 verbs_register_driver_58 verbs_register_driver_59 verbs_register_driver_60
    verbs_register_driver_61 verbs_register_driver_62 verbs_register_driver_63 verbs_register_driver_64
    verbs_register_driver_65 verbs_register_driver_66 verbs_register_driver_67 verbs_register_driver_68
    verbs_register_driver_69 verbs_register_driver_70 verbs_register_driver_71 verbs_register_driver_72
    verbs_register_driver_73 verbs_register_driver_74 verbs_register_driver_75 verbs_register_driver_76
    verbs_register_driver_77 verbs_register_driver_78 verbs_register_driver_79
}
