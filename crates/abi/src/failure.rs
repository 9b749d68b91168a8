//! Why a call failed: its errno and its line on stderr.

use std::ffi::c_int;
use std::io;

/// What the body of an entry point fails with.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An answer that programs expect in normal operation, such as EAGAIN. It is not reported on stderr.
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Silent(c_int),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Cm(#[from] engine::cm::Error),
    #[error(transparent)]
    Provider(#[from] provider::Error),
    #[error("the address family is {0}, but must be AF_INET, AF_INET6 or, for an rdma_cm id, AF_IB")]
    Family(c_int),
    #[error("level {level} has no option {name}")]
    NoOption { level: c_int, name: c_int },
    #[error("cannot resolve the name: {text}")]
    Name { code: c_int, errno: c_int, text: String },
    #[error("this call must follow {0}")]
    OutsideSection(&'static str),
    #[error("there is no adapter {0:?}: ibv_devices lists those that there are")]
    NoAdapter(String),
    #[error("{0} is no port that umad_open_port gave this process")]
    NoMadPort(c_int),
    #[error("this {0} has been destroyed")]
    Destroyed(&'static str),
    #[error("`{0}` is NULL")]
    Null(&'static str),
    #[error("not supported: it needs {0}")]
    Needs(&'static str),
    #[error("internal error in softfabric; please report it with the lines above")]
    Panic,
}

impl From<engine::subnet::SubnetError> for Error {
    fn from(refusal: engine::subnet::SubnetError) -> Self {
        Self::Engine(refusal.into())
    }
}

impl From<rsocket::Error> for Error {
    fn from(error: rsocket::Error) -> Self {
        match error {
            rsocket::Error::Socket(errno) => Self::Silent(errno.raw_os_error()),
            rsocket::Error::Verbs(error) => Self::Engine(error),
            rsocket::Error::Cm(error) => Self::Cm(error),
        }
    }
}

impl Error {
    pub fn errno(&self) -> c_int {
        match self {
            Self::Silent(errno) => *errno,
            Self::Engine(error) => error.errno(),
            Self::Null(_) | Self::Destroyed(_) | Self::OutsideSection(_) => libc::EINVAL,
            Self::NoAdapter(_) => libc::ENODEV,
            Self::NoMadPort(_) => libc::EINVAL,
            Self::Cm(error) => error.errno(),
            Self::Provider(error) => error.errno(),
            Self::Family(_) => libc::EAFNOSUPPORT,
            Self::NoOption { .. } => libc::ENOSYS,
            Self::Name { errno, .. } => *errno,
            Self::Needs(_) => libc::EOPNOTSUPP,
            Self::Panic => libc::EIO,
        }
    }
}

/// Writes the line that says why `call` failed, unless a correct program may meet that failure.
pub fn report(call: &'static str, error: &Error) {
    use engine::Error::{AboveLimit, InUse, NoXrcDomain, ReceiveQueueFull, XrcDomainExists};
    match error {
        // No attribute gives the inline limit, so libraries search for it with a dozen failing calls.
        Error::Engine(AboveLimit { what: "max_inline_data", .. })
        // libfabric posts receives until one is refused.
        | Error::Engine(ReceiveQueueFull(_))
        // A peer may withdraw its request at any moment.
        | Error::Cm(engine::cm::Error::NothingToReject)
        // Programs such as fio free these in the wrong order on their way out, which on a card costs them nothing.
        | Error::Engine(InUse { what: "completion queue" | "completion channel" | "protection domain", .. }) => {
            engine::note(call, error);
        }
        Error::Silent(_)
        | Error::Provider(provider::Error::Again | provider::Error::Interrupted)
        // Processes find out by these which of them is to make a shared domain.
        | Error::Engine(XrcDomainExists | NoXrcDomain)
        | Error::Cm(engine::cm::Error::Reported(_)) => {}
        _ => engine::report(call, error),
    }
}

impl From<engine::Invalid> for Error {
    fn from(invalid: engine::Invalid) -> Self {
        Self::Engine(invalid.into())
    }
}
