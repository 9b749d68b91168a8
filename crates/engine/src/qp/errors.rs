//! How a queue pair fails: by a request of its own, by one that it refused, or with its completion queue.

use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;

use shm::{Signals, process_of};
use verbs::{Cut, Failure, FlushCause, KeyFault, NakReason, NoResponse, QpState, RemoteQp, SendFlags};
use wire::{AsyncEventType, Code, Lkey, Rkey, WcStatus};

use super::QueuePair;
use super::send::SendQueue;
use crate::link::{Notice, Trigger};
use crate::report::{note, report};
use crate::rq::AfterPost;

impl QueuePair {
    /// The last line that it wrote of a failure, or else why it flushes.
    pub fn last_error(&self) -> Option<String> {
        let sq = &mut *self.send_queue.lock();
        self.act_on_signals(sq);
        sq.last_error()
    }

    /// Tells stderr and `softfabric status`.
    #[cold]
    fn note_error(&self, sq: &mut SendQueue, topic: &'static str, reason: impl Display) {
        self.info.counters.errors.add(1);
        sq.last_error = Some(format!("{topic}: {reason}").into());
        if sq.is_closing || sq.backlog.front().is_some_and(|first| first.request.flags.contains(SendFlags::QUIET)) {
            note(topic, reason)
        } else {
            report(topic, reason)
        }
    }

    /// Says that its user is closing it, so the peer may rightly have gone. Later failures get no line on stderr.
    pub fn begin_closing(&self) {
        self.send_queue.lock().is_closing = true;
    }

    /// For `softfabric fault`. Returns whether it still exists.
    pub(crate) fn fail_on_demand(&self, event: Option<AsyncEventType>) -> bool {
        let sq = &mut *self.send_queue.lock();
        if !sq.is_destroyed && sq.attributes.state != QpState::Err {
            if let Some(event) = event {
                self.note_error(sq, event.name(), format_args!("`softfabric fault` has made QP {} fail", self.qpn));
            }
            self.take_last_events(sq);
            self.enter_error(sq, FlushCause::Injected);
            event.into_iter().for_each(|event| self.events.raise(event));
        }
        !sq.is_destroyed
    }

    /// The new version takes the peer's requests off its ring too, so that they find what has become of the port or the route.
    pub(crate) fn lose_port(&self) {
        let sq = &mut *self.send_queue.lock();
        self.publish_pkey(&sq.attributes);
        self.info.record.version.fetch_add(1, SeqCst);
        self.notify(sq, Notice::PortDown);
        self.advance(sq, Trigger::Link);
    }

    /// The fault of a cluster's that lies between it and its peer.
    fn cut(&self, sq: &mut SendQueue) -> Option<Cut> {
        let cluster = self.info.process.cluster.as_ref()?;
        cluster.cut_with(sq.peer_host(cluster))
    }

    fn count_failure(&self, status: WcStatus) {
        let counters = &self.info.counters;
        counters.req_cqe_error.add(1);
        match status {
            WcStatus::RemoteAccess => counters.req_remote_access_errors.add(1),
            WcStatus::RemoteInvalidRequest => counters.req_remote_invalid_request.add(1),
            WcStatus::RetryExceeded => counters.req_transport_retries_exceeded.add(1),
            WcStatus::RnrRetryExceeded => counters.req_rnr_retries_exceeded.add(1),
            _ => {}
        }
    }

    /// Ends the backlog's first request with an error, and flushes what follows it.
    #[cold]
    pub(super) fn fail_first(&self, sq: &mut SendQueue, failure: Failure) {
        let failure = match (failure, self.cut(sq)) {
            (Failure::NoAnswer(peer, _), Some(cut)) => Failure::NoAnswer(peer, NoResponse::Cut(cut)),
            _ => failure,
        };
        let status = failure.status();
        self.count_failure(status);
        if let Some(first) = sq.backlog.front() {
            let length = first.payload().length();
            let (action, id) = (first.request.operation.name(), first.request.id);
            let hint = match failure {
                Failure::Key(lkey, KeyFault::Unknown) => self.info.process.hint_at_owner(lkey.0),
                _ => String::new(),
            };
            self.note_error(
                sq,
                status.name(),
                format_args!("QP {} failed to {action} ({length} B, wr_id {id}): {failure}{hint}", self.qpn),
            );
        }
        // The state changes first, as the program may act on the completion at once.
        let state = if self.transport.is_reliable() { QpState::Err } else { QpState::Sqe };
        self.info.record.set_state(Some(state));
        self.end_first(sq, status, 0);
        if state == QpState::Err {
            self.enter_error(sq, FlushCause::Failed(status));
        } else {
            (sq.attributes.state, sq.flush_cause) = (state, Some(FlushCause::Failed(status)));
            self.flush_sends(sq);
        }
    }

