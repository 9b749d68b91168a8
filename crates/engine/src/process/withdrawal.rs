//! How this process makes sure that no request reaches what it has withdrawn, without hanging on a peer that is stopped.

use std::sync::atomic::Ordering::*;
use std::time::{Duration, Instant};

use shm::{HazardValue, Holder, LockOwner, ProcessId};
use sys::{Guard, Unpoisoned};

use super::{Peer, Process};

/// A peer that has been in one request for this long counts as stopped, even if the kernel does not say so.
pub(super) const LONGEST_REQUEST: Duration = Duration::from_secs(1);

impl Process {
    /// Waits for the requests under way that `concerns` picks, and revokes those of a stopped peer.
    ///
    /// A copy through `/proc/PID/mem` cannot be revoked. If such a peer is stopped, this waits for it if `patient`, and
    /// otherwise returns false.
    pub fn stop_requests(&self, patient: bool, concerns: impl Fn(HazardValue) -> bool) -> bool {
        let (mut since, mut is_revoked, mut is_complete) = (None, false, true);
        self.arena.live.hazards.wait(concerns, |Holder { process: holder, .. }| {
            let is_late = since.get_or_insert_with(Instant::now).elapsed() > LONGEST_REQUEST;
            if self.is_gone(holder) {
                false
            } else if holder == self.id || !is_late && self.stopped(holder).is_none() {
                true
            } else if !is_revoked {
                // It must be seen stopped once more, as it may have begun its copy before this.
                is_revoked = self.own.revoke();
                true
            } else if self.arena.live.unguarded.contains(holder.number()) {
                is_complete &= patient;
                patient
            } else {
                self.retired.locked().get_or_insert_default();
                false
            }
        });
        is_complete
    }

    /// Whether a request that has been awaited since then may still be filling a receive of this queue.
    #[cold]
    pub fn may_be_filling(&self, queue: usize, since: Instant) -> bool {
        since.elapsed() <= LONGEST_REQUEST
            && self.arena.live.hazards.has_any(|hazard| {
                // What serves the network names no queue.
                let holder = hazard.process();
                holder == self.id || hazard.queue() == queue && !self.is_gone(holder) && self.stopped(holder).is_none()
            })
    }

    /// The pid of that process, if it is stopped.
    #[cold]
    pub fn stopped(&self, other: ProcessId) -> Option<u32> {
        let peer = (other != self.id).then(|| self.peer(other.number()))??;
        (peer.id == other && sys::is_stopped(peer.pid)).then_some(peer.pid)
    }

    /// Frees the locks of atomics that stopped peers hold. Once revoked, their stores fail, and they start again.
    #[cold]
    pub fn break_stuck_locks(&self) {
        let is_stopped = |holder| self.stopped(holder).is_some();
        for lock in self.arena.atomic_locks() {
            // It must be seen stopped once more, as it may have begun its store before the revocation.
            lock.break_if(|holder| {
                let is_guarded = || !self.arena.live.unguarded.contains(holder.number());
                is_stopped(holder) && is_guarded() && self.own.revoke() && is_guarded() && is_stopped(holder)
            });
        }
    }

    /// Waits for those requests however long they take. `complain` is called once, after a second, with the peer's pid.
    pub fn wait_for_requests(&self, concerns: impl Fn(HazardValue) -> bool, complain: impl FnOnce(u32)) {
        let (mut since, mut complain) = (None, Some(complain));
        self.arena.live.hazards.wait(concerns, |Holder { process: holder, .. }| {
            if since.get_or_insert_with(Instant::now).elapsed() > LONGEST_REQUEST {
                complain
                    .take()
                    .zip(self.peer(holder.number()))
                    .into_iter()
                    .for_each(|(complain, peer)| complain(peer.pid));
            }
            !self.is_gone(holder)
        });
    }
}

impl Peer {
    pub fn ask_to_break_locks(&self) {
        self.arena.live.has_stuck_lock.store(1, SeqCst);
        self.arena.live.doorbell.ring();
    }

    /// Gives this process a new guard. A peer's copy that has yet to begin then fails, and the peer checks it again.
    /// It waits for no lock, as a signal's handler may call it, and returns false if it must be tried again.
    pub(super) fn revoke(&self) -> bool {
        let (Ok(mut current), Ok(fresh)) = (self.guard.try_lock(), Guard::new()) else { return false };
        self.arena.published.guard.store(fresh.address(), SeqCst);
        *current = Some(fresh);
        true
    }
}
