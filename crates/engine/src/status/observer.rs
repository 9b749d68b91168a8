//! The other side: asks a fabric's processes about themselves, and gives them orders.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};
use std::time::{Duration, Instant};

use agent::{Command, Fabric, Identity, JoinError, Monitor, ProcessInfo};
use serde::de::DeserializeOwned;
use shm::{Arena, process_of};

use super::{DeviceStatus, FabricStatus, ProcessStatus, Resources};
use crate::error::Result;
use crate::port::Port;

/// How long processes that are not stopped get to answer.
const TIMEOUT: Duration = Duration::from_secs(3);
/// What one gets after others have used that up.
const LEAST_TIMEOUT: Duration = Duration::from_millis(50);

/// What came of an order to one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    NoSuchQp,
    /// It will obey when it runs again.
    Pending,
}

/// Whom a fault is for. What is not given stands for all.
#[derive(Clone, Copy, Default)]
pub struct Target<'a> {
    pub pid: Option<u32>,
    pub device: Option<&'a str>,
}

/// A view of a fabric from outside. It keeps the agent alive.
pub struct Observer {
    fabric: Fabric,
    monitor: Option<Monitor>,
}

/// `None` if the process does not answer.
fn ask<T: DeserializeOwned>(
    monitor: &Monitor,
    (number, pid): (usize, u32),
    command: Command,
    deadline: Instant,
) -> io::Result<Option<T>> {
    let (mut stream, mut answer) = (monitor.command(number, command)?, Vec::new());
    let left = if matches!(sys::process_state(pid), Some('T' | 't')) {
        Duration::from_micros(1)
    } else {
        deadline.saturating_duration_since(Instant::now()).max(LEAST_TIMEOUT)
    };
    stream.set_read_timeout(Some(left))?;
    Ok(stream.read_to_end(&mut answer).ok().and_then(|_| postcard::from_bytes(&answer).ok()))
}

impl Observer {
    pub fn new(fabric: &Fabric) -> Result<Self> {
        Ok(Self { fabric: fabric.clone(), monitor: Monitor::connect(fabric)? })
    }

    /// A fabric on which nothing runs has no processes, and counts of zero.
    pub fn status(&self) -> Result<FabricStatus> {
        let empty = FabricStatus { fabric: self.fabric.to_string(), ..FabricStatus::default() };
        let Some(monitor) = &self.monitor else { return Ok(empty) };
        let survey = || {
            let (summary, deadline) = (monitor.summary()?, Instant::now() + TIMEOUT);
            let (mut processes, mut pids) = (Vec::new(), HashMap::new());
            for number in summary.members.into_iter().map(usize::from) {
                let Some(ProcessInfo { identity: Identity { pid, name, device, devices }, counters, arena }) =
                    monitor.process_info(number)?
                else {
                    continue;
                };
                let ports = devices.iter().find(|(name, _)| *name == device).map_or(1, |&(_, ports)| ports);
                let answer = ask(monitor, (number, pid), Command::Describe, deadline)?;
                let (answers, resources) = match answer {
                    Some(resources) => (true, resources),
                    None => match Arena::open(arena)? {
                        arena if arena.published.life.is_alive() => {
                            (false, Resources::published(&arena, &counters, ports))
                        }
                        _ => continue,
                    },
                };
                pids.insert(number, pid);
                processes.push(ProcessStatus {
                    host: None,
                    pid,
                    name,
                    device,
                    answers,
                    counters: counters.total(),
                    resources,
                });
            }
            processes.sort_by_key(|process| (process.pid, process.device.clone()));
            let port = Port::of_host();
            for qp in processes.iter_mut().flat_map(|process| &mut process.resources.queue_pairs) {
                let is_here =
                    |address: &String| address.parse::<std::net::IpAddr>().is_ok_and(|ip| port.is_local(ip.into()));
                let peer = qp.peer_qpn.filter(|_| qp.peer_address.as_ref().is_none_or(is_here));
                qp.peer_pid = peer.and_then(|peer| pids.get(&process_of(wire::Qpn::new(peer))).copied());
            }
            // The processes were read after the census, and one that ended in between is in the census alone.
            let later = processes.iter().fold(summary.past, |sum, process| sum + process.counters);
            io::Result::Ok(FabricStatus {
                totals: summary.totals + (later - summary.totals),
                ended_processes: summary.ended,
                processes,
                ..empty
            })
        };
        Ok(survey().map_err(JoinError::from)?)
    }

    /// Unlike [`Self::status`], this asks only the agent.
    pub fn device(&self, name: &str) -> Result<DeviceStatus> {
        let summary = self.monitor.as_ref().map(Monitor::summary).transpose().map_err(JoinError::from)?;
        Ok(summary.unwrap_or_default().devices.get(name))
    }

    pub fn has_processes(&self) -> Result<bool> {
        let summary = self.monitor.as_ref().map(Monitor::summary).transpose().map_err(JoinError::from)?;
        Ok(summary.is_some_and(|summary| !summary.members.is_empty()))
    }

    /// Whether this fabric holds the RoCE port.
    pub fn has_port(&self) -> Result<bool> {
        let summary = self.monitor.as_ref().map(Monitor::summary).transpose().map_err(JoinError::from)?;
        Ok(summary.is_some_and(|summary| summary.has_port))
    }

    /// The members that have joined, each with its number.
    fn members(monitor: &Monitor) -> io::Result<Vec<(usize, Identity)>> {
        let describe = |number| Ok(monitor.process_info(number)?.map(|info| (number, info.identity)));
        monitor
            .summary()?
            .members
            .into_iter()
            .map(usize::from)
            .map(describe)
            .filter_map(io::Result::transpose)
            .collect()
    }

    /// The devices that the fabric's processes have, open or not, each with the number of its ports.
    pub fn devices(&self, pid: Option<u32>) -> Result<BTreeSet<(String, u8)>> {
        let members = self.monitor.as_ref().map(Self::members).transpose().map_err(JoinError::from)?;
        let members = members.into_iter().flatten().filter(|(_, it)| pid.is_none_or(|pid| pid == it.pid));
        Ok(members.flat_map(|(_, it)| it.devices).collect())
    }

    /// Gives a fault to every process that it concerns. Unless it is for one, those that open the device later get it too.
    pub fn inject(&self, command: Command, Target { pid, device }: Target<'_>) -> Result<Vec<(Identity, Outcome)>> {
        let Some(monitor) = &self.monitor else { return Ok(Vec::new()) };
        let deliver = || {
            if pid.is_none() {
                // If this fails the agent is gone, and the census is empty.
                let _ = monitor.record_fault(device, command);
            }
            let is_concerned = |(number, identity): &(usize, Identity)| {
                !matches!(command, Command::FailQp(qpn) if process_of(qpn) != *number)
                    && pid.is_none_or(|pid| pid == identity.pid)
                    && device.is_none_or(|device| device == identity.device)
            };
            let (mut outcomes, deadline) = (Vec::new(), Instant::now() + TIMEOUT);
            for (number, identity) in Self::members(monitor)?.into_iter().filter(is_concerned) {
                let outcome = match ask(monitor, (number, identity.pid), command, deadline)? {
                    Some(true) => Outcome::Done,
                    Some(false) => Outcome::NoSuchQp,
                    None => Outcome::Pending,
                };
                outcomes.push((identity, outcome));
            }
            outcomes.sort_by_key(|(identity, _)| (identity.pid, identity.device.clone()));
            io::Result::Ok(outcomes)
        };
        Ok(deliver().map_err(JoinError::from)?)
    }
}
