//! One error type. It keeps the typed cause from where the failure arose, and the buffer of a failed request.

use std::{fmt, io};

use wire::Code;

use crate::Buffer;

/// The result of every call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, an option or a variable is wrong, or the call came at the wrong time.
    InvalidInput,
    /// Another listener has that address.
    AddressInUse,
    /// No route leads to the peer, or the peer never answered.
    Unreachable,
    /// The peer refused the connection. [`Error::private_data`] may say more.
    Rejected(RejectReason),
    /// The connection has ended, or an earlier request has failed, so the request never ran.
    Disconnected,
    /// The connection has as many requests in flight as [`Setup::depth`](crate::Setup::depth) allows.
    QueueFull,
    /// The peer's memory does not allow the access.
    RemoteAccess,
    /// A request failed in another way. This is its `enum ibv_wc_status`, which `softfabric explain` puts in words.
    Failed(u32),
    /// The wait was longer than [`Options::timeout`](crate::Options::timeout).
    TimedOut,
    /// The link lacks the feature, as iWARP lacks datagrams.
    Unsupported,
    /// The system refused something, or a limit of the device was reached.
    Other,
}

/// Why a connection was refused. iWARP carries no reason: there it is always [`Self::Refused`], even if nobody listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RejectReason {
    /// The peer's program said no, dropped the request, or ended.
    Refused,
    /// Nobody listens on that address and port.
    NoListener,
    /// The peer has no room for another connection.
    NoResources,
    /// The peer does not offer what was asked for.
    Unsupported,
    /// Another of the connection manager's reasons, by its number.
    Other(u16),
}

impl RejectReason {
    const NAMED: [(Self, wire::cm::RejectReason); 4] = {
        use wire::cm::RejectReason::*;
        [
            (Self::Refused, Consumer),
            (Self::NoListener, InvalidServiceId),
            (Self::NoResources, NoResources),
            (Self::Unsupported, Unsupported),
        ]
    };

    pub(crate) fn from_number(number: u16) -> Self {
        Self::NAMED.iter().find(|(_, code)| code.number() == number.into()).map_or(Self::Other(number), |named| named.0)
    }

    pub(crate) fn code(self) -> Option<wire::cm::RejectReason> {
        match self {
            Self::Other(number) => Code::from_number(number.into()),
            _ => Self::NAMED.iter().find(|named| named.0 == self).map(|named| named.1),
        }
    }
}

/// A failed call or request. Its text says why, and what to change.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    cause: Box<dyn std::error::Error + Send + Sync>,
    private_data: Vec<u8>,
    buffer: Option<Buffer>,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What a peer sent with its refusal. On RoCE and InfiniBand, zeroes pad it to 148 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// The buffer of the request that failed or was refused.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.0.buffer
    }

    #[cold]
    pub(crate) fn caused(kind: ErrorKind, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(Box::new(Details { kind, cause: cause.into(), private_data: Vec::new(), buffer: None }))
    }

    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::caused(ErrorKind::InvalidInput, text.into())
    }

    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| engine::Error::system(action)(error).into()
    }

    pub(crate) fn with_buffer(mut self, buffer: Option<Buffer>) -> Self {
        self.0.buffer = buffer;
        self
    }

    pub(crate) fn with_private_data(mut self, data: Vec<u8>) -> Self {
        self.0.private_data = data;
        self
    }
}

fn kind_of(errno: i32) -> ErrorKind {
    match io::Error::from_raw_os_error(errno).kind() {
        io::ErrorKind::InvalidInput | io::ErrorKind::AddrNotAvailable => ErrorKind::InvalidInput,
        io::ErrorKind::AddrInUse => ErrorKind::AddressInUse,
        io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => ErrorKind::Unreachable,
        io::ErrorKind::Unsupported => ErrorKind::Unsupported,
        _ => ErrorKind::Other,
    }
}

#[doc(hidden)]
impl From<engine::Error> for Error {
    fn from(cause: engine::Error) -> Self {
        Self::caused(kind_of(cause.errno()), cause)
    }
}

#[doc(hidden)]
impl From<engine::cm::Error> for Error {
    fn from(cause: engine::cm::Error) -> Self {
        Self::caused(kind_of(cause.errno()), cause)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Rejected(_) => io::ErrorKind::ConnectionRefused,
            ErrorKind::Disconnected => io::ErrorKind::NotConnected,
            ErrorKind::RemoteAccess => io::ErrorKind::PermissionDenied,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::QueueFull | ErrorKind::Failed(_) | ErrorKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.cause.fmt(f)
    }
}

/// `unwrap` and a failing `main` show this, so it has the sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.source()
    }
}
