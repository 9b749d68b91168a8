//! Joins the processes' ids to the port spaces and the protocol's state machine. It does no I/O of its own.
//!
//! After any `handle_*`, drain [`Manager::poll_event`] and [`Manager::poll_outbound`].

mod requests;

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proto::cm::{Cm, Event, Record, State, Transmit};
use sys::Segment;
use wire::Gid;
use wire::cm::{CommId, DecodeError, IpHeader, PrivateData, Req, ServiceId, TooLong};

use self::requests::PendingRequest;
use super::ports::Ports;
use super::recovery::Recovery;
use super::{Call, CmNotice, ConnectRequest, Family, Handle, Handshake, Owner, Service};
use crate::{Fabric, FabricState};

/// The interval between DREQ retries once no process is left. The usual interval would keep the agent, and so the RoCE
/// port, for over a minute.
const EXIT_DREQ_INTERVAL: Duration = Duration::from_millis(200);

pub struct Manager {
    cm: Cm,
    ports: Ports,
    fabric_state: Arc<Segment<FabricState>>,
    /// By process number, then handle.
    ids: HashMap<usize, HashMap<Handle, CommId>>,
    owners: HashMap<CommId, Owner>,
    /// The top half of incoming requests' handles. It is random, so that they differ from an earlier agent's.
    epoch: u64,
    /// The GIDs that processes have declared to be on this host.
    local: HashSet<Gid>,
    on_wire: HashSet<usize>,
    /// While a MAD from the wire is handled, the address that it really came to.
    arrived_at: Option<Gid>,
    /// Present until the processes of an earlier agent have restored their state. Meanwhile calls are deferred, and
    /// MADs from other hosts are dropped for their senders to repeat.
    recovery: Option<Recovery>,
    deferred_calls: Vec<(Owner, Call)>,
    /// Restored connections within this host, whose other ends may have died with the earlier agent.
    unmatched: Vec<Record>,
    awaiting_listener: VecDeque<PendingRequest>,
    /// By process number, the requests that it has been sent and has yet to accept or refuse.
    unanswered: HashMap<usize, HashSet<Handle>>,
    events: VecDeque<(Owner, CmNotice)>,
    outbound: VecDeque<Transmit>,
    /// While some process captures, each MAD that was sent or received, after its source and destination.
    pub captured: Option<Vec<(Gid, Gid, Vec<u8>)>>,
    /// The source addresses of the MADs that we have sent. A MAD from one of them has been captured already, when it
    /// was sent.
    sources: HashSet<Gid>,
    /// The other hosts write what they send to the same file.
    is_in_cluster: bool,
}

impl Manager {
    pub fn new(fabric_state: Arc<Segment<FabricState>>) -> Self {
        Self {
            cm: Cm::new(fastrand::u32(..)),
            ports: Ports::default(),
            fabric_state,
            ids: HashMap::new(),
            owners: HashMap::new(),
            epoch: u64::from(fastrand::u32(1 << 31..)) << 32,
            local: HashSet::new(),
            on_wire: HashSet::new(),
            arrived_at: None,
            recovery: Some(Recovery::default()),
            deferred_calls: Vec::new(),
            unmatched: Vec::new(),
            awaiting_listener: VecDeque::new(),
            unanswered: HashMap::new(),
            events: VecDeque::new(),
            outbound: VecDeque::new(),
            captured: None,
            sources: HashSet::new(),
            is_in_cluster: false,
        }
    }

    /// A cluster's agent is older than its processes, so there is nothing to recover.
    pub fn settle_in_cluster(&mut self) {
        (self.recovery, self.is_in_cluster) = (None, true);
        self.fabric_state.leases.open();
    }

    pub fn poll_event(&mut self) -> Option<(Owner, CmNotice)> {
        self.events.pop_front()
    }

    /// A MAD for queue pair 1 of another host.
    pub fn poll_outbound(&mut self) -> Option<Transmit> {
        self.outbound.pop_front()
    }

    /// Handles a MAD that another host sent to queue pair 1. An error means a malformed MAD, which the caller need only
    /// count.
    pub fn handle_inbound(&mut self, now: Instant, source: Gid, local: Gid, mad: &[u8]) -> Result<(), DecodeError> {
        if !self.is_ready(now) {
            return Ok(());
        }
        if let Some(captured) =
            self.captured.as_mut().filter(|_| !self.is_in_cluster && !self.sources.contains(&source))
        {
            captured.push((source, local, mad.to_vec()));
        }
        self.arrived_at = Some(local);
        let outcome = self.cm.handle_mad(now, source, local, mad);
        self.run(now);
        self.arrived_at = None;
        outcome
    }

