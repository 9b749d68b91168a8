//! How a queue pair fails: by a request of its own, by one that it refused, or with its completion queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use wire::{AsyncEventType, Code};

use super::send::Sender;
use super::{QpState, QueuePair};
use crate::arena::{Signals, process_of, slot_of};
use crate::link::iwarp::Trouble;
use crate::{Failure, FlushCause, KeyFault, Party, Port, report};

impl QueuePair {
    /// Tells stderr and `softfabric status`.
    #[cold]
    pub(super) fn note_error(&self, sender: &mut Sender, topic: &'static str, reason: impl std::fmt::Display) {
        self.meter.errors.add(1);
        sender.last_error = Some(format!("{topic}: {reason}").into());
        report(topic, reason);
    }

    /// Returns whether it still exists.
    pub(crate) fn fail_on_order(self: &Arc<Self>, event: Option<AsyncEventType>) -> bool {
        let sender = &mut *self.sender.lock();
        if !sender.is_destroyed && sender.attributes.state != QpState::Err {
            if let Some(event) = event {
                self.note_error(sender, event.name(), format_args!("`softfabric fault` has made QP {} fail", self.qpn));
            }
            self.enter_error(sender, FlushCause::Ordered);
            event.into_iter().for_each(|event| self.events.raise(event));
        }
        !sender.is_destroyed
    }

    /// Has requests in both directions go the general way, which finds the port down. TCP would go on regardless.
    pub(crate) fn lose_port(self: &Arc<Self>) {
        let sender = &mut *self.sender.lock();
        sender.link.local.forget_the_short_way();
        self.record.version.fetch_add(1, SeqCst);
        if sender.link.iwarp().is_some() {
            self.end_stream(sender, Trouble::Lost(Errno::NETDOWN).into());
        }
    }

    /// Ends the backlog's first request with an error, and flushes what follows it.
    #[cold]
    pub(super) fn fail_first(self: &Arc<Self>, sender: &mut Sender, failure: Failure) {
        let status = failure.status();
        if let Some(first) = sender.backlog.front() {
            if matches!(failure, Failure::Key(_, KeyFault::Unmapped)) {
                let _ = self.audit(first);
            }
            let length = first.length();
            let (action, id) = (first.request.operation.name(), first.request.id);
            self.note_error(
                sender,
                status.name(),
                format_args!("QP {} failed to {action} ({length} B, wr_id {id}): {failure}", self.qpn),
            );
        }
        // The state changes first, as the program may act on the completion at once.
        let state = if self.transport.is_reliable() { QpState::Err } else { QpState::Sqe };
        self.record.set_state(Some(state));
        self.end_first(sender, status, 0);
        if state == QpState::Err {
            self.enter_error(sender, FlushCause::Failed(status));
        } else {
            (sender.attributes.state, sender.flush_cause) = (state, Some(FlushCause::Failed(status)));
            self.flush_sends(sender);
        }
    }

    pub(super) fn enter_error(self: &Arc<Self>, sender: &mut Sender, cause: FlushCause) {
        if std::mem::replace(&mut sender.attributes.state, QpState::Err) != QpState::Err {
            self.record.set_state(Some(QpState::Err));
            sender.flush_cause = Some(cause);
            sender.link.abandon(self);
            self.flush_sends(sender);
            self.flush_receives(sender);
        }
    }

    fn flush_receives(self: &Arc<Self>, sender: &mut Sender) {
        sender.owes_receive_flush = true;
        self.flush_receives_if_owed(sender);
        if sender.owes_receive_flush {
            self.call_thread(sender);
        }
    }

    pub(super) fn flush_receives_if_owed(&self, sender: &mut Sender) {
        if !sender.owes_receive_flush || !self.quiesce(false) {
            return;
        }
        sender.owes_receive_flush = false;
        match (&self.receives, &self.queues.receive_cq, sender.flush_cause) {
            (Some(receives), Some(cq), Some(cause)) => receives.flush(Some((cq, self.qpn, cause))),
            _ if self.queues.srq.is_some() => self.events.raise(AsyncEventType::LastWqeReached),
            _ => {}
        }
    }

    #[inline]
    pub(crate) fn is_failed(&self) -> bool {
        self.record.state() == Some(QpState::Err)
    }

    /// Flushes receives that were posted in the error state.
    #[cold]
    pub(crate) fn flush_late_receives(&self) {
        if let Some(qp) = self.device.qps.get(slot_of(self.qpn)) {
            let mut sender = qp.sender.lock();
            if sender.attributes.state == QpState::Err {
                qp.flush_receives(&mut sender);
            }
        }
    }

    pub(crate) fn fail_for_overrun(self: &Arc<Self>) {
        let mut sender = self.sender.lock();
        if !matches!(sender.attributes.state, QpState::Reset | QpState::Err) {
            self.enter_error(&mut sender, FlushCause::Overrun);
            self.events.raise(AsyncEventType::QpFatal);
        }
    }

    pub(crate) fn heed_signals(self: &Arc<Self>) {
        self.heed(&mut self.sender.lock());
    }

    /// A queue pair that has refused a request is in error from then on, so this comes before anything is sent.
    #[inline(always)]
    pub(super) fn heed_refusal(self: &Arc<Self>, sender: &mut Sender) {
        if self.has_refused() {
            self.heed(sender);
        }
    }

    #[inline(always)]
    pub(super) fn has_refused(&self) -> bool {
        self.live.signals().contains(Signals::REFUSED)
    }

    /// Acts on what initiators have signalled. Signals stay set until a reset, so this may run any number of times.
    #[cold]
    pub(super) fn heed(self: &Arc<Self>, sender: &mut Sender) {
        let signals = self.live.signals();
        if sender.is_destroyed || !sender.attributes.state.receives() {
            return;
        }
        if signals.contains(Signals::ESTABLISHED) && !std::mem::replace(&mut sender.is_established, true) {
            self.events.raise(AsyncEventType::Established);
        }
        if signals.contains(Signals::REFUSED) {
            let refusal = self.live.refusal();
            let event = refusal.map_or(Some(AsyncEventType::QpFatal), |(_, refusal)| {
                refusal.receive_status().is_none().then(|| refusal.event())
            });
            if let Some((requester, refusal)) = refusal {
                let topic = refusal.receive_status().map_or(refusal.event().name(), Code::name);
                self.audit_refusal(refusal);
                let is_here = sender.link.wire.is_none()
                    || Port::get().is_local(sender.attributes.address.attributes.destination);
                let pid = is_here.then(|| self.device.peer(process_of(requester))).flatten().map(|peer| peer.pid);
                let requester = Party { qpn: requester, pid };
                self.note_error(
                    sender,
                    topic,
                    format_args!("QP {} refused a request of {requester}: {refusal}", self.qpn),
                );
            }
            self.enter_error(sender, FlushCause::Refused);
            event.into_iter().for_each(|event| self.events.raise(event));
        }
    }
}
