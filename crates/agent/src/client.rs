//! A process's side of the agent: finds or starts it, asks it for peers, and rejoins when it is replaced.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use sys::{Backoff, ParentOnly, Segment, Unpoisoned};

use crate::protocol::{FabricState, Notice, Reply, Request};
use crate::{Fabric, Identity, MAX_PROCESSES, PortError, ProcessId, cm, server, socket, subnet};

/// An agent may be exiting as we connect, or another process may be between binding its name and listening.
const JOIN_ATTEMPTS: usize = 1000;

/// How long a process that leaves waits for the agent's thread, which may be telling other hosts of it.
const PARTING_TIME: Duration = Duration::from_secs(1);

/// How to start the agent where none runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launch {
    /// As `PROGRAM agent`.
    Program(PathBuf),
    /// As a thread of this process. It runs while the fabric has members. If the process ends first, a survivor starts
    /// the next agent.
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
pub struct Reservation {
    pub id: ProcessId,
    fabric: Fabric,
    holder: ParentOnly,
}

impl Reservation {
    pub fn new(fabric: &Fabric) -> Result<Self, JoinError> {
        let (id, holder) = fabric.claim_number()?.ok_or_else(|| JoinError::Full(fabric.clone()))?;
        Ok(Self { id, fabric: fabric.clone(), holder: holder.into() })
    }

    pub fn join(
        self,
        launch: Launch,
        counters: OwnedFd,
        credentials: Credentials,
    ) -> Result<(Client, Notices), JoinError> {
        let (Self { id, fabric, holder }, Credentials { arena, memory, capture }) = (self, credentials);
        let captures = capture.is_some();
        let credentials =
            [Some(counters), Some(arena), memory, capture].into_iter().flatten().map(ParentOnly::from).collect();
        let membership =
            Membership { id, fabric, launch, credentials, captures, thread: Mutex::default(), _holder: holder };
        let (session, notices) = membership.connect(false)?;
        Ok((Client { membership, session: Mutex::new(session), has_left: AtomicBool::new(false) }, notices))
    }
}

struct Membership {
    id: ProcessId,
    fabric: Fabric,
    launch: Launch,
    credentials: Vec<ParentOnly>,
    captures: bool,
    /// The agent's, if this member started it as a thread.
    thread: Mutex<Option<JoinHandle<()>>>,
    _holder: ParentOnly,
}

pub(crate) struct Session {
    pub requests: Arc<ParentOnly>,
    pub resources: subnet::Resources,
    fabric_state: Arc<Segment<FabricState>>,
    notices: Arc<ParentOnly>,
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
        let fabric_state = Segment::open(descriptors.first().ok_or(io::Error::from(Errno::PROTO))?.as_fd(), 0)?;
        let (requests, notices) = (Arc::new(requests), Arc::new(ParentOnly::from(ours)));
        let session = Session {
            requests,
            resources: Default::default(),
            fabric_state: Arc::new(fabric_state),
            notices: notices.clone(),
        };
        Ok((session, Notices(notices)))
    }

    fn start_agent(&self, listener: ParentOnly) -> Result<(), JoinError> {
        match &self.launch {
            Launch::Thread => {
                let thread = sys::spawn_thread("softfabric-agent", move || drop(server::serve(listener.as_fd())))?;
                *self.thread.locked() = Some(thread);
                Ok(())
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
    has_left: AtomicBool,
}

impl Client {
    pub(crate) fn session(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Leaves the fabric, and ends the stream of notices.
    pub fn leave(&self) {
        self.has_left.store(true, SeqCst);
        let (session, thread) = (self.session(), self.membership.thread.locked().take());
        let is_alone = || {
            socket::send(&session.requests, &Request::Summary, &[]).ok()?;
            let (Reply::Summary(summary), _) = socket::receive(&session.requests).ok()? else { return None };
            (summary.members.len() == 1).then_some(())
        };
        let thread = thread.filter(|_| is_alone().is_some());
        for socket in [&session.requests, &session.notices] {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
        let (deadline, mut backoff) = (Instant::now() + PARTING_TIME, Backoff::default());
        while thread.as_ref().is_some_and(|thread| !thread.is_finished()) && Instant::now() < deadline {
            backoff.wait();
        }
        drop(thread.filter(JoinHandle::is_finished).map(JoinHandle::join));
    }

    pub fn fabric_state(&self) -> Arc<Segment<FabricState>> {
        self.session().fabric_state.clone()
    }

    /// The line to the present agent's connection manager. Take a new one at [`Notice::Rejoined`].
    pub fn cm_client(&self) -> cm::CmClient {
        let session = self.session();
        cm::CmClient {
            number: self.membership.id.number(),
            socket: session.requests.clone(),
            fabric_state: session.fabric_state.clone(),
        }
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
    pub fn peer_credentials(&self, number: usize) -> io::Result<Option<Credentials>> {
        let session = self.session();
        socket::send(&session.requests, &Request::GetPeer(number), &[])?;
        let (Reply::Peer { captures }, mut descriptors) = socket::receive(&session.requests)? else { return Ok(None) };
        let (capture, mut descriptors) = (descriptors.pop_if(|_| captures), descriptors.into_iter());
        Ok(descriptors.next().map(|arena| Credentials { arena, memory: descriptors.next(), capture }))
    }
}

/// The stream of notices. One thread must keep reading it, as that is also what replaces a dead agent.
pub struct Notices(Arc<ParentOnly>);

impl Notices {
    /// `None` once the client has left.
    pub fn next(&mut self, client: &Client) -> Option<(Notice, Option<OwnedFd>)> {
        loop {
            match socket::receive(&self.0) {
                Ok((notice, mut descriptors)) => return Some((notice, descriptors.pop())),
                // An order is lost on a process that has no descriptor to spare, but the agent lives.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {}
                Err(_) => break,
            }
        }
        loop {
            // Requests wait for the new agent, so that they do not fail on the old one's socket.
            let mut current = client.session();
            if client.has_left.load(SeqCst) {
                return None;
            } else if let Ok((session, notices)) = client.membership.connect(true) {
                let resources = std::mem::take(&mut current.resources);
                resources.restore(&session.requests);
                (*current, *self) = (Session { resources, ..session }, notices);
                return Some((Notice::Rejoined, None));
            }
            drop(current);
            std::thread::park_timeout(Duration::from_secs(1));
        }
    }
}
