//! `softfabric fault`: breaks a fabric while its programs run.

mod devices;
mod subnet;

use std::time::Instant;

use agent::cluster::HostState;
use clap::Parser;
use clap::builder::PossibleValue;
pub use devices::DeviceFault;
use engine::limits::MAX_PORTS;
use engine::status::{Command, Observer};
use engine::{Host, Period};
use serde::{Deserialize, Serialize};
use wire::Qpn;

use crate::cluster::{self, Cluster};
use crate::status::FabricOption;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    words: Words,

    #[command(flatten)]
    choice: FabricOption,
}

// A fault, as `softfabric fault` and a cluster's `--fault` take it.
#[derive(Parser)]
#[command(name = "--fault", no_binary_name = true)]
pub struct Words {
    /// The fault. With times, as in port-down@2s..5s, the command waits, gives it, and ends it again
    #[arg(value_name = "FAULT", value_parser = FaultParser)]
    fault: String,

    /// For qp-error, the queue pair, as `softfabric status` shows it. For a cluster's faults, hosts joined by commas. For a subnet's, NODE or NODE:PORT
    #[arg(value_name = "QPN|HOSTS|NODE", required_if_eq("fault", "qp-error"))]
    subject: Option<String>,

    /// For partition and heal, the hosts on the other side. Without them, all the others. For a cable, its far node, or what the fault sets
    #[arg(value_name = "HOSTS|VALUE")]
    others: Option<String>,

    /// For partition and heal, only the way from the first hosts to the others
    #[arg(long)]
    one_way: bool,

    /// Inject it into these hosts of a cluster only
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    host: Vec<Host>,

    /// Inject it into this process only
    #[arg(long)]
    pid: Option<u32>,

    /// Inject it into this device only
    #[arg(long, value_name = "NAME")]
    device: Option<String>,

    /// Take down, or bring up, this port only
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_PORTS as i64))]
    port: Option<u8>,
}

const OF_DEVICES: [(&str, &str); 6] = [
    ("port-down", "Take the ports down: IBV_EVENT_PORT_ERR, and nothing gets through"),
    ("port-up", "Bring the ports up again: IBV_EVENT_PORT_ACTIVE"),
    ("qp-error", "Put one queue pair in the error state: IBV_EVENT_QP_FATAL, and its requests are flushed"),
    ("device-fatal", "Make the device fail: IBV_EVENT_DEVICE_FATAL, and every request is flushed"),
    ("device-remove", "As device-fatal, and the device is no longer listed"),
    ("device-return", "List the device again, so that programs can open it"),
];

const OF_HOSTS: [(&str, &str); 5] = [
    ("partition", "Lose all packets between two sets of a cluster's hosts, the programs' TCP too"),
    ("heal", "End the partition of two sets of hosts, or else every partition"),
    ("crash", "Cut hosts off and kill their processes, so that they say no goodbye"),
    ("pause", "Cut hosts off and stop their processes"),
    ("resume", "Let paused hosts go on, and start crashed ones again with no processes"),
];

fn name_of(fault: &str) -> &str {
    fault.split(['@', ' ']).next().unwrap_or_default()
}

/// Whether a value of `--fault` is the words of `softfabric fault`, and not a spec for each process.
pub fn is_for_cluster(text: &str) -> bool {
    text.contains("--host")
        || OF_HOSTS.iter().chain(&subnet::FAULTS).any(|&(name, _)| name == name_of(text.trim_start()))
}

/// Takes a fault's name, with or without times, and shows the names in the help.
#[derive(Clone)]
struct FaultParser;

impl FaultParser {
    fn names() -> impl Iterator<Item = PossibleValue> {
        OF_DEVICES
            .into_iter()
            .chain(OF_HOSTS)
            .chain(subnet::FAULTS)
            .map(|(name, help)| PossibleValue::new(name).help(help))
    }
}

