//! The calls that set up a synchronous id in one step.

use std::ffi::c_int;
use std::ptr;

use ctypes::*;
use engine::Transport;
use sys::Unpoisoned;
use wire::cm::RejectReason;

use super::addrinfo::PASSIVE;
use super::queues::{create_plain_qp, destroy_queue};
use super::{channel, event, id};
use crate::failure::Error;
use crate::guard::{OrMinusOne, Void, export};
use crate::verbs::*;

unsafe fn set_up(
    made: *mut rdma_cm_id,
    res: &rdma_addrinfo,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> Result<(), Error> {
    let mut init = output(init, "qp_init_attr").ok();
    init.iter_mut().for_each(|init| init.qp_type = res.ai_qp_type as u32);
    if res.ai_flags & PASSIVE == 0 {
        const TIMEOUT_MS: i32 = 2000;
        id::resolve_address(made, res.ai_src_addr, res.ai_dst_addr, TIMEOUT_MS)?;
        id::resolve_route(made)?;
        return init.map_or(Ok(()), |init| create_plain_qp(made, pd, init));
    }
    id::bind(made, res.ai_src_addr)?;
    if !pd.is_null() {
        output(made, "id")?.pd = pd;
    }
    inner(made)?.extras.locked().qp_template = init.map(|init| Box::new(*init));
    Ok(())
}

/// Gives the id of a request its queue pair, and the event to keep.
unsafe fn receive(listener: *mut rdma_cm_id, event: *mut rdma_cm_event) -> Result<*mut rdma_cm_id, Error> {
    let rdma_cm_event { id: made, listen_id, .. } = *input(event, "event")?;
    if listen_id.is_null() {
        destroy(event, |_| Ok(()))?;
        return Err(engine::Error::Rule("the listener's next event was not a request").into());
    }
    output(made, "id")?.event = event;
    let template = inner(listener)?.extras.locked().qp_template.as_deref().copied();
    if let Some(mut init) = template
        && let Err(error) = create_plain_qp(made, input(listener, "listen")?.pd, &mut init)
    {
        let _ = inner(made)?.id.reject(RejectReason::NoQp, &[]);
        return id::end(made).and(Err(error));
    }
    Ok(made)
}

export! {
    cancellable;
    "RDMACM_1.0" fn rdma_get_request(listen: *mut rdma_cm_id, id: *mut *mut rdma_cm_id) -> c_int {
        let descriptor = || {
            output(id, "id")?;
            if !inner(listen)?.extras.locked().is_synchronous {
                return Err(engine::Error::Rule("the listener has an event channel: call rdma_get_cm_event").into());
            }
            channel::descriptor(input(listen, "listen")?.channel)
        };
        await_event("rdma_get_request", descriptor, || {
            let Some(event) = event::take(input(listen, "listen")?.channel)? else { return Ok(false) };
            *output(id, "id")? = receive(listen, event)?;
            Ok(true)
        })
    }
}

export! {
    "RDMACM_1.0" fn rdma_create_ep(id: *mut *mut rdma_cm_id, res: *mut rdma_addrinfo, pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> OrMinusOne {
        let (id, res) = (output(id, "id")?, input(res, "res")?);
        let transport = Transport::from_number(res.ai_qp_type as u32).unwrap_or(Transport::Rc);
        let made = id::create(ptr::null_mut(), ptr::null_mut(), res.ai_port_space as u32, transport)?;
        set_up(made, res, pd, init).map(|()| *id = made).inspect_err(|_| drop(id::end(made)))
    }

    "RDMACM_1.0" fn rdma_destroy_ep(id: *mut rdma_cm_id) -> Void {
        let qp = destroy_queue(id, |id| &mut id.qp, ibv_destroy_qp);
        let srq = destroy_queue(id, |id| &mut id.srq, ibv_destroy_srq);
        id::end(id).and(qp).and(srq)
    }
}
