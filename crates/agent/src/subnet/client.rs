//! A process's side of the subnet. It remembers what it holds, to claim it again from a new agent.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::pipe::PipeFlags;
use sys::{Backoff, Descriptor, ParentOnly, Unpoisoned};
use wire::Gid;
use wire::cm::PortSpace;
use wire::mad::MadHeader;

use super::calls::{MAX_AGENTS, MAX_AWAITED};
use super::mailbox::Body;
use super::{
    Answer, Attachment, Call, Envelope, Fault, Membership, Picture, Plan, PortCounters, PortStatus, Registration,
    Route, SubnetError,
};
use crate::protocol::{Reply, Request};
use crate::requests::Requests;
use crate::{Client, socket};

type Result<T> = std::result::Result<T, SubnetError>;

/// Takes the value out of the one answer that a call can have.
macro_rules! expect {
    ($variant:ident, $answer:expr) => {
        if let Answer::$variant(value) = $answer? { Ok(value) } else { Err(io::Error::from(Errno::PROTO).into()) }
    };
}

#[derive(Default)]
pub(crate) struct Resources {
    node: Option<(Attachment, Option<u16>)>,
    /// The agent's end of each port's socket. Keeping it lets the program's descriptor outlast the agent.
    ports: BTreeMap<u32, (u8, ParentOnly)>,
    last_port: u32,
    agents: BTreeMap<(u32, u32), Registration>,
    /// The agent's end of each `issm` device that has been opened.
    managers: BTreeMap<u8, ParentOnly>,
    joins: Vec<Membership>,
}

pub(crate) fn answer_in((reply, mut files): (Reply, Vec<OwnedFd>)) -> Result<Answer> {
    let Reply::Subnet(body) = reply else { return Err(io::Error::from(Errno::PROTO).into()) };
    postcard::from_bytes(&body.unpack(files.pop(), usize::MAX)?).map_err(|_| io::Error::from(Errno::PROTO))?
}

fn ask(requests: &Requests, call: Call, file: Option<BorrowedFd<'_>>) -> Result<Answer> {
    answer_in(requests.ask(&Request::Subnet(call), file.as_slice())?)
}

impl Resources {
    /// Registers everything with a new agent. If one call fails, the rest are still made.
    pub fn restore(&self, requests: &Requests) {
        let node = self.node.iter().map(|(node, place)| (Call::Attach(node.clone().into(), place.or(Some(0))), None));
        let ports =
            self.ports.iter().map(|(&port, (number, socket))| (Call::Open(port, *number), Some(socket.as_fd())));
        let has_reader =
            |pipe| rustix::event::poll(&mut [PollFd::new(pipe, PollFlags::ERR)], Some(&Timespec::default())) == Ok(0);
        let managers = self.managers.iter().filter(|(_, pipe)| has_reader(*pipe));
        let managers = managers.map(|(&port, pipe)| (Call::OpenIssm(port), Some(pipe.as_fd())));
        let agents =
            self.agents.iter().map(|(&(port, agent), &registration)| Call::Register { port, agent, registration });
        let others = agents.chain(self.joins.iter().copied().map(Call::Join)).map(|call| (call, None));
        for (call, file) in node.chain(ports).chain(managers).chain(others) {
            let _ = ask(requests, call, file);
        }
    }
}

/// The calls that a member and a [`crate::Monitor`] can both make.
pub struct Calls<'a>(pub(crate) Box<dyn Fn(Call) -> Result<Answer> + 'a>);

impl Calls<'_> {
    /// `None` while nothing uses the subnet.
    pub fn plan(&self) -> Result<Option<Plan>> {
        expect!(Plan, self.0(Call::Plan))
    }

    /// Of the node with this GUID.
    pub fn ports(&self, node: u64) -> Result<Vec<PortStatus>> {
        expect!(Ports, self.0(Call::Ports(node)))
    }

    pub fn counters(&self, node: u64) -> Result<Vec<PortCounters>> {
        expect!(Counters, self.0(Call::Counters(node)))
    }

    /// Returns a line for each thing that it has done.
    pub fn inject(&self, fault: Fault) -> Result<String> {
        expect!(Text, self.0(Call::Inject(fault)))
    }

    pub fn draw(&self, picture: Picture) -> Result<String> {
        expect!(Text, self.0(Call::Draw(picture)))
    }
}

impl Client {
    fn ask(&self, call: Call) -> Result<Answer> {
        ask(&self.session().requests, call, None)
    }

