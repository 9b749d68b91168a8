//! The back end for RoCE and InfiniBand. The agent holds the ports and runs the protocol, and a new agent is told what this
//! process holds.

use std::net::{IpAddr, SocketAddr};

use agent::cm::{Call, CmClient, CmNotice, Event, Handle, PortError};
use rustix::io::Errno;
use verbs::Transport;
use wire::cm::{CmEventType, CmTransport, RejectReason, SidrStatus, reject_text};
use wire::{Code, Qpn};

use super::backend::Backend;
use super::entry::{Phase, PortOwner};
use super::manager::Manager;
use super::ports::Local;
use super::table::Table;
use super::{Detail, Error, Id, Result};
use crate::report::{note, report};

/// The status of UNREACHABLE for a handshake that was lost with the agent.
const AGENT_ENDED: i32 = -Errno::CONNRESET.raw_os_error();

impl Manager {
    pub fn handle(&self, handle: Handle, notice: CmNotice) {
        let is_answer = matches!(notice, CmNotice::Answer(_));
        self.with(|table| table.handle(handle, notice));
        if is_answer {
            self.answered.notify_all();
        }
    }

    /// Ports and established connections live on. A handshake fails, and a connection that was closing has closed.
    pub fn move_to(&self, agent: CmClient) {
        self.with(|table| {
            table.agent = agent;
            table.overdue.clear();
            for (handle, backend) in Vec::from_iter(table.entries.iter().map(|(&handle, it)| (handle, it.backend()))) {
                backend.restore(table, handle);
            }
            table.agent.call(Handle::default(), Call::Restored);
            for (&handle, query) in &mut table.queries {
                query.answer = None;
                table.agent.call(handle, query.call.clone());
            }
        });
    }
}

impl Id {
    pub(super) fn bind_with_agent(&self, address: SocketAddr) -> Result<()> {
        let binding = self.with_entry(|entry| entry.phase.require(&[Phase::Idle]).map(|()| entry.binding(address)))?;
        let record = |table: &mut Table, port| {
            if let Ok(entry) = table.entry(self.handle) {
                entry.hold(address, port, PortOwner::Agent);
            }
        };
        self.manager.ask(self.handle, Call::Bind(binding), record)?.map_err(|error| refusal(error, address))
    }

    /// Returns whether it got an ephemeral port without the agent.
    pub(super) fn lease(&self, source: SocketAddr) -> Result<bool> {
        self.check_local(source)?;
        self.with(|table| {
            let space = table.entry(self.handle)?.space;
            let Some(port) = table.agent.lease(space) else { return Ok(false) };
            table.entry(self.handle)?.hold(source, port, PortOwner::Lease);
            Ok(true)
        })
    }

    pub(super) fn listen_with_agent(&self, address: SocketAddr) -> Result<()> {
        let (settings, ip) = (&self.manager.process.settings, address.ip().to_canonical());
        if settings.always_wire || !ip.is_loopback() || settings.address == Some(ip) {
            self.manager.open_wire_for(self.handle, address);
        }
        let call = self.with_entry(|entry| Ok(Call::Listen(entry.service())))?;
        self.manager.ask(self.handle, call, |_, _| ())?.map_err(|error| refusal(error, address))
    }
}

fn refusal(error: PortError, address: SocketAddr) -> Error {
    match error {
        PortError::InUse => Error::InUse(address),
        PortError::WildcardInUse => Error::WildcardInUse(address),
        PortError::NoneFree => Error::NoPortFree,
    }
}

pub(super) fn open_way_to(local: &Local, to: IpAddr) -> Result<()> {
    let process = local.process();
    if to.is_multicast() || process.stays_here(to.into()) || process.settings.fabric.spans_hosts() {
        return Ok(());
    }
    local.links.open_roce().map(drop).map_err(|error| Error::NoWire(to, error))
}

pub(super) fn rejection(transport: Transport, reason: RejectReason) -> Event {
    let private = Vec::new();
    match transport {
        Transport::Ud => {
            Event::LookupReply { status: SidrStatus::Rejected as u8, qpn: Qpn::default(), qkey: 0, private }
        }
        _ => Event::Rejected { reason: reason as u16, private },
    }
}

impl Table {
    pub(super) fn call_agent(&mut self, handle: Handle, call: Call) {
        if !self.agent.call(handle, call) {
            report("agent", agent::NO_ANSWER);
        }
    }

