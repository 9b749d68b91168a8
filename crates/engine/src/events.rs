//! Asynchronous events, and the count of events that a program has taken but not yet acknowledged.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use sys::Unpoisoned;
use wire::AsyncEventType;

use crate::check::{self, Kind, Site};
use crate::event_fd::EventFd;
use crate::report::{report, report_always};

/// Under `--check`, how much longer a call waits for acknowledgements before the process is ended.
const CHECKED_TIMEOUT: Duration = Duration::from_secs(3);

/// Events that the program holds. Their object cannot be destroyed until it has acknowledged them.
#[derive(Default)]
pub struct UnackedEvents {
    held: Mutex<u64>,
    /// Set under the lock. A notification is a system call even when nobody waits.
    is_awaited: AtomicBool,
    acknowledged: Condvar,
}

impl UnackedEvents {
    pub fn hand_out(&self) {
        *self.held.locked() += 1;
    }

    pub fn acknowledge(&self, count: u64) {
        let mut held = self.held.locked();
        *held = held.saturating_sub(count);
        if self.is_awaited.load(Relaxed) {
            self.acknowledged.notify_all();
        }
    }

    /// Blocks as a card's library does, but says after a second what for.
    pub fn wait(&self, call: &'static str, remedy: &str) {
        let held = self.held.locked();
        self.is_awaited.store(true, Relaxed);
        let (held, _) = self
            .acknowledged
            .wait_timeout_while(held, Duration::from_secs(1), |held| *held != 0)
            .unwrap_or_else(PoisonError::into_inner);
        if *held != 0 && Kind::DestroyWaits.is_enabled() {
            let what = format!("{call} waits for {held} event(s) that are not acknowledged: call {remedy} first");
            check::find(Kind::DestroyWaits, std::ptr::from_ref(self).addr() as u64, what, &[("called", &Site::here())]);
            if self
                .acknowledged
                .wait_timeout_while(held, CHECKED_TIMEOUT, |held| *held != 0)
                .is_ok_and(|(_, wait)| wait.timed_out())
            {
                report_always(format!("check: {call} would wait for ever, so the process ends here"), "");
                sys::exit_at_once(check::EXIT_STATUS);
            }
        } else if *held != 0 {
            report(call, format_args!("waiting for {held} event(s) that are not acknowledged: call {remedy} first"));
            drop(self.acknowledged.wait_while(held, |held| *held != 0));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    pub kind: AsyncEventType,
    /// What [`EventSource::set_token`] was given for the object that it concerns.
    pub token: usize,
}

/// A context's events, oldest first.
pub struct EventQueue {
    /// The context owns it, so that it closes even if the program leaves objects behind.
    fd: Weak<EventFd>,
    waiting: Mutex<VecDeque<(AsyncEventType, Arc<Subject>)>>,
}

impl EventQueue {
    pub fn new(fd: &Arc<EventFd>) -> Self {
        Self { fd: Arc::downgrade(fd), waiting: Mutex::default() }
    }

    pub fn take(&self) -> Option<AsyncEvent> {
        let mut waiting = self.waiting.locked();
        let (kind, subject) = waiting.pop_front()?;
        subject.unacked.hand_out();
        Some(AsyncEvent { kind, token: subject.token.load(Acquire) })
    }
}

#[derive(Default)]
struct Subject {
    token: AtomicUsize,
    /// The object outlives the program's last handle on it.
    is_muted: AtomicBool,
    unacked: UnackedEvents,
}

/// The part of an object that raises asynchronous events.
pub struct EventSource {
    queue: Arc<EventQueue>,
    subject: Arc<Subject>,
}

impl EventSource {
    pub(crate) fn new(queue: &Arc<EventQueue>) -> Self {
        Self { queue: queue.clone(), subject: Arc::default() }
    }

    /// Sets the number by which events name the object.
    pub fn set_token(&self, token: usize) {
        self.subject.token.store(token, Release);
    }

    pub fn token(&self) -> usize {
        self.subject.token.load(Acquire)
    }

    pub fn acknowledge(&self) {
        self.subject.unacked.acknowledge(1);
    }

    pub(crate) fn set_muted(&self, is_muted: bool) {
        let _waiting = self.queue.waiting.locked();
        self.subject.is_muted.store(is_muted, Relaxed);
    }

    pub(crate) fn raise(&self, kind: AsyncEventType) {
        let mut waiting = self.queue.waiting.locked();
        if self.subject.is_muted.load(Relaxed) {
            return;
        }
        waiting.push_back((kind, self.subject.clone()));
        self.queue.fd.upgrade().inspect(|fd| fd.add(1));
    }

    /// Withdraws the events that the program has not taken, and waits for those that it has.
    pub(crate) fn retire(&self, call: &'static str) {
        let mut waiting = self.queue.waiting.locked();
        let before = waiting.len();
        waiting.retain(|(_, subject)| !Arc::ptr_eq(subject, &self.subject));
        self.queue.fd.upgrade().inspect(|fd| fd.take_back(before - waiting.len()));
        drop(waiting);
        self.subject.unacked.wait(call, "ibv_ack_async_event");
    }
}
