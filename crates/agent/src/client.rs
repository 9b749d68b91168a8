//! A process's side of the agent: finds or starts it, asks it for peers, and rejoins when it is replaced.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use sys::{Backoff, Descriptor, JoinHandle, ParentOnly, Segment, Unpoisoned};

use crate::launch::{self, JoinError};
use crate::protocol::{FabricState, Notice, Reply, Request};
use crate::requests::Requests;
use crate::{Fabric, Identity, PortError, ProcessId, XrcOpening, cm, server, socket, subnet};

/// How long a process that leaves waits for the agent's thread, which may be telling other hosts of it.
const PARTING_TIME: Duration = Duration::from_secs(1);

/// How many agents are threads of this process.
static THREADS: sys::PerProcess<AtomicUsize> = sys::PerProcess::new();

#[inline]
pub fn runs_in_this_process() -> bool {
    THREADS.peek().is_some_and(|threads| threads.load(Relaxed) != 0)
}

/// How to start the agent where none runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launch {
    /// As `PROGRAM agent`, or else as a thread: after `setuid` or `chroot` the program may be out of reach.
    Program(PathBuf),
    /// As a thread of this process. It runs while the fabric has members. If the process ends first, a survivor starts
    /// the next agent.
    Thread,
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

    /// `device` is the member's, and `devices` all that the process has, each with the number of its ports.
    pub fn join(
        self,
        launch: Launch,
        (device, devices): (String, Vec<(String, u8)>),
        counters: OwnedFd,
        credentials: Credentials,
    ) -> Result<(Client, Notices), JoinError> {
        let (Self { id, fabric, holder }, Credentials { arena, memory, capture }) = (self, credentials);
        let captures = capture.is_some();
        let credentials =
            [Some(counters), Some(arena), memory, capture].into_iter().flatten().map(ParentOnly::from).collect();
        let membership =
            Membership { id, fabric, launch, device, devices, credentials, captures, thread: Mutex::default(), holder };
        let (session, notices) = membership.connect(false)?;
        Ok((
            Client {
                membership,
                session: Mutex::new(session),
                has_left: AtomicBool::new(false),
                leaving: Condvar::new(),
            },
            notices,
        ))
    }
}

struct Membership {
    id: ProcessId,
    fabric: Fabric,
    launch: Launch,
    device: String,
    devices: Vec<(String, u8)>,
    credentials: Vec<ParentOnly>,
    captures: bool,
    /// The agent's, if this member started it as a thread.
    thread: Mutex<Option<JoinHandle>>,
    holder: ParentOnly,
}

pub(crate) struct Session {
    pub requests: Arc<Requests>,
    pub xrc_domains: Vec<u64>,
    pub resources: subnet::Resources,
    fabric_state: Arc<Segment<FabricState>>,
    outage: crate::Outage,
    notices: Arc<ParentOnly>,
}

impl Membership {
    fn is_intact(&self) -> bool {
        self.credentials.iter().chain([&self.holder]).all(|fd| fd.is_intact())
    }

    fn connect(&self, is_rejoining: bool) -> Result<(Session, Notices), JoinError> {
        launch::persist(|| self.try_connect(is_rejoining))
    }

    fn try_connect(&self, is_rejoining: bool) -> Result<(Session, Notices), JoinError> {
        let requests = launch::connect(&self.fabric, |listener| self.start_agent(listener))?;
        let (ours, theirs) = socket::pair()?;
        let descriptors: Vec<_> =
            [theirs.as_fd()].into_iter().chain(self.credentials.iter().map(AsFd::as_fd)).collect();
        let name = std::fs::read("/proc/self/comm").unwrap_or_default();
        let (pid, name) = (std::process::id(), String::from_utf8_lossy(name.trim_ascii_end()).into());
        let identity = Identity { pid, name, device: self.device.clone(), devices: self.devices.clone() };
        let join = Request::Join {
            id: self.id,
            fabric: self.fabric.to_string(),
            host: self.fabric.host(),
            is_rejoining,
            identity,
            captures: self.captures,
        };
        let requests = Requests::new(requests);
        let (reply, descriptors) = requests.ask(&join, &descriptors)?;
        let outage = match reply {
            Reply::Joined(outage) => outage,
            Reply::NoRoom(limit) => return Err(JoinError::NoRoom(limit)),
            _ => return Err(io::Error::from(Errno::PROTO).into()),
        };
        let fabric_state = Segment::open(descriptors.first().ok_or(io::Error::from(Errno::PROTO))?.as_fd(), 0)?;
        let (requests, notices) = (Arc::new(requests), Arc::new(ParentOnly::from(ours)));
        let session = Session {
            requests,
            xrc_domains: Vec::new(),
            resources: Default::default(),
            fabric_state: Arc::new(fabric_state),
            outage,
            notices: notices.clone(),
        };
        Ok((session, Notices(notices)))
    }

    fn start_agent(&self, listener: ParentOnly) -> io::Result<()> {
        if let Launch::Program(path) = &self.launch
            && launch::start_program(path, &listener).is_ok()
        {
            return Ok(());
        }
        let user = rustix::process::geteuid().as_raw();
        let serve = move || {
            THREADS.get().fetch_add(1, Relaxed);
            drop(server::serve(&listener, user));
            THREADS.get().fetch_sub(1, Relaxed);
        };
        let thread = sys::spawn_thread("softfabric-agent", serve)?;
        *self.thread.locked() = Some(thread);
        Ok(())
    }
}

