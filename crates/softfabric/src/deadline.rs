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

    /// Returns when the descriptor may be readable.
    pub fn sleep(self, descriptor: BorrowedFd<'_>, awaited: &str) -> Result<()> {
        let left = self.0.map(|(began, timeout)| timeout.saturating_sub(began.elapsed()));
        if let (Some(Duration::ZERO), Some((_, timeout))) = (left, self.0) {
            return Err(Error::caused(ErrorKind::TimedOut, format!("no {awaited} came within {timeout:?}")));
        }
        let left = left.and_then(|left| left.try_into().ok());
        match rustix::event::poll(&mut [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)], left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::system("wait for a descriptor")(errno)),
        }
    }
}