    fn handle(&mut self, handle: Handle, notice: CmNotice) -> Option<()> {
        match notice {
            CmNotice::Answer(answer) => match self.overdue.iter().position(|&known| known == handle) {
                Some(index) => _ = self.overdue.swap_remove(index),
                None => self.queries.get_mut(&handle)?.answer = Some(answer),
            },
            CmNotice::Request { listener, connect_request } => {
                self.admit(Backend::Agent, handle, listener, *connect_request)?
            }
            CmNotice::Event(event, record) => {
                let entry = self.entries.get_mut(&handle)?;
                entry.record = record.or(entry.record);
                self.apply(handle, event)?
            }
        }
        Some(())
    }

    pub(super) fn restore(&mut self, handle: Handle) -> Option<()> {
        let entry = self.entries.get_mut(&handle)?;
        match (entry.port_owner, entry.source) {
            (PortOwner::Lease, Some(source)) => self.agent.renew(entry.space, source.port()),
            (PortOwner::Agent, Some(source)) => {
                let service = (entry.phase == Phase::Listening).then(|| entry.service());
                self.agent.call(handle, Call::RestorePort(entry.binding(source), service));
            }
            _ => {}
        }
        match (entry.phase, entry.record) {
            (Phase::Established, Some(record)) => {
                let is_local = entry.node_gid.is_some() || self.process.is_local(record.peer);
                self.call_agent(handle, Call::RestoreConnection { record, is_local });
            }
            (Phase::Connecting | Phase::Replied | Phase::Requested | Phase::Accepted, _) => {
                self.move_on(handle, Phase::Closed, CmEventType::Unreachable, AGENT_ENDED, Detail::None);
            }
            (Phase::Disconnecting, _) => self.close(handle),
            (Phase::Timewait, _) => _ = self.apply(handle, Event::TimewaitExit),
            _ => {}
        }
        Some(())
    }
}

impl super::Event {
    /// Writes the line for REJECTED or UNREACHABLE.
    pub(super) fn explain_failure(&self) {
        let peer = self.id.route().ok().and_then(|route| route.destination);
        let cluster = self.id.manager.process.cluster.as_ref();
        let cut = cluster.zip(peer).and_then(|(cluster, peer)| cluster.cut_with(cluster.host_with_address(peer.ip())));
        let (peer, cut) = (peer.map(|peer| peer.to_string()), cut.map_or(String::new(), |cut| format!(": {cut}")));
        let is_rejection = self.kind == CmEventType::Rejected;
        let why = if is_rejection { describe_reject(self.status) } else { describe_unreachable(self.status) + &cut };
        let (topic, line) = (self.kind.name(), format!("{}: {why}", peer.unwrap_or_default()));
        if self.may_settle_crossing() { note(topic, line) } else { report(topic, line) }
    }

    /// Peers that all listen may connect to each other at once. One then rejects, and says why in the private data.
    fn may_settle_crossing(&self) -> bool {
        let is_explained = matches!(&self.detail, Detail::Connection(it) if it.private.iter().any(|&byte| byte != 0));
        let listens_too = |table: &mut Table| {
            let destination = table.entry(self.id.handle)?.destination;
            let own_port = destination.filter(|to| table.process.is_local(to.ip().into())).map(|to| to.port());
            Ok(table
                .entries
                .values()
                .any(|it| it.phase == Phase::Listening && it.source.map(|at| at.port()) != own_port))
        };
        is_explained && self.id.with(listens_too).unwrap_or(false)
    }
}

fn describe_reject(status: i32) -> String {
    let text = reject_text(CmTransport::InfiniBand, status).to_string_lossy();
    let meaning = RejectReason::from_number(status as u32).map_or("", Code::meaning);
    format!("status {status} is a reject reason, not an errno: {text}. {meaning}")
}

fn describe_unreachable(status: i32) -> String {
    match u32::try_from(status).ok().and_then(SidrStatus::from_number) {
        Some(known) => format!("status {status}: {}. {}", known.label().to_string_lossy(), known.meaning()),
        None if status == AGENT_ENDED => "the agent ended during the handshake: connect again".to_owned(),
        None if status < 0 => "the peer's connection manager did not answer".to_owned(),
        None => format!("the datagram service refused with the unknown status {status}"),
    }
}