/// This process as a member of a fabric.
pub struct Client {
    membership: Membership,
    session: Mutex<Session>,
    has_left: AtomicBool,
    /// Ends the pause between attempts to rejoin.
    leaving: Condvar,
}

impl Client {
    pub(crate) fn session(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False once the program has closed the descriptors that make it a member.
    pub fn is_intact(&self) -> bool {
        self.membership.is_intact()
    }

    /// Leaves the fabric, and ends the stream of notices.
    pub fn leave(&self) {
        self.has_left.store(true, SeqCst);
        let (session, thread) = (self.session(), self.membership.thread.locked().take());
        self.leaving.notify_all();
        let is_alone = || {
            let (Reply::Summary(summary), _) =
                session.requests.ask(&Request::Summary(self.membership.fabric.host()), &[]).ok()?
            else {
                return None;
            };
            (summary.members.len() == 1).then_some(())
        };
        let thread = thread.filter(|_| is_alone().is_some());
        for socket in [&session.requests.socket, &*session.notices] {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
        let (deadline, mut backoff) = (Instant::now() + PARTING_TIME, Backoff::default());
        while thread.as_ref().is_some_and(|thread| !thread.is_finished()) && Instant::now() < deadline {
            backoff.wait();
        }
        thread.filter(JoinHandle::is_finished).map(JoinHandle::join);
    }

    /// The state of its device when it joined.
    pub fn outage(&self) -> crate::Outage {
        self.session().outage
    }

    pub fn fabric_state(&self) -> Arc<Segment<FabricState>> {
        self.session().fabric_state.clone()
    }

    /// The line to the present agent's connection manager. Take a new one at [`Notice::Rejoined`].
    pub fn cm_client(&self) -> cm::CmClient {
        let session = self.session();
        cm::CmClient {
            number: self.membership.id.number(),
            requests: session.requests.clone(),
            fabric_state: session.fabric_state.clone(),
        }
    }

    /// This process's socket on the RoCE port. It is steered only while the present agent lives.
    pub fn borrow_port(&self, address: Option<std::net::IpAddr>) -> Result<ParentOnly, PortError> {
        let session = self.session();
        match session.requests.ask(&Request::BorrowPort(address), &[])? {
            (Reply::Port(Err(error)), _) => Err(error),
            (_, mut descriptors) => Ok(descriptors.pop().ok_or(io::Error::from(Errno::PROTO))?.into()),
        }
    }

    /// The credentials of the process that has this number, if the agent knows one.
    pub fn peer_credentials(&self, number: usize) -> Result<Option<Credentials>, JoinError> {
        Ok(credentials_of(self.session().requests.ask(&Request::GetPeer(number), &[])?))
    }

    /// Gives `meet` those credentials, and whether it may keep them. At the descriptor limit it gets only the arena, and may not.
    pub fn meet<T: Send>(
        &self,
        number: usize,
        meet: impl FnOnce(Credentials, bool) -> T + Send,
    ) -> Result<Option<T>, JoinError> {
        match self.peer_credentials(number) {
            Err(error) if error.errno() == Errno::MFILE => {}
            outcome => return Ok(outcome?.map(|found| meet(found, true))),
        }
        let session = self.session();
        let (requests, socket) = (&session.requests, session.requests.socket.as_fd());
        Ok(sys::with_own_descriptors(Some(socket), || {
            let found = credentials_of(requests.ask_on(socket, &Request::GetPeer(number), &[])?);
            io::Result::Ok(found.map(|found| meet(Credentials { memory: None, capture: None, ..found }, false)))
        })??)
    }
}

fn credentials_of((reply, mut descriptors): (Reply, Vec<OwnedFd>)) -> Option<Credentials> {
    let Reply::Peer { captures } = reply else { return None };
    let (capture, mut descriptors) = (descriptors.pop_if(|_| captures), descriptors.into_iter());
    descriptors.next().map(|arena| Credentials { arena, memory: descriptors.next(), capture })
}

/// The stream of notices. One thread must keep reading it, as that is also what replaces a dead agent.
pub struct Notices(Arc<ParentOnly>);

impl Notices {
    /// Sleeps until [`Self::next`] has something, `other` is readable or the time is up. Returns which of the two is ready.
    pub fn wait(&self, other: &Descriptor, timeout: Option<Duration>) -> [bool; 2] {
        // Waiting on a number that has become the program's does it no harm.
        let mut watched = [&**self.0, other].map(|fd| PollFd::from_borrowed_fd(fd.unverified(), PollFlags::IN));
        match rustix::event::poll(&mut watched, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => watched.map(|fd| !fd.revents().is_empty()),
            // A descriptor limit below two makes `poll` fail, and notices must still be read.
            Err(_) => [true, false],
        }
    }

    /// `None` once the client has left, or has lost its descriptors.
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
            if client.has_left.load(SeqCst) || !client.is_intact() {
                return None;
            } else if let Ok((session, notices)) = client.membership.connect(true) {
                let resources = std::mem::take(&mut current.resources);
                resources.restore(&session.requests);
                let xrc_domains = std::mem::take(&mut current.xrc_domains);
                for &domain in &xrc_domains {
                    let _ = session.requests.ask(&Request::OpenXrcDomain(domain, XrcOpening::ANY), &[]);
                }
                (*current, *self) = (Session { resources, xrc_domains, ..session }, notices);
                return Some((Notice::Rejoined, None));
            }
            drop(client.leaving.wait_timeout(current, Duration::from_secs(1)));
        }
    }
}
