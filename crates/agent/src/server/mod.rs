//! The agent's event loop. It never blocks on a process: notices for a stopped process are queued until it reads them.

mod subnet_calls;

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Token};
use rustix::io::Errno;
use rustix::net::SocketFlags;
use rustix::process::{Pid, Resource, Rlimit};
use sys::{Descriptor, ParentOnly, Poller, Segment};
use verbs::Host;
use wire::roce::Header;
use wire::{Gid, Psn};

use crate::cluster::{Resident, Serves};
use crate::hosts::{HostTables, Hosts};
use crate::member::Member;
use crate::port::SharedPort;
use crate::protocol::{FabricState, Notice, Reply, Request};
use crate::qp1::{self, Qp1};
use crate::{Capture, Fabric, Identity, MAX_PROCESSES, PortError, ProcessId, Summary, socket, subnet};

const LISTENER: Token = Token(0);
const WIRE: Token = Token(usize::MAX);
/// Plus its process's number, the token of a socket that has been lent.
const LENT: usize = WIRE.0 - MAX_PROCESSES;
/// Limits the packets handled at a time, so that a flood does not keep the agent from serving its processes.
const BATCHES_PER_TURN: usize = 16;
const SPARE_DESCRIPTORS: usize = 4;
/// How often an agent that serves only the process that has adopted it looks whether that one waits for its end.
const LOOK_AT_PARENT: Duration = Duration::from_millis(250);

/// Runs as a process of its own, on the listening socket that its starter passed as standard input.
pub fn serve_standard_input() -> io::Result<()> {
    sys::close_inherited_descriptors()?;
    sys::trust_descriptors();
    std::env::set_current_dir("/")?;
    rustix::thread::set_name(sys::AGENT_NAME)?;
    // Only a privileged agent can raise the hard limit.
    let enough = Some(descriptors_for(MAX_PROCESSES)).max(rustix::process::getrlimit(Resource::Nofile).maximum);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: enough, maximum: enough });
    raise_descriptor_limit();
    serve(io::stdin(), rustix::process::geteuid().as_raw())
}

/// A member costs five, and one more each for a capture, the RoCE port and a port for MADs.
fn descriptors_for(members: usize) -> u64 {
    8 * members as u64
}

pub fn raise_descriptor_limit() {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// With the file by which processes map it.
pub(crate) fn new_fabric_state() -> io::Result<(Arc<Segment<FabricState>>, OwnedFd)> {
    Segment::create("softfabric-board").map(|(state, file)| (Arc::new(state), file))
}

/// Serves the processes of `user` until the last member has left and other hosts have answered its disconnect requests.
pub(crate) fn serve(listener: impl AsFd, user: u32) -> io::Result<()> {
    serve_as(listener, user, new_fabric_state()?, None)
}

/// A resident never ends.
pub(crate) fn serve_as(
    listener: impl AsFd,
    user: u32,
    (fabric_state, fabric_state_file): (Arc<Segment<FabricState>>, OwnedFd),
    resident: Option<Resident>,
) -> io::Result<()> {
    let hosts = Hosts::new(&fabric_state, resident);
    let mut agent = Agent {
        subnet: subnet::Service::new(fabric_state.clone()),
        hosts,
        poll: Poller::new()?,
        user,
        connections: HashMap::new(),
        by_number: HashMap::new(),
        last_token: 0,
        wire: None,
        looks: Default::default(),
        fabric_state,
        fabric_state_file: fabric_state_file.into(),
        removal_mark: None,
        recorded_psn: Psn::new(0),
    };
    for (host, device, node) in agent.hosts.subnet().map_or(&[][..], |(_, nodes)| nodes) {
        // The node's first program meets the same error, and says so.
        let _ = agent.subnet.install_for_good(node, (*host, device));
    }
    agent.flush_subnet_output();
    rustix::io::ioctl_fionbio(&listener, true)?;
    agent.watch(&listener, LISTENER, Interest::READABLE)?;
    if let Some(Resident { serves: Serves::Host { has_roce: true, .. }, .. }) = agent.hosts.resident {
        // The first process that needs the port tries again, and says what is wrong.
        let _ = agent.open_port(None);
    }
    let mut events = Events::with_capacity(256);
    loop {
        // The starter connects before it starts us, so there is someone to accept the first time.
        agent.accept(listener.as_fd())?;
        if agent.is_done() {
            return Ok(());
        }
        while !events.iter().any(|event| event.token() == LISTENER) && !agent.is_done() {
            let deadlines = [agent.subnet.poll_timeout(Instant::now()), agent.looks.poll_timeout()];
            let deadline = agent.hosts.managers().map(|cm| cm.poll_timeout()).chain(deadlines).flatten().min();
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let parent = agent.parent_as_last_member();
            let timeout = timeout.into_iter().chain(parent.map(|_| LOOK_AT_PARENT)).min();
            match agent.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => events.iter().for_each(|event| agent.handle_ready(event.token())),
            }
            // The parent then starts another, as a thread of its own.
            if events.is_empty() && parent.is_some_and(sys::waits_only_for_agents) {
                return Ok(());
            }
            agent.hosts.managers().for_each(|cm| cm.handle_timeout(Instant::now()));
            agent.subnet.handle_timeout(Instant::now());
            agent.answer_for_stopped();
            agent.flush_cm_output();
            agent.flush_subnet_output();
        }
        events.clear();
    }
}

