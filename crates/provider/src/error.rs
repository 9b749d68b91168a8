//! Why a call was refused, and why an operation failed. Codes and sentences both derive from the variant.

use std::ffi::CStr;

use rustix::io::Errno;
use wire::WcStatus;

use crate::flags::{EBADFLAGS, EDOMAIN, ENOAV, ENOCQ, ENOEQ, ENOKEY, EOPBADSTATE, ETRUNC};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Part of normal operation, so it deserves no line on stderr.
    #[error("a queue is full: read the completion queue and try again")]
    Again,
    /// Normal too.
    #[error("a signal ended the wait")]
    Interrupted,
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Cm(#[from] engine::cm::Error),
    #[error("the provider does not offer {0}")]
    Unsupported(&'static str),
    #[error("the object was opened with FI_WAIT_NONE, so it cannot be waited for")]
    NoWaitObject,
    #[error("the flags {0:#x} are not supported in this call")]
    Flags(u64),
    #[error("the endpoint was opened without {0}: ask for it in the hints")]
    Capability(&'static str),
    #[error("{0}")]
    State(&'static str),
    #[error("the endpoint is not connected: wait for FI_CONNECTED")]
    NotConnected,
    #[error("bind an address vector to the endpoint first")]
    NoAddressVector,
    #[error("bind an event queue to it first")]
    NoEventQueue,
    #[error("bind a completion queue or a counter for {0} first")]
    NoCompletionQueue(&'static str),
    #[error("the object belongs to another domain")]
    OtherDomain,
    #[error("the address vector has no address {0:#x}")]
    NoAddress(u64),
    #[error("the domain has a region with the key {0:#x} already")]
    KeyInUse(u64),
    #[error("{what} is {length} {unit}, above the limit of {most}")]
    TooLong { what: &'static str, length: usize, most: usize, unit: &'static str },
    #[error("{what} has {count}, but the operation has {needed}")]
    Unequal { what: &'static str, count: usize, needed: usize },
    #[error("atomic operation {operation} on datatype {datatype} is not offered in this call: see fi_query_atomic")]
    NoAtomic { operation: u32, datatype: u32 },
}

impl Error {
    /// A `FI_E` code, of which the low ones are errnos.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Engine(error) => return error.errno(),
            Self::Cm(error) => return error.errno(),
            Self::Flags(_) => return EBADFLAGS,
            Self::State(_) => return EOPBADSTATE,
            Self::NoAddressVector => return ENOAV,
            Self::NoEventQueue => return ENOEQ,
            Self::NoCompletionQueue(_) => return ENOCQ,
            Self::KeyInUse(_) => return ENOKEY,
            Self::OtherDomain => return EDOMAIN,
            Self::Again => Errno::AGAIN,
            Self::Interrupted => Errno::INTR,
            Self::Unsupported(_) | Self::NoWaitObject => Errno::NOSYS,
            Self::Capability(_) | Self::NoAtomic { .. } => Errno::OPNOTSUPP,
            Self::NotConnected => Errno::NOTCONN,
            Self::NoAddress(_) | Self::Unequal { .. } => Errno::INVAL,
            Self::TooLong { .. } => Errno::MSGSIZE,
        };
        errno.raw_os_error()
    }

    /// For a bad argument that takes no figures to describe.
    pub fn rule(rule: &'static str) -> Self {
        engine::Error::Rule(rule).into()
    }

    #[inline(always)]
    pub fn only_flags(flags: u64, known: u64) -> Result<()> {
        if flags & !known == 0 { Ok(()) } else { Err(Self::Flags(flags & !known)) }
    }

    #[inline(always)]
    pub(crate) fn at_most(what: &'static str, length: usize, most: usize) -> Result<()> {
        if length <= most { Ok(()) } else { Err(Self::TooLong { what, length, most, unit: "bytes" }) }
    }

    pub(crate) fn room_for(what: &'static str, count: usize, most: usize) -> Result<()> {
        if count <= most { Ok(()) } else { Err(engine::Error::Exhausted { what, most }.into()) }
    }

    pub fn unused(what: &'static str, count: usize, users: &'static str) -> Result<()> {
        if count == 0 { Ok(()) } else { Err(engine::Error::InUse { what, count, users }.into()) }
    }
}

macro_rules! faults {
    ($($name:ident = $number:literal, $errno:expr, $text:literal;)+) => {
        /// Why an operation or a connection failed. Its number is the entry's `prov_errno`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fault {
            $($name = $number,)+
        }

        impl Fault {
            pub fn from_number(number: i32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)+
                    _ => None,
                }
            }

            pub fn errno(self) -> i32 {
                match self { $(Self::$name => $errno,)+ }
            }

            pub fn text(self) -> &'static CStr {
                match self { $(Self::$name => $text,)+ }
            }
        }
    };
}

faults! {
    Cancelled = 1, Errno::CANCELED.raw_os_error(), c"the operation was cancelled before it matched or began";
    Truncated = 2, ETRUNC, c"the message is longer than its receive";
    NoMessage = 3, Errno::NOMSG.raw_os_error(), c"no message matches the peek";
    Access = 4, Errno::ACCESS.raw_os_error(), c"the peer has no region with that key, range and access";
    LocalMemory = 5, Errno::FAULT.raw_os_error(), c"a local buffer is not mapped with the access that it needs";
    Refused = 6, Errno::CONNREFUSED.raw_os_error(), c"no endpoint of this kind listens at that address, or it refused";
    Unreachable = 7, Errno::HOSTUNREACH.raw_os_error(), c"the peer does not answer";
    Closed = 8, Errno::CONNRESET.raw_os_error(), c"the connection ended before the operation did";
    Protocol = 9, Errno::PROTO.raw_os_error(), c"the peer sent something that the provider's protocol does not allow";
    Resources = 10, Errno::NOMEM.raw_os_error(), c"the device had no room for the operation";
    BadAddress = 11, Errno::INVAL.raw_os_error(), c"the address could not be inserted";
    NullBuffer = 12, Errno::FAULT.raw_os_error(), c"the message has bytes, but its receive's buffer is NULL";
}

impl Fault {
    pub(crate) fn of(status: WcStatus) -> Self {
        match status {
            WcStatus::RemoteAccess => Self::Access,
            WcStatus::LocalProtection => Self::LocalMemory,
            WcStatus::RetryExceeded | WcStatus::RnrRetryExceeded => Self::Unreachable,
            WcStatus::LocalLength | WcStatus::RemoteInvalidRequest => Self::Protocol,
            _ => Self::Closed,
        }
    }
}
