//! What a program's calls do to its ids' sockets.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Instant;

use agent::cm::{Call, ConnectRequest, Event, Family, Handle};
use proto::iwarp::{Depths, negotiate};
use rustix::io::Errno;
use sys::epoll::Interest;
use sys::tcp::Socket;
use verbs::Transport;
use wire::cm::Endpoint;

use super::{Dial, Sockets, Stage, unsupported};
use crate::cm::backend::Backend;
use crate::cm::entry::{Entry, PortOwner};
use crate::cm::manager::Manager;
use crate::cm::route::or_loopback;
use crate::cm::table::Table;
use crate::cm::{Error, Id, Result};
use crate::error::Error as VerbsError;
use crate::link::Owner;
use crate::link::iwarp::{self, Handover};

fn depths(endpoint: Endpoint) -> Depths {
    Depths { ird: endpoint.responder_resources, ord: endpoint.initiator_depth }
}

fn refusal(address: SocketAddr) -> impl Fn(Errno) -> Error {
    move |errno| Error::Tcp(address, io::Error::from(errno))
}

impl Id {
    pub(in crate::cm) fn bind_tcp(&self, address: SocketAddr) -> Result<()> {
        if self.with_entry(|entry| Ok(entry.transport))? != Transport::Rc {
            return Err(unsupported());
        }
        let port = self.open_socket(address)?;
        self.with_entry(|entry| {
            entry.hold(address, port, PortOwner::Socket);
            Ok(())
        })
    }

    /// Gives the id a socket on this address, unless it has one. Returns its port.
    pub(in crate::cm) fn open_socket(&self, address: SocketAddr) -> Result<u16> {
        self.with(|table| {
            if table.has_socket(self.handle) {
                return Ok(address.port());
            }
            let (entry, mut narrowed) = (table.entry(self.handle)?, address);
            if entry.is_iwarp_local_only() && address.ip().is_unspecified() {
                narrowed.set_ip(or_loopback(address.ip()));
            } else if entry.is_iwarp_local_only() && !address.ip().to_canonical().is_loopback() {
                return Err(VerbsError::LocalOnly.into());
            }
            let socket = Socket::bind(narrowed, entry.ipv6_only).map_err(refusal(address))?;
            let port = socket.address().map_err(refusal(address))?.port();
            let for_ipv4 = (narrowed != address && address.is_ipv6() && !entry.ipv6_only)
                .then(|| Socket::bind((Ipv4Addr::LOCALHOST, port).into(), false).map_err(refusal(address)));
            let stage = Stage::Bound(socket, for_ipv4.into_iter().collect::<Result<_>>()?);
            let sockets = match &mut table.sockets {
                Some(sockets) => sockets,
                empty => empty.insert(Sockets::start(&self.manager)?),
            };
            sockets.stages.insert(self.handle, stage);
            Ok(port)
        })
    }

    pub(in crate::cm) fn listen_tcp(&self, address: SocketAddr) -> Result<()> {
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            let traffic_class = entry.options.traffic_class;
            let is_narrowed =
                entry.is_iwarp_local_only() && address.ip().is_unspecified() && (address.is_ipv4() || !entry.ipv6_only);
            let mut of_further_ports =
                Vec::from_iter(entry.ports.on(Backend::Iwarp).flat_map(|local| local.port.ips()));
            of_further_ports.retain(|&ip| is_narrowed && ip.is_ipv4() && ip.is_loopback() && ip != Ipv4Addr::LOCALHOST);
            let Some(Sockets { stages, epoll, .. }) = &mut table.sockets else { return Err(Error::Destroyed) };
            let Some(Stage::Bound(first, further)) = stages.get_mut(&self.handle) else { return Err(Error::Destroyed) };
            of_further_ports
                .retain(|&ip| further.iter().all(|socket| socket.address().is_ok_and(|its| its.ip() != ip)));
            for ip in of_further_ports {
                further.push(Socket::bind((ip, address.port()).into(), false).map_err(refusal(address))?);
            }
            let listen = |socket: &Socket| {
                socket.set_traffic_class(traffic_class)?;
                socket.listen()?;
                epoll.watch(socket, self.handle.0, Interest::Input)
            };
            further.iter().chain([&*first]).try_for_each(listen).map_err(refusal(address))
        })
    }

    /// Runs `listen`, which is the agent's. An id on the wildcard then hears the process's iWARP devices as well.
    pub(in crate::cm) fn with_iwarp_listening_too(
        &self,
        address: SocketAddr,
        listen: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let hears_iwarp = self.with_entry(|entry| {
            let is_for_all =
                entry.source_ip().is_none() && entry.family == Family::Ip && entry.transport == Transport::Rc;
            Ok(is_for_all && entry.ports.on(Backend::Iwarp).next().is_some())
        })?;
        let opened =
            if hears_iwarp { self.open_socket(address).and_then(|_| self.listen_tcp(address)) } else { Ok(()) };
        opened.and_then(|()| listen()).inspect_err(|_| self.manager.with(|table| table.close_socket(self.handle)))
    }

    /// Gives the connection to the id's queue pair, if its handshake has reached that point. The queue pair must be
    /// started once the program has been told, so that it cannot hear of its end first.
    pub(in crate::cm) fn hand_stream_over(&self) -> Result<Option<Arc<dyn Owner>>> {
        let found = self.manager.with(|table| {
            let (entry, sockets) = (table.entries.get(&self.handle)?, table.sockets.as_ref()?);
            let (socket, negotiated) = match sockets.stages.get(&self.handle)? {
                Stage::Replied(socket, negotiated) => (socket, *negotiated),
                Stage::Requested(socket, request) => {
                    (socket, negotiate::accept(request, sockets.newest_revision, depths(entry.own), &[]).1)
                }
                _ => return None,
            };
            let (manager, handle) = (self.manager.clone(), self.handle);
            let on_close = Arc::new(move || manager.handle_closed(handle));
            Some((
                entry.own.qpn,
                entry.local.links.clone(),
                Handover { token: handle.0, on_close, socket: socket.clone(), peer: entry.destination?, negotiated },
            ))
        });
        let Some((qpn, links, made)) = found else { return Ok(None) };
        let qp = links.owners.upgrade().and_then(|owners| owners.find(qpn));
        let qp = qp.ok_or(VerbsError::invalid("qp_num", qpn.get(), "a queue pair of the id's device, on iWARP"))?;
        iwarp::attach(&links, &*qp, &made)?;
        Ok(Some(qp))
    }
}

