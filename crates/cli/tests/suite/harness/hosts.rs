//! Two hosts on one machine: network namespaces joined by a veth pair. They end with the processes that hold them.
//!
//! An ordinary user gets them inside a user namespace, where the kernel allows that.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{Process, eventually, is_root, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Server,
    Client,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Server, Self::Client];

    pub fn ipv4(self) -> &'static str {
        ["10.77.0.1", "10.77.0.2"][self as usize]
    }

    pub fn ipv6(self) -> &'static str {
        ["fd77::1", "fd77::2"][self as usize]
    }
}

pub struct Hosts {
    holders: [Process; 2],
}

fn hold(mut command: Command) -> Process {
    let holder = Process::start(command.args(["--net", "sleep", "infinity"]));
    let sleeps = || fs::read_to_string(format!("/proc/{}/comm", holder.id())).is_ok_and(|name| name == "sleep\n");
    assert!(
        eventually(|| sleeps() || holder.has_ended()) && sleeps(),
        "this test needs root or user namespaces: {holder}"
    );
    holder
}

fn enter(holder: &Process, options: &[&str]) -> Command {
    let mut command = Command::new("nsenter");
    command.arg(format!("--target={}", holder.id())).arg("--net").args(options);
    command.args((!is_root()).then_some(["--user", "--preserve-credentials"]).iter().flatten());
    command
}

impl Hosts {
    /// The interface of either host.
    pub const CABLE: &str = "cable";

    pub fn new() -> Self {
        require("ip", "iproute2");
        let mut first = Command::new("unshare");
        first.args((!is_root()).then_some("--map-root-user"));
        let server = hold(first);
        let mut second = enter(&server, &[]);
        second.arg("unshare");
        let hosts = Self { holders: [server, hold(second)] };
        let (cable, far_end) = (Self::CABLE, hosts.holders[1].id());
        hosts.administer(Side::Server, &format!("ip link add {cable} type veth peer name {cable} netns {far_end}"));
        for side in Side::BOTH {
            let (ipv4, ipv6) = (side.ipv4(), side.ipv6());
            // Addresses are usable at once only without duplicate detection.
            hosts.administer(
                side,
                &format!(
                    "echo 0 >/proc/sys/net/ipv6/conf/{cable}/accept_dad; ip link set lo up; ip address add {ipv4}/24 dev {cable}
                     ip address add {ipv6}/64 dev {cable} nodad; ip link set {cable} up; ip route add default dev {cable}"
                ),
            );
        }
        for side in Side::BOTH {
            assert!(eventually(|| hosts.administer(side, &format!("ip address show {cable}")).contains("fe80::")));
        }
        hosts
    }

    /// A command that runs on one host as its administrator, or as `user` where this process may change user.
    pub fn command(&self, side: Side, user: Option<u32>, program: impl AsRef<Path>) -> Command {
        let identity = user.filter(|_| is_root()).map(|id| [format!("--setuid={id}"), format!("--setgid={id}")]);
        let mut command =
            enter(&self.holders[side as usize], &identity.iter().flatten().map(String::as_str).collect::<Vec<_>>());
        command.arg(program.as_ref());
        command
    }

    /// Runs a shell script as a host's administrator, and returns its output.
    pub fn administer(&self, side: Side, script: &str) -> String {
        Process::start(
            self.command(side, None, "sh").env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").args(["-ec", script]),
        )
        .succeed()
        .stdout
    }

    /// The path by which a process can move itself to a host.
    pub fn namespace(&self, side: Side) -> String {
        format!("/proc/{}/ns/net", self.holders[side as usize].id())
    }

    /// Has the cable carry single packets, as a real one does, in place of the kernel's batches.
    pub fn split_batches(&self) {
        Side::BOTH
            .into_iter()
            .for_each(|side| drop(self.administer(side, &format!("ip link set {} gso_max_segs 1", Self::CABLE))));
    }

    /// Has the server's interface hold packets back to merge those of one flow, as a card's driver does.
    pub fn merge_on_receipt(&self) {
        require("ethtool", "ethtool");
        let cable = Self::CABLE;
        self.administer(Side::Client, &format!("ethtool -K {cable} tso off"));
        let wait = format!("mount -t sysfs none /sys && echo 50000 >/sys/class/net/{cable}/gro_flush_timeout");
        self.administer(Side::Server, &format!("ethtool -K {cable} gro on; unshare --mount sh -c '{wait}'"));
    }

    /// Drops this share of the RoCE packets in each direction.
    pub fn lose(&self, percent: u32) {
        require("nft", "nftables");
        self.split_batches();
        let rule = format!("udp dport 4791 numgen random mod 100 < {percent} counter drop");
        for side in Side::BOTH {
            self.administer(
                side,
                &format!(
                    "echo 'table inet loss {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}' | nft -f -"
                ),
            );
        }
    }

    pub fn lost_packets(&self) -> u64 {
        let count = |side| {
            self.administer(side, "nft list table inet loss")
                .split("packets ")
                .nth(1)?
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        };
        Side::BOTH.into_iter().map(|side| count(side).unwrap()).sum()
    }

    /// Records the server's cable in `file`, from when this returns until [`Capture::finish`].
    pub fn capture(&self, file: &Path) -> Capture<'_> {
        require("dumpcap", "tshark");
        self.split_batches();
        // Through standard output, as dumpcap drops the privilege to write in another user's directory.
        let script = format!("exec dumpcap -q -B 64 -i {} -w - >{}", Self::CABLE, file.display());
        let capture = Capture {
            hosts: self,
            file: file.to_owned(),
            recorder: Process::start(self.command(Side::Server, None, "sh").args(["-c", &script])),
        };
        capture.wait_for_marker("capture-has-begun");
        capture
    }
}

pub struct Capture<'a> {
    hosts: &'a Hosts,
    file: std::path::PathBuf,
    recorder: Process,
}

impl Capture<'_> {
    /// Sends a datagram to the discard port until it shows in the file.
    fn wait_for_marker(&self, marker: &str) {
        let is_recorded = || {
            self.hosts.administer(
                Side::Client,
                &format!("bash -c 'echo {marker} >/dev/udp/{}/9'; sleep 0.05", Side::Server.ipv4()),
            );
            fs::read(&self.file)
                .is_ok_and(|bytes| bytes.windows(marker.len()).any(|window| window == marker.as_bytes()))
        };
        assert!(
            eventually(|| is_recorded() || self.recorder.has_ended()) && !self.recorder.has_ended(),
            "{}",
            self.recorder
        );
    }

    pub fn finish(self) {
        self.wait_for_marker("capture-has-ended");
        let recorder = rustix::process::Pid::from_raw(self.recorder.id() as i32).unwrap();
        rustix::process::kill_process(recorder, rustix::process::Signal::TERM).unwrap();
        self.recorder.finish();
    }
}
