//! Making and ending connections, through the engine's connection manager.
//!
//! Two connectionless endpoints that first send at the same moment make two connections, and keep both. Each sends its
//! requests on one alone, which keeps them in order, and answers on the connection that asked.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use engine::cm::{self, Detail, Parameters};
use engine::{LinkKind, Settings, Transport, report};
use wire::cm::{CmEventType, PortSpace, RejectReason};

use crate::addresses::Peer;
use crate::connection::{Connection, Phase, Work};
use crate::domain::State;
use crate::flags::RMA_EVENT;
use crate::frame::{Header, Kind};
use crate::limits::{MAX_CONNECTION_DATA, MAX_EAGER};
use crate::terms::own_address;
use crate::{Endpoint, EndpointKind, Error, Event, EventFailure, Fault, Result, Role};

/// The news that a peer has closed can overtake its last acknowledgements, which take another way.
const GRACE: Duration = Duration::from_millis(100);

/// A handshake's private data. Its first byte changes with the protocol, so that unlike ends refuse each other.
pub(crate) enum ConnectData {
    /// From a connectionless endpoint: where it listens, and the receive context that it wants. A transmit context
    /// receives nothing, so its connection is one-way.
    Name { name: SocketAddr, context: u16, is_one_way: bool },
    /// From a connected endpoint: the program's own bytes.
    Data(Vec<u8>),
}

impl ConnectData {
    const NAME: u8 = 0xf3;
    const DATA: u8 = 0xf4;

    /// What does not fit is dropped, as fi_cm(3) requires.
    pub fn with_data(data: &[u8]) -> Vec<u8> {
        let data = &data[..data.len().min(MAX_CONNECTION_DATA)];
        [&[Self::DATA, data.len() as u8], data].concat()
    }

    fn with_name(name: SocketAddr, context: u16, is_one_way: bool) -> Vec<u8> {
        [
            &[Self::NAME, is_one_way.into()][..],
            &context.to_be_bytes(),
            &name.port().to_be_bytes(),
            &wire::Gid::from(name.ip()).0,
        ]
        .concat()
    }

    pub fn of(event: &cm::Event) -> Option<Self> {
        let Detail::Connection(parameters) = &event.detail else { return None };
        match parameters.private[..] {
            [Self::DATA, length, ref rest @ ..] => Some(Self::Data(rest.get(..length.into())?.to_vec())),
            [Self::NAME, is_one_way, context_high, context_low, high, low, ref rest @ ..] => {
                let ip = Ipv6Addr::from(*rest.first_chunk::<16>()?).to_canonical();
                let (name, context) =
                    ((ip, u16::from_be_bytes([high, low])).into(), u16::from_be_bytes([context_high, context_low]));
                Some(Self::Name { name, context, is_one_way: is_one_way != 0 })
            }
            _ => None,
        }
    }
}

/// What an id belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    Listener(usize),
    Connection(usize),
}

impl From<Token> for usize {
    fn from(token: Token) -> Self {
        match token {
            Token::Listener(endpoint) => endpoint << 1,
            Token::Connection(key) => key << 1 | 1,
        }
    }
}

impl From<usize> for Token {
    fn from(number: usize) -> Self {
        if number & 1 == 0 { Self::Listener(number >> 1) } else { Self::Connection(number >> 1) }
    }
}

pub(crate) fn bind(channel: &cm::Channel, source: SocketAddr) -> Result<cm::Id> {
    let id = cm::Id::new(channel, PortSpace::Tcp, Transport::Rc);
    id.bind(source).map_err(cm::Error::for_sockets).inspect_err(|_| id.destroy())?;
    Ok(id)
}

/// The address at which peers reach a bound id.
pub(crate) fn name_of(id: &cm::Id, settings: &Settings) -> Result<SocketAddr> {
    let bound = id.route()?.source.ok_or(Error::State("the endpoint has no address"))?;
    let ip = if bound.ip().is_unspecified() { own_address(settings, bound.is_ipv6()) } else { bound.ip() };
    Ok((ip, bound.port()).into())
}

