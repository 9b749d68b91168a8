//! Events, and the waiting of synchronous ids.

use std::ffi::{c_char, c_int, c_void};
use std::{io, ptr};

use ctypes::*;
use engine::cm::{Detail, Event, UDP_QKEY};
use engine::{LinkKind, Settings};
use sys::Unpoisoned;
use wire::cm::{CmEventType, CmTransport, reject_text};
use wire::{Code, Qpn};

use super::channel::{descriptor, has_lost_race, held};
use super::id::{create_incoming, migrate, show_addresses, show_path};
use super::queues::Driven;
use crate::failure::Error;
use crate::guard::{OrMinusOne, OrNull, export, guard_uncancellable};
use crate::verbs::*;

objects! {
    rdma_cm_event: "event" => Event;
}

/// How long a wait sleeps on a channel that another thread has destroyed. A program that still runs then is not exiting, and
/// may want the error.
const DESTROYED_CHANNEL_GRACE_SECONDS: u32 = 10;

fn pointer_to(private: &[u8]) -> *const c_void {
    if private.is_empty() { ptr::null() } else { private.as_ptr().cast() }
}

/// The private data stays in `detail`'s buffer, which moves into the event's handle.
fn param_of(detail: &Detail) -> rdma_cm_event_param {
    let mut param = rdma_cm_event_param::default();
    match *detail {
        Detail::None => {}
        Detail::Argument(argument) => param.arg = argument,
        Detail::Connection(ref given) => {
            param.conn = rdma_conn_param {
                private_data: pointer_to(&given.private),
                private_data_len: given.private.len() as u8,
                responder_resources: given.responder_resources,
                initiator_depth: given.initiator_depth,
                flow_control: given.flow_control.into(),
                retry_count: given.retry_count,
                rnr_retry_count: given.rnr_retry,
                srq: given.srq.into(),
                qp_num: given.qpn.get(),
            }
        }
        Detail::Datagram { ref private, address, qpn, qkey } => {
            let (private_data, private_data_len) = (pointer_to(private), private.len() as u8);
            param.ud =
                rdma_ud_param { private_data, private_data_len, ah_attr: address.into(), qp_num: qpn.get(), qkey };
        }
        Detail::Group { token, address, .. } => {
            let (private_data, qp_num) = (token as *const _, Qpn::MULTICAST.get());
            param.ud =
                rdma_ud_param { private_data, private_data_len: 0, ah_attr: address.into(), qp_num, qkey: UDP_QKEY };
        }
    }
    param
}

/// Call it after each read of the channel's descriptor.
pub(super) unsafe fn take(channel: *mut rdma_event_channel) -> Result<Option<*mut rdma_cm_event>, Error> {
    let Some(mut event) = held(channel)?.take() else { return Ok(None) };
    let (mut id, mut listen_id) = (event.token as *mut rdma_cm_id, ptr::null_mut());
    match event.kind {
        CmEventType::AddrResolved => show_addresses(id)?,
        CmEventType::RouteResolved if event.id.port().link != LinkKind::Iwarp => show_path(id)?,
        CmEventType::ConnectRequest => {
            (listen_id, id) = (id, create_incoming(id, event.id.clone()).inspect_err(|_| event.id.destroy())?);
        }
        _ => {}
    }
    // Other events may come after the program has destroyed the queue pair behind the id's back.
    if matches!(event.kind, CmEventType::ConnectResponse | CmEventType::Rejected | CmEventType::MulticastJoin) {
        event.settle(Driven::of(id)?.as_ref().map(Driven::erased));
    } else {
        event.settle(None);
    }
    if optional(listen_id)?.is_some_and(|listener| listener.extras.locked().is_synchronous) {
        // The new id keeps the event until its next call that waits, and may never make one.
        event.acknowledge_early();
        migrate(id, ptr::null_mut()).inspect_err(|_| drop(super::id::end(id)))?;
    }
    let shown = rdma_cm_event {
        id,
        listen_id,
        event: event.kind.number(),
        status: event.status,
        param: param_of(&event.detail),
    };
    Ok(Some(hand_out(shown, event)))
}

