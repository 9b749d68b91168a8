//! `ibv_modify_qp` and `ibv_query_qp`.

use std::sync::atomic::Ordering::*;

use rustix::thread::CapabilitySet;
use shm::slot_of;
use verbs::{Access, Attributes, FlushCause, Mask, Modification, QpState, transitions};
use wire::{Mtu, Psn, Qpn};

use super::send::SendQueue;
use super::{QueuePair, migration};
use crate::error::{Error, Result};
use crate::link::{Notice, Trigger};
use crate::port::Port;
use crate::process::Process;

/// The state that a change leads to from `current`.
fn target(change: &Modification, current: QpState) -> Result<QpState> {
    let state =
        |what, number| QpState::from_number(number).ok_or(Error::invalid(what, number, "one of enum ibv_qp_state"));
    if change.mask.contains(Mask::CUR_STATE) {
        let claimed = state("cur_qp_state", change.current_state)?;
        if claimed != current {
            return Err(Error::WrongCurrentState { claimed, actual: current });
        }
    }
    if change.mask.contains(Mask::STATE) { state("qp_state", change.state) } else { Ok(current) }
}

/// `old` with the attributes in `mask` changed. Nothing changes unless all are valid.
fn applied(change: &Modification, process: &Process, mask: Mask, old: Attributes) -> Result<Attributes> {
    let (mut new, limits) = (old, &process.settings.limits);
    let field =
        |what, value: u8, bits: u8| Error::at_most(what, value, (1 << bits) - 1, "what its bits hold").map(|()| value);
    let depth = |what, value: u8, most, limit| Error::at_most(what, value, most, limit).map(|()| value);
    for attribute in mask {
        match attribute {
            Mask::ACCESS_FLAGS => new.access = Access::from_c(change.access)?,
            Mask::PKEY_INDEX => {
                new.pkey_index = process.ports[0].pkey(change.pkey_index.into()).map(|_| change.pkey_index as u8)?
            }
            Mask::PORT => new.port = Port::among(&process.ports, change.port.into())?.number,
            Mask::QKEY if change.qkey >> 31 != 0 && process.settings.lacks(CapabilitySet::NET_RAW) => {
                return Err(Error::ControlledQkey(change.qkey));
            }
            Mask::QKEY => new.qkey = change.qkey,
            Mask::AV => {
                new.address = process.address(change.address)?;
                if change.address.port != new.port {
                    return Err(Error::invalid(
                        "ah_attr.port_num",
                        change.address.port,
                        "the port that the queue pair was given in INIT",
                    ));
                }
            }
            Mask::PATH_MTU => {
                new.mtu = Mtu::from_code(change.mtu).ok_or(Error::invalid(
                    "path_mtu",
                    change.mtu,
                    "one of enum ibv_mtu, 1 to 5",
                ))?;
                Error::at_most("path_mtu", new.mtu.bytes(), limits.max_mtu.bytes(), "max_mtu")?;
            }
            Mask::DEST_QPN => {
                Error::at_most("dest_qp_num", change.peer, Qpn::MULTICAST.get(), "24 bits")?;
                new.peer = Qpn::new(change.peer);
            }
            Mask::RQ_PSN => new.receive_psn = Psn::new(change.receive_psn),
            Mask::SQ_PSN => new.send_psn = Psn::new(change.send_psn),
            Mask::TIMEOUT => new.timeout = field("timeout", change.timeout, 5)?,
            Mask::RETRY_CNT => new.retry_count = field("retry_cnt", change.retry_count, 3)?,
            Mask::RNR_RETRY => new.rnr_retry = field("rnr_retry", change.rnr_retry, 3)?,
            Mask::MIN_RNR_TIMER => new.min_rnr_timer = field("min_rnr_timer", change.min_rnr_timer, 5)?,
            Mask::MAX_QP_RD_ATOMIC => {
                new.initiator_depth =
                    depth("max_rd_atomic", change.initiator_depth, limits.initiator_depth, "max_qp_init_rd_atom")?
            }
            Mask::MAX_DEST_RD_ATOMIC => {
                new.responder_resources = depth(
                    "max_dest_rd_atomic",
                    change.responder_resources,
                    limits.responder_resources,
                    "max_qp_rd_atom",
                )?
            }
            _ => {}
        }
    }
    migration::apply(change, process, mask, &mut new).map(|()| new)
}

impl QueuePair {
    pub fn query(&self) -> Attributes {
        let sq = &mut *self.send_queue.lock();
        self.drain(sq);
        self.act_on_signals(sq);
        let draining = sq.attributes.state == QpState::Sqd && sq.released() != 0;
        Attributes { draining, receive_psn: self.expected_psn(sq), ..sq.attributes }
    }

    fn expected_psn(&self, sq: &mut SendQueue) -> Psn {
        sq.link.expected_psn().unwrap_or_else(|| self.info.live.expected().psn())
    }

