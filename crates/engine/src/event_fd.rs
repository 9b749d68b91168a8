//! The descriptor behind every kind of channel.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::ReadWriteFlags;
use sys::Descriptor;

use crate::error::{Error, Result};

/// A descriptor that is readable once for each event. Its user decides whether reading it blocks.
pub struct EventFd(Descriptor);

impl EventFd {
    pub fn new() -> Result<Self> {
        Ok(Self(
            rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)
                .and_then(Descriptor::new)
                .map_err(Error::system("make a descriptor"))?,
        ))
    }

    pub fn add(&self, times: u64) {
        let _ = rustix::io::write(&self.0, &times.to_ne_bytes());
    }

    /// Whether the program has been seen to close it.
    pub fn is_lost(&self) -> bool {
        self.0.is_known_lost()
    }

    /// The number that the program knows, for a call of its own on it.
    pub fn number(&self) -> RawFd {
        self.0.unverified().as_raw_fd()
    }

    pub(crate) fn blocks(&self) -> bool {
        rustix::fs::fcntl_getfl(self.0.unverified()).is_ok_and(|flags| !flags.contains(rustix::fs::OFlags::NONBLOCK))
    }

    pub fn set_nonblocking(&self) -> Result<()> {
        rustix::io::ioctl_fionbio(&self.0, true).map_err(Error::system("make a descriptor non-blocking"))
    }

    /// Reads one event of a descriptor that never blocks. False if there was none.
    pub fn try_read(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }

    /// Takes back the counts of events that were withdrawn. A reader that got one first just finds no event.
    pub(crate) fn take_back(&self, times: usize) {
        for _ in 0..times {
            let _ = rustix::io::preadv2(&self.0, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT);
        }
    }

    pub(crate) fn is_readable(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

impl From<OwnedFd> for EventFd {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