impl State {
    /// Takes over `id`, even if it fails. `shake` starts the handshake or answers it.
    fn add_connection(
        &mut self,
        (endpoint, peer): (usize, Peer),
        id: cm::Id,
        shake: impl FnOnce(&Connection) -> cm::Result<()>,
    ) -> Result<usize> {
        let (key, settings) = (self.connections.vacant_key(), &self.device.settings);
        let is_local = settings.link != LinkKind::Iwarp
            && !settings.always_wire
            && id.route().is_ok_and(|route| route.destination.is_some_and(|to| id.port().is_local(to.ip().into())));
        let made =
            Connection::new(&self.device, key, (endpoint, peer), id.clone(), is_local).inspect_err(|_| id.destroy())?;
        self.connections.insert(made);
        self.connections[key].counts_rma = self.endpoints[endpoint].caps & RMA_EVENT != 0;
        if let Err(error) = self.connections[key].prepare().and_then(|()| Ok(shake(&self.connections[key])?)) {
            self.remove_connection(key);
            return Err(error);
        }
        let routes = &mut self.endpoints[endpoint].routes;
        routes.resize(routes.len().max(peer.0 as usize + 1), None);
        routes[peer.0 as usize].get_or_insert(key);
        Ok(key)
    }

    fn connect(&mut self, ends: (usize, Peer), id: cm::Id, to: SocketAddr, connect_data: &[u8]) -> Result<usize> {
        // Both steps end at once. The first says on stderr why it has failed, and the second then refuses.
        let resolved = id.resolve_address(None, to).and_then(|()| {
            id.resolve_route().map_err(|_| cm::Error::NoRoute(to.ip(), rustix::io::Errno::HOSTUNREACH.into()))
        });
        resolved.inspect_err(|_| id.destroy())?;
        let parameters = Parameters { private: connect_data, ..Parameters::generous() };
        self.add_connection(ends, id.clone(), |connection| id.connect(parameters, Some(&connection.qp)))
    }

    fn accept(&mut self, ends: (usize, Peer), id: cm::Id, connect_data: &[u8]) -> Result<usize> {
        let parameters = Parameters { private: connect_data, ..Parameters::generous() };
        self.add_connection(ends, id.clone(), |connection| id.accept(parameters, Some(&connection.qp)))
    }

    /// For a connectionless endpoint that has no route to `peer`.
    #[cold]
    pub fn connect_on_demand(&mut self, endpoint: usize, peer: Peer) -> Result<usize> {
        sys::with_enough_stack(|| self.connect_to_peer(endpoint, peer))
    }

    #[inline(never)]
    fn connect_to_peer(&mut self, endpoint: usize, peer: Peer) -> Result<usize> {
        let owner = self.endpoints[endpoint].parent.unwrap_or(endpoint);
        let name = name_of(&self.id_of(owner)?, &self.device.settings)?;
        let connect_data =
            ConnectData::with_name(name, self.peers.context(peer), self.endpoints[endpoint].role == Role::Transmit);
        let id = cm::Id::new(&self.device.cm, PortSpace::Tcp, Transport::Rc);
        let key = self.connect((endpoint, peer), id, self.peers.scoped_name(peer), &connect_data)?;
        self.send_names(key, owner).map(|()| key)
    }

    /// An endpoint that listens on every address lists them, as the peer's program may know it by any.
    fn send_names(&mut self, key: usize, owner: usize) -> Result<()> {
        let bound = self.endpoints[owner].source.ip();
        if !bound.is_unspecified() {
            return Ok(());
        }
        let id = self.id_of(owner)?;
        let (name, port) = (name_of(&id, &self.device.settings)?, id.port());
        let is_near = port.is_local(self.peers.name(self.connections[key].peer).ip().into());
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let others = port.ips().into_iter().chain(loopback);
        let others = others.filter(|ip| (bound.is_ipv6() || ip.is_ipv4()) && (is_near || !ip.is_loopback()));
        let addresses = [name.ip()].into_iter().chain(others).take(MAX_EAGER / 16).flat_map(|ip| wire::Gid::from(ip).0);
        let body: Vec<_> = name.port().to_le_bytes().into_iter().chain(addresses).collect();
        let header = Header { kind: Kind::Names, ..Header::default() };
        self.connections[key].reply(Work::frame(&header, body.len(), |to| to.copy_from_slice(&body)));
        Ok(())
    }

