//! The thread that hears from the agent: of the connection manager, of processes that have ended, and of
//! `softfabric status` and `softfabric fault`. Between notices it follows the host's network.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Weak};
use std::time::Duration;

use agent::{Client, Command, Notice, Notices};
use shm::{LockOwner, ProcessId, lkey_of};
use sys::network::Watcher;
use wire::{AsyncEventType, Qpn};

use super::Tables;
use crate::process::Peer;
use crate::status::{DomainStatus, RegionStatus, Resources};

/// For a reader that has stopped. This thread has other notices to see to.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

impl Tables {
    pub(super) fn serve_notices(&self, agent: &Client, mut notices: Notices, mut watcher: Option<Arc<Watcher>>) {
        let (links, mut is_stale) = (&self.qps.links, false);
        loop {
            watcher.take_if(|watcher| self.follow_network(watcher, &notices, &mut is_stale).is_err());
            let Some((notice, answers)) = notices.next(agent) else { return };
            match notice {
                Notice::Command(command) => answers.into_iter().for_each(|answers| self.answer(command, answers)),
                Notice::Left(id) => self.recover(|process| process == id),
                Notice::Cm(handle, event) => {
                    // A peer's last acknowledgements left before its disconnect, but that came through the agent and may
                    // have passed them. A program that heard of it first would flush requests that have succeeded.
                    if matches!(event, agent::cm::CmNotice::Event(agent::cm::Event::Disconnected, _)) {
                        self.cm.links_of(handle).and_then(|links| links.roce()).inspect(|endpoint| endpoint.catch_up());
                    }
                    self.cm.handle(handle, event);
                }
                Notice::Port(number, event) => self.handle_port_event(number, event),
                Notice::Routes => self.check_paths(),
                Notice::Rejoined => {
                    links.roce().inspect(|endpoint| endpoint.give_up_socket());
                    self.process.set_fabric_state(agent.fabric_state());
                    self.cm.move_to(agent.cm_client());
                    links.announce_attachments();
                    self.follow_new_subnet();
                    self.recover(|process| self.process.is_gone(process));
                }
            }
        }
    }

    /// Undoes what processes left half done, and lets go of what they no longer need.
    fn recover(&self, has_ended: impl Fn(ProcessId) -> bool) {
        self.process.retain_peers(Peer::is_alive);
        self.qps.links.server.recover(&self.cqs, &has_ended);
        let interrupted = self.process.arena.live.hazards.sweep(&has_ended);
        self.cqs.queues.all().iter().for_each(|cq| cq.recover(&has_ended, !interrupted.is_empty()));
        interrupted.iter().for_each(|hazard| self.rebuild_receives(hazard.queue()));
        self.qps.drop_handles(&has_ended);
        // The dead may have been about to wake the progress thread, and requests may be waiting for them.
        self.process.arena.live.doorbell.ring_loudly();
    }

    fn describe(&self) -> Resources {
        let mut resources =
            Resources::published(&self.process.arena, &self.process.counters, self.process.settings.device().ports);
        for status in &mut resources.queue_pairs {
            self.qps.pairs.by_number(Qpn::new(status.qpn)).inspect(|qp| qp.describe(status));
        }
        let mut regions = Vec::from_iter(self.keys.regions().into_iter().map(|entry| RegionStatus {
            address: entry.start,
            length: entry.memory.length,
            lkey: lkey_of(entry.rkey).0,
            rkey: entry.rkey.0,
            domain: entry.domain,
            access: entry.access.iter_names().map(|(name, _)| name.to_owned()).collect(),
        }));
        regions.sort_by_key(|region| (region.address, region.rkey));
        let domains: Vec<_> = self.keys.live_domains.lock().values().filter_map(Weak::upgrade).collect();
        Resources {
            link: Some(self.process.settings.link.name().into()),
            last_error: crate::report::last(),
            listeners: self.cm.listeners(),
            regions,
            domains: domains.iter().map(|it| DomainStatus { handle: it.handle, users: it.users.get() }).collect(),
            completion_queues: self.cqs.queues.all().iter().map(|cq| cq.describe()).collect(),
            cm_ids: self.cm.ids(),
            ..resources
        }
    }

    /// The answer to a fault is whether it found its subject.
    fn answer(&self, command: Command, answers: OwnedFd) {
        self.process.counters.unread.store(0, Relaxed);
        let mut found = true;
        match command {
            Command::Describe => {}
            Command::FailQp(qpn) => {
                let qp = self.qps.pairs.by_number(qpn);
                found = qp.is_some_and(|qp| qp.fail_on_demand(Some(AsyncEventType::QpFatal)));
            }
            Command::CheckPaths => self.check_paths(),
            Command::SharedQp => return self.qps.serve_handle(answers.into()),
            _ => self.inject(command, "`softfabric fault`"),
        }
        let answer = if command == Command::Describe {
            postcard::to_allocvec(&self.describe())
        } else {
            postcard::to_allocvec(&found)
        };
        // This thread blocks SIGPIPE. The stream is shut, as a child forked meanwhile would hold it open.
        let mut stream = UnixStream::from(answers);
        let _ =
            stream.set_write_timeout(Some(WRITE_TIMEOUT)).and_then(|()| stream.write_all(&answer.unwrap_or_default()));
        let _ = stream.shutdown(Shutdown::Both);
    }
}