    pub fn modify(&self, change: &Modification) -> Result<QpState> {
        let mut sq = self.send_queue.lock();
        self.drain(&mut sq);
        self.table.links.server.catch_up(&self.info.cqs);
        self.act_on_signals(&mut sq);
        let from = sq.attributes.state;
        let to = target(change, from)?;
        if !matches!(to, QpState::Reset | QpState::Err) {
            self.context.check_works()?;
        }
        let mask = transitions::check(self.transport, from, to, change.mask)?;
        let current = Attributes { state: to, receive_psn: self.expected_psn(&mut sq), ..sq.attributes };
        let process = &self.info.process;
        let attributes = applied(change, process, mask, current).map_err(|error| process.settings.blame_card(error))?;
        if mask.contains(Mask::AV) && sq.released() != 0 {
            return Err(Error::Rule(
                "the path cannot change until the send queue has drained: wait for IBV_EVENT_SQ_DRAINED",
            ));
        }
        match to {
            QpState::Reset => self.reset(&mut sq, Some(QpState::Reset)),
            QpState::Err => self.enter_error(&mut sq, FlushCause::Modified),
            _ => {
                self.take_resources(&mut sq, attributes.responder_resources)?;
                if mask.contains(Mask::AV) || (from, to) == (QpState::Init, QpState::Rtr) {
                    self.table.links.connect(&mut sq.link, &self.info, &attributes)?;
                    self.notify(&mut sq, Notice::Connected);
                }
                if mask.contains(Mask::RQ_PSN) {
                    self.info.live.expect(attributes.receive_psn);
                }
                sq.attributes = attributes;
                self.notify(&mut sq, Notice::Modified);
                self.publish(&attributes);
                if migration::is_asked_for(change, mask) && self.migrate(&mut sq) {
                    self.tell_peer_of_migration(&sq);
                }
                if from == QpState::Rts && to == QpState::Sqd {
                    sq.owes_drained_event = mask.contains(Mask::EN_SQD_ASYNC_NOTIFY) && change.notify_drained;
                } else if to == QpState::Rts {
                    sq.held = 0;
                }
                self.advance(&mut sq, Trigger::Post);
            }
        }
        drop(sq);
        if to == QpState::Rtr {
            self.info.process.wake_waiters();
        }
        Ok(to)
    }

    /// Changes its share of the device's responder resources.
    fn take_resources(&self, sq: &mut SendQueue, wanted: u8) -> Result<()> {
        let (budget, settings) = (&self.table.responder_resources, &self.info.process.settings);
        budget.take(wanted.saturating_sub(sq.resources_taken).into()).map_err(|error| settings.blame_card(error))?;
        budget.give_back(std::mem::replace(&mut sq.resources_taken, wanted).saturating_sub(wanted).into());
        Ok(())
    }

    pub(super) fn publish_pkey(&self, attributes: &Attributes) {
        let pkey = self.info.process.port(attributes.port).pkey(attributes.pkey_index.into());
        self.info.record.pkey.store(pkey.unwrap_or(0), Relaxed);
    }

    pub(super) fn publish(&self, attributes: &Attributes) {
        self.publish_pkey(attributes);
        let record = &self.info.record;
        record.set_port(attributes.port);
        record.mtu.store(attributes.mtu.code() as u8, Relaxed);
        record.min_rnr_timer.store(attributes.min_rnr_timer, Relaxed);
        record.responder_resources.store(attributes.responder_resources, Relaxed);
        record.access.store(attributes.access.bits(), Relaxed);
        record.peer.store(attributes.peer.get(), Relaxed);
        record.qkey.store(attributes.qkey, Relaxed);
        record.set_state(Some(attributes.state));
    }

    /// Stops all requests that are at work on it, and has its CQ take in what they left. Its record must turn new ones away.
    /// For `patient` and the result, see [`Process::stop_requests`].
    pub(super) fn quiesce(&self, patient: bool) -> bool {
        self.table.links.server.wait_for_turn();
        let is_quiet = self.info.process.stop_requests(patient, |hazard| hazard.queue() == slot_of(self.qpn));
        self.info.receive_cq.iter().for_each(|cq| cq.drain_lanes());
        if let (true, Some(srq), Some(cq)) = (is_quiet, &self.queues.srq, &self.info.receive_cq) {
            srq.queue.flush_held(&self.info.live, (cq, self.qpn));
        }
        is_quiet
    }

    /// Forgets all requests and completions. With no state, it also ceases to exist.
    pub(super) fn reset(&self, sq: &mut SendQueue, state: Option<QpState>) {
        self.info.record.set_state(state);
        self.notify(sq, Notice::Abandoned);
        self.table.responder_resources.give_back(sq.resources_taken.into());
        let fresh = SendQueue::new(self.table.links.unconnected(&self.info), self.info.process.ports[0].mtu());
        *sq = SendQueue { retriers: sq.retriers, is_destroyed: sq.is_destroyed, ..fresh };
        self.quiesce(true);
        self.own_receives.iter().for_each(|receives| receives.flush(None));
        let discarded = self.queues.cqs().map(|cq| cq.purge(self.qpn)).sum();
        self.queues.srq.iter().for_each(|srq| srq.queue.note_discarded(self.qpn, discarded));
        self.info.live.retired.store(0, Relaxed);
        self.info.live.clear_signals();
    }
}
