//! Event channels and their events.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use wire::Qpn;
use wire::cm::CmEventType;

use super::{Id, Parameters, Result};
use crate::bell::Bell;
use crate::device::Device;
use crate::events::Ledger;
use crate::{AddressAttributes, Settings};

/// Its descriptor is readable once for each event, and stays open while an id uses the channel.
#[derive(Clone)]
pub struct Channel {
    pub(super) device: &'static Device,
    pub bell: Arc<Bell>,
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
    ledger: Arc<Ledger>,
}

impl Drop for Event {
    fn drop(&mut self) {
        self.ledger.acknowledge(1);
    }
}

impl Channel {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { device: Device::open(settings)?, bell: Arc::new(Bell::new()?) })
    }

    /// Call it after each read of the descriptor. `None` if that event was withdrawn meanwhile.
    pub fn take(&self) -> Option<Event> {
        self.device.cm.with(|table| {
            let (holder, event) = table.dequeue(&self.bell)?;
            let entry = table.entries.get(&holder)?;
            let (token, ledger) = (entry.token, entry.ledger.clone());
            ledger.lend();
            if holder != event.handle {
                table.advance_backlog(holder);
            }
            let id = Id { device: self.device, handle: event.handle };
            Some(Event { id, token, kind: event.kind, status: event.status, detail: event.detail, ledger })
        })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
