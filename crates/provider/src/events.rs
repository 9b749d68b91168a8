//! Event queues: what happens to connections, and what a program writes there itself.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::limits::MAX_WRITTEN_EVENTS;
use crate::wake::Alarm;
use crate::{Error, Fault, Identity, Request, Result, Waiting};

#[derive(Clone)]
pub enum Event {
    /// The identity is the passive endpoint's.
    Request(Identity, Arc<Request>),
    Connected(Identity, Vec<u8>),
    Shutdown(Identity),
    Written {
        kind: u32,
        bytes: Vec<u8>,
    },
}

/// A connection that was not made.
#[derive(Clone)]
pub struct Refusal {
    pub endpoint: Identity,
    pub fault: Fault,
    /// What the peer gave to `fi_reject`.
    pub data: Vec<u8>,
}

struct Waitlist {
    events: VecDeque<Result<Event, Refusal>>,
    alarm: Alarm,
}

/// Each endpoint that is bound to it holds a reference.
pub struct EventQueue {
    list: Mutex<Waitlist>,
    pub waiting: Arc<Waiting>,
}

impl EventQueue {
    pub fn new(wait_object: u32) -> Result<Arc<Self>> {
        let alarm = Alarm::new(wait_object)?;
        Ok(Arc::new(Self {
            waiting: alarm.waiting.clone(),
            list: Mutex::new(Waitlist { events: VecDeque::new(), alarm }),
        }))
    }

    fn list(&self) -> MutexGuard<'_, Waitlist> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn push(&self, event: Result<Event, Refusal>) {
        let mut list = self.list();
        list.events.push_back(event);
        list.alarm.ring();
    }

    pub fn write(&self, kind: u32, bytes: &[u8]) -> Result<()> {
        if self.list().events.len() >= MAX_WRITTEN_EVENTS {
            return Err(Error::Again);
        }
        self.push(Ok(Event::Written { kind, bytes: bytes.to_vec() }));
        Ok(())
    }

    /// Shows `look` the oldest entry, which is removed if it returns true beside its result.
    pub fn read<T>(&self, look: impl FnOnce(&Result<Event, Refusal>) -> (T, bool)) -> Option<T> {
        let mut list = self.list();
        let (result, is_taken) = look(list.events.front()?);
        if is_taken {
            list.events.pop_front();
        }
        Some(result)
    }

    pub fn read_refusal(&self, keep: bool) -> Option<Refusal> {
        let events = &mut self.list().events;
        let index = events.iter().position(Result::is_err)?;
        if keep { events[index].clone().err() } else { events.remove(index)?.err() }
    }

    /// Whether the program may now sleep on the descriptor.
    pub fn may_sleep(&self) -> Result<bool> {
        self.waiting.check().map(|()| self.set_alarm_if_empty())
    }

    fn set_alarm_if_empty(&self) -> bool {
        let mut list = self.list();
        if list.events.is_empty() {
            list.alarm.set();
        }
        list.events.is_empty()
    }

    /// False if the time ran out.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        self.waiting.check()?;
        Ok(self.waiting.until(timeout, || (!self.set_alarm_if_empty()).then_some(())).is_some())
    }

    /// Withdraws the events of an endpoint that closes, as they point at its handle.
    pub(crate) fn forget(&self, closed: Identity) {
        self.list().events.retain(|event| match event {
            Ok(Event::Request(endpoint, _) | Event::Connected(endpoint, _) | Event::Shutdown(endpoint))
            | Err(Refusal { endpoint, .. }) => *endpoint != closed,
            Ok(Event::Written { .. }) => true,
        });
    }

    pub fn check_unused(self: &Arc<Self>) -> Result<()> {
        Error::unused("event queue", Arc::strong_count(self) - 1, "endpoints")
    }
}
