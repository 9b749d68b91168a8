//! The queue pair, shared receive queue and completion queues that the library makes for an id.

use std::ffi::c_int;
use std::{mem, ptr};

use ctypes::*;
use engine::cm::{self, Connectable};
use engine::{Modification, QpState, QueuePair, Transport};

use super::device::{default_domain, default_xrc_domain, made};
use crate::failure::Error;
use crate::guard::{OrMinusOne, Void, export};
use crate::verbs::*;

const QP_HAS_PD: u32 = 1;
const QP_HAS_XRCD: u32 = 1 << 1;
const SRQ_HAS_TYPE: u32 = 1;
const SRQ_HAS_PD: u32 = 1 << 1;
const SRQ_HAS_XRCD: u32 = 1 << 2;
const SRQ_HAS_CQ: u32 = 1 << 3;
const SRQ_XRC: u32 = 1;

/// The queue pair of an id.
pub(super) struct Driven<'a>(*mut ibv_qp, &'a QueuePair);

impl Driven<'_> {
    pub unsafe fn of(id: *mut rdma_cm_id) -> Result<Option<Self>, Error> {
        let qp = input(id, "id")?.qp;
        Ok(optional(qp)?.map(|inner| Self(qp, &inner.pair)))
    }

    pub fn erased(&self) -> &dyn Connectable {
        self
    }
}

impl Connectable for Driven<'_> {
    fn pair(&self) -> &QueuePair {
        self.1
    }

    fn change(&self, change: &Modification) -> cm::Result<()> {
        // SAFETY: the queue pair is live, and the attributes outlast the call.
        match unsafe { ibv_modify_qp(self.0, &mut attr_of(change), change.mask.bits() as c_int) } {
            0 => Ok(()),
            errno => Err(cm::Error::Reported(errno)),
        }
    }
}

fn attr_of(change: &Modification) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: change.state,
        qp_access_flags: change.access,
        port_num: change.port,
        qkey: change.qkey,
        ah_attr: change.address.into(),
        path_mtu: change.mtu,
        dest_qp_num: change.peer,
        rq_psn: change.receive_psn,
        sq_psn: change.send_psn,
        timeout: change.timeout,
        retry_cnt: change.retry_count,
        rnr_retry: change.rnr_retry,
        min_rnr_timer: change.min_rnr_timer,
        max_rd_atomic: change.initiator_depth,
        max_dest_rd_atomic: change.responder_resources,
        ..Default::default()
    }
}

fn rule(text: &'static str) -> Error {
    engine::Error::Rule(text).into()
}

/// The program's domain if it gave one, else the id's.
unsafe fn domain_for(id: &rdma_cm_id, given: *mut ibv_pd) -> Result<*mut ibv_pd, Error> {
    if id.verbs.is_null() {
        return Err(rule("the id has no device yet: bind it to an address, or wait for ADDR_RESOLVED"));
    }
    let pd = [given, id.pd].into_iter().find(|pd| !pd.is_null()).map_or_else(|| default_domain(id.verbs), Ok)?;
    if input(pd, "pd")?.context != id.verbs {
        return Err(rule("the protection domain belongs to another context: allocate it on id->verbs"));
    }
    Ok(pd)
}

#[derive(Clone, Copy)]
enum Side {
    Send,
    Receive,
}

fn channel_and_cq(id: &mut rdma_cm_id, side: Side) -> (&mut *mut ibv_comp_channel, &mut *mut ibv_cq) {
    match side {
        Side::Send => (&mut id.send_cq_channel, &mut id.send_cq),
        Side::Receive => (&mut id.recv_cq_channel, &mut id.recv_cq),
    }
}

/// The id's own completion queue for that side, made with its channel if need be. NULL for a queue of no depth.
unsafe fn own_cq(id: &mut rdma_cm_id, side: Side, depth: u32) -> Result<*mut ibv_cq, Error> {
    let (verbs, context) = (id.verbs, ptr::from_mut(id).cast());
    let (channel, cq) = channel_and_cq(id, side);
    if cq.is_null() && depth > 0 {
        // SAFETY: the context is open, and the channel is the one just made.
        unsafe {
            *channel = made(ibv_create_comp_channel(verbs))?;
            *cq = made(ibv_create_cq(verbs, depth.try_into().unwrap_or(c_int::MAX), context, *channel, 0))?;
        }
    }
    Ok(*cq)
}