    pub(super) fn enter_error(&self, sq: &mut SendQueue, cause: FlushCause) {
        if std::mem::replace(&mut sq.attributes.state, QpState::Err) != QpState::Err {
            self.info.record.set_state(Some(QpState::Err));
            sq.flush_cause = Some(cause);
            self.notify(sq, Notice::Abandoned);
            self.flush_sends(sq);
            self.flush_receives(sq);
        }
    }

    fn flush_receives(&self, sq: &mut SendQueue) {
        sq.owes_receive_flush = true;
        self.flush_receives_if_owed(sq);
        if sq.owes_receive_flush {
            self.ask_for_retries(sq, true);
        }
    }

    pub(super) fn flush_receives_if_owed(&self, sq: &mut SendQueue) {
        if !sq.owes_receive_flush || !self.quiesce(false) {
            return;
        }
        sq.owes_receive_flush = false;
        match (&self.own_receives, &self.queues.receive_cq, sq.flush_cause) {
            (Some(receives), Some(cq), Some(cause)) => receives.flush(Some((cq, self.qpn, cause))),
            _ if self.queues.srq.is_some() => self.events.raise(AsyncEventType::LastWqeReached),
            _ => {}
        }
    }

    pub(crate) fn fail_for_overrun(&self) {
        let mut sq = self.send_queue.lock();
        if !matches!(sq.attributes.state, QpState::Reset | QpState::Err) {
            self.enter_error(&mut sq, FlushCause::Overrun);
            self.events.raise(AsyncEventType::QpFatal);
        }
    }

    pub(crate) fn handle_signals(&self) {
        self.act_on_signals(&mut self.send_queue.lock());
    }

    /// A queue pair that has refused a request is in error from then on, so this comes before anything is sent.
    #[inline(always)]
    pub(super) fn handle_refusal(&self, sq: &mut SendQueue) {
        if self.has_refused() {
            self.act_on_signals(sq);
        }
    }

    #[inline(always)]
    fn has_refused(&self) -> bool {
        self.info.live.signals().contains(Signals::REFUSED)
    }

    /// Acts on what initiators have signalled. It may run any number of times.
    #[cold]
    pub(super) fn act_on_signals(&self, sq: &mut SendQueue) {
        let signals = self.info.live.signals();
        if sq.is_destroyed || !sq.attributes.state.receives() {
            return;
        }
        if signals.contains(Signals::ESTABLISHED) && !std::mem::replace(&mut sq.is_established, true) {
            self.events.raise(AsyncEventType::Established);
        }
        if signals.contains(Signals::MIGRATED) && self.info.live.take_signal(Signals::MIGRATED) {
            self.migrate(sq);
        }
        if signals.contains(Signals::REFUSED) {
            self.take_last_events(sq);
            let Some((qpn, reason)) = self.info.live.nak_reason() else {
                return self.fail_connection(sq, None, format_args!("QP {} refused a request", self.qpn));
            };
            let process = &self.info.process;
            let is_here =
                sq.link.peer_address().is_none() || process.is_local(sq.attributes.address.attributes.destination);
            let requester =
                RemoteQp { qpn, pid: is_here.then(|| process.peer(process_of(qpn))).flatten().map(|peer| peer.pid) };
            let hint = match reason {
                NakReason::Key(Rkey(key), KeyFault::Unknown) | NakReason::ReceiveKey(Lkey(key), KeyFault::Unknown) => {
                    process.hint_at_owner(key)
                }
                _ => String::new(),
            };
            self.fail_connection(
                sq,
                Some(reason),
                format_args!("QP {} refused a request of {requester}: {reason}{hint}", self.qpn),
            );
        }
    }

    /// Fails it for a request that it refused, or else for the loss of its connection. An event tells the program, unless a
    /// receive's completion does.
    #[cold]
    pub(super) fn fail_connection(&self, sq: &mut SendQueue, refused: Option<NakReason>, text: impl Display) {
        let (event, status) =
            (refused.map_or(AsyncEventType::QpFatal, NakReason::event), refused.and_then(NakReason::receive_status));
        match refused {
            Some(NakReason::Key(..)) => self.info.counters.resp_remote_access_errors.add(1),
            Some(NakReason::TooLong { .. }) => self.info.counters.resp_local_length_error.add(1),
            _ => {}
        }
        refused.into_iter().for_each(|reason| self.notify(sq, Notice::Refused(reason)));
        let cause = self.cut(sq).filter(|_| refused.is_none()).map_or(String::new(), |cut| format!(": {cut}"));
        self.note_error(sq, status.map_or(event.name(), Code::name), format_args!("{text}{cause}"));
        self.enter_error(sq, if refused.is_some() { FlushCause::Refused } else { FlushCause::Disconnected });
        if status.is_none() {
            self.events.raise(event);
        }
    }
}

impl AfterPost for QueuePair {
    #[cold]
    fn after_post(&self) {
        let sq = &mut *self.send_queue.lock();
        if sq.attributes.state == QpState::Err {
            self.flush_receives(sq);
        }
    }
}
