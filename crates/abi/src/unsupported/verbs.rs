//! Public verbs that need a kernel driver or a card's hardware.

use std::ffi::c_void;

use crate::failure::Error;
use crate::guard::{OrErrno, OrNull, Void};

refuse! {
    Error::Needs("a kernel driver, which can share one context among processes");
    "IBVERBS_1.10" OrNull<c_void>: ibv_import_device, ibv_import_pd, ibv_import_mr;
    "IBVERBS_1.10" Void: ibv_unimport_pd, ibv_unimport_mr;
    "IBVERBS_1.13" OrNull<c_void>: ibv_import_dm;
    "IBVERBS_1.13" Void: ibv_unimport_dm;
}

refuse! {
    Error::Needs("a card that does DMA");
    "IBVERBS_1.15" OrNull<c_void>: ibv_alloc_dmah;
    "IBVERBS_1.15" OrErrno: ibv_dealloc_dmah;
}

refuse! {
    Error::Needs("a card with completion counters");
    "IBVERBS_1.18" OrNull<c_void>: ibv_create_comp_cntr;
    "IBVERBS_1.18" OrErrno: ibv_destroy_comp_cntr, ibv_qp_attach_comp_cntr, ibv_set_comp_cntr, ibv_set_err_comp_cntr,
        ibv_inc_comp_cntr, ibv_inc_err_comp_cntr, ibv_read_comp_cntr, ibv_read_err_comp_cntr;
}

// librdmacm, UCX and NCCL make these calls on every device to learn what it has, and go on without.
refuse! {
    Error::Silent(libc::EOPNOTSUPP);
    "IBVERBS_1.10" OrErrno: ibv_query_ece, ibv_set_ece;
    "IBVERBS_1.18" OrErrno: _ibv_query_comp_cntr_caps;
}
