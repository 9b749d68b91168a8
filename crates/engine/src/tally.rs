//! Counts the bytes that the processes of one `run --require-rdma` send and receive.
//!
//! The counts lie in a file of `run`'s. A requester that serves its own request adds to its target's.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sys::Segment;

pub const VARIABLE: &str = "SOFTFABRIC_TALLY";
const FILE: &str = "softfabric-moved";

sys::shared_structs! {
    /// Any process adds to either, in one step.
    pub struct Tally {
        /// What requests that were posted here have moved.
        pub requested: AtomicU64,
        /// What requests have moved to or from the memory here.
        pub served: AtomicU64,
    }
}

impl Tally {
    /// Also returns the file, and its locator: the process's id above the descriptor's number.
    pub fn create() -> io::Result<(Segment<Self>, OwnedFd, u64)> {
        let (tally, file) = Segment::create(FILE)?;
        let locator = u64::from(std::process::id()) << 32 | file.as_raw_fd() as u64;
        Ok((tally, file, locator))
    }

    /// That of the run around this process, or zero.
    pub fn inherited_locator() -> u64 {
        std::env::var(VARIABLE).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub fn open(locator: u64) -> Option<Segment<Self>> {
        let path = (locator != 0).then(|| format!("/proc/{}/fd/{}", locator >> 32, locator as u32))?;
        // The process's id may since have become another's.
        fs::read_link(&path).ok()?.to_str()?.strip_prefix("/memfd:")?.strip_prefix(FILE)?;
        Segment::open(File::options().read(true).write(true).open(path).ok()?.as_fd(), 0).ok()
    }

    /// Traffic within the run is in both counts.
    pub fn bytes(&self) -> u64 {
        self.requested.load(Relaxed).max(self.served.load(Relaxed))
    }

    pub fn add(&self, other: &Self) {
        self.requested.fetch_add(other.requested.load(Relaxed), Relaxed);
        self.served.fetch_add(other.served.load(Relaxed), Relaxed);
    }
}
