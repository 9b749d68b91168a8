//! `repoll`: a list of descriptors that is kept between waits. It is level-triggered.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::EventFd;
use libc::{epoll_event, pollfd};
use rustix::io::Errno;
use sys::Unpoisoned;

use crate::poll::poll_with;
use crate::sleep::Sleepers;
use crate::{Call, Result, Step, kernel, table};

pub struct Epoll {
    members: Mutex<Members>,
    sleepers: Arc<Sleepers>,
}

#[derive(Default)]
struct Members {
    /// A one-shot member that has fired has no event.
    by_fd: BTreeMap<RawFd, Option<epoll_event>>,
    /// The next wait starts after this one, so that a short list of events starves no member.
    last_reported: RawFd,
}

impl Epoll {
    /// Returns the descriptor.
    pub fn open() -> Result<RawFd> {
        let sleepers = Sleepers::new(Arc::new(EventFd::new()?));
        let fd = sleepers.number;
        table::add_epoll(fd, Arc::new(Self { members: Mutex::default(), sleepers }));
        Ok(fd)
    }

    /// As `epoll_ctl`.
    pub fn control(&self, operation: c_int, fd: RawFd, event: Option<epoll_event>) -> Result<()> {
        let mut probe = [pollfd { fd, events: 0, revents: 0 }];
        kernel::poll_now(&mut probe)?;
        let members = &mut self.members.locked().by_fd;
        let refusal = match (operation, members.contains_key(&fd), event) {
            _ if fd < 0 || probe[0].revents & libc::POLLNVAL != 0 => Errno::BADF,
            (libc::EPOLL_CTL_ADD, true, _) => Errno::EXIST,
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, false, _) => Errno::NOENT,
            (libc::EPOLL_CTL_DEL, ..) => {
                members.remove(&fd);
                return Ok(());
            }
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _, None) => Errno::FAULT,
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _, Some(event)) => {
                if event.events & libc::EPOLLET as u32 != 0 || table::epoll(fd).is_ok() {
                    return Err(Errno::OPNOTSUPP.into());
                }
                members.insert(fd, Some(event));
                self.sleepers.wake();
                return Ok(());
            }
            _ => Errno::INVAL,
        };
        Err(refusal.into())
    }

    pub(crate) fn forget(&self, fd: RawFd) {
        self.members.locked().by_fd.remove(&fd);
    }

    /// As `epoll_wait`.
    pub fn wait(&self, most: usize, timeout: Option<Duration>, call: &mut Call) -> Result<Step<Vec<epoll_event>>> {
        loop {
            let (mut fds, eventfd) = self.list(call)?;
            match poll_with(&mut fds, Some(eventfd), timeout, call)? {
                Step::Sleep(sleep) => return Ok(Step::Sleep(sleep)),
                Step::Done(0) => return Ok(Step::Done(Vec::new())),
                Step::Done(_) => {}
            }
            let members = &mut *self.members.locked();
            let ready = fds.iter().filter(|entry| entry.revents != 0);
            let events: Vec<_> = ready.filter_map(|entry| members.report(entry)).take(most).collect();
            if !events.is_empty() {
                return Ok(Step::Done(events));
            }
        }
    }

    /// What to poll, and the eventfd that tells of a change to that.
    fn list(&self, call: &mut Call) -> Result<(Vec<pollfd>, RawFd)> {
        let members = self.members.locked();
        let in_turn =
            members.by_fd.range(members.last_reported + 1..).chain(members.by_fd.range(..=members.last_reported));
        // The low bits of epoll's events are those of `poll`.
        let fds = in_turn.filter_map(|(&fd, event)| Some(pollfd { fd, events: (*event)?.events as i16, revents: 0 }));
        Ok((fds.collect(), self.sleepers.join(call)?))
    }
}

impl Members {
    fn report(&mut self, entry: &pollfd) -> Option<epoll_event> {
        if entry.revents & libc::POLLNVAL != 0 {
            self.by_fd.remove(&entry.fd);
        }
        let member = self.by_fd.get_mut(&entry.fd)?;
        let event = (*member)?;
        member.take_if(|event| event.events & libc::EPOLLONESHOT as u32 != 0);
        self.last_reported = entry.fd;
        Some(epoll_event { events: entry.revents as u16 as u32, ..event })
    }
}
