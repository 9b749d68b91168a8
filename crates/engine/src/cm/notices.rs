//! Turns what the agent reports into events, and tells a new agent what this process holds.

use agent::cm::{Call, CmClient, CmEvent, ConnectRequest, Handle, Handshake};
use rustix::io::Errno;
use verbs::Transport;
use verbs::limits::MAX_QP;
use wire::cm::{self, CmEventType, Endpoint, RejectReason};

use super::entry::{Entry, Pending, Phase, PortOwner};
use super::manager::Manager;
use super::route::with_scopes;
use super::table::Table;
use super::{Detail, Parameters};
use crate::report::report;

/// The status of UNREACHABLE for a handshake that was lost with the agent.
pub(super) const AGENT_ENDED: i32 = -Errno::CONNRESET.raw_os_error();

impl Manager {
    pub fn handle(&self, handle: Handle, event: CmEvent) {
        let is_answer = matches!(event, CmEvent::Answer(_));
        self.with(|table| table.handle(handle, event));
        if is_answer {
            self.answered.notify_all();
        }
    }

    /// Ports and established connections live on. A handshake fails, and a connection that was closing has closed.
    pub fn move_to(&self, agent: CmClient) {
        self.with(|table| {
            table.agent = agent;
            table.overdue.clear();
            // On iWARP the agent holds nothing of an id's.
            for handle in
                Vec::from_iter(table.entries.iter().filter(|(_, it)| !it.local.is_iwarp()).map(|(&handle, _)| handle))
            {
                table.restore(handle);
            }
            table.agent.call(Handle::default(), Call::Restored);
            for (&handle, query) in &mut table.queries {
                query.answer = None;
                table.agent.call(handle, query.call.clone());
            }
        });
    }
}

impl Entry {
    /// Takes in the peer's half of the handshake, and returns it as the program is to see it.
    pub(super) fn meet(&mut self, peer: Endpoint, private: Vec<u8>) -> Detail {
        let (responder_resources, initiator_depth) = (peer.initiator_depth, peer.responder_resources);
        self.own.responder_resources = responder_resources.min(self.local.port.limits.responder_resources);
        self.own.initiator_depth = initiator_depth.min(self.local.port.limits.initiator_depth);
        self.peer = Some(peer);
        let Endpoint { flow_control, rnr_retry, srq, qpn, .. } = peer;
        let retry_count = self.retry_count;
        Detail::Connection(Parameters {
            private,
            responder_resources,
            initiator_depth,
            flow_control,
            retry_count,
            rnr_retry,
            srq,
            qpn,
        })
    }
}

impl Table {
    fn handle(&mut self, handle: Handle, event: CmEvent) -> Option<()> {
        use CmEventType as Kind;
        let (entry, event) = match event {
            CmEvent::Answer(_) if self.overdue.contains(&handle) => {
                let index = self.overdue.iter().position(|&known| known == handle)?;
                self.overdue.swap_remove(index);
                return None;
            }
            CmEvent::Answer(answer) => return self.queries.get_mut(&handle).map(|asked| asked.answer = Some(answer)),
            CmEvent::Request { listener, connect_request: asked } => return self.admit(handle, listener, *asked),
            event => (self.entries.get_mut(&handle)?, event),
        };
        let (phase, kind, status, detail) = match event {
            CmEvent::Reply { endpoint, private, record } => {
                entry.record = Some(record);
                entry.aim_at(&self.agent, endpoint.qpn);
                (Phase::Replied, Kind::ConnectResponse, 0, entry.meet(endpoint, private))
            }
            // The program's reject crossed it.
            CmEvent::Established(_) if entry.phase == Phase::Closed => return None,
            CmEvent::Established(record) => {
                entry.record = Some(record);
                let phase = if entry.phase == Phase::Accepted { Phase::Established } else { entry.phase };
                (phase, Kind::Established, 0, Detail::None)
            }
            // It crossed the RTU, and the program has been told that it is connected.
            CmEvent::Rejected { .. } | CmEvent::Unreachable
                if matches!(entry.phase, Phase::Established | Phase::Disconnecting) =>
            {
                self.close(handle);
                return None;
            }
            CmEvent::Rejected { reason, private } => {
                let detail = Detail::Connection(Parameters { private, ..Parameters::default() });
                (Phase::Closed, Kind::Rejected, reason.into(), detail)
            }
            CmEvent::Unreachable => (Phase::Closed, Kind::Unreachable, -Errno::TIMEDOUT.raw_os_error(), Detail::None),
            CmEvent::Disconnected => (Phase::Timewait, Kind::Disconnected, 0, Detail::None),
            CmEvent::DisconnectUnanswered => {
                let peer = entry.destination?;
                report(
                    "rdma_disconnect",
                    format_args!("DISCONNECTED waits for {peer} to call rdma_disconnect or destroy its id"),
                );
                return None;
            }
            CmEvent::DisconnectTimedOut => {
                (Phase::Timewait, Kind::Disconnected, -Errno::TIMEDOUT.raw_os_error(), Detail::None)
            }
            CmEvent::TimewaitExit => (Phase::Closed, Kind::TimewaitExit, 0, Detail::None),
            CmEvent::LookupReply { status, qpn, qkey, private } => {
                let kind = if status == 0 { Kind::Established } else { Kind::Unreachable };
                entry.aim_at(&self.agent, qpn);
                let address = entry.address()?;
                (Phase::Closed, kind, status.into(), Detail::Datagram { private, address, qpn, qkey })
            }
            CmEvent::Answer(_) | CmEvent::Request { .. } => return None,
        };
        entry.is_aborted |= entry.phase == Phase::Replied && phase == Phase::Closed;
        let is_to_answer = entry.answers_disconnects && entry.phase == Phase::Established && phase == Phase::Timewait;
        entry.phase = phase;
        if is_to_answer {
            self.call(handle, Call::Disconnect);
        }
        self.raise(handle, kind, status, detail);
        Some(())
    }

