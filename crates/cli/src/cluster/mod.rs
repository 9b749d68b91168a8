//! `softfabric cluster`: hosts that are sets of namespaces, joined by bridges.
//!
//! The command makes a user, a PID and a mount namespace, and stays outside as the parent of their first process. That one
//! never calls `exec`, and so keeps its capabilities there: it makes the hosts, starts their programs and carries out faults.
//! When either of the two ends, the kernel ends every other process, and the namespaces go with them.

mod control;
mod environment;
mod faults;
mod files;
mod host;
mod init;
mod mpi;
mod network;
pub mod on;
mod output;
mod programs;
mod server;
pub mod ssh;

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{env, fs};

use agent::subnet::NodeName;
use clap::Parser;
pub use control::Cluster;
use engine::{DeviceSpec, Host, LinkKind, MAX_HOSTS, Period};
use rustix::process::{getegid, geteuid};
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::fault::{self, Fault};
use crate::run::{self, Variable, supervisor, verdict};

/// Each interface has a neighbour entry for every other of its rail, so the time to start grows with their square.
const MAX_INTERFACES: usize = 256;

pub const ADVICE: &str = "allow user namespaces:
  Ubuntu 24.04 and GitHub's runners  sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
  Docker                             docker run --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined
  elsewhere                          sudo sysctl user.max_user_namespaces=10000, and see the other user.max_*_namespaces";

#[derive(clap::Args)]
pub struct Options {
    /// The number of hosts, named host1 and up
    #[arg(short = 'n', long, value_name = "N", default_value = "2", value_parser = clap::value_parser!(u8).range(1..=MAX_HOSTS as i64))]
    hosts: u8,

    /// Run the program on every host, and start each line of its output with the host's name
    #[arg(long, requires = "command")]
    each: bool,

    #[command(flatten)]
    flags: run::Flags,

    #[command(flatten)]
    verdict: verdict::Options,

    /// The program for the first host, and its arguments. Without one, a shell
    #[arg(value_name = "PROGRAM", trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Run(#[from] run::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error("cannot {0}: {1}\nA cluster needs the kernel to {ADVICE}")]
    Refused(&'static str, io::Error),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    #[error("its hosts have their own addresses and nodes, so it takes no {0}")]
    Flag(&'static str),
    #[error("{0} hosts with {1} ports each are above the limit of {MAX_INTERFACES} ports in all")]
    TooManyPorts(u8, usize),
    #[error("{0} hosts need as many of the topology, but it or --node gives {1}")]
    TooFewNodes(u8, usize),
    #[error("its devices must all be on InfiniBand, or none of them")]
    MixedLinks,
    #[error("a device is to use the interface {0}, but a host has one for each port, named eth0 and up")]
    NoInterface(String),
    #[error("--fault {0:?}: {1}")]
    Fault(String, String),
    #[error("there is no {0}: the cluster's hosts are host1 to host{1}")]
    NoHost(Host, usize),
    #[error("no cluster runs on fabric {0}: start one with `softfabric cluster`, or name its --fabric")]
    NotRunning(agent::Fabric),
    #[error("several clusters run on fabric {0}: give each its own --fabric, or run this inside one")]
    Ambiguous(agent::Fabric),
    /// The words of the cluster's first process.
    #[error("{0}")]
    Remote(String),
}

impl Error {
    /// For `map_err`. What the kernel's settings cause comes with the way to change them.
    fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| match error.into() {
            error if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSPC | libc::EUSERS)) => {
                Self::Refused(action, error)
            }
            error => Self::System(action, error),
        }
    }
}

/// What a cluster is to be.
struct Plan {
    fabric: agent::Fabric,
    hosts: u8,
    devices: Vec<DeviceSpec>,
    /// The link of a device that names none.
    link: LinkKind,
    ethernet_mtu: u32,
    /// What the flags ask of the programs of every host.
    variables: Vec<Variable>,
    /// What they get unless they have it already.
    defaults: Vec<Variable>,
}

impl Plan {
    fn hosts(&self) -> impl Iterator<Item = Host> + Clone + use<> {
        Host::first(self.hosts.into())
    }

    fn rails(&self) -> u8 {
        self.devices.iter().map(|device| device.ports).sum()
    }

    fn has_link(&self, link: LinkKind) -> bool {
        self.devices.iter().any(|device| device.link.unwrap_or(self.link) == link)
    }

    fn check_host(&self, host: Host) -> Result<(), Error> {
        if host.index() < self.hosts.into() { Ok(()) } else { Err(Error::NoHost(host, self.hosts.into())) }
    }

