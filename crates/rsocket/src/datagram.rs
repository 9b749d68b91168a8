//! A datagram socket: a UD queue pair, and a UDP socket that gives it an address.
//!
//! Datagrams to a new peer go by UDP, with the number of this side's queue pair. The peer answers with its own, and from
//! then on both use the queue pairs.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use engine::cm::{Id, UDP_QKEY};
use engine::{AddressHandle, Capacity, Channel, Destination, ImmOrInvalidate, Operation, Payload, Transport};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use sys::{Descriptor, Span};
use wire::cm::PortSpace;
use wire::{Qpn, WcStatus};

use crate::Result;
use crate::memory::total_length;
use crate::protocol::{MAX_DATAGRAM, UdpHeader, datagram_header, parse_datagram};
use crate::queues::{Queues, RECEIVE};
use crate::service::Service;
use crate::sizes::Sizes;

/// A receive starts with room for the global route header.
const GRH: usize = 40;
const SLOT: usize = GRH + MAX_DATAGRAM;
/// With more peers than this, all are forgotten, and are met again by UDP.
const MAX_PEERS: usize = 1 << 16;

struct Peer {
    /// This side's address, as the peer sees it.
    source: SocketAddr,
    header: Vec<u8>,
    /// Its queue pair, the way there, and the most bytes that go that way.
    route: Option<(Qpn, Destination, usize)>,
}

pub struct Datagram {
    pub udp: Descriptor,
    wildcard: SocketAddr,
    /// Made when the socket gets its port.
    pub queues: Option<Queues>,
    /// The slots of the memory that no send holds.
    free: Vec<u64>,
    peers: HashMap<SocketAddr, Peer>,
    pub connected: Option<SocketAddr>,
    pub arrived: VecDeque<(SocketAddr, Vec<u8>)>,
    room: usize,
}

fn slot(number: u64) -> Range<usize> {
    let start = (number & !RECEIVE) as usize * SLOT;
    start..start + SLOT
}

/// Runs `action` on an id with an event channel of its own.
fn with_id<T>(service: &Service, action: impl FnOnce(&Id, &engine::cm::Channel) -> Result<T>) -> Result<T> {
    let channel = engine::cm_channel(service.context.settings())?;
    let id = Id::new(&channel, PortSpace::Udp, Transport::Ud);
    let outcome = action(&id, &channel);
    id.destroy();
    outcome
}

impl Datagram {
    pub fn new(wildcard: SocketAddr) -> Result<Self> {
        let family = if wildcard.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let udp = Descriptor::new(net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)?;
        let (free, peers, arrived) = Default::default();
        Ok(Self { udp, wildcard, queues: None, free, peers, connected: None, arrived, room: 0 })
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        Ok(net::getsockname(&self.udp)?.try_into()?)
    }

    /// Binds the socket and makes its queue pair.
    pub fn bind(
        &mut self,
        service: &Service,
        channel: &Arc<Channel>,
        token: usize,
        sizes: Sizes,
        to: SocketAddr,
    ) -> Result<()> {
        let slots = |queue: u32, buffer: u32| queue.min(buffer / MAX_DATAGRAM as u32);
        let (send_wr, receive_wr) =
            (slots(sizes.send_queue, sizes.send_buffer), slots(sizes.receive_queue, sizes.receive_buffer));
        let (receives, all) = (u64::from(receive_wr), u64::from(receive_wr + send_wr));
        let capacity = Capacity { send_wr, receive_wr, inline: sizes.inline, ..Capacity::default() };
        let queues = Queues::new(service, channel, Transport::Ud, capacity, slot(all).start)?;
        with_id(service, |id, _| Ok(id.prepare(&queues.qp)?))?;
        (0..receives).try_for_each(|number| queues.post_receive(number, slot(number)))?;
        net::bind(&self.udp, &to)?;
        service.watch(self.udp.as_fd(), token)?;
        (self.queues, self.free, self.room) = (Some(queues), (receives..all).collect(), sizes.receive_queue as usize);
        Ok(())
    }

    pub fn connect(&mut self, address: SocketAddr) -> Result<()> {
        net::connect(&self.udp, &address)?;
        self.connected = net::getpeername(&self.udp)?.map(SocketAddr::try_from).transpose()?;
        self.peers.clear();
        Ok(())
    }

    fn peer(&mut self, service: &Service, address: SocketAddr) -> Result<&mut Peer> {
        if !self.peers.contains_key(&address) {
            if self.peers.len() == MAX_PEERS {
                self.peers.clear();
            }
            let mut source = self.local_address()?;
            if source.ip().is_unspecified() {
                source.set_ip(engine::cm::source_for(service.context.port(1)?, address.ip().to_canonical())?);
            }
            source.set_ip(source.ip().to_canonical());
            self.peers.insert(address, Peer { source, header: datagram_header(source), route: None });
        }
        Ok(self.peers.get_mut(&address).ok_or(Errno::HOSTUNREACH)?)
    }

    pub fn can_send(&self) -> bool {
        self.queues.is_none() || !self.free.is_empty()
    }