    pub fn take_names(&mut self, key: usize, body: &[u8]) -> Option<()> {
        let (&port, addresses) = body.split_first_chunk()?;
        let names =
            addresses.as_chunks().0.iter().map(|&ip| (Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes(port)));
        let mut aliases: Vec<_> = names.map(|name| self.peers.intern(name.into()).ok()).collect::<Option<_>>()?;
        let identity = *aliases.first()?;
        aliases.retain(|&alias| alias != identity);
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.matcher.merge_sources(&aliases, identity));
        self.peers.set_aliases(identity, aliases);
        self.connections[key].source = identity;
        Some(())
    }

    fn accept_on_demand(&mut self, listener: usize, endpoint: usize, name: SocketAddr, id: cm::Id) -> Result<usize> {
        let peer = self.peers.intern(name).inspect_err(|_| id.destroy())?;
        self.peers.forget_alias(peer);
        let key = self.accept((endpoint, peer), id, &[ConnectData::NAME])?;
        self.send_names(key, listener).map(|()| key)
    }

    pub fn handle_cm_event(&mut self, mut event: cm::Event) {
        match (Token::from(event.token), event.kind) {
            (Token::Listener(endpoint), CmEventType::ConnectRequest) => {
                event.settle(None);
                let (id, connect_data) = (event.id.clone(), ConnectData::of(&event));
                drop(event);
                let Some(ConnectData::Name { name, context, is_one_way }) = connect_data else { return id.destroy() };
                let Some(receiver) = self.receive_context(endpoint, context) else { return id.destroy() };
                match self.accept_on_demand(endpoint, receiver, name, id) {
                    Ok(key) if is_one_way => self.unroute(key),
                    Ok(_) | Err(Error::Cm(cm::Error::Withdrawn)) => {}
                    Err(error) => report("libfabric", format_args!("cannot accept a connection from {name}: {error}")),
                }
            }
            (Token::Connection(key), _) if self.connections.contains(key) => self.hear_of(key, event),
            _ => {}
        }
    }

    fn hear_of(&mut self, key: usize, mut event: cm::Event) {
        let connection = &self.connections[key];
        // The program knows nothing of a connection on demand, so a peer that gives one up deserves no line.
        let is_withdrawn = (event.kind, event.status) == (CmEventType::Rejected, RejectReason::Timeout as i32)
            && self.endpoints[connection.endpoint].kind == EndpointKind::Connectionless;
        if !is_withdrawn {
            // A refused queue pair is about to be destroyed, and flushing it first would only add a line on stderr.
            event.settle((event.kind == CmEventType::ConnectResponse).then_some(&connection.qp as _));
        }
        let data = if let Some(ConnectData::Data(data)) = ConnectData::of(&event) { data } else { Vec::new() };
        let kind = event.kind;
        drop(event);
        match kind {
            CmEventType::Established => self.open(key, data),
            CmEventType::Rejected => self.refuse(key, Fault::Refused, data),
            CmEventType::Unreachable | CmEventType::ConnectError => self.refuse(key, Fault::Unreachable, data),
            CmEventType::Disconnected => {
                let grace = if connection.in_progress == 0 { Duration::ZERO } else { GRACE };
                self.begin_close(key, Fault::Closed, grace);
            }
            _ => {}
        }
    }

    fn tell(&self, endpoint: usize, event: impl FnOnce(crate::EndpointHandle) -> Result<Event, EventFailure>) {
        let endpoint = &self.endpoints[endpoint];
        if let (EndpointKind::Connected, Some((events, handle))) = (endpoint.kind, &endpoint.events) {
            events.push(event(*handle));
        }
    }

    /// The handshake has ended, or a frame has shown that the peer's side of it has.
    #[cold]
    pub fn open(&mut self, key: usize, data: Vec<u8>) {
        let connection = &mut self.connections[key];
        if connection.phase == Phase::Connecting {
            (connection.phase, connection.was_open) = (Phase::Open, true);
            let endpoint = connection.endpoint;
            self.tell(endpoint, |endpoint| Ok(Event::Connected(endpoint, data)));
            self.flush(key);
        }
    }

    fn refuse(&mut self, key: usize, fault: Fault, data: Vec<u8>) {
        self.connections[key].reject_data = data;
        self.begin_close(key, fault, Duration::ZERO);
    }

    /// Sends nothing more on a connection, and has it cleared away after `grace`.
    #[cold]
    pub fn begin_close(&mut self, key: usize, fault: Fault, grace: Duration) {
        if std::mem::replace(&mut self.connections[key].phase, Phase::Ended) != Phase::Ended {
            self.unroute(key);
            self.closing.push((key, Instant::now() + grace, fault));
        }
    }

    fn unroute(&mut self, key: usize) {
        let Connection { endpoint, peer, .. } = self.connections[key];
        self.endpoints[endpoint].routes.get_mut(peer.0 as usize).and_then(|route| route.take_if(|route| *route == key));
    }

    /// Destroys the queue pair, after which the engine touches no buffer of the connection's operations.
    pub fn remove_connection(&mut self, key: usize) -> Connection {
        self.unroute(key);
        self.closing.retain(|&(closing, ..)| closing != key);
        self.pausing.retain(|&pausing| pausing != key);
        let connection = self.connections.remove(key);
        self.matcher(connection.endpoint).detach_connection(key);
        // Only a multicast attachment makes it refuse.
        let _ = connection.qp.destroy();
        connection.id.destroy();
        connection
    }

    /// Clears a connection away, and ends what was left on it with `fault`.
    pub fn finish_close(&mut self, key: usize, fault: Fault) {
        let Connection { endpoint, was_open, reject_data: data, .. } = self.remove_connection(key);
        let mut left: Vec<_> = self.operations.iter().filter(|(_, operation)| operation.connection == key).collect();
        left.sort_by_key(|(_, operation)| operation.serial);
        for operation in left.into_iter().map(|(operation, _)| operation).collect::<Vec<_>>() {
            self.finish(operation, Some(fault));
        }
        if self.endpoints[endpoint].kind == EndpointKind::Connected {
            self.cancel_receives(endpoint);
        }
        self.tell(endpoint, |endpoint| {
            if was_open {
                Ok(Event::Shutdown(endpoint))
            } else {
                Err(EventFailure { endpoint, fault, data, insertion: None })
            }
        });
    }

    /// Returns the private data to connect or accept with.
    fn begin_handshake(&mut self, key: usize, data: &[u8]) -> Result<Vec<u8>> {
        let endpoint = &self.endpoints[key];
        if endpoint.kind != EndpointKind::Connected || endpoint.role != Role::Whole {
            return Err(Error::Unsupported("connection calls on a connectionless endpoint"));
        } else if endpoint.destination.is_some() {
            return Err(Error::State("the endpoint has had a connection: open a new one"));
        }
        self.enable(key).map(|()| ConnectData::with_data(data))
    }

    fn note_ends(&mut self, connection: usize) -> Result<()> {
        let Connection { endpoint, ref id, .. } = self.connections[connection];
        let (route, endpoint) = (id.route()?, &mut self.endpoints[endpoint]);
        (endpoint.source, endpoint.destination) = (route.source.unwrap_or(endpoint.source), route.destination);
        Ok(())
    }
}

