//! Connecting, accepting, rejecting and disconnecting; multicast groups.

use std::ffi::c_void;

use ctypes::*;
use engine::Transport;
use engine::cm::Parameters;
use libc::sockaddr;
use wire::cm::{Ece, PortSpace, RejectReason};
use wire::{AsyncEventType, Code, Qpn};

use super::address::Address;
use super::event::complete;
use super::queues::Driven;
use crate::failure::Error;
use crate::guard::{OrMinusOne, export};
use crate::verbs::*;

const JOIN_HAS_ADDRESS_AND_FLAGS: u32 = 0b11;
const JOIN_SEND_ONLY: u32 = 1;

unsafe fn parameters<'a>(id: *mut rdma_cm_id, param: *const rdma_conn_param) -> Result<Parameters<&'a [u8]>, Error> {
    let Ok(param) = input(param, "conn_param") else {
        let shown = input(id, "id")?;
        if shown.qp.is_null() && shown.ps == PortSpace::Tcp as u32 {
            return Err(engine::Error::Rule("the id has no queue pair, so conn_param must name one in qp_num").into());
        }
        return Ok(Parameters::generous());
    };
    Ok(Parameters {
        private: private(param.private_data, param.private_data_len),
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        flow_control: param.flow_control != 0,
        retry_count: param.retry_count,
        rnr_retry: param.rnr_retry_count,
        srq: param.srq != 0,
        qpn: Qpn::new(param.qp_num),
    })
}

/// Programs pass NULL with a length, which counts as none.
unsafe fn private<'a>(data: *const c_void, length: u8) -> &'a [u8] {
    input_list(data.cast(), length.into(), "private_data").unwrap_or_default()
}

/// The vendor options of an id with a queue pair are the device's, and so not the program's to set or read.
unsafe fn without_qp<'a>(id: *mut rdma_cm_id) -> Result<&'a engine::cm::Id, Error> {
    if !input(id, "id")?.qp.is_null() {
        return Err(
            engine::Error::Rule("the id has a queue pair: this call is for a program that makes its own").into()
        );
    }
    Ok(&inner(id)?.id)
}

unsafe fn join(
    id: *mut rdma_cm_id,
    group: *const sockaddr,
    send_only: bool,
    context: *mut c_void,
) -> Result<(), Error> {
    inner(id)?.id.join(Address::read(group, "addr")?.ip(), send_only, context as usize)?;
    complete(id)
}

export! {
    "RDMACM_1.0" fn rdma_connect(id: *mut rdma_cm_id, conn_param: *mut rdma_conn_param) -> OrMinusOne {
        inner(id)?.id.connect(parameters(id, conn_param)?, Driven::of(id)?.as_ref().map(Driven::erased))?;
        complete(id)
    }

    "RDMACM_1.0" fn rdma_accept(id: *mut rdma_cm_id, conn_param: *mut rdma_conn_param) -> OrMinusOne {
        inner(id)?.id.accept(parameters(id, conn_param)?, Driven::of(id)?.as_ref().map(Driven::erased))?;
        if input(id, "id")?.qp_type == Transport::Ud as u32 { Ok(()) } else { complete(id) }
    }

    "RDMACM_1.0" fn rdma_reject(id: *mut rdma_cm_id, private_data: *const c_void, length: u8) -> OrMinusOne {
        Ok(inner(id)?.id.reject(RejectReason::Consumer, private(private_data, length))?)
    }

    "RDMACM_1.3" fn rdma_reject_ece(id: *mut rdma_cm_id, private_data: *const c_void, length: u8) -> OrMinusOne {
        Ok(inner(id)?.id.reject(RejectReason::VendorOption, private(private_data, length))?)
    }

    "RDMACM_1.2" fn rdma_establish(id: *mut rdma_cm_id) -> OrMinusOne {
        if !input(id, "id")?.qp.is_null() {
            return Err(engine::Error::Rule("an id with a queue pair of its own is established by rdma_get_cm_event").into());
        }
        Ok(inner(id)?.id.establish()?)
    }

    "RDMACM_1.0" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> OrMinusOne {
        if event != AsyncEventType::Established.number() {
            return Err(engine::Error::invalid("event", event, "IBV_EVENT_COMM_EST").into());
        }
        // The manual page tells programs to expect EISCONN.
        inner(id)?.id.notify().map_err(|error| match error {
            engine::cm::Error::Established => Error::Silent(error.errno()),
            error => error.into(),
        })
    }

    "RDMACM_1.0" fn rdma_disconnect(id: *mut rdma_cm_id) -> OrMinusOne {
        let is_news_due = inner(id)?.id.disconnect(Driven::of(id)?.as_ref().map(Driven::erased))?;
        if is_news_due { complete(id) } else { Ok(()) }
    }

    /// The device has no vendor options of its own, but the handshake carries those of a program.
    "RDMACM_1.3" fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> OrMinusOne {
        let (id, &ibv_ece { vendor_id, options, comp_mask }) = (without_qp(id)?, input(ece, "ece")?);
        if vendor_id == 0 || comp_mask != 0 {
            return Err(engine::Error::Rule("vendor_id must not be zero, and comp_mask must be").into());
        }
        Ok(id.set_ece(Ece { vendor_id, options })?)
    }

    "RDMACM_1.3" fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> OrMinusOne {
        let Ece { vendor_id, options } = without_qp(id)?.peer_ece()?;
        *output(ece, "ece")? = ibv_ece { vendor_id, options, comp_mask: 0 };
        Ok(())
    }

    "RDMACM_1.0" fn rdma_join_multicast(id: *mut rdma_cm_id, addr: *mut sockaddr, context: *mut c_void) -> OrMinusOne {
        join(id, addr, false, context)
    }

    "RDMACM_1.1" fn rdma_join_multicast_ex(id: *mut rdma_cm_id, attr: *mut rdma_cm_join_mc_attr_ex, context: *mut c_void) -> OrMinusOne {
        let attr = input(attr, "mc_join_attr")?;
        only_bits(attr.comp_mask, JOIN_HAS_ADDRESS_AND_FLAGS.into(), "those bits of comp_mask")?;
        if attr.comp_mask != JOIN_HAS_ADDRESS_AND_FLAGS {
            return Err(engine::Error::Rule("comp_mask needs RDMA_CM_JOIN_MC_ATTR_ADDRESS and _JOIN_FLAGS").into());
        }
        engine::Error::at_most("join_flags", attr.join_flags, JOIN_SEND_ONLY, "RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER")?;
        join(id, attr.addr, attr.join_flags == JOIN_SEND_ONLY, context)
    }

    "RDMACM_1.0" fn rdma_leave_multicast(id: *mut rdma_cm_id, addr: *mut sockaddr) -> OrMinusOne {
        Ok(inner(id)?.id.leave(Address::read(addr, "addr")?.ip(), Driven::of(id)?.as_ref().map(Driven::erased))?)
    }
}
