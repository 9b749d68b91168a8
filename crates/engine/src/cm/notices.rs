//! Turns what a back end reports into the program's events, and gives each request an id.

use agent::cm::{Call, ConnectRequest, Event, Handle, Handshake};
use rustix::io::Errno;
use verbs::Transport;
use wire::cm::{self, CmEventType, Endpoint, RejectReason};

use super::backend::Backend;
use super::entry::{Entry, Pending, Phase, Reply};
use super::route::with_scopes;
use super::table::Table;
use super::{Detail, Parameters, iwarp};
use crate::report::report;

impl Entry {
    /// Takes in the peer's half of the handshake, and returns it as the program is to see it.
    fn meet(&mut self, peer: Endpoint, retry_count: u8, private: Vec<u8>) -> Detail {
        let (responder_resources, initiator_depth) = (peer.initiator_depth, peer.responder_resources);
        self.own.responder_resources = responder_resources.min(self.local.port.limits.responder_resources);
        self.own.initiator_depth = initiator_depth.min(self.local.port.limits.initiator_depth);
        self.peer = Some(peer);
        let Endpoint { flow_control, rnr_retry, srq, qpn, .. } = peer;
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
    pub(super) fn apply(&mut self, handle: Handle, event: Event) -> Option<()> {
        use CmEventType as Kind;
        let entry = self.entries.get_mut(&handle)?;
        let refusal = |private| Detail::Connection(Parameters { private, ..Parameters::default() });
        let (phase, kind, status, detail) = match event {
            // The program has withdrawn its request.
            Event::Reply { .. } if entry.phase == Phase::Closed => return None,
            Event::Reply { endpoint, private } => {
                entry.reply = Reply::Pending;
                entry.aim_at(endpoint.qpn);
                // A reply carries no retry count.
                (Phase::Replied, Kind::ConnectResponse, 0, entry.meet(endpoint, 0, private))
            }
            // The program's reject crossed it.
            Event::Established if entry.phase == Phase::Closed => return None,
            Event::Established => {
                let phase = if entry.phase == Phase::Accepted { Phase::Established } else { entry.phase };
                (phase, Kind::Established, 0, Detail::None)
            }
            // It crossed the RTU, and the program has been told that it is connected.
            Event::Rejected { .. } | Event::Unreachable
                if matches!(entry.phase, Phase::Established | Phase::Disconnecting) =>
            {
                self.close(handle);
                return None;
            }
            Event::Rejected { reason, private } => (Phase::Closed, Kind::Rejected, reason.into(), refusal(private)),
            Event::Failed { errno, private } => {
                (Phase::Closed, iwarp::kind_of_failure(errno), -errno, refusal(private))
            }
            Event::Unreachable => (Phase::Closed, Kind::Unreachable, -Errno::TIMEDOUT.raw_os_error(), Detail::None),
            Event::Disconnected => (Phase::Timewait, Kind::Disconnected, 0, Detail::None),
            Event::DisconnectUnanswered => {
                let peer = entry.destination?;
                report(
                    "rdma_disconnect",
                    format_args!("DISCONNECTED waits for {peer} to call rdma_disconnect or destroy its id"),
                );
                return None;
            }
            Event::DisconnectTimedOut => {
                (Phase::Timewait, Kind::Disconnected, -Errno::TIMEDOUT.raw_os_error(), Detail::None)
            }
            Event::TimewaitExit => (Phase::Closed, Kind::TimewaitExit, 0, Detail::None),
            Event::LookupReply { status, qpn, qkey, private } => {
                let kind = if status == 0 { Kind::Established } else { Kind::Unreachable };
                entry.aim_at(qpn);
                let address = entry.address()?;
                (Phase::Closed, kind, status.into(), Detail::Datagram { private, address, qpn, qkey })
            }
        };
        self.move_on(handle, phase, kind, status, detail)
    }

    pub(super) fn move_on(
        &mut self,
        handle: Handle,
        phase: Phase,
        kind: CmEventType,
        status: i32,
        detail: Detail,
    ) -> Option<()> {
        let entry = self.entries.get_mut(&handle)?;
        match (std::mem::replace(&mut entry.phase, phase), phase) {
            // As on Linux, a request has no events before it is accepted. `accept` fails instead.
            (Phase::Requested, _) => return None,
            (Phase::Replied, Phase::Closed) => entry.reply = Reply::Aborted,
            (Phase::Established, Phase::Timewait) if entry.answers_disconnects => self.call(handle, Call::Disconnect),
            _ => {}
        }
        self.raise(handle, kind, status, detail);
        Some(())
    }

    /// For a connection that the agent will say no more about.
    pub(super) fn close(&mut self, handle: Handle) {
        self.apply(handle, Event::Disconnected);
        self.apply(handle, Event::TimewaitExit);
    }

    /// Gives a request an id and a place in its listener's backlog, or refuses it.
    pub(super) fn admit(
        &mut self,
        backend: Backend,
        handle: Handle,
        listener: Handle,
        asked: ConnectRequest,
    ) -> Option<()> {
        let parent = self.entries.get(&listener);
        let local = parent.map(|parent| match parent.source_ip().or(parent.node_gid) {
            Some(_) => parent.local.clone(),
            None => parent.ports.with_address(asked.destination.ip(), Some(backend)).clone(),
        });
        let refusal = match parent.and_then(|parent| parent.backlog.as_ref()).zip(local.as_ref()) {
            None => Some(RejectReason::InvalidServiceId),
            Some((_, local)) if local.is_down() => Some(RejectReason::Timeout),
            Some((backlog, _)) if backlog.room == 0 && backlog.waiting.len() >= backend.most_waiting() => {
                let (port, count) = (asked.destination.port(), backlog.waiting.len());
                report(
                    "rdma_listen",
                    format_args!("a request for port {port} is refused, as {count} wait beyond the backlog already"),
                );
                Some(RejectReason::NoResources)
            }
            Some((_, local)) => (!backend.has_mtu_for(local, &asked)).then_some(RejectReason::InvalidMtu),
        };
        if let Some(reason) = refusal.or_else(|| self.injected_reject()) {
            backend.call(self, handle, Call::Reject { reason, private: Vec::new() });
            backend.call(self, handle, Call::Release);
            return None;
        }
        let parent = self.entries.get_mut(&listener)?;
        let mut entry = Entry::new(&parent.ports, parent.channel.clone(), asked.space, Transport::Ud);
        entry.use_port(local?);
        (entry.family, entry.node_gid) = (parent.family, parent.node_gid);
        (entry.source, entry.destination) = with_scopes(&entry.local.port, asked.destination, asked.source);
        (entry.phase, entry.has_connection) = (Phase::Requested, true);
        entry.traffic_class = parent.options.traffic_class;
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
                entry.aim_at(endpoint.qpn);
                entry.meet(endpoint, retry_count, asked.private)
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
}