impl Endpoint {
    pub fn connect(&self, to: Option<SocketAddr>, data: &[u8]) -> Result<()> {
        let state = &mut *self.domain.lock();
        let to = to.or(state.endpoints[self.key].default_destination).ok_or(engine::Error::Null("addr"))?;
        let (connect_data, id) = (state.begin_handshake(self.key, data)?, state.id_of(self.key)?);
        state.endpoints[self.key].id = None;
        let connection = state.connect((self.key, Peer::CONNECTED), id, to, &connect_data)?;
        state.note_ends(connection)
    }

    pub fn accept(&self, data: &[u8]) -> Result<()> {
        let state = &mut *self.domain.lock();
        let connect_data = state.begin_handshake(self.key, data)?;
        let request = state.endpoints[self.key].request.as_ref().inspect(|request| request.note_acceptor(&self.domain));
        let id = request.ok_or(Error::State("open the endpoint with the fi_info of an FI_CONNREQ event"))?.take()?;
        id.migrate(&state.device.cm).inspect_err(|_| id.destroy())?;
        let connection = state.accept((self.key, Peer::CONNECTED), id, &connect_data)?;
        state.note_ends(connection)
    }

    /// Cancels what has not ended. Both ends get `FI_SHUTDOWN`.
    pub fn shut_down(&self) -> Result<()> {
        self.peer()?;
        self.linger();
        let state = &mut *self.domain.lock();
        for key in state.connections_of(self.key) {
            state.finish_close(key, Fault::Cancelled);
        }
        Ok(())
    }
}
