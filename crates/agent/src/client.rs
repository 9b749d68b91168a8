//! A process's side of the agent: finds or starts it, asks it for peers, and rejoins when it is replaced.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use sys::{Backoff, ParentOnly, Segment};

use crate::protocol::{Board, Notice, Reply, Request};
use crate::{Fabric, Identity, MAX_PROCESSES, PortError, ProcessId, cm, server, socket, subnet};

/// An agent may be exiting as we connect, or another process may be between binding its name and listening.
const JOIN_ATTEMPTS: usize = 1000;

/// How to start the agent where none runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launch {
    /// As `PROGRAM agent`.
    Program(PathBuf),
    /// As a thread of this process. When the process ends, a survivor starts the next agent.
    Thread,
}

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error("fabric {0} has its limit of {most} processes: put some on another with --fabric", most = MAX_PROCESSES - 2)]
    Full(Fabric),
    #[error("another user holds the name of fabric {0}: choose another with --fabric")]
    Squatted(Fabric),
    #[error("cannot start the agent {0}: {1}")]
    Launch(PathBuf, io::Error),
    #[error("cannot reach the agent: {0}")]
    Io(#[from] io::Error),
}

impl JoinError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Full(_) => Errno::NOMEM,
            Self::Squatted(_) => Errno::ACCESS,
            Self::Launch(_, error) | Self::Io(error) => Errno::from_io_error(error).unwrap_or(Errno::IO),
        }
    }
}

/// What lets a peer play the card for a process.
pub struct Credentials {
    pub arena: OwnedFd,
    /// Its `/proc/self/mem`.
    pub memory: Option<OwnedFd>,
    /// The file that records its traffic.
    pub capture: Option<OwnedFd>,
}

/// A number on a fabric, held but not yet announced.
pub struct Introduction {
    pub id: ProcessId,
    fabric: Fabric,
    holder: ParentOnly,
}

impl Introduction {
    pub fn new(fabric: &Fabric) -> Result<Self, JoinError> {
        let (id, holder) = fabric.claim_number()?.ok_or_else(|| JoinError::Full(fabric.clone()))?;
        Ok(Self { id, fabric: fabric.clone(), holder: holder.into() })
    }

    pub fn join(
        self,
        launch: Launch,
        tally: OwnedFd,
        credentials: Credentials,
    ) -> Result<(Client, Notices), JoinError> {
        let (Self { id, fabric, holder }, Credentials { arena, memory, capture }) = (self, credentials);
        let captures = capture.is_some();
        let credentials =
            [Some(tally), Some(arena), memory, capture].into_iter().flatten().map(ParentOnly::from).collect();
        let membership = Membership { id, fabric, launch, credentials, captures, _holder: holder };
        let (session, notices) = membership.connect(false)?;
        Ok((Client { membership, session: Mutex::new(session) }, notices))
    }
}

struct Membership {
    id: ProcessId,
    fabric: Fabric,
    launch: Launch,
    credentials: Vec<ParentOnly>,
    captures: bool,
    _holder: ParentOnly,
}

pub(crate) struct Session {
    pub requests: Arc<ParentOnly>,
    pub resources: subnet::Resources,
    board: Arc<Segment<Board>>,
}

