//! The checks that concern all of a device's queue pairs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use sys::Unpoisoned;
use wire::{Lkey, Qpn};

use super::POSTED;
use super::overlaps::Flights;
use crate::check::{self, Kind, Site, find};
use crate::cq::CompletionQueue;
use crate::link::{Link, Owner, Owners};

pub struct Auditor {
    owners: Weak<dyn Owners>,
    /// How many signalled requests each send queue can hold, once it has had one.
    pub(super) signalled_depths: Mutex<HashMap<Qpn, u32>>,
    pub(super) in_flight: Mutex<Flights>,
}

impl Auditor {
    pub fn new(owners: Weak<dyn Owners>) -> Self {
        Self { owners, signalled_depths: Mutex::default(), in_flight: Mutex::default() }
    }

    fn owners(&self) -> Vec<Arc<dyn Owner>> {
        self.owners.upgrade().map(|owners| owners.list()).unwrap_or_default()
    }

    /// The queue pairs that take receives from the queue with this index.
    fn users_of(&self, index: usize) -> Vec<Arc<dyn Owner>> {
        let uses_it = |owner: &Arc<dyn Owner>| owner.info().receives.as_ref().is_some_and(|its| its.index == index);
        self.owners().into_iter().filter(uses_it).collect()
    }

    /// Only queues that have been posted to count: many programs ask for one that they never use.
    pub(super) fn check_size(&self, cq: &Arc<CompletionQueue>, site: &Site) {
        let is_it = |its: &Option<Arc<CompletionQueue>>| its.as_ref().is_some_and(|its| Arc::ptr_eq(its, cq));
        let (owners, depths) = (self.owners(), self.signalled_depths.locked().clone());
        let qps = owners.iter().map(|owner| owner.info());
        let senders = qps.clone().filter(|qp| is_it(&qp.send_cq)).filter_map(|qp| depths.get(&qp.qpn));
        let queues = qps.filter(|qp| is_it(&qp.receive_cq)).filter_map(|qp| qp.receives.as_ref());
        let queues: HashMap<_, _> = queues.map(|queue| (queue.index, u64::from(queue.depth_in_use()))).collect();
        let (sends, receives): (u64, u64) = (senders.map(|&depth| u64::from(depth)).sum(), queues.values().sum());
        if let Some(size) = cq.limit().filter(|&size| sends + receives > size.into()) {
            let what = format!(
                "a CQ of {size} entries serves queues that hold {sends} signalled sends and {receives} receives, \
                 so a late poll overflows it: give it {} entries",
                sends + receives
            );
            find(Kind::CqTooSmall, cq.slot as u64, what, &[(POSTED, site)]);
        }
    }
}

impl check::Auditor for Auditor {
    fn before_deregistration(&self, lkey: Lkey) {
        for owner in self.owners() {
            owner.with_link(&mut |link, queue| {
                if let Link::Check(check) = link {
                    check.check_key_unused(queue, lkey);
                }
            });
        }
    }

    fn after_first_receive(&self, index: usize, site: &Site) {
        for owner in self.users_of(index) {
            owner.info().receive_cq.iter().for_each(|cq| self.check_size(cq, site));
        }
    }

    /// A program that has receive completions waiting had posted enough, and has merely fallen behind its peer.
    fn before_late_receive(&self, index: usize, site: &Site) {
        let users = self.users_of(index);
        let is_behind =
            users.iter().any(|owner| owner.info().receive_cq.as_ref().is_some_and(|cq| cq.holds_receives()));
        if let Some(qpn) = users.first().filter(|_| !is_behind).map(|owner| owner.info().qpn) {
            let what = format!(
                "a message for QP {qpn} came before this receive was posted, so only a retry can deliver it: post the \
                 receive before the peer may send"
            );
            find(Kind::ReceiveLate, index as u64, what, &[(POSTED, site)]);
        }
    }
}
