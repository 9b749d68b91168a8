//! Puts the model's two sides in two network namespaces, though they share a process.
//!
//! A socket stays in the namespace where it was made, so the test's thread moves to a side's before each call on it.

use std::env;
use std::fs::File;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use softfabric_engine::Port;

const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

/// Runs a test again with a network of its own. Returns true in that second run.
pub fn is_isolated(test: &str) -> bool {
    if env::var_os("MODEL_ISOLATED").is_some() {
        return true;
    }
    let mut again = Command::new("unshare");
    again.args(["--map-root-user", "--net"]).arg(env::current_exe().unwrap()).args(["--exact", test]);
    let run = again.env("MODEL_ISOLATED", "1").output().expect("this test needs unshare: apt install util-linux");
    let (stdout, stderr) = (String::from_utf8_lossy(&run.stdout), String::from_utf8_lossy(&run.stderr));
    assert!(stdout.contains(" 1 passed"), "in a user namespace, which this test needs:\n{stdout}{stderr}");
    false
}

fn administer(script: &str) {
    let status =
        Command::new("sh").env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "this test needs iproute2: {script}");
}

/// Call it only where [`is_isolated`] is true.
pub fn bring_up_loopback() {
    administer("ip link set lo up");
}

pub fn enter(host: &File) {
    rustix::thread::move_into_link_name_space(host.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

/// Returns the two hosts, and the GID index of each.
pub fn join_two() -> ([File; 2], [u8; 2]) {
    let this_host = || File::open("/proc/thread-self/ns/net").unwrap();
    let bring_up = |side: usize| {
        administer(&format!("ip address add {}/24 dev end{side}; ip link set end{side} up", ADDRESSES[side]))
    };
    administer("ip link add end0 type veth peer name end1");
    let near = this_host();
    // SAFETY: only the network namespace is unshared, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
    let far = this_host();
    enter(&near);
    administer(&format!("ip link set end1 netns /proc/{}/fd/{}", std::process::id(), far.as_raw_fd()));
    let hosts = [near, far];
    let indexes = [0, 1].map(|side| {
        enter(&hosts[side]);
        bring_up(side);
        Port::discover().index_of(ADDRESSES[side].parse::<IpAddr>().unwrap().into()).unwrap() as u8
    });
    (hosts, indexes)
}