impl Membership {
    fn connect(&self, is_rejoining: bool) -> Result<(Session, Notices), JoinError> {
        let (mut backoff, mut attempts) = (Backoff::default(), 1..JOIN_ATTEMPTS);
        loop {
            use ErrorKind::{AddrInUse, BrokenPipe, ConnectionRefused, ConnectionReset};
            match self.try_connect(is_rejoining) {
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

    fn try_connect(&self, is_rejoining: bool) -> Result<(Session, Notices), JoinError> {
        let address = self.fabric.address("agent")?;
        let requests = ParentOnly::from(socket::new()?);
        let connect = || retry_on_intr(|| rustix::net::connect(&requests, &address)).map_err(io::Error::from);
        if connect().is_err() {
            // Binding the name is the election: only its winner starts an agent.
            let listener = ParentOnly::from(socket::new()?);
            rustix::net::bind(&listener, &address).map_err(io::Error::from)?;
            rustix::net::listen(&listener, MAX_PROCESSES as i32).map_err(io::Error::from)?;
            connect()?;
            self.start_agent(listener)?;
        }
        if !socket::is_ours(&requests)? {
            return Err(JoinError::Squatted(self.fabric.clone()));
        }
        let (ours, theirs) = socket::pair()?;
        let descriptors: Vec<_> =
            [theirs.as_fd()].into_iter().chain(self.credentials.iter().map(AsFd::as_fd)).collect();
        let name = std::fs::read("/proc/self/comm").unwrap_or_default();
        let identity =
            Identity { pid: std::process::id(), name: String::from_utf8_lossy(name.trim_ascii_end()).into() };
        let join = Request::Join {
            id: self.id,
            fabric: self.fabric.to_string(),
            is_rejoining,
            identity,
            captures: self.captures,
        };
        socket::send(&requests, &join, &descriptors)?;
        let (_, descriptors): (Reply, _) = socket::receive(&requests)?;
        let board = Segment::open(descriptors.first().ok_or(io::Error::from(Errno::PROTO))?.as_fd(), 0)?;
        Ok((
            Session { requests: Arc::new(requests), resources: subnet::Resources::default(), board: Arc::new(board) },
            Notices(ours.into()),
        ))
    }

    fn start_agent(&self, listener: ParentOnly) -> Result<(), JoinError> {
        match &self.launch {
            Launch::Thread => {
                Ok(sys::spawn_thread("softfabric-agent", move || drop(server::serve(listener.as_fd()))).map(drop)?)
            }
            Launch::Program(path) => CString::new(path.as_os_str().as_bytes())
                .map_err(io::Error::from)
                .and_then(|program| sys::spawn_detached(&[&program, c"agent"], listener.as_fd()))
                .map_err(|error| JoinError::Launch(path.clone(), error)),
        }
    }
}

/// This process as a member of a fabric.
pub struct Client {
    membership: Membership,
    session: Mutex<Session>,
}

impl Client {
    pub(crate) fn session(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn board(&self) -> Arc<Segment<Board>> {
        self.session().board.clone()
    }

    /// The line to the present agent's connection manager. Take a new one at [`Notice::Rejoined`].
    pub fn cm_line(&self) -> cm::Line {
        let session = self.session();
        cm::Line { number: self.membership.id.number(), socket: session.requests.clone(), board: session.board.clone() }
    }

    /// This process's socket on the RoCE port. It is steered only while the present agent lives.
    pub fn borrow_port(&self) -> Result<ParentOnly, PortError> {
        let session = self.session();
        socket::send(&session.requests, &Request::BorrowPort, &[])?;
        match socket::receive(&session.requests)? {
            (Reply::Port(Err(error)), _) => Err(error),
            (_, mut descriptors) => Ok(descriptors.pop().ok_or(io::Error::from(Errno::PROTO))?.into()),
        }
    }

    /// The credentials of the process that has this number, if the agent knows one.
    pub fn introduce(&self, number: usize) -> io::Result<Option<Credentials>> {
        let session = self.session();
        socket::send(&session.requests, &Request::GetPeer(number), &[])?;
        let (Reply::Peer { captures }, mut descriptors) = socket::receive(&session.requests)? else { return Ok(None) };
        let (capture, mut descriptors) = (descriptors.pop_if(|_| captures), descriptors.into_iter());
        Ok(descriptors.next().map(|arena| Credentials { arena, memory: descriptors.next(), capture }))
    }
}

/// The stream of notices. One thread must keep reading it, as that is also what replaces a dead agent.
pub struct Notices(ParentOnly);

impl Notices {
    pub fn next(&mut self, client: &Client) -> (Notice, Option<OwnedFd>) {
        loop {
            match socket::receive(&self.0) {
                Ok((notice, mut descriptors)) => return (notice, descriptors.pop()),
                // An order is lost on a process that has no descriptor to spare, but the agent lives.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {}
                Err(_) => break,
            }
        }
        loop {
            // Requests wait for the new agent, so that they do not fail on the old one's socket.
            let mut current = client.session();
            if let Ok((session, notices)) = client.membership.connect(true) {
                let resources = std::mem::take(&mut current.resources);
                resources.restore(&session.requests);
                (*current, *self) = (Session { resources, ..session }, notices);
                return (Notice::Rejoined, None);
            }
            drop(current);
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}
