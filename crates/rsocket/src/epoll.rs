//! `repoll`: a list of rsockets that is kept between waits.
//!
//! librspreload sends every epoll of a program here. The kernel's own descriptors go into an epoll set of the kernel's, which
//! is one more member of the list, so for them each flag means exactly what it does without us.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::EventFd;
use libc::{EPOLLET, EPOLLIN, EPOLLONESHOT, epoll_event, pollfd};
use rustix::event::epoll::{self, CreateFlags};
use rustix::io::Errno;
use sys::{Descriptor, Unpoisoned};

use crate::poll::poll_with;
use crate::sleep::Sleepers;
use crate::{Call, Result, Step, kernel, table};

pub struct Epoll {
    members: Mutex<Members>,
    in_kernel: Descriptor,
    sleepers: Arc<Sleepers>,
}

struct Members {
    by_fd: BTreeMap<RawFd, Member>,
    /// The next wait starts after this one, so that a short list of events starves no member.
    last_reported: RawFd,
}

#[derive(Clone, Copy)]
struct Member {
    event: epoll_event,
    /// Its socket's count of changes when it was last reported. Modifying it starts afresh.
    reported_at: Option<u64>,
}

impl Member {
    fn has(&self, flag: c_int) -> bool {
        self.event.events & flag as u32 != 0
    }

    fn is_spent(&self) -> bool {
        self.has(EPOLLONESHOT) && self.reported_at.is_some()
    }

    /// Whether to report what holds for its socket, which has had this many changes.
    fn is_due(&self, changes: u64) -> bool {
        !self.is_spent() && (!self.has(EPOLLET) || self.reported_at < Some(changes))
    }
}

impl Epoll {
    /// Returns the descriptor.
    pub fn open() -> Result<RawFd> {
        let sleepers = Sleepers::new(Arc::new(EventFd::new()?));
        let (fd, in_kernel) = (sleepers.number, Descriptor::new(epoll::create(CreateFlags::CLOEXEC)?)?);
        let member = Member { event: epoll_event { events: EPOLLIN as u32, u64: 0 }, reported_at: None };
        let members = Members { by_fd: [(in_kernel.as_fd().as_raw_fd(), member)].into(), last_reported: 0 };
        table::add_epoll(fd, Arc::new(Self { members: Mutex::new(members), in_kernel, sleepers }));
        Ok(fd)
    }

    /// As `epoll_ctl`.
    pub fn control(&self, operation: c_int, fd: RawFd, event: Option<epoll_event>) -> Result<()> {
        if table::epoll(fd).is_ok() {
            return Err(Errno::OPNOTSUPP.into());
        } else if table::socket(fd).is_err() {
            return Ok(kernel::epoll_control(self.in_kernel.as_fd(), operation, fd, event)?);
        }
        let members = &mut self.members.locked().by_fd;
        let refusal = match (operation, members.contains_key(&fd), event) {
            (libc::EPOLL_CTL_ADD, true, _) => Errno::EXIST,
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, false, _) => Errno::NOENT,
            (libc::EPOLL_CTL_DEL, ..) => {
                members.remove(&fd);
                return Ok(());
            }
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _, None) => Errno::FAULT,
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _, Some(event)) => {
                members.insert(fd, Member { event, reported_at: None });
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
    pub fn wait(&self, room: &mut [epoll_event], timeout: Option<Duration>, call: &mut Call) -> Result<Step<usize>> {
        loop {
            let (listed, eventfd) = self.list(call)?;
            // The low bits of epoll's events are those of `poll`.
            let entry = |&(fd, member): &(RawFd, Member)| pollfd { fd, events: member.event.events as i16, revents: 0 };
            let (mut fds, mut changes) = (Vec::from_iter(listed.iter().map(entry)), vec![0; listed.len()]);
            let is_news = |index: usize, count| {
                changes[index] = count;
                listed[index].1.is_due(count)
            };
            if let step @ (Step::Sleep(_) | Step::Done(0)) = poll_with(&mut fds, Some(eventfd), timeout, call, is_news)?
            {
                return Ok(step);
            }
            if let count @ 1.. = self.report(fds.into_iter().zip(changes), room)? {
                return Ok(Step::Done(count));
            }
        }
    }

    /// What to poll, and the eventfd that tells of a change to that.
    fn list(&self, call: &mut Call) -> Result<(Vec<(RawFd, Member)>, RawFd)> {
        let members = self.members.locked();
        let in_turn =
            members.by_fd.range(members.last_reported + 1..).chain(members.by_fd.range(..=members.last_reported));
        let listed = in_turn.map(|(&fd, &member)| (fd, member)).filter(|(_, member)| !member.is_spent());
        Ok((listed.collect(), self.sleepers.join(call)?))
    }

    /// Returns how many events it wrote. Another thread may have reported or removed a member since it was polled.
    fn report(&self, polled: impl Iterator<Item = (pollfd, u64)>, room: &mut [epoll_event]) -> Result<usize> {
        let (members, mut count) = (&mut *self.members.locked(), 0);
        for (entry, changes) in polled.filter(|(entry, _)| entry.revents != 0) {
            let Some(member) = members.by_fd.get_mut(&entry.fd).filter(|member| member.is_due(changes)) else {
                continue;
            };
            if entry.fd == self.in_kernel.unverified().as_raw_fd() {
                count += kernel::epoll_take(self.in_kernel.as_fd(), &mut room[count..])?;
            } else if entry.revents & libc::POLLNVAL != 0 {
                members.by_fd.remove(&entry.fd);
            } else {
                member.reported_at = Some(changes);
                room[count] = epoll_event { events: entry.revents as u16 as u32, ..member.event };
                count += 1;
            }
            members.last_reported = entry.fd;
            if count == room.len() {
                break;
            }
        }
        Ok(count)
    }
}
