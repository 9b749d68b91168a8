//! This process's share of UDP port 4791: its socket, the packets that come in on it, and its queue pairs' timers.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use shm::process_of;
use sys::udp::{self, DatagramInfo, IpFields, ReceiveBatch};
use sys::{Backoff, Lock, ParentOnly};
use verbs::limits::PKEY;
use verbs::{Address, NakReason, NoResponse};
use wire::roce::{Flow, Kind, Packet, ParseError, Service, UDP_PORT, cnp};
use wire::{Gid, Qpn};

use super::ack_delay::POLLS_BEFORE_REPLY;
use super::datagram::receive_datagram;
use super::outlets::{Outlet, Outlets};
use super::{Connection, Path};
use crate::error::{Error, Result};
use crate::link::capture::packets;
use crate::link::{Link, Links, Owner, Owners, QpInfo};
use crate::poll_owner::{PollOwner, Source};
use crate::process::Process;
use crate::report::report;

const NEVER: u64 = u64::MAX;
/// A poll waits no longer than this for another thread's batch, as a debugger may have stopped that thread.
const LONGEST_BATCH: Duration = Duration::from_millis(100);

/// Why a packet was not taken.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Discard {
    #[error("{0}")]
    Malformed(ParseError),
    #[error("its ICRC is wrong")]
    Corrupt,
    #[error("its P_Key is {0:#x}, not the default")]
    Pkey(u16),
    #[error("there is no such queue pair")]
    NoQp,
    #[error(
        "it is for another process, and the kernel has merged it with ours, as its sender gave both one source port"
    )]
    OtherProcess,
    #[error("the queue pair {0}")]
    NoResponse(#[from] NoResponse),
    #[error("the queue pair's peer is on this host: give --wire to both sides or to neither")]
    NotOnTheWire,
    #[error("the queue pair takes packets only from {0}")]
    OtherSource(IpAddr),
    #[error("the queue pair is of another type")]
    Service,
    #[error("no receive is posted")]
    NoReceive,
    #[error("{0}")]
    Refused(NakReason),
}

pub struct Incoming<'a> {
    pub from: IpAddr,
    pub to: IpAddr,
    pub fields: IpFields,
    pub packet: Packet<'a>,
}

pub struct Endpoint {
    pub process: Arc<Process>,
    pub(super) poll_owner: Arc<PollOwner>,
    owners: Weak<dyn Owners>,
    /// Cleared for good once an interface or a sandbox refuses a run of packets in one call.
    pub(super) kernel_segments: AtomicBool,
    /// Absent between one agent and the next.
    socket: Lock<Option<Arc<ParentOnly>>>,
    /// Held by the one thread that is receiving.
    batch: Lock<ReceiveBatch>,
    outlets: Lock<Outlets>,
    /// Those at which connections wait for their turn.
    crowded: Lock<Vec<Arc<Outlet>>>,
    timed: Lock<Vec<Qpn>>,
    /// No timer runs out before this many nanoseconds from `epoch`.
    soonest: AtomicU64,
    epoch: Instant,
    delayed_acks: Lock<Vec<Qpn>>,
    /// When they are to go, by `sys::clock`.
    acks_due: AtomicU64,
    /// Grows with each batch, and is odd while one is being handled.
    dispatches: AtomicU64,
}

impl Endpoint {
    pub fn open(links: &Links) -> Result<Arc<Self>> {
        let socket = Arc::new(links.process.agent()?.borrow_port(links.process.settings.address)?);
        let endpoint = Arc::new(Self {
            process: links.process.clone(),
            poll_owner: links.poll_owner.clone(),
            owners: links.owners.clone(),
            kernel_segments: AtomicBool::new(true),
            socket: Lock::new(Some(socket)),
            batch: Lock::default(),
            outlets: Lock::default(),
            crowded: Lock::default(),
            timed: Lock::default(),
            soonest: AtomicU64::new(NEVER),
            epoch: Instant::now(),
            delayed_acks: Lock::default(),
            acks_due: AtomicU64::new(NEVER),
            dispatches: AtomicU64::new(0),
        });
        links.poll_owner.start(endpoint.clone())?;
        endpoint.prepare_socket();
        Ok(endpoint)
    }

    /// The socket may have been another process's.
    fn prepare_socket(&self) {
        if let Some(socket) = self.socket.lock().clone() {
            udp::set_hop_limits_shown(&*socket, self.process.settings.limits.is_mlx5);
        }
        self.process.arena.attachments().for_each(|(group, _)| self.set_membership(group, true));
    }