impl clap::builder::TypedValueParser for FaultParser {
    type Value = String;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<String, clap::Error> {
        let text = value.to_string_lossy();
        let name = text.split('@').next().unwrap_or_default();
        clap::builder::PossibleValuesParser::new(Self::names()).parse_ref(command, argument, name.as_ref())?;
        Ok(text.into())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Self::names()))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Times(#[from] engine::BadFault),
    #[error(transparent)]
    Host(#[from] engine::BadHostName),
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error(transparent)]
    Subnet(#[from] crate::topology::Error),
    #[error("{0}")]
    Words(String),
    #[error("{0} takes no {1}")]
    Surplus(String, &'static str),
    #[error("{0} needs a host, as in `fault {0} host2`")]
    NoHost(String),
    #[error("{0} is on both sides")]
    BothSides(Host),
    #[error("{0:?} is no queue pair: give a number of 24 bits, such as 0x4c000")]
    Qpn(String),
    #[error("fabric {0} has no {1}: see `softfabric status`")]
    Missing(agent::Fabric, String),
}

/// One step of a fault. A list of hosts that is empty stands for all that are not named otherwise.
#[derive(Clone, Serialize, Deserialize)]
pub enum Fault {
    Device(DeviceFault, Vec<Host>),
    Partition { from: Vec<Host>, to: Vec<Host>, one_way: bool, is_cut: bool },
    State(Vec<Host>, HostState),
    Subnet(agent::subnet::Fault),
}

impl Fault {
    pub fn hosts(&self) -> Vec<Host> {
        match self {
            Self::Device(_, hosts) | Self::State(hosts, _) => hosts.clone(),
            Self::Partition { from, to, .. } => [&from[..], to].concat(),
            Self::Subnet(_) => Vec::new(),
        }
    }

    fn undoing(&self) -> Option<Self> {
        match self.clone() {
            Self::Device(fault, hosts) => {
                Some(Self::Device(DeviceFault { command: fault.command.undoing()?, ..fault }, hosts))
            }
            Self::Partition { from, to, one_way, is_cut } => {
                is_cut.then_some(Self::Partition { from, to, one_way, is_cut: false })
            }
            Self::State(hosts, state) => (state != HostState::Up).then_some(Self::State(hosts, HostState::Up)),
            Self::Subnet(fault) => fault.undoing().map(Self::Subnet),
        }
    }

    /// Returns a line for each process or host that it has reached.
    fn inject(&self, fabric: &agent::Fabric) -> Result<String, Error> {
        if let Self::Subnet(fault) = self {
            return subnet::inject(fault, fabric);
        }
        let (cluster, in_cluster) = (Cluster::find(fabric)?, |cluster: &Cluster| cluster.inject(self));
        match (self, cluster) {
            // Outside a cluster, the fabric may have processes of this machine as well.
            (Self::Device(fault, hosts), Some(cluster))
                if hosts.is_empty() && !cluster.is_around_us() && Observer::new(fabric)?.has_processes()? =>
            {
                match (fault.inject(fabric, None), in_cluster(&cluster)) {
                    (Err(error), Err(_)) => Err(error),
                    (here, there) => Ok(here.unwrap_or_default() + &there.unwrap_or_default()),
                }
            }
            (Self::Device(fault, hosts), None) if hosts.is_empty() => fault.inject(fabric, None),
            (_, Some(cluster)) => Ok(in_cluster(&cluster)?),
            (_, None) => Err(cluster::Error::NotRunning(fabric.clone()).into()),
        }
    }
}

fn hosts(list: &Option<String>) -> Result<Vec<Host>, engine::BadHostName> {
    list.iter().flat_map(|list| list.split_terminator(',')).map(|name| name.trim().parse()).collect()
}

impl Words {
    fn command(&self, name: &str) -> Result<Command, Error> {
        Ok(match name {
            "port-down" => Command::PortDown(self.port),
            "port-up" => Command::PortUp(self.port),
            "device-fatal" => Command::FailDevice,
            "device-remove" => Command::RemoveDevice,
            "device-return" => Command::ReturnDevice,
            _ => {
                let text = self.subject.clone().unwrap_or_default();
                let number = crate::explain::number(&text).filter(|&number| number <= Qpn::MULTICAST.get());
                Command::FailQp(Qpn::new(number.ok_or(Error::Qpn(text))?))
            }
        })
    }

    pub fn plan(&self) -> Result<(Fault, Period), Error> {
        let name = name_of(&self.fault);
        let is_of_subnet = subnet::FAULTS.iter().any(|&(its, _)| its == name);
        let (is_of_hosts, has_sides) = (is_for_cluster(name), matches!(name, "partition" | "heal"));
        let surplus = [
            (self.subject.is_some() && !is_of_hosts && name != "qp-error", "queue pair, and hosts only after --host"),
            (self.others.is_some() && !has_sides && !is_of_subnet, "second list: join hosts with commas"),
            (self.one_way && !has_sides, "--one-way"),
            (self.port.is_some() && !matches!(name, "port-down" | "port-up"), "--port"),
            (!self.host.is_empty() && is_of_subnet, "--host"),
            (self.pid.is_some() && is_of_hosts, "--pid"),
            (self.device.is_some() && is_of_hosts, "--device"),
        ];
        if let Some((_, what)) = surplus.into_iter().find(|&(is_given, _)| is_given) {
            return Err(Error::Surplus(name.into(), what));
        }
        let named = if is_of_hosts && !is_of_subnet {
            [hosts(&self.subject)?, self.host.clone()].concat()
        } else {
            self.host.clone()
        };
        let fault = match name {
            _ if is_of_subnet => {
                Fault::Subnet(subnet::parse(name, self.subject.clone(), self.others.clone()).map_err(Error::Words)?)
            }
            _ if !is_of_hosts => Fault::Device(
                DeviceFault { command: self.command(name)?, pid: self.pid, device: self.device.clone() },
                named,
            ),
            _ if named.is_empty() && name != "heal" => return Err(Error::NoHost(name.into())),
            "crash" => Fault::State(named, HostState::Crashed),
            "pause" => Fault::State(named, HostState::Paused),
            "resume" => Fault::State(named, HostState::Up),
            _ => {
                let to = hosts(&self.others)?;
                to.iter().find(|host| named.contains(host)).map_or(Ok(()), |&host| Err(Error::BothSides(host)))?;
                Fault::Partition { from: named, to, one_way: self.one_way, is_cut: name == "partition" }
            }
        };
        let period = Period::of(&self.fault, fault.undoing().is_some())?;
        Ok((fault, period))
    }
}

/// Gives each step to `inject` when its time has come, and returns their lines.
pub fn follow(
    (fault, period): (Fault, Period),
    inject: impl Fn(&Fault) -> Result<String, Error>,
) -> Result<String, Error> {
    let (start, undoing, mut lines) = (Instant::now(), fault.undoing(), String::new());
    for (index, (time, step)) in period.steps(fault, undoing).enumerate() {
        std::thread::sleep(time.saturating_sub(start.elapsed()));
        match inject(&step) {
            // The programs may have ended before the fault does.
            Err(Error::Missing(..) | Error::Cluster(_) | Error::Subnet(_)) if index != 0 => {}
            outcome => lines += &outcome?,
        }
    }
    Ok(lines)
}

pub fn run(options: &Options) -> Result<String, Error> {
    follow(options.words.plan()?, |step| step.inject(&options.choice.fabric))
}
