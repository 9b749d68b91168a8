//! A process's side of `softfabric status` and `softfabric fault`.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use agent::{Order, ProcessId, Tally};

use super::{Holdings, QpStatus, RegionStatus};
use crate::arena::{Arena, lkey_of, number_of, slot_of};
use crate::device::Device;
use crate::{LinkKind, QpState, Transport};

/// For a reader that has stopped. The thread that answers also brings the process its news.
const PATIENCE: Duration = Duration::from_secs(1);

impl Holdings {
    /// What can be read without the process's help.
    pub(super) fn published(arena: &Arena, tally: &Tally) -> Self {
        let number = ProcessId::from_bits(arena.published.id.load(Relaxed)).number();
        let describe = |slot: usize| {
            let record = &arena.published.qps[slot];
            let (state, transport) = (record.state()?, record.transport());
            let has_peer = transport != Transport::Ud && !matches!(state, QpState::Reset | QpState::Init);
            Some(QpStatus {
                qpn: number_of(number, slot).get(),
                transport: transport.to_string(),
                state: state.to_string(),
                peer_qpn: Some(record.peer.load(Relaxed)).filter(|&peer| has_peer && peer != 0),
                peer_address: None,
                peer_pid: None,
                send_queue: None,
                receive_queue: None,
                waiting: None,
                last_error: None,
                counters: tally.meters[slot].read() - tally.starts[slot].read(),
            })
        };
        let queue_pairs = (0..tally.used_slots()).filter_map(describe).collect();
        Self { port_is_down: arena.is_port_down(), queue_pairs, ..Self::default() }
    }
}

impl Device {
    fn describe(&self) -> Holdings {
        let mut holdings = Holdings::published(self.arena(), self.tally);
        for status in &mut holdings.queue_pairs {
            self.qps.get(slot_of(wire::Qpn::new(status.qpn))).inspect(|qp| qp.describe(status));
        }
        let grants = self.keys.lock().regions();
        let mut regions = Vec::from_iter(grants.into_iter().map(|grant| RegionStatus {
            address: grant.start,
            length: grant.memory.length,
            lkey: lkey_of(grant.rkey).0,
            rkey: grant.rkey.0,
            domain: grant.domain,
            access: grant.access.iter_names().map(|(name, _)| name.to_owned()).collect(),
        }));
        regions.sort_by_key(|region| (region.address, region.rkey));
        let link = match self.settings.link {
            LinkKind::Roce => "roce",
            LinkKind::Iwarp => "iwarp",
            LinkKind::InfiniBand => "ib",
        };
        Holdings {
            link: Some(link.into()),
            last_error: crate::report::last(),
            listeners: self.cm.listeners(),
            regions,
            ..holdings
        }
    }

    /// The answer to a fault is whether it found its subject.
    pub fn obey(&self, order: Order, answers: OwnedFd) {
        self.tally.unread.store(0, Relaxed);
        let mut found = true;
        match order {
            Order::Describe => {}
            Order::PortDown | Order::PortUp => self.set_port_down(order == Order::PortDown),
            Order::FailQp(qpn) => found = self.fail_qp(qpn),
            Order::FailDevice => self.fail(),
        }
        let answer = if order == Order::Describe {
            postcard::to_allocvec(&self.describe())
        } else {
            postcard::to_allocvec(&found)
        };
        // This thread blocks SIGPIPE. The stream is shut, as a child forked meanwhile would hold it open.
        let mut stream = UnixStream::from(answers);
        let _ = stream.set_write_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(&answer.unwrap_or_default()));
        let _ = stream.shutdown(Shutdown::Both);
    }
}