    fn owner(&self, qpn: Qpn) -> Option<Arc<dyn Owner>> {
        self.owners.upgrade()?.find(qpn)
    }

    /// Runs `action` on a queue pair's connection, if it still has one.
    fn with_connection(&self, qpn: Qpn, mut action: impl FnMut(&mut Connection, &QpInfo)) {
        let Some(owner) = self.owner(qpn) else { return };
        owner.with_link(&mut |link, queue| {
            if let Link::Roce(connection) = link.innermost() {
                action(connection, queue.qp);
            }
        });
    }

    /// Handles the packets that have arrived by now.
    pub fn catch_up(&self) {
        const MOST_BATCHES: usize = 64;
        if (0..MOST_BATCHES).take_while(|_| self.serve(true)).count() != 0 {
            self.poll_owner.note_activity();
        }
    }

    /// The sockets of an agent that has ended are no longer steered, and keep the next one from the port.
    pub fn give_up_socket(&self) {
        *self.socket.lock() = None;
        self.poll_owner.wake();
    }

    pub(super) fn path(self: &Arc<Self>, address: &Address, to: Qpn, service: Service) -> Result<Path> {
        let port = self.process.port(address.attributes.port).clone();
        let ((source, interface), destination) = (port.source_for_wire(address), address.attributes.destination.ip());
        // Only a transport that slows down for a CNP may ask for congestion marks.
        let is_ecn_capable = matches!(service, Service::Rc | Service::Xrc);
        // Linux replaces the program's hop limit with the route's, but a ConnectX makes its address handles without Linux.
        let keeps_hops = service == Service::Ud && self.process.settings.limits.is_mlx5;
        let fields = IpFields {
            hop_limit: Some(address.attributes.hop_limit).filter(|&hops| keeps_hops && hops != 0),
            ..IpFields::new(address.attributes.traffic_class, address.attributes.flow_label, is_ecn_capable)
        };
        let is_own = |ip: IpAddr| self.process.is_local(ip.into());
        let outlet = self.outlets.lock().find((source, interface), (destination, process_of(to)), is_own);
        let outlet = outlet.map_err(|error| Error::Source(source.into(), error))?;
        let mut path = Path {
            endpoint: self.clone(),
            port,
            outlet,
            to: SocketAddr::new(destination, UDP_PORT),
            fields,
            sink: None,
        };
        packets::wrap(&mut path, to);
        Ok(path)
    }

    pub fn set_membership(&self, group: Gid, member: bool) {
        let Some(socket) = self.socket.lock().clone() else { return };
        let (_, interface) = self.process.ports[0].first_like(group.ip());
        match udp::set_membership(&*socket, group.ip(), interface, member) {
            Err(error) if member && error.kind() != std::io::ErrorKind::AddrInUse => {
                report("wire", format_args!("group {group} is heard from this host only: cannot join it: {error}"));
            }
            _ => {}
        }
    }

    fn nanos(&self, instant: Instant) -> u64 {
        instant.saturating_duration_since(self.epoch).as_nanos() as u64
    }

    /// `newcomer` is the queue pair, unless it is on the list already.
    pub fn call_at(&self, deadline: Instant, newcomer: Option<Qpn>) {
        newcomer.into_iter().for_each(|qpn| self.timed.lock().push(qpn));
        if self.nanos(deadline) < self.soonest.load(SeqCst) {
            self.soonest.fetch_min(self.nanos(deadline), SeqCst);
        }
    }

    pub fn delay_ack(&self, qpn: Qpn) {
        self.delayed_acks.lock().push(qpn);
        self.acks_due.fetch_min(sys::clock() + POLLS_BEFORE_REPLY, AcqRel);
    }

    fn release_delayed_acks(&self, is_poll: bool) {
        let due = self.acks_due.load(Acquire);
        if due != NEVER && (!is_poll || due <= sys::clock()) {
            self.acks_due.swap(NEVER, AcqRel);
            std::iter::from_fn(|| self.delayed_acks.lock().pop())
                .for_each(|qpn| self.with_connection(qpn, |connection, _| connection.release_ack()));
        }
    }

    pub(super) fn note_crowded(&self, outlet: &Arc<Outlet>) {
        let mut crowded = self.crowded.lock();
        if !crowded.iter().any(|known| Arc::ptr_eq(known, outlet)) {
            crowded.push(outlet.clone());
        }
    }

