//! This has a process to itself, as it changes how the whole process treats descriptors.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use softfabric_sys::{ParentOnly, trust_descriptors};

/// That is how the child finds a descriptor which another thread opened during the fork.
#[test]
fn a_forked_child_survives_a_descriptor_that_is_recorded_but_not_open() {
    trust_descriptors();
    // The number is high, so that the spawn's own socket does not get it.
    let recorded = ParentOnly::from(rustix::io::fcntl_dupfd_cloexec(File::open("/dev/null").unwrap(), 100).unwrap());
    // SAFETY: its owner is forgotten, so nothing closes it again in this process.
    unsafe { rustix::io::close(recorded.unverified().as_raw_fd()) };
    std::mem::forget(recorded);

    let mut command = Command::new("true");
    // SAFETY: the closure does nothing. It only makes the spawn a real fork.
    assert!(unsafe { command.pre_exec(|| Ok(())) }.status().unwrap().success());
}
