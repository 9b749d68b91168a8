//! How threads sleep on a socket, and wake each other.
//!
//! The first thread to sleep on a socket leads: it alone reads the socket's eventfd, which completions signal. Later ones
//! follow, each on an eventfd of its thread's. Whoever changes the socket wakes them all, and a leader whose call ends
//! wakes the followers, so that one takes over. What a thread has joined is kept with the thread, and so is undone if it is
//! cancelled.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use engine::EventFd;
use libc::pollfd;
use rustix::io::Errno;
use sys::{Generation, Unpoisoned};

use crate::sizes::polling_time;
use crate::{Result, kernel};

/// How far one attempt at a call has got.
pub enum Step<T> {
    Done(T),
    Sleep(Sleep),
}

impl<T> Step<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Done(value) => Step::Done(convert(value)),
            Self::Sleep(sleep) => Step::Sleep(sleep),
        }
    }
}

/// What a call waits for before its next attempt.
#[derive(Clone, Copy)]
pub struct Sleep(How);

#[derive(Clone, Copy)]
enum How {
    Read(RawFd),
    /// On [`POLLED`], whose first `eventfds` entries are ours.
    Poll {
        eventfds: usize,
        milliseconds: i32,
    },
}

impl Sleep {
    pub(crate) fn read(eventfd: RawFd) -> Self {
        Self(How::Read(eventfd))
    }

    pub(crate) fn poll(mut eventfds: Vec<RawFd>, others: &[pollfd], timeout: Option<Duration>) -> Self {
        eventfds.sort_unstable();
        eventfds.dedup();
        let ours = eventfds.iter().map(|&fd| pollfd { fd, events: libc::POLLIN, revents: 0 });
        POLLED.with(|list| list.replace(ours.chain(others.iter().copied()).collect()));
        let milliseconds = timeout.map_or(-1, |left| left.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX));
        Self(How::Poll { eventfds: eventfds.len(), milliseconds })
    }

    /// Sleeps. This is a cancellation point, and owns nothing that needs dropping.
    pub fn wait(self) -> Result<(), Errno> {
        match self.0 {
            How::Read(fd) => kernel::read_count(fd),
            How::Poll { eventfds, milliseconds } => {
                kernel::sleep_on(POLLED, milliseconds)?;
                let entry = |index| POLLED.with(|list| list.borrow().get(index).copied());
                let mut signalled = (0..eventfds).filter_map(entry).filter(|entry| entry.revents != 0);
                signalled.try_for_each(|entry| kernel::read_count(entry.fd))
            }
        }
    }
}

/// What one call of the program's keeps between its attempts.
#[derive(Clone, Copy, Default)]
pub struct Call {
    began: Option<Instant>,
    has_joined: bool,
    pub(crate) transferred: usize,
}

impl Call {
    /// The bytes that it has moved, which a call that is cut short returns in place of an error.
    pub fn transferred(&self) -> usize {
        self.transferred
    }

    pub(crate) fn has_waited(&self) -> bool {
        self.began.is_some()
    }

    fn elapsed(&mut self) -> Duration {
        self.began.get_or_insert_with(Instant::now).elapsed()
    }

    pub(crate) fn left_of(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        timeout.map(|timeout| timeout.saturating_sub(self.elapsed()))
    }

    /// Whether to stop polling. `since` is when the call last got anywhere, and starts as `None`.
    pub(crate) fn has_polled_enough(&mut self, since: &mut Option<Instant>) -> bool {
        let now = Instant::now();
        self.began.get_or_insert(now);
        now - *since.get_or_insert(now) >= polling_time()
    }

    /// Must follow the last attempt.
    pub fn finish(&mut self) {
        if std::mem::take(&mut self.has_joined) {
            THREAD.with(|thread| thread.borrow_mut().as_mut().map(Thread::leave_all));
        }
    }
}

sys::per_thread! {
    static THREAD: Option<Thread> = None;
    static POLLED: Vec<pollfd> = Vec::new();
}

thread_local! {
    static IDENTITY: u8 = const { 0 };
}

/// A number that no other living thread has.
fn this_thread() -> usize {
    IDENTITY.with(|identity| std::ptr::from_ref(identity).addr())
}

struct Thread {
    generation: Generation,
    eventfd: Option<Arc<EventFd>>,
    joined: Vec<Arc<Sleepers>>,
}

impl Thread {
    fn new() -> Self {
        Self { generation: Generation::current(), eventfd: None, joined: Vec::new() }
    }

    fn leave_all(&mut self) {
        if self.generation.is_current() {
            self.joined.drain(..).for_each(|sleepers| sleepers.leave());
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.leave_all();
    }
}

/// The threads that sleep on one socket. Join and wake them under the lock of what they wait for.
pub struct Sleepers {
    eventfd: Arc<EventFd>,
    /// The eventfd's.
    pub number: RawFd,
    has_any: AtomicBool,
    changes: AtomicU64,
    threads: Mutex<Threads>,
}

#[derive(Default)]
struct Threads {
    leader: Option<usize>,
    followers: Vec<(usize, Arc<EventFd>)>,
}

impl Sleepers {
    pub fn new(eventfd: Arc<EventFd>) -> Arc<Self> {
        let number = eventfd.as_fd().as_raw_fd();
        let (has_any, changes, threads) = Default::default();
        Arc::new(Self { eventfd, number, has_any, changes, threads })
    }

    /// Counts what an edge-triggered epoll reports: an arrival, new room, or a change of state.
    pub fn count_change(&self) {
        self.changes.fetch_add(1, Relaxed);
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// Returns the eventfd that this thread must sleep on.
    pub fn join(self: &Arc<Self>, call: &mut Call) -> Result<RawFd> {
        call.has_joined = true;
        let join = |thread: &mut Thread| {
            if !thread.generation.is_current() {
                *thread = Thread::new();
            }
            let (me, mut threads) = (this_thread(), self.threads.locked());
            if threads.leader != Some(me) && threads.followers.iter().all(|follower| follower.0 != me) {
                thread.joined.push(self.clone());
            }
            threads.followers.retain(|follower| follower.0 != me);
            self.has_any.store(true, Relaxed);
            if *threads.leader.get_or_insert(me) == me {
                return Ok(self.number);
            }
            let eventfd = thread.eventfd.take().map_or_else(|| EventFd::new().map(Arc::new), Ok)?;
            threads.followers.push((me, eventfd.clone()));
            Ok(thread.eventfd.insert(eventfd).as_fd().as_raw_fd())
        };
        THREAD.with(|thread| join(thread.borrow_mut().get_or_insert_with(Thread::new)))
    }

    fn leave(&self) {
        let (me, mut threads) = (this_thread(), self.threads.locked());
        threads.followers.retain(|follower| follower.0 != me);
        if threads.leader.take_if(|leader| *leader == me).is_some() {
            threads.followers.iter().for_each(|follower| follower.1.add(1));
        }
        self.has_any.store(threads.leader.is_some() || !threads.followers.is_empty(), Relaxed);
    }

    /// Wakes all but the calling thread.
    pub fn wake(&self) {
        if self.has_any.load(Relaxed) {
            let (me, threads) = (this_thread(), self.threads.locked());
            if threads.leader.is_some_and(|leader| leader != me) {
                self.eventfd.add(1);
            }
            threads.followers.iter().filter(|follower| follower.0 != me).for_each(|follower| follower.1.add(1));
        }
    }
}