    fn give_turns(&self) {
        let crowded = std::mem::take(&mut *self.crowded.lock());
        for outlet in crowded {
            std::iter::from_fn(|| outlet.budget.lock().next_turn())
                .for_each(|qpn| self.with_connection(qpn, |connection, _| connection.take_turn()));
            if outlet.budget.lock().has_waiting() {
                self.note_crowded(&outlet);
            }
        }
    }

    fn run_timers(&self) {
        let soonest = self.soonest.load(Relaxed);
        let Some(now) = (soonest != NEVER).then(Instant::now).filter(|&now| soonest <= self.nanos(now)) else { return };
        self.soonest.store(NEVER, SeqCst);
        let timed = std::mem::take(&mut *self.timed.lock());
        timed.into_iter().for_each(|qpn| self.with_connection(qpn, |connection, _| connection.handle_timer(now)));
    }

    #[inline]
    fn check<'a>(&self, arrived: &DatagramInfo, datagram: &'a [u8]) -> Option<Incoming<'a>> {
        let flow = Flow { source: arrived.from, destination: SocketAddr::new(arrived.to, UDP_PORT) };
        let (to, discard) = match Packet::parse(datagram) {
            Err(_) if cnp::parse(datagram).is_some() => return None,
            Err(error) => (None, Discard::Malformed(error)),
            Ok(packet) if !arrived.is_merged() && flow.verify(datagram).is_none() => {
                (Some(packet.header.destination), Discard::Corrupt)
            }
            Ok(Packet { header, .. }) if header.pkey | 0x8000 != PKEY => {
                (Some(header.destination), Discard::Pkey(header.pkey))
            }
            Ok(packet) => {
                return Some(Incoming { from: arrived.from.ip(), to: arrived.to, fields: arrived.fields, packet });
            }
        };
        self.discard(arrived.from.ip(), to, discard);
        None
    }

    #[cold]
    fn discard(&self, from: IpAddr, to: Option<Qpn>, reason: Discard) {
        let counters = &self.process.arena.live.counters;
        let count = counters.discarded.fetch_add(1, Relaxed) + 1;
        match reason {
            Discard::Pkey(_) => _ = counters.bad_pkeys.fetch_add(1, Relaxed),
            // Retransmissions trail every connection, and run ahead of many.
            Discard::NoQp | Discard::NoResponse(NoResponse::NotReady { .. } | NoResponse::NoQp(_)) => return,
            _ => {}
        }
        let to = to.map_or(String::new(), |qpn| format!(" for QP {qpn}"));
        report("dropped", format_args!("a packet from {from}{to}: {reason} ({count} dropped so far)"));
    }

    /// They have a pass of their own, as the other packets are parsed under their queue pair's lock.
    fn handle_cnps(&self, batch: &ReceiveBatch) {
        for (arrived, datagram) in batch.datagrams() {
            let flow = || Flow { source: arrived.from, destination: SocketAddr::new(arrived.to, UDP_PORT) };
            if let Some(qpn) = cnp::parse(datagram).filter(|_| arrived.is_merged() || flow().verify(datagram).is_some())
            {
                self.with_connection(qpn, |connection, qp| connection.handle_cnp(qp, arrived.from.ip()));
            }
        }
    }

    fn dispatch(&self, batch: &ReceiveBatch) {
        if self.process.ports.iter().all(|port| self.process.arena.is_port_down(port.number)) {
            return;
        } else if let Some(file) = &self.process.own.capture {
            let is_unrecorded = |from: IpAddr| !file.is_shared_with(from) || self.process.is_local(from.into());
            for (arrived, datagram) in batch.datagrams().filter(|(arrived, _)| is_unrecorded(arrived.from.ip())) {
                let flow = Flow { source: arrived.from, destination: SocketAddr::new(arrived.to, UDP_PORT) };
                packets::record(file, flow, datagram);
            }
        }
        self.handle_cnps(batch);
        let mut packets = batch.datagrams().filter_map(|(arrived, datagram)| self.check(arrived, datagram)).peekable();
        // A socket may begin with packets for the process that had it before, but later ones have been merged with ours.
        let mut has_own = false;
        while let Some(first) = packets.next() {
            let qpn = first.packet.header.destination;
            has_own |= process_of(qpn) == self.process.id.number();
            if first.packet.header.opcode.kind() == Kind::Write {
                self.poll_owner.note_write();
            }
            if qpn == Qpn::MULTICAST {
                // A cluster's partitions cut only what is sent to one host.
                let is_heard = self.process.cluster.as_ref().is_none_or(|cluster| cluster.hears(first.from));
                for owner in self
                    .process
                    .arena
                    .members(first.to.into())
                    .filter(|_| is_heard)
                    .filter_map(|member| self.owner(member))
                {
                    self.deliver(&*owner, &first, std::iter::empty());
                }
            } else if let Some(owner) = self.owner(qpn) {
                let rest = std::iter::from_fn(|| packets.next_if(|next| next.packet.header.destination == qpn));
                self.deliver(&*owner, &first, rest);
            } else {
                let is_merged = has_own && process_of(qpn) != self.process.id.number();
                self.discard(first.from, Some(qpn), if is_merged { Discard::OtherProcess } else { Discard::NoQp });
            }
        }
    }

    /// Hands over packets that are all for one queue pair, which then answers them together.
    fn deliver<'a>(&self, owner: &dyn Owner, first: &Incoming<'a>, mut rest: impl Iterator<Item = Incoming<'a>>) {
        owner.with_link(&mut |link, queue| {
            let (qp, now, _hazard) = (queue.qp, Instant::now(), self.process.own_hazard(0));
            let mut handle = |incoming: &Incoming<'_>| {
                if qp.is_port_down() {
                    return;
                } else if let Err(reason) = qp.responder().check_gid(incoming.to.into()) {
                    return self.discard(incoming.from, Some(qp.qpn), reason.into());
                }
                qp.counters.wire_bytes_received.add(incoming.packet.payload.len() as u64);
                let outcome = match link.innermost() {
                    Link::Roce(connection) => connection.handle(queue, incoming, now),
                    Link::Datagram(_) => receive_datagram(qp, incoming),
                    _ => Err(qp.responder().admit(qp.transport).map_or_else(Discard::from, |_| Discard::NotOnTheWire)),
                };
                outcome.unwrap_or_else(|reason| self.discard(incoming.from, Some(qp.qpn), reason));
            };
            handle(first);
            rest.by_ref().for_each(|incoming| handle(&incoming));
        });
    }
}

