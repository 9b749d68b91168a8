//! Carries an established connection from one connection manager to its successor.

use serde::{Deserialize, Serialize};
use wire::cm::{CommId, ServiceId};
use wire::{Gid, Qpn};

use super::table::QpKey;
use super::{Cm, State};

/// Everything needed to close a connection, from either side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub id: CommId,
    pub peer_id: CommId,
    pub local: Gid,
    pub peer: Gid,
    service: ServiceId,
    guid: u64,
    qpn: Qpn,
    peer_qp: Option<QpKey>,
}

impl Cm {
    /// Complete once the peer's REP or RTU has come.
    pub fn record(&self, id: CommId) -> Option<Record> {
        let found = self.connections.get(&id)?;
        Some(Record {
            id,
            peer_id: found.peer_id,
            local: found.local,
            peer: found.peer,
            service: found.service,
            guid: found.guid,
            qpn: found.qpn,
            peer_qp: found.peer_qp,
        })
    }

    /// Takes the connection in as established, unless another has its id by now.
    #[must_use]
    pub fn restore(&mut self, record: &Record) -> bool {
        if self.connections.contains_key(&record.id) {
            return false;
        }
        let (connection, bookkeeping) =
            self.open_as(record.id, State::Established, record.local, record.peer, record.service);
        (connection.peer_id, connection.peer_qp) = (record.peer_id, record.peer_qp);
        (connection.guid, connection.qpn) = (record.guid, record.qpn);
        bookkeeping.by_peer_qp.extend(record.peer_qp.map(|key| (key, record.id)));
        true
    }
}
