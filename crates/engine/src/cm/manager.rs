//! Holds a device's table of ids under its lock, and signals the events that are queued in it.

use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

use agent::cm::{Call, Handle, PortError};
use sys::Unpoisoned;
use sys::network::Watcher;
use wire::cm::CmEventType;

use super::entry::{Entry, Pending, Phase};
use super::iwarp::Sockets;
use super::resolve::Wait;
use super::table::{Query, Table};
use super::{Detail, Error, Result};
use crate::link::Links;
use crate::process::Process;
use crate::status::{CmIdStatus, ListenerStatus};

/// The connection manager's part of a device.
pub struct Manager {
    pub(super) process: Arc<Process>,
    pub(super) links: Arc<Links>,
    /// Another device's, which holds the ids of channels that span several devices.
    pub(super) host: Mutex<Weak<Self>>,
    /// Wakes the control thread, which owns it.
    pub(super) watcher: Weak<Watcher>,
    /// Locked before the table.
    pub(super) waits: Mutex<Vec<Wait>>,
    table: Mutex<Table>,
    pub(super) answered: Condvar,
    /// Held from the table's release until its events are signalled, so that a withdrawal finds the counts to take back.
    signalling: Mutex<()>,
}

impl Manager {
    pub fn new(links: Arc<Links>, watcher: Weak<Watcher>) -> crate::error::Result<Self> {
        let table = Table::new(&links.process, &links.injector)?;
        let (waits, answered, signalling) = Default::default();
        Ok(Self {
            process: table.process.clone(),
            links,
            host: Mutex::default(),
            watcher,
            waits,
            table: Mutex::new(table),
            answered,
            signalling,
        })
    }

    /// Forgets the ids that were dropped and never destroyed, and ends the thread for iWARP's handshakes.
    pub fn close(&self) {
        self.waits.locked().clear();
        let sockets = self.with(|table| {
            table.entries.clear();
            table.sockets.take()
        });
        sockets.into_iter().for_each(Sockets::stop);
    }

    pub fn links_of(&self, handle: Handle) -> Option<Arc<Links>> {
        Some(self.lock().entries.get(&handle)?.local.links.clone())
    }

    /// Runs `action` on each id that uses this device, in whichever table it lies.
    fn for_each_id(&self, mut action: impl FnMut(&mut Table, Handle)) {
        let host = self.host.locked().upgrade();
        for manager in host.as_deref().into_iter().chain([self]) {
            manager.with(|table| {
                let own = table.entries.iter().filter(|(_, entry)| entry.local.process().id == self.process.id);
                Vec::from_iter(own.map(|(&handle, _)| handle)).into_iter().for_each(|handle| action(table, handle));
            });
        }
    }

    fn describe_each<T>(&self, describe: impl Fn(&Entry) -> Option<T>) -> Vec<T> {
        let mut all = Vec::new();
        self.for_each_id(|table, handle| all.extend(describe(&table.entries[&handle])));
        all
    }

    pub fn listeners(&self) -> Vec<ListenerStatus> {
        let describe = |entry: &Entry| {
            let address = entry.source.filter(|_| entry.phase == Phase::Listening)?;
            Some(ListenerStatus { address, port_space: format!("{:?}", entry.space).to_uppercase() })
        };
        let mut listeners = self.describe_each(describe);
        listeners.sort_by_key(|listener| listener.address);
        listeners
    }

    /// The ids that have an address.
    pub fn ids(&self) -> Vec<CmIdStatus> {
        let describe = |entry: &Entry| {
            let state = match entry.phase {
                Phase::Idle | Phase::Bound => "ADDR_BOUND",
                Phase::Listening => "LISTEN",
                Phase::AddressResolved => "ADDR_RESOLVED",
                Phase::RouteResolved => "ROUTE_RESOLVED",
                Phase::Timewait | Phase::Closed => "DISCONNECT",
                _ => "CONNECT",
            };
            Some(CmIdStatus {
                state: state.into(),
                port_space: entry.space as u32,
                port: entry.local.port.number,
                transport: entry.transport.to_string(),
                qpn: Some(entry.own.qpn.get()).filter(|&qpn| qpn != 0),
                source: entry.source?,
                destination: entry.destination,
            })
        };
        let mut ids = self.describe_each(describe);
        ids.sort_by_key(|id| (id.source, id.destination));
        ids
    }

    /// Tells each id that is tied to the device that it is gone.
    pub fn announce_removal(&self) {
        self.announce(CmEventType::DeviceRemoval, |_| true);
    }

    /// Raises an event on each id whose own address `concerns` picks.
    pub(super) fn announce(&self, kind: CmEventType, concerns: impl Fn(IpAddr) -> bool) {
        self.for_each_id(|table, handle| {
            if table.entries[&handle].source_ip().is_some_and(&concerns) {
                table.raise(handle, kind, 0, Detail::None);
            }
        });
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.locked()
    }

    /// Descriptors are signalled after the lock is released, or the thread that they wake would at once sleep on it.
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.lock();
        let outcome = action(&mut table);
        if !table.unsignalled.is_empty() {
            let (fds, _signalling) = (std::mem::take(&mut table.unsignalled), self.signalling.lock());
            drop(table);
            fds.iter().for_each(|fd| fd.add(1));
        }
        outcome
    }

    /// Takes back the events that `holder` has on its channel, oldest first. Call it before queueing any.
    pub(super) fn withdraw(&self, table: &mut Table, holder: Handle) -> Vec<Pending> {
        let Some(entry) = table.entries.get(&holder).filter(|entry| !entry.queued.is_empty()) else {
            return Vec::new();
        };
        let _signalling = self.signalling.lock();
        entry.channel.take_back(entry.queued.len());
        table.remove_events(holder)
    }

    /// Makes a call that has an answer, and waits for it, under the next agent if need be.
    pub(super) fn ask(
        &self,
        handle: Handle,
        call: Call,
        then: impl FnOnce(&mut Table, u16),
    ) -> Result<Result<(), PortError>> {
        let mut table = self.lock();
        let mut wait = agent::Wait::new(!table.agent.call(handle, call.clone()) || !table.overdue.is_empty());
        table.queries.insert(handle, Query { call, answer: None });
        while table.queries.get(&handle).is_some_and(|asked| asked.answer.is_none())
            && let Some(slice) = wait.next_slice()
        {
            table = self.answered.wait_timeout(table, slice).unwrap_or_else(PoisonError::into_inner).0;
        }
        let query = table.queries.remove(&handle);
        if let Some(answer) = query.as_ref().and_then(|query| query.answer) {
            return Ok(answer.map(|port| then(&mut table, port)));
        }
        table.overdue.push(handle);
        if query.is_some_and(|query| matches!(query.call, Call::Bind(_))) {
            table.call_agent(handle, Call::Unbind);
            table.overdue.push(handle);
        }
        Err(Error::NoAnswer)
    }
}