impl Manager {
    /// A queue pair has closed the connection that this id made.
    fn handle_closed(&self, handle: Handle) {
        self.with(|table| {
            // The endpoint ends the stream, after any bytes that it still has for it.
            if let Stage::Open(socket) = table.sockets.as_mut()?.stages.get_mut(&handle)? {
                *socket = Weak::new();
            }
            table.call_tcp(handle, Call::Disconnect)
        });
    }
}

impl Entry {
    fn is_iwarp_local_only(&self) -> bool {
        self.ports.on(Backend::Iwarp).any(|local| local.process().settings.local_only)
    }
}

impl Table {
    fn has_socket(&self, handle: Handle) -> bool {
        self.sockets.as_ref().is_some_and(|sockets| sockets.stages.contains_key(&handle))
    }

    /// An id of either back end may have one.
    pub(in crate::cm) fn close_socket(&mut self, handle: Handle) {
        self.call_tcp(handle, Call::Release);
    }

    pub(in crate::cm) fn call_tcp(&mut self, handle: Handle, call: Call) -> Option<()> {
        let sockets = self.sockets.as_mut()?;
        let (newest, stage) = (sockets.newest_revision, sockets.stages.remove(&handle)?);
        // A new connection has room for a frame. If it has failed, its queue pair finds that out.
        match (call, stage) {
            (Call::Connect { connect_request: asked, .. }, Stage::Bound(socket, _)) => {
                let ConnectRequest { source, destination, handshake, private, .. } = *asked;
                let dial = Dial {
                    source: socket.address().unwrap_or(source),
                    socket: Some(socket),
                    destination,
                    revision: newest,
                    depths: depths(handshake?.endpoint),
                    private,
                    has_asked: false,
                    input: Vec::new(),
                    began: Instant::now(),
                };
                sockets.call_at(dial.began + sockets.timeout, handle);
                self.dial(handle, dial);
            }
            (Call::Accept { endpoint, private }, Stage::Requested(socket, request)) => {
                let _ = socket.send(&negotiate::accept(&request, newest, depths(endpoint), &private).0.encode());
                sockets.stages.insert(handle, Stage::Open(Arc::downgrade(&socket)));
                self.apply(handle, Event::Established);
            }
            (Call::Establish, Stage::Replied(socket, _)) => {
                sockets.stages.insert(handle, Stage::Open(Arc::downgrade(&socket)));
            }
            (call @ (Call::Reject { .. } | Call::Release), Stage::Requested(socket, request)) => {
                let private = if let Call::Reject { private, .. } = call { private } else { Vec::new() };
                let _ = socket.send(&negotiate::reject(&request, newest, &private).encode());
            }
            (Call::Disconnect | Call::Release, Stage::Open(socket)) => {
                socket.upgrade().inspect(|socket| socket.finish());
                self.apply(handle, Event::Disconnected);
            }
            (Call::Reject { .. } | Call::Release, _) => {}
            (_, stage) => _ = sockets.stages.insert(handle, stage),
        }
        Some(())
    }
}