    /// For a connection that the agent will say no more about.
    fn close(&mut self, handle: Handle) {
        self.handle(handle, CmEvent::Disconnected);
        self.handle(handle, CmEvent::TimewaitExit);
    }

    pub(super) fn admit(&mut self, handle: Handle, listener: Handle, asked: ConnectRequest) -> Option<()> {
        let (parent, is_iwarp) = (self.entries.get(&listener), self.has_socket(handle));
        let local = parent.map(|parent| match parent.source_ip().or(parent.node_gid) {
            Some(_) => parent.local.clone(),
            None => parent.ports.with_address(asked.destination.ip(), Some(is_iwarp)).clone(),
        });
        let refusal = match parent.and_then(|parent| parent.backlog.as_ref()).zip(local.as_ref()) {
            None => Some(RejectReason::InvalidServiceId),
            Some((_, local)) if local.is_down() => Some(RejectReason::Timeout),
            Some((backlog, _)) if backlog.waiting.len() >= MAX_QP => Some(RejectReason::NoResources),
            Some((_, local)) => asked
                .handshake
                .filter(|asked| !is_iwarp && asked.path.mtu > local.port.mtu())
                .map(|_| RejectReason::InvalidMtu),
        };
        if let Some(reason) = refusal.or_else(|| self.injected_reject()) {
            self.call(handle, Call::Reject { reason, private: Vec::new() });
            self.call(handle, Call::Release);
            return None;
        }
        let parent = self.entries.get_mut(&listener)?;
        let mut entry = Entry::new(&parent.ports, parent.channel.clone(), asked.space, Transport::Ud);
        entry.use_port(local?);
        (entry.family, entry.node_gid) = (parent.family, parent.node_gid);
        (entry.source, entry.destination) = with_scopes(&entry.local.port, asked.destination, asked.source);
        (entry.phase, entry.has_connection, entry.traffic_class) = (Phase::Requested, true, parent.traffic_class);
        (entry.listener, entry.withheld) = (Some(listener), Some(Vec::new()));
        let detail = match asked.handshake {
            Some(Handshake { transport, endpoint, path, retry_count }) => {
                entry.transport = match transport {
                    cm::Transport::Rc => Transport::Rc,
                    cm::Transport::Uc => Transport::Uc,
                    cm::Transport::Xrc => Transport::XrcReceive,
                };
                (entry.mtu, entry.flow_label, entry.traffic_class) = (path.mtu, path.flow_label, path.traffic_class);
                (entry.ack_timeout, entry.retry_count) = (path.ack_timeout, retry_count);
                entry.aim_at(&self.agent, endpoint.qpn);
                entry.meet(endpoint, asked.private)
            }
            None => {
                let (address, qpn, qkey) = Default::default();
                Detail::Datagram { private: asked.private, address, qpn, qkey }
            }
        };
        let (event, backlog) =
            (Pending { handle, kind: CmEventType::ConnectRequest, status: 0, detail }, parent.backlog.as_mut()?);
        match backlog.room.checked_sub(1) {
            Some(room) => {
                backlog.room = room;
                self.enqueue(listener, event);
            }
            None => backlog.waiting.push_back(event),
        }
        self.entries.insert(handle, entry);
        Some(())
    }

    /// The program has taken a request. Its place goes to the next whose sender has not given up.
    pub(super) fn advance_backlog(&mut self, listener: Handle) {
        while let Some(backlog) = self.entries.get_mut(&listener).and_then(|entry| entry.backlog.as_mut()) {
            let Some(next) = backlog.waiting.pop_front() else { return backlog.room += 1 };
            if self.entries.get(&next.handle).is_some_and(|entry| entry.phase == Phase::Requested) {
                return self.enqueue(listener, next);
            }
            self.forget(next.handle);
        }
    }

    /// Lets an incoming id's events flow, on the channel that its listener has by now.
    pub(super) fn hand_over(&mut self, handle: Handle) {
        let listener = self.entries.get(&handle).and_then(|entry| self.entries.get(&entry.listener?));
        let channel = listener.map(|listener| listener.channel.clone());
        let Some(entry) = self.entries.get_mut(&handle) else { return };
        if let Some(channel) = channel {
            entry.channel = channel;
        }
        for event in entry.withheld.take().unwrap_or_default() {
            self.enqueue(handle, event);
        }
    }

    fn restore(&mut self, handle: Handle) -> Option<()> {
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
                self.call(handle, Call::RestoreConnection { record, is_local });
            }
            (Phase::Connecting | Phase::Replied | Phase::Requested | Phase::Accepted, _) => {
                (entry.is_aborted, entry.phase) = (entry.phase == Phase::Replied, Phase::Closed);
                self.raise(handle, CmEventType::Unreachable, AGENT_ENDED, Detail::None);
            }
            (Phase::Disconnecting, _) => self.close(handle),
            (Phase::Timewait, _) => _ = self.handle(handle, CmEvent::TimewaitExit),
            _ => {}
        }
        Some(())
    }
}
