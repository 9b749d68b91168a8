//! Making, changing and destroying queue pairs.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use ctypes::*;
use engine::{AlternatePath, Capacity, Mask, Modification, QpOptions, QpState, QueuePair, Queues, Transport};
use wire::Qpn;

use super::qp_ex::{self, Batch};
use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrNull, OrZero, export, operations};

const HAS_PD: u32 = 1;
const HAS_XRCD: u32 = 1 << 1;
const HAS_CREATE_FLAGS: u32 = 1 << 2;
const HAS_SEND_OPS: u32 = 1 << 6;
const BLOCK_OWN_MULTICAST: u32 = 1 << 1;
const MIG_ARMED: u32 = 2;
const RAW_PACKET: u32 = 8;
const DRIVER: u32 = 0xff;
/// NUM, XRCD and TYPE; then CONTEXT.
const OPEN_NEEDS: u32 = 0b1011;
const OPEN_HAS_CONTEXT: u32 = 1 << 2;

pub(crate) struct Qp {
    pub pair: Arc<QueuePair>,
    /// Present if it was made with `send_ops_flags`.
    pub batch: Option<Section<Batch>>,
}

objects! {
    ibv_qp, in ibv_qp_ex: "qp" => Qp;
}

unsafe fn create(context: *mut ibv_context, init: &mut ibv_qp_init_attr_ex) -> Result<*mut ibv_qp, Error> {
    let has = |bit| init.comp_mask & bit != 0;
    let transport = match init.qp_type {
        RAW_PACKET | DRIVER => Err(engine::Error::Unsupported("raw-packet and vendor queue pairs")),
        number => {
            Transport::from_number(number).ok_or(engine::Error::invalid("qp_type", number, "one of enum ibv_qp_type"))
        }
    }?;
    only_bits(
        init.comp_mask,
        (HAS_PD | HAS_XRCD | HAS_CREATE_FLAGS | HAS_SEND_OPS).into(),
        "segmentation offload or receive-side scaling",
    )?;
    let flags = if has(HAS_CREATE_FLAGS) { init.create_flags } else { 0 };
    only_bits(flags, BLOCK_OWN_MULTICAST.into(), "create_flags other than IBV_QP_CREATE_BLOCK_SELF_MCAST_LB")?;
    if has(HAS_SEND_OPS) {
        let settings = inner(context)?.settings();
        only_bits(
            init.send_ops_flags,
            qp_ex::operations_of(transport, settings.link),
            "those send_ops_flags on this type of queue pair",
        )?;
        settings.require(init.send_ops_flags & !settings.limits.operations().bits() == 0, "such send_ops_flags")?;
    }
    // Fields that the type has no use for may hold anything.
    let (sends, receives) =
        (transport != Transport::XrcReceive, !matches!(transport, Transport::XrcSend | Transport::XrcReceive));
    fn used<T>(is_used: bool, pointer: *mut T) -> *mut T {
        if is_used { pointer } else { ptr::null_mut() }
    }
    let (pd, send_cq, recv_cq, srq) = (
        used(sends && has(HAS_PD), init.pd),
        used(sends, init.send_cq),
        used(receives, init.recv_cq),
        used(receives, init.srq),
    );
    let queues = Queues {
        domain: optional(pd)?.map(|pd| pd.domain.clone()),
        send_cq: optional(send_cq)?.map(|cq| cq.queue.clone()),
        receive_cq: optional(recv_cq)?.map(|cq| cq.queue.clone()),
        srq: optional(srq)?.cloned(),
        xrc_domain: optional(used(!sends && has(HAS_XRCD), init.xrcd))?.cloned(),
    };
    let cap = init.cap;
    let capacity = Capacity {
        send_wr: cap.max_send_wr,
        receive_wr: cap.max_recv_wr,
        send_sge: cap.max_send_sge,
        receive_sge: cap.max_recv_sge,
        inline: cap.max_inline_data,
    };
    let options = QpOptions {
        signal_all: init.sq_sig_all != 0,
        block_own_multicast: flags & BLOCK_OWN_MULTICAST != 0,
        operations: has(HAS_SEND_OPS).then(|| engine::opcodes::SendOps::from_bits_truncate(init.send_ops_flags)),
    };
    let pair = inner(context)?.create_qp(transport, queues, capacity, options)?;
    let qp_base = ibv_qp { context, qp_context: init.qp_context, pd, send_cq, recv_cq, srq, ..base_of(&pair) };
    let batch = has(HAS_SEND_OPS).then(|| Section::new(Batch::new(init.send_ops_flags)));
    let qp = hand_out::<ibv_qp>(qp_ex::table(qp_base), Qp { pair: pair.clone(), batch });
    pair.events.set_token(qp as usize);
    init.cap = pair.capacity.into();
    Ok(qp)
}

fn base_of(pair: &QueuePair) -> ibv_qp {
    ibv_qp { handle: pair.qpn.get(), qp_num: pair.qpn.get(), qp_type: pair.transport as u32, ..Default::default() }
}

