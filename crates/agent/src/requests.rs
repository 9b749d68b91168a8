//! A process's socket for requests. The agent may be stopped, so no call waits on it for long.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use sys::{ParentOnly, Unpoisoned};

use crate::protocol::{Reply, Request};
use crate::socket;

/// Why a call failed with ETIMEDOUT.
pub const NO_ANSWER: &str = "the fabric's agent does not answer: it is probably stopped, so resume it or kill it";

/// Longer than a new agent waits for the processes of the last one.
const LIMIT: Duration = Duration::from_secs(5);
const SLICE: Duration = Duration::from_millis(100);

/// How much longer a call waits for the agent. Time counts in slices, so that a stop of this process does not use it up.
pub struct Wait {
    left: Duration,
    since: Option<Instant>,
}

impl Wait {
    /// An agent that still owes an answer is given only a moment.
    pub fn new(is_overdue: bool) -> Self {
        Self { left: if is_overdue { SLICE } else { LIMIT }, since: None }
    }

    /// How long to sleep next, or `None` when the time is up.
    pub fn next_slice(&mut self) -> Option<Duration> {
        let spent = self.since.replace(Instant::now()).map_or(Duration::ZERO, |since| since.elapsed().min(SLICE));
        self.left = self.left.saturating_sub(spent);
        Some(self.left.min(SLICE)).filter(|slice| !slice.is_zero())
    }

    fn retry<T>(
        &mut self,
        socket: BorrowedFd<'_>,
        ready: PollFlags,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let slice = self.next_slice().ok_or(Errno::TIMEDOUT)?.try_into().ok();
                    let _ = rustix::event::poll(&mut [PollFd::new(&socket, ready)], slice.as_ref());
                }
                outcome => return outcome,
            }
        }
    }
}

/// The words for an errno that came of talking to the agent.
pub(crate) fn describe(errno: i32) -> String {
    if errno == Errno::TIMEDOUT.raw_os_error() {
        NO_ANSWER.to_owned()
    } else {
        io::Error::from_raw_os_error(errno).to_string()
    }
}

pub(crate) struct Requests {
    pub socket: ParentOnly,
    /// Replies that nobody waits for any more. They come before any other.
    overdue: Mutex<usize>,
    /// Requests without a reply for which the socket had no room. A thread sends them while there are any.
    unsent: Mutex<VecDeque<Request>>,
}

impl Requests {
    pub fn new(socket: ParentOnly) -> Self {
        Self { socket, overdue: Mutex::default(), unsent: Mutex::default() }
    }

    pub fn ask(&self, request: &Request, descriptors: &[BorrowedFd<'_>]) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.ask_on(self.socket.as_fd(), request, descriptors)
    }

    /// `socket` is our own, already checked.
    pub fn ask_on(
        &self,
        socket: BorrowedFd<'_>,
        request: &Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let mut overdue = self.overdue.locked();
        let mut wait = Wait::new(*overdue != 0);
        let receive = || socket::receive_with(socket, RecvFlags::DONTWAIT);
        let is_timeout = |error: &io::Error| error.kind() == ErrorKind::TimedOut;
        while *overdue != 0 {
            if wait.retry(socket, PollFlags::IN, receive).is_err_and(|error| is_timeout(&error)) {
                return Err(Errno::TIMEDOUT.into());
            }
            (*overdue, wait) = (*overdue - 1, Wait::new(false));
        }
        wait.retry(socket, PollFlags::OUT, || socket::send_with(socket, request, descriptors, SendFlags::DONTWAIT))?;
        wait.retry(socket, PollFlags::IN, receive).inspect_err(|error| *overdue += usize::from(is_timeout(error)))
    }

    /// Sends a request that has no reply. Returns false if it is the first to be kept back for an agent that does not read.
    pub fn tell(self: &Arc<Self>, request: Request) -> bool {
        let mut unsent = self.unsent.locked();
        if !unsent.is_empty() {
            unsent.push_back(request);
            return true;
        }
        let socket = self.socket.as_fd();
        let send = || socket::send_with(socket, &request, &[], SendFlags::DONTWAIT);
        if !Wait::new(false).retry(socket, PollFlags::OUT, send).is_err_and(|error| error.kind() == ErrorKind::TimedOut)
        {
            return true;
        }
        let this = self.clone();
        if sys::spawn_thread("softfabric-send", move || this.send_unsent()).is_ok() {
            unsent.push_back(request);
        }
        false
    }

    fn send_unsent(&self) {
        loop {
            let mut unsent = self.unsent.locked();
            while let Some(request) = unsent.front() {
                match socket::send_with(&self.socket, request, &[], SendFlags::DONTWAIT) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    _ => unsent.pop_front(),
                };
            }
            if unsent.is_empty() {
                return;
            }
            drop(unsent);
            let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::OUT)], None);
        }
    }
}
