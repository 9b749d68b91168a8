//! Answers on the wire for a process that is stopped, as in a debugger. Its card would go on working. We cannot, so its
//! peers are told to wait, and what they have sent stays in its socket.
//!
//! Only a process that gets packets is looked at, and then no more than once a [`LOOK`].

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::SharedCounters;
use crate::qp1::Qp1;

/// Well within the shortest time that a requester waits for an ACK.
const LOOK: Duration = Duration::from_millis(40);
/// Many connections are answered for in steps, which their peers' sockets have room for.
const STEP: Duration = Duration::from_millis(1);
const CONNECTIONS_PER_STEP: usize = 64;

/// By process number: when it is next due, and the slot of the queue pair to go on with.
#[derive(Default)]
pub(crate) struct Looks(HashMap<usize, (Instant, usize)>);

impl Looks {
    pub fn note_packets(&mut self, now: Instant, process: usize) {
        self.0.entry(process).or_insert((now + LOOK, 0));
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.0.values().map(|look| look.0).min()
    }

    /// Answers for those that are due, if `stopped` gives their counters. Returns the others, which are no longer looked at.
    pub fn handle_timeout<'a>(
        &mut self,
        now: Instant,
        qp1: &mut Qp1,
        stopped: impl Fn(usize) -> Option<&'a SharedCounters>,
    ) -> Vec<usize> {
        let has_answered = |process, (due, slot): &mut (Instant, usize), qp1: &mut Qp1| {
            let counters = stopped(process)?;
            let records = counters.owed_acks[..counters.used_slots()].iter().enumerate().skip(*slot);
            let mut acks = records.filter_map(|(slot, record)| Some((slot, record.read()?)));
            for (_, ack) in acks.by_ref().take(CONNECTIONS_PER_STEP) {
                let nak = ack.is_connected.then(|| proto::rc::stopped_nak(ack.header));
                let packets = ack.is_owed.then_some(ack.header).into_iter().chain(nak);
                packets.for_each(|header| qp1.send_packet(ack.ends, &header, &[]));
            }
            (*due, *slot) = acks.next().map_or((now + LOOK, 0), |(slot, _)| (now + STEP, slot));
            Some(())
        };
        let running = self.0.extract_if(|&process, look| look.0 <= now && has_answered(process, look, qp1).is_none());
        running.map(|(process, _)| process).collect()
    }
}
