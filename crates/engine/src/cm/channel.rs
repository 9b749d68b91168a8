//! Event channels and their events.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use agent::cm::Handle;
use sys::Unpoisoned;
use verbs::AddressAttributes;
use wire::Qpn;
use wire::cm::CmEventType;

use super::manager::Manager;
use super::ports::Ports;
use super::{Id, Parameters};
use crate::event_fd::EventFd;
use crate::events::UnackedEvents;
use crate::settings::LinkKind;

/// The devices stay open for as long as a channel or an id has one of these.
pub(super) type KeepOpen = Arc<dyn Send + Sync>;

/// Its descriptor is readable once for each event, and stays open while an id uses the channel.
#[derive(Clone)]
pub struct Channel {
    pub(super) manager: Arc<Manager>,
    pub(super) keep_open: KeepOpen,
    pub(super) ports: Ports,
    pub fd: Arc<EventFd>,
}

#[derive(Clone, Debug, Default)]
pub enum Detail {
    #[default]
    None,
    /// The depths are from the receiver's point of view.
    Connection(Parameters<Vec<u8>>),
    /// A request has only the private data.
    Datagram {
        private: Vec<u8>,
        address: AddressAttributes,
        qpn: Qpn,
        qkey: u32,
    },
    Group {
        group: IpAddr,
        token: usize,
        address: AddressAttributes,
    },
    /// What the program gave to [`Id::write_event`].
    Argument(u64),
}

/// Pass it to [`Event::settle`] before acting on it. Dropping it acknowledges it.
pub struct Event {
    /// A new id, if this is a request.
    pub id: Id,
    /// What [`Id::set_token`] was given for the id or, if this is a request, for its listener.
    pub token: usize,
    pub kind: CmEventType,
    pub status: i32,
    pub detail: Detail,
    unacked: Arc<UnackedEvents>,
}

impl Event {
    /// Lets the id or listener that it came through be destroyed while the event is still held.
    pub fn acknowledge_early(&mut self) {
        std::mem::take(&mut self.unacked).acknowledge(1);
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.unacked.acknowledge(1);
    }
}

impl Channel {
    /// Its ids can use these devices, and lie in the table of one of them, which is on iWARP only if all are.
    pub(crate) fn new(devices: &[&Arc<Manager>], keep_open: KeepOpen) -> crate::error::Result<Self> {
        let rank = |device: &&&Arc<Manager>| {
            [LinkKind::Roce, LinkKind::InfiniBand, LinkKind::Iwarp].map(|link| link != device.process.settings.link)
        };
        let manager = Arc::clone(devices.iter().min_by_key(rank).expect("a process has a device"));
        for device in devices.iter().filter(|device| !Arc::ptr_eq(device, &manager)) {
            *device.host.locked() = Arc::downgrade(&manager);
        }
        let ports = Ports::of(&Vec::from_iter(devices.iter().map(|device| device.links.clone())));
        Ok(Self { manager, keep_open, ports, fd: Arc::new(EventFd::new()?) })
    }

    pub(super) fn id(&self, handle: Handle) -> Id {
        Id { manager: self.manager.clone(), handle, _keep_open: self.keep_open.clone() }
    }

    /// Call it after each read of the descriptor. `None` if that event was withdrawn meanwhile.
    pub fn take(&self) -> Option<Event> {
        self.manager.with(|table| {
            let (holder, event) = table.dequeue(&self.fd)?;
            let entry = table.entries.get(&holder)?;
            let (token, unacked) = (entry.token, entry.unacked.clone());
            unacked.hand_out();
            if holder != event.handle {
                table.advance_backlog(holder);
            }
            let id = self.id(event.handle);
            Some(Event { id, token, kind: event.kind, status: event.status, detail: event.detail, unacked })
        })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