    /// Lets requests from other hosts reach this process's listeners, but for those on a loopback address.
    pub fn admit_other_hosts(&mut self, number: usize) {
        self.on_wire.insert(number);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let timers = [self.cm.poll_timeout(), self.awaiting_listener.front().map(|request| request.deadline)];
        self.recovery.as_ref().map_or(timers.into_iter().flatten().min(), Recovery::next_check)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_some_and(|deadline| deadline <= now) && self.is_ready(now) {
            self.cm.handle_timeout(now);
            self.dispatch_pending(now);
            self.run(now);
        }
    }

    /// Whether another host has yet to answer a DREQ, in which case the agent must not exit. It also shortens the retry
    /// interval.
    pub fn is_disconnecting(&mut self, now: Instant) -> bool {
        self.cm.hasten_disconnects(now, EXIT_DREQ_INTERVAL)
    }

    pub fn handle_join(&mut self, fabric: Fabric, number: usize, is_rejoining: bool) {
        if let Some(recovery) = &mut self.recovery {
            recovery.fabric = fabric;
            recovery.restored.extend((!is_rejoining).then_some(number));
        }
    }

    /// Frees a dead process's ports, and tells its peers.
    pub fn handle_leave(&mut self, now: Instant, number: usize) {
        self.on_wire.remove(&number);
        self.unanswered.remove(&number);
        self.deferred_calls.retain(|(owner, _)| owner.0 != number);
        self.ports.unbind_process(&self.fabric_state.leases, number);
        self.fabric_state.leases.free_all(number);
        for id in self.ids.remove(&number).unwrap_or_default().into_values() {
            self.owners.remove(&id);
            self.cm.release(now, id);
        }
        self.run(now);
    }

    pub fn handle_call(&mut self, now: Instant, owner: Owner, call: Call) {
        let restores = matches!(call, Call::RestorePort(..) | Call::RestoreConnection { .. } | Call::Restored);
        if restores || self.is_ready(now) {
            self.execute(now, owner, call);
            self.run(now);
        } else {
            self.deferred_calls.push((owner, call));
        }
    }

    /// The process that listens at this address.
    pub fn listener(&self, space: wire::cm::PortSpace, address: SocketAddr) -> Option<usize> {
        let find = |service| self.ports.listener((space, address.port()), address.ip(), service);
        find(Service::Connections).or_else(|| find(Service::Datagrams)).map(|(owner, _)| owner.0)
    }

    /// Whether recovery from an earlier agent is over. If it has just ended, this runs the deferred calls.
    pub fn is_ready(&mut self, now: Instant) -> bool {
        if self.recovery.take_if(|recovery| recovery.is_complete(now)).is_some() {
            self.fabric_state.leases.open();
            self.close_unmatched(now);
            for (owner, call) in std::mem::take(&mut self.deferred_calls) {
                self.execute(now, owner, call);
                self.run(now);
            }
        }
        self.recovery.is_none()
    }

    fn close_unmatched(&mut self, now: Instant) {
        for record in std::mem::take(&mut self.unmatched) {
            if self.cm.state(record.peer_id) != Some(State::Established) {
                let _ = self.cm.disconnect(now, record.id);
            }
        }
    }

    fn execute(&mut self, now: Instant, owner: Owner, call: Call) {
        if matches!(call, Call::Accept { .. } | Call::AcceptLookup { .. } | Call::Reject { .. } | Call::Release) {
            self.unanswered.get_mut(&owner.0).map(|handles| handles.remove(&owner.1));
        }
        let leases = &self.fabric_state.leases;
        match call {
            Call::Bind(binding) => {
                self.events.push_back((owner, CmNotice::Answer(self.ports.bind(leases, owner, binding))))
            }
            Call::Listen(service) => {
                self.events.push_back((owner, CmNotice::Answer(self.ports.listen(leases, owner, service))));
                self.dispatch_pending(now);
            }
            Call::Unbind => {
                self.events
                    .push_back((owner, CmNotice::Answer(Ok(self.ports.unbind(leases, owner).unwrap_or_default()))));
            }
            Call::Ping => self.events.push_back((owner, CmNotice::Answer(Ok(0)))),
            Call::Connect { connect_request, is_local } => match self.connect(now, &connect_request, is_local) {
                Ok(id) => self.adopt(owner, id),
                Err(TooLong { .. }) => self.events.push_back((owner, CmNotice::Event(Event::Unreachable, None))),
            },
            Call::Release => {
                if let Some(id) = self.ids.get_mut(&owner.0).and_then(|ids| ids.remove(&owner.1)) {
                    self.owners.remove(&id);
                    self.cm.release(now, id);
                }
            }
            Call::RestorePort(binding, service) => self.ports.insert(leases, owner, binding, service),
            Call::RestoreConnection { record, is_local } if self.cm.restore(&record) => {
                self.adopt(owner, record.id);
                if is_local {
                    self.local.extend([record.local, record.peer]);
                    self.unmatched.push(record);
                }
            }
            Call::RestoreConnection { .. } => {
                self.events.push_back((owner, CmNotice::Event(Event::Disconnected, None)))
            }
            Call::Restored => match &mut self.recovery {
                Some(recovery) => {
                    recovery.restored.insert(owner.0);
                    if !self.unmatched.is_empty() {
                        self.is_ready(now);
                    }
                }
                None => self.close_unmatched(now),
            },
            // A call that no longer suits the state is ignored: the event that tells the process why is already on its
            // way.
            call => _ = self.continue_handshake(now, owner, call),
        }
    }

