//! What a queue pair needs for each state, given what its id knows.

use std::sync::Arc;

use verbs::{Access, AddressAttributes, Mask, Modification, QpState, Transport};
use wire::cm::Path;

use super::entry::{Entry, Phase, Reply};
use super::{Id, Result};
use crate::error::Error as VerbsError;
use crate::port::Port;
use crate::qp::QueuePair;

/// `RDMA_UDP_QKEY`.
pub const UDP_QKEY: u32 = 0x0123_4567;

/// A queue pair whose state the connection manager changes. Each call takes it anew, so an id never outlives one.
pub trait Connectable {
    fn pair(&self) -> &QueuePair;
    fn change(&self, change: &Modification) -> Result<()>;
}

impl Connectable for Arc<QueuePair> {
    fn pair(&self) -> &QueuePair {
        self
    }

    fn change(&self, change: &Modification) -> Result<()> {
        Ok(self.modify(change).map(drop)?)
    }
}

pub(super) fn address_of(port: &Port, path: Path) -> AddressAttributes {
    let Path { source, destination, flow_label, traffic_class, hop_limit, .. } = path;
    let base = AddressAttributes { is_global: true, port: port.number, ..AddressAttributes::default() };
    AddressAttributes {
        destination,
        source_index: port.source_index(source),
        flow_label,
        traffic_class,
        hop_limit,
        ..base
    }
}

impl Entry {
    pub(super) fn address(&self) -> Option<AddressAttributes> {
        self.subnet.map(|path| path.address()).or_else(|| self.path().map(|path| address_of(&self.local.port, path)))
    }

    fn attributes(&self, state: QpState) -> Result<Modification> {
        let is_connected = self.transport != Transport::Ud;
        let mask = match state {
            QpState::Init => Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY | Mask::ACCESS_FLAGS,
            QpState::Rtr | QpState::Rts if is_connected && self.peer.is_none() => {
                return Err(self.instead_of(Phase::Replied));
            }
            QpState::Rtr => {
                let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
                Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN | responder
            }
            QpState::Rts => Mask::SQ_PSN | Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC,
            _ => return Err(VerbsError::invalid("qp_state", state as u32, "INIT, RTR or RTS").into()),
        };
        // Until the peer has spoken, the id's own request says whether it will serve reads.
        let asked = (self.phase == Phase::Connecting).then_some(self.own.responder_resources);
        let access = match self.peer.map(|peer| peer.initiator_depth).or(asked) {
            None => Access::empty(),
            Some(0) => Access::REMOTE_WRITE,
            Some(_) => Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
        };
        let peer = self.peer.unwrap_or_default();
        Ok(Modification {
            mask: (mask | Mask::STATE) & self.transport.attributes(),
            state: state as u32,
            access: access.bits(),
            port: self.local.port.number,
            qkey: UDP_QKEY,
            address: self.address().unwrap_or_default(),
            mtu: self.mtu.code(),
            peer: peer.qpn.get(),
            receive_psn: self.own.receive_psn.get(),
            send_psn: peer.receive_psn.get(),
            timeout: self.options.ack_timeout.unwrap_or(self.ack_timeout),
            retry_count: self.retry_count,
            rnr_retry: peer.rnr_retry,
            initiator_depth: self.own.initiator_depth,
            responder_resources: self.own.responder_resources,
            ..Modification::default()
        })
    }
}

impl Id {
    /// For a program that changes its queue pair's state itself.
    pub fn qp_attributes(&self, state: QpState) -> Result<Modification> {
        self.with_entry(|entry| {
            let has_ended =
                matches!(entry.phase, Phase::Listening | Phase::Disconnecting | Phase::Timewait | Phase::Closed);
            if entry.source_ip().is_none() {
                return Err(VerbsError::Rule("the id has no device yet: bind it to an address, or resolve one").into());
            } else if has_ended && entry.transport != Transport::Ud && entry.reply != Reply::Pending {
                // A server that disconnects at once may overtake the reply, which must still lead to a connection.
                return Err(entry.instead_of(Phase::RouteResolved));
            }
            entry.attributes(state)
        })
    }

    /// The way to a UD queue pair at the id's destination, whose number the caller has learnt by other means.
    pub fn address_of(&self, qpn: wire::Qpn) -> Result<AddressAttributes> {
        self.with_entry(|entry| {
            entry.aim_at(qpn);
            entry.address().ok_or_else(|| entry.phase.instead_of(Phase::RouteResolved))
        })
    }

    /// Readies a new queue pair: to INIT for a connection, to RTS for datagrams.
    pub fn prepare(&self, qp: &dyn Connectable) -> Result<()> {
        let transport = qp.pair().transport;
        self.with_entry(|entry| {
            if (transport == Transport::Ud) != (entry.transport == Transport::Ud) {
                let rule =
                    "a UD queue pair goes with an id for datagrams (RDMA_PS_UDP), and any other type with RDMA_PS_TCP";
                return Err(VerbsError::Rule(rule).into());
            }
            entry.transport = transport;
            Ok(())
        })?;
        if transport == Transport::Ud { self.bring_up(qp) } else { qp.change(&self.qp_attributes(QpState::Init)?) }
    }

    /// INIT comes again, because the access flags are known only now.
    pub(super) fn bring_up(&self, qp: &dyn Connectable) -> Result<()> {
        let changes = self.with_entry(|entry| {
            entry.transport = qp.pair().transport;
            if entry.source_ip().is_some_and(|ip| !entry.local.has(ip)) {
                qp.pair().take_any_gid();
            }
            let change = |state| entry.attributes(state);
            Ok([change(QpState::Init)?, change(QpState::Rtr)?, change(QpState::Rts)?])
        })?;
        changes.iter().try_for_each(|change| qp.change(change))
    }
}

/// Flushes its requests.
pub(super) fn shut_down(qp: &dyn Connectable) -> Result<()> {
    qp.change(&Modification { mask: Mask::STATE, state: QpState::Err as u32, ..Modification::default() })
}
