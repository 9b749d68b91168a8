//! iWARP: each queue pair has a TCP connection of its own, which the connection manager makes and hands over.

mod connection;
mod endpoint;
mod host;
mod outbox;

use std::sync::Arc;

pub use connection::{Connection, Handover};
pub use endpoint::Endpoint;
use verbs::opcodes::SendOps;
use verbs::{Operation, Payload, QpState};

use super::{Link, Links, Owner};
use crate::error::{Error, Result};

/// Refuses what RDMAP has no message for.
pub(super) fn check_request(operation: &Operation, payload: Payload<'_>) -> Result<()> {
    match (operation, payload) {
        (Operation::Read(_), Payload::Gather([_, _, ..])) => {
            Err(Error::Rule("on iWARP a read has one scatter entry (max_sge_rd): post one read for each"))
        }
        _ if SendOps::IWARP.offers(operation) => Ok(()),
        (Operation::Send(_), _) => Err(Error::Rule("on iWARP only a write can carry immediate data, not a send")),
        _ => Err(Error::Unsupported("flushes and atomic writes on iWARP")),
    }
}

/// Gives a queue pair its connection, which stays unread until [`start`].
pub fn attach(links: &Links, owner: &dyn Owner, made: &Handover) -> Result<()> {
    let (endpoint, mut outcome) = (links.open_iwarp()?, Ok(()));
    owner.with_link(&mut |link, queue| match (queue.attributes.state, link.innermost()) {
        (QpState::Rtr | QpState::Rts, Link::Iwarp(slot @ None)) => {
            *slot = Some(Box::new(Connection::new(endpoint.clone(), made.clone())));
        }
        (_, Link::Iwarp(Some(_))) => outcome = Err(Error::Rule("the queue pair has a connection already")),
        (state, _) => outcome = Err(Error::NotReady { state, needed: QpState::Rts }),
    });
    outcome
}

pub fn start(owner: &Arc<dyn Owner>) {
    owner.with_link(&mut |link, _| {
        if let Link::Iwarp(Some(connection)) = link.innermost() {
            connection.start(owner);
        }
    });
}