/// Writes it once to each file, which several processes may share.
fn record_mad<'a>(captures: impl Iterator<Item = &'a Capture>, ends: (Gid, Gid), header: Header, mad: &[u8]) {
    for capture in captures.map(|capture| (capture.identity, capture)).collect::<HashMap<_, _>>().values() {
        // The agent has no stderr. The process's own writes fail too, and it reports the error.
        let _ = capture.record_as_roce(ends, &header, mad);
    }
}

struct Agent {
    poll: Poller,
    user: u32,
    connections: HashMap<Token, Connection>,
    by_number: HashMap<usize, Token>,
    last_token: usize,
    hosts: Hosts,
    subnet: subnet::Service,
    /// Opened when a process first asks for it.
    wire: Option<(SharedPort, Qp1)>,
    looks: crate::stopped::Looks,
    fabric_state: Arc<Segment<FabricState>>,
    fabric_state_file: Descriptor,
    removal_mark: Option<ParentOnly>,
    recorded_psn: Psn,
}

struct Connection {
    /// For a pidfd or a pipe that the subnet holds, reading fails once that is ready, as it does at a socket's end.
    requests: ParentOnly,
    member: Option<Member>,
}

impl Agent {
    fn is_done(&mut self) -> bool {
        self.connections.is_empty()
            && self.hosts.resident.is_none()
            && !(self.wire.is_some() && self.hosts.managers().any(|cm| cm.is_disconnecting(Instant::now())))
    }

    fn parent_as_last_member(&self) -> Option<Pid> {
        let mut pids = self.members().map(|member| member.identity.pid);
        let only = pids.next().filter(|&first| pids.all(|pid| pid == first) && !crate::runs_in_this_process())?;
        rustix::process::getppid().filter(|parent| parent.as_raw_nonzero().get() as u32 == only)
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.connections.values().filter_map(|connection| connection.member.as_ref())
    }

    fn summary(&self, host: Host) -> Summary {
        let (HostTables { ended: (ended, past), devices, .. }, members) =
            (&self.hosts[host], || self.members().filter(|member| member.host == host));
        let (ended, past, mut devices) = (*ended, *past, devices.clone());
        let totals = members().fold(past, |sum, member| sum + member.counters.0.total());
        members().for_each(|member| devices.count(&member.identity.device, member.counters.0.total()));
        Summary {
            members: members().map(|member| member.id.number() as u16).collect(),
            ended,
            past,
            totals,
            has_port: self.wire.is_some(),
            devices,
        }
    }

    /// Writes the connection manager's MADs to each capture file. `leaving` is the file of a process that has just left,
    /// which still gets the MADs that closed its connections.
    fn record(&mut self, leaving: Option<&Capture>) {
        let captured = self.hosts.managers().filter_map(|cm| cm.captured.as_mut()).flat_map(std::mem::take);
        for (from, to, mad) in Vec::from_iter(captured) {
            self.recorded_psn = self.recorded_psn.plus(1);
            let all = self.members().filter_map(|member| member.capture.as_ref()).chain(leaving);
            record_mad(all, (from, to), qp1::header(self.recorded_psn), &mad);
        }
    }

