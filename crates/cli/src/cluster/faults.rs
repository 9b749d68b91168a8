//! Carries out faults in a cluster.

use std::collections::HashSet;

use agent::cluster::HostState;
use engine::Host;
use engine::status::{Command, Observer, Target};
use sys::Unpoisoned;

use super::Error;
use super::host::Machine;
use super::server::Server;
use crate::fault::{DeviceFault, Fault};
use crate::run::supervisor::kill;

fn listed(hosts: &[Host]) -> String {
    Vec::from_iter(hosts.iter().map(Host::to_string)).join(", ")
}

impl Machine {
    /// Goes on until it finds no new process, as each may have been forking.
    fn signal_all(&self, signal: libc::c_int) {
        let mut signalled = HashSet::new();
        while self.processes().into_iter().filter(|&pid| signalled.insert(pid)).map(|pid| kill(pid, signal)).count()
            != 0
        {}
    }
}

impl Server {
    /// Returns the lines that say what it has done.
    pub fn inject(&self, fault: &Fault) -> Result<String, Error> {
        fault.hosts().into_iter().try_for_each(|host| self.plan.check_host(host))?;
        let _alone = self.changing.locked();
        let or_all_but = |hosts: &[Host], others: &[Host]| match hosts {
            [] => self.plan.hosts().filter(|host| !others.contains(host)).collect(),
            _ => hosts.to_vec(),
        };
        match fault {
            Fault::Device(fault, hosts) => self.inject_into_devices(fault, &or_all_but(hosts, &[])),
            Fault::Subnet(fault) => {
                let lines = self.ask_subnet(|subnet| subnet.inject(fault.clone()))?;
                self.machines.iter().try_for_each(Machine::write_devices)?;
                self.check_paths().map(|()| lines)
            }
            Fault::State(hosts, state) => self.change_state(hosts, *state),
            Fault::Partition { from, to, one_way, is_cut } => {
                let (is_for_all, to, from) = (from.is_empty(), or_all_but(to, from), or_all_but(from, &[]));
                if to.is_empty() {
                    return Err(Error::Remote("no host is left for the other side".into()));
                }
                self.rewire(|| {
                    for (&one, &other) in from.iter().flat_map(|one| to.iter().map(move |other| (one, other))) {
                        self.table.set_partitioned(one, other, *is_cut);
                        (!one_way).then(|| self.table.set_partitioned(other, one, *is_cut));
                    }
                })?;
                let (way, state) =
                    (if *one_way { ["from", "to"] } else { ["between", "and"] }, if *is_cut { "cut" } else { "open" });
                let line = format!("the way {} {} {} {} is {state}\n", way[0], listed(&from), way[1], listed(&to));
                Ok(if is_for_all { "no partition is left\n".into() } else { line })
            }
        }
    }

    /// It fails only if no host has its subject.
    fn inject_into_devices(&self, fault: &DeviceFault, hosts: &[Host]) -> Result<String, Error> {
        let (mut lines, mut refusal) = (String::new(), None);
        for machine in hosts.iter().map(|host| &self.machines[host.index()]) {
            let inject = || {
                fault
                    .inject(machine.fabric(), Some(&machine.settings[0].devices))
                    .map_err(|error| Error::Remote(error.to_string()))
            };
            match machine.visit(inject) {
                Ok(done) => lines.extend(done.lines().map(|line| format!("{}: {line}\n", machine.host))),
                Err(error) => refusal = Some(error),
            }
            machine.write_devices()?;
        }
        refusal.filter(|_| lines.is_empty()).map_or(Ok(lines), Err)
    }

    /// A host is cut off before its processes are touched, so that nobody hears of that.
    fn change_state(&self, hosts: &[Host], state: HostState) -> Result<String, Error> {
        if let Some(host) =
            hosts.iter().find(|&&host| state == HostState::Paused && self.table.state(host) == HostState::Crashed)
        {
            return Err(Error::Remote(format!("{host} has crashed: start it again with `fault resume {host}`")));
        }
        let was_paused = |host: &&Host| state != HostState::Up || self.table.state(**host) == HostState::Paused;
        let machines = Vec::from_iter(hosts.iter().filter(was_paused).map(|host| &self.machines[host.index()]));
        self.rewire(|| hosts.iter().for_each(|&host| self.table.set_state(host, state)))?;
        let (signals, word): (&[_], _) = match state {
            HostState::Up => (&[libc::SIGCONT], "is up"),
            HostState::Paused => (&[libc::SIGSTOP], "is paused"),
            // All stop first, so that none sees another die.
            HostState::Crashed => (&[libc::SIGSTOP, libc::SIGKILL], "has crashed"),
        };
        signals.iter().for_each(|&signal| machines.iter().for_each(|machine| machine.signal_all(signal)));
        Ok(hosts.iter().map(|host| format!("{host} {word}\n")).collect())
    }

    /// Makes a change to the table, and has the network follow it.
    fn rewire(&self, change: impl FnOnce()) -> Result<(), Error> {
        let pairs = Vec::from_iter(self.plan.hosts().flat_map(|from| self.plan.hosts().map(move |to| (from, to))));
        let cuts = || Vec::from_iter(pairs.iter().map(|&(from, to)| self.table.cut(from, to).is_some()));
        let before = cuts();
        change();
        for ((&(from, to), was_cut), is_cut) in pairs.iter().zip(before).zip(cuts()) {
            if was_cut != is_cut {
                self.machines[from.index()]
                    .interfaces
                    .locked()
                    .set_cut(to, is_cut)
                    .map_err(Error::system("change a neighbour"))?;
            }
        }
        self.check_paths()
    }

    /// On a subnet a connection looks at the table only when it is told to.
    fn check_paths(&self) -> Result<(), Error> {
        let mut on_subnet = self.machines.iter().filter(|machine| machine.fabric().spans_hosts());
        Ok(on_subnet.try_for_each(|machine| {
            Observer::new(machine.fabric())?.inject(Command::CheckPaths, Target::default()).map(drop)
        })?)
    }
}
