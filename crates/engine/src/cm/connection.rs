//! Making and closing connections, and looking up datagram services.

use agent::cm::{Call, ConnectRequest, Family, Handshake};
use verbs::Transport;
use wire::cm::{self, CmEventType, Ece, Endpoint, RejectReason, limit};
use wire::{Code, Qpn};

use super::attributes::shut_down;
use super::entry::{Entry, Phase, Reply};
use super::{Connectable, Detail, Error, Event, Id, Result, UDP_QKEY};
use crate::error::Error as VerbsError;
use crate::report::report;

/// Larger retry counts are cut to their three bits' worth, as Linux does.
const MAX_RETRIES: u8 = 7;

/// `struct rdma_conn_param`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parameters<Bytes> {
    pub private: Bytes,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    pub retry_count: u8,
    pub rnr_retry: u8,
    /// This and `qpn` count only where no queue pair is given.
    pub srq: bool,
    pub qpn: Qpn,
}

impl Parameters<&[u8]> {
    /// As a depth: the device's limit or, when accepting, what the peer asked for.
    pub const MOST: u8 = u8::MAX;

    /// For a program that gives none.
    pub fn generous() -> Self {
        let (responder_resources, initiator_depth) = (Self::MOST, Self::MOST);
        let (retry_count, rnr_retry) = (MAX_RETRIES, MAX_RETRIES);
        Self { responder_resources, initiator_depth, retry_count, rnr_retry, ..Self::default() }
    }

    fn endpoint(&self, entry: &Entry, qp: Option<&dyn Connectable>) -> Result<Endpoint> {
        let settings = &entry.local.process().settings;
        let depth = |what, wanted, offered: Option<u8>, most: u8, limit| match wanted {
            _ if entry.transport == Transport::Ud => Ok(0),
            Self::MOST => Ok(offered.unwrap_or(u8::MAX).min(most)),
            _ => VerbsError::at_most(what, wanted, most, limit)
                .map(|()| wanted)
                .map_err(|error| settings.blame_card(error)),
        };
        let (issued, served) = entry.peer.map(|peer| (peer.initiator_depth, peer.responder_resources)).unzip();
        Ok(Endpoint {
            qpn: qp.map_or(self.qpn, |qp| qp.pair().qpn),
            srq: qp.map_or(self.srq, |qp| qp.pair().has_srq()),
            responder_resources: depth(
                "responder_resources",
                self.responder_resources,
                issued,
                settings.limits.responder_resources,
                "max_qp_rd_atom",
            )?,
            initiator_depth: depth(
                "initiator_depth",
                self.initiator_depth,
                served,
                settings.limits.initiator_depth,
                "max_qp_init_rd_atom",
            )?,
            rnr_retry: self.rnr_retry.min(MAX_RETRIES),
            flow_control: self.flow_control,
            ..entry.own
        })
    }
}

impl Id {
    fn private(entry: &Entry, data: &[u8], for_connections: usize, for_datagrams: usize) -> Result<Vec<u8>> {
        let field = if entry.transport == Transport::Ud { for_datagrams } else { for_connections };
        let limit = entry.backend().private_limit(field);
        if data.len() <= limit { Ok(data.to_vec()) } else { Err(Error::PrivateData { length: data.len(), limit }) }
    }

    /// Sets the vendor options that the id's request or reply will carry.
    pub fn set_ece(&self, ece: Ece) -> Result<()> {
        self.with_entry(|entry| {
            entry.own.ece = ece;
            Ok(())
        })
    }

    /// The vendor options of the peer's request or reply, which are zero until that has come.
    pub fn peer_ece(&self) -> Result<Ece> {
        self.with_entry(|entry| Ok(entry.peer.unwrap_or_default().ece))
    }

