//! Decides who does a network link's work: a thread of the program's that polls a CQ, or else a thread of ours.
//!
//! Ours would only compete with a program that polls, so it then stands by, and looks in once a [`TICK`]. It does the work
//! whenever the program may be asleep, and for a while after the program has left a write waiting, as one does that
//! watches its memory for it.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use sys::{JoinHandle, PerProcess, Unpoisoned};

use crate::error::{Error, Result};
use crate::event_fd::EventFd;

const TICK: Duration = Duration::from_millis(1);
/// Each look takes the core from a program that spins, so after several in a row they come only this often.
const LONG_TICK: Duration = Duration::from_millis(4);
const LOOKS_BEFORE_LONG: u32 = 8;
/// The link counts as idle after this long without a packet or a post. Polls then leave it alone, and cost no system call.
const LINGER: Duration = Duration::from_millis(20);
/// This many empty polls in a tick are a program that spins, not one that looks before it sleeps.
const SPINNING: u32 = 32;
/// So is a poll within this many nanoseconds of our look, as each may take long while data flows.
const RECENT: u64 = 100_000;
/// For how long our thread then does the work. It doubles each time, and halves for each longest that passes without one.
const WARY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(1280));

const IDLE: u8 = 0;
const SERVING: u8 = 1;
const STANDING_BY: u8 = 2;

/// A link's work.
pub trait Source: Send + Sync {
    /// Readable when there is work. Only our thread asks.
    fn descriptor(&self) -> Option<Arc<dyn AsFd>>;

    fn deadline(&self) -> Option<Instant>;

    /// Handles what has arrived and what is due. Returns whether anything had arrived.
    fn serve(&self, wait_for_turn: bool) -> bool;

    /// Waits until the packets that another thread is handling have been acknowledged. TCP needs neither this nor the next.
    fn wait_for_acks(&self) {}

    /// It may run in a signal's handler, so it neither allocates nor waits for a lock.
    fn send_owed_acks(&self) {}
}

#[derive(Default)]
pub struct PollOwner {
    /// Set once the link is open. Our thread keeps both until it is stopped.
    link: OnceLock<(Weak<dyn Source>, Weak<EventFd>)>,
    thread: Mutex<Option<JoinHandle>>,
    is_stopped: AtomicBool,
    mode: AtomicU8,
    /// Our thread is in the middle of a turn at the link.
    has_turn: AtomicBool,
    /// Since the thread last looked.
    polls: AtomicU32,
    active: AtomicBool,
    has_write: AtomicBool,
    /// When the last poll ended. During one it lies in the future.
    polled_at: AtomicU64,
}

static OWNERS: PerProcess<Mutex<Vec<Weak<PollOwner>>>> = PerProcess::new();

/// The agent may end with the program, as in a container. This may run in a signal's handler, so it frees nothing.
extern "C" fn before_exit() {
    let Some(Ok(owners)) = OWNERS.peek().map(Mutex::try_lock) else { return };
    for owner in owners.iter().filter_map(Weak::upgrade).map(ManuallyDrop::new) {
        owner
            .link
            .get()
            .and_then(|(source, _)| source.upgrade())
            .map(ManuallyDrop::new)
            .inspect(|source| source.send_owed_acks());
    }
}

/// Whether the program can be left to place writes.
struct Wariness {
    span: Duration,
    until: Instant,
}

impl Wariness {
    fn note_neglect(&mut self, now: Instant) {
        let halvings = (now.saturating_duration_since(self.until).as_millis() / WARY.1.as_millis()).min(8) as u32;
        self.span = (self.span * 2 / (1 << halvings)).clamp(WARY.0, WARY.1);
        self.until = now + self.span;
    }
}

