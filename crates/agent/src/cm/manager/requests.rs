//! Takes each incoming request to its listener, and limits how many can wait on the way.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use proto::cm::{Request, State};
use wire::Gid;
use wire::cm::{CommId, IpHeader, RejectReason, Req};

use super::Manager;
use crate::cm::{CmNotice, ConnectRequest, Family, Handle, Handshake, Owner, Service};

/// How long a request waits for somebody to listen. Programs such as perftest tell their peer to connect just before they
/// listen, and count on a network being slower than that.
const LISTENER_GRACE: Duration = Duration::from_millis(100);
const MAX_AWAITING_LISTENER: usize = 1024;
/// For each process. One that runs refuses what its listeners cannot hold, but one that is stopped answers nothing.
const MAX_UNANSWERED: usize = 32_768;

/// A request that has no listener yet.
pub(super) struct PendingRequest {
    id: CommId,
    connect_request: ConnectRequest,
    arrived_at: Option<Gid>,
    pub deadline: Instant,
}

impl Manager {
    pub(super) fn handle_request(&mut self, now: Instant, id: CommId, request: Request) {
        match parse_request(request) {
            Some(connect_request) => self.dispatch_request(
                now,
                PendingRequest { id, connect_request, arrived_at: self.arrived_at, deadline: now + LISTENER_GRACE },
            ),
            None => self.refuse(now, id, RejectReason::InvalidServiceId),
        }
    }

    /// Gives a request to its listener, keeps it until its deadline, or refuses it.
    fn dispatch_request(&mut self, now: Instant, request: PendingRequest) {
        let PendingRequest { id, ref connect_request, arrived_at, deadline } = request;
        let service = if connect_request.handshake.is_some() { Service::Connections } else { Service::Datagrams };
        let (port, to) = (connect_request.destination.port(), connect_request.destination.ip());
        let may_receive = |&((number, _), _): &(Owner, Family)| {
            arrived_at.is_none_or(|local| local == to.into() && self.on_wire.contains(&number))
        };
        match self.ports.listener((connect_request.space, port), to, service).filter(may_receive) {
            Some(((number, _), _)) if self.unanswered.get(&number).is_some_and(|them| them.len() >= MAX_UNANSWERED) => {
                self.refuse(now, id, RejectReason::NoResources)
            }
            Some(((number, listener), family)) => {
                let Some(connect_request) = as_heard_by(family, request.connect_request) else {
                    return self.refuse(now, id, RejectReason::InvalidServiceId);
                };
                let owner = (number, Handle(self.epoch | u64::from(id.0)));
                self.adopt(owner, id);
                self.unanswered.entry(number).or_default().insert(owner.1);
                self.events
                    .push_back((owner, CmNotice::Request { listener, connect_request: Box::new(connect_request) }));
            }
            None if now < deadline && self.awaiting_listener.len() < MAX_AWAITING_LISTENER => {
                self.awaiting_listener.push_back(request)
            }
            None => self.refuse(now, id, RejectReason::InvalidServiceId),
        }
    }

    pub(super) fn dispatch_pending(&mut self, now: Instant) {
        for request in std::mem::take(&mut self.awaiting_listener) {
            match self.cm.state(request.id) {
                Some(State::ReqReceived | State::SidrReceived) => self.dispatch_request(now, request),
                _ => self.cm.release(now, request.id),
            }
        }
    }

    fn refuse(&mut self, now: Instant, id: CommId, reason: RejectReason) {
        let _ = self.cm.reject(now, id, reason, &[]);
        self.cm.release(now, id);
    }
}

/// Nothing in a request says its family, so the listener's decides. `None` if that needs an IP header and there is none.
fn as_heard_by(family: Family, mut request: ConnectRequest) -> Option<ConnectRequest> {
    if family == Family::Ip {
        // Only the port is taken from the header. Its addresses could name a listener on loopback.
        let (header, private) = IpHeader::decode(&request.private)?;
        request.source.set_port(header.source.port());
        request.private = private.into();
    }
    Some(ConnectRequest { family, ..request })
}

