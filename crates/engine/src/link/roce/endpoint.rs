//! This process's share of UDP port 4791: its socket, the packets that come in on it, and its queue pairs' timers.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

use sys::udp::{self, Arrived, Intake, Outlet};
use sys::{Lock, ParentOnly};
use wire::pcapng::Carrier;
use wire::roce::{Flow, Kind, Packet, ParseError, UDP_PORT};
use wire::{Gid, Qpn};

use super::batch::Path;
use super::tap::Tap;
use crate::arena::{process_of, slot_of};
use crate::device::Device;
use crate::limits::PKEY;
use crate::link::watch::{Source, Watch};
use crate::{Address, Error, Port, QpState, QueuePair, Refusal, Result, report};

/// A receiver's kernel merges packets from one source port and steers them together, so packets for different processes
/// leave by different sockets, as far as this many go.
const OUTLETS_PER_ADDRESS: usize = 8;
const NEVER: u64 = u64::MAX;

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
    #[error("the queue pair is in {0}")]
    NotReady(QpState),
    #[error("the queue pair's peer is on this host: give --wire to both sides or to neither")]
    NotOnTheWire,
    #[error("the queue pair takes packets only from {0}")]
    Stranger(IpAddr),
    #[error("the queue pair is of another type")]
    Service,
    #[error("its Q_Key is {sent:#x}, not {expected:#x}")]
    Qkey { sent: u32, expected: u32 },
    #[error("no receive is posted")]
    NoReceive,
    #[error("{0}")]
    Refused(Refusal),
}

pub struct Incoming<'a> {
    pub from: IpAddr,
    pub to: IpAddr,
    pub packet: Packet<'a>,
}

pub struct Endpoint {
    device: &'static Device,
    pub watch: Watch,
    /// Absent between one agent and the next.
    socket: Lock<Option<Arc<ParentOnly>>>,
    /// Held by the one thread that is receiving.
    intake: Lock<Intake>,
    outlets: Lock<HashMap<(Gid, usize), Arc<Outlet>>>,
    timed: Lock<Vec<Arc<QueuePair>>>,
    /// No timer runs out before this many nanoseconds from `epoch`.
    soonest: AtomicU64,
    epoch: Instant,
    owing: Lock<Vec<Arc<QueuePair>>>,
    has_owing: AtomicBool,
}

impl Endpoint {
    pub fn open(device: &'static Device) -> Result<&'static Self> {
        let socket = Arc::new(device.agent.borrow_port()?);
        let endpoint: &Self = Box::leak(Box::new(Self {
            device,
            watch: Watch::new()?,
            socket: Lock::new(Some(socket)),
            intake: Lock::default(),
            outlets: Lock::default(),
            timed: Lock::default(),
            soonest: AtomicU64::new(NEVER),
            epoch: Instant::now(),
            owing: Lock::default(),
            has_owing: AtomicBool::new(false),
        }));
        endpoint.watch.start(endpoint)?;
        device.arena().groups().for_each(|group| endpoint.set_membership(group, true));
        Ok(endpoint)
    }

    /// The sockets of an agent that has ended are no longer steered, and keep the next one from the port.
    pub fn give_up_socket(&self) {
        *self.socket.lock() = None;
        self.watch.wake();
    }

    /// `connection` is the sender, unless it sends datagrams.
    pub(super) fn path(&self, address: &Address, to: Qpn, connection: Option<Qpn>) -> Result<Path> {
        let (source, destination) = (address.source_for_wire(), address.attributes.destination.ip());
        let key = (source.gid, process_of(to) % OUTLETS_PER_ADDRESS);
        let tap = Tap::new(self.device, (destination, to), connection);
        let mut outlets = self.outlets.lock();
        let outlet = match outlets.get(&key) {
            Some(outlet) => outlet.clone(),
            None => {
                let outlet = Outlet::new(source.gid.ip(), source.interface_index)
                    .map_err(|error| Error::Source(source.gid, error))?;
                outlets.entry(key).or_insert(Arc::new(outlet)).clone()
            }
        };
        Ok(Path { outlet, to: SocketAddr::new(destination, UDP_PORT), device: self.device, tap })
    }

    pub fn set_membership(&self, group: Gid, member: bool) {
        let Some(socket) = self.socket.lock().clone() else { return };
        let interface = Port::get().gids[usize::from(group.ip().is_ipv4())].interface_index;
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
    pub fn call_at(&self, deadline: Instant, newcomer: Option<&Arc<QueuePair>>) {
        newcomer.into_iter().for_each(|qp| self.timed.lock().push(qp.clone()));
        if self.nanos(deadline) < self.soonest.load(SeqCst) {
            self.soonest.fetch_min(self.nanos(deadline), SeqCst);
        }
    }

    pub fn remember_ack(&self, qp: &Arc<QueuePair>) {
        self.owing.lock().push(qp.clone());
        self.has_owing.store(true, Release);
    }

    fn run_timers(&self) {
        let soonest = self.soonest.load(Relaxed);
        let Some(now) = (soonest != NEVER).then(Instant::now).filter(|&now| soonest <= self.nanos(now)) else { return };
        self.soonest.store(NEVER, SeqCst);
        let mut timed = std::mem::take(&mut *self.timed.lock());
        timed.retain(|qp| qp.handle_wire_timer(now));
        let mut current = self.timed.lock();
        timed.append(&mut current);
        *current = timed;
    }

    #[inline]
    fn check<'a>(&self, arrived: &Arrived, datagram: &'a [u8]) -> Option<Incoming<'a>> {
        let flow = Flow { source: arrived.from, destination: SocketAddr::new(arrived.to, UDP_PORT) };
        let (to, discard) = match Packet::parse(datagram) {
            Err(error) => (None, Discard::Malformed(error)),
            Ok(packet) if !arrived.is_merged() && flow.verify(datagram).is_none() => {
                (Some(packet.header.destination), Discard::Corrupt)
            }
            Ok(Packet { header, .. }) if header.pkey | 0x8000 != PKEY => {
                (Some(header.destination), Discard::Pkey(header.pkey))
            }
            Ok(packet) => return Some(Incoming { from: arrived.from.ip(), to: arrived.to, packet }),
        };
        self.discard(arrived.from.ip(), to, discard);
        None
    }