/// Destroys those that no queue of the id uses.
unsafe fn free_own_cqs(id: &mut rdma_cm_id) {
    // A program may give both sides one queue and one channel, which librdmacm then destroys once.
    if id.qp.is_null()
        && !id.send_cq_channel.is_null()
        && (id.send_cq, id.send_cq_channel) == (id.recv_cq, id.recv_cq_channel)
    {
        (id.send_cq, id.send_cq_channel) = (ptr::null_mut(), ptr::null_mut());
    }
    let unused = [(Side::Send, id.qp.is_null()), (Side::Receive, id.qp.is_null() && id.srq.is_null())];
    for (side, _) in unused.into_iter().filter(|(_, is_unused)| *is_unused) {
        let (channel, cq) = channel_and_cq(id, side);
        // A program may put a completion queue of its own there, which has no channel beside it.
        if !channel.is_null() {
            let (channel, cq) = (mem::take(channel), mem::take(cq));
            // `rdma_create_qp` names the queues in its argument, and a program that passes that again shares them with
            // another queue pair. They then stay, as in librdmacm, and the program has made no mistake.
            if !optional(cq).is_ok_and(|cq| cq.is_some_and(|cq| cq.queue.is_used())) {
                // SAFETY: `own_cq` made both.
                unsafe {
                    if !cq.is_null() {
                        ibv_destroy_cq(cq);
                    }
                    ibv_destroy_comp_channel(channel);
                }
            }
        }
    }
}

/// The table that holds the extended verbs, as the inline functions of `verbs.h` find it.
unsafe fn extended<'a>(context: *mut ibv_context) -> Result<&'a verbs_context, Error> {
    input(context.wrapping_byte_sub(mem::offset_of!(verbs_context, context)).cast(), "context")
}

unsafe fn create_qp(id: *mut rdma_cm_id, init: &mut ibv_qp_init_attr_ex) -> Result<(), Error> {
    let (cm_id, shown) = (&inner(id)?.id, output(id, "id")?);
    if !shown.qp.is_null() {
        return Err(rule("the id has a queue pair already: call rdma_destroy_qp first"));
    }
    let mut asked = *init;
    asked.pd = domain_for(shown, if init.comp_mask & QP_HAS_PD != 0 { init.pd } else { ptr::null_mut() })?;
    asked.comp_mask |= QP_HAS_PD;
    if asked.srq.is_null() {
        asked.srq = shown.srq;
    }
    if asked.qp_type == Transport::XrcReceive as u32 && (asked.comp_mask & QP_HAS_XRCD == 0 || asked.xrcd.is_null()) {
        asked.xrcd = default_xrc_domain(shown.verbs)?;
        asked.comp_mask |= QP_HAS_XRCD;
    }
    let mut attempt = || {
        if asked.send_cq.is_null() {
            asked.send_cq = own_cq(shown, Side::Send, asked.cap.max_send_wr)?;
        }
        if asked.recv_cq.is_null() {
            asked.recv_cq = own_cq(shown, Side::Receive, asked.cap.max_recv_wr)?;
        }
        let create = extended(shown.verbs)?.create_qp_ex.ok_or(Error::Needs("extended queue pairs"))?;
        // SAFETY: the pointers in `asked` are the program's or the id's.
        let qp = made(unsafe { create(shown.verbs, &raw mut asked) })?;
        // SAFETY: nothing else has seen the queue pair.
        cm_id.prepare(&Driven(qp, &inner(qp)?.pair)).inspect_err(|_| _ = unsafe { ibv_destroy_qp(qp) })?;
        Ok(qp)
    };
    let outcome: Result<_, Error> = attempt();
    shown.qp = outcome.inspect_err(|_| free_own_cqs(shown))?;
    (shown.pd, *init) = (asked.pd, asked);
    Ok(())
}

pub(super) unsafe fn create_plain_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: &mut ibv_qp_init_attr,
) -> Result<(), Error> {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *init;
    let base = ibv_qp_init_attr_ex { comp_mask: QP_HAS_PD, pd, ..Default::default() };
    let mut asked = ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, ..base };
    create_qp(id, &mut asked)?;
    (init.cap, init.send_cq, init.recv_cq, init.srq) = (asked.cap, asked.send_cq, asked.recv_cq, asked.srq);
    Ok(())
}

