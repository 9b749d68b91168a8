//! The engine's objects in one process, connected through the connection manager as on any link.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use softfabric_engine::cm::{self, Connectable, Id, Parameters};
use softfabric_engine::{
    Capacity, Channel, CompletionQueue, Context, CqOptions, Domain, ImmOrInvalidate, Mask, Modification, Operation,
    Payload, Poster, QpOptions, QpState, QueuePair, Queues, Remote, SendFlags, SendRequest, Sge, SharedReceiveQueue,
    Transport,
};
use wire::Rkey;
use wire::cm::{CmEventType, PortSpace};

use super::Link;
use super::memory::{Backing, Buffer};
use super::peer::Peer;
use super::plan::{COUNTER, LONGEST_BATCH, LONGEST_ROUND, Step};
use super::shape::Shape;
use crate::calls::{Action, Data, MAX_INLINE, MAX_SGE, Range, Receive};
use crate::connector::next_event;

/// What the threads of one process share.
pub struct Node {
    link: Link,
    side: usize,
    context: Arc<Context>,
    domain: Arc<Domain>,
    /// The word to which all the peer's threads add.
    counter: Buffer,
    channel: cm::Channel,
    listening_at: SocketAddr,
    ids: Vec<Id>,
}

/// What one thread uses. Its queue pairs share their completion queues, and those share a channel.
pub struct Endpoint {
    pub shape: Shape,
    pub qps: Vec<Arc<QueuePair>>,
    idle_qps: Vec<Arc<QueuePair>>,
    pub cqs: Vec<Arc<CompletionQueue>>,
    srq: Option<Arc<SharedReceiveQueue>>,
    channel: Arc<Channel>,
    pub memory: Buffer,
    pub peer_memory: Remote,
    peer_counter: Remote,
}

impl Node {
    /// Side 0 listens.
    pub fn open(link: Link, side: usize, fabric: &str, peer: &Peer) -> Self {
        let settings = link.settings(fabric);
        let context = Context::open(&settings).unwrap();
        let (domain, channel) = (context.alloc_domain().unwrap(), softfabric_engine::cm_channel(&settings).unwrap());
        let (mut ids, mut port) = (Vec::new(), 0);
        if side == 0 {
            let listener = Id::new(&channel, PortSpace::Tcp, Transport::Rc);
            listener.bind((Ipv4Addr::LOCALHOST, 0).into()).and_then(|()| listener.listen(0)).unwrap();
            port = listener.route().unwrap().source.unwrap().port();
            ids.push(listener);
        }
        let [peers_port] = peer.exchange([port.into()]);
        let listening_at = (Ipv4Addr::LOCALHOST, port.max(peers_port as u16)).into();
        Self {
            link,
            side,
            counter: Buffer::new(&domain, 8, Backing::Private),
            context,
            domain,
            channel,
            listening_at,
            ids,
        }
    }

    /// Both processes call it for the same thread at the same time.
    pub fn connect(&mut self, shape: Shape, peer: &Peer) -> Endpoint {
        let channel = self.context.create_channel().unwrap();
        let objects = shape.sides[self.side];
        let create_cq = |_| {
            let options = CqOptions { channel: Some(channel.clone()), ..CqOptions::default() };
            self.context.create_cq(2 * LONGEST_ROUND as u32, options).unwrap()
        };
        let cqs: Vec<_> = (0..=u8::from(objects.has_two_cqs)).map(create_cq).collect();
        let create_srq = || self.context.create_srq(&self.domain, LONGEST_ROUND as u32, MAX_SGE as u32, None).unwrap();
        let srq = objects.shares_receives.then(create_srq);
        let [qps, idle_qps] = [shape.connections, shape.idle_connections]
            .map(|count| (0..count).map(|_| self.connect_qp(&cqs, srq.clone(), peer)).collect());
        let memory = Buffer::new(&self.domain, COUNTER, objects.backing);
        let [peer_memory, peer_counter] = [&memory, &self.counter].map(|buffer| {
            let [address, rkey] = peer.exchange([buffer.address, buffer.region.rkey().0.into()]);
            Remote { address, rkey: Rkey(rkey as u32) }
        });
        Endpoint { shape, qps, idle_qps, cqs, srq, channel, memory, peer_memory, peer_counter }
    }