    #[cold]
    pub fn discard(&self, from: IpAddr, to: Option<Qpn>, reason: Discard) {
        let counters = &self.device.arena().live.counters;
        let count = counters.discarded.fetch_add(1, Relaxed) + 1;
        match reason {
            Discard::Pkey(_) => _ = counters.bad_pkeys.fetch_add(1, Relaxed),
            Discard::Qkey { .. } => _ = counters.bad_qkeys.fetch_add(1, Relaxed),
            // Retransmissions trail every connection, and run ahead of many.
            Discard::NoQp | Discard::NotReady(_) => return,
            _ => {}
        }
        let to = to.map_or(String::new(), |qpn| format!(" for QP {qpn}"));
        report("dropped", format_args!("a packet from {from}{to}: {reason} ({count} dropped so far)"));
    }

    fn dispatch(&self, intake: &Intake) {
        let device = self.device;
        if device.is_port_down() {
            return;
        } else if let Some(file) = &device.own.capture {
            for (arrived, datagram) in intake.datagrams() {
                let flow = Flow { source: arrived.from, destination: SocketAddr::new(arrived.to, UDP_PORT) };
                let carrier = Carrier::Udp { identification: flow.verify(datagram).unwrap_or(0) };
                crate::capture::note(file.record(flow, carrier, datagram));
            }
        }
        let mut packets = intake.datagrams().filter_map(|(arrived, datagram)| self.check(arrived, datagram)).peekable();
        while let Some(first) = packets.next() {
            let qpn = first.packet.header.destination;
            if !matches!(
                first.packet.header.opcode.kind(),
                Kind::Send | Kind::Ack | Kind::ReadResponse | Kind::AtomicAck
            ) {
                self.watch.note_one_sided();
            }
            if qpn == Qpn::MULTICAST {
                let members =
                    device.arena().members(first.to.into()).filter_map(|member| device.qps.get(slot_of(member)));
                members.for_each(|qp| qp.handle_packets(self, &first, std::iter::empty()));
            } else if let Some(qp) = device.qps.get(slot_of(qpn)).filter(|qp| qp.qpn == qpn) {
                qp.handle_packets(
                    self,
                    &first,
                    std::iter::from_fn(|| packets.next_if(|next| next.packet.header.destination == qpn)),
                );
            } else {
                self.discard(first.from, Some(qpn), Discard::NoQp);
            }
        }
    }
}

impl Source for Endpoint {
    fn descriptor(&self) -> Option<Arc<ParentOnly>> {
        if self.socket.lock().is_none() {
            *self.socket.lock() = Some(Arc::new(self.device.agent.borrow_port().ok()?));
            self.device.arena().groups().for_each(|group| self.set_membership(group, true));
        }
        self.socket.lock().clone()
    }

    fn deadline(&self) -> Option<Instant> {
        Some(self.soonest.load(SeqCst))
            .filter(|&nanos| nanos != NEVER)
            .map(|nanos| self.epoch + Duration::from_nanos(nanos))
    }

    fn serve(&self, wait_for_turn: bool) -> bool {
        let Some(mut intake) = (if wait_for_turn { Some(self.intake.lock()) } else { self.intake.try_lock() }) else {
            return false;
        };
        self.pay_debts();
        let socket = self.socket.lock().clone();
        let received = socket.is_some_and(|socket| intake.fill(socket.as_fd()));
        if received {
            self.dispatch(&intake);
        }
        self.run_timers();
        received
    }

    fn pay_debts(&self) {
        if self.has_owing.load(Acquire) && self.has_owing.swap(false, AcqRel) {
            std::iter::from_fn(|| self.owing.lock().pop()).for_each(|qp| qp.send_kept_ack());
        }
    }
}