    /// Returns false if it must wait for an earlier send to complete.
    pub fn send(&mut self, service: &Service, from: &[Span<'_>], to: SocketAddr) -> Result<bool> {
        let header_length = self.peer(service, to)?.header.len();
        let (peer, length) = (&self.peers[&to], header_length + total_length(from));
        let queues = self.queues.as_mut().ok_or(Errno::INVAL)?;
        if length > MAX_DATAGRAM {
            return Err(Errno::MSGSIZE.into());
        }
        let Some((_, destination, _)) = peer.route.filter(|&(.., mtu)| length <= mtu) else {
            let mut bytes = UdpHeader { is_answer: false, qpn: queues.qp.qpn }.to_bytes(peer.source.ip());
            from.iter().for_each(|buffer| buffer.append_to(&mut bytes));
            return match net::sendto(&self.udp, &bytes, SendFlags::DONTWAIT, &to) {
                // A datagram that finds a queue full is lost, here as further on.
                Ok(_) | Err(Errno::AGAIN) => Ok(true),
                Err(errno) => Err(errno.into()),
            };
        };
        let Some(&number) = self.free.last() else { return Ok(false) };
        let place = slot(number).start..slot(number).start + length;
        let (header, payload) = queues.memory.span(place.clone()).split(header_length);
        header.fill(Span::source(&peer.header));
        sys::copy(from, &[payload]);
        let entry = queues.memory.entry(place);
        queues.post(number, Operation::Send(ImmOrInvalidate::None), destination, Payload::Gather(&[entry]))?;
        self.free.pop();
        Ok(true)
    }

    /// Acts on all completions. Returns whether there were any.
    pub fn progress(&mut self) -> bool {
        let mut has_changed = false;
        while let Some(completions) =
            self.queues.as_mut().and_then(|queues| queues.poll().ok()).filter(|some| !some.is_empty())
        {
            has_changed = true;
            for completion in completions {
                if completion.id & RECEIVE == 0 {
                    self.free.push(completion.id);
                } else if let (Some(queues), false) = (&self.queues, completion.status == WcStatus::Flushed) {
                    let (place, mut bytes) = (slot(completion.id), Vec::new());
                    queues
                        .memory
                        .span(place.clone())
                        .split(completion.length as usize)
                        .0
                        .split(GRH)
                        .1
                        .append_to(&mut bytes);
                    let _ = queues.post_receive(completion.id, place).map_err(crate::Error::report);
                    if let Some((source, payload)) =
                        parse_datagram(&bytes).filter(|_| completion.status == WcStatus::Success)
                    {
                        self.deliver(source, payload);
                    }
                }
            }
        }
        has_changed
    }

    fn deliver(&mut self, mut source: SocketAddr, payload: &[u8]) {
        if let (IpAddr::V4(ip), true) = (source.ip(), self.wildcard.is_ipv6()) {
            source.set_ip(ip.to_ipv6_mapped().into());
        }
        let is_wanted = self.connected.is_none_or(|peer| (peer.ip(), peer.port()) == (source.ip(), source.port()));
        if is_wanted && self.arrived.len() < self.room {
            self.arrived.push_back((source, payload.to_vec()));
        }
    }

    /// Reads one datagram from the UDP socket.
    pub fn handle_input(&mut self, service: &Service) {
        let mut space = [0; 2 * MAX_DATAGRAM];
        let Ok((length, _, Some(source))) = net::recvfrom(&self.udp, &mut space, RecvFlags::DONTWAIT) else { return };
        let (Ok(source), Some((header, payload))) = (source.try_into(), UdpHeader::parse(&space[..length])) else {
            return;
        };
        // A peer that cannot be reached by RDMA is not answered, and so stays with UDP.
        let _ = self.meet(service, source, header);
        if !header.is_answer {
            self.progress();
            self.deliver(source, payload);
        }
    }

    fn meet(&mut self, service: &Service, address: SocketAddr, header: UdpHeader) -> Result<()> {
        let qpn = self.queues.as_ref().ok_or(Errno::INVAL)?.qp.qpn;
        let peer = self.peer(service, address)?;
        let source = peer.source.ip();
        if peer.route.is_none_or(|(known, ..)| known != header.qpn) {
            let (destination, mtu) = resolve(service, source, address, header.qpn)?;
            peer.route = Some((header.qpn, destination, mtu));
        }
        if !header.is_answer {
            net::sendto(
                &self.udp,
                &UdpHeader { is_answer: true, qpn }.to_bytes(source),
                SendFlags::DONTWAIT,
                &address,
            )?;
        }
        Ok(())
    }
}

/// The way to a peer's queue pair, and its MTU.
fn resolve(service: &Service, source: IpAddr, address: SocketAddr, qpn: Qpn) -> Result<(Destination, usize)> {
    with_id(service, |id, channel| {
        let succeeded =
            || (channel.fd.try_read() && channel.take().is_some_and(|event| event.status == 0)).then_some(());
        id.resolve_address(
            Some(SocketAddr::new(source, 0)),
            SocketAddr::new(address.ip().to_canonical(), address.port()),
        )?;
        succeeded().ok_or(Errno::HOSTUNREACH)?;
        id.resolve_route()?;
        succeeded().ok_or(Errno::HOSTUNREACH)?;
        let handle = AddressHandle::new(&service.domain, id.address_of(qpn)?)?;
        let destination = Destination::Datagram { address: handle.address, qpn, qkey: UDP_QKEY };
        Ok((destination, id.route()?.path.ok_or(Errno::HOSTUNREACH)?.mtu.bytes() as usize))
    })
}
