//! Sleeping on a descriptor, for as long as the device's timeout allows.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::{Device, Error, ErrorKind, Result};

/// When one blocking call gives up.
#[derive(Clone, Copy)]
pub struct Deadline(Option<(Instant, Duration)>);

impl Deadline {
    pub fn new(device: &Device) -> Self {
        Self(device.0.timeout.map(|timeout| (Instant::now(), timeout)))
    }

    /// How long it may still wait. Fails if the time is up.
    pub fn left(self, awaited: &str) -> Result<Option<Duration>> {
        let Some((began, timeout)) = self.0 else { return Ok(None) };
        let left = timeout.checked_sub(began.elapsed());
        left.map(Some)
            .ok_or_else(|| Error::caused(ErrorKind::TimedOut, format!("no {awaited} came within {timeout:?}")))
    }

    /// Returns when the descriptor may be readable.
    pub fn sleep(self, descriptor: BorrowedFd<'_>, awaited: &str) -> Result<()> {
        let left = self.left(awaited)?.and_then(|left| left.try_into().ok());
        match rustix::event::poll(&mut [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)], left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::system("wait for a descriptor")(errno)),
        }
    }
}
