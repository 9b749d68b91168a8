//! An id's life apart from its connection: its address, route, options and channel.

use std::net::{Ipv4Addr, SocketAddr};

use agent::cm::{Call, Handle, PortError};
use wire::cm::{CmEventType, Path, PortSpace};

use super::route::{or_loopback, source_for};
use super::table::{Backlog, Entry, Phase, Table, Tenure};
use super::{Channel, Detail, Error, Result};
use crate::device::Device;
use crate::{LinkKind, Port, Transport, report};

/// Linux's `max_backlog`.
const MAX_BACKLOG: usize = 1024;

/// `struct rdma_cm_id`. It lasts until [`Id::destroy`].
#[derive(Clone, Copy)]
pub struct Id {
    pub(super) device: &'static Device,
    pub(super) handle: Handle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdOption {
    TrafficClass(u8),
    ReuseAddress(bool),
    Ipv6Only(bool),
    AckTimeout(u8),
}

/// Where an id stands.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub transport: Transport,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    /// Present once the address is resolved.
    pub path: Option<Path>,
    /// On InfiniBand, present once the route is resolved.
    pub subnet: Option<super::SubnetPath>,
}

impl Id {
    /// `transport` matters in [`PortSpace::Ib`] alone: the other spaces are for connections or for datagrams.
    pub fn new(channel: &Channel, space: PortSpace, transport: Transport) -> Self {
        let transport = match space {
            PortSpace::Udp | PortSpace::Ipoib => Transport::Ud,
            PortSpace::Tcp if transport == Transport::Ud => Transport::Rc,
            _ => transport,
        };
        channel.device.cm.with(|table| {
            let handle = Handle(table.next_number());
            table.entries.insert(handle, Entry::new(channel.bell.clone(), space, transport));
            Self { device: channel.device, handle }
        })
    }

    pub(super) fn is_iwarp(self) -> bool {
        self.device.settings.link == LinkKind::Iwarp
    }

    pub(super) fn with<T>(self, action: impl FnOnce(&mut Table) -> Result<T>) -> Result<T> {
        self.device.cm.with(action)
    }

    pub(super) fn with_entry<T>(self, action: impl FnOnce(&mut Entry) -> Result<T>) -> Result<T> {
        self.with(|table| action(table.entry(self.handle)?))
    }

    /// Sets the number by which events name the id.
    pub fn set_token(self, token: usize) -> Result<()> {
        self.with(|table| table.entry(self.handle).map(|entry| entry.token = token))
    }

    pub fn route(self) -> Result<Route> {
        self.with_entry(|entry| {
            let Entry { transport, source, destination, .. } = *entry;
            Ok(Route { transport, source, destination, path: entry.path(), subnet: entry.subnet })
        })
    }

