//! Joins the processes' ids to the port spaces and the protocol's state machine. It does no I/O of its own.
//!
//! After any `handle_*`, drain [`Manager::poll_news`] and [`Manager::poll_outbound`].

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use proto::cm::{Cm, Event, Record, State, Transmit};
use sys::Segment;
use wire::Gid;
use wire::cm::{CommId, DecodeError, IpHeader, RejectReason, Req, ServiceId, TooLong};

use super::ports::Ports;
use super::roll_call::RollCall;
use super::{Call, Handle, Handshake, News, Offer, Owner, Service};
use crate::{Board, Fabric};

pub struct Manager {
    cm: Cm,
    ports: Ports,
    board: Arc<Segment<Board>>,
    /// By process number, then handle.
    ids: HashMap<usize, HashMap<Handle, CommId>>,
    owners: HashMap<CommId, Owner>,
    /// The top half of incoming requests' handles. It is random, so that they differ from an earlier agent's.
    epoch: u64,
    /// The GIDs that processes have called this host's.
    local: HashSet<Gid>,
    on_wire: HashSet<usize>,
    /// While a MAD from the wire is handled, the address that it really came to.
    arrived_at: Option<Gid>,
    /// Until it is over, calls are put off, and MADs from other hosts are left for their senders to repeat.
    roll_call: Option<RollCall>,
    put_off: Vec<(Owner, Call)>,
    /// Restored connections within this host, whose other ends may have died with the earlier agent.
    unmatched: Vec<Record>,
    news: VecDeque<(Owner, News)>,
    outbound: VecDeque<Transmit>,
}

impl Manager {
    pub fn new(board: Arc<Segment<Board>>) -> Self {
        Self {
            cm: Cm::new(fastrand::u32(..)),
            ports: Ports::default(),
            board,
            ids: HashMap::new(),
            owners: HashMap::new(),
            epoch: u64::from(fastrand::u32(1 << 31..)) << 32,
            local: HashSet::new(),
            on_wire: HashSet::new(),
            arrived_at: None,
            roll_call: Some(RollCall::default()),
            put_off: Vec::new(),
            unmatched: Vec::new(),
            news: VecDeque::new(),
            outbound: VecDeque::new(),
        }
    }

    pub fn poll_news(&mut self) -> Option<(Owner, News)> {
        self.news.pop_front()
    }

    /// A MAD for queue pair 1 of another host.
    pub fn poll_outbound(&mut self) -> Option<Transmit> {
        self.outbound.pop_front()
    }

