//! Gives a fault of a device, a port or a queue pair to the processes of one host.

use engine::DeviceSpec;
use engine::status::{Command, Observer, Outcome, Target};
use serde::{Deserialize, Serialize};

use super::Error;
use crate::status::display::text;

#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceFault {
    pub command: Command,
    pub pid: Option<u32>,
    pub device: Option<String>,
}

impl DeviceFault {
    /// Returns a line for each process that it has reached. A cluster's host has `installed` even while nothing runs there.
    pub fn inject(&self, fabric: &agent::Fabric, installed: Option<&[DeviceSpec]>) -> Result<String, Error> {
        let (command, pid, device) = (self.command, self.pid, self.device.as_deref());
        let port = if let Command::PortDown(port) | Command::PortUp(port) = command { port } else { None };
        let (observer, missing) = (Observer::new(fabric)?, |what| Err(Error::Missing(fabric.clone(), what)));
        let (mut devices, in_pid) = (observer.devices(pid)?, pid.map_or(String::new(), |pid| format!(" in pid {pid}")));
        devices.extend(installed.filter(|_| pid.is_none()).into_iter().flatten().map(|it| (it.name.clone(), it.ports)));
        let named = Vec::from_iter(devices.iter().filter(|(name, _)| device.is_none_or(|device| device == name)));
        match (command, device, port) {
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
            Command::FailDevice | Command::Describe | Command::SharedQp | Command::CheckPaths => {
                "the device has failed".into()
            }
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
