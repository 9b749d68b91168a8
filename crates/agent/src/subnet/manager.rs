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

use super::exchange::Exchange;
use super::mailbox::Mailbox;
use super::{Answer, Call, Refusal};
use crate::Board;

struct Resident {
    lid: u16,
    /// Groups and join states, once for each join.
    joins: Vec<(Gid, u8)>,
}

pub(crate) struct Manager {
    exchange: Exchange,
    residents: HashMap<usize, Resident>,
}

impl Manager {
    pub fn new(board: Arc<Segment<Board>>) -> Self {
        Self { exchange: Exchange::new(board), residents: HashMap::new() }
    }

    /// `holder` finds the process that has bound an address.
    pub fn handle_call(
        &mut self,
        now: Instant,
        process: usize,
        (call, file): (Call, Option<OwnedFd>),
        holder: impl Fn(PortSpace, SocketAddr) -> Option<usize>,
    ) -> Result<Answer, Refusal> {
        let (exchange, lid) = (&mut self.exchange, self.residents.get(&process).map(|resident| resident.lid));
        let lid = lid.ok_or(Refusal::NotAttached);
        match call {
            Call::Attach(name, had) => {
                let lid = exchange.topology.attach(name, had)?;
                exchange.board.traffic.place(process, exchange.topology.station(lid));
                self.residents.insert(process, Resident { lid, joins: Vec::new() });
                return Ok(Answer::Lid(lid));
            }
            Call::Open(port) => exchange.open((process, port), Mailbox::new(lid.and(file.ok_or(Refusal::NoPort))?)?),
            Call::Close(port) => exchange.close(|other| other == (process, port)),
            Call::Register { port, agent, registration } => {
                exchange.register((process, port), agent, lid?, registration)?
            }
            Call::Unregister { port, agent } => exchange.unregister((process, port), agent),
            Call::Send { port, envelope, body } => exchange.send(now, (process, port), envelope, body.unpack(file)?)?,
            Call::Path(space, address) => {
                let far = holder(space, address).and_then(|holder| self.residents.get(&holder));
                let [from, to] = [lid?, far.map_or(lid?, |far| far.lid)].map(|lid| exchange.topology.gid(lid));
                let asked = [(path::SGID, from), (path::DGID, to), (path::REVERSIBLE, 1), (path::PATHS, 1)];
                return self.ask(now, lid?, method::GET, Record::PATH, &asked);
            }
            Call::Join { group, state, qkey } => {
                use member::*;
                let parameters =
                    [(QKEY, qkey.into()), (PKEY, DEFAULT_PKEY.into()), (SL, 0), (FLOW_LABEL, 0), (TRAFFIC_CLASS, 0)];
                let asked = [&self.membership(lid?, group, state)[..], &parameters].concat();
                let answer = self.ask(now, lid?, method::SET, Record::MEMBER, &asked)?;
                self.residents.entry(process).and_modify(|resident| resident.joins.push((group, state)));
                return Ok(answer);
            }
            Call::Leave { group, state } => {
                let joins = &mut self.residents.get_mut(&process).ok_or(Refusal::NotAttached)?.joins;
                if let Some(index) = joins.iter().position(|&join| join == (group, state)) {
                    joins.swap_remove(index);
                    self.release(now, lid?, (group, state));
                }
            }
        }
        Ok(Answer::Done)
    }

    /// The process's node stays.
    pub fn handle_leave(&mut self, now: Instant, process: usize) {
        if let Some(Resident { lid, joins }) = self.residents.remove(&process) {
            self.exchange.close(|(owner, _)| owner == process);
            joins.into_iter().for_each(|join| self.release(now, lid, join));
        }
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        self.exchange.poll_timeout(now)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.exchange.handle_timeout(now);
    }

    fn membership(&self, lid: u16, group: Gid, state: u8) -> [(Field, u128); 3] {
        let port = self.exchange.topology.gid(lid);
        [(member::MGID, u128::from_be_bytes(group.0)), (member::PORT_GID, port), (member::JOIN_STATE, state.into())]
    }

    /// A node leaves a group when the last of its processes does.
    fn release(&mut self, now: Instant, lid: u16, join: (Gid, u8)) {
        if !self.residents.values().any(|resident| resident.lid == lid && resident.joins.contains(&join)) {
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
    ) -> Result<Answer, Refusal> {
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
        let answer = self.exchange.administrator.answer(now, &self.exchange.topology, from, header, &request);
        match MadHeader::of(&answer).and_then(|header| SaStatus::from_word(header.status.get())) {
            Some(SaStatus::Success) => Ok(Answer::Record(answer[sa::DATA..][..kind.bytes()].to_vec())),
            status => Err(Refusal::Administration(status.unwrap_or(SaStatus::RequestInvalid))),
        }
    }
}
