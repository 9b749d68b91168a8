//! The passive side: listening, and answering requests.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, PoisonError};

use wire::cm::{CmEventType, PortSpace};

use crate::deadline::Deadline;
use crate::handshake::{CmId, private_data};
use crate::{Connection, Device, Error, RejectReason, Result, Setup};

/// An address on which requests for connections arrive, until it is dropped.
pub struct Listener {
    cm_id: CmId,
    address: SocketAddr,
    taking: Mutex<()>,
    pub(crate) device: Device,
}

impl Listener {
    pub(crate) fn new(device: &Device, wanted: SocketAddr) -> Result<Self> {
        device.inject("rdma_listen")?;
        let cm_id = CmId::new(device, PortSpace::Tcp)?;
        cm_id.id.bind(wanted).map_err(engine::cm::Error::for_sockets)?;
        cm_id.id.listen(0)?;
        Ok(Self {
            address: cm_id.id.route()?.source.unwrap_or(wanted),
            cm_id,
            taking: Mutex::default(),
            device: device.clone(),
        })
    }

    /// Its address and port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Blocks until a peer asks for a connection.
    pub fn next_request(&self) -> Result<Request> {
        let deadline = Deadline::new(&self.device);
        loop {
            match self.try_next_request()? {
                Some(request) => return Ok(request),
                None => deadline.sleep(self.as_fd(), "request for a connection")?,
            }
        }
    }

    /// A request, if one waits. Otherwise the listener's descriptor turns readable when one does.
    pub fn try_next_request(&self) -> Result<Option<Request>> {
        // Until an id has moved to its own channel, its events would come here.
        let _alone = self.taking.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(event) =
            std::iter::from_fn(|| self.cm_id.next_event(None)).find(|event| event.kind == CmEventType::ConnectRequest)
        else {
            return Ok(None);
        };
        let (cm_id, private_data) = (CmId::adopt(&self.device, event.id.clone())?, private_data(&event));
        let peer = cm_id.id.route()?.destination.unwrap_or(self.address);
        Ok(Some(Request { cm_id, peer, private_data, device: self.device.clone() }))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.cm_id.channel.as_fd()
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A peer's request for a connection. Dropping it refuses the peer.
///
/// ```
/// use softfabric::{Device, ErrorKind, RejectReason, Setup};
///
/// let device = Device::private()?;
/// let listener = device.listen(([127, 0, 0, 1], 0))?;
/// let mut client = device.start_connect(listener.address(), Setup::new().private_data("v1"))?;
///
/// let request = listener.next_request()?;
/// assert!(request.private_data().starts_with(b"v1"));
/// request.reject(RejectReason::Unsupported, "v2 only")?;
///
/// let error = client.wait_until_ready().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::Unsupported));
/// assert!(error.private_data().starts_with(b"v2 only"));
/// # Ok::<(), softfabric::Error>(())
/// ```
pub struct Request {
    cm_id: CmId,
    peer: SocketAddr,
    private_data: Vec<u8>,
    device: Device,
}

impl Request {
    /// The address of the peer that asks to connect.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer sent along. On RoCE and InfiniBand, zeroes pad it to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Makes the connection, which takes requests at once.
    pub fn accept(self, setup: Setup) -> Result<Connection> {
        Connection::start(&self.device, self.cm_id, setup, Some(self.private_data))
    }

    /// Refuses, with up to 148 bytes of private data, or 255 on iWARP.
    pub fn reject(self, reason: RejectReason, private_data: impl AsRef<[u8]>) -> Result<()> {
        let code = reason.code().ok_or_else(|| Error::invalid(format!("{reason:?} is no reject reason")))?;
        Ok(self.cm_id.id.reject(code, private_data.as_ref())?)
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("peer", &self.peer).finish_non_exhaustive()
    }
}
