//! A process's side of the subnet. It remembers what it holds, to claim it again from a new agent.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use sys::{Backoff, Descriptor, ParentOnly};
use wire::Gid;
use wire::cm::PortSpace;

use super::calls::MAX_AGENTS;
use super::mailbox::Body;
use super::{Answer, Call, Envelope, MAX_MESSAGE, NodeName, Registration, SubnetError};
use crate::protocol::{Reply, Request};
use crate::requests::Requests;
use crate::{Client, socket};

#[derive(Default)]
pub(crate) struct Resources {
    node: Option<(NodeName, u16)>,
    /// The agent's end of each port's socket. Keeping it lets the program's descriptor outlast the agent.
    ports: BTreeMap<u32, ParentOnly>,
    last_port: u32,
    agents: BTreeMap<(u32, u32), Registration>,
    joins: Vec<(Gid, u8, u32)>,
}

fn ask(requests: &Requests, call: Call, file: Option<BorrowedFd<'_>>) -> Result<Answer, SubnetError> {
    match requests.ask(&Request::Subnet(call), file.as_slice())? {
        (Reply::Subnet(answer), _) => answer,
        _ => Err(SubnetError::System(Errno::PROTO.raw_os_error())),
    }
}

fn record(answer: Answer) -> Result<Vec<u8>, SubnetError> {
    if let Answer::Record(record) = answer { Ok(record) } else { Err(SubnetError::System(Errno::PROTO.raw_os_error())) }
}

impl Resources {
    /// Registers everything with a new agent. If one call fails, the rest are still made.
    pub fn restore(&self, requests: &Requests) {
        let node = self.node.iter().map(|(name, lid)| (Call::Attach(name.clone(), Some(*lid)), None));
        let ports = self.ports.iter().map(|(&port, socket)| (Call::Open(port), Some(socket.as_fd())));
        let agents =
            self.agents.iter().map(|(&(port, agent), &registration)| Call::Register { port, agent, registration });
        let joins = self.joins.iter().map(|&(group, state, qkey)| Call::Join { group, state, qkey });
        for (call, file) in node.chain(ports).chain(agents.chain(joins).map(|call| (call, None))) {
            let _ = ask(requests, call, file);
        }
    }
}

impl Client {
    /// Puts this process on a node, and returns the node's LID.
    pub fn attach(&self, name: &NodeName) -> Result<u16, SubnetError> {
        let (mut backoff, mut session) = (Backoff::default(), self.session());
        loop {
            if let Answer::Lid(lid) = ask(&session.requests, Call::Attach(name.clone(), None), None)? {
                session.resources.node = Some((name.clone(), lid));
                return Ok(lid);
            }
            backoff.wait();
        }
    }

    /// The SA's PathRecord to the node where this address is bound, or to our own if it is bound nowhere.
    pub fn path_to(&self, space: PortSpace, address: SocketAddr) -> Result<Vec<u8>, SubnetError> {
        record(ask(&self.session().requests, Call::Path(space, address), None)?)
    }

    pub fn path_to_gid(&self, gid: Gid) -> Result<Vec<u8>, SubnetError> {
        record(ask(&self.session().requests, Call::PathToGid(gid), None)?)
    }

    /// Joins or creates a group, and returns the SA's MCMemberRecord.
    pub fn join_group(&self, group: Gid, state: u8, qkey: u32) -> Result<Vec<u8>, SubnetError> {
        let mut session = self.session();
        let joined = record(ask(&session.requests, Call::Join { group, state, qkey }, None)?)?;
        session.resources.joins.push((group, state, qkey));
        Ok(joined)
    }

    pub fn leave_group(&self, group: Gid, state: u8) {
        let mut session = self.session();
        if let Some(index) = session.resources.joins.iter().position(|join| (join.0, join.1) == (group, state)) {
            session.resources.joins.swap_remove(index);
            // If the agent has ended, the membership has gone with it.
            let _ = ask(&session.requests, Call::Leave { group, state }, None);
        }
    }
}

/// An open port for MADs. Its descriptor is readable while a message waits.
pub struct MadPort {
    client: Arc<Client>,
    number: u32,
    socket: Descriptor,
    receiving: Mutex<()>,
}

impl MadPort {
    pub fn open(client: Arc<Client>) -> Result<Self, SubnetError> {
        let ((socket, theirs), mut session) = (socket::pair()?, client.session());
        session.resources.last_port += 1;
        let number = session.resources.last_port;
        ask(&session.requests, Call::Open(number), Some(theirs.as_fd()))?;
        session.resources.ports.insert(number, theirs.into());
        drop(session);
        Ok(Self { client, number, socket: socket.into(), receiving: Mutex::default() })
    }

    /// Returns the agent's number.
    pub fn register(&self, registration: Registration) -> Result<u32, SubnetError> {
        let (port, mut session) = (self.number, self.client.session());
        let agent = (0..MAX_AGENTS).find(|&agent| !session.resources.agents.contains_key(&(port, agent)));
        let agent = agent.ok_or(SubnetError::TooManyAgents)?;
        ask(&session.requests, Call::Register { port, agent, registration }, None)?;
        session.resources.agents.insert((port, agent), registration);
        Ok(agent)
    }

    pub fn unregister(&self, agent: u32) -> Result<(), SubnetError> {
        let (port, mut session) = (self.number, self.client.session());
        session.resources.agents.remove(&(port, agent)).ok_or(SubnetError::NoAgent(agent))?;
        ask(&session.requests, Call::Unregister { port, agent }, None).map(drop)
    }

    pub fn send(&self, envelope: Envelope, mad: &[u8]) -> Result<(), SubnetError> {
        if mad.len() > MAX_MESSAGE {
            return Err(SubnetError::Length(mad.len()));
        }
        let (body, file) = Body::pack(mad)?;
        let call = Call::Send { port: self.number, envelope, body };
        ask(&self.client.session().requests, call, file.as_ref().map(AsFd::as_fd)).map(drop)
    }

    /// The next message, if there is one. A message longer than `room` is returned but stays in the queue.
    pub fn receive(&self, room: usize) -> Result<Option<(Envelope, Vec<u8>)>, SubnetError> {
        let _alone = self.receiving.lock().unwrap_or_else(PoisonError::into_inner);
        let ((envelope, body), mut files): ((Envelope, Body), _) =
            match socket::receive_with(&self.socket, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                peeked => peeked?,
            };
        let mad = body.unpack(files.pop())?;
        if mad.len() <= room {
            socket::receive_with::<(Envelope, Body)>(&self.socket, RecvFlags::DONTWAIT)?;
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
