//! Decides who does a network link's work: a thread of the program's that polls a CQ, or else a thread of ours.
//!
//! Ours would only compete with a program that polls, so it then stands by, and looks in once a [`TICK`]. It keeps watch
//! whenever the program may be asleep, or may be waiting for a write by looking at its memory.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use sys::{Lock, ParentOnly, PerProcess};

use crate::bell::Bell;
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(1);
/// Each look takes the core from a program that spins, so after several in a row they come only this often.
const LONG_TICK: Duration = Duration::from_millis(4);
const LOOKS_BEFORE_LONG: u32 = 8;
/// The link counts as idle after this long without a packet or a post. Polls then leave it alone, and cost no system call.
const LINGER: Duration = Duration::from_millis(20);
/// This many empty polls in a tick are a program that spins, not one that looks before it sleeps.
const SPINNING: u32 = 32;

const IDLE: u8 = 0;
const WATCHING: u8 = 1;
const STANDING_BY: u8 = 2;

/// A link's work.
pub trait Source: Sync {
    /// Readable when there is work. Only our thread asks.
    fn descriptor(&self) -> Option<Arc<ParentOnly>>;

    fn deadline(&self) -> Option<Instant>;

    /// Handles what has arrived and what is due. Returns whether anything had arrived.
    fn serve(&self, wait_for_turn: bool) -> bool;

    /// Sends what was kept back for a reply to carry.
    fn pay_debts(&self);
}

pub struct Watch {
    source: OnceLock<&'static dyn Source>,
    mode: AtomicU8,
    bell: Bell,
    /// Since the thread last looked.
    polls: AtomicU32,
    active: AtomicBool,
    one_sided: AtomicBool,
}

static SOURCES: PerProcess<Lock<Vec<&'static dyn Source>>> = PerProcess::new();

/// A program may exit right after its last message, which a card would have acknowledged by then.
extern "C" fn before_exit() {
    let _ = catch_unwind(|| SOURCES.get().lock().iter().for_each(|source| source.pay_debts()));
}

impl Watch {
    pub fn new() -> Result<Self> {
        let (mode, polls) = (AtomicU8::new(IDLE), AtomicU32::new(0));
        Ok(Self {
            source: OnceLock::new(),
            mode,
            bell: Bell::new()?,
            polls,
            active: AtomicBool::new(false),
            one_sided: AtomicBool::new(false),
        })
    }

    pub fn start(&'static self, source: &'static dyn Source) -> Result<()> {
        let source = *self.source.get_or_init(|| source);
        SOURCES.get().lock().push(source);
        sys::at_exit(before_exit);
        let run = move || {
            while catch_unwind(AssertUnwindSafe(|| self.keep(source))).is_err() {
                std::thread::sleep(LINGER);
            }
        };
        sys::spawn_thread("softfabric-wire", run).map(drop).map_err(Error::system("start a thread"))
    }

    pub fn wake(&self) {
        self.bell.ring(1);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.mode.load(Relaxed) == IDLE
    }

    /// Whether a thread of the program's will be back in a moment.
    pub fn program_polls(&self) -> bool {
        self.mode.load(Relaxed) == STANDING_BY
    }

    /// A poll has found its CQ empty.
    #[inline(never)]
    pub fn poll(&self, is_armed: bool) {
        if !is_armed {
            self.polls.store(self.polls.load(Relaxed).saturating_add(1), Relaxed);
        }
        if self.source.get().is_some_and(|source| source.serve(false)) {
            self.note_activity();
        }
    }

    /// Something was sent or received, so timers may be running.
    #[inline]
    pub fn note_activity(&self) {
        if !self.active.load(SeqCst) {
            self.active.store(true, SeqCst);
            if self.mode.compare_exchange(IDLE, WATCHING, SeqCst, SeqCst).is_ok() {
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
        if self.mode.compare_exchange(STANDING_BY, WATCHING, SeqCst, Relaxed).is_ok() {
            self.wake();
        }
    }

    fn keep(&self, source: &dyn Source) {
        let (mut judged_at, mut active_at, mut one_sided_at) = (Instant::now(), Instant::now(), None);
        let mut looks_at_spinning = 0_u32;
        loop {
            // A stream is taken without going back to sleep between its batches.
            if !self.program_polls() && source.serve(true) {
                self.active.store(true, SeqCst);
                if judged_at.elapsed() < TICK && !self.is_idle() {
                    continue;
                }
            }
            let now = Instant::now();
            if now - judged_at >= TICK || self.is_idle() {
                judged_at = now;
                if self.one_sided.swap(false, Relaxed) {
                    one_sided_at = Some(now);
                }
                let spins =
                    self.polls.swap(0, Relaxed) >= SPINNING && one_sided_at.is_none_or(|then| now - then > LINGER);
                looks_at_spinning = if spins { looks_at_spinning.saturating_add(1) } else { 0 };
                let busy = if spins { STANDING_BY } else { WATCHING };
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
            self.sleep(source, now, looks_at_spinning >= LOOKS_BEFORE_LONG);
        }
    }

    fn sleep(&self, source: &dyn Source, now: Instant, has_long_spun: bool) {
        let (mode, descriptor) = (self.mode.load(SeqCst), source.descriptor());
        let due =
            source.deadline().filter(|_| mode != STANDING_BY).map(|deadline| deadline.saturating_duration_since(now));
        let tick = if mode == STANDING_BY && has_long_spun { LONG_TICK } else { TICK };
        let longest = if mode != IDLE { Some(tick) } else { descriptor.is_none().then_some(LINGER) };
        let timeout = due.into_iter().chain(longest).min().and_then(|timeout| timeout.try_into().ok());
        let watched = descriptor.as_deref().filter(|_| mode != STANDING_BY).map(AsFd::as_fd);
        let mut descriptors = [self.bell.as_fd(), watched.unwrap_or(self.bell.as_fd())]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = rustix::event::poll(&mut descriptors, timeout.as_ref());
        if !descriptors[0].revents().is_empty() {
            self.bell.unring(1);
        }
    }
}
