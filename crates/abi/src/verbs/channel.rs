//! Completion channels and their events.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use ctypes::*;
use engine::{Arming, Channel};

use super::*;
use crate::guard::{OrErrno, OrNull, Void, export, operations};

objects! {
    ibv_comp_channel: "channel" => Arc<Channel>;
}

export! {
    "IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> OrNull<ibv_comp_channel> {
        let channel = inner(context)?.create_channel()?;
        Ok(hand_out(ibv_comp_channel { context, fd: channel.fd.as_fd().as_raw_fd(), refcnt: 0 }, channel))
    }

    "IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> OrErrno {
        destroy(channel, |channel| channel.destroy())
    }

    "IBVERBS_1.1" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: c_uint) -> Void {
        inner(cq).map(|cq| cq.queue.acknowledge_events(events))
    }
}

export! {
    cancellable;
    "IBVERBS_1.1" fn ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void) -> c_int {
        let descriptor = || output(cq, "cq").and(output(cq_context, "cq_context")).and(inner(channel)).inspect(|channel| channel.prepare_to_wait()).map(|channel| channel.fd.number());
        await_event("ibv_get_cq_event", descriptor, || {
            let Some(fired) = inner(channel)?.take_event() else { return Ok(false) };
            let handle = fired.events.token() as *mut ibv_cq;
            *output(cq, "cq")? = handle;
            *output(cq_context, "cq_context")? = input(handle, "cq")?.cq_context;
            Ok(true)
        })
    }
}

operations! {
    data_path;
    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> OrErrno {
        inner(cq).map(|cq| cq.queue.arm(if solicited_only == 0 { Arming::Any } else { Arming::Solicited }))
    }
}
