//! An epoll set for use inside a program.
//!
//! librspreload takes over the C library's epoll calls, and would hand ours to our own rsockets. So this one makes raw system
//! calls, which are no cancellation points either.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, Result};

use crate::Descriptor;

const BATCH: usize = 64;

/// Its events are edge-triggered.
pub struct Epoll(Descriptor);

#[derive(Clone, Copy)]
pub enum Interest {
    Input,
    Room,
    InputOrRoom,
}

#[derive(Clone, Copy)]
pub struct Ready {
    pub token: u64,
    pub has_input: bool,
    /// The peer has closed its side, or the connection has failed.
    pub has_end: bool,
}

impl Epoll {
    pub fn new() -> Result<Self> {
        Descriptor::new(epoll::create(CreateFlags::CLOEXEC)?).map(Self)
    }

    /// Sets what is reported of a descriptor. What holds already is reported too.
    pub fn watch(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        let input = EventFlags::IN | EventFlags::RDHUP;
        let wanted = match interest {
            Interest::Input => input,
            Interest::Room => EventFlags::OUT,
            Interest::InputOrRoom => input | EventFlags::OUT,
        };
        let (own, fd, data, flags) = (self.as_fd(), fd.as_fd(), EventData::new_u64(token), wanted | EventFlags::ET);
        epoll::modify(own, fd, data, flags).or_else(|_| epoll::add(own, fd, data, flags))
    }

    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(self, fd);
    }

    /// Replaces `ready` with the next events. A signal ends the wait with none.
    pub fn wait(&self, ready: &mut Vec<Ready>, timeout: Option<Duration>) -> Result<()> {
        ready.clear();
        let mut space = [MaybeUninit::uninit(); BATCH];
        // Beyond this, the call would be one that older kernels lack.
        let longest = Duration::from_millis(i32::MAX as u64);
        let timeout = timeout.and_then(|timeout| timeout.min(longest).try_into().ok());
        let events = match epoll::wait(self.0.unverified(), &mut space, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(()),
            outcome => outcome?.0,
        };
        ready.extend(events.iter().map(|&epoll::Event { flags, data, .. }| Ready {
            token: data.u64(),
            has_input: flags.contains(EventFlags::IN),
            has_end: flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR),
        }));
        Ok(())
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
