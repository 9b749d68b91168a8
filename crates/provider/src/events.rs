//! Event queues: what happens to connections and address vectors, and what a program writes there itself.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::limits::MAX_WRITTEN_EVENTS;
use crate::wait_object::Notifier;
use crate::{EndpointHandle, Error, Fault, Request, Result, WaitObject};

#[derive(Clone)]
pub enum Event {
    /// A connection request, with the handle of the passive endpoint that received it.
    Request(EndpointHandle, Arc<Request>),
    Connected(EndpointHandle, Vec<u8>),
    Shutdown(EndpointHandle),
    /// An insertion into an address vector has ended.
    Inserted {
        vector: EndpointHandle,
        context: usize,
        count: u64,
    },
    Written {
        kind: u32,
        bytes: Vec<u8>,
    },
}

/// The error entry for a connection attempt or an insertion that failed.
#[derive(Clone)]
pub struct EventFailure {
    pub endpoint: EndpointHandle,
    pub fault: Fault,
    /// What the peer gave to `fi_reject`.
    pub data: Vec<u8>,
    /// The context of the insertion, and the index of the address in it.
    pub insertion: Option<(usize, u64)>,
}

struct EventList {
    events: VecDeque<Result<Event, EventFailure>>,
    notifier: Notifier,
}

/// Each endpoint that is bound to it holds a reference.
pub struct EventQueue {
    list: Mutex<EventList>,
    pub wait_object: Arc<WaitObject>,
}

impl EventQueue {
    pub fn new(wait_kind: u32) -> Result<Arc<Self>> {
        let notifier = Notifier::new(wait_kind)?;
        Ok(Arc::new(Self {
            wait_object: notifier.wait_object.clone(),
            list: Mutex::new(EventList { events: VecDeque::new(), notifier }),
        }))
    }

    fn list(&self) -> MutexGuard<'_, EventList> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn push(&self, event: Result<Event, EventFailure>) {
        let mut list = self.list();
        list.events.push_back(event);
        list.notifier.notify();
    }

    pub fn write(&self, kind: u32, bytes: &[u8]) -> Result<()> {
        if self.list().events.len() >= MAX_WRITTEN_EVENTS {
            return Err(Error::Again);
        }
        self.push(Ok(Event::Written { kind, bytes: bytes.to_vec() }));
        Ok(())
    }

    /// Passes the oldest entry to `look`, which returns a result and whether to remove the entry.
    pub fn read<T>(&self, look: impl FnOnce(&Result<Event, EventFailure>) -> (T, bool)) -> Option<T> {
        let mut list = self.list();
        let (result, is_taken) = look(list.events.front()?);
        if is_taken {
            list.events.pop_front();
        }
        Some(result)
    }

    pub fn read_failure(&self, keep: bool) -> Option<EventFailure> {
        let events = &mut self.list().events;
        let index = events.iter().position(Result::is_err)?;
        if keep { events[index].clone().err() } else { events.remove(index)?.err() }
    }

    /// Whether the program may now sleep on the descriptor.
    pub fn may_sleep(&self) -> Result<bool> {
        self.wait_object.check().map(|()| self.arm_if_empty())
    }

    fn arm_if_empty(&self) -> bool {
        let mut list = self.list();
        if list.events.is_empty() {
            list.notifier.arm();
        }
        list.events.is_empty()
    }

    /// False if the time ran out.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        self.wait_object.check()?;
        Ok(self.wait_object.until(timeout, || (!self.arm_if_empty()).then_some(()))?.is_some())
    }

    /// Removes the events of an endpoint that is closing, because they point at its handle.
    pub(crate) fn forget(&self, closed: EndpointHandle) {
        self.list().events.retain(|event| match event {
            Ok(Event::Request(endpoint, _) | Event::Connected(endpoint, _) | Event::Shutdown(endpoint))
            | Ok(Event::Inserted { vector: endpoint, .. })
            | Err(EventFailure { endpoint, .. }) => *endpoint != closed,
            Ok(Event::Written { .. }) => true,
        });
    }

    pub fn check_unused(self: &Arc<Self>) -> Result<()> {
        Error::unused("event queue", Arc::strong_count(self) - 1, "endpoints, domains or address vectors")
    }
}
