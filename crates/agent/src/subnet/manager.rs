//! Serves the calls of processes on the subnet, and asks the SA on their behalf as a kernel would.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use sys::Segment;
use wire::Gid;
use wire::cm::PortSpace;
use wire::mad::attributes::DEFAULT_PKEY;
use wire::mad::records::{Record, member, path};
use wire::mad::{Field, MAD_BYTES, MadHeader, SaStatus, class, method, sa};

use super::mad_router::MadRouter;
use super::mailbox::Mailbox;
use super::{Answer, Call, NodeName, SubnetError};
use crate::FabricState;

struct Process {
    lid: u16,
    /// Groups and join states, once for each join.
    joins: Vec<(Gid, u8)>,
}

pub(crate) struct Manager {
    mad_router: MadRouter,
    processes: HashMap<usize, Process>,
}

impl Manager {
    /// The subnet starts with these adapters, which get their LIDs in order.
    pub fn new(fabric_state: Arc<Segment<FabricState>>, nodes: &[NodeName]) -> Self {
        let mut mad_router = MadRouter::new(fabric_state);
        nodes.iter().for_each(|name| _ = mad_router.topology.attach(name.clone(), None));
        Self { mad_router, processes: HashMap::new() }
    }

    /// `holder` finds the process that has bound an address.
    pub fn handle_call(
        &mut self,
        now: Instant,
        process: usize,
        (call, file): (Call, Option<OwnedFd>),
        holder: impl Fn(PortSpace, SocketAddr) -> Option<usize>,
    ) -> Result<Answer, SubnetError> {
        let (mad_router, lid) = (&mut self.mad_router, self.processes.get(&process).map(|process| process.lid));
        let lid = lid.ok_or(SubnetError::NotAttached);
        match call {
            Call::Attach(name, had) => {
                let lid = mad_router.topology.attach(name, had)?;
                mad_router.fabric_state.traffic.set_address(process, mad_router.topology.port_address(lid));
                self.processes.insert(process, Process { lid, joins: Vec::new() });
                return Ok(Answer::Lid(lid));
            }
            Call::Open(port) => {
                mad_router.open((process, port), Mailbox::new(lid.and(file.ok_or(SubnetError::NoPort))?)?)
            }
            Call::Close(port) => mad_router.close(|other| other == (process, port)),
            Call::Register { port, agent, registration } => {
                mad_router.register((process, port), agent, lid?, registration)?
            }
            Call::Unregister { port, agent } => mad_router.unregister((process, port), agent),
            Call::Send { port, envelope, body } => {
                mad_router.send(now, (process, port), envelope, body.unpack(file)?)?
            }
            Call::Path(space, address) => {
                let far = holder(space, address).and_then(|holder| self.processes.get(&holder));
                let to = mad_router.topology.gid(far.map_or(lid?, |far| far.lid));
                return self.path(now, lid?, to);
            }
            Call::PathToGid(to) => return self.path(now, lid?, u128::from_be_bytes(to.0)),
            Call::Join { group, state, qkey } => {
                use member::*;
                let parameters =
                    [(QKEY, qkey.into()), (PKEY, DEFAULT_PKEY.into()), (SL, 0), (FLOW_LABEL, 0), (TRAFFIC_CLASS, 0)];
                let asked = [&self.membership(lid?, group, state)[..], &parameters].concat();
                let answer = self.ask(now, lid?, method::SET, Record::MEMBER, &asked)?;
                self.processes.entry(process).and_modify(|process| process.joins.push((group, state)));
                return Ok(answer);
            }
            Call::Leave { group, state } => {
                let joins = &mut self.processes.get_mut(&process).ok_or(SubnetError::NotAttached)?.joins;
                if let Some(index) = joins.iter().position(|&join| join == (group, state)) {
                    joins.swap_remove(index);
                    self.release(now, lid?, (group, state));
                }
            }
        }
        Ok(Answer::Done)
    }

    /// Releases what a process held. Its node stays in the subnet.
    pub fn handle_leave(&mut self, now: Instant, process: usize) {
        if let Some(Process { lid, joins }) = self.processes.remove(&process) {
            self.mad_router.close(|(owner, _)| owner == process);
            joins.into_iter().for_each(|join| self.release(now, lid, join));
        }
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        self.mad_router.poll_timeout(now)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.mad_router.handle_timeout(now);
    }

    fn path(&mut self, now: Instant, lid: u16, to: u128) -> Result<Answer, SubnetError> {
        let from = self.mad_router.topology.gid(lid);
        let asked = [(path::SGID, from), (path::DGID, to), (path::REVERSIBLE, 1), (path::PATHS, 1)];
        self.ask(now, lid, method::GET, Record::PATH, &asked)
    }

    fn membership(&self, lid: u16, group: Gid, state: u8) -> [(Field, u128); 3] {
        let port = self.mad_router.topology.gid(lid);
        [(member::MGID, u128::from_be_bytes(group.0)), (member::PORT_GID, port), (member::JOIN_STATE, state.into())]
    }

    /// A node leaves a group when the last of its processes does.
    fn release(&mut self, now: Instant, lid: u16, join: (Gid, u8)) {
        if !self.processes.values().any(|process| process.lid == lid && process.joins.contains(&join)) {
            // A program may have deleted the record itself.
            let _ = self.ask(now, lid, method::DELETE, Record::MEMBER, &self.membership(lid, join.0, join.1));
        }
    }

    fn ask(
        &mut self,
        now: Instant,
        from: u16,
        method: u8,
        kind: Record,
        asked: &[(Field, u128)],
    ) -> Result<Answer, SubnetError> {
        let (class, class_version, attribute) = (class::ADMINISTRATION, sa::VERSION, kind.id.into());
        let header = MadHeader {
            base_version: MadHeader::BASE_VERSION,
            class,
            class_version,
            method,
            attribute,
            ..MadHeader::default()
        };
        let mut request = [0; MAD_BYTES];
        header.write(&mut request);
        sa::COMPONENT_MASK.set(&mut request, asked.iter().fold(0, |mask, (field, _)| mask | field.mask));
        asked.iter().for_each(|&(field, value)| field.set(&mut request[sa::DATA..], value));
        let answer = self.mad_router.administrator.answer(now, &self.mad_router.topology, from, header, &request);
        match MadHeader::of(&answer).and_then(|header| SaStatus::from_word(header.status.get())) {
            Some(SaStatus::Success) => Ok(Answer::Record(answer[sa::DATA..][..kind.bytes()].to_vec())),
            status => Err(SubnetError::Administration(status.unwrap_or(SaStatus::RequestInvalid))),
        }
    }
}