    fn continue_handshake(&mut self, now: Instant, (number, handle): Owner, call: Call) -> Option<()> {
        let id = *self.ids.get(&number)?.get(&handle)?;
        match call {
            Call::Accept { endpoint, private } => self.cm.accept(now, id, endpoint, &private),
            Call::AcceptLookup { qpn, qkey, private } => self.cm.accept_lookup(now, id, qpn, qkey, &private),
            Call::Reject { reason, private } => self.cm.reject(now, id, reason, &private),
            Call::Establish => self.cm.establish(id),
            Call::Notify => self.cm.notify(id),
            Call::Disconnect => {
                // A program may disconnect before the RTU has come.
                let _ = self.cm.notify(id);
                self.cm.disconnect(now, id)
            }
            _ => return None,
        }
        .ok()
    }

    fn connect(&mut self, now: Instant, connect_request: &ConnectRequest, is_local: bool) -> Result<CommId, TooLong> {
        let (source, destination) = (connect_request.source.ip().into(), connect_request.destination.ip().into());
        if is_local {
            self.local.extend([source, destination]);
        }
        let service = ServiceId::new(connect_request.space, connect_request.destination.port());
        let Some(Handshake { transport, endpoint, path, retry_count }) = connect_request.handshake else {
            return Ok(self.cm.lookup(now, source, destination, service, private_field(connect_request)?));
        };
        let (response_timeout, max_retries) = (Req::RESPONSE_TIMEOUT, Req::MAX_RETRIES);
        let private = private_field(connect_request)?;
        let req = Req { service, transport, endpoint, path, retry_count, response_timeout, max_retries, private };
        Ok(self.cm.connect(now, req))
    }

    fn adopt(&mut self, owner: Owner, id: CommId) {
        self.ids.entry(owner.0).or_default().insert(owner.1, id);
        self.owners.insert(id, owner);
    }

    /// Delivers MADs within this host, and queues events for their processes, until neither is left.
    fn run(&mut self, now: Instant) {
        loop {
            if let Some((id, request)) = self.cm.poll_request() {
                self.handle_request(now, id, request);
            } else if let Some((id, event)) = self.cm.poll_event() {
                self.handle_event(id, event);
            } else if let Some(transmit) = self.cm.poll_transmit() {
                self.captured
                    .iter_mut()
                    .for_each(|captured| captured.push((transmit.source, transmit.destination, transmit.mad.to_vec())));
                if self.local.contains(&transmit.destination) {
                    let _ = self.cm.handle_mad(now, transmit.source, transmit.destination, &transmit.mad);
                } else {
                    self.sources.insert(transmit.source);
                    self.outbound.push_back(transmit);
                }
            } else {
                return;
            }
        }
    }

    fn handle_event(&mut self, id: CommId, event: Event) {
        let record = matches!(event, Event::Reply { .. } | Event::Established).then(|| self.cm.record(id)).flatten();
        self.events.extend(self.owners.get(&id).map(|&owner| (owner, CmNotice::Event(event, record))));
    }
}

fn private_field<const N: usize>(request: &ConnectRequest) -> Result<PrivateData<N>, TooLong> {
    match request.family {
        Family::Ip => {
            IpHeader { source: request.source, destination: request.destination.ip() }.encode(&request.private)
        }
        Family::Ib => PrivateData::new(&request.private),
    }
}