unsafe fn create_srq(id: *mut rdma_cm_id, init: &mut ibv_srq_init_attr_ex) -> Result<(), Error> {
    let shown = inner(id).and(output(id, "id"))?;
    if !shown.srq.is_null() {
        return Err(rule("the id has a shared receive queue already: call rdma_destroy_srq first"));
    }
    let mut asked = *init;
    asked.pd = domain_for(shown, if init.comp_mask & SRQ_HAS_PD != 0 { init.pd } else { ptr::null_mut() })?;
    asked.comp_mask |= SRQ_HAS_PD;
    let mut attempt = || {
        let is_xrc = asked.comp_mask & SRQ_HAS_TYPE != 0 && asked.srq_type == SRQ_XRC;
        if is_xrc && (asked.comp_mask & SRQ_HAS_XRCD == 0 || asked.xrcd.is_null()) {
            asked.xrcd = default_xrc_domain(shown.verbs)?;
            asked.comp_mask |= SRQ_HAS_XRCD;
        }
        if is_xrc && (asked.comp_mask & SRQ_HAS_CQ == 0 || asked.cq.is_null()) {
            asked.cq = own_cq(shown, Side::Receive, asked.attr.max_wr)?;
            asked.comp_mask |= SRQ_HAS_CQ;
        }
        let create = extended(shown.verbs)?.create_srq_ex.ok_or(Error::Needs("extended shared receive queues"))?;
        // SAFETY: the pointers in `asked` are the program's or the id's.
        made(unsafe { create(shown.verbs, &raw mut asked) })
    };
    let outcome = attempt();
    shown.srq = outcome.inspect_err(|_| free_own_cqs(shown))?;
    (shown.pd, *init) = (asked.pd, asked);
    Ok(())
}

/// Destroys the queue in `slot`, if there is one, and the completion queues that were made for it.
pub(super) unsafe fn destroy_queue<T>(
    id: *mut rdma_cm_id,
    slot: impl Fn(&mut rdma_cm_id) -> &mut *mut T,
    verb: unsafe extern "C" fn(*mut T) -> c_int,
) -> Result<(), Error> {
    let shown = output(id, "id")?;
    let queue = mem::take(slot(shown));
    // SAFETY: the id held the queue, and gives it up.
    let errno = if queue.is_null() { 0 } else { unsafe { verb(queue) } };
    free_own_cqs(shown);
    if errno == 0 { Ok(()) } else { Err(Error::Silent(errno)) }
}

export! {
    "RDMACM_1.0" fn rdma_create_qp(id: *mut rdma_cm_id, pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> OrMinusOne {
        create_plain_qp(id, pd, output(init, "qp_init_attr")?)
    }

    "RDMACM_1.0" fn rdma_create_qp_ex(id: *mut rdma_cm_id, init: *mut ibv_qp_init_attr_ex) -> OrMinusOne {
        create_qp(id, output(init, "qp_init_attr")?)
    }

    "RDMACM_1.0" fn rdma_destroy_qp(id: *mut rdma_cm_id) -> Void {
        destroy_queue(id, |id| &mut id.qp, ibv_destroy_qp)
    }

    "RDMACM_1.0" fn rdma_create_srq(id: *mut rdma_cm_id, pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> OrMinusOne {
        let init = output(init, "attr")?;
        let srq_type = if input(id, "id")?.qp_type == Transport::XrcReceive as u32 { SRQ_XRC } else { 0 };
        let comp_mask = SRQ_HAS_TYPE | SRQ_HAS_PD;
        let mut asked = ibv_srq_init_attr_ex { srq_context: init.srq_context, attr: init.attr, comp_mask, srq_type, pd, ..Default::default() };
        create_srq(id, &mut asked).map(|()| init.attr = asked.attr)
    }

    "RDMACM_1.0" fn rdma_create_srq_ex(id: *mut rdma_cm_id, init: *mut ibv_srq_init_attr_ex) -> OrMinusOne {
        create_srq(id, output(init, "attr")?)
    }

    "RDMACM_1.0" fn rdma_destroy_srq(id: *mut rdma_cm_id) -> Void {
        destroy_queue(id, |id| &mut id.srq, ibv_destroy_srq)
    }

    "RDMACM_1.2" fn rdma_init_qp_attr(id: *mut rdma_cm_id, attr: *mut ibv_qp_attr, mask: *mut c_int) -> OrMinusOne {
        let (attr, mask) = (output(attr, "qp_attr")?, output(mask, "qp_attr_mask")?);
        let state = QpState::from_number(attr.qp_state).ok_or(engine::Error::invalid("qp_state", attr.qp_state, "INIT, RTR or RTS"))?;
        let change = inner(id)?.id.qp_attributes(state)?;
        (*attr, *mask) = (attr_of(&change), change.mask.bits() as c_int);
        Ok(())
    }
}
