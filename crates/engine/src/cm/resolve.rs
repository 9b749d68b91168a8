//! Resolves addresses, and keeps the ids that wait for the network: for a neighbour to answer, or for another fabric to
//! let go of the RoCE port. The device's control thread tries those again.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use agent::PortError;
use agent::cm::Handle;
use sys::Unpoisoned;
use sys::network::NextHop;
use sys::udp::{IpFields, SendSocket};
use wire::Mtu;
use wire::cm::CmEventType;

use super::entry::Phase;
use super::manager::Manager;
use super::route::{find_route, scope_of, with_scopes};
use super::{Detail, Error, Result};
use crate::error::Error as VerbsError;
use crate::report::report;

/// The pause between two attempts is a part of the time waited so far, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A fabric that has ended keeps the port while it repeats its last disconnect requests, which takes less than this.
const PORT_GRACE: Duration = Duration::from_secs(4);
const DISCARD_PORT: u16 = 9;

/// An id that waits for the network.
pub(super) struct Wait {
    handle: Handle,
    kind: WaitKind,
    since: Instant,
    /// When to try again.
    due: Instant,
    deadline: Option<Instant>,
}

enum WaitKind {
    Address {
        source: SocketAddr,
        destination: SocketAddr,
    },
    /// A listener waits for the RoCE port as long as it lives, and says so once at its deadline.
    Port {
        address: SocketAddr,
        is_reported: bool,
    },
}

fn is_port_taken(error: &VerbsError) -> bool {
    matches!(error, VerbsError::Port(PortError::OtherFabric | PortError::InUse))
}

impl Manager {
    /// Raises ADDR_RESOLVED or ADDR_ERROR. Without a timeout it does so at once, and asks no neighbour.
    pub(super) fn resolve(
        &self,
        handle: Handle,
        source: SocketAddr,
        destination: SocketAddr,
        timeout: Option<Duration>,
    ) {
        let since = Instant::now();
        let kind = WaitKind::Address { source, destination };
        self.start(Wait { handle, kind, since, due: since, deadline: timeout.map(|timeout| since + timeout) });
    }

    /// Opens the wire for a listener, now or as soon as the port is free.
    pub(super) fn open_wire_for(&self, handle: Handle, address: SocketAddr) {
        let since = Instant::now();
        self.start(Wait {
            handle,
            kind: WaitKind::Port { address, is_reported: false },
            since,
            due: since,
            deadline: Some(since + PORT_GRACE),
        });
    }

    fn start(&self, mut wait: Wait) {
        let watcher = self.watcher.upgrade();
        wait.deadline = wait.deadline.filter(|_| watcher.is_some());
        if self.attempt(&mut wait) {
            self.waits.locked().push(wait);
            watcher.map(|watcher| watcher.wake());
        }
    }

    /// Tries again what is due, and returns how soon to come back.
    pub fn advance_waits(&self) -> Option<Duration> {
        let mut waits = self.waits.locked();
        waits.retain_mut(|wait| wait.due > Instant::now() || self.attempt(wait));
        waits.iter().map(|wait| wait.due.saturating_duration_since(Instant::now())).min()
    }

