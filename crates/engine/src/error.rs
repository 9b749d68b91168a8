//! Why a call was refused. The errno and the sentence both derive from the variant.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use sys::RangeFault;
use verbs::limits::GID_TABLE_LENGTH;
use verbs::{Access, KeyFault, QpState, Transport};
use wire::Gid;

use crate::faults::{BadFault, Injected};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a program is told that iWARP lacks.
pub const NOT_ON_IWARP: &str = "UD, UC, XRC or multicast on iWARP, which has only RC connections: use --link roce";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Subnet(#[from] agent::subnet::SubnetError),
    #[error("{0} is NULL")]
    Null(&'static str),
    #[error("{what} is {value}, but must be {expected}")]
    Invalid { what: &'static str, value: i128, expected: &'static str },
    #[error("{what} is {value}, above the limit of {most} ({limit})")]
    AboveLimit { what: &'static str, value: u64, most: u64, limit: &'static str },
    #[error(transparent)]
    Argument(#[from] verbs::Invalid),
    /// A rule that takes no figures to state.
    #[error("{0}")]
    Rule(&'static str),
    #[error("softfabric does not offer {0}")]
    Unsupported(&'static str),
    #[error("this process has its limit of {most} {what}: free some first")]
    Exhausted { what: &'static str, most: usize },
    #[error("there is no memory for it: the address space is full (see ulimit -v)")]
    NoMemory,
    #[error("the {what} is still used by {count} {users}: destroy those first")]
    InUse { what: &'static str, count: usize, users: &'static str },
    #[error("the {0} belongs to another device context")]
    OtherContext(&'static str),
    #[error("the {what} belongs to the device {owner}, and cannot be used on {user}")]
    OtherDevice { what: &'static str, owner: Arc<str>, user: Arc<str> },
    #[error("the device has no {0}")]
    Lacks(&'static str),
    #[error("the device cannot {0}")]
    LacksOperation(&'static str),
    #[error("{1}, under --card {0}")]
    UnderCard(Arc<str>, Box<Self>),
    #[error(
        "a real machine would lock {length} B, and with {locked} B locked already that is above RLIMIT_MEMLOCK of {most} B: \
         it needs a higher `ulimit -l`, or CAP_IPC_LOCK"
    )]
    LockedMemory { length: u64, locked: u64, most: u64 },
    #[error("Q_Key {0:#x} has its top bit set, which on a real machine needs CAP_NET_RAW: choose a lower one")]
    ControlledQkey(u32),
    #[error("the file has an XRC domain already, and oflags has O_EXCL")]
    XrcDomainExists,
    #[error("the file has no XRC domain, and oflags lacks O_CREAT")]
    NoXrcDomain,
    #[error("the queue pair's own process, pid {pid}, says: {text}")]
    FromOwner { pid: u32, errno: i32, text: String },
    #[error("the device has been closed")]
    Closed,
    #[error("this object was made before fork and belongs to the parent: open the device again in the child")]
    Forked,
    #[error("{variable} is {value:?}, but must be {expected}")]
    Setting { variable: &'static str, value: String, expected: &'static str },
    #[error("in the fault spec, {0}")]
    BadFault(#[from] BadFault),
    #[error("{0}")]
    BadDevice(String),
    #[error(transparent)]
    Injected(#[from] Injected),
    #[error("the device has failed, by an injected fault: close it and open it again")]
    DeviceFailed,
    #[error("the device {0} has been removed by an injected fault")]
    DeviceRemoved(String),
    #[error("the port is down, by an injected fault")]
    PortDown,
    #[error(transparent)]
    Join(#[from] agent::JoinError),
    #[error(transparent)]
    Port(#[from] agent::PortError),
    #[error("--local-only keeps this program from other hosts")]
    LocalOnly,
    #[error("cannot send from GID {0}: {1}; choose another sgid_index")]
    Source(Gid, io::Error),
    #[error("there is no route from GID {0} to {1}: {2}")]
    NoRoute(Gid, Gid, io::Error),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),

    #[error(
        "a RoCE address needs a GRH: set is_global = 1, grh.dgid to the peer's GID, and grh.sgid_index to {0} ({1})"
    )]
    NoGrh(u8, Gid),
    #[error("GID index {index} has no entry: the valid indexes are 0 to {last}")]
    NoSuchGid { index: i64, last: usize },
    #[error(
        "the source GID {from} and the destination GID {to} are not both IPv4 or both IPv6: use the same kind of GID index on both sides"
    )]
    MixedFamilies { from: Gid, to: Gid },
    #[error("{0} is not a multicast GID")]
    NotMulticast(Gid),
    #[error("the queue pair is not attached to {0}")]
    NotAttached(Gid),

    #[error("{0} needs IBV_ACCESS_LOCAL_WRITE as well")]
    NeedsLocalWrite(Access),
    #[error("{}", describe_range(.0))]
    Range(RangeFault),
    #[error(
        "the range is a shared mapping of {}, and since Linux 6.5 the pages of a file on a disk cannot be pinned for \
         writing: put the file in /dev/shm, or register with IBV_ACCESS_ON_DEMAND",
        .0.display()
    )]
    FileOnDisk(std::path::PathBuf),
    #[error("the GPU memory cannot be served: {0}")]
    Gpu(sys::cuda::Error),
    #[error("the range is a mapping of a GPU's, and only the memory of CUDA 12 or later can be registered")]
    OtherGpu,
    #[error("scatter entry {index}: {fault}")]
    Advice { index: usize, fault: KeyFault },

    #[error("cur_qp_state says {claimed}, but the queue pair is in {actual}")]
    WrongCurrentState { claimed: QpState, actual: QpState },
    #[error("the queue pair is in {state}: move it to {needed} first")]
    NotReady { state: QpState, needed: QpState },
    #[error("a queue pair of type {transport} cannot {action}")]
    WrongTransport { transport: Transport, action: &'static str },
    #[error(
        "the send queue is full (max_send_wr {0}): slots free only when a signalled completion is polled, \
         so set IBV_SEND_SIGNALED on some requests and poll the CQ"
    )]
    SendQueueFull(u32),
    #[error("the receive queue is full ({0} requests): poll the CQ, or create the queue deeper")]
    ReceiveQueueFull(u32),
    #[error("the queue holds {held} entries, more than the new size of {size}")]
    TooSmall { held: usize, size: u32 },
    #[error("the CQ of {0} entries has overflowed and lost completions: destroy it, and make the next one larger")]
    Overrun(u32),
}

fn describe_range(fault: &RangeFault) -> String {
    match fault {
        RangeFault::Unmapped(address) => format!("nothing is mapped at {address:#x}: check the address and length"),
        RangeFault::Unreadable(address) => {
            format!("the page at {address:#x} is not readable, nor is it GPU memory of CUDA 12 or later")
        }
        RangeFault::ReadOnly(address) => {
            format!("the page at {address:#x} is read-only: leave out IBV_ACCESS_LOCAL_WRITE and IBV_ACCESS_MW_BIND")
        }
        RangeFault::NoPage(address) => format!(
            "no page can be had at {address:#x}: it lies past the end of its file, its file system is full, or it is a device's"
        ),
        RangeFault::NoMemory => {
            "the range's pages do not fit into memory: register a sparse range with IBV_ACCESS_ON_DEMAND".into()
        }
        RangeFault::Unknown(error) => format!("cannot check the range in /proc/self/maps: {error}"),
    }
}

impl Error {
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Unsupported(_) | Self::Lacks(_) => Errno::OPNOTSUPP,
            Self::UnderCard(_, cause) => return cause.errno(),
            Self::LockedMemory { most: 0, .. } | Self::ControlledQkey(_) => Errno::PERM,
            Self::LockedMemory { .. } | Self::NoMemory | Self::Range(RangeFault::NoMemory) => Errno::NOMEM,
            Self::DeviceRemoved(_) => Errno::NODEV,
            Self::Exhausted { .. } | Self::SendQueueFull(_) | Self::ReceiveQueueFull(_) => Errno::NOMEM,
            Self::InUse { .. } => Errno::BUSY,
            Self::Overrun(_) => Errno::OVERFLOW,
            Self::NoXrcDomain => Errno::AGAIN,
            Self::Forked => Errno::ACCESS,
            Self::Injected(Injected { errno, .. }) | Self::FromOwner { errno, .. } => return *errno,
            Self::DeviceFailed => Errno::IO,
            Self::PortDown => Errno::NETDOWN,
            Self::Join(error) => error.errno(),
            Self::Subnet(refusal) => refusal.errno(),
            Self::Port(error) => error.errno(),
            Self::LocalOnly => Errno::NETUNREACH,
            Self::System(_, error)
            | Self::Source(_, error)
            | Self::NoRoute(_, _, error)
            | Self::Range(RangeFault::Unknown(error)) => Errno::from_io_error(error).unwrap_or(Errno::IO),
            Self::Range(_) | Self::FileOnDisk(_) | Self::Advice { .. } | Self::Gpu(_) | Self::OtherGpu => Errno::FAULT,
            Self::NoSuchGid { index, .. } if (0..GID_TABLE_LENGTH as i64).contains(index) => Errno::NODATA,
            _ => Errno::INVAL,
        };
        errno.raw_os_error()
    }

    pub fn invalid(what: &'static str, value: impl Into<i128>, expected: &'static str) -> Self {
        Self::Invalid { what, value: value.into(), expected }
    }

    /// Refuses a value above a limit. `limit` says where the limit comes from.
    #[inline(always)]
    pub fn at_most<T: Into<u64>>(what: &'static str, value: T, most: T, limit: &'static str) -> Result<()> {
        let (value, most) = (value.into(), most.into());
        if value <= most { Ok(()) } else { Err(Self::AboveLimit { what, value, most, limit }) }
    }

    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::System(action, error.into())
    }
}