/// The request by its GIDs, with all its private data. `None` if its service is not the RDMA CM's.
fn parse_request(request: Request) -> Option<ConnectRequest> {
    let (service, handshake, from, to, private) = match request {
        Request::Connection(Req { service, transport, endpoint, path, retry_count, private, .. }) => {
            let handshake = Handshake { transport, endpoint, path, retry_count };
            (service, Some(handshake), path.source, path.destination, private.0.into())
        }
        Request::Lookup { source, destination, service, private } => {
            (service, None, source, destination, private.0.into())
        }
    };
    let (space, port) = service.port()?;
    let (source, destination) = (SocketAddr::new(from.ip(), 0), SocketAddr::new(to.ip(), port));
    Some(ConnectRequest { family: Family::Ib, space, source, destination, handshake, private })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proto::cm::{Event, Transmit};
    use sys::Segment;
    use wire::Qpn;
    use wire::cm::{PortSpace, SidrStatus};

    use super::*;
    use crate::cm::{Binding, Call};

    const OWNER: Owner = (1, Handle(1));

    fn host() -> Manager {
        let mut manager = Manager::new(Arc::new(Segment::create("board").unwrap().0));
        manager.recovery = None;
        manager
    }

    fn carry(now: Instant, from: &mut Manager, to: &mut Manager) {
        let Transmit { source, destination, mad } = from.poll_outbound().unwrap();
        to.handle_inbound(now, source, destination, &mad).unwrap();
    }

    /// Two hosts, of which the second has a request that nobody listens for.
    fn asking(now: Instant) -> (Manager, Manager, ConnectRequest) {
        let (source, destination) = ("192.0.2.1:5".parse().unwrap(), "192.0.2.2:6".parse().unwrap());
        let connect_request = ConnectRequest {
            family: Family::Ip,
            space: PortSpace::Udp,
            source,
            destination,
            handshake: None,
            private: vec![7; 180],
        };
        let (mut client, mut server) = (host(), host());
        client.handle_call(
            now,
            OWNER,
            Call::Connect { connect_request: Box::new(connect_request.clone()), is_local: false },
        );
        carry(now, &mut client, &mut server);
        (client, server, connect_request)
    }

    fn listen(now: Instant, server: &mut Manager, connect_request: &ConnectRequest) {
        let binding = Binding {
            family: Family::Ip,
            space: connect_request.space,
            address: connect_request.destination,
            reuse: false,
            ipv6_only: false,
        };
        server.handle_call(now, OWNER, Call::Bind(binding));
        server.admit_other_hosts(OWNER.0);
        server.handle_call(now, OWNER, Call::Listen(Service::Datagrams));
    }

    #[test]
    fn a_request_from_another_host_reaches_a_listener_that_comes_just_after_it() {
        let now = Instant::now();
        let (mut client, mut server, connect_request) = asking(now);
        listen(now, &mut server, &connect_request);
        let (owner, event) = std::iter::from_fn(|| server.poll_event()).last().unwrap();
        assert_eq!(event, CmNotice::Request { listener: OWNER.1, connect_request: Box::new(connect_request) });

        server.handle_call(now, owner, Call::AcceptLookup { qpn: Qpn::new(9), qkey: 3, private: Vec::new() });
        carry(now, &mut server, &mut client);
        assert!(matches!(
            client.poll_event(),
            Some((OWNER, CmNotice::Event(Event::LookupReply { status: 0, qkey: 3, .. }, _)))
        ));
    }

    #[test]
    fn a_request_is_refused_when_its_grace_ends() {
        let now = Instant::now();
        let (mut client, mut server, _) = asking(now);
        assert_eq!(server.poll_timeout(), Some(now + LISTENER_GRACE));
        server.handle_timeout(now + LISTENER_GRACE);
        carry(now + LISTENER_GRACE, &mut server, &mut client);
        assert!(matches!(client.poll_event(), Some((OWNER, CmNotice::Event(Event::LookupReply { status: 1, .. }, _)))));
    }

    #[test]
    fn a_process_that_answers_nothing_is_sent_a_limited_number_of_requests() {
        let now = Instant::now();
        let (mut client, mut server, connect_request) = asking(now);
        listen(now, &mut server, &connect_request);
        let mut handles = (2..).map(Handle);
        let mut ask = |server: &mut Manager| {
            let call = Call::Connect { connect_request: Box::new(connect_request.clone()), is_local: false };
            client.handle_call(now, (1, handles.next().unwrap()), call);
            carry(now, &mut client, server);
            let Transmit { source, destination, mad } = server.poll_outbound()?;
            client.handle_inbound(now, source, destination, &mad).unwrap();
            client.poll_event().map(|(_, notice)| notice)
        };
        assert!((1..MAX_UNANSWERED).all(|_| ask(&mut server).is_none()));
        let refused = SidrStatus::Rejected as u8;
        assert!(
            matches!(ask(&mut server), Some(CmNotice::Event(Event::LookupReply { status, .. }, _)) if status == refused)
        );

        let mut sent = Vec::from_iter(std::iter::from_fn(|| server.poll_event()));
        sent.retain(|(_, notice)| matches!(notice, CmNotice::Request { .. }));
        assert_eq!(sent.len(), MAX_UNANSWERED);
        server.handle_call(now, sent[0].0, Call::Release);
        server.poll_outbound().unwrap();
        assert_eq!(ask(&mut server), None);
        assert!(matches!(server.poll_event(), Some((_, CmNotice::Request { .. }))));
    }
}
