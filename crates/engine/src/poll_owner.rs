//! Decides who does a network link's work: a thread of the program's that polls a CQ, or else a thread of ours.
//!
//! Ours would only compete with a program that polls, so it then stands by, and looks in once a [`TICK`]. It does the work
//! whenever the program may be asleep, or may be waiting for a write by looking at its memory.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use sys::{Backoff, JoinHandle, PerProcess, Unpoisoned};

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
/// How long `exit` waits for the last acknowledgements to leave.
const EXIT_TIME: Duration = Duration::from_millis(250);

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

    /// Sends what was kept back for a reply to carry.
    fn flush_acks(&self);

    /// Waits until the packets that another thread is handling have been acknowledged.
    fn wait_for_acks(&self);
}

#[derive(Default)]
pub struct PollOwner {
    /// Set once the link is open. Our thread keeps both until it is stopped.
    link: OnceLock<(Weak<dyn Source>, Weak<EventFd>)>,
    thread: Mutex<Option<JoinHandle>>,
    is_stopped: AtomicBool,
    is_flush_due: AtomicBool,
    mode: AtomicU8,
    /// Since the thread last looked.
    polls: AtomicU32,
    active: AtomicBool,
    one_sided: AtomicBool,
}

static OWNERS: PerProcess<Mutex<Vec<Weak<PollOwner>>>> = PerProcess::new();

/// A program may exit right after its last message, which a card would have acknowledged by then.
///
/// `exit` may be called by a signal's handler, on a thread that holds any of our locks or the allocator's. So our thread
/// sends the acknowledgements, and this one waits only for a while.
extern "C" fn before_exit() {
    let (deadline, mut backoff) = (Instant::now() + EXIT_TIME, Backoff::default());
    let Some(Ok(owners)) = OWNERS.peek().map(Mutex::try_lock) else { return };
    for owner in owners.iter().filter_map(Weak::upgrade).map(ManuallyDrop::new) {
        owner.is_flush_due.store(!owner.is_idle() && !owner.is_stopped.load(SeqCst), SeqCst);
        owner.wake();
        while owner.is_flush_due.load(SeqCst) && Instant::now() < deadline {
            backoff.wait();
        }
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
        let source = self.link.get().and_then(|(source, _)| source.upgrade());
        if source.is_some_and(|source| sys::with_enough_stack(|| source.serve(false))) {
            self.note_activity();
        }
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
    pub fn note_one_sided(&self) {
        self.one_sided.store(true, Relaxed);
    }

    /// The program has armed a CQ, and may be about to sleep.
    pub fn note_arming(&self) {
        self.polls.store(0, Relaxed);
        if self.mode.compare_exchange(STANDING_BY, SERVING, SeqCst, Relaxed).is_ok() {
            self.wake();
        }
    }

    fn run(&self, source: &dyn Source, waker: &EventFd) {
        let (mut decided_at, mut active_at, mut one_sided_at) = (Instant::now(), Instant::now(), None);
        let mut looks_at_spinning = 0_u32;
        while !self.is_stopped.load(SeqCst) && !waker.is_lost() {
            if self.is_flush_due.load(SeqCst) {
                // A poll that was interrupted may keep its turn for good, and `serve` would wait for it.
                source.flush_acks();
                self.is_flush_due.store(false, SeqCst);
            }
            // A stream is taken without going back to sleep between its batches.
            if !self.program_polls() && source.serve(true) {
                self.active.store(true, SeqCst);
                if decided_at.elapsed() < TICK && !self.is_idle() {
                    continue;
                }
            }
            let now = Instant::now();
            if now - decided_at >= TICK || self.is_idle() {
                decided_at = now;
                if self.one_sided.swap(false, Relaxed) {
                    one_sided_at = Some(now);
                }
                let spins =
                    self.polls.swap(0, Relaxed) >= SPINNING && one_sided_at.is_none_or(|then| now - then > LINGER);
                looks_at_spinning = if spins { looks_at_spinning.saturating_add(1) } else { 0 };
                let busy = if spins { STANDING_BY } else { SERVING };
                // The mode goes first, so that activity after our look at the flag finds us idle and wakes us.
                let before = self.mode.swap(if now - active_at > LINGER { IDLE } else { busy }, SeqCst);
                if self.active.swap(false, SeqCst) {
                    active_at = now;
                    let _ = self.mode.compare_exchange(IDLE, busy, SeqCst, SeqCst);
                }
                if before == STANDING_BY && !self.program_polls() {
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
