//! `softfabric fault`: breaks a fabric while its programs run.

use std::time::Instant;

use clap::builder::PossibleValue;
use engine::Period;
use engine::limits::MAX_PORTS;
use engine::status::{Command, Observer, Outcome, Target};
use wire::Qpn;

use crate::status::{FabricOption, display::text};

#[derive(clap::Args)]
pub struct Options {
    /// The fault. With times, as in port-down@2s..5s, the command waits, gives it, and ends it again
    #[arg(value_name = "FAULT", value_parser = FaultParser)]
    fault: String,

    /// For qp-error, the queue pair, as `softfabric status` shows it
    #[arg(value_parser = qpn, required_if_eq("fault", "qp-error"))]
    qpn: Option<Qpn>,

    #[command(flatten)]
    choice: FabricOption,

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

const FAULTS: [(&str, &str); 6] = [
    ("port-down", "Take the ports down: IBV_EVENT_PORT_ERR, and nothing gets through"),
    ("port-up", "Bring the ports up again: IBV_EVENT_PORT_ACTIVE"),
    ("qp-error", "Put one queue pair in the error state: IBV_EVENT_QP_FATAL, and its requests are flushed"),
    ("device-fatal", "Make the device fail: IBV_EVENT_DEVICE_FATAL, and every request is flushed"),
    ("device-remove", "As device-fatal, and the device is no longer listed"),
    ("device-return", "List the device again, so that programs can open it"),
];

/// Takes a fault's name, with or without times, and shows the names in the help.
#[derive(Clone)]
struct FaultParser;

impl FaultParser {
    fn names() -> [PossibleValue; FAULTS.len()] {
        FAULTS.map(|(name, help)| PossibleValue::new(name).help(help))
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
        match value.to_str().filter(|text| !matches!(Period::with_fault(text, None), Ok(None))) {
            Some(timed) => Ok(timed.into()),
            None => clap::builder::PossibleValuesParser::new(Self::names()).parse_ref(command, argument, value),
        }
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Self::names().into_iter()))
    }
}

fn qpn(text: &str) -> Result<Qpn, &'static str> {
    let number = crate::explain::number(text).filter(|&number| number <= Qpn::MULTICAST.get());
    number.map(Qpn::new).ok_or("give a number of 24 bits, such as 0x4c000")
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Times(#[from] engine::BadFault),
    #[error("{0} takes no {1}")]
    Surplus(String, &'static str),
    #[error("fabric {0} has no {1}: see `softfabric status`")]
    Missing(agent::Fabric, String),
}

impl Options {
    fn fault(&self) -> Result<(Command, Period), Error> {
        let (command, period) = match (Period::with_fault(&self.fault, self.port)?, &*self.fault, self.qpn) {
            (None, "qp-error", Some(qpn)) => (Command::FailQp(qpn), Period::default()),
            (.., Some(_)) => return Err(Error::Surplus(self.fault.clone(), "queue pair")),
            (Some(timed), ..) => timed,
            (None, "port-up", _) => (Command::PortUp(self.port), Period::default()),
            (None, ..) => (Command::ReturnDevice, Period::default()),
        };
        let takes_port = matches!(command, Command::PortDown(_) | Command::PortUp(_));
        if takes_port || self.port.is_none() {
            Ok((command, period))
        } else {
            Err(Error::Surplus(self.fault.clone(), "--port"))
        }
    }

    /// Returns a line for each process that it has reached.
    fn inject(&self, command: Command) -> Result<String, Error> {
        let (fabric, pid, device) = (&self.choice.fabric, self.pid, self.device.as_deref());
        let (observer, missing) = (Observer::new(fabric)?, |what| Err(Error::Missing(fabric.clone(), what)));
        let (devices, in_pid) = (observer.devices(pid)?, pid.map_or(String::new(), |pid| format!(" in pid {pid}")));
        let named = Vec::from_iter(devices.iter().filter(|(name, _)| device.is_none_or(|device| device == name)));
        match (command, device, self.port) {
            (Command::FailQp(_), None, _) => {}
            _ if devices.is_empty() => {
                return missing(pid.map_or("process".into(), |pid| format!("process with pid {pid}")));
            }
            (_, Some(device), _) if named.is_empty() => return missing(format!("device {device}{in_pid}")),
            (.., Some(port)) if named.iter().all(|&&(_, ports)| ports < port) => {
                return missing(format!("such port {port}{in_pid}"));
            }
            _ => {}
        }
        let port = |number: Option<u8>| number.map_or("the port".into(), |number| format!("port {number}"));
        let done = match command {
            Command::PortDown(number) => format!("{} is down", port(number)),
            Command::PortUp(number) => format!("{} is up", port(number)),
            Command::FailQp(qpn) => format!("QP {qpn} is in the error state"),
            Command::RemoveDevice => "the device is removed".into(),
            Command::ReturnDevice => "the device is back".into(),
            Command::FailDevice | Command::Describe | Command::SharedQp => "the device has failed".into(),
        };
        let line = |(process, outcome): (agent::Identity, Outcome)| {
            let outcome = match outcome {
                Outcome::Done => &done,
                Outcome::Pending => "does not answer, and gets the fault when it runs again",
                Outcome::NoSuchQp => return None,
            };
            let on = if process.devices.len() > 1 { format!(" on {}", text(&process.device)) } else { String::new() };
            Some(format!("pid {} ({}){on}: {outcome}\n", process.pid, text(&process.name)))
        };
        let lines: String = observer.inject(command, Target { pid, device })?.into_iter().filter_map(line).collect();
        match command {
            _ if !lines.is_empty() => Ok(lines),
            Command::FailQp(qpn) => missing(format!("QP {qpn}{in_pid}")),
            _ if pid.is_some() || command == Command::FailDevice => {
                missing(format!("open device {}{in_pid}", device.unwrap_or_default()))
            }
            _ => Ok(format!("no process has it open, and for those that open it {done}\n")),
        }
    }
}

pub fn run(options: &Options) -> Result<String, Error> {
    let ((fault, period), start, mut lines) = (options.fault()?, Instant::now(), String::new());
    for (time, step) in period.steps(fault) {
        std::thread::sleep(time.saturating_sub(start.elapsed()));
        match options.inject(step) {
            // The programs may have ended before the fault does.
            Err(Error::Missing(..)) if step != fault => {}
            outcome => lines += &outcome?,
        }
    }
    Ok(lines)
}