impl Source for Endpoint {
    fn descriptor(&self) -> Option<Arc<dyn AsFd>> {
        if self.socket.lock().is_none() {
            *self.socket.lock() =
                Some(Arc::new(self.process.agent().ok()?.borrow_port(self.process.settings.address).ok()?));
            self.prepare_socket();
        }
        Some(self.socket.lock().clone()?)
    }

    fn deadline(&self) -> Option<Instant> {
        Some(self.soonest.load(SeqCst))
            .filter(|&nanos| nanos != NEVER)
            .map(|nanos| self.epoch + Duration::from_nanos(nanos))
    }

    fn serve(&self, wait_for_turn: bool) -> bool {
        let Some(mut batch) = (if wait_for_turn { Some(self.batch.lock()) } else { self.batch.try_lock() }) else {
            return false;
        };
        self.release_delayed_acks(!wait_for_turn);
        let socket = self.socket.lock().clone();
        let received = socket.is_some_and(|socket| batch.fill(socket.unverified()));
        if received {
            let begun = self.dispatches.load(Relaxed) | 1;
            self.dispatches.store(begun, Relaxed);
            self.dispatch(&batch);
            self.dispatches.store(begun + 1, Release);
        }
        self.run_timers();
        self.give_turns();
        received
    }

    fn send_owed_acks(&self) {
        let Some(outlets) = (0..1000).find_map(|_| self.outlets.try_lock()) else { return };
        for ack in self.process.counters.owed() {
            let (destination, mut room) = (SocketAddr::new(ack.ends.1.ip(), UDP_PORT), [0; 32]);
            if let Some(socket) =
                outlets.in_use(ack.ends.0.ip(), (destination.ip(), process_of(ack.header.destination)))
            {
                let packet = &mut room[..ack.header.packet_bytes(0)];
                ack.header.emit(0, packet);
                Flow { source: socket.address, destination }.seal(0, packet);
                let _ = socket.send(destination, IpFields::default(), packet, packet.len());
            }
        }
    }

    fn wait_for_acks(&self) {
        let Some(seen) = Some(self.dispatches.load(Acquire)).filter(|count| count % 2 == 1) else { return };
        let (deadline, mut backoff) = (Instant::now() + LONGEST_BATCH, Backoff::default());
        while self.dispatches.load(Acquire) == seen && Instant::now() < deadline {
            backoff.wait();
        }
    }
}