/// Acknowledges the event that a synchronous id keeps from its last call.
pub(super) unsafe fn acknowledge_kept(id: *mut rdma_cm_id) -> Result<(), Error> {
    match std::mem::take(&mut output(id, "id")?.event) {
        event if event.is_null() => Ok(()),
        event => destroy(event, |_| Ok(())),
    }
}

/// For a synchronous id, waits for the event that ends the call, or for a signal. A failed event has written its line.
pub(super) unsafe fn complete(id: *mut rdma_cm_id) -> Result<(), Error> {
    if !inner(id)?.extras.locked().is_synchronous {
        return Ok(());
    }
    acknowledge_kept(id)?;
    inner(id)?.id.check_agent()?;
    let channel = input(id, "id")?.channel;
    let event = loop {
        // SAFETY: the buffer holds the eight bytes.
        if unsafe { libc::read(descriptor(channel)?, [0_u8; 8].as_mut_ptr().cast(), 8) } < 0 {
            return Err(Error::Silent(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)));
        } else if let Some(event) = take(channel)? {
            break event;
        }
    };
    output(id, "id")?.event = event;
    match inner(event)?.status {
        0 => Ok(()),
        negative @ ..0 => Err(Error::Silent(negative.saturating_neg())),
        // A reject reason or a datagram service's status.
        _ => Err(Error::Silent(libc::ECONNREFUSED)),
    }
}

export! {
    cancellable;
    "RDMACM_1.0" fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) -> c_int {
        unsafe extern "C-unwind" {
            safe fn sleep(seconds: u32) -> u32;
        }
        let quietly = |error| if has_lost_race(channel) { Error::Silent(libc::EBADF) } else { error };
        let outcome = await_event("rdma_get_cm_event", || output(event, "event").and_then(|_| descriptor(channel).map_err(quietly)), || {
            let Some(taken) = take(channel).map_err(quietly)? else { return Ok(false) };
            *output(event, "event")? = taken;
            Ok(true)
        });
        // SAFETY: errno is this thread's own.
        if outcome < 0 && unsafe { *libc::__errno_location() } == libc::EBADF && has_lost_race(channel) {
            let is_interrupted = sleep(DESTROYED_CHANNEL_GRACE_SECONDS) > 0;
            let error = || Err(if is_interrupted { Error::Silent(libc::EINTR) } else { Error::Destroyed("channel") });
            guard_uncancellable::<OrMinusOne>("rdma_get_cm_event", error)
        } else {
            outcome
        }
    }
}

export! {
    "RDMACM_1.0" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> OrMinusOne {
        destroy(event, |_| Ok(()))
    }

    "RDMACM_1.4" fn rdma_write_cm_event(id: *mut rdma_cm_id, event: u32, status: c_int, arg: u64) -> OrMinusOne {
        if event != CmEventType::User.number() {
            return Err(engine::Error::invalid("event", event, "RDMA_CM_EVENT_USER").into());
        }
        Ok(inner(id)?.id.write_event(CmEventType::User, status, arg)?)
    }

    "RDMACM_1.0" fn rdma_event_str(event: u32) -> OrNull<c_char> {
        Ok(CmEventType::from_number(event).map_or(c"UNKNOWN EVENT", Code::label).as_ptr().cast_mut())
    }

    /// The words for the status of RDMA_CM_EVENT_REJECTED. The id may be NULL.
    "RDMACM_1.0" fn rdma_reject_msg(id: *mut rdma_cm_id, reason: c_int) -> OrNull<c_char> {
        let link = inner(id).map_or_else(|_| Settings::from_environment().ok().map(|first| first.link), |id| Some(id.id.port().link));
        Ok(reject_text(if link == Some(LinkKind::Iwarp) { CmTransport::Iwarp } else { CmTransport::InfiniBand }, reason).as_ptr().cast_mut())
    }
}