    pub fn set_option(self, option: IdOption) -> Result<()> {
        self.with_entry(|entry| {
            match option {
                IdOption::TrafficClass(class) => entry.traffic_class = class,
                IdOption::ReuseAddress(true) if entry.phase != Phase::Listening => entry.reuse = true,
                IdOption::ReuseAddress(reuse) => entry.phase.require(&[Phase::Idle]).map(|()| entry.reuse = reuse)?,
                IdOption::Ipv6Only(only) => {
                    entry.phase.require(&[Phase::Idle, Phase::Bound])?;
                    entry.ipv6_only = only;
                }
                IdOption::AckTimeout(_) if entry.transport == Transport::Ud => {
                    return Err(crate::Error::Rule("an id for datagrams has no ACK timeout").into());
                }
                IdOption::AckTimeout(timeout) => {
                    crate::Error::at_most("the ACK timeout", timeout, 31, "a 5-bit field")?;
                    (entry.ack_timeout, entry.keeps_ack_timeout) = (timeout, true);
                }
            }
            Ok(())
        })?;
        // The agent holds the options that decide who may share a bound id's port.
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            if let (Some(source), Tenure::Agent, Phase::Bound) = (entry.source, entry.tenure, entry.phase) {
                let call = Call::RestorePort(entry.binding(source), None);
                table.call(self.handle, call);
            }
            Ok(())
        })
    }

    pub fn bind(self, address: SocketAddr) -> Result<()> {
        check_local(address)?;
        if self.is_iwarp() {
            return self.bind_tcp(address);
        }
        let binding = self.with_entry(|entry| entry.phase.require(&[Phase::Idle]).map(|()| entry.binding(address)))?;
        let record = |table: &mut Table, port| {
            if let Ok(entry) = table.entry(self.handle) {
                entry.hold(address, port, Tenure::Agent);
            }
        };
        self.device.cm.ask(self.handle, Call::Bind(binding), record).map_err(|error| refusal(error, address))
    }

    /// A `backlog` of zero stands for the most. An id that is not bound gets any port of the IPv4 wildcard.
    pub fn listen(self, backlog: usize) -> Result<()> {
        if self.with_entry(|entry| Ok(entry.phase))? == Phase::Idle {
            self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        // A request may overtake the answer, so the id listens first.
        let (service, address) = self.with_entry(|entry| {
            entry.phase.require(&[Phase::Bound, Phase::Listening])?;
            let address = entry.source.filter(|_| matches!(entry.tenure, Tenure::Agent | Tenure::Socket));
            let address =
                address.ok_or(crate::Error::Rule("the id has its port for connecting: listen on a new id"))?;
            let room = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
            entry.backlog.get_or_insert_with(|| Box::new(Backlog { room, ..Backlog::default() }));
            entry.phase = Phase::Listening;
            Ok((entry.service(), address))
        })?;
        let undo = |error| {
            self.with_entry(|entry| {
                (entry.phase, entry.backlog) = (Phase::Bound, None);
                Err(error)
            })
        };
        if self.is_iwarp() {
            return self.listen_tcp(address).or_else(undo);
        }
        if self.device.settings.always_wire || !address.ip().to_canonical().is_loopback() {
            match self.device.open_wire() {
                Ok(_) | Err(crate::Error::LocalOnly) => {}
                Err(error) => report("wire", format_args!("the listener on {address} hears this host only: {error}")),
            }
        }
        self.device.cm.ask(self.handle, Call::Listen(service), |_, _| ()).or_else(|error| undo(refusal(error, address)))
    }

    /// Ends in ADDR_RESOLVED or ADDR_ERROR. `source` counts only for an id that is not bound.
    pub fn resolve_address(self, source: Option<SocketAddr>, mut destination: SocketAddr) -> Result<()> {
        if destination.ip().is_unspecified() {
            destination.set_ip(or_loopback(destination.ip()));
        }
        let (phase, bound) = self.with_entry(|entry| Ok((entry.phase, entry.source)))?;
        phase.require(&[Phase::Idle, Phase::Bound])?;
        let mut source = bound.or(source).unwrap_or(SocketAddr::new(wildcard_like(destination), 0));
        let (from, to) = (source.ip().to_canonical(), destination.ip().to_canonical());
        if !from.is_unspecified() && from.is_ipv4() != to.is_ipv4() {
            return Err(Error::MixedFamilies { from, to });
        }
        if phase == Phase::Idle && (source.port() != 0 || self.is_iwarp() || !self.lease(source)?) {
            self.bind(source)?;
        }
        let needs_wire = !to.is_multicast() && !self.device.stays_here(to.into());
        let opened = if self.device.is_port_down() {
            Err(crate::Error::PortDown.into())
        } else if self.is_iwarp() {
            match to {
                _ if to.is_multicast() => Err(crate::Error::Unsupported(crate::link::NOT_ON_IWARP).into()),
                _ if self.device.settings.local_only && !to.is_loopback() => {
                    Err(Error::NoWire(to, crate::Error::LocalOnly))
                }
                _ => Ok(()),
            }
        } else if needs_wire {
            self.device.open_wire().map(drop).map_err(|error| Error::NoWire(to, error))
        } else {
            Ok(())
        };
        let routed =
            opened.and_then(|()| source_for(to)).inspect_err(|error| report("RDMA_CM_EVENT_ADDR_ERROR", error));
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            let (kind, status) = match routed {
                Ok(ip) => {
                    source = entry.source.unwrap_or(source);
                    if from.is_unspecified() {
                        source.set_ip(if ip == to { destination.ip() } else { ip });
                    }
                    (entry.source, entry.destination) = (Some(source), Some(destination));
                    entry.phase = Phase::AddressResolved;
                    (CmEventType::AddrResolved, 0)
                }
                Err(error) => (CmEventType::AddrError, -error.errno()),
            };
            table.raise(self.handle, kind, status, Detail::None);
            Ok(())
        })
    }

    /// Returns whether it got an ephemeral port without the agent.
    fn lease(self, source: SocketAddr) -> Result<bool> {
        check_local(source)?;
        self.with(|table| {
            let space = table.entry(self.handle)?.space;
            let Some(port) = table.line.lease(space) else { return Ok(false) };
            table.entry(self.handle)?.hold(source, port, Tenure::Lease);
            Ok(true)
        })
    }

    pub fn resolve_route(self) -> Result<()> {
        self.ask_for_path()?;
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            entry.phase.require(&[Phase::AddressResolved])?;
            entry.phase = Phase::RouteResolved;
            table.raise(self.handle, CmEventType::RouteResolved, 0, Detail::None);
            Ok(())
        })
    }

    /// Queues an event that the connection manager itself makes nothing of.
    pub fn write_event(self, kind: CmEventType, status: i32, argument: u64) -> Result<()> {
        self.with(|table| {
            table.entry(self.handle)?;
            table.raise(self.handle, kind, status, Detail::Argument(argument));
            Ok(())
        })
    }

    /// Moves the id and its waiting events, then waits until those already taken are acknowledged.
    pub fn migrate(self, channel: &Channel) -> Result<()> {
        if !std::ptr::eq(self.device, channel.device) {
            return Err(crate::Error::OtherContext("channel").into());
        }
        let ledger = self.with(|table| {
            let events = self.device.cm.withdraw(table, self.handle);
            let entry = table.entry(self.handle)?;
            entry.channel = channel.bell.clone();
            // Events from the new channel go on a new ledger, so that they cannot prolong the wait.
            let ledger = std::mem::take(&mut entry.ledger);
            events.into_iter().for_each(|event| table.enqueue(self.handle, event));
            Ok(ledger)
        })?;
        ledger.wait("rdma_migrate_id", "rdma_ack_cm_event");
        Ok(())
    }

    /// Frees its port, tells its peer, refuses the requests that it has not handed over, and waits until the events
    /// that the program holds are acknowledged.
    pub fn destroy(self) {
        let cm = &self.device.cm;
        let Some(entry) = cm.with(|table| {
            let mut untaken = cm.withdraw(table, self.handle);
            let mut entry = table.forget(self.handle)?;
            untaken.extend(entry.backlog.take().into_iter().flat_map(|backlog| backlog.waiting));
            untaken.iter().for_each(|event| drop(table.forget(event.handle)));
            Some(entry)
        }) else {
            return;
        };
        if entry.tenure == Tenure::Agent {
            let _ = cm.ask(self.handle, Call::Unbind, |_, _| ());
        }
        entry.ledger.wait("rdma_destroy_id", "rdma_ack_cm_event");
    }
}

