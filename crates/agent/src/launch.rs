//! Finds a fabric's agent, or starts one.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use sys::{Backoff, ParentOnly};

use crate::protocol::Request;
use crate::requests::{NO_ANSWER, Requests};
use crate::subnet::{self, Plan, SubnetError};
use crate::{Fabric, MAX_PROCESSES, socket};

/// An agent may be exiting as we connect, or another process may be between binding its name and listening.
const JOIN_ATTEMPTS: usize = 1000;

/// For a connection to an agent whose queue of them is full.
const CONNECT_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error("fabric {0} has its limit of {most} processes: put some on another with --fabric", most = MAX_PROCESSES - 2)]
    Full(Fabric),
    #[error("another user holds the name of fabric {0}: choose another with --fabric")]
    Squatted(Fabric),
    #[error(
        "the fabric's agent has used up its {0} descriptors, at five a process: raise `ulimit -Hn` for the fabric's first program, or use another --fabric"
    )]
    NoRoom(u64),
    #[error("{NO_ANSWER}")]
    NoAnswer,
    #[error("cannot reach the agent: {0}")]
    Io(io::Error),
}

impl From<io::Error> for JoinError {
    fn from(error: io::Error) -> Self {
        if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) {
            Self::NoAnswer
        } else {
            Self::Io(error)
        }
    }
}

impl JoinError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Full(_) => Errno::NOMEM,
            Self::Squatted(_) => Errno::ACCESS,
            Self::NoRoom(_) => Errno::NFILE,
            Self::NoAnswer => Errno::TIMEDOUT,
            Self::Io(error) => Errno::from_io_error(error).unwrap_or(Errno::IO),
        }
    }
}

/// Repeats an attempt that has met an agent which was ending or starting.
pub(crate) fn persist<T>(attempt: impl Fn() -> Result<T, JoinError>) -> Result<T, JoinError> {
    use ErrorKind::{AddrInUse, BrokenPipe, ConnectionRefused, ConnectionReset};
    let (mut backoff, mut attempts) = (Backoff::default(), 1..JOIN_ATTEMPTS);
    loop {
        match attempt() {
            Err(JoinError::Io(error))
                if matches!(error.kind(), AddrInUse | BrokenPipe | ConnectionRefused | ConnectionReset)
                    && attempts.next().is_some() =>
            {
                backoff.wait();
            }
            outcome => return outcome,
        }
    }
}

/// Returns a socket for requests. Where no agent runs, `start` gets the socket for one to listen on.
pub(crate) fn connect(
    fabric: &Fabric,
    start: impl FnOnce(ParentOnly) -> io::Result<()>,
) -> Result<ParentOnly, JoinError> {
    let address = fabric.agent_address()?;
    let requests = ParentOnly::from(socket::new()?);
    set_socket_timeout(&requests, Timeout::Send, Some(CONNECT_TIME)).map_err(io::Error::from)?;
    let connect = || retry_on_intr(|| rustix::net::connect(&requests, &address)).map_err(io::Error::from);
    if let Err(error) = connect() {
        if error.kind() == ErrorKind::WouldBlock {
            return Err(JoinError::NoAnswer);
        }
        // Binding the name is the election: only its winner starts an agent.
        let listener = ParentOnly::from(socket::new()?);
        rustix::net::bind(&listener, &address).map_err(io::Error::from)?;
        rustix::net::listen(&listener, MAX_PROCESSES as i32).map_err(io::Error::from)?;
        connect()?;
        start(listener)?;
    }
    // After `setuid`, an agent that this process starts runs as its new user.
    if ![fabric.user(), rustix::process::geteuid().as_raw()].contains(&sys::peer_user(requests.as_fd())?) {
        return Err(JoinError::Squatted(fabric.clone()));
    }
    Ok(requests)
}

pub(crate) fn start_program(path: &Path, listener: &ParentOnly) -> io::Result<()> {
    // A process that adopted the agent might wait for it with its other children.
    if sys::adopts_orphans() {
        return Err(ErrorKind::Unsupported.into());
    }
    sys::spawn_detached(&[&CString::new(path.as_os_str().as_bytes())?, c"agent"], listener.as_fd())
}

/// Makes the fabric's subnet, and keeps it at least until this process has ended, whatever program it becomes. Where the kernel
/// has no pidfd, or the agent cannot be `program`, the subnet lasts only while a device is open.
pub fn keep_subnet(fabric: &Fabric, program: &Path, plan: &Plan) -> Result<(), SubnetError> {
    let ask = || {
        let (process, request) = (
            pidfd_open(getpid(), PidfdFlags::empty()).map_err(io::Error::from)?,
            Request::Subnet(subnet::Call::Keep(plan.clone())),
        );
        Ok(Requests::new(connect(fabric, |listener| start_program(program, &listener))?)
            .ask(&request, &[process.as_fd()])?)
    };
    persist(ask).map_or(Ok(()), |reply| subnet::answer_in(reply).map(drop))
}
