//! Event channels, and the race between a thread that destroys one and a thread that waits on it.
//!
//! rping and the programs copied from it leave a thread in `rdma_get_cm_event` when they destroy the channel and exit.
//! Under librdmacm that thread sleeps on. So must one that is a moment late, because it ends the program if the call fails.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;

use ctypes::*;
use engine::Settings;
use engine::cm::Channel;
use sys::{PerProcess, Unpoisoned};

use crate::failure::Error;
use crate::guard::{OrNull, Void, export};
use crate::verbs::*;

/// How many destroyed channels are remembered.
const REMEMBERED: usize = 16;

/// A channel's address and, if a wait on it would have slept, the thread that destroyed it.
type Destroyed = (usize, Option<libc::pthread_t>);

/// The latest, newest first. Holding the lock keeps every channel from being destroyed.
static DESTROYED: PerProcess<Mutex<VecDeque<Destroyed>>> = PerProcess::new();

objects! {
    rdma_event_channel: "channel" => Channel;
}

pub(super) fn new_channel() -> Result<*mut rdma_event_channel, Error> {
    let channel = engine::cm_channel_on(&Settings::of_each_device()?)?;
    let pointer: *mut rdma_event_channel = hand_out(rdma_event_channel { fd: channel.as_fd().as_raw_fd() }, channel);
    DESTROYED.get().locked().retain(|&(address, _)| address != pointer.addr());
    Ok(pointer)
}

/// A reference that another thread's `rdma_destroy_event_channel` leaves valid.
pub(super) unsafe fn held(channel: *mut rdma_event_channel) -> Result<Channel, Error> {
    let _destroyed = DESTROYED.get().locked();
    inner(channel).cloned()
}

pub(super) unsafe fn descriptor(channel: *mut rdma_event_channel) -> Result<c_int, Error> {
    Ok(held(channel)?.as_fd().as_raw_fd())
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() }
}

/// Whether another thread has destroyed the channel, on which this one would otherwise sleep.
pub(super) fn has_lost_race(channel: *mut rdma_event_channel) -> bool {
    let is_lost = |&(address, by): &Destroyed| address == channel.addr() && by.is_some_and(|by| by != this_thread());
    DESTROYED.get().locked().iter().any(is_lost)
}

export! {
    "RDMACM_1.0" fn rdma_create_event_channel() -> OrNull<rdma_event_channel> {
        new_channel()
    }

    "RDMACM_1.0" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) -> Void {
        // Dropping the last reference may close the device, which is not to happen under the lock.
        let last = held(channel).ok();
        // SAFETY: F_GETFL takes no argument.
        let blocks = |last: &Channel| unsafe { libc::fcntl(last.as_fd().as_raw_fd(), libc::F_GETFL) } & libc::O_NONBLOCK == 0;
        let by = last.as_ref().is_some_and(blocks).then(this_thread);
        let mut destroyed = DESTROYED.get().locked();
        destroy(channel, |_| Ok(()))?;
        destroyed.push_front((channel.addr(), by));
        destroyed.truncate(REMEMBERED);
        Ok(())
    }
}
