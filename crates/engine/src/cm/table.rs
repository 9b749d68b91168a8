//! The ids of a process, and the queues of their events.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use agent::cm::{Call, CmClient, Handle, PortError};
use smallvec::SmallVec;
use wire::cm::CmEventType;

use super::entry::{Entry, Pending};
use super::iwarp::Sockets;
use super::{Detail, Error, Result};
use crate::event_fd::EventFd;
use crate::faults::Injector;
use crate::process::Process;

pub(super) struct Query {
    pub call: Call,
    pub answer: Option<Result<u16, PortError>>,
}

pub(super) struct Table {
    pub agent: CmClient,
    pub process: Arc<Process>,
    pub injector: Arc<Injector>,
    /// Present on iWARP, once an id has been bound.
    pub sockets: Option<Sockets>,
    pub entries: HashMap<Handle, Entry>,
    pub queries: HashMap<Handle, Query>,
    /// The ids of the queries that were given up on, whose answers are still to come.
    pub overdue: Vec<Handle>,
    /// Every channel's events, by the address of its descriptor and then by age.
    events: BTreeMap<(usize, u64), Pending>,
    /// The descriptors of events that were queued under this hold of the lock.
    pub unsignalled: SmallVec<[Arc<EventFd>; 2]>,
    last_number: u64,
}

fn key(channel: &Arc<EventFd>) -> usize {
    Arc::as_ptr(channel) as usize
}

impl Table {
    pub fn new(process: &Arc<Process>, injector: &Arc<Injector>) -> crate::error::Result<Self> {
        Ok(Self {
            agent: process.agent()?.cm_client(),
            process: process.clone(),
            injector: injector.clone(),
            sockets: None,
            entries: HashMap::new(),
            queries: HashMap::new(),
            overdue: Vec::new(),
            events: BTreeMap::new(),
            unsignalled: SmallVec::new(),
            last_number: 0,
        })
    }

    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn entry(&mut self, handle: Handle) -> Result<&mut Entry> {
        self.entries.get_mut(&handle).ok_or(Error::Destroyed)
    }

    pub fn call(&mut self, handle: Handle, call: Call) {
        if let Some(entry) = self.entries.get(&handle) {
            entry.backend().call(self, handle, call);
        }
    }

    pub fn raise(&mut self, handle: Handle, kind: CmEventType, status: i32, detail: Detail) {
        self.enqueue(handle, Pending { handle, kind, status, detail });
    }

    /// Puts an event on the channel of `holder`, who must see it acknowledged.
    pub fn enqueue(&mut self, holder: Handle, event: Pending) {
        let place = self.next_number();
        let Some(entry) = self.entries.get_mut(&holder) else { return };
        if let Some(withheld) = &mut entry.withheld {
            return withheld.push(event);
        }
        entry.queued.push(place);
        self.events.insert((key(&entry.channel), place), event);
        self.unsignalled.push(entry.channel.clone());
    }

    /// Takes all the events that `holder` has on its channel, oldest first.
    pub fn remove_events(&mut self, holder: Handle) -> Vec<Pending> {
        let Some(entry) = self.entries.get_mut(&holder) else { return Vec::new() };
        entry.queued.drain(..).filter_map(|place| self.events.remove(&(key(&entry.channel), place))).collect()
    }

    /// A channel's oldest event, and its holder.
    pub fn dequeue(&mut self, channel: &Arc<EventFd>) -> Option<(Handle, Pending)> {
        let (&first, _) = self.events.range((key(channel), 0)..=(key(channel), u64::MAX)).next()?;
        let event = self.events.remove(&first)?;
        let listener = self.entries.get(&event.handle)?.listener.filter(|_| event.kind == CmEventType::ConnectRequest);
        let holder = listener.unwrap_or(event.handle);
        self.entries.get_mut(&holder)?.queued.retain(|place| *place != first.1);
        Some((holder, event))
    }
}
