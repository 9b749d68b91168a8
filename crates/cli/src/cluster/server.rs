//! A cluster whose hosts are up, and the answers of its first process to other commands.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};

use agent::cluster::{HostState, Resident, Serves, Table, path};
use agent::subnet::{Calls, SubnetError};
use engine::status::{FabricStatus, HostStatus, Observer};
use engine::{Cut, Host, LinkKind, Settings};
use rustix::thread::UnshareFlags;
use sys::{Segment, Unpoisoned};

use super::control::{Channel, Launch, Request, SOCKET};
use super::host::{Machine, unshare};
use super::init::spawn;
use super::network::Bridges;
use super::programs::{Programs, Session};
use super::{Error, Plan, environment};

pub struct Server {
    pub plan: Plan,
    pub table: Arc<Segment<Table>>,
    pub programs: Programs,
    pub machines: Vec<Machine>,
    /// Held while a fault is carried out or a program starts, so that none starts unseen on a host that is going down.
    pub changing: Mutex<()>,
}

impl Server {
    /// The process must have one thread.
    pub fn start(plan: Plan, programs: Programs, beacon: UnixListener) -> Result<Arc<Self>, Error> {
        let read_settings = |host| {
            // SAFETY: this process has one thread.
            unsafe {
                environment::WITHHELD.into_iter().for_each(|name| std::env::remove_var(name));
                crate::run::export(environment::of_host(&plan, host));
            }
            Settings::on_host(Some(host))
        };
        let mut settings = plan.hosts().map(read_settings).collect::<Result<Vec<_>, _>>()?;
        agent::raise_descriptor_limit();
        sys::trust_descriptors();
        unshare(UnshareFlags::NEWNET).map_err(Error::system("make a network namespace"))?;
        let bridges = Bridges::new(&plan).map_err(Error::system("make a bridge (the kernel needs that module)"))?;
        let table = Arc::new(Table::create(plan.hosts, plan.rails()).map_err(Error::system("make a file"))?);

        let (joins, joined) = mpsc::channel();
        let start_agent = |serves| {
            let joins = joins.clone();
            let resident =
                Resident { serves, table: table.clone(), on_join: Box::new(move |host| _ = joins.send(host)) };
            resident.start(&plan.fabric).map_err(Error::system("start an agent"))
        };
        let node = |device: &Settings| Some((device.host?, device.name().to_owned(), device.node.as_deref()?.clone()));
        let nodes = Vec::from_iter(settings.iter().flatten().filter_map(node));
        let subnet = (!nodes.is_empty()).then(|| start_agent(Serves::Subnet(nodes))).transpose()?;
        let mut machines = Vec::new();
        for (host, mut settings) in plan.hosts().zip(settings.drain(..)) {
            if subnet.is_some() {
                settings.iter_mut().for_each(|device| device.fabric = plan.fabric.clone().on_subnet_from(host));
            }
            let machine = Machine::new(&plan, host, &bridges, settings)?;
            if subnet.is_none() {
                machine.visit(|| start_agent(Serves::Host { host, has_roce: plan.has_link(LinkKind::Roce) }))?;
            }
            machine.write_devices()?;
            machines.push(machine);
        }
        bridges.wait_for_cables().map_err(Error::system("bring the bridges up"))?;

        let listener = UnixListener::bind(path(SOCKET)).map_err(Error::system("open a socket"))?;
        let server = Arc::new(Self { plan, table, programs, machines, changing: Mutex::default() });
        let (keeper, acceptor) = (server.clone(), server.clone());
        spawn(move || keeper.keep_devices_current(joined))?;
        spawn(move || beacon.incoming().for_each(drop))?;
        spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = acceptor.clone();
                let _ = spawn(move || _ = server.answer(stream));
            }
        })?;
        Ok(server)
    }

    /// Sleeps while no host has a device open.
    fn keep_devices_current(&self, joined: mpsc::Receiver<Host>) {
        let mut busy = BTreeSet::new();
        loop {
            busy.extend(busy.is_empty().then(|| joined.recv().ok()).flatten());
            std::thread::sleep(crate::sysfs::INTERVAL);
            busy.extend(joined.try_iter());
            busy.retain(|host| {
                let machine = &self.machines[host.index()];
                let is_busy = machine.visit(|| Observer::new(machine.fabric())?.has_processes());
                let _ = machine.write_devices();
                is_busy.unwrap_or(false)
            });
        }
    }

    fn answer(self: Arc<Self>, stream: UnixStream) -> io::Result<()> {
        fn in_words<T>(outcome: Result<T, Error>) -> Result<T, String> {
            outcome.map_err(|error| error.to_string())
        }
        let (mut channel, descriptors) = Channel::accept(stream)?;
        let launch = match channel.receive()? {
            Request::Status => return channel.send(&in_words(self.status())),
            Request::Inject(fault) => return channel.send(&in_words(self.inject(&fault))),
            Request::Draw(picture) => return channel.send(&in_words(self.ask_subnet(|subnet| subnet.draw(picture)))),
            Request::Start(launch) => launch,
        };
        let streams = <[_; 3]>::try_from(descriptors).or(Err(io::ErrorKind::InvalidData))?.map(Stdio::from);
        let answers = channel.try_clone()?;
        let on_end = move |status: ExitStatus| _ = answers.send(&Ok::<_, String>(status.into_raw()));
        let pid = match self.start_program(launch, (Session::Own, streams), on_end) {
            Ok(pid) => pid,
            Err(error) => return channel.send(&in_words::<()>(Err(error))),
        };
        // A program whose `softfabric on` has been killed goes with it.
        let signals = std::iter::from_fn(|| channel.receive().ok()).chain([libc::SIGKILL]);
        signals.for_each(|signal| self.programs.signal(pid, Session::Own, signal));
        Ok(())
    }

    pub fn ask_subnet(&self, call: impl FnOnce(Calls<'_>) -> Result<String, SubnetError>) -> Result<String, Error> {
        let monitor = self.machines[0]
            .subnet()?
            .ok_or(Error::Remote("the cluster has no subnet: start it with --link ib".into()))?;
        call(monitor.subnet()).map_err(|error| Error::Remote(error.to_string()))
    }

    pub fn start_program(
        &self,
        launch: Launch,
        terminal: (Session, [Stdio; 3]),
        on_end: impl FnOnce(ExitStatus) + Send + 'static,
    ) -> Result<libc::pid_t, Error> {
        let (host, _alone) = (launch.host, self.changing.locked());
        [host].into_iter().chain(launch.from).try_for_each(|host| self.plan.check_host(host))?;
        let cut = match self.table.state(host) {
            HostState::Up => launch.from.and_then(|from| self.table.cut(from, host).or(self.table.cut(host, from))),
            HostState::Paused => Some(Cut::Paused(host)),
            HostState::Crashed => Some(Cut::Crashed(host)),
        };
        cut.map_or(Ok(()), |cut| Err(Error::Remote(format!("{host} is out of reach: {cut}"))))?;
        let (directory, place) = (launch.directory.clone(), (&self.plan, &self.machines[host.index()]));
        let started = self.programs.start(place, launch, terminal, on_end);
        started.map_err(|error| {
            Error::Remote(format!("cannot start a program in {} on {host}: {error}", directory.display()))
        })
    }

    fn status(&self) -> Result<FabricStatus, Error> {
        let (mut all, hosts) = (FabricStatus::default(), self.plan.hosts());
        for machine @ &Machine { host, .. } in &self.machines {
            let mut status = machine.visit(|| Observer::new(machine.fabric())?.status())?;
            status.processes.iter_mut().for_each(|process| process.host = Some(host.to_string()));
            status.hosts.push(HostStatus {
                name: host.to_string(),
                state: self.table.state(host),
                addresses: (0..self.plan.rails()).map(|rail| host.addresses(rail)[0]).collect(),
                cut_off_from: hosts
                    .clone()
                    .filter(|&to| self.table.is_partitioned(host, to))
                    .map(|to| to.to_string())
                    .collect(),
                bytes_sent: hosts.clone().map(|to| self.table.sent(host, to)).collect(),
            });
            all.merge(status);
        }
        Ok(all)
    }
}
