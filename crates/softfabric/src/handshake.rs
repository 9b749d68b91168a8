//! The connection manager's side of a connection: what is asked for, and the events that follow.

use std::net::SocketAddr;

use engine::Transport;
use engine::cm::{Channel, Connectable, Detail, Event, Id};
use wire::Code;
use wire::cm::{CmEventType, PortSpace};

use crate::{Buffer, Device, Error, ErrorKind, RejectReason, Result, SharedReceiveQueue};

/// How to make one side of a connection, or a datagram socket.
#[derive(Debug)]
#[must_use]
pub struct Setup {
    pub(crate) private_data: Vec<u8>,
    pub(crate) depth: u32,
    pub(crate) chain_length: u32,
    pub(crate) receives: Vec<Buffer>,
    pub(crate) shared: Option<SharedReceiveQueue>,
}

impl Default for Setup {
    fn default() -> Self {
        Self { private_data: Vec::new(), depth: 128, chain_length: 1, receives: Vec::new(), shared: None }
    }
}

impl Setup {
    /// No private data, no receives, and a depth of 128.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bytes for the peer: up to 56 when connecting and 196 when accepting, or 255 on iWARP.
    pub fn private_data(self, bytes: impl AsRef<[u8]>) -> Self {
        Self { private_data: bytes.as_ref().to_vec(), ..self }
    }

    /// How many receives may be in flight, and how many other requests: from 1 to 16,384. A request counts until the
    /// program has taken its completion.
    pub fn depth(self, depth: u32) -> Self {
        Self { depth, ..self }
    }

    /// How many [chained](Buffer::chain) buffers a request may have: from 1, the default, to 31.
    pub fn chain_length(self, chain_length: u32) -> Self {
        Self { chain_length, ..self }
    }

    /// Has the connection's messages use the receives of this queue. It then takes none of its own.
    pub fn shared_receives(self, queue: &SharedReceiveQueue) -> Self {
        Self { shared: Some(queue.clone()), ..self }
    }

    /// Posts a receive before the peer can send. On iWARP a message that finds none ends the connection; on the other
    /// links it waits.
    pub fn receive(mut self, buffer: Buffer) -> Self {
        self.receives.push(buffer);
        self
    }
}

/// An RDMA CM id with an event channel of its own.
pub struct CmId {
    pub id: Id,
    pub channel: Channel,
}

impl CmId {
    fn channel(device: &Device) -> Result<Channel> {
        let channel = engine::cm_channel(&device.0.settings)?;
        channel.fd.set_nonblocking()?;
        Ok(channel)
    }

    pub fn new(device: &Device, space: PortSpace) -> Result<Self> {
        let channel = Self::channel(device)?;
        Ok(Self { id: Id::new(&channel, space, Transport::Rc), channel })
    }

    /// Takes over the id of a request.
    pub fn adopt(device: &Device, id: Id) -> Result<Self> {
        let cm_id = Self { channel: Self::channel(device).inspect_err(|_| id.destroy())?, id };
        cm_id.id.migrate(&cm_id.channel)?;
        Ok(cm_id)
    }

    /// Creates an id and resolves its address and route. Neither step waits for a peer.
    pub fn resolve(device: &Device, space: PortSpace, address: SocketAddr) -> Result<Self> {
        device.inject("rdma_resolve_addr")?;
        let cm_id = Self::new(device, space)?;
        cm_id.id.resolve_address(None, address)?;
        if let Some(event) = cm_id.next_event(None).filter(|event| event.kind != CmEventType::AddrResolved) {
            return Err(CloseReason::of(&event, address).error());
        }
        cm_id.id.resolve_route()?;
        cm_id.next_event(None);
        Ok(cm_id)
    }

    pub fn next_event(&self, qp: Option<&dyn Connectable>) -> Option<Event> {
        while self.channel.fd.try_read() {
            if let Some(mut event) = self.channel.take() {
                event.settle(qp);
                return Some(event);
            }
        }
        None
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        self.id.destroy();
    }
}

pub fn private_data(event: &Event) -> Vec<u8> {
    if let Detail::Connection(parameters) = &event.detail { parameters.private.clone() } else { Vec::new() }
}

/// Why there is no connection. Every later call fails with it.
pub struct CloseReason {
    kind: ErrorKind,
    text: String,
    private_data: Vec<u8>,
}

impl CloseReason {
    pub fn disconnected(text: String) -> Self {
        Self { kind: ErrorKind::Disconnected, text, private_data: Vec::new() }
    }

    pub fn of(event: &Event, peer: SocketAddr) -> Self {
        // The status is a negative errno, except for a rejection on RoCE or InfiniBand, where it is the reject reason.
        let errno = || std::io::Error::from_raw_os_error(event.status.saturating_neg());
        let (kind, text) = match (event.kind, u16::try_from(event.status).map(RejectReason::from_number)) {
            (CmEventType::Disconnected, _) => (ErrorKind::Disconnected, format!("{peer} has disconnected or ended")),
            (CmEventType::Rejected, Ok(reason)) => {
                let meaning = reason.code().map_or("", Code::meaning);
                (ErrorKind::Rejected(reason), format!("{peer} refused with reason {}. {meaning}", event.status))
            }
            (CmEventType::Rejected, _) => (ErrorKind::Rejected(RejectReason::Refused), format!("{peer}: {}", errno())),
            (CmEventType::Unreachable | CmEventType::AddrError, _) => {
                (ErrorKind::Unreachable, format!("cannot reach {peer}: {}", errno()))
            }
            (other, _) => (ErrorKind::Other, format!("{peer}: {} {}", other.meaning(), errno())),
        };
        Self { kind, text, private_data: private_data(event) }
    }

    pub fn error(&self) -> Error {
        Error::caused(self.kind, self.text.clone()).with_private_data(self.private_data.clone())
    }
}