    fn connect_qp(
        &mut self,
        cqs: &[Arc<CompletionQueue>],
        srq: Option<Arc<SharedReceiveQueue>>,
        peer: &Peer,
    ) -> Arc<QueuePair> {
        let queues = Queues {
            domain: Some(self.domain.clone()),
            send_cq: cqs.first().cloned(),
            receive_cq: cqs.last().cloned(),
            srq,
            xrc_domain: None,
        };
        let [depth, entries, inline] = [LONGEST_BATCH, MAX_SGE, MAX_INLINE].map(|limit| limit as u32);
        let capacity = Capacity { send_wr: depth, receive_wr: depth, send_sge: entries, receive_sge: entries, inline };
        let qp = self.context.create_qp(Transport::Rc, queues, capacity, QpOptions::default()).unwrap();
        let connectable: Option<&dyn Connectable> = Some(&qp);
        if self.side == 0 {
            let id = next_event(&self.channel, CmEventType::ConnectRequest, None);
            id.prepare(&qp).and_then(|()| id.accept(Parameters::generous(), connectable)).unwrap();
        } else {
            Id::new(&self.channel, PortSpace::Tcp, Transport::Rc).resolve_address(None, self.listening_at).unwrap();
            next_event(&self.channel, CmEventType::AddrResolved, None).resolve_route().unwrap();
            let id = next_event(&self.channel, CmEventType::RouteResolved, None);
            id.prepare(&qp).and_then(|()| id.connect(Parameters::generous(), connectable)).unwrap();
        }
        self.ids.push(next_event(&self.channel, CmEventType::Established, connectable));
        if self.link != Link::Iwarp {
            // The connection manager sets 655 ms, which each late receive would cost.
            let (mask, state) = (Mask::STATE | Mask::MIN_RNR_TIMER, QpState::Rts as u32);
            qp.modify(&Modification { mask, state, min_rnr_timer: 12, ..Modification::default() }).unwrap();
        }
        peer.exchange([0]);
        qp
    }

    pub fn counter(&self) -> u64 {
        u64::from_ne_bytes(self.counter.load(0..8).try_into().unwrap())
    }

    pub fn close(self, endpoints: &[Endpoint]) {
        endpoints.iter().flat_map(|it| it.qps.iter().chain(&it.idle_qps)).for_each(|qp| qp.destroy().unwrap());
        self.ids.into_iter().for_each(|id| id.destroy());
        self.context.close();
    }
}

impl Endpoint {
    fn entries(&self, list: &[Range]) -> Vec<Sge> {
        let (base, lkey) = (self.memory.address, self.memory.region.lkey());
        list.iter().map(|range| Sge { address: base + range.start as u64, length: range.length as u32, lkey }).collect()
    }

    fn remote(&self, start: usize) -> Remote {
        match start {
            COUNTER => self.peer_counter,
            _ => Remote { address: self.peer_memory.address + start as u64, ..self.peer_memory },
        }
    }

    pub fn post(&self, poster: &mut Poster<'_>, step: &Step) {
        let operation = match step.request.action {
            Action::Send { immediate } => {
                Operation::Send(immediate.map_or(ImmOrInvalidate::None, ImmOrInvalidate::Immediate))
            }
            Action::Write { start, immediate, .. } => Operation::Write(self.remote(start), immediate),
            Action::Read { start, .. } => Operation::Read(self.remote(start)),
            Action::Atomic { start, atomic, .. } => Operation::Atomic(self.remote(start), atomic),
            other => unreachable!("no round has {other:?}"),
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, step.request.is_signalled);
        flags.set(SendFlags::FENCE, step.is_fenced);
        flags.set(SendFlags::SOLICITED, step.is_solicited);
        let destination = softfabric_engine::Destination::Connected;
        let request = SendRequest { id: step.request.id, flags, operation, destination };
        let posted = match &step.request.data {
            Data::List(list) => poster.post(&request, Payload::Gather(&self.entries(list))),
            Data::Inline(bytes) => poster.post(&request, Payload::Inline(bytes)),
        };
        posted.unwrap();
    }

    pub fn post_receive(&self, connection: usize, receive: &Receive) {
        let mut poster = match &self.srq {
            Some(srq) => srq.poster(),
            None => self.qps[connection].receive_poster().unwrap(),
        };
        poster.post(receive.id, &self.entries(&receive.list)).unwrap();
    }

    /// Sleeps until a completion queue has an event. False if none came in time, or before `other` was ready.
    pub fn take_event(&self, timeout: Duration, other: Option<PollFd<'_>>) -> bool {
        let mut descriptors = Vec::from_iter([PollFd::new(&self.channel.fd, PollFlags::IN)].into_iter().chain(other));
        let timeout = timeout.try_into().unwrap();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut descriptors, Some(&timeout))).unwrap();
        if descriptors[0].revents().is_empty() {
            return false;
        }
        rustix::io::read(&self.channel.fd, &mut [0; 8]).unwrap();
        self.channel.take_event().expect("the channel was readable but had no event").acknowledge_events(1);
        true
    }
}