    fn new(hosts: u8, mut flags: run::Flags, program: Option<&OsString>) -> Result<Self, Error> {
        let is_named = flags.subnet.is_named() && env::var("SOFTFABRIC_NODE").ok().as_ref() != Some(&flags.subnet.node);
        let (named, has_topology) = (
            std::mem::replace(&mut flags.subnet.node, NodeName::default().to_string()),
            flags.subnet.topology.is_some(),
        );
        let misfits = [
            (flags.local_only, "--local-only"),
            (flags.address.is_some(), "--address"),
            (is_named && !has_topology, "--node without --topology"),
        ];
        misfits.into_iter().try_for_each(|(is_given, flag)| if is_given { Err(Error::Flag(flag)) } else { Ok(()) })?;
        let is_standard = matches!(flags.devices.mtu.get_or_insert("4096".into()).as_str(), "256" | "512" | "1024");
        let (fabric, link) = (flags.fabric.clone(), LinkKind::named(&flags.link).unwrap_or_default());
        let mut nodes = Vec::new();
        let (devices, mut variables) = run::prepare(flags, |subnet, library| {
            let Some(topology) = subnet.load(library).map_err(run::Error::from)? else { return Ok(()) };
            nodes = if is_named {
                named.split_terminator(',').map(|name| name.trim().to_owned()).collect()
            } else {
                topology.hosts()
            };
            let unknown = nodes.iter().take(hosts.into()).find_map(|name| topology.pick(Some(name)).err());
            unknown.map_or(Ok(()), |error| Err(run::Error::from(subnet.blame(error))))?;
            if nodes.len() < hosts.into() { Err(Error::TooFewNodes(hosts, nodes.len())) } else { Ok(()) }
        })?;
        variables.push(("SOFTFABRIC_NODES", nodes[..nodes.len().min(hosts.into())].join(",").into()));
        // Each program starts under `run`, which adds the library to whatever lists that program has.
        variables.retain(|(name, _)| name.starts_with("SOFTFABRIC_"));
        let (ethernet_mtu, mut defaults) = (if is_standard { 1500 } else { 9000 }, mpi::variables(program));
        // A login would set it, and launchers complain without it.
        defaults.push(("SHELL", "/bin/sh".into()));
        let plan = Self { fabric, hosts, devices, link, ethernet_mtu, variables, defaults };
        let is_unknown = |name: &&String| (0..plan.rails()).all(|rail| network::interface_name(rail) != **name);
        if let Some(name) = plan.devices.iter().flat_map(|device| &device.interfaces).find(is_unknown) {
            Err(Error::NoInterface(name.clone()))
        } else if usize::from(hosts) * usize::from(plan.rails()) > MAX_INTERFACES {
            Err(Error::TooManyPorts(hosts, plan.rails().into()))
        } else if plan.has_link(LinkKind::InfiniBand)
            && (plan.has_link(LinkKind::Roce) || plan.has_link(LinkKind::Iwarp))
        {
            Err(Error::MixedLinks)
        } else {
            Ok(plan)
        }
    }

    fn read_fault(&self, text: &str) -> Result<(Fault, Period), Error> {
        let refusal = |error: &dyn std::fmt::Display| Error::Fault(text.into(), error.to_string().trim_end().into());
        let words = fault::Words::try_parse_from(text.split_whitespace()).map_err(|error| refusal(&error))?;
        let (fault, period) = words.plan().map_err(|error| refusal(&error))?;
        fault.hosts().into_iter().try_for_each(|host| self.check_host(host)).map_err(|error| refusal(&error))?;
        Ok((fault, period))
    }
}

/// The user stays who they are. An administrator needs no user namespace, and would lose power over others' files in one.
fn enter_namespaces() -> io::Result<()> {
    let (user, group, needed) =
        (geteuid().as_raw(), getegid().as_raw(), CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN);
    if user != 0 || !rustix::thread::capabilities(None)?.effective.contains(needed) {
        host::unshare(UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    host::unshare(UnshareFlags::NEWPID | UnshareFlags::NEWNS)
}

pub fn run(mut options: Options) -> Result<Infallible, Error> {
    let (verdict, is_quiet) = (options.verdict.prepare(&mut options.flags)?, options.flags.quiet);
    let timed = Vec::from_iter(options.flags.tools.fault.extract_if(.., |text| fault::is_for_cluster(text)));
    let capture = options.flags.tools.capture.clone();
    let plan = Plan::new(options.hosts, options.flags, options.command.first())?;
    let schedule = timed.iter().map(|text| plan.read_fault(text)).collect::<Result<_, _>>()?;
    let beacon = control::announce(&plan.fabric).map_err(|error| Error::System("take a name on the fabric", error))?;
    enter_namespaces().map_err(Error::system("make the namespaces"))?;

    // A namespace's first process cannot die of a signal, so it passes on how its program ended.
    let (mut outcome, mut report) = io::pipe().map_err(run::Error::Fork)?;
    rustix::io::ioctl_fionbio(&outcome, true).map_err(Error::system("open a pipe"))?;
    let signals = supervisor::Signals::block();
    let conclude = move |own| {
        let mut status = [0; 4];
        outcome.read_exact(&mut status).map_or(own, |()| ExitStatus::from_raw(i32::from_ne_bytes(status)))
    };
    supervisor::fork(conclude).map_err(run::Error::Fork)?;
    let job = init::Job { command: options.command, is_on_each: options.each, is_quiet, capture, schedule, verdict };
    let status = init::run(plan, job, beacon, signals)?;
    let _ = report.write_all(&status.into_raw().to_ne_bytes());
    std::process::exit(0)
}