    /// Returns whether the id goes on waiting.
    fn attempt(&self, wait: &mut Wait) -> bool {
        if self.with(|table| table.entry(wait.handle).is_err()) {
            return false;
        }
        let now = Instant::now();
        let has_time = wait.deadline.is_some_and(|deadline| now < deadline);
        wait.due = now + ((now - wait.since) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        wait.due = wait.deadline.map_or(wait.due, |deadline| deadline.min(wait.due));
        match wait.kind {
            WaitKind::Address { source, destination } => {
                match self.find(wait.handle, source, destination, wait.deadline.is_some()) {
                    Err(Error::NoNeighbour(_)) if has_time => true,
                    Err(Error::NoWire(_, error)) if has_time && is_port_taken(&error) => true,
                    found => {
                        self.finish(wait.handle, source, destination, found);
                        false
                    }
                }
            }
            WaitKind::Port { address, ref mut is_reported } => match self.links.open_roce() {
                Ok(_) | Err(VerbsError::LocalOnly) => false,
                Err(error) => {
                    wait.deadline = wait.deadline.filter(|_| has_time);
                    let may_end_soon = has_time && is_port_taken(&error);
                    if !may_end_soon && !std::mem::replace(is_reported, true) {
                        report("wire", format_args!("the listener on {address} hears this host only: {error}"));
                    }
                    is_port_taken(&error)
                }
            },
        }
    }

    fn find(
        &self,
        handle: Handle,
        source: SocketAddr,
        destination: SocketAddr,
        asks_neighbour: bool,
    ) -> Result<(IpAddr, Mtu)> {
        let (local, node_gid) =
            self.with(|table| table.entry(handle).map(|entry| (entry.local.clone(), entry.node_gid)))?;
        let (process, port, to) = (local.process(), &local.port, destination.ip().to_canonical());
        if process.arena.is_removed() {
            return Err(VerbsError::DeviceRemoved(process.settings.name().into()).into());
        } else if local.is_down() {
            return Err(VerbsError::PortDown.into());
        } else if let Some(own) = node_gid {
            // Whether a node has that GID is a question for the SA, which `resolve_route` asks.
            return Ok((own, port.mtu()));
        }
        local.backend().open_way_to(&local, to)?;
        let bound = Some(source.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
        let (from, mtu) = find_route(port, bound, destination)?;
        if asks_neighbour && !to.is_multicast() && !port.is_local(to.into()) {
            let scope = with_scopes(port, SocketAddr::new(from, 0), destination).1.and_then(scope_of);
            self.check_neighbour(from, to, scope)?;
        }
        Ok((from, mtu))
    }

    /// Where the kernel will not say, the neighbour is taken to be there.
    fn check_neighbour(&self, from: IpAddr, to: IpAddr, scope: Option<u32>) -> Result<()> {
        let Ok(hop) = NextHop::towards(from, to, scope) else { return Ok(()) };
        let must_answer = self.process.ports[0].interface(hop.interface).is_some_and(|on| on.resolves_neighbours);
        if !must_answer || hop.is_resolved().unwrap_or(true) {
            return Ok(());
        }
        // Without privilege, only a packet makes the kernel ask for a neighbour.
        let discard = SocketAddr::new(to, DISCARD_PORT);
        let _ =
            SendSocket::new(from, hop.interface).and_then(|socket| socket.send(discard, IpFields::default(), &[], 0));
        if hop.is_resolved().unwrap_or(true) { Ok(()) } else { Err(Error::NoNeighbour(hop.ip)) }
    }

    fn finish(&self, handle: Handle, mut source: SocketAddr, destination: SocketAddr, found: Result<(IpAddr, Mtu)>) {
        let found = found.inspect_err(|error| report("RDMA_CM_EVENT_ADDR_ERROR", error));
        self.with(|table| {
            let Ok(entry) = table.entry(handle) else { return };
            let (phase, kind, status) = match found {
                Ok((ip, mtu)) => {
                    if source.ip().to_canonical().is_unspecified() {
                        source.set_ip(if ip == destination.ip().to_canonical() { destination.ip() } else { ip });
                    }
                    (entry.source, entry.destination) = with_scopes(&entry.local.port, source, destination);
                    entry.mtu = mtu;
                    (Phase::AddressResolved, CmEventType::AddrResolved, 0)
                }
                Err(error) => (Phase::Bound, CmEventType::AddrError, -error.errno()),
            };
            entry.phase = phase;
            table.raise(handle, kind, status, Detail::None);
        });
    }

    /// Tells each id on one of these addresses that its interface has a new hardware address.
    pub fn announce_address_change(&self, addresses: &[IpAddr]) {
        self.announce(CmEventType::AddrChange, |ip| addresses.contains(&ip));
    }
}
