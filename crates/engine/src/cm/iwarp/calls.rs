//! What a program's calls do to its ids' sockets.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Instant;

use agent::cm::{Call, Handle, Offer};
use proto::iwarp::{Depths, negotiate};
use rustix::io::Errno;
use sys::tcp::{Interest, Socket};
use wire::cm::{CmEventType, Endpoint};

use super::{Dial, Sockets, Stage};
use crate::arena::slot_of;
use crate::cm::route::or_loopback;
use crate::cm::table::{Manager, Phase, Table, Tenure};
use crate::cm::{Detail, Error, Id, Parameters, Result};
use crate::link::iwarp::Handover;
use crate::{QueuePair, Transport};

fn depths(endpoint: Endpoint) -> Depths {
    Depths { ird: endpoint.responder_resources, ord: endpoint.initiator_depth }
}

fn refusal(address: SocketAddr) -> impl Fn(Errno) -> Error {
    move |errno| Error::Tcp(address, io::Error::from(errno))
}

impl Id {
    pub(in crate::cm) fn bind_tcp(self, address: SocketAddr) -> Result<()> {
        let (device, mut narrowed) = (self.device, address);
        if device.settings.local_only && address.ip().is_unspecified() {
            narrowed.set_ip(or_loopback(address.ip()));
        } else if device.settings.local_only && !address.ip().to_canonical().is_loopback() {
            return Err(crate::Error::LocalOnly.into());
        }
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            entry.phase.require(&[Phase::Idle])?;
            if entry.transport != Transport::Rc {
                return Err(crate::Error::Unsupported(crate::link::NOT_ON_IWARP).into());
            }
            let socket = Socket::bind(narrowed, entry.ipv6_only).map_err(refusal(address))?;
            let port = socket.address().map_err(refusal(address))?.port();
            let second = (narrowed != address && address.is_ipv6() && !entry.ipv6_only)
                .then(|| Socket::bind((Ipv4Addr::LOCALHOST, port).into(), false).map_err(refusal(address)));
            let stage = Stage::Bound(socket, second.transpose()?);
            let sockets = match &mut table.sockets {
                Some(sockets) => sockets,
                empty => empty.insert(Sockets::start(device)?),
            };
            sockets.stages.insert(self.handle, stage);
            table.entry(self.handle).map(|entry| entry.hold(address, port, Tenure::Socket))
        })
    }

    pub(in crate::cm) fn listen_tcp(self, address: SocketAddr) -> Result<()> {
        self.with(|table| {
            let Some(Sockets { stages, poller, .. }) = &table.sockets else { return Err(Error::Destroyed) };
            let Some(Stage::Bound(first, second)) = stages.get(&self.handle) else { return Err(Error::Destroyed) };
            let listen = |socket: &Socket| {
                socket.listen()?;
                poller.remove(socket);
                poller.add(socket, self.handle.0, Interest::IN | Interest::ET)
            };
            second.iter().chain([first]).try_for_each(listen).map_err(refusal(address))
        })
    }

    /// Gives the connection to the id's queue pair, if its handshake has reached that point. The queue pair must be
    /// started once the program has been told, so that news of its end cannot come first.
    pub(in crate::cm) fn hand_stream_over(self) -> Result<Option<Arc<QueuePair>>> {
        let found = self.device.cm.with(|table| {
            let (entry, sockets) = (table.entries.get(&self.handle)?, table.sockets.as_ref()?);
            let (socket, terms) = match sockets.stages.get(&self.handle)? {
                Stage::Replied(socket, terms) => (socket, *terms),
                Stage::Requested(socket, request) => {
                    (socket, negotiate::accept(request, sockets.newest_revision, depths(entry.own), &[]).1)
                }
                _ => return None,
            };
            Some((
                entry.own.qpn,
                Handover { handle: self.handle, socket: socket.clone(), peer: entry.destination?, terms },
            ))
        });
        let Some((qpn, made)) = found else { return Ok(None) };
        let qp = self.device.qps.get(slot_of(qpn)).filter(|qp| qp.qpn == qpn);
        let qp = qp.ok_or(crate::Error::invalid("qp_num", qpn.get(), "a queue pair of this process, on iWARP"))?;
        qp.attach_stream(made)?;
        Ok(Some(qp))
    }
}

impl Manager {
    /// A queue pair has closed the connection that this id made.
    pub fn hear_closed(&self, handle: Handle) {
        self.with(|table| {
            // The endpoint ends the stream, after any bytes that it still has for it.
            if let Stage::Open(socket) = table.sockets.as_mut()?.stages.get_mut(&handle)? {
                *socket = Weak::new();
            }
            table.call_tcp(handle, Call::Disconnect)
        });
    }
}

impl Table {
    pub(in crate::cm) fn call_tcp(&mut self, handle: Handle, call: Call) -> Option<()> {
        let sockets = self.sockets.as_mut()?;
        let (newest, stage) = (sockets.newest_revision, sockets.stages.remove(&handle)?);
        // A new connection has room for a frame. If it has failed, its queue pair finds that out.
        match (call, stage) {
            (Call::Connect { offer, .. }, Stage::Bound(socket, _)) => {
                let Offer { source, destination, handshake, private, .. } = *offer;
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
                self.announce(handle, Phase::Established, CmEventType::Established, 0, Detail::None);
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
                let detail = Detail::Connection(Parameters::default());
                self.announce(handle, Phase::Timewait, CmEventType::Disconnected, 0, detail);
            }
            (Call::Reject { .. } | Call::Release, _) => {}
            (_, stage) => _ = sockets.stages.insert(handle, stage),
        }
        Some(())
    }

    pub(in crate::cm) fn announce(
        &mut self,
        handle: Handle,
        phase: Phase,
        kind: CmEventType,
        status: i32,
        detail: Detail,
    ) {
        if let Some(entry) = self.entries.get_mut(&handle) {
            entry.phase = phase;
            self.raise(handle, kind, status, detail);
        }
    }
}
