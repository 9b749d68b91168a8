//! Shared receive queues.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ctypes::*;
use engine::{CompletionQueue, SharedReceiveQueue, XrcDomain};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrNull, export, operations};

const HAS_TYPE: u32 = 1;
const HAS_PD: u32 = 1 << 1;
const HAS_XRCD_AND_CQ: u32 = 1 << 2 | 1 << 3;
const BASIC: u32 = 0;
const XRC: u32 = 1;
const CHANGE_MAX_WR: c_int = 1;
const CHANGE_LIMIT: c_int = 1 << 1;

objects! {
    ibv_srq: "srq" => Arc<SharedReceiveQueue>;
}

unsafe fn create(
    pd: *mut ibv_pd,
    srq_context: *mut c_void,
    attr: &mut ibv_srq_attr,
    xrc: Option<(Arc<XrcDomain>, Arc<CompletionQueue>)>,
) -> Result<*mut ibv_srq, Error> {
    let (domain, context) = domain_of(pd)?;
    let queue = inner(context)?.create_srq(domain, attr.max_wr, attr.max_sge, xrc)?;
    attr.max_sge = queue.query().max_sge;
    let srq = hand_out::<ibv_srq>(ibv_srq { context, srq_context, pd, ..Default::default() }, queue.clone());
    queue.events.set_token(srq as usize);
    Ok(srq)
}

export! {
    "IBVERBS_1.1" fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> OrNull<ibv_srq> {
        let init = output(init, "srq_init_attr")?;
        create(pd, init.srq_context, &mut init.attr, None)
    }

    "IBVERBS_1.1" fn ibv_modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: c_int) -> OrErrno {
        let (attr, wants) = (input(attr, "srq_attr")?, |change| mask & change != 0);
        if wants(!(CHANGE_MAX_WR | CHANGE_LIMIT)) {
            return Err(engine::Error::invalid("srq_attr_mask", mask, "some of enum ibv_srq_attr_mask").into());
        }
        Ok(inner(srq)?.modify(wants(CHANGE_MAX_WR).then_some(attr.max_wr), wants(CHANGE_LIMIT).then_some(attr.srq_limit))?)
    }

    "IBVERBS_1.1" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> OrErrno {
        *output(attr, "srq_attr")? = inner(srq)?.query().into();
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_destroy_srq(srq: *mut ibv_srq) -> OrErrno {
        destroy(srq, |queue| queue.destroy())
    }
}

operations! {
    control_path;
    fn ibv_create_srq_ex(_context: *mut ibv_context, init: *mut ibv_srq_init_attr_ex) -> OrNull<ibv_srq> {
        let init = output(init, "srq_init_attr_ex")?;
        let has = |bits| init.comp_mask & bits == bits;
        only_bits(init.comp_mask, (HAS_TYPE | HAS_PD | HAS_XRCD_AND_CQ).into(), "tag matching")?;
        let xrc = match if has(HAS_TYPE) { init.srq_type } else { BASIC } {
            BASIC if has(HAS_PD) => None,
            XRC if has(HAS_PD | HAS_XRCD_AND_CQ) => Some((inner(init.xrcd)?.clone(), inner(init.cq)?.queue.clone())),
            BASIC | XRC => return Err(engine::Error::Rule("comp_mask needs IBV_SRQ_INIT_ATTR_PD, and for XRC also _XRCD and _CQ").into()),
            _ => return Err(engine::Error::Unsupported("tag matching").into()),
        };
        create(init.pd, init.srq_context, &mut init.attr, xrc)
    }

    fn ibv_get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> OrErrno {
        *output(number, "srq_num")? = inner(srq)?.number()?;
        Ok(())
    }
}