    fn watch(&self, socket: impl AsFd, token: Token, interest: Interest) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&socket.as_fd().as_raw_fd()), token, interest)
    }

    fn accept(&mut self, listener: BorrowedFd<'_>) -> io::Result<()> {
        loop {
            // An agent that is a thread shares the program's limit, and leaves it alone until it needs a large part of it.
            if descriptors_for(self.connections.len()) > descriptor_limit() / 2 {
                raise_descriptor_limit();
            }
            let accepted = rustix::net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
            let requests = match accepted.and_then(sys::above_standard_streams) {
                Ok(requests) => requests,
                Err(Errno::AGAIN | Errno::MFILE | Errno::NFILE) => return Ok(()),
                Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(error) => return Err(error.into()),
            };
            if socket::is_from(&requests, self.user).unwrap_or(false) {
                self.last_token += 1;
                self.watch(&requests, Token(self.last_token), Interest::READABLE)?;
                self.connections.insert(Token(self.last_token), Connection { requests: requests.into(), member: None });
            }
        }
    }

    fn open_port(&mut self, address: Option<IpAddr>) -> Result<&mut SharedPort, PortError> {
        let wire = match self.wire.take() {
            Some(wire) => wire,
            None => {
                let port = SharedPort::open(address)?;
                self.watch(port.own_socket(), WIRE, Interest::READABLE)?;
                (port, Qp1::default())
            }
        };
        Some(&mut self.wire.insert(wire).0).filter(|port| port.address == address).ok_or(PortError::OtherAddress)
    }

    fn handle_packets(&mut self) {
        let Self { wire: Some((port, qp1)), hosts, fabric_state, poll, .. } = self else { return };
        let cm = &mut hosts[Host::default()].cm;
        let mut take = |mad: Option<(Gid, Gid, &[u8])>| {
            if mad.is_none_or(|(source, local, mad)| cm.handle_inbound(Instant::now(), source, local, mad).is_err()) {
                fabric_state.discarded.fetch_add(1, Relaxed);
            }
        };
        if (0..BATCHES_PER_TURN).all(|_| qp1.receive(port.own_socket(), &mut take)) {
            // Packets may remain, and epoll is edge-triggered here. Registering again makes it report the socket once
            // more.
            let _ = poll.registry().reregister(&mut SourceFd(&port.own_socket().as_raw_fd()), WIRE, Interest::READABLE);
        }
    }

    /// Starts or stops listening for the packets that a process gets.
    fn watch_lent(&self, process: usize, is_watched: bool) {
        let Some(socket) = self.wire.as_ref().and_then(|(port, _)| port.lent_to(process)) else { return };
        let _ = match is_watched {
            true => self.watch(socket, Token(LENT + process), Interest::READABLE),
            false => self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd())),
        };
    }

    fn answer_for_stopped(&mut self) {
        let Self { wire: Some((_, qp1)), looks, connections, by_number, .. } = self else { return };
        let running = looks.handle_timeout(Instant::now(), qp1, |process| {
            let member = connections.get(by_number.get(&process)?)?.member.as_ref()?;
            sys::is_stopped(member.identity.pid).then_some(&*member.counters.0)
        });
        running.into_iter().for_each(|process| self.watch_lent(process, true));
    }

    fn handle_ready(&mut self, token: Token) {
        if token == WIRE {
            return self.handle_packets();
        } else if let Some(process) = token.0.checked_sub(LENT) {
            self.watch_lent(process, false);
            return self.looks.note_packets(Instant::now(), process);
        }
        while let Some(connection) = self.connections.get_mut(&token) {
            connection.member.iter_mut().for_each(|member| member.flush(self.poll.registry()));
            let outcome = match socket::receive(&connection.requests) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                received => {
                    received.and_then(|(request, descriptors)| self.handle_request(token, request, descriptors))
                }
            };
            if let Err(error) = outcome {
                if let Some(Connection { requests, member: None }) = self.connections.get(&token)
                    && Errno::from_io_error(&error) == Some(Errno::MFILE)
                {
                    let _ = socket::send(requests, &Reply::NoRoom(descriptor_limit()), &[]);
                }
                self.remove_connection(token);
            }
            self.flush_cm_output();
        }
    }

    fn notify(&mut self, number: usize, notice: Notice) {
        if let Some(&token) = self.by_number.get(&number)
            && let Some(member) = self.connections.get_mut(&token).and_then(|found| found.member.as_mut())
        {
            member.notify(self.poll.registry(), token, notice);
        }
    }

    fn flush_cm_output(&mut self) {
        // Delivering a MAD to another host raises events, so that comes first. The wire's leave after the events.
        let outbound = Vec::from_iter(std::iter::from_fn(|| self.hosts.poll_outbound(Instant::now())));
        self.record(None);
        while let Some(((number, handle), event)) = { self.hosts.managers().find_map(|cm| cm.poll_event()) } {
            self.notify(number, Notice::Cm(handle, event));
        }
        for transmit in outbound {
            self.wire.iter_mut().for_each(|(_, qp1)| qp1.send(&transmit));
        }
    }

    fn handle_request(&mut self, token: Token, request: Request, mut descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let host = match request {
            Request::Join { host, .. } | Request::Summary(host) | Request::RecordFault(_, host, ..) => host,
            _ => self.connections[&token].member.as_ref().map(|member| member.host).unwrap_or_default(),
        };
        if !self.hosts.has(host) {
            return Err(Errno::PROTO.into());
        }
        let (reply, descriptors) = match request {
            Request::Cm(handle, call) => {
                self.hosts.handle_call(Instant::now(), host, (self.number_of(token)?, handle), call);
                return Ok(());
            }
            Request::Subnet(call) => return self.serve_subnet((token, host), call, descriptors.pop()),
            Request::Join { id, fabric, is_rejoining, identity, captures, .. } => {
                let fabric: Fabric = fabric.parse().map_err(|_| Errno::PROTO)?;
                // Some must stay free, to serve the members and to tell the next process why it is refused.
                let spare = (0..SPARE_DESCRIPTORS).map(|_| rustix::io::fcntl_dupfd_cloexec(&self.fabric_state_file, 3));
                drop(spare.collect::<Result<Vec<_>, _>>()?);
                let capture = descriptors.pop_if(|_| captures).map(Capture::new).transpose()?;
                let outage = self.hosts[host].devices.entry(&identity.device).outage;
                self.add_member(token, (id, host, identity), descriptors, capture)?;
                self.hosts[host].cm.handle_join(fabric, id.number(), is_rejoining);
                self.hosts.handle_join(host, id.number());
                (Reply::Joined(outage), vec![self.fabric_state_file.as_fd()])
            }
            Request::BorrowPort(address) => {
                let requests = self.connections[&token].requests.as_fd().try_clone_to_owned()?;
                let number = self.number_of(token)?;
                self.hosts[host].cm.admit_other_hosts(number);
                let sent = match self.open_port(address).and_then(|port| port.lend(number)) {
                    Ok(lent) => socket::send(requests, &Reply::Port(Ok(())), &[lent]),
                    Err(error) => socket::send(requests, &Reply::Port(Err(error)), &[]),
                };
                self.watch_lent(number, true);
                return sent;
            }
            Request::GetPeer(number) => match self.member(number) {
                Some(Member { credentials, capture, .. }) => {
                    // Its memory file goes only to a process that it has connected a queue pair to, or shares an XRC domain with.
                    let asker = self.connections[&token].member.as_ref().ok_or(Errno::PROTO)?.id;
                    let is_entitled = shm::is_connected(credentials[0].as_fd(), asker)
                        || self.hosts[host].xrc_domains.is_any_shared([asker.number(), number]);
                    let shown = if is_entitled { credentials.len() } else { 1 };
                    let descriptors =
                        credentials[..shown].iter().map(AsFd::as_fd).chain(capture.iter().map(AsFd::as_fd));
                    (Reply::Peer { captures: capture.is_some() }, descriptors.collect())
                }
                None => (Reply::NoSuchProcess, Vec::new()),
            },
            Request::OpenXrcDomain(domain, opening) => {
                let number = self.number_of(token)?;
                (Reply::Done(self.hosts[host].xrc_domains.open(number, domain, opening)), Vec::new())
            }
            Request::CloseXrcDomain(domain) => {
                let number = self.number_of(token)?;
                self.hosts[host].xrc_domains.close(number, domain);
                (Reply::Done(true), Vec::new())
            }
            Request::Summary(_) => (Reply::Summary(self.summary(host).into()), Vec::new()),
            Request::ProcessInfo(number) => match self.member(number) {
                Some(Member { identity, counters, credentials, .. }) => {
                    (Reply::ProcessInfo(identity.clone()), vec![counters.1.as_fd(), credentials[0].as_fd()])
                }
                None => (Reply::NoSuchProcess, Vec::new()),
            },
            Request::Command(number, command) => {
                let answers = descriptors.pop().ok_or(Errno::PROTO)?;
                self.member(number)
                    .into_iter()
                    .zip([answers])
                    .for_each(|(member, answers)| member.forward_command(command, answers));
                return Ok(());
            }
            Request::RecordFault(fabric, _, device, command) => {
                self.hosts[host].devices.apply(device.as_deref(), command);
                let mark = || Some(fabric.parse::<Fabric>().ok()?.mark_removal().ok()?.into());
                let has_removal = self.hosts[host].devices.outages().any(|outage| outage.is_removed);
                self.removal_mark = has_removal.then(|| self.removal_mark.take().or_else(mark)).flatten();
                self.subnet.follow_outages(Instant::now(), |host, device| self.hosts[host].devices.get(device).outage);
                self.flush_subnet_output();
                return Ok(());
            }
        };
        socket::send(&self.connections[&token].requests, &reply, &descriptors)
    }

    fn number_of(&self, token: Token) -> io::Result<usize> {
        Ok(self.connections[&token].member.as_ref().ok_or(Errno::PROTO)?.id.number())
    }

    fn member(&self, number: usize) -> Option<&Member> {
        self.connections.get(self.by_number.get(&number)?)?.member.as_ref()
    }

    fn add_member(
        &mut self,
        token: Token,
        (id, host, identity): (ProcessId, Host, Identity),
        mut credentials: Vec<OwnedFd>,
        capture: Option<Capture>,
    ) -> io::Result<()> {
        if credentials.len() < 3 || self.connections[&token].member.is_some() {
            return Err(Errno::PROTO.into());
        }
        // The new process could claim this number only because its last holder has ended, which the agent has not
        // noticed yet.
        if let Some(&last_holder) = self.by_number.get(&id.number()) {
            self.remove_connection(last_holder);
            self.flush_cm_output();
        }
        let (notices, counters) = (credentials.remove(0), credentials.remove(0));
        let counters = (Arc::new(Segment::open(counters.as_fd(), 0)?), counters.into());
        if capture.is_some() {
            self.hosts.managers().for_each(|cm| _ = cm.captured.get_or_insert_default());
            self.subnet.set_recording(true);
        }
        rustix::io::ioctl_fionbio(&notices, true)?;
        self.by_number.insert(id.number(), token);
        self.fabric_state.subnet.set_addresses(id.number(), std::iter::empty());
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.member = Some(Member {
                id,
                host,
                notices: notices.into(),
                unsent: VecDeque::new(),
                credentials: credentials.into_iter().map(Descriptor::from).collect(),
                capture,
                identity,
                counters,
            });
        }
        Ok(())
    }

    fn remove_connection(&mut self, token: Token) {
        self.subnet.handle_release(Instant::now(), token.0);
        let Some(Member { id, host, counters, capture, identity, .. }) =
            self.connections.remove(&token).and_then(|connection| connection.member)
        else {
            return;
        };
        let ended = &mut self.hosts[host].ended;
        *ended = (ended.0 + 1, ended.1 + counters.0.total());
        self.hosts[host].devices.count(&identity.device, counters.0.total());
        self.by_number.remove(&id.number());
        self.hosts[host].xrc_domains.handle_leave(id.number());
        self.fabric_state.multicast.remove(id.number());
        self.watch_lent(id.number(), false);
        if let Some((port, qp1)) = &mut self.wire {
            port.take_back(id.number());
            // These go before the disconnect requests, after which the peers would flush what the ACKs complete.
            counters.0.owed().for_each(|ack| qp1.send_packet(ack.ends, &ack.header, &[]));
        }
        self.hosts[host].cm.handle_leave(Instant::now(), id.number());
        self.record(capture.as_ref());
        if capture.is_some() && self.members().all(|member| member.capture.is_none()) {
            self.hosts.managers().for_each(|cm| cm.captured = None);
            self.subnet.set_recording(false);
        }
        self.subnet.handle_leave(Instant::now(), id.number());
        for (&token, connection) in &mut self.connections {
            if let Some(member) = &mut connection.member {
                member.notify(self.poll.registry(), token, Notice::Left(id));
            }
        }
    }
}
