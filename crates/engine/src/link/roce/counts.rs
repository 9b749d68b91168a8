//! Counts a connection's mishaps, under the names that a ConnectX has for them.

use proto::rc::Requester;
use wire::Psn;

use crate::link::QpInfo;

/// For a request packet that is not the expected one.
#[cold]
pub fn count_unexpected(qp: &QpInfo, came: Psn, expected: Psn) {
    let is_ahead = (came.get().wrapping_sub(expected.get()) << 8).cast_signed() > 0;
    if is_ahead { &qp.counters.out_of_sequence } else { &qp.counters.duplicate_request }.add(1);
}

#[inline]
pub fn count_recoveries(qp: &QpInfo, requester: &mut Option<Requester>) {
    if let Some(recoveries) = requester.as_mut().and_then(Requester::take_recoveries) {
        qp.counters.local_ack_timeout_err.add(recoveries.timeouts.into());
        qp.counters.implied_nak_seq_err.add(recoveries.implied_naks.into());
    }
}