    pub fn connect(&self, parameters: Parameters<&[u8]>, qp: Option<&dyn Connectable>) -> Result<()> {
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            let (Phase::RouteResolved, Some(source), Some(destination), Some(path)) =
                (entry.phase, entry.source, entry.destination, entry.path())
            else {
                return Err(entry.phase.instead_of(Phase::RouteResolved));
            };
            if path.destination.is_multicast() {
                return Err(VerbsError::Rule("the destination is a multicast group: use rdma_join_multicast").into());
            }
            let private = match entry.family {
                Family::Ip => Self::private(entry, parameters.private, limit::CONNECT, limit::CONNECT_DATAGRAM)?,
                Family::Ib => Self::private(entry, parameters.private, limit::REQ, limit::SIDR_REQ)?,
            };
            entry.own = parameters.endpoint(entry, qp)?;
            entry.retry_count = parameters.retry_count.min(MAX_RETRIES);
            let transport = match entry.transport {
                Transport::Rc => Some(cm::Transport::Rc),
                Transport::Uc => Some(cm::Transport::Uc),
                Transport::XrcSend | Transport::XrcReceive => Some(cm::Transport::Xrc),
                Transport::Ud => None,
            };
            let handshake = transport.map(|transport| Handshake {
                transport,
                endpoint: entry.own,
                path,
                retry_count: entry.retry_count,
            });
            let (family, space) = (entry.family, entry.peer_space);
            let is_local = entry.node_gid.is_some() || entry.local.process().stays_here(path.destination);
            let asked = Box::new(ConnectRequest { family, space, source, destination, handshake, private });
            if table.fail_if_injected(self.handle) {
                return Ok(());
            }
            let entry = table.entry(self.handle)?;
            (entry.phase, entry.has_connection) = (Phase::Connecting, true);
            table.call(self.handle, Call::Connect { connect_request: asked, is_local });
            Ok(())
        })
    }

    /// Brings `qp` to RTS and answers the request.
    pub fn accept(&self, parameters: Parameters<&[u8]>, qp: Option<&dyn Connectable>) -> Result<()> {
        let (call, phase) = self.with_entry(|entry| {
            entry.require_unanswered()?;
            let private = Self::private(entry, parameters.private, limit::REP, limit::SIDR_REP)?;
            entry.own = parameters.endpoint(entry, qp)?;
            // A reply's options are in the terms of the vendor that the request named.
            entry.own.ece.vendor_id = entry.peer.map_or(0, |peer| peer.ece.vendor_id);
            Ok(match entry.transport {
                Transport::Ud => (Call::AcceptLookup { qpn: entry.own.qpn, qkey: UDP_QKEY, private }, Phase::Closed),
                _ => (Call::Accept { endpoint: entry.own, private }, Phase::Accepted),
            })
        })?;
        if let Some(qp) = qp.filter(|_| phase == Phase::Accepted) {
            self.bring_up(qp)?;
        }
        // If the peer has given up meanwhile, no event tells the program.
        if self.advance(Phase::Requested, phase, call)? { Ok(()) } else { Err(Error::Withdrawn) }
    }

    /// Refuses a request or the peer's reply, or withdraws the id's own request.
    pub fn reject(&self, reason: RejectReason, private: &[u8]) -> Result<()> {
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            if entry.phase == Phase::Closed {
                return Err(Error::NothingToReject);
            }
            let is_withdrawal = entry.phase == Phase::Connecting && entry.transport != Transport::Ud;
            if !is_withdrawal {
                entry.phase.require(&[Phase::Requested, Phase::Replied, Phase::Accepted])?;
            }
            let private = Self::private(entry, private, limit::REJ, limit::SIDR_REP)?;
            (entry.phase, entry.reply) = (Phase::Closed, Reply::None);
            table.call(self.handle, if is_withdrawal { Call::Release } else { Call::Reject { reason, private } });
            Ok(())
        })
    }

    /// Answers CONNECT_RESPONSE, once the program has readied its own queue pair.
    pub fn establish(&self) -> Result<()> {
        self.with_entry(|entry| match entry.reply {
            Reply::None => Err(entry.phase.instead_of(Phase::Replied)),
            _ => Ok(()),
        })?;
        // If the peer has moved the id on, an event tells the program.
        self.advance(Phase::Replied, Phase::Established, Call::Establish)?;
        self.with_entry(|entry| match std::mem::replace(&mut entry.reply, Reply::None) {
            Reply::Aborted => Err(Error::Aborted),
            _ => Ok(()),
        })
    }

    /// Says that data has reached the queue pair of an accepted request.
    pub fn notify(&self) -> Result<()> {
        self.with_entry(|entry| match entry.phase {
            Phase::Established => Err(Error::Established),
            phase => phase.require(&[Phase::Accepted]),
        })?;
        self.advance(Phase::Accepted, Phase::Accepted, Call::Notify).map(drop)
    }

    /// Flushes `qp` and tells the peer. Each side gets one DISCONNECTED, and this one only when the peer has
    /// disconnected too or destroyed its id. Returns whether an event is still to be taken.
    pub fn disconnect(&self, qp: Option<&dyn Connectable>) -> Result<bool> {
        qp.map(shut_down).transpose()?;
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            if matches!(entry.phase, Phase::Accepted | Phase::Established) {
                entry.phase = Phase::Disconnecting;
                table.call(self.handle, Call::Disconnect);
                Ok(true)
            } else if entry.has_connection {
                let is_event_due = !entry.queued.is_empty() || entry.phase == Phase::Disconnecting;
                if entry.phase == Phase::Timewait {
                    table.call(self.handle, Call::Disconnect);
                }
                Ok(is_event_due)
            } else if entry.phase == Phase::Listening && entry.source_ip().is_some() {
                // Linux lets a listener that has a device disconnect, to no effect.
                Ok(false)
            } else {
                Err(entry.phase.instead_of(Phase::Established))
            }
        })
    }

    /// Has the peer's disconnect answered at once, for an owner whose program has no call with which to do so.
    pub fn answer_disconnects(&self) -> Result<()> {
        self.with_entry(|entry| {
            entry.answers_disconnects = true;
            Ok(())
        })
    }

    /// Disconnects for a caller that wants no DISCONNECTED, and so need not wait for the peer's answer.
    pub fn abandon(&self, qp: &dyn Connectable) -> Result<()> {
        self.disconnect(Some(qp))?;
        self.with(|table| {
            table.call(self.handle, Call::Release);
            table.entry(self.handle).map(|entry| (entry.phase, entry.has_connection) = (Phase::Closed, false))
        })
    }

    /// Returns false, having done nothing, if the peer has moved the id on from `from`.
    fn advance(&self, from: Phase, to: Phase, call: Call) -> Result<bool> {
        let streaming = self.hand_stream_over()?;
        let outcome = self.with(|table| {
            let entry = table.entry(self.handle)?;
            let is_in_time = entry.phase == from;
            if is_in_time {
                entry.phase = to;
                table.call(self.handle, call);
            }
            Ok(is_in_time)
        });
        streaming.inspect(crate::link::iwarp::start);
        outcome
    }
}

