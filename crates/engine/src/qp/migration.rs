//! Automatic path migration: a connection on a subnet moves to its alternate path when its retries run out, when its program
//! says so, or when its peer has moved.

use std::sync::atomic::Ordering::Relaxed;

use shm::{Signals, process_of};
use verbs::{AlternatePath, Attributes, Mask, Modification};
use wire::AsyncEventType;

use super::QueuePair;
use super::send::SendQueue;
use crate::error::{Error, Result};
use crate::link::Notice;
use crate::port::Port;
use crate::process::Process;
use crate::responder::Responder;

/// `IBV_MIG_MIGRATED`. Of the other two, `IBV_MIG_REARM` leads to `IBV_MIG_ARMED` at once.
const MIGRATED: u32 = 0;
const ARMED: u32 = 2;

/// Loads and arms the alternate path, as far as `mask` says.
pub(super) fn apply(change: &Modification, process: &Process, mask: Mask, new: &mut Attributes) -> Result<()> {
    let arms = mask.contains(Mask::PATH_MIG_STATE) && change.migration_state != MIGRATED;
    if (arms || mask.contains(Mask::ALT_PATH)) && process.node.is_none() {
        return Err(Error::Unsupported("path migration on any link but InfiniBand"));
    }
    if mask.contains(Mask::ALT_PATH) {
        let AlternatePath { address, port, pkey_index, timeout } = change.alternate;
        Port::among(&process.ports, port.into())?.pkey(pkey_index.into())?;
        Error::at_most("alt_timeout", timeout, 31, "what its bits hold")?;
        process.address(verbs::AddressAttributes { port, ..address })?;
        new.alternate = change.alternate;
    }
    if arms {
        Error::at_most("path_mig_state", change.migration_state, ARMED, "IBV_MIG_ARMED")?;
        new.is_armed = new.alternate.port != 0;
    }
    Ok(())
}

pub(super) fn is_asked_for(change: &Modification, mask: Mask) -> bool {
    mask.contains(Mask::PATH_MIG_STATE) && change.migration_state == MIGRATED
}

impl QueuePair {
    /// Returns whether it was armed, and so has moved.
    #[cold]
    pub(super) fn migrate(&self, sq: &mut SendQueue) -> bool {
        let (process, AlternatePath { address, port, pkey_index, timeout }) =
            (&self.info.process, sq.attributes.alternate);
        let is_armed = std::mem::take(&mut sq.attributes.is_armed);
        let Some(Ok(address)) = is_armed.then(|| process.address(verbs::AddressAttributes { port, ..address })) else {
            return false;
        };
        sq.attributes = Attributes { address, port, pkey_index: pkey_index as u8, timeout, ..sq.attributes };
        self.notify(sq, Notice::Modified);
        self.publish(&sq.attributes);
        self.events.raise(AsyncEventType::PathMigrated);
        true
    }

    /// Does what the first packet on the new path would.
    #[cold]
    pub(super) fn tell_peer_of_migration(&self, sq: &SendQueue) {
        let (process, Attributes { port, address, peer: qpn, .. }) = (&self.info.process, sq.attributes);
        let arrives = process.route(port, address.lid).is_some_and(|route| route.stop.is_none());
        let Some(peer) = arrives.then(|| process.peer(process_of(qpn))).flatten() else { return };
        if Responder::new(&peer, qpn).is_some_and(|responder| responder.record.peer.load(Relaxed) == self.qpn.get()) {
            peer.arena.signal_qp(qpn, Signals::MIGRATED);
        }
    }
}