export! {
    "IBVERBS_1.1" fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> OrNull<ibv_qp> {
        let init = output(init, "qp_init_attr")?;
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *init;
        let mut extended = ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, comp_mask: HAS_PD, pd, ..Default::default() };
        create(domain_of(pd)?.1, &mut extended).inspect(|_| init.cap = extended.cap)
    }

    "IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> OrErrno {
        let (attr, bits) = (input(attr, "attr")?, mask as u32);
        let state = inner(qp)?.pair.modify_through_handle(&Modification {
            mask: Mask::from_bits(bits).ok_or(engine::Invalid::UnknownFlags { what: "attr_mask", bits: bits & !Mask::all().bits() })?,
            state: attr.qp_state,
            current_state: attr.cur_qp_state,
            notify_drained: attr.en_sqd_async_notify != 0,
            access: attr.qp_access_flags,
            pkey_index: attr.pkey_index,
            port: attr.port_num,
            qkey: attr.qkey,
            address: (&attr.ah_attr).into(),
            mtu: attr.path_mtu,
            migration_state: attr.path_mig_state,
            alternate: AlternatePath { address: (&attr.alt_ah_attr).into(), port: attr.alt_port_num, pkey_index: attr.alt_pkey_index, timeout: attr.alt_timeout },
            peer: attr.dest_qp_num,
            receive_psn: attr.rq_psn,
            send_psn: attr.sq_psn,
            timeout: attr.timeout,
            retry_count: attr.retry_cnt,
            rnr_retry: attr.rnr_retry,
            min_rnr_timer: attr.min_rnr_timer,
            initiator_depth: attr.max_rd_atomic,
            responder_resources: attr.max_dest_rd_atomic,
        })?;
        output(qp, "qp")?.state = state as u32;
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_query_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, _mask: c_int, init: *mut ibv_qp_init_attr) -> OrErrno {
        let pair = &inner(qp)?.pair;
        let (now, qp) = (pair.query_through_handle()?, output(qp, "qp")?);
        *output(attr, "attr")? = ibv_qp_attr {
            qp_state: now.state as u32,
            cur_qp_state: now.state as u32,
            path_mtu: now.mtu.code(),
            qkey: now.qkey,
            rq_psn: now.receive_psn.get(),
            sq_psn: now.send_psn.get(),
            dest_qp_num: now.peer.get(),
            qp_access_flags: now.access.bits(),
            cap: pair.capacity.into(),
            ah_attr: now.address.attributes.into(),
            pkey_index: now.pkey_index.into(),
            path_mig_state: if now.is_armed { MIG_ARMED } else { 0 },
            alt_ah_attr: now.alternate.address.into(),
            alt_port_num: now.alternate.port,
            alt_pkey_index: now.alternate.pkey_index,
            alt_timeout: now.alternate.timeout,
            sq_draining: now.draining.into(),
            max_rd_atomic: now.initiator_depth,
            max_dest_rd_atomic: now.responder_resources,
            min_rnr_timer: now.min_rnr_timer,
            port_num: if now.state == QpState::Reset { 0 } else { now.port },
            timeout: now.timeout,
            retry_cnt: now.retry_count,
            rnr_retry: now.rnr_retry,
            ..Default::default()
        };
        qp.state = now.state as u32;
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
        let (cap, sq_sig_all) = (pair.capacity.into(), pair.options.signal_all.into());
        *output(init, "init_attr")? = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> OrErrno {
        destroy(qp, |inner| inner.pair.close_handle(qp as usize))
    }

    "IBVERBS_1.6" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> OrNull<ibv_qp_ex> {
        // Programs ask this of any queue pair, to learn which calls to post with.
        inner(qp)?.batch.as_ref().map(|_| qp.cast()).ok_or(Error::Silent(libc::EOPNOTSUPP))
    }

    /// The last word of a write lands last, but the bytes before it land in no set order.
    "IBVERBS_1.14" fn ibv_query_qp_data_in_order(qp: *mut ibv_qp, _opcode: u32, _flags: u32) -> OrZero<c_int> {
        inner(qp).map(|_| 0)
    }
}

operations! {
    control_path;
    fn ibv_create_qp_ex(context: *mut ibv_context, init: *mut ibv_qp_init_attr_ex) -> OrNull<ibv_qp> {
        create(context, output(init, "qp_init_attr_ex")?)
    }

    fn ibv_open_qp(context: *mut ibv_context, attr: *mut ibv_qp_open_attr) -> OrNull<ibv_qp> {
        let attr = input(attr, "qp_open_attr")?;
        if attr.comp_mask & !OPEN_HAS_CONTEXT != OPEN_NEEDS || attr.qp_type != Transport::XrcReceive as u32 {
            return Err(engine::Error::Rule("it takes qp_num, xrcd and the type IBV_QPT_XRC_RECV, each with its bit in comp_mask").into());
        }
        let pair = inner(context)?.open_qp(inner(attr.xrcd)?, Qpn::new(attr.qp_num))?;
        let qp_context = if attr.comp_mask & OPEN_HAS_CONTEXT == 0 { ptr::null_mut() } else { attr.qp_context };
        let state = pair.query_through_handle().map_or(QpState::Err, |now| now.state) as u32;
        let base = ibv_qp { context, qp_context, state, qp_num: attr.qp_num, ..base_of(&pair) };
        let qp = hand_out::<ibv_qp>(qp_ex::table(base), Qp { pair: pair.clone(), batch: None });
        pair.add_handle(qp as usize);
        Ok(qp)
    }
}