impl Event {
    /// Does what the event means for the id's queue pair, which may change its kind, and says why a connection failed.
    /// For a request, set the new id's token first: its further events are held back until now.
    pub fn settle(&mut self, qp: Option<&dyn Connectable>) {
        let id = self.id.clone();
        match (self.kind, &self.detail, qp) {
            (CmEventType::ConnectRequest, ..) => id.manager.with(|table| table.hand_over(id.handle)),
            (CmEventType::ConnectResponse, _, Some(qp)) => match id.bring_up(qp).and_then(|()| id.establish()) {
                Ok(()) => self.kind = CmEventType::Established,
                Err(error) => {
                    let _ = (shut_down(qp), id.reject(RejectReason::Consumer, &[]));
                    self.fail(CmEventType::ConnectError, &error);
                }
            },
            (CmEventType::MulticastJoin, &Detail::Group { group, .. }, Some(qp)) => {
                if let Err(error) = id.attach(group, qp) {
                    self.fail(CmEventType::MulticastError, &error);
                }
            }
            (CmEventType::Rejected | CmEventType::Unreachable, ..) => id.backend().settle_failure(self, qp),
            _ => {}
        }
    }

    fn fail(&mut self, kind: CmEventType, error: &Error) {
        (self.kind, self.status) = (kind, -error.errno());
        report(kind.name(), error);
    }
}
