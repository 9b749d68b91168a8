//! A stream socket's way through the connection manager.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use engine::cm::{Detail, Event, Id, Parameters};
use engine::{Channel, Transport};
use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP};
use rustix::io::Errno;
use wire::Gid;
use wire::cm::{CmEventType, PortSpace};

use crate::Result;
use crate::connection::Connection;
use crate::protocol::Greeting;
use crate::service::Service;
use crate::sizes::Sizes;

/// `A` is an accepted socket.
pub enum State<A> {
    Unconnected,
    Listening(VecDeque<A>),
    Connecting,
    /// The reply is on its way to the peer that sent this.
    Accepting(Greeting),
    Connected,
    Failed,
}

pub struct Stream<A> {
    pub id: Id,
    pub state: State<A>,
    connection: Option<Connection>,
    /// Why it could not connect, until the program has been told.
    error: Option<Errno>,
    /// The GID that the program's own path record leads to.
    pub wanted_destination: Option<Gid>,
}

pub fn greeting_of(event: &Event) -> Option<Greeting> {
    if let Detail::Connection(parameters) = &event.detail { Greeting::parse(&parameters.private) } else { None }
}

impl<A> Stream<A> {
    pub fn new(service: &Service) -> Self {
        Self::with_id(Id::new(&service.events, PortSpace::Tcp, Transport::Rc))
    }

    pub fn with_id(id: Id) -> Self {
        Self { id, state: State::Unconnected, connection: None, error: None, wanted_destination: None }
    }

    pub fn listen(&mut self, wildcard: SocketAddr) -> Result<()> {
        match self.state {
            State::Listening(_) => return Ok(()),
            State::Unconnected => {}
            _ => return Err(Errno::INVAL.into()),
        }
        if self.id.route()?.source.is_none() {
            self.id.bind(wildcard)?;
        }
        self.id.listen(0)?;
        self.state = State::Listening(VecDeque::new());
        Ok(())
    }

    /// Returns whether this call began the attempt. As in librdmacm, a later call only asks how that has gone.
    pub fn start_connect(&mut self, address: SocketAddr) -> Result<bool> {
        match self.state {
            State::Unconnected => self.id.resolve_address(None, address)?,
            State::Listening(_) => return Err(Errno::INVAL.into()),
            _ => return Ok(false),
        }
        self.state = State::Connecting;
        Ok(true)
    }

    /// Makes the queue pair, and asks for a connection or answers the request of `peer`.
    pub fn handshake(
        &mut self,
        service: &Service,
        channel: &Arc<Channel>,
        sizes: Sizes,
        peer: Option<Greeting>,
    ) -> Result<()> {
        let connection = self.connection.insert(Connection::new(service, channel, sizes)?);
        let qp = &connection.queues.qp;
        self.id.prepare(qp)?;
        let greeting = connection.greet()?.to_bytes();
        let parameters = Parameters { private: &greeting[..], flow_control: true, ..Parameters::generous() };
        match peer {
            Some(_) => self.id.accept(parameters, Some(qp))?,
            // No rsocket reads, but iWARP's handshake may end with a read.
            None => {
                self.id.connect(Parameters { initiator_depth: 1, responder_resources: 1, ..parameters }, Some(qp))?
            }
        }
        self.state = peer.map_or(State::Connecting, State::Accepting);
        Ok(())
    }

    /// For any event but a request.
    pub fn handle_event(&mut self, service: &Service, channel: &Arc<Channel>, sizes: Sizes, mut event: Event) {
        let outcome = match (&self.state, &mut self.connection) {
            (State::Connecting | State::Accepting(_), _) => self.advance(service, channel, sizes, &mut event),
            (State::Connected, Some(connection)) if event.kind == CmEventType::Disconnected => {
                connection.progress();
                connection.is_up = false;
                // It fails only if this side has disconnected already.
                let _ = self.id.abandon(&connection.queues.qp);
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            (self.state, self.error) = (State::Failed, Some(error.report()));
            if let Some(connection) = self.connection.take() {
                let _ = self.id.abandon(&connection.queues.qp);
            }
        }
    }

    fn advance(&mut self, service: &Service, channel: &Arc<Channel>, sizes: Sizes, event: &mut Event) -> Result<()> {
        if let (CmEventType::ConnectResponse, Some(connection)) = (event.kind, &self.connection) {
            event.settle(Some(&connection.queues.qp));
        }
        match (event.kind, &mut self.connection) {
            (CmEventType::AddrResolved, _) => Ok(self.id.resolve_route()?),
            (CmEventType::RouteResolved, _) => {
                let route = self.id.route()?;
                let reached = route.subnet.map(|path| path.to.gid()).or(route.path.map(|path| path.destination));
                if self.wanted_destination.is_some_and(|wanted| Some(wanted) != reached) {
                    return Err(Errno::HOSTUNREACH.into());
                }
                self.handshake(service, channel, sizes, None)
            }
            (CmEventType::Established, Some(connection)) => {
                let peer = if let State::Accepting(peer) = self.state { Some(peer) } else { greeting_of(event) };
                connection.establish(peer.ok_or(Errno::PROTO)?);
                self.state = State::Connected;
                connection.progress();
                Ok(())
            }
            _ if matches!(self.state, State::Accepting(_)) => Err(Errno::CONNRESET.into()),
            (CmEventType::Rejected, _) => Err(Errno::CONNREFUSED.into()),
            _ if (-4095..0).contains(&event.status) => Err(Errno::from_raw_os_error(-event.status).into()),
            _ => Err(Errno::CONNRESET.into()),
        }
    }

    pub fn established(&mut self) -> Option<&mut Connection> {
        self.connection.as_mut().filter(|_| matches!(self.state, State::Connected))
    }

    /// The connection, or `None` while it is being made.
    pub fn connection(&mut self) -> Result<Option<&mut Connection>> {
        match self.state {
            State::Connecting | State::Accepting(_) | State::Connected => Ok(self.established()),
            _ => Err(self.error.take().unwrap_or(Errno::NOTCONN).into()),
        }
    }

    pub fn take_error(&mut self) -> Option<Errno> {
        self.error.take().or_else(|| self.connection.as_mut()?.error.take())
    }

    /// The events of `poll` that hold.
    pub fn readiness(&self) -> i16 {
        let when = |holds: bool, events: i16| if holds { events } else { 0 };
        match (&self.state, &self.connection) {
            (State::Listening(accepted), _) => when(!accepted.is_empty(), POLLIN),
            (State::Connecting | State::Accepting(_), _) => 0,
            (State::Connected, Some(it)) => {
                let (input_ended, output_ended) = (!it.can_read || !it.is_up, !it.can_write || !it.is_up);
                // Programs give up at POLLHUP or POLLERR, so those wait until the data has been read.
                when(it.has_data(), POLLIN)
                    | when(input_ended, POLLIN | POLLRDHUP)
                    | when(it.can_send() || output_ended, POLLOUT)
                    | when(input_ended && output_ended && !it.has_data(), POLLHUP | when(it.error.is_some(), POLLERR))
            }
            (State::Failed, _) => POLLIN | POLLOUT | POLLHUP | when(self.error.is_some(), POLLERR),
            _ => POLLOUT | POLLHUP,
        }
    }
}

impl<A> Drop for Stream<A> {
    fn drop(&mut self) {
        if let Some(connection) = &self.connection {
            // It fails only if there is no connection left to end.
            let _ = self.id.abandon(&connection.queues.qp);
        }
        self.id.destroy();
    }
}