    /// Takes a MAD that another host sent to queue pair 1. An error is only worth counting.
    pub fn handle_inbound(&mut self, now: Instant, source: Gid, local: Gid, mad: &[u8]) -> Result<(), DecodeError> {
        if !self.is_ready(now) {
            return Ok(());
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
        self.roll_call.as_ref().map_or(self.cm.poll_timeout(), RollCall::next_look)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_some_and(|deadline| deadline <= now) && self.is_ready(now) {
            self.cm.handle_timeout(now);
            self.run(now);
        }
    }

    pub fn handle_join(&mut self, fabric: Fabric, number: usize, survivor: bool) {
        if let Some(roll_call) = &mut self.roll_call {
            roll_call.fabric = fabric;
            roll_call.present.extend((!survivor).then_some(number));
        }
    }

    /// Frees a dead process's ports, and tells its peers.
    pub fn handle_leave(&mut self, now: Instant, number: usize) {
        self.on_wire.remove(&number);
        self.put_off.retain(|(owner, _)| owner.0 != number);
        self.ports.unbind_process(&self.board.leases, number);
        self.board.leases.free_all(number);
        for id in self.ids.remove(&number).unwrap_or_default().into_values() {
            self.owners.remove(&id);
            self.cm.release(now, id);
        }
        self.run(now);
    }

    pub fn handle_call(&mut self, now: Instant, owner: Owner, call: Call) {
        let restores = matches!(call, Call::RestorePort(..) | Call::RestoreConnection { .. } | Call::Restored);
        if restores || self.is_ready(now) {
            self.obey(now, owner, call);
            self.run(now);
        } else {
            self.put_off.push((owner, call));
        }
    }

    /// Ends the roll call if it can.
    fn is_ready(&mut self, now: Instant) -> bool {
        if self.roll_call.take_if(|roll_call| roll_call.is_complete(now)).is_some() {
            self.board.leases.open();
            self.close_unmatched(now);
            for (owner, call) in std::mem::take(&mut self.put_off) {
                self.obey(now, owner, call);
                self.run(now);
            }
        }
        self.roll_call.is_none()
    }

    fn close_unmatched(&mut self, now: Instant) {
        for record in std::mem::take(&mut self.unmatched) {
            if self.cm.state(record.peer_id) != Some(State::Established) {
                let _ = self.cm.disconnect(now, record.id);
            }
        }
    }

    fn obey(&mut self, now: Instant, owner: Owner, call: Call) {
        let leases = &self.board.leases;
        match call {
            Call::Bind(binding) => self.news.push_back((owner, News::Answer(self.ports.bind(leases, owner, binding)))),
            Call::Listen(service) => {
                self.news.push_back((owner, News::Answer(self.ports.listen(leases, owner, service))));
            }
            Call::Unbind => {
                self.news.push_back((owner, News::Answer(Ok(self.ports.unbind(leases, owner).unwrap_or_default()))));
            }
            Call::Connect { offer, is_local } => match self.connect(now, &offer, is_local) {
                Ok(id) => self.adopt(owner, id),
                Err(TooLong { .. }) => self.news.push_back((owner, News::Unreachable)),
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
            Call::RestoreConnection { .. } => self.news.push_back((owner, News::Disconnected)),
            Call::Restored => match &mut self.roll_call {
                Some(roll_call) => {
                    roll_call.present.insert(owner.0);
                    if !self.unmatched.is_empty() {
                        self.is_ready(now);
                    }
                }
                None => self.close_unmatched(now),
            },
            // A call that no longer suits the state has crossed news that tells the process so.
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

    fn connect(&mut self, now: Instant, offer: &Offer, is_local: bool) -> Result<CommId, TooLong> {
        let (source, destination) = (offer.source.ip().into(), offer.destination.ip().into());
        if is_local {
            self.local.extend([source, destination]);
        }
        let service = ServiceId::new(offer.space, offer.destination.port());
        let header = IpHeader { source: offer.source, destination: offer.destination.ip() };
        let Some(Handshake { transport, endpoint, path, retry_count }) = offer.handshake else {
            return Ok(self.cm.lookup(now, source, destination, service, header.encode(&offer.private)?));
        };
        let (response_timeout, max_retries) = (Req::RESPONSE_TIMEOUT, Req::MAX_RETRIES);
        let private = header.encode(&offer.private)?;
        let req = Req { service, transport, endpoint, path, retry_count, response_timeout, max_retries, private };
        Ok(self.cm.connect(now, req))
    }

    fn adopt(&mut self, owner: Owner, id: CommId) {
        self.ids.entry(owner.0).or_default().insert(owner.1, id);
        self.owners.insert(id, owner);
    }

    /// Carries MADs within this host, and turns events into news, until neither is left.
    fn run(&mut self, now: Instant) {
        loop {
            if let Some((id, event)) = self.cm.poll_event() {
                self.announce(now, id, event);
            } else if let Some(transmit) = self.cm.poll_transmit() {
                if self.local.contains(&transmit.destination) {
                    let _ = self.cm.handle_mad(now, transmit.source, transmit.destination, &transmit.mad);
                } else {
                    self.outbound.push_back(transmit);
                }
            } else {
                return;
            }
        }
    }

    fn announce(&mut self, now: Instant, id: CommId, event: Event) -> Option<()> {
        let news = match event {
            Event::Request(Req { service, transport, endpoint, path, retry_count, private, .. }) => {
                let handshake = Handshake { transport, endpoint, path, retry_count };
                self.admit(now, id, service, Some(handshake), (path.source, path.destination), &private.0)?
            }
            Event::Lookup { source, destination, service, private } => {
                self.admit(now, id, service, None, (source, destination), &private.0)?
            }
            Event::Reply { endpoint, private } => {
                News::Reply { endpoint, private: private.0.into(), record: self.cm.record(id)? }
            }
            Event::Established => News::Established(self.cm.record(id)?),
            Event::Rejected { reason, private } => News::Rejected { reason, private: private.0.into() },
            Event::Unreachable => News::Unreachable,
            Event::Disconnected => News::Disconnected,
            Event::TimewaitExit => News::TimewaitExit,
            Event::LookupReply { status, qpn, qkey, private } => {
                News::LookupReply { status, qpn, qkey, private: private.0.into() }
            }
        };
        self.news.push_back((*self.owners.get(&id)?, news));
        Some(())
    }

    /// Gives a request to its listener, or refuses it.
    fn admit(
        &mut self,
        now: Instant,
        id: CommId,
        service: ServiceId,
        handshake: Option<Handshake>,
        (from, to): (Gid, Gid),
        private: &[u8],
    ) -> Option<News> {
        let kind = if handshake.is_some() { Service::Connections } else { Service::Datagrams };
        let found = service.port().zip(IpHeader::decode(private)).and_then(|((space, port), (header, private))| {
            // The GIDs are where the request travelled. The header could claim to be for a listener on loopback.
            let listener = self.ports.listener((space, port), to.ip(), kind)?;
            if self.arrived_at.is_some_and(|local| local != to || !self.on_wire.contains(&listener.0)) {
                return None;
            }
            let (source, destination) = (SocketAddr::new(from.ip(), header.source.port()), (to.ip(), port).into());
            Some((listener, Offer { space, source, destination, handshake, private: private.into() }))
        });
        let Some(((number, listener), offer)) = found else {
            let _ = self.cm.reject(now, id, RejectReason::InvalidServiceId, &[]);
            self.cm.release(now, id);
            return None;
        };
        self.adopt((number, Handle(self.epoch | u64::from(id.0))), id);
        Some(News::Request { listener, offer: Box::new(offer) })
    }
}
