//! A process that has joined, as its agent knows it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use sys::{Descriptor, ParentOnly, Segment};
use verbs::Host;

use crate::{Capture, Command, Identity, Notice, ProcessId, SharedCounters, socket};

/// Limits the status requests that one process has not read, so that watching a stopped process does not fill its
/// socket.
const MAX_UNREAD: u32 = 16;

pub(crate) struct Member {
    pub id: ProcessId,
    pub host: Host,
    pub notices: ParentOnly,
    pub unsent: VecDeque<Notice>,
    /// The arena, and the memory file if there is one.
    pub credentials: Vec<Descriptor>,
    pub capture: Option<Capture>,
    pub identity: Identity,
    pub counters: (Arc<Segment<SharedCounters>>, Descriptor),
}

impl Member {
    /// The socket is watched only while it is full, or the reading of each notice would wake the agent.
    pub fn notify(&mut self, registry: &Registry, token: Token, notice: Notice) {
        if self.unsent.is_empty() {
            if socket::send(&self.notices, &notice, &[]).is_ok() {
                return;
            }
            let _ = registry.register(&mut SourceFd(&self.notices.as_fd().as_raw_fd()), token, Interest::WRITABLE);
        }
        self.unsent.push_back(notice);
    }

    /// A command that cannot be sent at once is dropped. Its sender then sees end-of-file on `answers`.
    pub fn forward_command(&self, command: Command, answers: OwnedFd) {
        let unread = &self.counters.0.unread;
        if command != Command::Describe || unread.load(Relaxed) < MAX_UNREAD {
            unread.fetch_add(1, Relaxed);
            let _ = socket::send(&self.notices, &Notice::Command(command), &[answers.as_fd()]);
        }
    }

    pub fn flush(&mut self, registry: &Registry) {
        while self.unsent.front().is_some_and(|notice| socket::send(&self.notices, notice, &[]).is_ok()) {
            self.unsent.pop_front();
            if self.unsent.is_empty() {
                let _ = registry.deregister(&mut SourceFd(&self.notices.as_fd().as_raw_fd()));
            }
        }
    }
}