    pub fn subnet(&self) -> Calls<'_> {
        Calls(Box::new(|call| self.ask(call)))
    }

    /// Puts this process on a node.
    pub fn attach(&self, node: &Attachment) -> Result<()> {
        let (mut backoff, mut session) = (Backoff::default(), self.session());
        loop {
            if let Answer::Attached(place) = ask(&session.requests, Call::Attach(node.clone().into(), None), None)? {
                session.resources.node = Some((node.clone(), place));
                return Ok(());
            }
            backoff.wait();
        }
    }

    pub fn route(&self, port: u8, lid: u16) -> Result<Route> {
        expect!(Route, self.ask(Call::Route(port, lid)))
    }

    /// Has the port with the GUID `to` count a packet of ours that it has dropped.
    pub fn note_violation(&self, from: u8, to: u64, pkey: u16) {
        let _ = self.ask(Call::Violation { from, to, pkey });
    }

    /// Makes the port a subnet manager's, for as long as the pipe that this returns has a reader.
    pub fn open_issm(&self, port: u8) -> Result<OwnedFd> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC).map_err(io::Error::from)?;
        let [reader, writer] = [reader, writer].map(|end| sys::above_standard_streams(end).map_err(io::Error::from));
        let (writer, mut session) = (writer?, self.session());
        ask(&session.requests, Call::OpenIssm(port), Some(writer.as_fd()))?;
        session.resources.managers.insert(port, writer.into());
        Ok(reader?)
    }

    /// The SA's PathRecord to the node where this address is bound, or to our own if it is bound nowhere.
    pub fn path_to(&self, port: u8, space: PortSpace, address: SocketAddr) -> Result<Vec<u8>> {
        expect!(Record, self.ask(Call::Path(port, space, address)))
    }

    pub fn path_to_gid(&self, port: u8, gid: Gid) -> Result<Vec<u8>> {
        expect!(Record, self.ask(Call::PathToGid(port, gid)))
    }

    /// Joins or creates a group, and returns the SA's MCMemberRecord.
    pub fn join_group(&self, membership: Membership) -> Result<Vec<u8>> {
        let mut session = self.session();
        let joined: Result<_> = expect!(Record, ask(&session.requests, Call::Join(membership), None));
        joined.inspect(|_| session.resources.joins.push(membership))
    }

    pub fn leave_group(&self, membership: Membership) {
        let mut session = self.session();
        if let Some(index) = session.resources.joins.iter().position(|&join| join == membership) {
            session.resources.joins.swap_remove(index);
            // If the agent has ended, the membership has gone with it.
            let _ = ask(&session.requests, Call::Leave(membership), None);
        }
    }
}

/// An open port for MADs. Its descriptor is readable while a message waits.
pub struct MadPort {
    client: Arc<Client>,
    number: u32,
    socket: Descriptor,
    receiving: Mutex<()>,
    /// By agent, the class and transaction of each request whose end has not been received. Only a request that these may be in
    /// the way of can be refused, so the others need not wait for the agent.
    awaited: Mutex<HashMap<u32, HashSet<(u8, u32)>>>,
}

fn transaction_of(header: &MadHeader) -> (u8, u32) {
    (header.class, header.transaction.get() as u32)
}

impl MadPort {
    pub fn open(client: Arc<Client>, port: u8) -> Result<Self> {
        let ((socket, theirs), mut session) = (socket::pair()?, client.session());
        session.resources.last_port += 1;
        let number = session.resources.last_port;
        ask(&session.requests, Call::Open(number, port), Some(theirs.as_fd()))?;
        session.resources.ports.insert(number, (port, theirs.into()));
        drop(session);
        Ok(Self { client, number, socket: socket.into(), receiving: Mutex::default(), awaited: Mutex::default() })
    }

    /// Returns the agent's number.
    pub fn register(&self, registration: Registration) -> Result<u32> {
        let (port, mut session) = (self.number, self.client.session());
        let agent = (0..MAX_AGENTS).find(|&agent| !session.resources.agents.contains_key(&(port, agent)));
        let agent = agent.ok_or(SubnetError::TooManyAgents)?;
        ask(&session.requests, Call::Register { port, agent, registration }, None)?;
        session.resources.agents.insert((port, agent), registration);
        self.awaited.locked().remove(&agent);
        Ok(agent)
    }

    pub fn unregister(&self, agent: u32) -> Result<()> {
        let (port, mut session) = (self.number, self.client.session());
        session.resources.agents.remove(&(port, agent)).ok_or(SubnetError::NoAgent(agent))?;
        ask(&session.requests, Call::Unregister { port, agent }, None).map(drop)
    }

    pub fn send(&self, envelope: Envelope, mad: &[u8]) -> Result<()> {
        let (port, session) = (self.number, self.client.session());
        let registration =
            session.resources.agents.get(&(port, envelope.agent)).ok_or(SubnetError::NoAgent(envelope.agent))?;
        let ((header, _), (body, file)) = (registration.check(mad)?, Body::pack(mad)?);
        let may_be_refused = envelope.timeout != 0 && !header.is_response() && {
            let mut all = self.awaited.locked();
            let awaited = all.entry(envelope.agent).or_default();
            awaited.len() >= MAX_AWAITED || !awaited.insert(transaction_of(&header))
        };
        let may_fail = may_be_refused || file.is_some();
        let call = Call::Send { port, envelope, body, may_fail };
        if may_fail {
            return ask(&session.requests, call, file.as_ref().map(AsFd::as_fd)).map(drop);
        }
        if session.requests.tell(Request::Subnet(call)) { Ok(()) } else { Err(io::Error::from(Errno::TIMEDOUT).into()) }
    }

    /// The next message, if there is one. A message longer than `room` is returned but stays in the queue.
    pub fn receive(&self, room: usize) -> Result<Option<(Envelope, Vec<u8>)>> {
        let _alone = self.receiving.locked();
        let ((envelope, body), mut files): ((Envelope, Body), _) =
            match socket::receive_with(&self.socket, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                peeked => peeked?,
            };
        let mad = body.unpack(files.pop(), usize::MAX)?;
        if mad.len() <= room {
            socket::receive_with::<(Envelope, Body)>(&self.socket, RecvFlags::DONTWAIT)?;
            let ended = MadHeader::of(&mad).filter(|header| header.is_response() || envelope.timed_out);
            self.awaited
                .locked()
                .get_mut(&envelope.agent)
                .zip(ended)
                .map(|(awaited, header)| awaited.remove(&transaction_of(&header)));
        }
        Ok(Some((envelope, mad)))
    }
}

impl AsFd for MadPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for MadPort {
    fn drop(&mut self) {
        let mut session = self.client.session();
        session.resources.ports.remove(&self.number);
        session.resources.agents.retain(|&(port, _), _| port != self.number);
        let _ = ask(&session.requests, Call::Close(self.number), None);
    }
}
