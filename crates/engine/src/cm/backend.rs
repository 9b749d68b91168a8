//! The two ways in which ids get their ports and make their connections. No other module tells them apart.

use std::net::{IpAddr, SocketAddr};

use agent::cm::{self, Call, ConnectRequest, Handle};
use verbs::Transport;
use verbs::limits::MAX_QP;
use wire::cm::{CmEventType, RejectReason};

use super::attributes::shut_down;
use super::ports::Local;
use super::table::Table;
use super::{Connectable, Event, Id, Result, by_agent, iwarp};
use crate::settings::LinkKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Backend {
    /// InfiniBand's connection manager, which runs in the agent. It serves RoCE too.
    Agent,
    /// TCP sockets and MPA's handshake, in this process.
    Iwarp,
}

impl Backend {
    pub fn of(link: LinkKind) -> Self {
        if link == LinkKind::Iwarp { Self::Iwarp } else { Self::Agent }
    }

    /// How much private data fits, where InfiniBand's message has this `field` for it.
    pub fn private_limit(self, field: usize) -> usize {
        match self {
            Self::Agent => field,
            Self::Iwarp => proto::iwarp::negotiate::MAX_PRIVATE,
        }
    }

    pub fn check_af_ib(self) -> Result<()> {
        match self {
            Self::Agent => Ok(()),
            Self::Iwarp => Err(iwarp::unsupported()),
        }
    }

    pub fn bind(self, id: &Id, address: SocketAddr) -> Result<()> {
        match self {
            Self::Agent => id.bind_with_agent(address),
            Self::Iwarp => id.bind_tcp(address),
        }
    }

    /// Gives a new id its port for connecting.
    pub fn bind_source(self, id: &Id, source: SocketAddr) -> Result<()> {
        match self {
            Self::Agent if source.port() == 0 && id.lease(source)? => Ok(()),
            _ => id.bind_to(source),
        }
    }

    /// Readies a bound id for connecting. One that was bound to the wildcard may have changed its back end since.
    pub fn keep_source(self, id: &Id, source: SocketAddr) -> Result<()> {
        match self {
            Self::Agent => Ok(()),
            Self::Iwarp => id.open_socket(source).map(drop),
        }
    }

    pub fn listen(self, id: &Id, address: SocketAddr) -> Result<()> {
        match self {
            Self::Agent => id.with_iwarp_listening_too(address, || id.listen_with_agent(address)),
            Self::Iwarp => id.listen_tcp(address),
        }
    }

    /// Fails if nothing of this port's can go to that address.
    pub fn open_way_to(self, local: &Local, to: IpAddr) -> Result<()> {
        match self {
            Self::Agent => by_agent::open_way_to(local, to),
            Self::Iwarp => iwarp::check_destination(local, to),
        }
    }

    pub fn call(self, table: &mut Table, handle: Handle, call: Call) {
        match self {
            Self::Agent => table.call_agent(handle, call),
            Self::Iwarp => _ = table.call_tcp(handle, call),
        }
    }

    /// Fails if whoever would send the id's next event does not answer.
    pub fn check_presence(self, id: &Id) -> Result<()> {
        match self {
            Self::Agent => id.manager.ask(id.handle, Call::Ping, |_, _| ()).map(drop),
            Self::Iwarp => Ok(()),
        }
    }

    /// How many requests may wait beyond a listener's backlog.
    pub fn most_waiting(self) -> usize {
        match self {
            Self::Agent => MAX_QP,
            Self::Iwarp => MAX_QP.min(iwarp::descriptors_for_requests()),
        }
    }

    pub fn has_mtu_for(self, local: &Local, request: &ConnectRequest) -> bool {
        match self {
            Self::Agent => request.handshake.is_none_or(|asked| asked.path.mtu <= local.port.mtu()),
            Self::Iwarp => true,
        }
    }

    /// What an id hears when its peer refuses it for this reason.
    pub fn rejection(self, transport: Transport, reason: RejectReason) -> cm::Event {
        match self {
            Self::Agent => by_agent::rejection(transport, reason),
            Self::Iwarp => iwarp::rejection(),
        }
    }

    /// Acts on REJECTED or UNREACHABLE as the program takes it.
    pub fn settle_failure(self, event: &Event, qp: Option<&dyn Connectable>) {
        let _ = qp.filter(|_| self == Self::Iwarp || event.kind == CmEventType::Rejected).map(shut_down);
        match self {
            Self::Agent => event.explain_failure(),
            // The handshake has written the line, as it knows more than the status says.
            Self::Iwarp => {}
        }
    }

    /// Tells a new agent what the id holds.
    pub fn restore(self, table: &mut Table, handle: Handle) {
        match self {
            Self::Agent => _ = table.restore(handle),
            Self::Iwarp => {}
        }
    }
}
