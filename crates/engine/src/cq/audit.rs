//! What `--check` does to a completion queue: it finds a program asleep on completions that no event will announce, and
//! spoils the fields of a failed completion that the specification leaves undefined.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::thread::Pid;
use shm::Arming;
use sys::Unpoisoned;
use verbs::{Completion, CompletionFlags, Opcode};
use wire::{Qpn, WcStatus};

use super::{CompletionQueue, CqTable};
use crate::check::{Kind, Site, find};

/// The pause between two looks at the program grows with the time since it armed the queue.
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));
/// How long the program's other threads, if it has any, get to poll.
const GRACE: Duration = Duration::from_secs(1);

/// A queue that was armed while it held completions, and has not been polled since.
pub struct Unpolled {
    cq: Weak<CompletionQueue>,
    arming: Arming,
    polls: u32,
    thread: Pid,
    site: Site,
    since: Instant,
}

impl CompletionQueue {
    fn held(&self, is_wanted: impl Fn(&Completion) -> bool) -> usize {
        self.drain_lanes();
        self.inner.lock().entries.iter().filter(|completion| is_wanted(completion)).count()
    }

    /// How many of its completions would have raised the event, had they come after the arming.
    fn held_for(&self, arming: Arming) -> usize {
        self.held(|held| arming == Arming::Any || held.is_solicited || held.status != WcStatus::Success)
    }

    pub(crate) fn holds_receives(&self) -> bool {
        self.held(Completion::is_receive) != 0
    }

    #[cold]
    pub(super) fn audit_arming(&self, arming: Arming) {
        let is_suspect = Kind::PollMissing.is_enabled() && self.has_channel() && self.held_for(arming) != 0;
        let Some(cq) = self.table.queues.get(self.slot).filter(|_| is_suspect).as_ref().map(Arc::downgrade) else {
            return;
        };
        let (polls, thread, site) = (self.polls.load(Relaxed), rustix::thread::gettid(), Site::here());
        let mut unpolled = self.table.unpolled.locked();
        let is_watched = !unpolled.is_empty();
        unpolled.retain(|known| !known.cq.ptr_eq(&cq));
        unpolled.push(Unpolled { cq, arming, polls, thread, site, since: Instant::now() });
        if !is_watched {
            self.process.arena.live.doorbell.ring();
        }
    }

    /// Only `wr_id`, `status`, `qp_num` and `vendor_err` mean anything after an error.
    #[cold]
    pub(super) fn spoil(&self, failed: &mut Completion) {
        use Opcode::*;
        let mut rng = fastrand::Rng::with_seed(self.process.settings.faults.seed ^ failed.id);
        let others =
            Vec::from_iter([Send, Write, Read, Receive, ReceiveWrite].into_iter().filter(|&it| it != failed.opcode));
        *failed = Completion {
            opcode: others[rng.usize(..others.len())],
            length: rng.u32(1..),
            extra: rng.u32(..),
            source: Qpn::new(rng.u32(..1 << 24)),
            flags: CompletionFlags::from_bits_truncate(rng.u8(..))
                - CompletionFlags::BY_LID
                - CompletionFlags::SOLICITED,
            service_level: rng.u8(..),
            source_lid: rng.u16(..),
            ..*failed
        };
    }
}

impl Unpolled {
    /// Returns whether to look again. A program that is found asleep gets an event, as some cards would give it.
    fn look(&self) -> bool {
        let is_waiting = |cq: &Arc<CompletionQueue>| cq.polls.load(Relaxed) == self.polls && cq.is_armed();
        let Some(cq) = self.cq.upgrade().filter(is_waiting) else { return false };
        let Some(channel) = &cq.options.channel else { return false };
        // Asleep with an event of another queue to read, it is about to wake.
        let is_asleep = sys::sleeps_on(self.thread, channel.fd.as_fd().as_raw_fd()) && !channel.fd.is_readable();
        if !is_asleep || self.since.elapsed() < GRACE && sys::program_threads() != 1 {
            return true;
        }
        if let (count @ 1.., true) = (cq.held_for(self.arming), is_waiting(&cq)) {
            let what = format!(
                "the program sleeps while its armed CQ holds {count} completion(s) from before ibv_req_notify_cq, for which no \
                 event is due: poll once more after arming"
            );
            find(Kind::PollMissing, cq.slot as u64, what, &[("armed", &self.site)]);
            cq.live.events.disarm(true).then(|| cq.raise_event());
        }
        false
    }
}

impl CqTable {
    /// Returns how soon the progress thread should call again.
    pub fn audit(&self) -> Option<Duration> {
        let mut unpolled = self.unpolled.locked();
        unpolled.retain(Unpolled::look);
        unpolled.iter().map(|queue| queue.since.elapsed().clamp(PAUSES.0, PAUSES.1)).min()
    }
}
