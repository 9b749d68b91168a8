//! The thread that does what a card would do unasked: it retries requests on their timers, acts on what peers have
//! signalled, and looks after the rings while no thread polls. It sleeps for as long as there is none of that.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sys::JoinHandle;
use verbs::limits::MAX_QP;

use super::Tables;
use crate::process::Peer;

/// Dropping it ends the thread.
pub struct ProgressThread {
    own: Arc<Peer>,
    orders: Arc<Orders>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

#[derive(Default)]
struct Orders {
    /// What to work on, or `None` if the device has failed to open.
    tables: OnceLock<Option<Arc<Tables>>>,
    is_stopped: AtomicBool,
}

impl Orders {
    fn follow(&self) {
        let Some(tables) = self.tables.wait() else { return };
        while !self.is_stopped.load(SeqCst) {
            // The sign of life must outlast a bug.
            let timeout = catch_unwind(AssertUnwindSafe(|| tables.progress())).unwrap_or(Some(Duration::from_secs(1)));
            if timeout != Some(Duration::ZERO) {
                tables.process.arena.live.doorbell.wait(timeout);
            }
        }
    }
}

impl ProgressThread {
    /// Returns once the thread holds the process's sign of life.
    pub fn start(own: Arc<Peer>) -> io::Result<Self> {
        let orders = Arc::new(Orders::default());
        let (its_own, its_orders) = (own.clone(), orders.clone());
        let thread = sys::spawn_thread_and_wait("softfabric", move |starting| {
            its_own.arena.published.life.hold(|| {
                drop(starting);
                its_orders.follow();
            })
        })?;
        if !own.arena.published.life.is_alive() {
            return Err(thread.join().and_then(Result::err).unwrap_or(io::ErrorKind::Other.into()));
        }
        Ok(Self { own, orders, thread: Some(thread) })
    }

    pub fn serve(&self, tables: Arc<Tables>) {
        self.orders.tables.get_or_init(|| Some(tables));
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.orders.tables.get_or_init(|| None);
        self.orders.is_stopped.store(true, SeqCst);
        self.own.arena.live.doorbell.ring_loudly();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Tables {
    /// Returns how soon to come back.
    fn progress(&self) -> Option<Duration> {
        let (live, pairs) = (&self.process.arena.live, &self.qps.pairs);
        if live.has_stuck_lock.swap(0, SeqCst) != 0 {
            self.process.break_stuck_locks();
        }
        live.queues_to_rebuild.drain().for_each(|queue| self.rebuild_receives(queue));
        live.signalled_qps.drain().filter_map(|slot| pairs.get(slot)).for_each(|qp| qp.handle_signals());
        live.signalled_srqs.drain().filter_map(|slot| self.srqs.get(slot)).for_each(|srq| srq.handle_signals());
        for cq in live.signalled_cqs.drain().filter_map(|slot| self.cqs.queues.get(slot)) {
            if cq.handle_signals() {
                pairs.all().iter().filter(|qp| qp.uses(&cq)).for_each(|qp| qp.fail_for_overrun());
            }
        }
        let audit = crate::check::is_on().then(|| self.cqs.audit()).flatten();
        let (server, cqs) = (&self.qps.links.server, &self.cqs);
        let soonest = [self.follow_schedule(), server.tick(&self.process), self.qps.run_timers(), audit];
        if server.serve_if_wanted(cqs) { Some(Duration::ZERO) } else { soonest.into_iter().flatten().min() }
    }

    /// Takes back any receive of this queue that was claimed and then left. A queue pair's slot stands for its queue.
    pub(super) fn rebuild_receives(&self, queue: usize) {
        match queue.checked_sub(MAX_QP) {
            None => self.qps.pairs.get(queue).iter().for_each(|qp| qp.recover_receives()),
            Some(slot) => self.srqs.get(slot).iter().for_each(|srq| srq.queue.rebuild_in_place()),
        }
    }
}
