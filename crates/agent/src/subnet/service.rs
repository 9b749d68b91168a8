//! Serves the calls of processes on the subnet, and tells them what happens there.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sys::Segment;
use verbs::Host;
use wire::cm::PortSpace;
use wire::mad::attributes::port_info;
use wire::{AsyncEventType, Gid};

use super::calls::{Answer, Attachment, Call, MAX_MESSAGE, Membership, Plan, SubnetError};
use super::graph::Subnet;
use super::inquiries::Inquiry;
use super::mad_router::{MadRouter, Recorded};
use super::mailbox::Mailbox;
use super::management::Management;
use super::manager::set_pkeys;
use super::port::PortAddress;
use super::topology::{End, Topology};
use super::traps::Trap;
use super::tree::Tree;
use crate::{FabricState, Notice, Outage, SharedCounters};

/// A manager changes routes with thousands of MADs, so processes hear of that only this often.
const NOTICE_INTERVAL: Duration = Duration::from_millis(5);
/// How long the first program of a new node waits for an outside manager to activate its port.
const ACTIVATION_TIME: Duration = Duration::from_secs(3);

type Result<T> = std::result::Result<T, SubnetError>;

pub(crate) struct Caller<'a> {
    /// Names the connection that the answer goes to.
    pub connection: usize,
    /// For a member: its number and counters, and its device's host, name and state.
    pub member: Option<(usize, &'a Arc<Segment<SharedCounters>>)>,
    pub device: (Host, &'a str, Outage),
    /// Names the call's pidfd or pipe, which the server watches.
    pub held: usize,
}

pub(crate) enum Output {
    Answer(usize, Result<Answer>),
    Notice(usize, Notice),
    /// A port has new LIDs.
    Moved(PortAddress),
    /// For the capture files of these processes.
    Recorded {
        processes: Vec<usize>,
        ends: (Gid, Gid),
        mad: Vec<u8>,
    },
}

struct Process {
    node: u32,
    /// Once for each join.
    joins: Vec<Membership>,
}

pub(crate) struct Service {
    shared: Arc<Segment<FabricState>>,
    /// Absent until the first process comes.
    plan: Option<Plan>,
    router: MadRouter,
    tree: Tree,
    processes: HashMap<usize, Process>,
    /// What keeps the subnet: a process, or with a port the `issm` device of that.
    holders: HashMap<usize, Option<End>>,
    /// The host and name of each node that has been a device, and when it first was.
    devices: HashMap<u32, (Host, String, Instant)>,
    /// By transaction.
    inquiries: HashMap<u64, (End, Inquiry, Option<Inquirer>)>,
    /// When processes may next hear that routes have changed, and whether they have yet to.
    next_notice: (Instant, bool),
    output: VecDeque<Output>,
}

/// The connection of a process that waits for an answer, and its number for the question.
type Inquirer = (usize, usize);

impl Service {
    pub fn new(shared: Arc<Segment<FabricState>>) -> Self {
        let (plan, tree, processes, holders, devices, inquiries, output) = Default::default();
        let (router, next_notice) = (MadRouter::new(Management::default()), (Instant::now(), false));
        Self { shared, plan, router, tree, processes, holders, devices, inquiries, next_notice, output }
    }

    fn subnet(&mut self) -> &mut Subnet {
        &mut self.router.management.subnet
    }

    fn plan_in_use(&self) -> Option<&Plan> {
        self.plan.as_ref().filter(|_| !self.processes.is_empty() || !self.holders.is_empty())
    }

    /// Makes the subnet, unless there is one of this plan, or one on this topology that is in use.
    fn prepare(&mut self, plan: &Plan) -> Result<()> {
        match self.plan_in_use() {
            Some(running) if running.topology != plan.topology => return Err(SubnetError::OtherTopology),
            None if self.plan.as_ref() != Some(plan) => {}
            _ => return Ok(()),
        }
        let topology = plan.topology.as_deref().map(Topology::load).transpose();
        let mut management = Management::default();
        management.subnet =
            Subnet::of(topology.map_err(|error| SubnetError::Topology(error.to_string()))?.unwrap_or_default());
        management.is_managed = !plan.is_unmanaged;
        let recorded = self.router.recorded.take();
        (self.router, self.plan, self.tree) = (MadRouter::new(management), Some(plan.clone()), Tree::default());
        self.router.recorded = recorded;
        self.devices.clear();
        self.inquiries.clear();
        Ok(())
    }

    /// Finds or adds the node, and notes which device it is.
    fn install(
        &mut self,
        now: Instant,
        node: &Attachment,
        place: Option<u16>,
        (host, name, outage): (Host, &str, Outage),
    ) -> Result<u32> {
        self.prepare(&node.plan)?;
        let Management { subnet, is_managed, .. } = &mut self.router.management;
        let index = match subnet.node_with_guid(node.info.guid) {
            Some(known) if subnet.nodes[known as usize].info == node.info => known,
            Some(_) => return Err(SubnetError::DuplicateAddress),
            None if node.plan.topology.is_some() => return Err(SubnetError::OtherTopology),
            None => {
                let refusal = if place.is_some() { SubnetError::DuplicateAddress } else { SubnetError::Full };
                self.tree.plug(subnet, node.info.clone(), self.tree.free_place(place).ok_or(refusal)?, *is_managed)
            }
        };
        if *is_managed && !node.pkeys.is_empty() {
            subnet.ends(index).for_each(|end| set_pkeys(subnet, end, &node.pkeys));
        }
        self.devices.entry(index).or_insert((host, name.into(), now));
        hold_down(subnet, index, outage);
        self.settle(now);
        Ok(index)
    }

    /// For a cluster, whose adapters are there from its start to its end.
    pub fn install_for_good(&mut self, node: &Attachment, (host, name): (Host, &str)) -> Result<()> {
        let index = self.install(Instant::now(), node, None, (host, name, Outage::default()))?;
        self.holders.insert(usize::MAX, None);
        let subnet = &self.router.management.subnet;
        self.output.extend(subnet.ends(index).map(|end| Output::Moved(subnet[end].address)));
        Ok(())
    }

    /// Makes the links of the devices follow `fault port-down` and its kin.
    pub fn follow_outages(&mut self, now: Instant, outage_of: impl Fn(Host, &str) -> Outage) {
        for (&node, (host, name, _)) in &self.devices {
            hold_down(&mut self.router.management.subnet, node, outage_of(*host, name));
        }
        self.settle(now);
    }

    pub fn set_recording(&mut self, is_recording: bool) {
        self.router.recorded = is_recording.then(|| self.router.recorded.take().unwrap_or_default());
    }

    /// `listener` finds the process that has bound an address.
    pub fn handle_call(
        &mut self,
        now: Instant,
        caller: &Caller<'_>,
        (call, file): (Call, Option<OwnedFd>),
        listener: impl Fn(PortSpace, SocketAddr) -> Option<usize>,
    ) {
        let is_silent = matches!(call, Call::Send { may_fail: false, .. });
        let answer = self.answer(now, caller, (call, file), listener).transpose().filter(|_| !is_silent);
        self.settle(now);
        self.output.extend(answer.map(|answer| Output::Answer(caller.connection, answer)));
    }

    /// `None` if the answer comes later.
    fn answer(
        &mut self,
        now: Instant,
        caller: &Caller<'_>,
        (call, file): (Call, Option<OwnedFd>),
        listener: impl Fn(PortSpace, SocketAddr) -> Option<usize>,
    ) -> Result<Option<Answer>> {
        let process = caller.member.map_or(0, |(number, _)| number);
        let node = self.processes.get(&process).map(|process| process.node);
        let last_port = node.map_or(0, |node| self.subnet().nodes[node as usize].last_port());
        let end = |port| {
            node.filter(|_| (1..=last_port).contains(&port))
                .map(|node| End { node, port })
                .ok_or(SubnetError::NotAttached)
        };
        let (is_in_use, waiter) = (self.plan_in_use().is_some(), Some((caller.connection, process)));
        let Management { subnet, traffic, .. } = &mut self.router.management;
        let answer = match call {
            Call::Attach(node, place) => self.attach(now, caller, &node, place)?,
            Call::Route(port, lid) => {
                Answer::Route(traffic.route(subnet, caller.member.ok_or(SubnetError::NotAttached)?, (end(port)?, lid)))
            }
            Call::Violation { from, to, pkey } => {
                let (from, to) =
                    (subnet[end(from)?].address.lid, subnet.port_with_guid(to).ok_or(SubnetError::NoPort)?);
                subnet[to].count(port_info::PKEY_VIOLATIONS);
                subnet.traps.push((to, Trap::BadPkey { from, key: pkey }));
                Answer::Done
            }
            Call::Open(port, number) => {
                self.router.open((process, port), Mailbox::new(file.ok_or(SubnetError::NoPort)?)?, end(number)?);
                Answer::Done
            }
            Call::Close(port) => {
                self.router.close(|other| other == (process, port));
                Answer::Done
            }
            Call::Register { port, agent, registration } => {
                self.router.register((process, port), agent, registration).map(|()| Answer::Done)?
            }
            Call::Unregister { port, agent } => {
                self.router.unregister((process, port), agent);
                Answer::Done
            }
            Call::Send { port, envelope, body, .. } => self
                .router
                .send(now, (process, port), envelope, body.unpack(file, MAX_MESSAGE)?)
                .map(|()| Answer::Done)?,
            Call::OpenIssm(port) => self.open_issm(caller.held, end(port)?).map(|()| Answer::Done)?,
            Call::Path(port, space, address) => {
                let (from, far) = (end(port)?, listener(space, address).and_then(|far| self.processes.get(&far)));
                let ends = subnet.ends(far.map_or(from.node, |far| far.node));
                let to = ends.max_by_key(|&end| (subnet.is_in_service(end), end.port == port)).unwrap_or(from);
                let inquiry = Inquiry::Path(subnet[to].address.gid_bits());
                return self.inquire(now, from, inquiry, waiter).map(|()| None);
            }
            Call::PathToGid(port, to) => {
                return self.inquire(now, end(port)?, Inquiry::Path(u128::from_be_bytes(to.0)), waiter).map(|()| None);
            }
            Call::Join(join) => return self.inquire(now, end(join.port)?, Inquiry::Join(join), waiter).map(|()| None),
            Call::Leave(join) => {
                let Process { node, joins } = self.processes.get_mut(&process).ok_or(SubnetError::NotAttached)?;
                let node = *node;
                if let Some(index) = joins.iter().position(|&other| other == join) {
                    joins.swap_remove(index);
                    self.release(now, node, join);
                }
                Answer::Done
            }
            Call::Plan => Answer::Plan(self.plan_in_use().cloned()),
            Call::Keep(plan) => {
                self.prepare(&plan)?;
                self.holders.insert(caller.held, None);
                Answer::Done
            }
            Call::Ports(guid) => {
                let node = subnet.node_with_guid(guid).ok_or(SubnetError::NoSubnet)?;
                Answer::Ports(subnet.ends(node).map(|end| subnet[end].status()).collect())
            }
            Call::Counters(guid) => {
                traffic.collect(subnet);
                let node = subnet.node_with_guid(guid).ok_or(SubnetError::NoSubnet)?;
                Answer::Counters(subnet.ends(node).map(|end| subnet[end].counters).collect())
            }
            Call::Inject(_) | Call::Draw(_) if !is_in_use => return Err(SubnetError::NoSubnet),
            Call::Inject(fault) => Answer::Text(subnet.inject(&fault).map_err(SubnetError::Refused)?),
            Call::Draw(picture) => {
                traffic.collect(subnet);
                Answer::Text(subnet.draw(&picture).map_err(SubnetError::Refused)?)
            }
        };
        Ok(Some(answer))
    }

    fn attach(
        &mut self,
        now: Instant,
        caller: &Caller<'_>,
        attachment: &Attachment,
        place: Option<u16>,
    ) -> Result<Answer> {
        let (process, _) = caller.member.ok_or(SubnetError::NotAttached)?;
        let node = self.install(now, attachment, place, caller.device)?;
        let is_new =
            attachment.plan.topology.is_none() && place.is_none() && now < self.devices[&node].2 + ACTIVATION_TIME;
        let has_outside_manager = self.holders.values().flatten().any(|manager| manager.node != node);
        let (subnet, end) = (&self.router.management.subnet, End { node, port: 1 });
        if is_new && has_outside_manager && subnet[end].link.is_some() && !subnet.is_in_service(end) {
            return Ok(Answer::NotYet);
        }
        self.shared.subnet.set_addresses(process, subnet.ends(node).map(|end| subnet[end].address));
        self.processes.insert(process, Process { node, joins: Vec::new() });
        Ok(Answer::Attached(self.tree.place_of(node)))
    }

    /// The built-in manager steps down for an outside one.
    fn open_issm(&mut self, held: usize, end: End) -> Result<()> {
        if self.holders.values().any(|&manager| manager == Some(end)) {
            return Err(SubnetError::HasManager);
        }
        self.holders.insert(held, Some(end));
        let Management { subnet, manager, is_managed, .. } = &mut self.router.management;
        manager.step_down(subnet);
        subnet.set_is_sm(end, true);
        if std::mem::take(is_managed) {
            subnet.traps.clear();
            self.tree.grow_fully(subnet);
        }
        Ok(())
    }

    /// Whether it has taken on the pidfd or pipe of this name.
    pub fn holds(&self, held: usize) -> bool {
        self.holders.contains_key(&held)
    }

    /// The process of a pidfd has ended, or a pipe has lost its reader.
    pub fn handle_release(&mut self, now: Instant, held: usize) {
        let Some(Some(end)) = self.holders.remove(&held) else { return };
        self.subnet().set_is_sm(end, false);
        if self.plan.as_ref().is_some_and(|plan| !plan.is_unmanaged) && self.holders.values().all(Option::is_none) {
            (self.router.management.is_managed, self.subnet().needs_sweep) = (true, true);
        }
        self.settle(now);
    }

    /// Releases what a process held. Its node stays in the subnet.
    pub fn handle_leave(&mut self, now: Instant, process: usize) {
        if let Some(Process { node, joins }) = self.processes.remove(&process) {
            self.router.close(|(owner, _)| owner == process);
            let Management { subnet, traffic, .. } = &mut self.router.management;
            traffic.handle_leave(subnet, process);
            joins.into_iter().for_each(|join| self.release(now, node, join));
            self.settle(now);
        }
    }

    fn inquire(&mut self, now: Instant, from: End, inquiry: Inquiry, waiter: Option<(usize, usize)>) -> Result<()> {
        let transaction = self.router.ask(now, self.router.management.inquire(from, inquiry)?)?;
        self.inquiries.insert(transaction, (from, inquiry, waiter));
        Ok(())
    }

    fn joins_of(&self, node: u32) -> impl Iterator<Item = Membership> {
        self.processes
            .values()
            .filter(move |process| process.node == node)
            .flat_map(|process| process.joins.iter().copied())
    }

    /// A port leaves a group when the last of its processes does.
    fn release(&mut self, now: Instant, node: u32, join: Membership) {
        if self.joins_of(node).all(|other| other != Membership { qkey: other.qkey, ..join }) {
            // An SA that is out of reach drops the membership by itself.
            let _ = self.inquire(now, End { node, port: join.port }, Inquiry::Leave(join), None);
        }
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        self.router.poll_timeout(now).into_iter().chain(self.next_notice.1.then_some(self.next_notice.0)).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.router.handle_timeout(now);
        self.settle(now);
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.output.pop_front()
    }

    /// Carries out what is under way, and publishes what has come of it.
    fn settle(&mut self, now: Instant) {
        self.router.run(now);
        while !self.router.management.events.is_empty() {
            let mut events = std::mem::take(&mut self.router.management.events);
            events.retain(|&(end, _)| !self.subnet()[end].is_removed);
            events.into_iter().for_each(|(end, event)| self.announce(now, end, event));
            self.router.run(now);
        }
        if std::mem::take(&mut self.subnet().has_changed) {
            self.shared.subnet.advance();
            self.next_notice.1 = true;
        }
        // Only now, so that a program which reads a response or a report finds the change that it tells of.
        self.router.flush_mailboxes();
        if self.next_notice.1 && self.next_notice.0 <= now {
            self.output.extend(
                self.router.management.traffic.senders().map(|process| Output::Notice(process, Notice::Routes)),
            );
            self.next_notice = (now + NOTICE_INTERVAL, false);
        }
        for (transaction, answer) in std::mem::take(&mut self.router.answers) {
            let Some((from, inquiry, Some((connection, process)))) = self.inquiries.remove(&transaction) else {
                continue;
            };
            let record = self.router.management.conclude(from, inquiry, answer);
            if let (Inquiry::Join(join), Ok(_)) = (inquiry, &record) {
                match self.processes.get_mut(&process) {
                    Some(process) => process.joins.push(join),
                    None => self.release(now, from.node, join),
                }
            }
            self.output.push_back(Output::Answer(connection, record.map(Answer::Record)));
        }
        for Recorded { from, to, mad } in self.router.recorded.iter_mut().flat_map(std::mem::take) {
            let is_party = |node| node == from.node || to.is_some_and(|to| to.node == node);
            let processes = self
                .processes
                .iter()
                .filter(|(_, process)| is_party(process.node))
                .map(|(&number, _)| number)
                .collect();
            let gid = |end: End| self.router.management.subnet[end].address.gid();
            self.output.push_back(Output::Recorded {
                processes,
                ends: (gid(from), to.map_or(PortAddress::of_guid(0).gid(), gid)),
                mad,
            });
        }
    }

    fn announce(&mut self, now: Instant, end: End, event: AsyncEventType) {
        if !self.devices.contains_key(&end.node) {
            return;
        }
        let subnet = &self.router.management.subnet;
        self.output.extend((event == AsyncEventType::LidChange).then(|| Output::Moved(subnet[end].address)));
        for (&number, _) in self.processes.iter().filter(|(_, process)| process.node == end.node) {
            self.shared.subnet.set_addresses(number, subnet.ends(end.node).map(|end| subnet[end].address));
            self.output.push_back(Output::Notice(number, Notice::Port(end.port, event)));
        }
        // A manager forgets the groups of a port that has been down, and a new one never knew them.
        if matches!(event, AsyncEventType::PortActive | AsyncEventType::ClientReregister) {
            for join in Vec::from_iter(self.joins_of(end.node).filter(|join| join.port == end.port)) {
                let _ = self.inquire(now, end, Inquiry::Join(join), None);
            }
        }
    }
}

fn hold_down(subnet: &mut Subnet, node: u32, outage: Outage) {
    for end in subnet.ends(node).take(verbs::limits::MAX_PORTS) {
        subnet[end].is_removed = outage.is_removed;
        subnet[end].is_held_down = outage.is_removed || outage.is_port_down(end.port);
        subnet.train(end);
    }
}