impl PollOwner {
    pub fn start(self: &Arc<Self>, source: Arc<dyn Source>) -> Result<()> {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| sys::at_exit(before_exit));
        let (this, waker) = (self.clone(), Arc::new(EventFd::new()?));
        let link = (Arc::downgrade(&source), Arc::downgrade(&waker));
        let run = move || {
            sys::ask_for_short_slices();
            while catch_unwind(AssertUnwindSafe(|| this.run(&*source, &waker))).is_err() {
                std::thread::sleep(LINGER);
            }
        };
        let thread = sys::spawn_thread("softfabric-wire", run).map_err(Error::system("start a thread"))?;
        *self.thread.locked() = Some(thread);
        self.link.get_or_init(|| link);
        let mut owners = OWNERS.get().locked();
        owners.retain(|known| known.strong_count() != 0);
        owners.push(Arc::downgrade(self));
        Ok(())
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.wake();
        self.thread.locked().take().map(JoinHandle::join);
    }

    pub fn wake(&self) {
        self.link.get().and_then(|(_, waker)| waker.upgrade()).inspect(|waker| waker.add(1));
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.mode.load(Relaxed) == IDLE
    }

    /// Whether a thread of the program's will be back in a moment.
    pub fn program_polls(&self) -> bool {
        self.mode.load(Relaxed) == STANDING_BY
    }

    /// A poll's turn at the link. It counts only if the program `is_polling`, and not on its way to sleep.
    #[inline(never)]
    pub fn poll(&self, is_polling: bool) {
        if is_polling {
            self.polls.store(self.polls.load(Relaxed).saturating_add(1), Relaxed);
        }
        if self.has_turn.load(Relaxed) {
            // It may have lost this very core, and nobody else can take a turn until it has had that back.
            std::thread::yield_now();
        }
        self.polled_at.store(u64::MAX, Relaxed);
        let source = self.link.get().and_then(|(source, _)| source.upgrade());
        if source.is_some_and(|source| sys::with_enough_stack(|| source.serve(false))) {
            self.note_activity();
        }
        self.polled_at.store(sys::clock(), Relaxed);
    }

    /// A poll has taken completions. The program may end once it sees them, and an agent that ends with it cannot send the
    /// ACKs that it owes.
    #[inline(never)]
    pub fn note_completions(&self) {
        if agent::runs_in_this_process() {
            self.link.get().and_then(|(source, _)| source.upgrade()).inspect(|source| source.wait_for_acks());
        }
    }

    /// Something was sent or received, so timers may be running.
    #[inline]
    pub fn note_activity(&self) {
        if !self.active.load(SeqCst) {
            self.active.store(true, SeqCst);
            if self.mode.compare_exchange(IDLE, SERVING, SeqCst, SeqCst).is_ok() {
                self.wake();
            }
        }
    }

    #[inline]
    pub fn note_write(&self) {
        self.has_write.store(true, Relaxed);
    }

    /// The program has armed a CQ, and may be about to sleep.
    pub fn note_arming(&self) {
        self.polls.store(0, Relaxed);
        if self.mode.compare_exchange(STANDING_BY, SERVING, SeqCst, Relaxed).is_ok() {
            self.wake();
        }
    }

    fn take_turn(&self, source: &dyn Source) -> bool {
        self.has_turn.store(true, Relaxed);
        let has_arrivals = source.serve(true);
        self.has_turn.store(false, Relaxed);
        has_arrivals
    }

    fn run(&self, source: &dyn Source, waker: &EventFd) {
        let (mut decided_at, mut active_at) = (Instant::now(), Instant::now());
        let (mut looks_at_spinning, mut wariness) = (0_u32, Wariness { span: Duration::ZERO, until: decided_at });
        while !self.is_stopped.load(SeqCst) && !waker.is_lost() {
            // A stream is taken without going back to sleep between its batches.
            if !self.program_polls() && self.take_turn(source) {
                self.active.store(true, SeqCst);
                if decided_at.elapsed() < TICK && !self.is_idle() {
                    continue;
                }
            }
            let now = Instant::now();
            if now - decided_at >= TICK || self.is_idle() {
                decided_at = now;
                let polls = self.polls.swap(0, Relaxed);
                let is_near = sys::clock().saturating_sub(self.polled_at.load(Relaxed)) < RECENT;
                let spins = (polls >= SPINNING || polls != 0 && is_near) && now >= wariness.until;
                looks_at_spinning = if spins { looks_at_spinning.saturating_add(1) } else { 0 };
                let busy = if spins { STANDING_BY } else { SERVING };
                // The mode goes first, so that activity after our look at the flag finds us idle and wakes us.
                let before = self.mode.swap(if now - active_at > LINGER { IDLE } else { busy }, SeqCst);
                if self.active.swap(false, SeqCst) {
                    active_at = now;
                    let _ = self.mode.compare_exchange(IDLE, busy, SeqCst, SeqCst);
                }
                if before == STANDING_BY && !self.program_polls() {
                    self.has_write.store(false, Relaxed);
                    if self.take_turn(source) {
                        self.note_activity();
                    }
                    if self.has_write.load(Relaxed) {
                        wariness.note_neglect(now);
                    }
                    continue;
                }
            }
            self.sleep(source, waker, now, looks_at_spinning >= LOOKS_BEFORE_LONG);
        }
    }

    fn sleep(&self, source: &dyn Source, waker: &EventFd, now: Instant, has_long_spun: bool) {
        let (mode, descriptor) = (self.mode.load(SeqCst), source.descriptor());
        let due =
            source.deadline().filter(|_| mode != STANDING_BY).map(|deadline| deadline.saturating_duration_since(now));
        let tick = if mode == STANDING_BY && has_long_spun { LONG_TICK } else { TICK };
        let longest = if mode != IDLE { Some(tick) } else { descriptor.is_none().then_some(LINGER) };
        let timeout = due.into_iter().chain(longest).min().and_then(|timeout| timeout.try_into().ok());
        let watched = descriptor.as_deref().filter(|_| mode != STANDING_BY).map(AsFd::as_fd);
        let mut descriptors =
            [waker.as_fd(), watched.unwrap_or(waker.as_fd())].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = rustix::event::poll(&mut descriptors, timeout.as_ref());
        if !descriptors[0].revents().is_empty() {
            waker.take_back(1);
        }
    }
}