impl Entry {
    pub(super) fn hold(&mut self, mut address: SocketAddr, port: u16, tenure: Tenure) {
        address.set_port(port);
        (self.source, self.tenure, self.phase) = (Some(address), tenure, Phase::Bound);
    }
}

impl Table {
    /// The id must have no events on a channel.
    pub(super) fn forget(&mut self, handle: Handle) -> Option<Entry> {
        let entry = self.entries.remove(&handle)?;
        if entry.has_connection || entry.tenure == Tenure::Socket {
            self.call(handle, Call::Release);
        }
        if let (Some(source), Tenure::Lease) = (entry.source, entry.tenure) {
            self.line.end_lease(entry.space, source.port());
        }
        Some(entry)
    }
}

fn wildcard_like(address: SocketAddr) -> std::net::IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { std::net::Ipv6Addr::UNSPECIFIED.into() }
}

fn check_local(address: SocketAddr) -> Result<()> {
    let ip = address.ip().to_canonical();
    if ip.is_unspecified() || Port::get().is_local(ip.into()) { Ok(()) } else { Err(Error::NotLocal(ip)) }
}

fn refusal(error: PortError, address: SocketAddr) -> Error {
    match error {
        PortError::InUse => Error::InUse(address),
        PortError::NoneFree => Error::NoPortFree,
    }
}
