//! Two hosts of a `softfabric cluster`. Programs enter only their networks, so that tests can see and signal them.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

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
    _cluster: Process,
    /// A process of each host.
    residents: [u32; 2],
}

/// The children of all of a process's threads.
pub fn children_of(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().map(|child| child.parse().unwrap()).collect()
}

/// Has a program that is not root keep its power over the hosts across `exec`.
fn keep_capabilities() -> rustix::io::Result<()> {
    let kept = [CapabilitySet::NET_ADMIN, CapabilitySet::NET_RAW, CapabilitySet::SYS_ADMIN];
    thread::set_capabilities(
        None,
        CapabilitySets { inheritable: kept.into_iter().collect(), ..thread::capabilities(None)? },
    )?;
    kept.into_iter().try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))
}

impl Hosts {
    /// The interface of either host.
    pub const INTERFACE: &str = "eth0";

    /// On iWARP the cluster leaves the RoCE port to the tests' own fabrics.
    pub fn new() -> Self {
        require("ip", "iproute2");
        let mut command = Command::new(env!("CARGO_BIN_EXE_softfabric"));
        command.env_clear().env("PATH", "/usr/bin:/bin").env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        let cluster = Process::start(
            command.args("cluster --fabric tests --link iwarp --mtu 1024 --each sleep infinity".split(' ')),
        );
        let resident = |side: Side| {
            let is_there = |pid: &u32| {
                let variables =
                    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/environ")).unwrap_or_default()).into_owned();
                variables.contains(&format!("SOFTFABRIC_HOST_INDEX={}\0", side as usize))
            };
            children_of(cluster.id()).into_iter().flat_map(children_of).find(is_there)
        };
        // A process shows no variables in the middle of an `exec`.
        let residents = Side::BOTH.map(|side| {
            let mut found = None;
            let _ = eventually(|| {
                found = resident(side);
                found.is_some() || cluster.has_ended()
            });
            found.unwrap_or_else(|| panic!("{cluster}"))
        });
        Self { _cluster: cluster, residents }
    }

    /// A command that runs on one host as its administrator, or as `user` where this process may change user.
    pub fn command(&self, side: Side, user: Option<u32>, program: impl AsRef<Path>) -> Command {
        let open = |kind| File::open(format!("/proc/{}/ns/{kind}", self.residents[side as usize])).unwrap();
        let (users, network, mut command) = (open("user"), open("net"), Command::new(program.as_ref()));
        let enter = move || {
            // This fails for a cluster of root's, which has no user namespace.
            let _ = thread::move_into_link_name_space(users.as_fd(), None);
            thread::move_into_link_name_space(network.as_fd(), None)?;
            match (is_root(), user) {
                (true, Some(id)) => {
                    thread::set_thread_groups(&[])?;
                    thread::set_thread_gid(Gid::from_raw(id))?;
                    thread::set_thread_uid(Uid::from_raw(id))?;
                }
                (false, None) => keep_capabilities()?,
                _ => {}
            }
            Ok(())
        };
        // SAFETY: `enter` only makes system calls.
        unsafe { command.pre_exec(enter) };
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
        format!("/proc/{}/ns/net", self.residents[side as usize])
    }

    /// Has the cable carry single packets, as a real one does, in place of the kernel's batches.
    pub fn split_batches(&self) {
        Side::BOTH
            .into_iter()
            .for_each(|side| drop(self.administer(side, &format!("ip link set {} gso_max_segs 1", Self::INTERFACE))));
    }

    /// Has the server's interface hold packets back to merge those of one flow, as a card's driver does.
    pub fn merge_on_receipt(&self) {
        require("ethtool", "ethtool");
        let cable = Self::INTERFACE;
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
        let script = format!("exec dumpcap -q -B 64 -i {} -w - >{}", Self::INTERFACE, file.display());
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
